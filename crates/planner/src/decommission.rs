//! Whether the legacy hosts may be switched off, and wiped.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::etcd::{ClusterId, Member};
use crate::gate::plan::kept::Kept;
use crate::gate::stranded::registration::is_control_plane;
use crate::gate::{Drain, Node, Observation, Reason, stranded};
use crate::handoff::model::{HandoffResult, LegacyNode, SnapshotCopy};
use crate::hosts::HostReason;
use crate::refusal::{Refusal, Refused};
use crate::text;

/// On the result's ConfigMap: when `decommission` switched the last legacy host off.
pub const ANNOTATION: &str = "etcd-handoff/decommissioned";

/// What a legacy host must know of a complete handoff.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Completed {
    pub cluster: ClusterId,
    pub nodes: Vec<LegacyNode>,
    pub members: Vec<Member>,
    pub snapshots: Vec<SnapshotCopy>,
    /// The addresses of the control planes that run the cluster now.
    pub current: Vec<IpAddr>,
    /// The fingerprints of the cluster's CAs.
    pub cas: Vec<String>,
    /// Each `HOST:PORT` at which the cluster's clients reach its API.
    pub endpoints: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    SwitchingOff,
    SwitchedOff,
    /// It stays so, since what is left to wipe can be seen.
    Wiping,
}

/// What a host finds of itself.
#[derive(Debug, Clone, Default)]
pub struct Host {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    /// It has the address of a legacy control plane.
    pub is_a_node: bool,
    /// It has the address of a legacy member.
    pub is_a_member: bool,
    pub stage: Option<Stage>,
    /// It has an API server's manifest and key, and this cluster's CA. `kubeadm reset` deletes the key.
    pub has_its_control_plane: bool,
    /// The cluster to which the data of its etcd belongs.
    pub etcd_cluster: Option<ClusterId>,
    /// A kubelet or an etcd could start, although `stage` says that they are switched off.
    pub is_in_service: bool,
    /// An endpoint that this host answers.
    pub holds: Option<String>,
    /// The other hosts that are connected to its etcd or its load balancer.
    pub clients: Vec<String>,
}

impl Host {
    pub fn may_be_switched_off(&self, completed: &Completed, is_needed_in_vain: bool) -> Result<(), Refusal> {
        self.require_legacy(completed)?;
        let name = &self.name;
        let (observed, fix) = match (&self.holds, self.clients.as_slice()) {
            _ if is_needed_in_vain => return Ok(()),
            (Some(endpoint), _) => (
                format!("{name} has the address of the endpoint {endpoint}"),
                "move that address or its name to another host",
            ),
            (None, []) => return Ok(()),
            (None, clients) => {
                (format!("{name} still has clients: {}", text::first(clients, 10, ", ")), "repoint them")
            }
        };
        Err(HostReason::HostNeeded
            .refuse(observed, format!("{fix}; or leave the host on, with --skip-host {name}")))
    }

    pub fn may_be_wiped(&self, completed: &Completed) -> Result<(), Refusal> {
        self.require_legacy(completed)?;
        let name = &self.name;
        if self.stage < Some(Stage::SwitchedOff) {
            let fix = format!(
                "run `decommission` without --wipe first; or, if it stays on, add --skip-host {name}"
            );
            return Err(
                HostReason::NotDecommissioned.refuse(format!("{name} has not been switched off"), fix)
            );
        }
        if self.is_a_member && self.etcd_cluster.is_none() && self.stage < Some(Stage::Wiping) {
            let fix = format!("wipe that host yourself, and add --skip-host {name}");
            return Err(
                HostReason::HostNotPrepared.refuse(format!("etcd's data is not to be found on {name}"), fix)
            );
        }
        let fix = format!("leave it alone, with --skip-host {name}");
        let refusal = HostReason::HostInUse.refuse(format!("{name} has been put into service again"), fix);
        if self.is_in_service { Err(refusal) } else { Ok(()) }
    }

    /// An address may have passed to another machine, and a machine to another use.
    fn require_legacy(&self, completed: &Completed) -> Result<(), Refusal> {
        let why = if !self.is_a_node && !self.is_a_member {
            "it has the address of no legacy host"
        } else if self.addresses.iter().any(|address| completed.current.contains(address)) {
            "it is one of the cluster's control planes now"
        } else if self.etcd_cluster.is_some_and(|cluster| cluster != completed.cluster) {
            "its etcd is of another cluster"
        } else if !self.is_a_node && self.stage.is_none() && self.etcd_cluster.is_none() {
            "etcd's data is not to be found there, as when a script or a container runs it"
        } else if self.is_a_node
            && !self.has_its_control_plane
            && (self.stage.is_none() || self.is_in_service)
        {
            "it has no control plane of this cluster"
        } else {
            return Ok(());
        };
        let fix = "give the legacy host itself to --legacy; or, if that is gone or has another use, add --skip-host";
        Err(HostReason::WrongHost.refuse(format!("{} is no legacy host: {why}", self.name), fix))
    }
}

fn addresses_of(node: &Node) -> impl Iterator<Item = IpAddr> {
    node.status.addresses.iter().flatten().filter_map(|entry| entry.address.parse().ok())
}

/// The control planes that are not of the legacy side.
fn current<'a>(nodes: &'a [Node], result: &HandoffResult) -> impl Iterator<Item = &'a Node> {
    let is_new = |node: &&Node| result.legacy_nodes.iter().all(|it| it.uid != node.uid());
    nodes.iter().filter(|node| is_control_plane(node)).filter(is_new)
}

pub fn current_addresses(nodes: &[Node], result: &HandoffResult) -> Vec<IpAddr> {
    current(nodes, result).flat_map(addresses_of).collect()
}

pub fn require_full_size(nodes: &[Node], result: &HandoffResult) -> Result<(), Refusal> {
    let (ready, wanted) =
        (current(nodes, result).filter(|node| node.is_ready()).count(), result.members().len());
    let observed = format!("{ready} of {wanted} new control planes are Ready");
    let refusal = Reason::NotFullSize.refuse(observed, "mend the others, and run this again");
    if ready < wanted { Err(refusal) } else { Ok(()) }
}

/// The Nodes of these legacy control planes. A kubelet that restarts registers its Node anew, with the same address.
pub fn nodes_of<'a>(nodes: &'a [Node], legacy: &[LegacyNode]) -> Vec<&'a Node> {
    let is = |node: &Node, it: &LegacyNode| {
        let has_returned =
            !is_control_plane(node) && addresses_of(node).any(|own| it.addresses.contains(&own));
        node.name() == it.name && (node.uid() == it.uid || has_returned)
    };
    nodes.iter().filter(|node| legacy.iter().any(|it| is(node, it))).collect()
}

/// `seen` has the Nodes, and the pods of those that are `leaving`.
pub fn drains(seen: &Observation, leaving: &[&Node], may_strand: bool) -> Result<Vec<Drain>, Refused> {
    let names = Vec::from_iter(leaving.iter().map(|node| node.name().to_owned()));
    let refusal = |Kept { node, by }| {
        let fix = format!(
            "{}. To keep that host as a worker, add --skip-host {}; to give these up, --skip-check stranded-pod",
            stranded::remedies(&by),
            node.name()
        );
        Reason::StrandedPod
            .refuse(format!("{} is still needed, for {}", node.name(), stranded::described(&by)), fix)
    };
    Refused::unless_empty(
        Kept::among(&names, seen).into_iter().filter(|_| !may_strand).map(refusal).collect(),
    )?;
    let going = Rc::new(BTreeSet::from_iter(leaving.iter().map(|node| node.uid().to_owned())));
    Ok(leaving
        .iter()
        .map(|it| Drain { node: it.id(), is_worker: false, going: going.clone(), may_strand })
        .collect())
}

/// The next step once no legacy Node is left. A waived or manual drain can leave a pod unschedulable.
pub fn last_step(seen: &Observation, is_decommissioned: bool, decommission: &str) -> String {
    let Some((nodes, pods)) = seen.nodes.as_ref().zip(seen.pods.as_ref()) else {
        return "unknown: the legacy Nodes are gone, but the cluster's pods cannot be listed from here"
            .into();
    };
    let nodes: Vec<_> = nodes.all.iter().collect();
    let pending = pods.iter().filter(|pod| !pod.belongs_to_node && !pod.is_terminating);
    let stranded: Vec<_> = pending.filter_map(|pod| Some((pod, pod.unschedulable_on(&nodes)?))).collect();
    if !stranded.is_empty() {
        let (pods, remedies) = (stranded::described(&stranded), stranded::remedies(&stranded));
        return format!("the legacy Nodes are gone, but no Node can run {pods}\n  fix: {remedies}");
    }
    if is_decommissioned { "none; the move is complete" } else { decommission }.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn completed() -> Completed {
        let (nodes, members, snapshots, cas, endpoints) = Default::default();
        Completed {
            cluster: ClusterId(1),
            current: vec![[10, 0, 0, 9].into()],
            nodes,
            members,
            snapshots,
            cas,
            endpoints,
        }
    }

    fn retired() -> Host {
        let (addresses, etcd_cluster) = (vec![[10, 0, 0, 1].into()], Some(ClusterId(1)));
        Host {
            addresses,
            is_a_node: true,
            is_a_member: true,
            has_its_control_plane: true,
            etcd_cluster,
            ..Host::default()
        }
    }

    #[test]
    fn no_other_host_is_switched_off_or_wiped_whatever_is_waived() {
        let off = Host { stage: Some(Stage::SwitchedOff), ..retired() };
        assert_eq!(
            (off.may_be_switched_off(&completed(), false), off.may_be_wiped(&completed())),
            (Ok(()), Ok(()))
        );
        for other in [
            Host { is_a_node: false, is_a_member: false, ..off.clone() },
            Host { addresses: completed().current, ..off.clone() },
            Host { etcd_cluster: Some(ClusterId(2)), ..off.clone() },
            Host { has_its_control_plane: false, ..retired() },
            Host { is_a_node: false, etcd_cluster: None, ..retired() },
            Host { has_its_control_plane: false, is_in_service: true, ..off.clone() },
        ] {
            for verdict in [other.may_be_switched_off(&completed(), true), other.may_be_wiped(&completed())] {
                assert!(verdict.unwrap_err().is(HostReason::WrongHost), "{other:?}");
            }
        }
    }

    #[test]
    fn a_host_is_wiped_only_in_a_later_run_and_only_while_it_is_off() {
        let wipe =
            |stage, is_in_service| Host { stage, is_in_service, ..retired() }.may_be_wiped(&completed());
        for stage in [None, Some(Stage::SwitchingOff)] {
            assert!(wipe(stage, false).unwrap_err().is(HostReason::NotDecommissioned));
        }
        assert!(wipe(Some(Stage::SwitchedOff), true).unwrap_err().is(HostReason::HostInUse));
        let unreadable = |stage| Host { stage, etcd_cluster: None, ..retired() }.may_be_wiped(&completed());
        assert!(unreadable(Some(Stage::SwitchedOff)).unwrap_err().is(HostReason::HostNotPrepared));
        assert_eq!(unreadable(Some(Stage::Wiping)), Ok(()));
    }

    #[test]
    fn the_endpoint_or_a_client_keeps_a_host_on() {
        for needed in [
            Host { holds: Some("api:6443".into()), ..retired() },
            Host { clients: vec!["a".into()], ..retired() },
        ] {
            assert!(needed.may_be_switched_off(&completed(), false).unwrap_err().is(HostReason::HostNeeded));
            assert_eq!(needed.may_be_switched_off(&completed(), true), Ok(()));
        }
    }
}
