//! The status of one move, gathered from the management cluster, the workload cluster's API and etcd.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use clients::etcd::MemberId;
use planner::gate::cluster_api::peer_addresses;
use planner::gate::plan::Goal;
use planner::gate::plan::kept::Kept;
use planner::gate::stranded::{self, registration::is_control_plane};
use planner::gate::{End, GateState, Machine, Node, Objects, Observation, Plan, Probe};
use planner::handoff::model::{HandoffResult, Phase};
use serde::Serialize;
use serde_json::Value;

use super::etcd_status::{self, Depth, EndpointEntry, EtcdStatus, MemberEntry, PlaceEntry, PlaceState, Side};
use super::state::HandoffState;
use crate::capi::api_endpoint::ApiEndpoint;
use crate::capi::gate::management::Management;
use crate::capi::gate::observe::Observer;
use crate::capi::gate::workload::WorkloadCluster;
use crate::capi::gate::workload_objects;
use crate::handoff::cluster::api;
use crate::handoff::commands::places;
use crate::output::report::Report;

pub struct MoveStatus {
    pub seen: Observation,
    /// What a plain `open-gate` would do.
    pub plan: Plan,
    /// If etcd cannot be read, this holds what the progress ConfigMap shows.
    pub etcd: EtcdStatus,
    /// Why etcd could not be read.
    pub etcd_error: Option<String>,
    pub gate: GateState,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum MachineState {
    /// The Machine is booting, or has left the handoff.
    NoMember,
    Failed,
    Joining,
    Verified,
    Silent,
    Leaving,
    Deleting,
    Healthy,
    NotHealthy,
    Unknown,
}

#[derive(Debug, Serialize)]
pub struct MachineEntry {
    pub name: String,
    pub state: MachineState,
    pub member: Option<MemberId>,
    pub place: Option<usize>,
    pub note: Option<String>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LegacyNodeEntry {
    pub name: String,
    /// Whether `retire --on-handoff` runs there. `None` if that is unknown, or the handoff is complete.
    pub armed: Option<bool>,
    /// What keeps it on as a worker, once the control plane is at full size.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kept_by: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct WorkerCount {
    pub ready: usize,
    pub total: usize,
    pub legacy: usize,
    pub new: usize,
}

pub struct StatusReader<'a> {
    management: &'a Management,
    observer: Observer<'a>,
}

impl<'a> StatusReader<'a> {
    pub fn new(management: &'a Management) -> Self {
        Self { management, observer: Observer::new(management) }
    }

    pub async fn read(&mut self, objects: Objects, depth: Depth) -> Result<MoveStatus> {
        let mut seen = Observation { objects: objects.clone(), ..Observation::default() };
        // While the gate is closed, a handoff is seldom complete, so etcd's status does not wait to know.
        if depth == Depth::Brief || objects.gate().is_none() {
            self.observer.look(&mut seen, Probe::Endpoint).await?;
        }
        let workload = WorkloadCluster::of(self.management, &objects.cluster).await.ok();
        let is_complete = seen.own_result().is_some();
        let needs_etcd = depth == Depth::Full || !(is_complete || seen.under_way().is_some());
        let etcd = async {
            anyhow::ensure!(needs_etcd, "it was not asked");
            etcd_status::read(self.management, &objects, workload.as_ref().filter(|_| !is_complete), depth)
                .await
        };
        let nodes = async { workload_objects::nodes(Some(self.management), workload.as_ref()?).await.ok() };
        let plan = async {
            if seen.endpoint.is_none() {
                self.observer.look(&mut seen, Probe::Endpoint).await?;
            }
            self.observer.plan(&mut seen, Goal::default()).await
        };
        let (plan, etcd, nodes) = futures::join!(plan, etcd, nodes);
        let plan = plan?;
        seen.nodes = nodes;
        if matches!(plan.end, End::FullSize) {
            // If the pods cannot be read, the next step says so.
            let probe = Probe::Pods(left_over(&seen));
            _ = self.observer.look(&mut seen, probe).await;
        }
        let etcd_error = etcd.as_ref().err().map(|error| format!("{error:#}"));
        let mut etcd = etcd.or_else(|_| without_etcd(&seen))?;
        etcd.warnings.extend(self.observer.warnings.iter().cloned());
        if let Some(mut workload) = workload.filter(|_| etcd.endpoints.is_empty() && depth == Depth::Full) {
            workload
                .learn_legacy_endpoint(seen.own_result().and_then(|it| it.result.legacy_endpoint.as_deref()));
            etcd.endpoints = endpoints_from_here(&workload).await;
        }
        Ok(MoveStatus { gate: plan.gate_state(&objects), seen, plan, etcd, etcd_error })
    }
}

fn without_etcd(seen: &Observation) -> Result<EtcdStatus> {
    let report = Report::gathering();
    if let Some(progress) = seen.under_way() {
        places::set(progress, &report);
        report.set("phase", progress.phase);
        report.set("attempt", progress.attempt);
        report.set("startedAt", &progress.started_at);
    }
    let mut etcd = EtcdStatus::of(report.into_fields(), None)?;
    for unknown in ["clusterId", "members", "alarms", "topology", "retirers", "vanishedRetirers", "attempt"] {
        etcd.fields.entry(unknown).or_insert(Value::Null);
    }
    Ok(etcd)
}

async fn endpoints_from_here(workload: &WorkloadCluster) -> Vec<EndpointEntry> {
    let (own, legacy) = (workload.endpoint.clone(), workload.legacy_endpoint.clone());
    let own_side = if legacy.is_some() { Side::New } else { Side::Both };
    let try_it = async |(side, endpoint): (Side, ApiEndpoint)| {
        let answer = async { api::require_ready(&workload.client_of(&endpoint)?).await };
        let error = answer.await.err().map(|error| format!("{error:#}"));
        EndpointEntry { address: endpoint.to_string(), side, leads_to: Vec::new(), error }
    };
    let both = legacy.map(|it| (Side::Legacy, it)).into_iter().chain(own.map(|it| (own_side, it)));
    futures::future::join_all(both.map(try_it)).await
}

impl MoveStatus {
    pub fn name(&self) -> &str {
        self.seen.objects.cluster.name()
    }

    pub fn namespace(&self) -> &str {
        self.seen.objects.cluster.namespace()
    }

    pub fn result(&self) -> Option<&HandoffResult> {
        self.seen.own_result().map(|published| &published.result)
    }

    pub fn state(&self) -> HandoffState {
        match (self.result(), &self.etcd_error, self.etcd.phase) {
            (Some(_), ..) => HandoffState::Complete,
            (_, Some(cause), None) => HandoffState::Unknown(cause.clone()),
            _ => HandoffState::of(&self.etcd, &self.seen.objects),
        }
    }

    pub fn phase(&self) -> Option<Phase> {
        match self.state() {
            HandoffState::UnderWay(_, phase) => Some(phase),
            HandoffState::Complete => Some(Phase::Complete),
            HandoffState::NoHandoff | HandoffState::Unknown(_) => None,
        }
    }

    /// etcd's status, with a place for the machine of a handoff to one.
    pub fn into_etcd(self) -> EtcdStatus {
        EtcdStatus { places: self.places(), phase: self.phase(), ..self.etcd }
    }

    pub fn phase_text(&self) -> String {
        let without = if self.etcd_error.is_some() { "unknown" } else { "none" };
        self.phase().map_or(without.into(), |phase| phase.to_string())
    }

    /// The places of the handoff under way. `status` lists none for a handoff to one machine, so that gets place 1.
    pub fn places(&self) -> Vec<PlaceEntry> {
        let (HandoffState::UnderWay(_, phase), etcd) = (self.state(), &self.etcd) else {
            return Vec::new();
        };
        let Some(only) = etcd.new_node.as_ref().filter(|_| etcd.places.is_empty()) else {
            return etcd.places.clone();
        };
        let state = match phase {
            Phase::Joining => PlaceState::Joining,
            Phase::Aborting => PlaceState::Leaving,
            _ => PlaceState::Verified,
        };
        let (name, address) = (Some(only.name.clone()), Some(only.address));
        vec![PlaceEntry { place: 1, name, address, state, ..Default::default() }]
    }

    fn is(&self, machine: &Machine, name: &str, address: Option<IpAddr>) -> bool {
        self.seen.is_known_as(machine, name, address) || machine.node_name() == Some(name)
    }

    fn runs(&self, machine: &Machine, member: &MemberEntry) -> bool {
        peer_addresses(&member.peer_urls).into_iter().any(|address| self.is(machine, &member.name, address))
    }

    pub fn machines(&self) -> Vec<MachineEntry> {
        self.seen.objects.machines.iter().map(|machine| self.machine(machine)).collect()
    }

    fn machine(&self, machine: &Machine) -> MachineEntry {
        let is_its = |place: &PlaceEntry| {
            place.name.as_ref().is_some_and(|name| self.is(machine, name, place.address))
        };
        let place = self.places().into_iter().find(is_its);
        let recipient = self.seen.own_result().and_then(|it| it.recipient_that_is(machine));
        let member =
            self.etcd.members.iter().find(|member| self.runs(machine, member)).map(|member| member.id);
        let (state, note) = match (&place, self.seen.failure_of(machine)) {
            _ if machine.is_deleting() => (MachineState::Deleting, None),
            _ if machine.is_healthy() => (MachineState::Healthy, None),
            _ if self.seen.objects.gate().is_none() => {
                (MachineState::NotHealthy, Some(machine.provisioning()))
            }
            _ if recipient.is_some() => (MachineState::Verified, None),
            (Some(place), _) => match place.state {
                PlaceState::Leaving => (MachineState::Leaving, place.cause.clone()),
                PlaceState::Joining => (MachineState::Joining, None),
                _ if place.is_silent => {
                    (MachineState::Silent, Some("its guardian is gone, so it may be down".into()))
                }
                _ => (MachineState::Verified, None),
            },
            (None, Some(failure)) => (MachineState::Failed, Some(failure.cause.clone())),
            _ if member.is_some() || matches!(self.state(), HandoffState::Unknown(_)) => {
                (MachineState::Unknown, Some(machine.provisioning()))
            }
            _ => (MachineState::NoMember, Some(machine.provisioning())),
        };
        let member = member.or(recipient.map(|it| it.member.member_id).filter(|_| self.etcd_error.is_some()));
        MachineEntry { name: machine.name().into(), state, member, place: place.map(|it| it.place), note }
    }

    /// The members that no Machine runs.
    pub fn legacy_members(&self) -> impl Iterator<Item = &MemberEntry> {
        let machines = &self.seen.objects.machines;
        self.etcd.members.iter().filter(|member| !machines.iter().any(|machine| self.runs(machine, member)))
    }

    fn is_new_control_plane(&self, node: &Node) -> bool {
        let is_its = |machine: &Machine| machine.runs_node(node) || machine.is_at(node.name(), None);
        self.places().iter().any(|place| place.name.as_deref() == Some(node.name()))
            || self.seen.objects.machines.iter().any(is_its)
    }

    pub fn legacy_control_planes(&self) -> Vec<LegacyNodeEntry> {
        let EtcdStatus { retirers, vanished_retirers, .. } = &self.etcd;
        let nodes =
            self.seen.nodes.iter().flat_map(|nodes| &nodes.all).filter(|it| !self.is_new_control_plane(it));
        if self.result().is_some() {
            let (left, kept) = (left_over(&self.seen), self.kept());
            let entry = |node: &Node| {
                let by = kept.iter().filter(|it| it.node.name() == node.name()).flat_map(|it| &it.by);
                LegacyNodeEntry {
                    name: node.name().into(),
                    armed: None,
                    kept_by: by.map(stranded::line).collect(),
                }
            };
            return nodes.filter(|node| left.iter().any(|name| name == node.name())).map(entry).collect();
        }
        let labelled = nodes.filter(|node| is_control_plane(node)).map(|node| node.name().to_owned());
        let names: BTreeSet<_> = labelled.chain(retirers.iter().chain(vanished_retirers).cloned()).collect();
        let entry = |name| LegacyNodeEntry {
            armed: self.etcd_error.is_none().then(|| retirers.contains(&name)),
            name,
            kept_by: Vec::new(),
        };
        names.into_iter().map(entry).collect()
    }

    pub fn kept(&self) -> Vec<Kept<'_>> {
        Kept::among(&left_over(&self.seen), &self.seen)
    }

    pub fn workers(&self) -> Option<WorkerCount> {
        let nodes = self.seen.nodes.as_ref()?;
        let all: Vec<_> =
            nodes.all.iter().filter(|it| !is_control_plane(it) && !self.is_new_control_plane(it)).collect();
        let (total, new) = (all.len(), nodes.new_workers().count());
        let recorded = self.result().and_then(|it| it.legacy_workers.as_ref());
        let legacy = recorded.map_or(total.saturating_sub(new), |uids| nodes.legacy_workers(uids).count());
        Some(WorkerCount { ready: all.iter().filter(|node| node.is_ready()).count(), total, legacy, new })
    }
}

/// The legacy control planes whose Nodes still exist after the handoff, and are no Machine's.
fn left_over(seen: &Observation) -> Vec<String> {
    let recorded = seen.own_result().into_iter().flat_map(|it| &it.result.legacy_nodes);
    let nodes = recorded.filter_map(|it| seen.nodes.as_ref()?.with_uid(&it.uid));
    nodes
        .filter(|node| seen.objects.machine_that_runs(node).is_none())
        .map(|node| node.name().into())
        .collect()
}
