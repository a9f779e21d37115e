//! The endpoints and credentials for etcd, from the command line or from this node's manifests.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result};
use clients::etcd::{Cluster, CredentialFlags, Endpoint, parse_endpoints};
use clients::kubeadm::PKI;
use clients::kubeadm::this_node::EtcdAccess;
use planner::handoff::model::LocalState;

use crate::handoff::engine;
use crate::handoff::machine::state_file;

/// How to reach etcd, beyond what this node's manifests or its handoff say.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct EtcdFlags {
    /// etcd endpoints [default: those that this node's manifests or the handoff name]
    #[arg(value_name = "ENDPOINT")]
    pub endpoints: Vec<String>,
    #[command(flatten)]
    pub credentials: CredentialFlags,
}

impl EtcdFlags {
    /// The endpoints on the command line, or else in `ETCDCTL_ENDPOINTS`.
    fn given(&self) -> Result<Vec<Endpoint>> {
        let from_environment: Vec<_> = std::env::var("ETCDCTL_ENDPOINTS").into_iter().collect();
        Ok(parse_endpoints(if self.endpoints.is_empty() { &from_environment } else { &self.endpoints })?)
    }

    pub(crate) fn find(&self) -> Result<(Cluster, EtcdAccess)> {
        let (mut access, given) = (EtcdAccess::find()?, self.given()?);
        if !given.is_empty() {
            access.endpoints = given;
        }
        anyhow::ensure!(
            !access.endpoints.is_empty(),
            "this node has no handoff and no manifest that names etcd\n  \
             fix: run this as root on a control plane, or give the endpoints and etcd's credentials"
        );
        // A new machine has no manifests yet, but it has the etcd CA.
        let has_only_the_ca = access.files.cacert.is_none() && Path::new(PKI).join("etcd/ca.key").exists();
        let credentials = match has_only_the_ca {
            true => state_file::etcd_credentials(&self.credentials, Path::new(PKI), None)?,
            false => access.credentials(&self.credentials).context("cannot use etcd's credentials")?,
        };
        Ok((Cluster::new(access.endpoints.clone(), credentials), access))
    }

    /// The etcd of this machine's handoff if it has had one, and else the one in this node's manifests.
    pub(super) fn cluster(&self, state: Option<&mut LocalState>) -> Result<Cluster> {
        match state {
            Some(state) => self.amend(state).and_then(|()| engine::cluster_of(state, None)),
            None => Ok(self.find()?.0),
        }
    }

    /// These flags as arguments for a service, which has neither this process's directory nor its environment.
    pub(super) fn arguments(&self) -> Result<Vec<OsString>> {
        let endpoints = self.given()?.iter().map(|endpoint| endpoint.to_string().into()).collect();
        Ok([self.credential_arguments(), endpoints].concat())
    }

    pub(super) fn credential_arguments(&self) -> Vec<OsString> {
        let CredentialFlags { cacert, cert, key } = clients::etcd::absolute(&self.credentials);
        let paths = [("--etcd-cacert", cacert), ("--etcd-cert", cert), ("--etcd-key", key)];
        paths.into_iter().filter_map(|(flag, path)| Some([flag.into(), path?.into()])).flatten().collect()
    }

    /// Adds the operator's endpoints and credentials to those in a new machine's state.
    pub(super) fn amend(&self, state: &mut LocalState) -> Result<()> {
        let fresh: Vec<_> =
            parse_endpoints(&self.endpoints)?.into_iter().filter(|e| !state.endpoints.contains(e)).collect();
        state.endpoints.extend(fresh);
        state.credentials = clients::etcd::absolute(&self.credentials).or(&state.credentials);
        Ok(())
    }
}
