//! The places of a handoff to several machines, as the commands show them.

use serde_json::json;

use crate::etcd::View;
use crate::handoff::model::annex::Annex;
use crate::handoff::model::group::{Aim, Group, Place};
use crate::handoff::model::progress::ProgressConfigMap;
use crate::handoff::model::record::{Phase, Record};
use crate::report::Report;
use crate::text;

pub fn show(record: &Record, group: &Group, annex: &Annex, report: &Report) {
    let bulletin = ProgressConfigMap::of(record, group, annex);
    let mut rows = vec![["PLACE", "MACHINE", "ADDRESS", "STATE"].map(String::from).to_vec()];
    for (number, entry) in (1..).zip(entries(&bulletin)) {
        let cell = |field: &str| entry[field].as_str().unwrap_or("-").to_owned();
        let silent = (entry["isSilent"] == true).then(|| "its guardian is silent".to_owned());
        let cause = entry["cause"].as_str().map(|cause| format!("because {cause}"));
        let state = text::joined([cell("state")].into_iter().chain(cause).chain(silent), ", ");
        rows.push(vec![format!("{number}"), cell("name"), cell("address"), state]);
    }
    report.say(text::table(&rows));
    for failure in &annex.failures {
        report.say(format_args!("Failed:    {} at {}: {}", failure.name, failure.at, failure.cause));
    }
    if record.phase != Phase::Complete {
        group.aim().iter().for_each(|aim| report.say(format_args!("Goal:      {aim}")));
    }
    if let Some((driver, _)) = &annex.driver {
        report.say(format_args!("Driver:    {}", driver.node));
    }
    report.set("driver", annex.driver.as_ref().map(|(driver, _)| &driver.node));
    set(&bulletin, report);
}

pub fn set(bulletin: &ProgressConfigMap, report: &Report) {
    report.set("places", entries(bulletin));
    report.set("goal", bulletin.goal);
    report.set("setback", &bulletin.setback);
    report.set("failures", &bulletin.failures);
}

/// One for each place that is wanted, taken or not.
fn entries(bulletin: &ProgressConfigMap) -> Vec<serde_json::Value> {
    let mut open = bulletin.places_open.saturating_sub(bulletin.machines.len());
    let entry = |number| match bulletin.machines.iter().find(|machine| machine.place == number) {
        Some(machine) => json!(machine),
        None => {
            let state = if open > 0 && bulletin.phase != Phase::Aborting { "open" } else { "closed" };
            open = open.saturating_sub(1);
            json!({"place": number, "state": state})
        }
    };
    (1..=bulletin.places_wanted.count()).map(entry).collect()
}

pub fn names(group: &Group) -> String {
    text::list(group.places.iter().map(|place| &place.node.name))
}

/// What happens if the operator does nothing, where that is not just to hold.
pub fn outlook(record: &Record, group: &Group, view: &View) -> Option<&'static str> {
    let is_held = group.setback.is_some() || group.aim() != Some(Aim::Finish);
    (record.phase == Phase::Verified && is_held && group.beyond_the_hold(record, view) > 0).then_some(
        "the legacy members are no quorum by themselves now, so unless the handoff goes on within 15 minutes, \
         the newest machines withdraw",
    )
}

/// What the operator should do or wait for. It is the same on every machine.
pub fn next_step(record: &Record, group: &Group, annex: &Annex, view: &View) -> String {
    const OR_BACK: &str = "or `etcd-handoff abort`";
    let is_dead = |place: &&Place| {
        !annex.guardians.contains(&place.claim)
            && !place.member(record, view).is_some_and(|it| it.is_healthy())
    };
    let dead = group.places.iter().filter(|place| place.leaving.is_none()).find(is_dead);
    match (record.phase, dead, group.in_transit(), &group.setback) {
        (Phase::Complete, ..) => {
            "none; the handoff is complete, and `etcd-handoff open-gate <your Cluster> --wait` lets Cluster API in"
                .into()
        }
        (Phase::Aborting, ..) => {
            "the new machines leave by themselves; run `etcd-handoff abort` if they are all dead".into()
        }
        (Phase::Removing, ..) => {
            "the driver removes the legacy members; if that stops, run `etcd-handoff finish` on a new machine"
                .into()
        }
        (_, Some(dead), ..) => {
            format!(
                "bring {0} back, or take it out with `etcd-handoff abort --machine {0}`; {OR_BACK}",
                dead.node.name
            )
        }
        (_, _, Some(place), _) => {
            format!("wait for {}, which is {}; {OR_BACK}", place.node.name, place.state())
        }
        (.., Some(setback)) => {
            format!("the handoff holds ({}): {}\n  fix: {}", setback.name, setback.observed, setback.fix)
        }
        _ if group.places.len() < group.open => {
            format!("boot the next machine, as `etcd-handoff open-gate <your Cluster> --wait` does; {OR_BACK}")
        }
        _ if group.aim() == Some(Aim::Finish) => format!("wait, since the handoff is going on; {OR_BACK}"),
        _ => format!("`etcd-handoff finish` on any new machine; {OR_BACK}"),
    }
}
