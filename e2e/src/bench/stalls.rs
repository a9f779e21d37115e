//! What clients see of a handoff, with the product and by hand.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Samples, Table, manual, plot};
use crate::cluster::{Layout, Legacy, Settings};
use crate::network::{Lab, isolated};
use crate::scenario::{Bootstrap, Handoff, OUTSIDE_WAITS, Observed};

/// Also lets etcd's five-second rule pass for the newest legacy member.
const REST: Duration = Duration::from_secs(6);

pub struct Phase {
    pub name: &'static str,
    pub from: Instant,
    pub to: Instant,
}

pub struct Run {
    pub observed: Observed,
    /// Before, during and after `kubeadm init`.
    pub phases: [Phase; 3],
    /// The hooks, or the etcdctl commands, without waits for others.
    pub own_seconds: f64,
    pub waits: Option<[f64; OUTSIDE_WAITS.len()]>,
}

impl Run {
    fn init(&self) -> Duration {
        self.phases[1].to - self.phases[1].from
    }
}

async fn with_the_product(legacy: &Legacy) -> Result<Run> {
    let first = legacy.first_machine().await?;
    let Handoff { bootstrap, observed } = Handoff::run(legacy, &first, REST, &[]).await?;
    let Bootstrap { pre, init, post } = &bootstrap;
    let phases = [("prekubeadm", pre), ("kubeadm init", init), ("postkubeadm", post)];
    Ok(Run {
        observed,
        phases: phases.map(|(name, ran)| Phase { name, from: ran.started, to: ran.started + ran.took }),
        own_seconds: bootstrap.hook_seconds(),
        waits: Some(OUTSIDE_WAITS.map(|kind| bootstrap.waited(kind))),
    })
}

pub fn measure(name: &str, layout: Layout, runs: usize, bare: bool) -> Result<String> {
    let (mut ours, mut by_hand) = (Vec::new(), Vec::new());
    for number in 1..=runs {
        for (method, results) in [("product", &mut ours), ("manual", &mut by_hand)] {
            let run = isolated(&format!("{name}-{method}-{number}"), async || {
                let lab = if bare { Lab::bare()? } else { Lab::kind().await? };
                let legacy = Legacy::start(&lab, layout, Settings::default()).await?;
                if method == "product" {
                    with_the_product(&legacy).await
                } else {
                    manual::hand_over(&legacy, REST).await
                }
            })?;
            eprintln!("lab: {name}, {method}, run {number}: {}", run.observed);
            results.push(run);
        }
    }
    let panels = [("etcd-handoff", median_run(&ours)), ("By hand, with etcdctl", median_run(&by_hand))];
    std::fs::write(super::output(&format!("{name}.svg"))?, plot::draw(&panels))?;
    let machines = if bare { "bare machines" } else { "kind nodes" };
    Ok(format!("{runs} runs each, on {machines}.\n\n{}", table([&ours, &by_hand])))
}

fn median_run(runs: &[Run]) -> &Run {
    let mut sorted: Vec<&Run> = runs.iter().collect();
    sorted.sort_by_key(|run| run.observed.longest_stall_after_rest());
    sorted[sorted.len() / 2]
}

fn table(methods: [&[Run]; 2]) -> Table {
    let mut table = Table::new(&["Measure", "etcd-handoff", "By hand"]);
    let mut times = |label, measure: fn(&Run) -> Duration| {
        table.row(label, methods.map(|runs| Samples::seconds(runs, measure).show(2, "s")));
    };
    times("Longest stall at rest", |run| run.observed.longest_stall_at_rest());
    times("Longest stall to the end of `kubeadm init`", |run| {
        run.observed.longest_stall_between(run.phases[0].from, run.phases[1].to)
    });
    times("Longest stall in the whole handoff", |run| run.observed.longest_stall_after_rest());
    times("Longest delay of a watch event", |run| run.observed.watched.longest_delay);
    times("`kubeadm init`", Run::init);
    times("Hooks or etcdctl, without waits", |run| Duration::from_secs_f64(run.own_seconds.max(0.0)));
    times("From first to last command", |run| run.phases[2].to - run.phases[0].from);
    let ratio = |run: &Run| run.own_seconds / run.init().as_secs_f64();
    table.row("Hooks or etcdctl ÷ `kubeadm init`", methods.map(|runs| Samples::of(runs, ratio).show(2, "")));
    for (index, kind) in OUTSIDE_WAITS.iter().enumerate() {
        let waited = Samples::of(methods[0], |run| run.waits.map_or(0.0, |waits| waits[index]));
        table.row(&format!("Wait: `{kind}`"), [waited.show(2, "s"), "not timed".into()]);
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
    table
}
