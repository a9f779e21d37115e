//! Will the API server accept a new kubelet's serving certificate? KubeadmControlPlane reaches etcd through it.

use anyhow::Result;
use clients::kubeadm::flags::is_on;
use planner::handoff::model::Check::KubeletCertificates;
use planner::text;

use super::{Findings, Planned};
use crate::handoff::cluster::access_rules;
use crate::handoff::cluster::legacy::{KUBELET_CONFIG, LegacyCluster};

const CA_FLAG: &str = "kubelet-certificate-authority";
const SIGNER: &str = "kubernetes.io/kubelet-serving";
const HARM: &str =
    "`kubectl logs` and `exec` would fail on a new machine, and so would a port-forward to its etcd";
const WAIVE: &str = "give `generate template` or prekubeadm --skip-check kubelet-certificates";

pub async fn judge(
    planned: Option<&Planned<'_>>,
    legacy: &LegacyCluster,
    findings: &mut Findings,
) -> Result<()> {
    findings.judges([KubeletCertificates]);
    let stored = legacy.document(KUBELET_CONFIG, "kubelet");
    let given = planned.map(|planned| planned.config.kubelet_args()).unwrap_or_default();
    let is_verified = planned
        .map_or(!legacy.api_server_flag(CA_FLAG).is_empty(), |it| it.api_server_flag(CA_FLAG).is_some());
    let by_flag = given.iter().any(|(name, value)| *name == "rotate-server-certificates" && is_on(value));
    if by_flag || stored["serverTLSBootstrap"] == true {
        let mut approvers = access_rules::approvers_of(&legacy.objects, SIGNER).await?;
        // KubeOne's approves only the requests of its own machines.
        approvers.retain(|account| !account.ends_with("/machine-controller"));
        match approvers.is_empty() {
            true => findings.refuse(
                KubeletCertificates,
                format!("the kubelets have serverTLSBootstrap, and nothing approves their requests, so {HARM}"),
                format!("install an approver; or run `kubectl certificate approve` for every new Node, and {WAIVE}"),
            ),
            false => findings.warn(
                KubeletCertificates,
                format!(
                    "the kubelets have serverTLSBootstrap; see that the approver {} accepts the new machines' names",
                    text::list(approvers)
                ),
            ),
        }
    } else if is_verified && stored["tlsCertFile"].is_null() && given.iter().all(|it| it.0 != "tls-cert-file")
    {
        findings.refuse(
            KubeletCertificates,
            format!("the API server has --{CA_FLAG}, and a new kubelet signs its own serving certificate, so {HARM}"),
            format!(
                "set serverTLSBootstrap in the ConfigMap {KUBELET_CONFIG}, and install an approver; if each machine \
                 gets a certificate in another way, {WAIVE}"
            ),
        );
    }
    Ok(())
}
