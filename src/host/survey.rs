//! The cluster's hosts and the state of its handoff, as one control plane finds them.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use clients::etcd::{Member, View, endpoints_in};
use clients::kubeadm::PKI;
use clients::pki::Certificate;
use planner::handoff::model::{Check, Phase, Record};
use serde::{Deserialize, Serialize};

use super::identity::Identity;
use crate::capi::legacy::{ControlPlane, address};
use crate::capi::secrets;
use crate::endpoint::settings;
use crate::handoff::cluster::api::ApiAccess;
use crate::handoff::cluster::legacy::{LegacyCluster, addresses_of};
use crate::handoff::cluster::objects::Node;
use crate::handoff::cluster::{signed, store};
use crate::handoff::commands::{EtcdFlags, status};
use crate::ssh::Listed;

#[derive(Serialize, Deserialize)]
pub struct Survey {
    /// Those of the legacy side, also during a handoff.
    pub control_planes: Vec<Listed>,
    pub etcd_hosts: Vec<Listed>,
    pub workers: Vec<Listed>,
    /// The new machines that hold a place.
    pub machines: Vec<Listed>,
    /// The fingerprint of the cluster's CA.
    pub ca: String,
    /// `None` before a handoff.
    pub phase: Option<Phase>,
    /// Whether a program on this node holds the endpoint's address, so that no backend is to be added.
    pub holds_the_endpoint: bool,
    pub has_the_etcd_ca_key: bool,
    /// The server that kube-proxy or `cluster-info` had before `endpoint set`.
    pub earlier_server: Option<String>,
}

/// What a control plane reads of its cluster in etcd.
pub struct Stored {
    pub view: View,
    pub record: Option<Record>,
    pub cluster: LegacyCluster,
}

impl Stored {
    pub async fn read() -> Result<Self> {
        ControlPlane::on_this_node()?;
        let (mut etcd, access) = EtcdFlags::default().find()?;
        let view = status::find_members(&mut etcd, true).await?;
        ensure!(view.has_quorum, "etcd has no quorum: {}", view.why_no_quorum());
        let (voter, api) = (etcd.member(view.source)?, ApiAccess::find(PKI.as_ref()).ok());
        let mut record = store::read(&voter).await?.record;
        // To a later handoff, the machines of a complete one are the legacy side.
        let own = Identity::of_this_host()?;
        let runs_a_member = view.members.iter().any(|it| own.is(&Listed::of_member(&it.member)));
        record.take_if(|record| record.phase == Phase::Complete && runs_a_member);
        let cluster = LegacyCluster::read(voter, &access.prefix, api.as_ref()).await?;
        if !cluster.exists {
            let observed = format!("etcd holds no Kubernetes cluster under {}", access.prefix);
            return Err(Check::NoCluster.refuse(observed, "see `etcd-handoff check` on that host").into());
        }
        Ok(Self { view, record, cluster })
    }
}

impl Survey {
    pub async fn read() -> Result<Self> {
        let Stored { view, record, cluster } = Stored::read().await?;
        let of_node = |node: &Node| Listed::at(&node.metadata.name, &addresses_of(node));
        let (control_planes, members): (_, Vec<_>) = match &record {
            Some(Record { legacy, .. }) => (
                legacy.nodes.iter().map(|node| Listed::at(&node.name, &node.addresses)).collect(),
                legacy.members.iter().collect(),
            ),
            None => (
                cluster.control_planes.iter().map(of_node).collect(),
                view.voters().map(|voter| &voter.member).collect(),
            ),
        };
        let machines = record.iter().flat_map(|record| record.group.nodes());
        let host = match cluster.endpoint() {
            Some((host, _)) => clients::network::spellings_of(&host).await,
            None => Vec::new(),
        };
        Ok(Self {
            control_planes,
            etcd_hosts: members.into_iter().map(Listed::of_member).collect(),
            workers: cluster.workers.iter().map(of_node).collect(),
            machines: machines.map(|node| Listed::at(&node.name, &[node.address])).collect(),
            ca: signed::trusted_cas(PKI.as_ref())?.first().map(Certificate::fingerprint).unwrap_or_default(),
            phase: record.as_ref().map(|record| record.phase),
            earlier_server: settings::earlier_server(&cluster.objects).await?,
            holds_the_endpoint: address::holder_of(&host, &Default::default())?.is_some(),
            has_the_etcd_ca_key: !secrets::lacks_the_etcd_ca_key(&ControlPlane::on_this_node()?),
        })
    }
}

impl Listed {
    pub fn at(name: &str, addresses: &[IpAddr]) -> Self {
        Self { name: name.into(), addresses: addresses.iter().map(ToString::to_string).collect() }
    }

    pub fn of_member(member: &Member) -> Self {
        let urls = endpoints_in(&member.peer_urls).chain(endpoints_in(&member.client_urls));
        let mut addresses = Vec::from_iter(urls.filter(|it| !it.is_loopback()).map(|it| it.host()));
        addresses.dedup();
        Self { name: member.name.clone(), addresses }
    }
}
