//! What clients see when a hold is aborted.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Samples, Table};
use crate::cluster::{Layout, Legacy, Settings};
use crate::scenario::{AsFound, Bootstrap, Observed, Traffic, arm_retirement};

/// The new control plane's controllers are still starting when the hold begins.
pub const REST: Duration = Duration::from_secs(6);
/// The balancer needs a moment to notice an API server that has gone.
pub const AFTERWARDS: Duration = Duration::from_secs(3);

struct Run {
    took: Duration,
    stall: Duration,
    observed: Observed,
}

pub async fn measure(runs: usize, bare: bool) -> Result<String> {
    let (lab, machines) = super::lab(bare).await?;
    let legacy = Legacy::start(&lab, Layout::Stacked(1), Settings::default()).await?;
    let (first, found) = (legacy.first_machine().await?, AsFound::note(&legacy).await?);
    arm_retirement(&legacy).await?;
    let mut results = Vec::new();
    for _ in 0..runs {
        Bootstrap::run(&first, &[], &["--hold"]).await?;
        legacy.balancer.wait_until_it_uses(&first).await?;
        let traffic = Traffic::start(&legacy, REST).await?;
        let abort = first.handoff(&["abort"]).await?.ok()?;
        tokio::time::sleep(AFTERWARDS).await;
        let observed = traffic.stop(&legacy).await?;
        eprintln!("lab: abort: {observed}");
        observed.ensure_nothing_lost()?;
        found.verify(&legacy).await?;
        let stall = observed.longest_stall_between(abort.started, Instant::now());
        results.push(Run { took: abort.took, stall, observed });
    }

    let mut table = Table::new(&["Measure", "Result"]);
    let mut times = |label, measure: fn(&Run) -> Duration| {
        table.row(label, [Samples::seconds(&results, measure).show(2, "s")]);
    };
    times("`abort`", |run| run.took);
    times("Longest stall at rest", |run| run.observed.longest_stall_at_rest());
    times("Longest stall in the abort", |run| run.stall);
    times("Longest delay of a watch event", |run| run.observed.watched.longest_delay);
    let failed = Samples::of(&results, |run| run.observed.fresh.failures().len() as f64);
    table.row("Writes failed, new connections", [failed.show(0, "")]);
    Ok(format!("{runs} runs; one stacked control plane, on {machines}.\n\n{table}"))
}
