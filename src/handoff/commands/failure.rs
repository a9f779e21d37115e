//! Publishes why `prekubeadm` failed, so that the operator does not need this machine's log.

use std::net::SocketAddr;

use anyhow::Result;
use clients::clock::timestamp;
use clients::etcd::{Cluster, Connection, Endpoint, Unreachable};
use clients::kube::Client;
use clients::kubeadm::init_config::{InitConfig, text};
use clients::kubeadm::this_node::normal_prefix;
use clients::network;
use planner::handoff::model::{FailedMachine, Place, Record};
use planner::refusal::Refused;
use planner::stored_format::Stored;

use crate::handoff::cluster::api::{self, ApiAccess};
use crate::handoff::cluster::objects::Objects;
use crate::handoff::cluster::{legacy, published, store};

/// What `prekubeadm` had found out when it failed.
#[derive(Default)]
pub struct FailureContext {
    pub config: Option<InitConfig>,
    pub endpoints: Vec<Endpoint>,
    pub cluster: Option<Cluster>,
}

pub fn summary(error: &anyhow::Error) -> String {
    match error.downcast_ref::<Refused>() {
        Some(Refused(refusals)) => {
            let names = planner::text::list(std::collections::BTreeSet::from_iter(
                refusals.iter().map(|it| it.name()),
            ));
            format!(
                "prekubeadm refused ({names}): {}",
                planner::text::joined(refusals.iter().map(|r| &r.observed), "; ")
            )
        }
        None => format!("prekubeadm failed: {error:#}"),
    }
}

/// Stores the failure in etcd during a handoff to several machines, and otherwise in a ConfigMap.
pub async fn publish(context: FailureContext, error: &anyhow::Error) -> Result<()> {
    let FailureContext { config: Some(config), endpoints, cluster } = context else { return Ok(()) };
    let refusals = error.downcast_ref::<Refused>().into_iter().flat_map(|all| &all.0);
    let failed = FailedMachine {
        format: FailedMachine::FORMAT,
        name: config.node_name().map_or_else(network::host_name, Ok)?,
        address: config.advertise_address().or_else(network::default_route_address),
        cause: summary(error),
        at: timestamp(),
        refusals: refusals.cloned().map(Into::into).collect(),
    };
    let mut etcd = None;
    if let Some(mut cluster) = cluster.filter(|_| !error.is::<Unreachable>()) {
        let view = cluster.view().await.ok().filter(|view| view.has_quorum);
        etcd = view.and_then(|view| cluster.member(view.source).ok());
    }
    if let Some(etcd) = &etcd
        && note_beside_the_record(etcd, &failed).await.unwrap_or(false)
    {
        return Ok(());
    }
    published::publish_failure(any_api_server(&config, &endpoints, etcd), &config.pki(), None, &failed).await;
    Ok(())
}

/// Returns whether a handoff to several machines is under way. A machine that has a place needs no entry, since
/// its place shows the failure.
async fn note_beside_the_record(etcd: &Connection, failed: &FailedMachine) -> Result<bool> {
    let is_published = |it: &Record| it.phase.is_undecided() && it.group.policy().has_helping_guardians();
    let Some(Record { group, .. }) = store::read(etcd).await?.record.filter(is_published) else {
        return Ok(false);
    };
    let is_this_one = |place: &Place| {
        place.node.name == failed.name && failed.address.is_none_or(|it| it == place.node.address)
    };
    if !group.places.iter().any(is_this_one) {
        store::note(etcd, store::failure(&failed.name, Some(failed))?).await?;
    }
    Ok(true)
}

/// The shared endpoint may lead nowhere yet. So this also tries the API servers that etcd names, or else etcd's
/// hosts.
async fn any_api_server(
    config: &InitConfig,
    endpoints: &[Endpoint],
    etcd: Option<Connection>,
) -> Result<Client> {
    let (access, port) = (ApiAccess::find(&config.pki())?, config.api_port());
    let addresses = match etcd {
        Some(etcd) => {
            let prefix = normal_prefix(config.api_server_arg("etcd-prefix"));
            let objects = Objects { etcd, prefix, api_servers: Vec::new() };
            legacy::serving_addresses(&objects).await.unwrap_or_default()
        }
        None => endpoints.iter().filter_map(|it| Some(SocketAddr::new(it.address()?, port))).collect(),
    };
    let shared =
        text(&config.cluster()["controlPlaneEndpoint"]).and_then(|it| network::host_and_port(it, port));
    let mut clients = access.clients(&addresses, published::API_TIMEOUT);
    clients.extend(shared.and_then(|it| access.client(network::authority(&it), published::API_TIMEOUT).ok()));
    api::first_ready(&clients).await
}
