//! The handoff's commands. Each prepares the one loop with its goal, and words the result.

pub mod abort;
mod beginning;
pub mod check;
pub mod finish;
pub mod guardian;
pub mod prekubeadm;
pub mod status;

use std::path::Path;

use anyhow::{Context, Result};
use strum::VariantArray;

use super::engine::Run;
use super::model::reason::Check;
use super::model::record::Phase;
use crate::etcd::{Cluster, CredentialFlags, Credentials, Endpoint};
use crate::kubeadm::PKI;
use crate::kubeadm::this_node::EtcdAccess;
use crate::node::RUN_DIRECTORY;
use crate::report::{Report, UsageError};

/// How to reach etcd from a node that is not the first machine.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct Reach {
    /// etcd endpoints [default: those that this node's manifests or the handoff name]
    #[arg(value_name = "ENDPOINT")]
    pub endpoints: Vec<String>,
    #[command(flatten)]
    pub credentials: CredentialFlags,
}

#[derive(Debug, Clone, Default, clap::Args)]
pub struct Waivers {
    /// Go on although this check refuses; may be repeated
    #[arg(long = "skip-check", value_name = "NAME", value_parser = waivable, value_delimiter = ',')]
    pub checks: Vec<Check>,
}

fn waivable(name: &str) -> Result<Check, String> {
    match name.parse::<Check>() {
        Ok(check) if check.is_waivable() => Ok(check),
        Ok(_) => Err("this check cannot be skipped".into()),
        Err(_) => Err(format!(
            "use one of {}",
            crate::text::list(Check::VARIANTS.iter().filter(|c| c.is_waivable()))
        )),
    }
}

impl Reach {
    /// The endpoints on the command line, or else in `ETCDCTL_ENDPOINTS`.
    fn given(&self) -> Result<Vec<Endpoint>> {
        let from_environment: Vec<_> = std::env::var("ETCDCTL_ENDPOINTS").into_iter().collect();
        parse_endpoints(if self.endpoints.is_empty() { &from_environment } else { &self.endpoints })
    }

    pub(super) fn find(&self) -> Result<(Cluster, EtcdAccess)> {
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
            true => crate::handoff::machine::state_file::etcd_credentials(
                &self.credentials,
                Path::new(PKI),
                None,
            )?,
            false => access.credentials(&self.credentials).context("cannot use etcd's credentials")?,
        };
        Ok((Cluster::new(access.endpoints.clone(), credentials), access))
    }

    /// Adds what the operator gave to what the first machine remembers.
    fn amend(&self, state: &mut crate::handoff::model::state::State) -> Result<()> {
        let fresh: Vec<_> =
            parse_endpoints(&self.endpoints)?.into_iter().filter(|e| !state.endpoints.contains(e)).collect();
        state.endpoints.extend(fresh);
        state.credentials = self.credentials.absolute().or(&state.credentials);
        Ok(())
    }
}

fn parse_endpoints(arguments: &[String]) -> Result<Vec<Endpoint>> {
    Ok(Endpoint::parse_arguments(arguments).map_err(|error| UsageError(error.to_string()))?)
}

/// After a failure, says what it means for this machine.
fn advise_on_membership(run: &Run, report: &Report) {
    let Some((state, view)) = run.state.as_ref().zip(run.view()) else { return };
    if let Some(own) = view.members.iter().find(|view| state.node.owns(&view.member)) {
        report.advise(match run.phase() {
            Some(Phase::Removing | Phase::Complete) => {
                format!(
                    "this node is the etcd member {}, and may hold the only copy: do not delete this machine",
                    own.member
                )
            }
            _ => format!(
                "this node is the etcd member {}: run `etcd-handoff abort` before you delete this machine",
                own.member
            ),
        });
    }
}

/// Deletes the temporary certificate when it goes out of scope, however the command ends.
struct TemporaryCertificate;

impl TemporaryCertificate {
    fn directory(&self) -> Option<&Path> {
        Some(Path::new(RUN_DIRECTORY))
    }
}

impl Drop for TemporaryCertificate {
    fn drop(&mut self) {
        if let Err(error) = Credentials::delete_temporary(Path::new(RUN_DIRECTORY)) {
            tracing::warn!("{error:#}");
        }
    }
}
