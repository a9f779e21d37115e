//! `--dry-run`: what the loop would do if every step worked, up to its first wait, refusal or ending.

use anyhow::Result;
use serde_json::json;

use super::run::Run;
use crate::handoff::model::next::{Action, Delay, Next};
use crate::handoff::plan::cluster::forecast::{self, Departures};
use crate::handoff::plan::group;
use crate::report::Report;
use crate::text;

/// No handoff has this many steps.
const LONGEST: usize = 50;

pub async fn rehearse(run: &mut Run<'_>) -> Result<()> {
    let (report, observed) = (run.site.report, run.observe().await?);
    let (mut facts, mut actions) = (observed.clone(), Vec::new());
    // It ends in a warning at worst, so the rest would follow.
    run.progress.expired.insert(Delay::NewNode, String::new());
    let end = loop {
        match run.decide(&mut facts, report).await {
            Next::Do(action) if actions.len() < LONGEST => {
                let draft = run.site.draft.as_ref().map(|(record, _)| record);
                group::forecast::assume_done(&action, draft, &mut facts, &mut run.progress, &run.orders);
                actions.push(action);
            }
            end => break end,
        }
    };

    let entry = |action: &Action| json!({"step": action.name(), "description": action.to_string()});
    report.set("plan", actions.iter().map(entry).collect::<Vec<_>>());
    report.say(if actions.is_empty() {
        "Nothing was changed."
    } else {
        "Nothing was changed. A real run would:"
    });
    for (index, action) in actions.iter().enumerate() {
        report.say(format_args!("{:3}. {action}", index + 1));
    }
    show(&forecast::departures(&actions, &observed), report);
    match end {
        Next::Refuse(refusal) => return Err(refusal.into()),
        Next::Wait(delay, detail) => {
            report.say(format_args!("It would then wait for {}.", delay.describe(&detail)));
            report.set("waitingFor", delay.describe(&detail));
        }
        _ => {}
    }
    Ok(())
}

fn show(departures: &Departures, report: &Report) {
    for (label, names) in [
        ("etcd members that would go", &departures.members),
        ("API servers that would stop", &departures.api_servers),
        ("API servers that would run on without etcd", &departures.api_servers_without_etcd),
    ] {
        if !names.is_empty() {
            report.say(format_args!("{label}: {}", text::list(names)));
        }
    }
    report.set("departures", departures);
}
