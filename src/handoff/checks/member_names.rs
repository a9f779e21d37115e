//! Does etcd admit only certificates of certain names, which kubeadm's would not have?

use clients::kube::items;
use clients::kubeadm::Component;
use clients::kubeadm::flags::{Flags, last};
use planner::handoff::model::Check::EtcdCa;

use super::{Findings, Planned};

pub const PEER_HOST_NAMES: &str = "peer-cert-allowed-hostname";
const PEER_COMMON_NAMES: &str = "peer-cert-allowed-cn";
const CLIENT_HOST_NAMES: &str = "client-cert-allowed-hostname";
const PEER_CERTIFICATE: &str = "etcd/peer.crt";

/// `legacy` has the flags of the legacy members.
pub fn judge(legacy: &Flags, planned: Option<&Planned>, findings: &mut Findings) {
    let new = planned.and_then(|planned| planned.pods.as_ref().ok()?.of(Component::Etcd));
    let of_new = |flag| new.and_then(|pod| pod.flag(flag)).filter(|it| !it.is_empty());
    let of_either = |flag| last(legacy, flag).filter(|it| !it.is_empty()).or(of_new(flag));
    // kubeadm keeps a certificate that it finds.
    let is_kubeadms = |name: &str| {
        planned.is_none_or(|Planned { config, disk, .. }| {
            let path = config.pki().join(name);
            !disk.entries(clients::files::parent(&path)).contains(&path)
        })
    };
    let fix = "take that flag off each legacy member, one at a time, and out of the template";
    if let Some(names) = of_either(PEER_COMMON_NAMES).filter(|_| is_kubeadms(PEER_CERTIFICATE)) {
        let observed = format!(
            "etcd has --{PEER_COMMON_NAMES} {names}, and kubeadm gives each peer certificate its machine's name, so \
             the new members would be turned away"
        );
        findings.refuse(EtcdCa, observed, fix);
    }
    if let Some(names) = of_new(CLIENT_HOST_NAMES).filter(|_| is_kubeadms("apiserver-etcd-client.crt")) {
        let observed = format!(
            "the new etcd has --{CLIENT_HOST_NAMES} {names}, and kubeadm gives the API server's certificate no host name"
        );
        findings.refuse(EtcdCa, observed, fix);
    }
    if let Some((names, planned)) =
        of_either(PEER_HOST_NAMES).zip(planned).filter(|_| is_kubeadms(PEER_CERTIFICATE))
    {
        let given = items(&planned.config.etcd()["peerCertSANs"]);
        if !names.split(',').any(|name| given.iter().any(|it| it == name)) {
            let observed =
                format!("etcd has --{PEER_HOST_NAMES} {names}, and the new peer certificates lack that name");
            findings.refuse(EtcdCa, observed, "add it to etcd.local.peerCertSANs");
        }
    }
}
