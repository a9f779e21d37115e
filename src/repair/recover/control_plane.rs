//! This host's API server, if it has one, and the other API servers that would show a cluster at work.

use std::time::Duration;

use anyhow::Result;
use clients::etcd::{ClusterId, CredentialFlags, Member, endpoints_in};
use clients::kubeadm::{Component, PKI, this_node};
use clients::pki::tls::{self, Trust};
use clients::progress::Wait;
use clients::{https, network};
use futures::future::join_all;
use nix::sys::signal::Signal;
use planner::handoff::model::{Phase, Record};
use planner::recover::advice::REJOIN;

use crate::handoff::cluster::api::{self, ApiAccess};
use crate::handoff::commands::{EtcdFlags, abort};
use crate::handoff::machine::legacy_node::LegacyNode;
use crate::handoff::machine::state_file;
use crate::node::api_server;
use crate::node::manifests::{self, RECOVERING};
use crate::output::report::Report;

const API_TIMEOUT: Duration = Duration::from_secs(2);
const USUAL_PORT: u16 = 6443;

pub struct ControlPlane(Option<LegacyNode>);

impl ControlPlane {
    pub fn find() -> Result<Self> {
        Ok(Self(this_node::manifest(Component::KubeApiserver)?.map(|_| LegacyNode::find()).transpose()?))
    }

    pub fn exists(&self) -> bool {
        self.0.is_some()
    }

    pub fn is_off(&self) -> Result<bool> {
        let Some(node) = &self.0 else { return Ok(false) };
        Ok(!manifests::in_service(Component::KubeApiserver)? || node.observe()?.touched)
    }

    /// Without a quorum, an API server has no request to finish, and would take half a minute to see that.
    pub fn stop(&self) -> Result<()> {
        let Some(node) = &self.0 else { return Ok(()) };
        RECOVERING.take(&[Component::KubeApiserver])?;
        api_server::signal(node.api_server, Signal::SIGKILL);
        Ok(())
    }

    /// Undoes [`Self::stop`].
    pub fn put_back(&self) -> Result<()> {
        RECOVERING.put_back(&[Component::KubeApiserver])?;
        RECOVERING.remove_if_empty();
        Ok(())
    }

    /// Also undoes a retirement.
    pub async fn start(&self) -> Result<()> {
        self.put_back()?;
        match &self.0 {
            Some(node) if self.is_off()? => node.resume().await,
            _ => Ok(()),
        }
    }

    /// Waits until the API server is ready, and then ends the handoff if that is being aborted.
    pub async fn conclude(
        &self,
        record: Option<&Record>,
        (credentials, timeout): (&CredentialFlags, Duration),
        report: &Report,
    ) -> Result<()> {
        let phase = record.map(|record| record.phase);
        let Some(node) = &self.0 else {
            if phase == Some(Phase::Aborting) {
                advise(format!("Run {REJOIN} on each legacy control plane, to end the handoff."), report);
            }
            return Ok(());
        };
        let mut wait = Wait::up_to(timeout).polling_at_least_every(Duration::from_millis(100));
        let until_ready = async {
            while let Err(error) = api::first_ready_at(&[node.api_server], PKI.as_ref(), API_TIMEOUT).await {
                let causes = error.root_cause().to_string();
                let first = causes.split(';').next().unwrap_or_default();
                wait.pause(format_args!("the API server to be ready ({first})")).await?;
            }
            anyhow::Ok(())
        };
        report.timed("api-server-ready", until_ready).await?;
        tracing::info!("the API server is ready");
        match phase {
            Some(Phase::Aborting) => {
                let etcd_flags = EtcdFlags { endpoints: Vec::new(), credentials: credentials.clone() };
                abort::run(abort::Options { etcd_flags, ..Default::default() }, None, report).await?;
            }
            Some(Phase::Complete) | None => {}
            Some(_) => advise(
                "The handoff goes on without its legacy members: run `etcd-handoff finish`.".into(),
                report,
            ),
        }
        Ok(())
    }

    /// Asks the endpoint, and the members' hosts.
    pub async fn ready_api_servers(&self, members: &[Member], record: Option<&Record>) -> Vec<String> {
        let port = self.0.as_ref().map_or(USUAL_PORT, |node| node.api_server.port());
        let peers = members.iter().flat_map(|member| endpoints_in(&member.peer_urls));
        let own = peers.map(|peer| (peer.host(), port)).chain(this_node::admin_endpoint());
        let mut addresses: Vec<_> = own.map(|it| network::authority(&it)).collect();
        addresses.extend(
            record.into_iter().flat_map(|it| [&it.legacy.endpoint, &it.new_node.endpoint]).flatten().cloned(),
        );
        addresses.sort();
        addresses.dedup();
        let access = ApiAccess::find(PKI.as_ref()).ok();
        let is_ready = async |address: &str| match &access {
            Some(access) => api::require_ready(&access.client(address, API_TIMEOUT)?).await.map(|()| true),
            // An etcd host has no credentials for Kubernetes.
            None => {
                let anonymous = tls::client_config(&Trust::Anyone, None)?;
                Ok(https::get(&format!("https://{address}/readyz"), anonymous, API_TIMEOUT).await?.body()
                    == "ok")
            }
        };
        let asking = addresses.into_iter().map(async |it| is_ready(&it).await.unwrap_or(false).then_some(it));
        join_all(asking).await.into_iter().flatten().collect()
    }
}

/// Prints what is left for the operator to do.
pub fn advise(line: String, report: &Report) {
    report.say(&line);
    report.append("nextSteps", line);
}

/// A machine that has been part of a handoff ignores every cluster but the one in its state.
pub fn follow(cluster: ClusterId) -> Result<()> {
    match state_file::load()? {
        Some(mut state) if state.cluster_id != cluster => {
            state.cluster_id = cluster;
            state_file::save(&state)
        }
        _ => Ok(()),
    }
}
