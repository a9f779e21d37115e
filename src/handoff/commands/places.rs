//! The places of a handoff, as the commands show them.

use clients::etcd::View;
use planner::handoff::model::remedy::OPEN_GATE;
use planner::handoff::model::{EtcdState, Goal, Phase, Place, ProgressConfigMap, Record, StoredKeys};
use planner::text;
use serde_json::json;

use crate::decommission;
use crate::migrate::new_hosts;
use crate::output::report::Report;

pub fn show(record: &Record, keys: &StoredKeys, report: &Report) {
    let progress = ProgressConfigMap::of(record, keys);
    let mut rows = vec![["PLACE", "MACHINE", "ADDRESS", "STATE"].map(String::from).to_vec()];
    for (number, entry) in (1..).zip(entries(&progress)) {
        let cell = |field: &str| entry[field].as_str().unwrap_or("-").to_owned();
        let silent = (entry["isSilent"] == true).then(|| "its guardian is silent".to_owned());
        let cause = entry["cause"].as_str().map(|cause| format!("because {cause}"));
        let state = text::joined([cell("state")].into_iter().chain(cause).chain(silent), ", ");
        rows.push(vec![format!("{number}"), cell("name"), cell("address"), state]);
    }
    report.say(text::table(&rows));
    for failure in &keys.failures {
        report.say(format_args!("Failed:    {} at {}: {}", failure.name, failure.at, failure.cause));
    }
    if record.phase != Phase::Complete {
        progress.goal.iter().for_each(|goal| report.say(format_args!("Goal:      {goal}")));
    }
    if let Some((driver, _)) = &keys.driver {
        report.say(format_args!("Driver:    {}", driver.node));
    }
    report.set("driver", keys.driver.as_ref().map(|(driver, _)| &driver.node));
    set(&progress, report);
}

pub fn set(progress: &ProgressConfigMap, report: &Report) {
    report.set("places", entries(progress));
    report.set("goal", progress.goal);
    report.set("setback", &progress.setback);
    report.set("failures", &progress.failures);
}

/// A JSON entry for each wanted place, taken or not.
fn entries(progress: &ProgressConfigMap) -> Vec<serde_json::Value> {
    let mut open = progress.places_open.saturating_sub(progress.machines.len());
    let entry = |number| match progress.machines.iter().find(|machine| machine.place == number) {
        Some(machine) => json!(machine),
        None => {
            let state = if open > 0 && progress.phase != Phase::Aborting { "open" } else { "closed" };
            open = open.saturating_sub(1);
            json!({"place": number, "state": state})
        }
    };
    (1..=progress.places_wanted.count()).map(entry).collect()
}

/// What happens if the operator does nothing, unless the handoff simply holds.
pub fn outlook(record: &Record, view: &View) -> Option<&'static str> {
    let group = &record.group;
    let is_held = group.setback.is_some() || group.goal() != Some(Goal::Finish);
    (record.phase.is_a_hold() && is_held && group.beyond_the_hold(record, view) > 0).then_some(
        "the legacy members are no quorum by themselves now, so unless the handoff goes on within 15 minutes, \
         the newest machines withdraw",
    )
}

/// What the operator should do or wait for. It is the same on every machine.
pub fn next_step(record: &Record, EtcdState { keys, view, .. }: &EtcdState) -> String {
    let group = &record.group;
    const OR_BACK: &str = "or `etcd-handoff abort`";
    let is_dead = |place: &&Place| {
        !keys.guardians.contains(&place.claim)
            && !place.member(record, view).is_some_and(|it| it.is_healthy())
    };
    let dead = group.places.iter().filter(|place| place.leaving.is_none()).find(is_dead);
    let is_driven = keys.driver.is_some() || group.policy().shares_the_goal();
    match (record.phase, dead, group.in_transit(), &group.setback) {
        (Phase::Complete, ..) if new_hosts::are_named() => decommission::nodes::NEXT_STEP.into(),
        (Phase::Complete, ..) => {
            format!("none; the handoff is complete, and `{OPEN_GATE} --wait` lets Cluster API in")
        }
        (Phase::Aborting, ..) => {
            "the new machines leave by themselves; run `etcd-handoff abort` if they are all dead".into()
        }
        (Phase::Removing, ..) => {
            "the driver removes the legacy members; if that stops, run `etcd-handoff finish` on a new machine"
                .into()
        }
        (Phase::Returning, ..) => {
            format!(
                "wait for the legacy control planes to come back; if no new machine runs, `etcd-handoff switch --undo` on a legacy one; {OR_BACK}"
            )
        }
        (_, Some(dead), ..) => {
            format!(
                "bring {0} back, or take it out with `etcd-handoff abort --machine {0}`; {OR_BACK}",
                dead.node.name
            )
        }
        (_, _, Some(only), _) if !group.policy().withdraws_unproven_machines() => {
            format!("kubeadm init and postkubeadm on {}; {OR_BACK}", only.node.name)
        }
        (_, _, Some(place), _) => {
            format!("wait for {}, which is {}; {OR_BACK}", place.node.name, place.state())
        }
        (.., Some(setback)) => {
            format!("the handoff holds ({}): {}\n  fix: {}", setback.name, setback.observed, setback.fix)
        }
        _ if group.places.len() < group.open && new_hosts::are_named() => {
            format!("wait for the next host; if no command is booting it, run the last one again; {OR_BACK}")
        }
        _ if group.places.len() < group.open => {
            format!("boot the next machine, as `{OPEN_GATE} --wait` does; {OR_BACK}")
        }
        _ if record.is_going_on() && is_driven => {
            format!("wait, since the handoff is going on; {OR_BACK}")
        }
        (Phase::Switched, ..) => {
            format!("`etcd-handoff finish` on any new machine; or `etcd-handoff switch --undo`; {OR_BACK}")
        }
        _ => format!("`etcd-handoff switch` on any new machine, and then `etcd-handoff finish`; {OR_BACK}"),
    }
}
