//! A move as a tree, in the manner of `clusterctl describe`.

use super::picture::{LegacyNodeEntry, MachineEntry, Picture};
use super::standing::Standing;
use super::survey::{EndpointEntry, MemberEntry};
use crate::capi::gate::step::GateState;
use crate::capi::twin_rules;
use crate::etcd::quorum;
use crate::handoff::model::history::History;
use crate::text;

/// A name, a state and details.
type Row = [String; 3];

fn row(name: impl ToString, state: impl ToString, details: impl ToString) -> Row {
    // A cause can have several lines.
    [name.to_string(), state.to_string(), details.to_string().lines().next().unwrap_or_default().into()]
}

pub fn of(picture: &Picture) -> String {
    let branches = [
        gate(picture),
        machines(picture),
        legacy_members(picture),
        legacy_control_planes(picture),
        endpoints(picture),
        alarms(picture),
        workers(picture),
        tolerance(picture),
    ];
    let mut rows = vec![row("NAME", "STATE", "DETAILS"), handoff(picture)];
    let last = branches.len() - 1;
    for (index, (mut branch, leaves)) in branches.into_iter().enumerate() {
        branch[0].insert_str(0, if index == last { "└─" } else { "├─" });
        rows.push(branch);
        let count = leaves.len();
        for (number, mut leaf) in (1..).zip(leaves) {
            leaf[0].insert_str(0, if number == count { "│ └─" } else { "│ ├─" });
            rows.push(leaf);
        }
    }
    text::table(&rows.into_iter().map(Vec::from).collect::<Vec<_>>())
}

fn handoff(picture: &Picture) -> Row {
    let survey = &picture.survey;
    let details = match (picture.standing(), picture.result()) {
        (Standing::UnderWay(attempt, _), _) => {
            let goal = survey.goal.map(|goal| format!(", with the goal {goal}")).unwrap_or_default();
            format!("attempt {}, since {}{goal}", attempt.0, survey.started_at.as_deref().unwrap_or_default())
        }
        (_, Some(result)) => {
            let attempt =
                result.history.as_ref().map(|History { attempt, .. }| format!("attempt {}, ", attempt.0));
            format!("{}at {}", attempt.unwrap_or_default(), result.completed_at)
        }
        (Standing::NoHandoff, _) => "no handoff is in progress".into(),
        _ => String::new(),
    };
    row(format_args!("Cluster/{}", picture.name()), picture.phase_in_words(), details)
}

fn gate(picture: &Picture) -> (Row, Vec<Row>) {
    let objects = &picture.sight.objects;
    let state = picture.plan.gate_state(objects);
    let details = match state {
        _ if objects.has_returned_gate() => "it has come back, after it was opened",
        GateState::Closed => "Cluster API cannot reach the cluster",
        GateState::Open | GateState::Missing => "",
    };
    (row("Gate", state, details), Vec::new())
}

fn machines(picture: &Picture) -> (Row, Vec<Row>) {
    let leaf = |MachineEntry { name, state, member, place, note }| {
        let seen = picture.survey.members.iter().find(|it| Some(it.id) == member);
        let member = seen.map(role_of).or(member.map(|id| format!("member {id}")));
        let details = place.map(|place| format!("place {place}")).into_iter().chain(member).chain(note);
        row(name, state, text::joined(details, ", "))
    };
    let (all, wanted) = (picture.machines(), twin_rules::replicas(&picture.sight.objects.control_plane));
    (row("Machines", format_args!("{} of {wanted}", all.len()), ""), all.into_iter().map(leaf).collect())
}

fn role_of(member: &MemberEntry) -> String {
    let trouble = member.error.as_deref().unwrap_or("it has no leader");
    format!(
        "{} {}{}",
        member.role,
        member.id,
        if member.healthy { String::new() } else { format!(": {trouble}") }
    )
}

fn legacy_members(picture: &Picture) -> (Row, Vec<Row>) {
    let leaf =
        |it: &MemberEntry| row(&it.name, if it.healthy { "healthy" } else { "not-healthy" }, role_of(it));
    let leaves: Vec<_> = picture.legacy_members().map(leaf).collect();
    let branch = match (&picture.blind_spot, picture.result()) {
        (Some(_), Some(result)) => {
            row("Legacy members", "removed", text::list(result.removed_members.iter().map(|it| &it.name)))
        }
        (Some(cause), None) => row("Legacy members", "unknown", cause),
        (None, _) => {
            let source = picture.survey.node.as_ref().map(|node| format!("as {node} sees etcd"));
            row("Legacy members", leaves.len(), source.unwrap_or_default())
        }
    };
    (branch, leaves)
}

fn legacy_control_planes(picture: &Picture) -> (Row, Vec<Row>) {
    let leaf = |LegacyNodeEntry { name, armed }| match armed {
        Some(true) if picture.survey.stopped_retirers.contains(&name) => row(name, "stopped", "by `retire`"),
        Some(true) => row(name, "armed", ""),
        Some(false) => row(name, "not-armed", "`retire --on-handoff` does not run there"),
        None if picture.result().is_some() => row(name, "left-over", "its Node still exists"),
        None => row(name, "unknown", ""),
    };
    let leaves: Vec<_> = picture.legacy_control_planes().into_iter().map(leaf).collect();
    let is_known = picture.sight.workers.is_some() || !leaves.is_empty();
    (
        row("Legacy control planes", if is_known { leaves.len().to_string() } else { "unknown".into() }, ""),
        leaves,
    )
}

fn endpoints(picture: &Picture) -> (Row, Vec<Row>) {
    let leaf = |EndpointEntry { address, side, leads_to, error }: &EndpointEntry| match error {
        Some(cause) => row(address, "no-answer", format_args!("{side}: {cause}")),
        None if leads_to.is_empty() => row(address, "answers", side),
        None => row(address, "answers", format_args!("{side}: leads to {}", text::list(leads_to))),
    };
    (row("Endpoints", picture.endpoints.len(), ""), picture.endpoints.iter().map(leaf).collect())
}

fn alarms(picture: &Picture) -> (Row, Vec<Row>) {
    let alarms = &picture.survey.alarms;
    let state = if picture.blind_spot.is_some() {
        "unknown".into()
    } else {
        text::list(alarms.iter().map(|it| &it.alarm))
    };
    (
        row("Alarms", state, text::joined(alarms.iter().map(|it| format!("member {}", it.member)), ", ")),
        Vec::new(),
    )
}

fn workers(picture: &Picture) -> (Row, Vec<Row>) {
    let branch = match picture.workers() {
        Some(it) => row(
            "Workers",
            format_args!("{} of {} Ready", it.ready, it.total),
            format_args!("{} legacy, {} new", it.legacy, it.new),
        ),
        None => row("Workers", "unknown", "the cluster's API does not answer"),
    };
    (branch, Vec::new())
}

fn tolerance(picture: &Picture) -> (Row, Vec<Row>) {
    let objects = &picture.sight.objects;
    let branch = match &picture.survey.topology {
        Some(topology) => {
            row("May fail now", text::count(topology.now.machines_may_fail, "machine"), topology.now)
        }
        None if objects.gate().is_none() && objects.shortfall().is_none() => {
            let spare = objects.healthy_machines().saturating_sub(quorum(objects.machines.len()));
            row("May fail now", text::count(spare, "machine"), "going by the Machines' conditions")
        }
        None => row("May fail now", "unknown", ""),
    };
    (branch, Vec::new())
}
