//! Answers the planner's questions. `Ok` is yes, and an error says why not.

use anyhow::{Context, Result, ensure};

use super::probe_group;
use super::site::Site;
use crate::handoff::cluster::{access_rules, after_init, endpoint, published, restore};
use crate::handoff::model::facts::Facts;
use crate::handoff::model::group;
use crate::handoff::model::next::Question;
use crate::handoff::model::observation::Probe;
use crate::handoff::plan::cluster::details;
use crate::network;
use crate::node::api_server;
use crate::pki::Certificate;

pub async fn answer(site: &Site<'_>, question: Question, facts: &Facts) -> Result<()> {
    use Question::Machine;
    let shared = facts.shared().context("etcd has no quorum")?;
    let own_record = site.own_record(facts).ok();
    let record = || own_record.as_ref().context("there is no record");
    let own_certificate = || Certificate::load(&site.pki().join("apiserver.crt"));
    match question {
        Machine(Probe::MemberListens) => network::knock(site.peer_address()?).await,
        Machine(Probe::LocalApiReady) => {
            let state = site.first_machine()?;
            after_init::require_success(
                &site.local_api()?,
                &state.node.name,
                state.kubeadm.marks_control_plane,
            )
            .await
        }
        Machine(Probe::LocalApiClosed) => {
            let address = site.first_machine()?.node.api_server();
            ensure!(!api_server::is_listening(address).await, "it still listens at {address}");
            Ok(())
        }
        Machine(Probe::KubeadmConfigClean) => {
            ensure!(!site.has_unnoted_kubeadm_run(facts), "what kubeadm wrote has not been noted");
            after_init::require_tidy(&site.local_api()?, site.first_machine()?, record()?).await
        }
        Machine(Probe::EndpointLeadsHere) => {
            for required in details::required_endpoints(record()?) {
                endpoint::require_leads_here(required, record()?, &own_certificate()?).await?;
            }
            Ok(())
        }
        Machine(Probe::EndpointLeadsElsewhere) => {
            endpoint::require_leads_elsewhere(record()?, &own_certificate()?).await
        }
        Machine(Probe::LegacyApiReady) => {
            let (record, _) = site.as_found(facts)?.context("there is no record")?;
            site.legacy_api(&record).await.map(drop)
        }
        Machine(Probe::ObjectsAsFound) => {
            let Some((record, found)) = &site.as_found(facts)? else { return Ok(()) };
            let objects = site.objects(shared, record, &record.legacy.api_servers)?;
            if record.format == group::FORMAT {
                published::require_no_progress(&objects, &site.pki()).await?;
            }
            restore::require_as_found(&objects, record, found.as_ref()).await
        }
        Machine(Probe::ResultPublished) => {
            let published = published::signed_result(&site.new_api(facts).await?, &site.pki()).await?;
            let published = published.context("there is none")?.members();
            let due = details::result_of(record()?, facts.annex.group.as_ref(), &shared.view, String::new());
            ensure!(due.is_some_and(|due| due.members() == published), "it is an older one");
            Ok(())
        }
        Question::NodeIsReady => {
            after_init::require_ready_node(&site.local_api()?, site.first_machine()?).await
        }
        Question::LegacyEndpointLeadsHere => {
            let legacy = record()?.legacy.endpoint.as_ref().context("is unknown")?;
            endpoint::require_leads_here(legacy, record()?, &own_certificate()?).await
        }
        Question::EndpointsAreOne => endpoint::require_one_address(record()?).await,
        Question::AccessRulesAsFound => {
            let Some((record, Some(found))) = &site.as_found(facts)? else { return Ok(()) };
            let objects = site.objects(shared, record, &[site.first_machine()?.node.api_server()])?;
            access_rules::require_as_found(&objects, &found.access_rules).await
        }
        Question::EveryApiServerIsReady => probe_group::every_api_server_is_ready(site, facts).await,
        Question::AnApiServerIsReady => {
            site.new_api(facts).await.context("no new API server is ready").map(drop)
        }
        Question::AnotherApiServerIsReady => site.any_api(facts, record()?).await.map(drop),
        Question::EndpointLeadsToEvery => probe_group::endpoint_leads_there(record()?, facts, true).await,
        Question::EndpointLeadsToAny => probe_group::endpoint_leads_there(record()?, facts, false).await,
        Question::ArmedNodesServe => probe_group::armed_nodes_serve(site, &shared.retirers).await,
        Question::NodeIsGone(claim) => probe_group::node_is_gone(site, record()?, facts, Some(claim)).await,
        Question::OwnNodeIsGone => probe_group::node_is_gone(site, record()?, facts, None).await,
        Question::LegacyNodeIsGone(index) => {
            probe_group::legacy_node_is_gone(site, record()?, facts, index).await
        }
    }
}
