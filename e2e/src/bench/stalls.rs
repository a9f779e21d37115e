//! What clients see of a handoff, with the product and by hand, and how much could fail meanwhile.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Samples, Table, manual, plot};
use crate::cluster::{Layout, Legacy, Settings};
use crate::network::{Lab, isolated};
use crate::scenario::{
    Bootstrap, Controller, Felt, Gauge, Handoff, HandoffToSeveral, Margins, OUTSIDE_WAITS, Observed,
};

/// Also lets etcd's five-second rule pass for the newest legacy member.
const REST: Duration = Duration::from_secs(6);

pub struct Phase {
    pub name: &'static str,
    pub from: Instant,
    pub to: Instant,
}

pub struct Run {
    pub observed: Observed,
    pub margins: Margins,
    pub felt: Felt,
    /// Before the first `kubeadm init`, up to the end of the last, and after it.
    pub phases: [Phase; 3],
    /// Like the times below, summed over the new machines.
    pub init: Duration,
    /// The hooks, or the etcdctl commands, without waits for others.
    pub own_seconds: f64,
    pub waits: Option<[f64; OUTSIDE_WAITS.len()]>,
}

#[derive(Clone, Copy)]
enum Method {
    ThreeMachines,
    OneMachine,
    ByHand,
}

impl Method {
    fn title(self) -> &'static str {
        match self {
            Self::ThreeMachines => "To three machines",
            Self::OneMachine => "To one machine",
            Self::ByHand => "By hand, to one",
        }
    }

    async fn run(self, legacy: &Legacy, controller: Controller) -> Result<Run> {
        match self {
            Self::ThreeMachines => {
                let machines = legacy.new_machines(3).await?;
                let handoff = HandoffToSeveral::run(legacy, &machines, REST).await?;
                Run::of(&handoff.bootstraps, handoff.observed, handoff.margins, controller.stop().await?)
            }
            Self::OneMachine => {
                let (first, gauge) = (legacy.first_machine().await?, Gauge::start(legacy)?);
                let Handoff { bootstrap, observed } = Handoff::run(legacy, &first, REST, &[]).await?;
                Run::of(&[bootstrap], observed, gauge.stop()?, controller.stop().await?)
            }
            Self::ByHand => manual::hand_over(legacy, REST, controller).await,
        }
    }
}

impl Run {
    fn of(bootstraps: &[Bootstrap], observed: Observed, margins: Margins, felt: Felt) -> Result<Self> {
        let (first, last) = bootstraps.first().zip(bootstraps.last()).context("no machine was booted")?;
        let joining = if bootstraps.len() == 1 { "kubeadm init" } else { "each machine joins in its turn" };
        let phases = [
            ("prekubeadm", &first.pre, &first.pre),
            (joining, &first.init, &last.init),
            ("postkubeadm", &last.post, &last.post),
        ];
        Ok(Self {
            observed,
            margins,
            felt,
            phases: phases.map(|(name, from, to)| Phase {
                name,
                from: from.started,
                to: to.started + to.took,
            }),
            init: bootstraps.iter().map(|it| it.init.took).sum(),
            own_seconds: bootstraps.iter().map(Bootstrap::hook_seconds).sum(),
            waits: Some(OUTSIDE_WAITS.map(|kind| bootstraps.iter().map(|it| it.waited(kind)).sum())),
        })
    }
}

pub fn measure(name: &str, layout: Layout, runs: usize, bare: bool) -> Result<String> {
    let mut methods = [Method::ThreeMachines, Method::OneMachine, Method::ByHand].map(|it| (it, Vec::new()));
    for number in 1..=runs {
        for (method, results) in &mut methods {
            let label = method.title().to_lowercase().replace(',', "").replace(' ', "-");
            let run = isolated(&format!("{name}-{label}-{number}"), async || {
                let lab = if bare { Lab::bare()? } else { Lab::kind().await? };
                let legacy = Legacy::start(&lab, layout, Settings::default()).await?;
                method.run(&legacy, Controller::start(&legacy).await?).await
            })?;
            eprintln!(
                "lab: {name}, {label}, run {number}: {}; {}; {:?}",
                run.observed, run.margins, run.felt
            );
            results.push(run);
        }
    }
    let columns = methods.each_ref().map(|(method, results)| (method.title(), results.as_slice()));
    let panels = columns.map(|(title, results)| (title, median_run(results)));
    std::fs::write(super::output(&format!("{name}.svg"))?, plot::draw(&panels))?;
    let machines = if bare { "bare machines" } else { "kind nodes" };
    let sums = "With three machines, the times of the commands and the waits are sums.";
    Ok(format!("{runs} runs each, on {machines}. {sums}\n\n{}", table(columns)))
}

fn median_run(runs: &[Run]) -> &Run {
    let mut sorted: Vec<&Run> = runs.iter().collect();
    sorted.sort_by_key(|run| run.observed.longest_stall_after_rest());
    sorted[sorted.len() / 2]
}

fn table(columns: [(&str, &[Run]); 3]) -> Table {
    let (titles, methods) = (columns.map(|(title, _)| title), columns.map(|(_, runs)| runs));
    let mut table = Table::new(&[&["Measure"], &titles[..]].concat());
    let mut least = |label, measure: fn(&Margins) -> f64| {
        table.row(label, methods.map(|runs| Samples::of(runs, |run| measure(&run.margins)).show(0, "")));
    };
    least("Fewest failures that etcd tolerated", |margins| margins.fewest_failures_tolerated as f64);
    least("Fewest ready API servers", |margins| margins.fewest_api_servers as f64);
    let mut times = |label, measure: fn(&Run) -> Duration| {
        table.row(label, methods.map(|runs| Samples::seconds(runs, measure).show(2, "s")));
    };
    times("Longest stall at rest", |run| run.observed.longest_stall_at_rest());
    times("Longest stall to the end of `kubeadm init`", |run| {
        run.observed.longest_stall_between(run.phases[0].from, run.phases[1].to)
    });
    times("Longest stall in the whole handoff", |run| run.observed.longest_stall_after_rest());
    times("Longest delay of a watch event", |run| run.observed.watched.longest_delay);
    times("`kubeadm init`", |run| run.init);
    times("Hooks or etcdctl, without waits", |run| Duration::from_secs_f64(run.own_seconds.max(0.0)));
    times("From first to last command", |run| run.phases[2].to - run.phases[0].from);
    let ratio = |run: &Run| run.own_seconds / run.init.as_secs_f64();
    table.row("Hooks or etcdctl ÷ `kubeadm init`", methods.map(|runs| Samples::of(runs, ratio).show(2, "")));
    for (index, kind) in OUTSIDE_WAITS.iter().enumerate() {
        let waited = |runs: &[Run]| match runs.iter().map(|run| run.waits).collect::<Option<Vec<_>>>() {
            Some(waits) => Samples::of(&waits, |waits| waits[index]).show(2, "s"),
            None => "not timed".into(),
        };
        table.row(&format!("Wait: `{kind}`"), methods.map(waited));
    }
    let mut counts = |label, count: fn(&Observed) -> usize| {
        table
            .row(label, methods.map(|runs| Samples::of(runs, |run| count(&run.observed) as f64).show(0, "")));
    };
    counts("Writes acknowledged", Observed::acknowledged);
    counts("Writes lost", |seen| seen.lost.len());
    counts("Writes failed, new connections", |seen| seen.fresh.failures().len());
    counts("Writes failed, kept connection", |seen| seen.kept.failures().len());
    counts("Watch resumed", |seen| seen.watched.resumes);
    counts("Watch listed again after 410", |seen| seen.watched.relists);
    counts("Watch events missed", |seen| seen.watched.missed.len());
    let mut felt = |label, count: fn(&Felt) -> usize| {
        table.row(
            label,
            methods.map(|runs| runs.iter().map(|run| count(&run.felt)).sum::<usize>().to_string()),
        );
    };
    felt("client-go: writes, in all runs", |felt| felt.writes);
    felt("client-go: errors, in all runs", Felt::errors);
    felt("client-go: leases lost, in all runs", |felt| felt.lease_lost.into());
    table
}
