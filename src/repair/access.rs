//! How the repair commands reach etcd and Kubernetes: by the flags, else as this control plane does.

use std::path::Path;

use anyhow::Result;
use clients::etcd::{Cluster, CredentialFlags, Credentials, Endpoint, ErrorKind, parse_endpoints};
use clients::kube::KubeconfigFlags;
use clients::kubeadm::ADMIN_KUBECONFIG;
use clients::kubeadm::this_node::EtcdAccess;
use planner::text;

use crate::output::report::UsageError;

pub struct Etcd {
    pub endpoints: Vec<Endpoint>,
    pub credentials: Credentials,
}

impl Etcd {
    /// Uses no endpoint but those in `arguments`. Uses the node's credentials only where the run would
    /// otherwise fail for lack of TLS.
    pub fn named(arguments: &[String], given: &CredentialFlags, node: Option<&EtcdAccess>) -> Result<Self> {
        let written = endpoints(arguments, true)?;
        let says = |scheme| arguments.iter().any(|argument| argument.contains(scheme));
        let needs_tls = |node: &EtcdAccess| {
            says("https://")
                || (!says("http://") && node.endpoints.iter().any(|own| own.tls) && is_among(&written, node))
        };
        match node.filter(|node| given.cacert.is_none() && node.files.cacert.is_some() && needs_tls(node)) {
            Some(node) => {
                tracing::info!("using this node's etcd credentials");
                Ok(Self { endpoints: written, credentials: node.credentials(given)? })
            }
            None => Ok(Self {
                endpoints: endpoints(arguments, given.cacert.is_some())?,
                credentials: Credentials::from_files(given)?,
            }),
        }
    }

    pub fn of_node(node: &EtcdAccess, given: &CredentialFlags) -> Result<Self> {
        tracing::info!("using this node's etcd at {}", text::list(&node.endpoints));
        Ok(Self { endpoints: node.endpoints.clone(), credentials: node.credentials(given)? })
    }

    /// Whether each endpoint turns the connection down. An etcd that is merely slow is not absent.
    pub async fn is_absent(&self) -> bool {
        let answers = Cluster::new(Vec::new(), self.credentials.clone()).ask(&self.endpoints).await;
        answers.iter().all(|answer| answer.as_ref().is_err_and(|error| error.kind == ErrorKind::Unreachable))
    }
}

/// `None` on a machine that is no control plane or etcd host, and for a user who cannot read its manifests.
pub fn node_etcd() -> Option<EtcdAccess> {
    let found =
        EtcdAccess::find().inspect_err(|error| tracing::debug!("not using this node's manifests: {error:#}"));
    found.ok().filter(|node| !node.endpoints.is_empty())
}

/// Whether `arguments` name a member that the node's manifests name too.
pub fn names_node_etcd(arguments: &[String], node: Option<&EtcdAccess>) -> bool {
    node.zip(endpoints(arguments, true).ok()).is_some_and(|(node, named)| is_among(&named, node))
}

fn is_among(named: &[Endpoint], node: &EtcdAccess) -> bool {
    let is_same = |a: &Endpoint, b: &Endpoint| {
        a.port == b.port && (a.host() == b.host() || (a.is_loopback() && b.is_loopback()))
    };
    named.iter().any(|endpoint| node.endpoints.iter().any(|own| is_same(endpoint, own)))
}

/// Names the node's `admin.conf` if nothing else names a cluster, and says whether it did.
pub fn fall_back_to_admin_conf(flags: &mut KubeconfigFlags) -> bool {
    let falls_back = flags.name_no_cluster() && Path::new(ADMIN_KUBECONFIG).exists();
    if falls_back {
        tracing::info!("using {ADMIN_KUBECONFIG}");
        flags.kubeconfig = Some(ADMIN_KUBECONFIG.into());
    }
    falls_back
}

/// As in etcd's Go client, an endpoint without a scheme uses TLS only if there is a CA.
fn endpoints(arguments: &[String], has_ca: bool) -> Result<Vec<Endpoint>, UsageError> {
    let mut endpoints = parse_endpoints(arguments)?;
    if !has_ca && !arguments.iter().any(|argument| argument.contains("https://")) {
        endpoints.iter_mut().for_each(|endpoint| endpoint.tls = false);
    }
    if endpoints.is_empty() && !arguments.is_empty() {
        return Err(UsageError("the list of endpoints is empty".into()));
    }
    Ok(endpoints)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_ca_a_bare_endpoint_is_plain() {
        let etcd = Etcd::named(&["a:2379,b".into()], &CredentialFlags::default(), None).unwrap();
        assert_eq!(text::list(etcd.endpoints), "http://a:2379, http://b:2379");
    }

    #[test]
    fn only_the_same_host_and_port_is_the_nodes_etcd() {
        let endpoints = Endpoint::parse_arguments(&["127.0.0.1,10.0.0.2".into()]).unwrap();
        let node = EtcdAccess { endpoints, ..EtcdAccess::default() };
        let names = |list: &str| names_node_etcd(&[list.into()], Some(&node));
        assert!(names("localhost") && names("10.0.0.3,https://10.0.0.2:2379"));
        assert!(!names("localhost:12379") && !names("10.0.0.3"));
    }
}
