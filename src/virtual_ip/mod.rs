//! The programs that hold a control plane's virtual IP, and what their settings say.

mod holder;
pub mod keepalived;
pub mod kube_vip;

pub use holder::{Holder, Program};

/// Every holder that one of a machine's files sets up.
pub fn holders_in(path: &str, content: &[u8]) -> Vec<Holder> {
    if path.ends_with("keepalived.conf") {
        return keepalived::instances(content).iter().map(keepalived::Instance::holder).collect();
    }
    let manifest =
        clients::yaml::parse_mapping(content).ok().filter(|_| path.starts_with(clients::kubeadm::MANIFESTS));
    let manifest = manifest.and_then(|manifest| clients::kubeadm::PodFields::read(&manifest.value).ok());
    manifest.as_ref().and_then(kube_vip::holder).into_iter().collect()
}
