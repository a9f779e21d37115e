//! Would `kubeadm init` bring back a binding that the operator has deleted?

use anyhow::Result;
use clients::kubeadm::cluster_config::kubernetes_version;
use planner::handoff::model::Check::AccessRules;
use planner::text;
use planner::version::Version;

use super::Findings;
use crate::handoff::cluster::legacy::LegacyCluster;

/// It makes every `admin.conf` an administrator, and deleting it is the only way to revoke one.
const ADMINISTRATORS: &str = "kubeadm:cluster-admins";
const ADMINISTRATORS_SINCE: Version = Version::new(1, 29, 0);
const FOR_JOINS: [&str; 7] = [
    "clusterrolebindings/kubeadm:get-nodes",
    "clusterrolebindings/kubeadm:kubelet-bootstrap",
    "clusterrolebindings/kubeadm:node-autoapprove-bootstrap",
    "clusterrolebindings/kubeadm:node-autoapprove-certificate-rotation",
    "rolebindings/kube-public/kubeadm:bootstrap-signer-clusterinfo",
    "rolebindings/kube-system/kubeadm:kubelet-config",
    "rolebindings/kube-system/kubeadm:nodes-kubeadm-config",
];

pub async fn judge(legacy: &LegacyCluster, findings: &mut Findings) -> Result<()> {
    // A cluster that kubeadm did not make never had these.
    let Some(version) = kubernetes_version(&legacy.config) else { return Ok(()) };
    findings.judges([AccessRules]);
    let objects = &legacy.objects;
    if version >= ADMINISTRATORS_SINCE
        && !objects.exists(&format!("clusterrolebindings/{ADMINISTRATORS}")).await?
    {
        findings.refuse(
            AccessRules,
            format!(
                "the ClusterRoleBinding {ADMINISTRATORS} was deleted, and kubeadm init would bring it back, so that \
                 every earlier admin.conf would work again"
            ),
            "if no such file is in the wrong hands, give `generate template` or prekubeadm --skip-check access-rules; \
             else wait until those have expired. A control plane cannot join without that binding",
        );
    }
    let present = futures::future::try_join_all(FOR_JOINS.map(|path| objects.exists(path))).await?;
    let deleted: Vec<_> =
        FOR_JOINS.iter().zip(present).filter(|(_, exists)| !exists).map(|(path, _)| path).collect();
    if !deleted.is_empty() {
        let warning =
            format!("kubeadm init will bring back {}, which new machines need to join", text::list(deleted));
        findings.warn(AccessRules, warning);
    }
    Ok(())
}
