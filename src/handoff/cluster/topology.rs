//! Where etcd runs relative to the API servers, and how much may fail.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use clients::etcd::{Endpoint, MemberId, MemberView, View, quorum};
use clients::kubeadm::flags;
use clients::network;
use planner::handoff::model::size::tolerance;
use planner::handoff::model::{Phase, Record, Size};
use planner::text;
use serde::{Deserialize, Serialize};

use super::api_health::{self, ApiServerHealth, Health};
use super::legacy::{LegacyCluster, addresses_of};
use crate::output::report::Report;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Layout {
    Stacked,
    External,
    Mixed,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Topology {
    layout: Layout,
    api_servers: Vec<ApiServerUse>,
    now: Tolerance,
    /// `None` once the handoff is complete.
    after_handoff: Option<Tolerance>,
    /// The lowest tolerance at any point of the planned handoff. Only `check` sets it.
    #[serde(skip_serializing_if = "Option::is_none")]
    least_during_handoff: Option<Tolerance>,
    /// What is wrong with each API server that is not ready.
    #[serde(skip)]
    unready: Vec<String>,
    #[serde(skip)]
    ready_api_servers: Option<usize>,
    #[serde(skip)]
    legacy_voters: usize,
    #[serde(skip)]
    size: Size,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
struct ApiServerUse {
    node: String,
    members: Vec<MemberId>,
    /// `None` if this machine cannot tell.
    ready: Option<bool>,
    #[serde(skip)]
    description: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Tolerance {
    members_may_fail: usize,
    /// How many machines may fail, in the worst case, with etcd's quorum and an API server left.
    pub machines_may_fail: usize,
    api_servers_may_fail: usize,
}

impl Tolerance {
    /// The tolerance of `size` stacked control planes.
    fn of(size: Size) -> Self {
        let members = tolerance(size.count());
        Self {
            members_may_fail: members,
            machines_may_fail: members,
            api_servers_may_fail: size.count().saturating_sub(1),
        }
    }
}

impl fmt::Display for Tolerance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = [
            (self.members_may_fail, "member"),
            (self.machines_may_fail, "machine"),
            (self.api_servers_may_fail, "API server"),
        ];
        f.write_str(&text::list(counts.map(|(number, noun)| text::count(number, noun))))
    }
}

/// A control plane's addresses, and the addresses and ports of its API server's `--etcd-servers`.
struct ControlPlane {
    name: String,
    addresses: Vec<IpAddr>,
    etcd_servers: Option<Vec<(IpAddr, u16)>>,
}

/// A member with its URLs resolved.
struct ResolvedMember<'a> {
    view: &'a MemberView,
    addresses: Vec<IpAddr>,
    client_ports: Vec<u16>,
    /// Whether it runs on a new machine, whose Node may not have registered yet.
    is_new: bool,
}

impl Topology {
    pub async fn of(view: &View, kubernetes: &LegacyCluster, record: Option<&Record>) -> Self {
        let mut control_planes = Vec::new();
        for node in &kubernetes.control_planes {
            let server = kubernetes.api_servers.iter().find(|server| server.node == node.metadata.name);
            let etcd_servers = match server.and_then(|server| flags::last(&server.flags, "etcd-servers")) {
                Some(urls) => Some(resolve(urls.split(',')).await),
                None => None,
            };
            control_planes.push(ControlPlane {
                name: node.metadata.name.clone(),
                addresses: addresses_of(node),
                etcd_servers,
            });
        }
        let mut members = Vec::new();
        for view in &view.members {
            let peers = resolve(view.member.peer_urls.iter().map(String::as_str)).await;
            let clients = resolve(view.member.client_urls.iter().map(String::as_str)).await;
            let addresses = peers
                .iter()
                .chain(&clients)
                .map(|(address, _)| *address)
                .filter(|a| !a.is_loopback())
                .collect();
            members.push(ResolvedMember {
                view,
                addresses,
                client_ports: clients.iter().map(|(_, port)| *port).collect(),
                is_new: record.is_some_and(|record| record.group.place_of(&view.member).is_some()),
            });
        }
        let servers = api_health::of(kubernetes).await;
        let ready = servers.iter().filter(|server| server.health == Health::Ready).count();
        let can_tell = !kubernetes.objects.api_servers.is_empty()
            || servers.iter().all(|server| server.health == Health::Closed);
        let mut topology = Self::derive(&members, &control_planes, Some(ready).filter(|_| can_tell));
        topology.note_health(&servers);
        topology.size = record.map_or(Size::fit_for(topology.legacy_voters), |record| record.group.wanted);
        let is_complete = record.is_some_and(|record| record.phase == Phase::Complete);
        Self { after_handoff: (!is_complete).then(|| Tolerance::of(topology.size)), ..topology }
    }

    fn note_health(&mut self, servers: &[ApiServerHealth]) {
        for used in &mut self.api_servers {
            let server = servers.iter().find(|server| server.node.as_ref() == Some(&used.node));
            used.ready = server.and_then(|server| server.health.is_ready());
        }
        let is_unready =
            |server: &&ApiServerHealth| !server.health.is_ready().unwrap_or(self.ready_api_servers.is_none());
        self.unready = servers.iter().filter(is_unready).map(ToString::to_string).collect();
    }

    /// Adds the tolerances during and after a planned handoff to `size` machines.
    pub fn planning(self, size: Size) -> Self {
        let (now, after) = (self.now, Tolerance::of(size));
        let least = Tolerance {
            members_may_fail: now.members_may_fail.min(size.least_tolerance(self.legacy_voters)),
            machines_may_fail: now.machines_may_fail.min(after.machines_may_fail),
            api_servers_may_fail: now.api_servers_may_fail.min(after.api_servers_may_fail),
        };
        Self {
            after_handoff: self.after_handoff.map(|_| after),
            least_during_handoff: Some(least),
            size,
            ..self
        }
    }

    fn derive(members: &[ResolvedMember], control_planes: &[ControlPlane], ready: Option<usize>) -> Self {
        let hosts = |node: &ControlPlane, member: &ResolvedMember| {
            node.name == member.view.member.name
                || member.addresses.iter().any(|address| node.addresses.contains(address))
        };
        let voters: Vec<_> = members.iter().filter(|member| !member.view.member.is_learner).collect();
        let is_stacked =
            |voter: &ResolvedMember| voter.is_new || control_planes.iter().any(|node| hosts(node, voter));
        let stacked = voters.iter().filter(|voter| is_stacked(voter)).count();
        let layout = match stacked {
            0 => Layout::External,
            all if all == voters.len() => Layout::Stacked,
            _ => Layout::Mixed,
        };

        let (mut api_servers, mut working) = (Vec::new(), 0_usize);
        for (node, servers) in
            control_planes.iter().filter_map(|node| Some((node, node.etcd_servers.as_ref()?)))
        {
            let uses = |member: &&ResolvedMember| {
                servers.iter().any(|(address, port)| {
                    member.client_ports.contains(port)
                        && if address.is_loopback() {
                            hosts(node, member)
                        } else {
                            member.addresses.contains(address)
                        }
                })
            };
            let used: Vec<_> = members.iter().filter(uses).map(|member| member.view).collect();
            working += usize::from(used.iter().any(|view| view.is_healthy()));
            let description = text::list(used.iter().map(|view| &view.member));
            api_servers.push(ApiServerUse {
                node: node.name.clone(),
                members: used.iter().map(|view| view.member.id).collect(),
                ready: None,
                description,
            });
        }

        let mut per_machine: BTreeMap<Option<IpAddr>, usize> = BTreeMap::new();
        for voter in voters.iter().filter(|voter| voter.view.is_healthy()) {
            *per_machine.entry(voter.addresses.first().copied()).or_default() += 1;
        }
        let spare = per_machine.values().sum::<usize>().saturating_sub(quorum(voters.len()));
        let mut fullest_first: Vec<_> = per_machine.into_values().collect();
        fullest_first.sort_by(|a, b| b.cmp(a));
        let etcd_machines = (1..=fullest_first.len())
            .take_while(|lost| fullest_first[..*lost].iter().sum::<usize>() <= spare)
            .count();
        let api_servers_may_fail = ready.unwrap_or(working).saturating_sub(1);
        let is_unknown = api_servers.is_empty() && ready.is_none();
        let machines_may_fail =
            if is_unknown { etcd_machines } else { etcd_machines.min(api_servers_may_fail) };
        Self {
            layout,
            api_servers,
            now: Tolerance { members_may_fail: spare, machines_may_fail, api_servers_may_fail },
            after_handoff: None,
            least_during_handoff: None,
            unready: Vec::new(),
            ready_api_servers: ready,
            legacy_voters: voters.len(),
            size: Size::ONE,
        }
    }

    pub fn has_no_api_server(&self) -> bool {
        self.ready_api_servers == Some(0)
    }

    pub fn show(&self, report: &Report) {
        report.say(format_args!("\nTopology:  {} etcd", self.layout));
        for server in &self.api_servers {
            report.say(format_args!("  the API server on {} uses {}", server.node, server.description));
        }
        self.unready.iter().for_each(|server| report.say(format_args!("  {server}")));
        if self.has_no_api_server() {
            report.say(format_args!("  no API server serves\n  fix: {}", api_health::FIX));
        }
        report.say(format_args!("  may fail now: {}", self.now));
        if let Some(least) = self.least_during_handoff {
            report.say(format_args!(
                "  may fail throughout a handoff to {}: {least}",
                text::count(self.size.count(), "machine")
            ));
        }
        match self.after_handoff {
            Some(after) if self.size.is_several() => report.say(format_args!("  may fail after the handoff: {after}")),
            Some(_) => report.say("  may fail after the handoff: nothing, until three control planes have joined; then 1 machine"),
            None => {}
        }
        report.set("topology", self);
    }
}

async fn resolve(urls: impl Iterator<Item = &str>) -> Vec<(IpAddr, u16)> {
    let mut resolved = Vec::new();
    for endpoint in urls.filter_map(|url| url.parse::<Endpoint>().ok()) {
        let addresses = network::resolve(&endpoint.host()).await.unwrap_or_default();
        resolved.extend(addresses.into_iter().map(|address| (address, endpoint.port)));
    }
    resolved
}

#[cfg(test)]
mod tests {
    use clients::etcd::{ClusterId, Member, Status};

    use super::*;

    /// Members and control planes are given by the last byte of their address; 1 is loopback.
    fn topology(member_hosts: &[u8], control_planes: &[(u8, &[u8])]) -> (Layout, usize, usize, Vec<usize>) {
        let address = |host: u8| IpAddr::from(if host == 1 { [127, 0, 0, 1] } else { [10, 0, 0, host] });
        let view = |index: usize| {
            let id = MemberId(index as u64);
            let member =
                Member { id, name: "m".into(), peer_urls: vec![], client_urls: vec![], is_learner: false };
            MemberView { member, status: Ok(Status::of_follower(ClusterId(1), id, MemberId(0))) }
        };
        let views: Vec<_> = (0..member_hosts.len()).map(view).collect();
        let place = |(view, host): (_, &u8)| ResolvedMember {
            view,
            addresses: vec![address(*host)],
            client_ports: vec![2379],
            is_new: false,
        };
        let members: Vec<_> = views.iter().zip(member_hosts).map(place).collect();
        let node = |(host, servers): &(u8, &[u8])| ControlPlane {
            name: host.to_string(),
            addresses: vec![address(*host)],
            etcd_servers: Some(servers.iter().map(|server| (address(*server), 2379)).collect()),
        };
        let found = Topology::derive(&members, &control_planes.iter().map(node).collect::<Vec<_>>(), None);
        let used = found.api_servers.iter().map(|server| server.members.len()).collect();
        (found.layout, found.now.members_may_fail, found.now.machines_may_fail, used)
    }

    #[test]
    fn machines_are_limited_by_quorum_by_api_servers_and_by_members_that_share_one() {
        let (local, external): (&[u8], &[u8]) = (&[1], &[5, 6, 7]);
        assert_eq!(
            topology(&[2, 3, 4], &[(2, local), (3, local), (4, local)]),
            (Layout::Stacked, 1, 1, vec![1, 1, 1])
        );
        assert_eq!(topology(&[5, 6, 7], &[(2, external)]), (Layout::External, 1, 0, vec![3]));
        assert_eq!(topology(&[5, 6, 7, 8], &[(2, external), (8, local)]), (Layout::Mixed, 1, 1, vec![3, 1]));
        assert_eq!(
            topology(&[5, 5, 6], &[(2, external), (3, external)]),
            (Layout::External, 1, 0, vec![3, 3])
        );
    }
}
