//! The hooks beside `kubeadm init`, among many keys, on a joining machine, and far from the legacy members.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::{Samples, Table, filler, seconds};
use crate::cluster::config::{Author, render};
use crate::cluster::{FirstMachine, Layout, Legacy, Settings};
use crate::delay::Delay;
use crate::network::{Lab, isolated};
use crate::scenario::{Bootstrap, Handoff, Traffic, arm_retirement, reach_the_hold};

/// An API server counts each resource's keys every minute, with a jitter of up to 120 %.
const BETWEEN_COUNTS: Duration = Duration::from_secs(135);

pub async fn many_keys(runs: usize) -> Result<String> {
    let legacy = Legacy::bare(Layout::External(3)).await?;
    let (etcd, first) = (legacy.etcd_at(&legacy.etcd[0]).await?, legacy.first_machine().await?);
    filler::objects(&etcd, "Secret", 0..50_000, 300).await?;
    filler::objects(&etcd, "Event", 0..450_000, 300).await?;
    // The API server and the garbage collector take in the Secrets.
    tokio::time::sleep(Duration::from_secs(5)).await;
    let mut table = Table::new(&["Command", "Time", "Longest stall meanwhile"]);
    let at_rest = Traffic::start(&legacy, BETWEEN_COUNTS).await?.stop(&legacy).await?.longest_stall_at_rest();
    table.row(
        "At rest, until the API server has counted its Events",
        [format!("{} s", BETWEEN_COUNTS.as_secs()), seconds(at_rest)],
    );
    checks_under_writes(&legacy, &first, runs, ", never compacted", &mut table).await?;
    // The checks use the hashes of the compaction before the last.
    legacy.compact().await?;
    legacy.compact().await?;
    checks_under_writes(&legacy, &first, runs, "", &mut table).await?;
    let megabytes = etcd.status().await?.db_bytes / 1_000_000;
    proof_under_writes(&legacy, &first, &mut table).await?;
    Ok(format!(
        "{runs} runs; three external members with 50,000 Secrets and 450,000 Events ({megabytes} MB).\n\n{table}"
    ))
}

async fn checks_under_writes(
    legacy: &Legacy,
    first: &FirstMachine,
    runs: usize,
    remark: &str,
    table: &mut Table,
) -> Result<()> {
    let traffic = Traffic::start(legacy, Duration::from_secs(5)).await?;
    let (mut checks, mut dry_runs) = (Vec::new(), Vec::new());
    for _ in 0..runs {
        checks.push(legacy.control_planes[0].handoff(&["check"]).await?.ok()?);
        dry_runs.push(first.prekubeadm(&["--dry-run"]).await?.ok()?);
    }
    let observed = traffic.stop(legacy).await?;
    for (label, runs) in [("`check`", checks), ("`prekubeadm --dry-run`", dry_runs)] {
        let stalls = Samples::seconds(&runs, |ran| observed.longest_stall_during(ran));
        let times = Samples::seconds(&runs, |ran| ran.took);
        table.row(&format!("{label}{remark}"), [times.show(2, "s"), stalls.show(2, "s")]);
    }
    table.row(&format!("At rest{remark}"), ["5 s".into(), seconds(observed.longest_stall_at_rest())]);
    Ok(())
}

/// A hold ends with the proof, and the proof reads every key, compacted or not.
async fn proof_under_writes(legacy: &Legacy, first: &FirstMachine, table: &mut Table) -> Result<()> {
    first.prekubeadm(&[]).await?.ok()?;
    first.kubeadm_init().await?.ok()?;
    legacy.balancer.wait_until_it_uses(first).await?;
    let traffic = Traffic::start(legacy, Duration::from_secs(10)).await?;
    let post = first.postkubeadm(&["--hold"]).await?.ok()?;
    let observed = traffic.stop(legacy).await?;
    let cells = [post.took, observed.longest_stall_during(&post)];
    table.row("`postkubeadm --hold`, with four members, once", cells.map(seconds));
    table.row("At rest, with four members", ["10 s".into(), seconds(observed.longest_stall_at_rest())]);
    Ok(())
}

/// The hooks of the default template, on each machine of a hold beside one stacked control plane.
pub async fn beside_kubeadm(bare: bool) -> Result<String> {
    let (lab, machines) = super::lab(bare).await?;
    // kubeadm's default.
    let legacy =
        Legacy::start(&lab, Layout::Stacked(1), Settings { rsa: true, ..Settings::default() }).await?;
    arm_retirement(&legacy).await?;
    let all = reach_the_hold(&legacy, &legacy.new_machines(3).await?).await?;
    let mut table = Table::new(&["Measure", "Result"]);
    let mut row = |label, unit, measure: fn(&Bootstrap) -> f64| {
        table.row(label, [Samples::of(&all, measure).show(2, unit)])
    };
    row("`prekubeadm`", "s", |it| it.pre.took.as_secs_f64());
    row("`kubeadm init`", "s", |it| it.init.took.as_secs_f64());
    row("Both hooks, without waits for others", "s", Bootstrap::hook_seconds);
    row("The last ÷ `kubeadm init`", "", Bootstrap::hooks_to_init);
    Ok(format!("Three {machines}.\n\n{table}"))
}

pub async fn on_a_joiner() -> Result<String> {
    const RUNS: usize = 100;
    let (lab, settings) = (Lab::bare()?, Settings::default());
    let machine = lab.machine("capi-2", settings.kubernetes).await?;
    let join =
        Author { settings: &settings, machine: &machine, endpoint: "10.77.0.99:6443" }.join("unused", true);
    machine.write("/run/kubeadm/kubeadm-join-config.yaml", render(&[join]))?;
    let mut table = Table::new(&["Command", "Time"]);
    for command in ["etcd-handoff prekubeadm 10.77.0.99", "etcd-handoff postkubeadm 10.77.0.99", "/bin/true"]
    {
        // Timed on the machine, since entering it takes longer than the hook.
        let script = format!(
            "for _ in {{1..{RUNS}}}; do t=${{EPOCHREALTIME/.}}; {command} >&2; echo $((${{EPOCHREALTIME/.}} - t)); done"
        );
        let output = machine.run(&["bash", "-ec", &script]).await?.ok()?.stdout;
        let microseconds = output.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        table.row(&format!("`{command}`"), [Samples::of(&microseconds, |time| time / 1000.0).show(1, "ms")]);
    }
    Ok(format!("{RUNS} runs, on a bare machine.\n\n{table}"))
}

pub fn at_a_distance(runs: usize) -> Result<String> {
    const EACH_WAY: Duration = Duration::from_millis(90);
    let one_run = async || {
        let legacy = Legacy::bare(Layout::External(3)).await?;
        let first = legacy.first_machine().await?;
        let _delay = Delay::insert(&first, EACH_WAY).await?;
        let mut round_trip = Duration::ZERO;
        // The first also resolves the address.
        for _ in 0..2 {
            let started = Instant::now();
            tokio::net::TcpStream::connect((first.address(), 6443)).await.err();
            round_trip = started.elapsed();
        }
        ensure!((2 * EACH_WAY..4 * EACH_WAY).contains(&round_trip), "the round trip is {round_trip:?}");
        Ok((round_trip, Handoff::run(&legacy, &first, Duration::from_secs(1), &[]).await?))
    };
    let results = (1..=runs)
        .map(|number| isolated(&format!("distance-{number}"), one_run))
        .collect::<Result<Vec<_>>>()?;
    let mut table = Table::new(&["Measure", "Result"]);
    let mut times = |label, measure: fn(&(Duration, Handoff)) -> Duration| {
        table.row(label, [Samples::seconds(&results, measure).show(2, "s")]);
    };
    times("Round trip to the new machine", |run| run.0);
    times("`prekubeadm`", |run| run.1.bootstrap.pre.took);
    times("`kubeadm init`", |run| run.1.bootstrap.init.took);
    times("`postkubeadm`", |run| run.1.bootstrap.post.took);
    times("Longest stall", |run| run.1.longest_stall());
    let timed_out = Samples::of(&results, |run| run.1.observed.timeouts().len() as f64);
    table.row("Writes that timed out", [timed_out.show(0, "")]);
    table.row("Writes lost", [Samples::of(&results, |run| run.1.observed.lost.len() as f64).show(0, "")]);
    Ok(format!(
        "{runs} runs; three external members, on bare machines, with the default timeouts.\n\n{table}"
    ))
}
