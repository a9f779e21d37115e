//! Who a host is, and the installation of this program on it.

use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result};
use clients::kubeadm::{Component, PKI};
use clients::pki::Certificate;
use clients::process::OFF_THE_PATH;
use clients::{files, network};
use serde::{Deserialize, Serialize};

use crate::handoff::cluster::signed;
use crate::handoff::machine::state_file;
use crate::node::manifests;
use crate::ssh::Listed;

#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    /// The fingerprints of the CAs of the cluster to which it belongs.
    pub cas: Vec<String>,
    /// It serves as a new machine of a handoff.
    pub is_a_new_machine: bool,
}

impl Identity {
    pub fn of_this_host() -> Result<Self> {
        let cas = signed::trusted_cas(PKI.as_ref()).unwrap_or_default();
        Ok(Self {
            name: network::host_name()?,
            addresses: network::local_addresses().into_iter().filter(|it| !it.is_loopback()).collect(),
            cas: cas.iter().map(Certificate::fingerprint).collect(),
            is_a_new_machine: state_file::path().exists()
                && manifests::in_service(Component::KubeApiserver).unwrap_or(false),
        })
    }

    /// Hosts may share a name, so that counts only for one that is listed with no address.
    pub fn is(&self, listed: &Listed) -> bool {
        let addresses = Vec::from_iter(listed.addresses.iter().filter_map(|it| it.parse::<IpAddr>().ok()));
        let short = |name: &str| name.split('.').next().map(str::to_owned);
        match addresses.is_empty() {
            true => listed.addresses.iter().chain([&listed.name]).any(|it| short(it) == short(&self.name)),
            false => addresses.iter().any(|address| self.addresses.contains(address)),
        }
    }
}

/// Flatcar's /usr is read-only, so the next directory is tried too.
pub fn install() -> Result<()> {
    let program = std::fs::read("/proc/self/exe").context("cannot read this program")?;
    let install_in = |directory: &str| {
        let path = Path::new(directory).join("etcd-handoff");
        std::fs::create_dir_all(directory)?;
        files::write_atomically(&path, &program, 0o755)?;
        tracing::info!("installed {}", path.display());
        anyhow::Ok(())
    };
    let [usual, other] = OFF_THE_PATH;
    install_in(usual).or_else(|error| install_in(other).map_err(|_| error))
}
