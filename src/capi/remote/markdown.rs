//! A move as a report in Markdown, for a change request.

use std::time::Duration;

use planner::handoff::model::HandoffResult;
use planner::handoff::model::history::{History, PhaseTime, Proof};
use planner::text;

use super::move_status::MoveStatus;
use crate::output::markdown::{escaped, prose, section, table};

pub fn of(status: &MoveStatus, next_step: &str) -> String {
    let result = status.result();
    let history = result.map_or(status.etcd.history.as_ref(), |result| result.history.as_ref());
    let mut blocks = vec![format!("# The move of {} into Cluster API", escaped(status.name()))];
    let facts = facts(status, history)
        .into_iter()
        .filter_map(|(label, value)| Some(format!("- **{label}:** {}", escaped(&value?))));
    blocks.push(text::joined(facts, "\n"));

    let machines = status.machines().into_iter().map(|it| {
        let member = it.member.map(|id| id.to_string()).unwrap_or_default();
        vec![escaped(&it.name), it.state.to_string(), member, prose(&it.note.unwrap_or_default())]
    });
    section(&mut blocks, "Machines", table(&["Machine", "State", "etcd member", "Note"], machines));
    let about_the_legacy_hosts = status.etcd.about_the_legacy_hosts();
    if !about_the_legacy_hosts.is_empty() {
        let squeezed = |line: &String| prose(&text::joined(line.split_whitespace(), " "));
        section(&mut blocks, "The legacy hosts", bullets(about_the_legacy_hosts.iter().map(squeezed)));
    }
    match history {
        Some(history) => add_history(&mut blocks, history),
        None if result.is_some() => blocks.push(
            "An earlier release wrote this result, without phases, waived checks, warnings or hashes.".into(),
        ),
        None => {}
    }
    result.into_iter().for_each(|result| add_result(&mut blocks, result));
    section(&mut blocks, "Next step", prose(next_step));
    blocks.join("\n\n")
}

fn facts(status: &MoveStatus, history: Option<&History>) -> Vec<(&'static str, Option<String>)> {
    let result = status.result();
    let workers = status
        .workers()
        .map(|it| format!("{} of {} Ready; {} legacy, {} new", it.ready, it.total, it.legacy, it.new));
    vec![
        ("Namespace", Some(status.namespace().into())),
        ("Phase", Some(status.phase_text())),
        ("Gate", Some(status.gate.to_string())),
        ("Attempt", history.map(|it| it.attempt.0.to_string())),
        ("Started", history.map(|it| it.started_at.clone())),
        ("Completed", result.map(|it| it.completed_at.clone())),
        ("etcd cluster", result.map(|it| it.cluster_id.to_string())),
        ("Data proven equal at revision", result.and_then(|it| Some(it.verified_revision?.to_string()))),
        (
            "Legacy control planes left",
            Some(text::list(status.legacy_control_planes().iter().map(|it| &it.name)))
                .filter(|_| workers.is_some()),
        ),
        ("Workers", workers),
    ]
}

fn add_history(blocks: &mut Vec<String>, history: &History) {
    let stay = |PhaseTime { phase, at, milliseconds }: &PhaseTime| {
        let took = milliseconds.map(|it| text::duration(Duration::from_millis(it)));
        vec![phase.to_string(), escaped(at), took.unwrap_or_default()]
    };
    section(blocks, "Phases", table(&["Phase", "Began", "Took"], history.phases.iter().map(stay)));
    section(blocks, "Waived checks", bullets(history.waived_checks.iter().map(|name| escaped(name))));
    let warnings =
        history.warnings.iter().map(|it| format!("**{}:** {}", escaped(&it.node), prose(&it.text)));
    section(blocks, "Warnings", bullets(warnings));
    let rows = history.hashes.iter().flat_map(|proof @ Proof { revision, members }| {
        let verdict = if proof.is_equal() { "equal" } else { "**not equal**" };
        members.iter().map(move |it| {
            vec![
                revision.to_string(),
                escaped(&it.name),
                it.id.to_string(),
                escaped(&it.hash),
                verdict.into(),
            ]
        })
    });
    section(blocks, "Hashes", table(&["Revision", "Member", "ID", "Hash", "Verdict"], rows));
}

fn add_result(blocks: &mut Vec<String>, result: &HandoffResult) {
    let members = result
        .removed_members
        .iter()
        .map(|it| vec![escaped(&it.name), it.id.to_string(), escaped(&text::list(&it.peer_urls))]);
    section(blocks, "Removed members", table(&["Member", "ID", "Peer URLs"], members));
    let snapshots = result.snapshots.iter().map(|copy| {
        let it = &copy.snapshot;
        vec![
            escaped(&copy.node),
            escaped(&it.path.display().to_string()),
            text::bytes(it.bytes),
            it.revision.to_string(),
            escaped(&it.sha256),
        ]
    });
    section(blocks, "Snapshots", table(&["Node", "File", "Size", "Revision", "SHA-256"], snapshots));
}

fn bullets(items: impl Iterator<Item = String>) -> String {
    Some(text::joined(items.map(|item| format!("- {item}")), "\n"))
        .filter(|it| !it.is_empty())
        .unwrap_or("None.".into())
}
