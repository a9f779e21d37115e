//! `switch`, beside its targets.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use etcd_client::GetOptions;
use futures::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use super::abort::{AFTERWARDS, REST};
use super::usage::{MB, Usage, with_peak};
use super::{Samples, Table, filler};
use crate::cluster::{Layout, Legacy, Settings};
use crate::machine::Machine;
use crate::network::{Lab, isolated};
use crate::process::Ran;
use crate::scenario::{
    Controller, Leases, Observed, Route, Traffic, a_deployment_works, arm_retirement, finish_with,
    hold_alone, leader_of, reach_the_hold, route_kubelet, stays_ready,
};

const IDLE: Duration = Duration::from_secs(60);
const SAMPLE_EVERY: Duration = Duration::from_millis(50);

/// Each row has a measure, its results and its target.
pub fn table<const N: usize>(titles: [&str; N], rows: &[(&str, [String; N], &str)]) -> Table {
    let mut table = Table::new(&[&["Measure"], &titles[..], &["Target"]].concat());
    for (label, results, target) in rows {
        table.row(label, results.iter().cloned().chain([(*target).into()]));
    }
    table
}

pub async fn there_and_back(runs: usize, bare: bool) -> Result<String> {
    let (lab, kind) = super::lab(bare).await?;
    let legacy = Legacy::start(&lab, Layout::Stacked(3), Settings::default()).await?;
    let machines = legacy.new_machines(3).await?;
    arm_retirement(&legacy).await?;
    reach_the_hold(&legacy, &machines).await?;
    let (controller, mut both) = (Controller::start(&legacy).await?, [Vec::new(), Vec::new()]);
    for _ in 0..runs {
        for (command, results) in [&["switch"][..], &["switch", "--undo"]].into_iter().zip(&mut both) {
            let traffic = Traffic::start(&legacy, REST).await?;
            let ran = machines[0].handoff(command).await?.ok()?;
            sleep(AFTERWARDS).await;
            let observed = traffic.stop(&legacy).await?;
            eprintln!("lab: {}: {observed}", command.join(" "));
            results.push((ran, observed));
        }
    }
    // While the controller still runs, since its Lease is one of the vital signs.
    machines[0].handoff(&["switch"]).await?.ok()?;
    let felt = controller.stop().await?;
    eprintln!("lab: {felt:?}");

    let time = |measure: fn(&(Ran, Observed)) -> Duration| {
        both.each_ref().map(|runs| Samples::seconds(runs, measure).show(2, "s"))
    };
    let count = |count: fn(&Observed) -> usize| {
        both.each_ref().map(|runs| runs.iter().map(|run| count(&run.1)).sum::<usize>().to_string())
    };
    let writers = [
        ("Time", time(|run| run.0.took), "Under 60 s"),
        ("Longest stall at rest", time(|run| run.1.longest_stall_at_rest()), ""),
        (
            "Longest stall",
            time(|(ran, seen)| seen.longest_stall_between(ran.started, Instant::now())),
            "0.3 s",
        ),
        ("Writes acknowledged", count(Observed::acknowledged), ""),
        ("Writes lost", count(|seen| seen.lost.len()), "0"),
        ("Writes failed, new connections", count(|seen| seen.fresh.failures().len()), "0"),
    ];
    let client_go = [
        ("Writes", [felt.writes.to_string()], ""),
        ("Errors", [felt.errors().to_string()], "0"),
        ("Leases lost", [u8::from(felt.lease_lost).to_string()], "0"),
    ];
    Ok(format!(
        "{runs} runs at 3+2, on {kind}. Counts are sums.\n\n{}\n{}\nSwitched and idle, for {IDLE:?}:\n\n{}",
        table(["`switch`", "`switch --undo`"], &writers),
        table(["client-go, throughout"], &client_go),
        idle(&legacy, &machines[0]).await?,
    ))
}

async fn idle(legacy: &Legacy, new: &Machine) -> Result<Table> {
    let (old, etcd) = (&legacy.control_planes[0], legacy.etcd_at(new).await?);
    let note = async || {
        let keys = etcd.range("/etcd-handoff/", GetOptions::new().with_prefix().with_count_only()).await?;
        let mut snapshots = 0;
        for machine in legacy.lab.machines() {
            snapshots +=
                machine.sh("ls /var/lib/etcd-handoff/snapshot-* 2>/dev/null || true").await?.lines().count();
        }
        anyhow::Ok(([Usage::of(new, "guardian")?, Usage::of(old, "retire-agent")?], keys.count(), snapshots))
    };
    sleep(REST).await;
    let before = note().await?;
    sleep(IDLE).await;
    let after = note().await?;
    let share = |index: usize| {
        let used = after.0[index].processor.saturating_sub(before.0[index].processor);
        [format!("{:.2}%", 100.0 * used.div_duration_f64(IDLE))]
    };
    let memory = |index: usize| {
        [format!("{:.1} MB, then {:.1} MB", before.0[index].megabytes, after.0[index].megabytes)]
    };
    let rows = [
        ("Share of a core: guardian", share(0), "0.2%"),
        ("Share of a core: agent", share(1), "0.2%"),
        ("Memory: guardian", memory(0), "No growth"),
        ("Memory: agent", memory(1), "No growth"),
        ("Keys under `/etcd-handoff/`", [format!("{}, then {}", before.1, after.1)], "No growth"),
        ("Snapshots, on all machines", [format!("{}, then {}", before.2, after.2)], "No growth"),
    ];
    Ok(table(["Result"], &rows))
}

pub async fn failed(bytes: u64, runs: usize, bare: bool) -> Result<String> {
    let (lab, kind) = super::lab(bare).await?;
    let legacy = Legacy::start(&lab, Layout::Stacked(1), filler::roomy()).await?;
    let (old, worker) = (&legacy.control_planes[0], legacy.join_worker("worker").await?);
    let size = filler::grow_to(&legacy.etcd_at(old).await?, bytes).await? / MB;
    let new = legacy.first_machine_with("capi-1", filler::roomy()).await?;
    arm_retirement(&legacy).await?;
    reach_the_hold(&legacy, std::slice::from_ref(&new)).await?;
    route_kubelet(&legacy, &worker, Route::HiddenTie).await?;

    let (mut results, mut not_ready) = (Vec::new(), 0);
    for _ in 0..runs {
        let mut nodes = Vec::new();
        for machine in [old, &worker, &new] {
            nodes.push(stays_ready(legacy.api()?, machine.name()).await?);
        }
        let switch = new.handoff(&["switch"]).await?.exited(3)?;
        ensure!(switch.refusals().contains(&"vital-signs".into()), "{switch}");
        a_deployment_works(&legacy.api()?).await?;
        results.push((switch.took, (switch.started + switch.took).elapsed()));
        for error in join_all(nodes).await.into_iter().filter_map(Result::err) {
            eprintln!("lab: {error:#}");
            not_ready += 1;
        }
    }
    let rows = [
        ("`switch`, with the way back", [Samples::seconds(&results, |run| run.0).show(2, "s")], ""),
        (
            "From then until a Deployment works",
            [Samples::seconds(&results, |run| run.1).show(2, "s")],
            "It works",
        ),
        ("Nodes that turned NotReady, in all runs", [not_ready.to_string()], "0"),
    ];
    Ok(format!(
        "{runs} runs at 1+1 with {size} MB and a tied worker, on {kind}.\n\n{}",
        table(["Result"], &rows)
    ))
}

pub async fn many_nodes(count: usize, runs: usize) -> Result<String> {
    // The lab's pod network has ranges for only 256 Nodes.
    let settings =
        Settings { cluster_patch: json!({"networking": {"podSubnet": null}}), ..Settings::default() };
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), settings).await?;
    arm_retirement(&legacy).await?;
    let new = hold_alone(&legacy).await?;
    let (nodes, mut results) = (Leases::of_fake_nodes(&legacy, "fake", count).await?, Vec::new());
    for _ in 0..runs {
        let stop =
            first_moment(async || Ok(legacy.control_planes[0].processes(&["kube-apiserver"])?.is_empty()));
        let lead = first_moment(async || leads_both_controllers(&legacy, &new).await);
        let ((switch, peak), (stopped, led)) =
            tokio::try_join!(with_peak(&new, &["switch"]), async { Ok(tokio::join!(stop, lead)) })?;
        let last = nodes.all_renewed_after(stopped).await?.max(led) - switch.started;
        results.push((switch.took, switch.took.as_secs_f64() - last.as_secs_f64(), peak));
        new.handoff(&["switch", "--undo"]).await?.ok()?;
    }
    let rows = [
        ("`switch`", [Samples::seconds(&results, |run| run.0).show(2, "s")], ""),
        ("From the last Lease to the exit", [Samples::of(&results, |run| run.1).show(2, "s")], "5 s"),
        ("Peak memory", [Samples::of(&results, |run| run.2).show(1, "MB")], "64 MB"),
    ];
    let caveat = "The last sign is later than the last Lease, since a new leader must also do its work.";
    Ok(format!(
        "{runs} runs at 1+1 with {count} Nodes, on bare machines. {caveat}\n\n{}",
        table(["Result"], &rows)
    ))
}

async fn leads_both_controllers(legacy: &Legacy, machine: &Machine) -> Result<bool> {
    let api = legacy.api_at(machine)?;
    for name in ["kube-controller-manager", "kube-scheduler"] {
        if !leader_of(&api, name).await?.starts_with(machine.name()) {
            return Ok(false);
        }
    }
    Ok(true)
}

pub fn tie(bytes: u64, runs: usize) -> Result<String> {
    let (runs, mut both) = (if bytes > 1000 * MB { 1 } else { runs }, [Vec::new(), Vec::new()]);
    for number in 1..=runs {
        for (switched, results) in [true, false].into_iter().zip(&mut both) {
            let name = format!("tie-{}-{number}", if switched { "switched" } else { "held" });
            results.push(isolated(&name, async || time_at_the_tie(bytes, switched).await)?);
        }
    }
    let [switched, held] = both.map(|runs| Samples::seconds(&runs, |time| *time));
    let rows = [
        ("`finish` from a switched handoff", [switched.show(2, "s")], ""),
        ("`finish --skip-check retirement`, which retires at 3+3", [held.show(2, "s")], ""),
        ("The first ÷ the second", [format!("{:.2}", switched.median() / held.median())], "0.5, at 4 GB"),
    ];
    let what = "From the last learner's promotion to the first removal";
    Ok(format!(
        "{what}: {runs} runs with {} MB, on bare machines.\n\n{}",
        bytes / MB,
        table(["Result"], &rows)
    ))
}

async fn time_at_the_tie(bytes: u64, switched: bool) -> Result<Duration> {
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(3), filler::roomy()).await?;
    filler::grow_to(&legacy.etcd_at(&legacy.etcd[0]).await?, bytes).await?;
    let mut machines = Vec::new();
    for name in ["capi-1", "capi-2", "capi-3"] {
        machines.push(legacy.first_machine_with(name, filler::roomy()).await?);
    }
    arm_retirement(&legacy).await?;
    reach_the_hold(&legacy, &machines).await?;
    if switched {
        machines[0].handoff(&["switch"]).await?.ok()?;
    }
    let etcd = legacy.etcd_at(&machines[0]).await?;
    let voters = async || anyhow::Ok(etcd.members().await?.iter().filter(|it| !it.is_learner).count());
    let tie = async {
        let began = first_moment(async || Ok(voters().await? == 6)).await;
        Ok(first_moment(async || Ok(voters().await? < 6)).await - began)
    };
    let flags: &[&str] = if switched { &[] } else { &["--skip-check", "retirement"] };
    Ok(tokio::try_join!(tie, finish_with(&machines[0], flags, &machines[2]))?.0)
}

/// It has no deadline, so run it beside the command that brings the moment about, and that may fail.
async fn first_moment(holds: impl AsyncFn() -> Result<bool>) -> Instant {
    while !holds().await.unwrap_or(false) {
        sleep(SAMPLE_EVERY).await;
    }
    Instant::now()
}
