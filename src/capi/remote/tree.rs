//! A move as a tree, in the manner of `clusterctl describe`.

use clients::etcd::quorum;
use planner::gate::GateState;
use planner::handoff::model::history::History;
use planner::text;

use super::etcd_status::{EndpointEntry, MemberEntry};
use super::move_status::{LegacyNodeEntry, MachineEntry, MoveStatus, WorkerCount};
use super::state::HandoffState;

/// A name, a state and details.
type Row = [String; 3];

fn row(name: impl ToString, state: impl ToString, details: impl ToString) -> Row {
    // A cause can have several lines.
    [name.to_string(), state.to_string(), details.to_string().lines().next().unwrap_or_default().into()]
}

pub fn of(status: &MoveStatus) -> String {
    let branches = [
        (gate(status), Vec::new()),
        machines(status),
        legacy_members(status),
        legacy_control_planes(status),
        endpoints(status),
        (alarms(status), Vec::new()),
        (workers(status), Vec::new()),
        (tolerance(status), Vec::new()),
    ];
    let mut rows = vec![row("NAME", "STATE", "DETAILS"), handoff(status)];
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

fn handoff(status: &MoveStatus) -> Row {
    let etcd = &status.etcd;
    let details = match (status.state(), status.result()) {
        (HandoffState::UnderWay(attempt, _), _) => {
            let goal = etcd.goal.map(|goal| format!(", with the goal {goal}")).unwrap_or_default();
            format!("attempt {}, since {}{goal}", attempt.0, etcd.started_at.as_deref().unwrap_or_default())
        }
        (_, Some(result)) => {
            let attempt =
                result.history.as_ref().map(|History { attempt, .. }| format!("attempt {}, ", attempt.0));
            format!("{}at {}", attempt.unwrap_or_default(), result.completed_at)
        }
        (HandoffState::NoHandoff, _) => "no handoff is in progress".into(),
        _ => String::new(),
    };
    row(format_args!("Cluster/{}", status.name()), status.phase_text(), details)
}

fn gate(status: &MoveStatus) -> Row {
    let details = match status.gate {
        _ if status.seen.objects.has_returned_gate() => "it has come back, after it was opened",
        GateState::Closed => "Cluster API cannot reach the cluster",
        GateState::Open | GateState::Missing => "",
    };
    row("Gate", status.gate, details)
}

fn machines(status: &MoveStatus) -> (Row, Vec<Row>) {
    let leaf = |MachineEntry { name, state, member, place, note }| {
        let seen = status.etcd.members.iter().find(|it| Some(it.id) == member);
        let member = seen.map(role_of).or(member.map(|id| format!("member {id}")));
        let details = place.map(|place| format!("place {place}")).into_iter().chain(member).chain(note);
        row(name, state, text::joined(details, ", "))
    };
    let (all, wanted) = (status.machines(), status.seen.objects.control_plane.spec.replicas());
    (row("Machines", format_args!("{} of {wanted}", all.len()), ""), all.into_iter().map(leaf).collect())
}

fn role_of(MemberEntry { role, id, healthy, error, .. }: &MemberEntry) -> String {
    let problem = error.as_deref().unwrap_or("it has no leader");
    if *healthy { format!("{role} {id}") } else { format!("{role} {id}: {problem}") }
}

fn legacy_members(status: &MoveStatus) -> (Row, Vec<Row>) {
    let leaf =
        |it: &MemberEntry| row(&it.name, if it.healthy { "healthy" } else { "not-healthy" }, role_of(it));
    let leaves: Vec<_> = status.legacy_members().map(leaf).collect();
    let branch = match (&status.etcd_error, status.result()) {
        (Some(_), Some(result)) => {
            row("Legacy members", "removed", text::list(result.removed_members.iter().map(|it| &it.name)))
        }
        (Some(cause), None) => row("Legacy members", "unknown", cause),
        (None, _) => {
            let source = status.etcd.node.as_ref().map(|node| format!("as {node} sees etcd"));
            row("Legacy members", leaves.len(), source.unwrap_or_default())
        }
    };
    (branch, leaves)
}

fn legacy_control_planes(status: &MoveStatus) -> (Row, Vec<Row>) {
    let leaf = |LegacyNodeEntry { name, armed, kept_by }| match armed {
        _ if !kept_by.is_empty() => row(name, "kept", format_args!("for {}", text::first(kept_by, 1, ", "))),
        Some(true) if status.etcd.stopped_retirers.contains(&name) => row(name, "stopped", "by `retire`"),
        Some(true) if status.etcd.switch.is_some() => row(name, "stopped", "by the switch"),
        Some(true) => row(name, "armed", ""),
        Some(false) => row(name, "not-armed", "`retire --on-handoff` does not run there"),
        None if status.result().is_some() => row(name, "left-over", "its Node still exists"),
        None => row(name, "unknown", ""),
    };
    let leaves: Vec<_> = status.legacy_control_planes().into_iter().map(leaf).collect();
    let is_known = status.seen.nodes.is_some() || !leaves.is_empty();
    let count = if is_known { leaves.len().to_string() } else { "unknown".into() };
    (row("Legacy control planes", count, ""), leaves)
}

fn endpoints(status: &MoveStatus) -> (Row, Vec<Row>) {
    let leaf = |EndpointEntry { address, side, leads_to, error }: &EndpointEntry| match error {
        Some(cause) => row(address, "no-answer", format_args!("{side}: {cause}")),
        None if leads_to.is_empty() => row(address, "answers", side),
        None => row(address, "answers", format_args!("{side}: leads to {}", text::list(leads_to))),
    };
    (row("Endpoints", status.etcd.endpoints.len(), ""), status.etcd.endpoints.iter().map(leaf).collect())
}

fn alarms(MoveStatus { etcd, etcd_error, .. }: &MoveStatus) -> Row {
    let state =
        etcd_error.as_ref().map_or(text::list(etcd.alarms.iter().map(|it| &it.alarm)), |_| "unknown".into());
    row("Alarms", state, text::joined(etcd.alarms.iter().map(|it| format!("member {}", it.member)), ", "))
}

fn workers(status: &MoveStatus) -> Row {
    let Some(WorkerCount { ready, total, legacy, new }) = status.workers() else {
        return row("Workers", "unknown", "the cluster's API does not answer");
    };
    row("Workers", format_args!("{ready} of {total} Ready"), format_args!("{legacy} legacy, {new} new"))
}

fn tolerance(status: &MoveStatus) -> Row {
    let objects = &status.seen.objects;
    match &status.etcd.topology {
        Some(it) => row("May fail now", text::count(it.now.machines_may_fail, "machine"), it.now),
        None if objects.gate().is_none() && objects.shortfall().is_none() => {
            let spare = objects.healthy_machines().saturating_sub(quorum(objects.machines.len()));
            row("May fail now", text::count(spare, "machine"), "going by the Machines' conditions")
        }
        None => row("May fail now", "unknown", ""),
    }
}
