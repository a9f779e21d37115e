//! Where etcd runs relative to the API servers, and how much may fail.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::Serialize;

use super::legacy::{LegacyCluster, addresses_of};
use crate::etcd::{Endpoint, MemberId, MemberView, View, quorum};
use crate::handoff::model::record::{Phase, Record};
use crate::kubeadm::flags;
use crate::report::Report;
use crate::{network, text};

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
}

#[derive(Debug, PartialEq, Eq, Serialize)]
struct ApiServerUse {
    node: String,
    members: Vec<MemberId>,
    #[serde(skip)]
    description: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Tolerance {
    members_may_fail: usize,
    /// Whichever they are, with etcd's quorum and an API server left.
    machines_may_fail: usize,
}

/// A control plane's addresses, and the addresses and ports of its API server's `--etcd-servers`.
struct ControlPlane {
    name: String,
    addresses: Vec<IpAddr>,
    etcd_servers: Option<Vec<(IpAddr, u16)>>,
}

/// A member with its URLs resolved.
struct Placed<'a> {
    view: &'a MemberView,
    addresses: Vec<IpAddr>,
    client_ports: Vec<u16>,
    /// It is the first machine's, whose Node may not have registered yet.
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
            members.push(Placed {
                view,
                addresses,
                client_ports: clients.iter().map(|(_, port)| *port).collect(),
                is_new: record.is_some_and(|record| record.new_node.owns(&view.member)),
            });
        }
        Self::derive(&members, &control_planes, record.is_some_and(|record| record.phase == Phase::Complete))
    }

    fn derive(members: &[Placed], control_planes: &[ControlPlane], complete: bool) -> Self {
        let hosts = |node: &ControlPlane, member: &Placed| {
            node.name == member.view.member.name
                || member.addresses.iter().any(|address| node.addresses.contains(address))
        };
        let voters: Vec<_> = members.iter().filter(|member| !member.view.member.is_learner).collect();
        let is_stacked =
            |voter: &Placed| voter.is_new || control_planes.iter().any(|node| hosts(node, voter));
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
            let uses = |member: &&Placed| {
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
        let machines_may_fail =
            if api_servers.is_empty() { etcd_machines } else { etcd_machines.min(working.saturating_sub(1)) };

        // The handoff leaves one member, on one machine.
        let after_handoff = (!complete).then_some(Tolerance { members_may_fail: 0, machines_may_fail: 0 });
        Self {
            layout,
            api_servers,
            now: Tolerance { members_may_fail: spare, machines_may_fail },
            after_handoff,
        }
    }

    pub fn show(&self, report: &Report) {
        report.say(format_args!("\nTopology:  {} etcd", self.layout));
        for server in &self.api_servers {
            report.say(format_args!("  the API server on {} uses {}", server.node, server.description));
        }
        let (members, machines) = (self.now.members_may_fail, self.now.machines_may_fail);
        report.say(format_args!(
            "  may fail now: {}, {}",
            text::count(members, "member"),
            text::count(machines, "machine")
        ));
        if self.after_handoff.is_some() {
            report.say("  may fail after the handoff: nothing, until three control planes have joined; then 1 machine");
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
    use super::*;
    use crate::etcd::{ClusterId, Member, Status};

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
        let place = |(view, host): (_, &u8)| Placed {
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
        let found = Topology::derive(&members, &control_planes.iter().map(node).collect::<Vec<_>>(), false);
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
