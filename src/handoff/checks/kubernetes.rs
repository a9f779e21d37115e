//! Is there a cluster, and do the new machine's name and version fit into it?

use anyhow::Result;
use clients::kubeadm::cluster_config::kubernetes_version;
use clients::kubeadm::init_config::InitConfig;
use etcd_client::GetOptions;
use planner::handoff::model::Check;
use planner::text;

use super::{Findings, Subject};
use crate::handoff::cluster::legacy::LegacyCluster;
use crate::handoff::cluster::objects::Node;

const MAX_KUBELET_SKEW: i64 = 3;
/// How many top-level directories to search for a cluster.
const MAX_PREFIXES: usize = 20;

pub fn judge(subject: &Subject<'_>, legacy: &LegacyCluster, findings: &mut Findings) {
    if let Some(machine) = &subject.machine {
        let name = &machine.node.name;
        if legacy.control_planes.iter().chain(&legacy.workers).any(|node| node.metadata.name == *name) {
            let fix = "give this machine another name, or delete that Node if its machine is gone";
            let fix = subject.fix_for_a_clash(name, fix);
            findings.refuse(Check::MemberName, format!("the cluster already has a Node named {name}"), fix);
        }
    }
    if let Some(planned) = &subject.planned {
        versions(planned.config, legacy, findings);
    }
}

fn versions(config: &InitConfig, legacy: &LegacyCluster, findings: &mut Findings) {
    let Some(new) = kubernetes_version(config.cluster()) else {
        return findings.warn(
            Check::KubernetesVersionSkew,
            "the kubeadm config has no exact kubernetesVersion, so its skew was not checked",
        );
    };
    findings.judges([Check::KubernetesVersionSkew]);
    let mut old: Vec<_> = legacy.api_servers.iter().filter_map(|server| server.version).collect();
    if old.is_empty() {
        old.extend(kubernetes_version(&legacy.config));
    }
    if let Some(old) = old.iter().find(|old| !(0..=1).contains(&new.minors_ahead_of(**old))) {
        findings.refuse(
            Check::KubernetesVersionSkew,
            format!("a legacy API server is {old}, and the new one would be {new}"),
            format!("give the new machines v{old}, and upgrade after the handoff"),
        );
    }
    let too_old = |node: &&Node| {
        node.status
            .node_info
            .kubelet_version
            .parse()
            .is_ok_and(|kubelet| new.minors_ahead_of(kubelet) > MAX_KUBELET_SKEW)
    };
    if let Some(node) = legacy.workers.iter().find(too_old) {
        let (name, kubelet) = (&node.metadata.name, &node.status.node_info.kubelet_version);
        let observed = format!(
            "the kubelet of {name} is {kubelet}, more than {MAX_KUBELET_SKEW} minor releases behind {new}"
        );
        findings.refuse(Check::KubernetesVersionSkew, observed, "upgrade the workers first");
    }
}

/// Says where in etcd a cluster is, if there is one under another prefix.
pub async fn explain_absence(legacy: &LegacyCluster, findings: &mut Findings) -> Result<()> {
    let (etcd, mut cursor, mut found) = (&legacy.objects.etcd, b"/".to_vec(), Vec::new());
    for _ in 0..MAX_PREFIXES {
        let first =
            etcd.range(cursor, GetOptions::new().with_range("0").with_keys_only().with_limit(1)).await?;
        let Some(key) = first.kvs().first().and_then(|entry| entry.key_str().ok()) else { break };
        let ends: Vec<_> = key.match_indices('/').skip(1).map(|(index, _)| index).take(4).collect();
        for prefix in ends.iter().map(|end| &key[..*end]) {
            found.extend(
                etcd.get(format!("{prefix}/namespaces/kube-system")).await?.map(|_| prefix.to_owned()),
            );
        }
        cursor = ends.first().map_or(format!("{key}\0"), |end| format!("{}0", &key[..*end])).into_bytes();
    }
    let observed = format!("etcd holds no Kubernetes cluster under {}", legacy.objects.prefix);
    match found.first() {
        None => findings.refuse(
            Check::NoCluster,
            observed,
            "give the endpoints of the legacy API servers' --etcd-servers",
        ),
        Some(prefix) => findings.refuse(
            Check::NoCluster,
            format!("{observed}, but one under {}", text::list(&found)),
            format!("set etcd-prefix to {prefix} in apiServer.extraArgs"),
        ),
    }
    Ok(())
}
