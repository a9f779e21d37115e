//! Answers the planner's questions. `Ok` is yes, and an error says why not.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};

use super::Run;
use crate::etcd::Endpoint;
use crate::handoff::cluster::objects::Objects;
use crate::handoff::cluster::{after_init, api, endpoint, restore};
use crate::handoff::model::observation::{Observation, Probe};
use crate::handoff::model::record::{NewNode, Record};
use crate::handoff::model::result::HandoffResult;
use crate::network;
use crate::node::drain;
use crate::pki::Certificate;

impl Run<'_> {
    pub(super) async fn probe(&self, probe: Probe, observation: &Observation) -> Result<()> {
        let shared = observation.etcd.as_ref().ok().context("etcd has no quorum")?;
        let record = || -> Result<&Record> { Ok(&shared.record.as_ref().context("there is no record")?.0) };
        let own_certificate = || Certificate::load(&self.pki().join("apiserver.crt"));
        match probe {
            Probe::MemberListens => network::knock(peer_address(&self.first_machine()?.node)).await,
            Probe::LocalApiReady => {
                after_init::require_success(&self.local_api()?, self.first_machine()?).await
            }
            Probe::LocalApiClosed => {
                let address = self.first_machine()?.node.api_server();
                ensure!(!drain::is_listening(address).await, "it still listens at {address}");
                Ok(())
            }
            Probe::KubeadmConfigClean => {
                let pending = after_init::pending_patches(&self.local_api()?, self.first_machine()?).await?;
                ensure!(pending.is_empty(), "it has side effects of the handoff");
                Ok(())
            }
            Probe::EndpointLeadsHere => endpoint::require_leads_here(record()?, &own_certificate()?).await,
            Probe::EndpointLeadsElsewhere => {
                endpoint::require_leads_elsewhere(record()?, &own_certificate()?).await
            }
            Probe::LegacyApiReady => {
                let record = self.record_to_restore(shared)?.context("there is no record")?;
                api::first_ready(&self.legacy_apis(&record)?).await.map(drop)
            }
            Probe::ObjectsAsFound => {
                let Some(record) = &self.record_to_restore(shared)? else { return Ok(()) };
                let objects = Objects {
                    etcd: self.cluster.member(shared.view.source)?,
                    prefix: record.legacy.etcd_prefix.clone(),
                    api_servers: self.legacy_apis(record).unwrap_or_default(),
                };
                restore::require_as_found(&objects, record).await
            }
            Probe::ResultPublished => {
                let published =
                    self.local_api()?.get(&HandoffResult::address()).await?.context("there is none")?;
                let member = shared.view.member(HandoffResult::from_config_map(&published)?.member_id);
                ensure!(
                    member.is_some_and(|view| record().is_ok_and(|r| r.new_node.owns(&view.member))),
                    "it is an older one"
                );
                Ok(())
            }
        }
    }
}

pub(super) fn peer_address(node: &NewNode) -> SocketAddr {
    let peer = node.peer_urls.iter().find_map(|url| url.parse::<Endpoint>().ok());
    SocketAddr::new(
        peer.as_ref().and_then(Endpoint::address).unwrap_or(node.address),
        peer.map_or(2380, |peer| peer.port),
    )
}
