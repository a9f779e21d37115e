//! All that can be seen of one move, from the management cluster, the adopted cluster's API and etcd.

use std::net::IpAddr;

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;

use super::standing::Standing;
use super::survey::{Depth, EndpointEntry, MemberEntry, PlaceEntry, SeatState, Side, Survey, Surveyor};
use crate::capi::api_endpoint::ApiEndpoint;
use crate::capi::gate::adopted::Adopted;
use crate::capi::gate::machine::Machine;
use crate::capi::gate::management::Management;
use crate::capi::gate::observe::{self, Observer};
use crate::capi::gate::plan::{Goal, Opening};
use crate::capi::gate::sight::{Objects, Probe, Sight, Workers};
use crate::capi::gate::step::{End, Plan};
use crate::etcd::{Endpoint, MemberId};
use crate::handoff::cluster::api;
use crate::handoff::commands::places;
use crate::handoff::model::record::Phase;
use crate::handoff::model::result::HandoffResult;
use crate::kube::{has_condition, name_of, namespace_of, uid_of};
use crate::kubeadm::CONTROL_PLANE_LABELS;
use crate::report::Report;

pub struct Picture {
    pub sight: Sight,
    /// What a plain `open-gate` would do.
    pub plan: Plan,
    /// Without etcd, what the progress ConfigMap tells.
    pub survey: Survey,
    /// Why etcd was not seen, if it was not.
    pub blind_spot: Option<String>,
    pub endpoints: Vec<EndpointEntry>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum MachineState {
    /// It is booting, or has left the handoff.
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
pub struct LegacyNodeEntry {
    pub name: String,
    /// `None` if that is unknown, or no longer matters.
    pub armed: Option<bool>,
}

#[derive(Debug, Serialize)]
pub struct WorkerCount {
    pub ready: usize,
    pub total: usize,
    pub legacy: usize,
    pub new: usize,
}

pub struct Painter<'a> {
    management: &'a Management,
    observer: Observer<'a>,
    surveyor: Surveyor<'a>,
}

impl<'a> Painter<'a> {
    pub fn new(management: &'a Management) -> Self {
        Self { management, observer: Observer::new(management, &[]), surveyor: Surveyor::new(management) }
    }

    pub async fn paint(&mut self, objects: Objects, depth: Depth) -> Result<Picture> {
        let mut sight = Sight::of(objects);
        self.observer.look(&mut sight, Probe::Endpoint).await?;
        let (objects, is_complete) = (sight.objects.clone(), sight.own_result().is_some());
        let adopted = Adopted::of(self.management, &objects.cluster).await.ok();
        let needs_etcd = depth == Depth::Full || !(is_complete || sight.bulletin().is_some());
        let survey = async {
            anyhow::ensure!(needs_etcd, "it was not asked");
            self.surveyor.survey(&objects, adopted.as_ref().filter(|_| !is_complete), depth).await
        };
        let workers = async { observe::workers(self.management, &objects).await.ok() };
        let (plan, survey, workers) =
            futures::join!(self.observer.plan(&mut sight, Goal::Open(Opening::default())), survey, workers);
        sight.workers = workers;
        if plan.as_ref().is_ok_and(|plan| matches!(plan.end, End::FullSize)) {
            // Without the pods, the next step is unknown.
            _ = self.observer.look(&mut sight, Probe::Pods(Vec::new())).await;
        }
        let blind_spot = survey.as_ref().err().map(|error| format!("{error:#}"));
        let mut survey = survey.or_else(|_| without_etcd(&sight))?;
        survey.warnings.extend(self.observer.warnings.iter().cloned());

        let mut endpoints = survey.endpoints.clone();
        if let Some(adopted) = adopted.filter(|_| endpoints.is_empty() && depth == Depth::Full) {
            adopted.learn_legacy_endpoint(
                sight.own_result().and_then(|it| it.result.legacy_endpoint.as_deref()),
            );
            endpoints = endpoints_from_here(&adopted).await;
        }
        Ok(Picture { sight, plan: plan?, survey, blind_spot, endpoints })
    }
}

fn without_etcd(sight: &Sight) -> Result<Survey> {
    let report = Report::gathering();
    if let Some(bulletin) = sight.bulletin() {
        places::set(bulletin, &report);
        report.set("phase", bulletin.phase);
        report.set("attempt", bulletin.attempt);
        report.set("startedAt", &bulletin.started_at);
    }
    let mut survey = Survey::of(report.into_fields(), None)?;
    for unknown in ["clusterId", "members", "alarms", "topology", "retirers", "vanishedRetirers", "attempt"] {
        survey.fields.entry(unknown).or_insert(Value::Null);
    }
    Ok(survey)
}

async fn endpoints_from_here(adopted: &Adopted) -> Vec<EndpointEntry> {
    let (own, legacy) = (adopted.own_endpoint().cloned(), adopted.legacy_endpoint());
    let own_side = if legacy.is_some() { Side::New } else { Side::Both };
    let try_it = async |(side, endpoint): (Side, ApiEndpoint)| {
        let answer = async { api::require_ready(&adopted.client_of(&endpoint)?).await };
        let error = answer.await.err().map(|error| format!("{error:#}"));
        EndpointEntry { address: endpoint.to_string(), side, leads_to: Vec::new(), error }
    };
    let both = legacy.map(|it| (Side::Legacy, it)).into_iter().chain(own.map(|it| (own_side, it)));
    futures::future::join_all(both.map(try_it)).await
}

impl Picture {
    pub fn name(&self) -> &str {
        name_of(&self.sight.objects.cluster)
    }

    pub fn namespace(&self) -> &str {
        namespace_of(&self.sight.objects.cluster)
    }

    pub fn result(&self) -> Option<&HandoffResult> {
        self.sight.own_result().map(|published| &published.result)
    }

    pub fn standing(&self) -> Standing {
        match (self.result(), &self.blind_spot, self.survey.phase) {
            (Some(_), ..) => Standing::Complete,
            (_, Some(cause), None) => Standing::Unknown(cause.clone()),
            _ => Standing::of(&self.survey, &self.sight.objects),
        }
    }

    pub fn phase(&self) -> Option<Phase> {
        match self.standing() {
            Standing::UnderWay(_, phase) => Some(phase),
            Standing::Complete => Some(Phase::Complete),
            Standing::NoHandoff | Standing::Unknown(_) => None,
        }
    }

    pub fn phase_in_words(&self) -> String {
        let without = if self.blind_spot.is_some() { "unknown" } else { "none" };
        self.phase().map_or(without.into(), |phase| phase.to_string())
    }

    /// Those of the handoff under way. One to a single machine has no places, and is shown as if it had.
    pub fn places(&self) -> Vec<PlaceEntry> {
        let (Standing::UnderWay(_, phase), survey) = (self.standing(), &self.survey) else {
            return Vec::new();
        };
        let Some(only) = survey.new_node.as_ref().filter(|_| survey.places.is_empty()) else {
            return survey.places.clone();
        };
        let state = match phase {
            Phase::Joining => SeatState::Joining,
            Phase::Aborting => SeatState::Leaving,
            _ => SeatState::Verified,
        };
        vec![PlaceEntry {
            place: 1,
            name: Some(only.name.clone()),
            address: Some(only.address),
            state,
            ..Default::default()
        }]
    }

    fn is(&self, machine: &Machine, name: &str, address: Option<IpAddr>) -> bool {
        self.sight.is_known_as(machine, name, address) || machine.0["status"]["nodeRef"]["name"] == name
    }

    fn runs(&self, machine: &Machine, member: &MemberEntry) -> bool {
        let peers = Endpoint::parse_arguments(&member.peer_urls).unwrap_or_default();
        peers.iter().any(|peer| self.is(machine, &member.name, peer.address()))
    }

    pub fn machines(&self) -> Vec<MachineEntry> {
        self.sight.objects.machines.iter().map(|machine| self.machine(machine)).collect()
    }

    fn machine(&self, machine: &Machine) -> MachineEntry {
        let is_its = |place: &PlaceEntry| {
            place.name.as_ref().is_some_and(|name| self.is(machine, name, place.address))
        };
        let place = self.places().into_iter().find(is_its);
        let heir = self.sight.own_result().and_then(|it| it.heirs.iter().find(|heir| heir.is(machine)));
        let member =
            self.survey.members.iter().find(|member| self.runs(machine, member)).map(|member| member.id);
        let (state, note) = match (&place, self.sight.failure_of(machine)) {
            _ if machine.is_deleting() => (MachineState::Deleting, None),
            _ if machine.is_healthy() => (MachineState::Healthy, None),
            _ if self.sight.objects.gate().is_none() => {
                (MachineState::NotHealthy, Some(machine.provisioning()))
            }
            _ if heir.is_some() => (MachineState::Verified, None),
            (Some(place), _) => match place.state {
                SeatState::Leaving => (MachineState::Leaving, place.cause.clone()),
                SeatState::Joining => (MachineState::Joining, None),
                _ if place.is_silent => {
                    (MachineState::Silent, Some("its guardian is gone, so it may be down".into()))
                }
                _ => (MachineState::Verified, None),
            },
            (None, Some(failure)) => (MachineState::Failed, Some(failure.cause.clone())),
            _ if member.is_some() || matches!(self.standing(), Standing::Unknown(_)) => {
                (MachineState::Unknown, Some(machine.provisioning()))
            }
            _ => (MachineState::NoMember, Some(machine.provisioning())),
        };
        let recorded = heir.map(|heir| heir.member.member_id).filter(|_| self.blind_spot.is_some());
        MachineEntry {
            name: machine.name().into(),
            state,
            member: member.or(recorded),
            place: place.map(|it| it.place),
            note,
        }
    }

    /// The members that no Machine runs.
    pub fn legacy_members(&self) -> impl Iterator<Item = &MemberEntry> {
        let machines = &self.sight.objects.machines;
        self.survey.members.iter().filter(|member| !machines.iter().any(|machine| self.runs(machine, member)))
    }

    fn is_new(&self, node: &Value) -> bool {
        self.places().iter().any(|place| place.name.as_deref() == Some(name_of(node)))
            || self
                .sight
                .objects
                .machines
                .iter()
                .any(|it| it.runs_node(node) || it.is_at(name_of(node), None))
    }

    pub fn legacy_control_planes(&self) -> Vec<LegacyNodeEntry> {
        let Survey { retirers, vanished_retirers, .. } = &self.survey;
        let nodes = self.sight.workers.iter().flat_map(|workers| &workers.nodes);
        if let Some(result) = self.result() {
            let recorded = nodes.filter(|node| result.legacy_nodes.iter().any(|it| it.uid == uid_of(node)));
            let left = recorded.filter(|node| !self.is_new(node));
            return left.map(|node| LegacyNodeEntry { name: name_of(node).into(), armed: None }).collect();
        }
        let labelled = nodes
            .filter(|node| is_control_plane(node) && !self.is_new(node))
            .map(|node| name_of(node).to_owned());
        let names: std::collections::BTreeSet<_> =
            labelled.chain(retirers.iter().chain(vanished_retirers).cloned()).collect();
        let entry = |name| LegacyNodeEntry {
            armed: self.blind_spot.is_none().then(|| retirers.contains(&name)),
            name,
        };
        names.into_iter().map(entry).collect()
    }

    pub fn workers(&self) -> Option<WorkerCount> {
        let workers @ Workers { nodes, .. } = self.sight.workers.as_ref()?;
        let all: Vec<_> = nodes.iter().filter(|node| !is_control_plane(node) && !self.is_new(node)).collect();
        let (total, new) = (all.len(), workers.new_ones().count());
        let recorded = self.result().and_then(|it| it.legacy_workers.as_ref());
        let legacy = recorded.map_or(total.saturating_sub(new), |uids| workers.legacy_ones(uids).count());
        Some(WorkerCount {
            ready: all.iter().filter(|node| has_condition(node, "Ready")).count(),
            total,
            legacy,
            new,
        })
    }
}

fn is_control_plane(node: &Value) -> bool {
    CONTROL_PLANE_LABELS.iter().any(|label| node["metadata"]["labels"][label].is_string())
}
