//! `--dry-run`: what the loop would do if every step worked, up to its first wait, refusal or ending.

use anyhow::Result;
use planner::handoff::model::{Next, Step, Wait};
use planner::handoff::plan::forecast::{self, Departures};
use planner::text;
use serde_json::json;

use super::run::Run;
use crate::output::report::{Outcome, Report};

/// No handoff has this many steps.
const LONGEST: usize = 50;

pub async fn dry_run(run: &mut Run<'_>) -> Result<Outcome> {
    let (report, observed) = (run.host.report, run.observe().await?);
    let (mut observation, mut steps) = (observed.clone(), Vec::new());
    // These waits end in a warning at worst, so the forecast continues past them.
    run.state.expired.extend([Wait::NewNode, Wait::Baseline].map(|wait| (wait, String::new())));
    let end = loop {
        match run.decide(&mut observation).await {
            Next::Do(step) if steps.len() < LONGEST => {
                let draft = run.host.draft.as_ref().map(|(record, _)| record);
                forecast::assume_done(&step, draft, &mut observation, &mut run.state, run.options.id);
                steps.push(step);
            }
            end => break end,
        }
    };

    let entry = |step: &Step| json!({"step": step.name(), "description": step.to_string()});
    report.set("plan", steps.iter().map(entry).collect::<Vec<_>>());
    report.say(if steps.is_empty() {
        "Nothing was changed."
    } else {
        "Nothing was changed. A real run would:"
    });
    for (index, step) in steps.iter().enumerate() {
        report.say(format_args!("{:3}. {step}", index + 1));
    }
    show(&forecast::departures(&steps, &observed), report);
    match end {
        Next::Refuse(refusal) => return Err(refusal.into()),
        Next::Wait(wait, detail) => {
            report.say(format_args!("It would then wait for {}.", wait.describe(&detail)));
            report.set("waitingFor", wait.describe(&detail));
        }
        _ => {}
    }
    Ok(Outcome::Done)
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
