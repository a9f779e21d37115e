//! The programs that hold a control plane's virtual IP, and what their settings say.

pub mod keepalived;
pub mod kube_vip;

use planner::text;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Program {
    KubeVip,
    Keepalived,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Holder {
    pub program: Program,
    /// The virtual IPs, as addresses or DNS names.
    pub addresses: Vec<String>,
    pub interface: Option<String>,
    /// kube-vip's lease, or keepalived's router ID. Two holders that differ in this would both claim the address.
    pub election: String,
    /// The settings whose literal values are specific to one node.
    pub identities: Vec<(String, String)>,
}

impl Holder {
    /// `host` lists an endpoint's name, and the addresses to which it resolves.
    pub fn holds(&self, host: &[String]) -> bool {
        self.addresses.iter().any(|address| host.contains(address))
    }

    /// Whether the two hold different addresses in one election, so that only one of the addresses would be up.
    pub fn competes_with(&self, other: &Self) -> bool {
        let is_known =
            |it: &Self| !it.addresses.is_empty() && !it.addresses.iter().any(|it| text::has_placeholder(it));
        (self.program, &self.election) == (other.program, &other.election)
            && is_known(self)
            && is_known(other)
            && !self.holds(&other.addresses)
    }
}

impl std::fmt::Display for Holder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} with the address {}", self.program, text::list(&self.addresses))
    }
}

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
