//! Does etcd admit only certificates of certain names, which kubeadm's would not have?

use clients::kube::items;
use clients::kubeadm::Component;
use clients::kubeadm::flags::{Flags, last};
use planner::handoff::model::Check::EtcdCa;

use super::{Findings, Planned};

pub const PEER_HOST_NAMES: &str = "peer-cert-allowed-hostname";
/// Each flag, the certificate that it would turn away, and the reason.
const UNMET: [(&str, &str, &str); 2] = [
    ("peer-cert-allowed-cn", "etcd/peer.crt", "each peer certificate its machine's name as the common name"),
    (
        "client-cert-allowed-hostname",
        "apiserver-etcd-client.crt",
        "the API server's client certificate no host name",
    ),
];

/// `legacy` has the flags of the legacy members.
pub fn judge(legacy: &Flags, planned: Option<&Planned>, findings: &mut Findings) {
    let new = planned.and_then(|planned| planned.pods.as_ref().ok()?.of(Component::Etcd));
    let value_of =
        |flag| last(legacy, flag).or(new.and_then(|pod| pod.flag(flag))).filter(|it| !it.is_empty());
    // kubeadm keeps a certificate that it finds.
    let is_supplied = |name: &str| {
        planned.is_some_and(|Planned { config, disk, .. }| {
            let path = config.pki().join(name);
            disk.entries(clients::files::parent(&path)).contains(&path)
        })
    };
    for (flag, certificate, reason) in UNMET {
        if let Some(names) = value_of(flag).filter(|_| !is_supplied(certificate)) {
            let observed =
                format!("etcd has --{flag} {names}, and kubeadm gives {reason}, so it would be turned away");
            let fix = "take that flag off each legacy member, one at a time, and out of the template";
            findings.refuse(EtcdCa, observed, fix);
        }
    }
    if let Some((names, planned)) =
        value_of(PEER_HOST_NAMES).zip(planned).filter(|_| !is_supplied(UNMET[0].1))
    {
        let given = items(&planned.config.etcd()["peerCertSANs"]);
        if !names.split(',').any(|name| given.iter().any(|it| it == name)) {
            let observed =
                format!("etcd has --{PEER_HOST_NAMES} {names}, and the new peer certificates lack that name");
            findings.refuse(EtcdCa, observed, "add it to etcd.local.peerCertSANs");
        }
    }
}
