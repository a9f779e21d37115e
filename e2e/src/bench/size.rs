//! Large databases: the snapshot's speed, and memory.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Samples, Table, filler};
use crate::cluster::{FirstMachine, Layout, Legacy, Settings, etcd_endpoint, flags};
use crate::machine::Machine;
use crate::network::{Lab, isolated};
use crate::process::Ran;
use crate::scenario::{Evidence, Traffic, arm_retirement};

const MB: u64 = 1_000_000;

async fn cluster_of(bytes: u64) -> Result<(Legacy, FirstMachine, u64)> {
    let settings =
        Settings { etcd_flags: flags([("quota-backend-bytes", "8000000000")]), ..Settings::default() };
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), settings.clone()).await?;
    let size = filler::grow_to(&legacy.etcd_at(&legacy.etcd[0]).await?, bytes).await?;
    let first = legacy.first_machine_with("capi-1", settings).await?;
    Ok((legacy, first, size))
}

async fn undo_prekubeadm(first: &FirstMachine) -> Result<()> {
    first.handoff(&["abort"]).await?.ok()?;
    first.sh("rm -f /var/lib/etcd-handoff/snapshot-*; sync").await.map(drop)
}

pub async fn snapshot(runs: usize) -> Result<String> {
    let (legacy, first, size) = cluster_of(1000 * MB).await?;
    for file in ["healthcheck-client.crt", "healthcheck-client.key"] {
        first.write(
            &format!("/run/{file}"),
            legacy.etcd[0].read(&format!("/etc/kubernetes/pki/etcd/{file}"))?,
        )?;
    }
    let save = format!(
        "etcdctl --endpoints={} --cacert=/etc/kubernetes/pki/etcd/ca.crt --cert=/run/healthcheck-client.crt \
         --key=/run/healthcheck-client.key snapshot save /var/lib/by-hand.db",
        etcd_endpoint(&legacy.etcd[0])
    );
    let mut times = Vec::new();
    for _ in 0..runs {
        first.sh("sync").await?;
        let by_hand = first.run(&save.split(' ').collect::<Vec<_>>()).await?.ok()?.took;
        first.sh("rm /var/lib/by-hand.db; sync").await?;
        times.push((first.prekubeadm(&[]).await?.ok()?.took, by_hand));
        undo_prekubeadm(&first).await?;
    }
    let mut table = Table::new(&["Database", "`prekubeadm`", "`etcdctl snapshot save`", "Ratio"]);
    let cells = [
        Samples::seconds(&times, |run| run.0).show(2, "s"),
        Samples::seconds(&times, |run| run.1).show(2, "s"),
        Samples::of(&times, |run| run.0.div_duration_f64(run.1)).show(2, ""),
    ];
    table.row(&format!("{} MB", size / MB), cells);
    Ok(format!("{runs} runs, on bare machines.\n\n{table}"))
}

pub fn memory(runs: usize) -> Result<String> {
    let mut table = Table::new(&[
        "Database",
        "`prekubeadm`",
        "Guardian",
        "`postkubeadm`",
        "`retire`",
        "Pre, init, post",
        "Longest stall",
        "Writes lost",
    ]);
    for megabytes in [100, 1000, 4000] {
        let (size, cells) =
            isolated(&format!("memory-{megabytes}"), async || memory_at(megabytes * MB, runs).await)?;
        eprintln!("lab: {} MB: {cells:?}", size / MB);
        table.row(&format!("{} MB", size / MB), cells);
    }
    Ok(format!(
        "Peak resident memory, on bare machines: {runs} runs of `prekubeadm`, then one whole handoff.\n\n{table}"
    ))
}

async fn memory_at(bytes: u64, runs: usize) -> Result<(u64, Vec<String>)> {
    let (legacy, first, size) = cluster_of(bytes).await?;
    let mut pre_peaks = Samples::default();
    for _ in 1..runs {
        pre_peaks.push(with_peak(&first, "prekubeadm").await?.1);
        undo_prekubeadm(&first).await?;
    }
    let evidence = Evidence::plant(&legacy).await?;
    arm_retirement(&legacy).await?;
    let traffic = Traffic::start(&legacy, Duration::from_secs(1)).await?;
    let (pre, pre_peak) = with_peak(&first, "prekubeadm").await?;
    pre_peaks.push(pre_peak);
    let (init, guardian_peak) = watching(&first, async { first.kubeadm_init().await?.ok() }).await?;
    let ((post, post_peak), retire_peak) =
        watching(&legacy.etcd[0], with_peak(&first, "postkubeadm")).await?;
    let observed = traffic.stop(&legacy).await?;
    observed.ensure_nothing_lost()?;
    evidence.verify(&legacy).await?;
    ensure!(legacy.member_names(&first).await? == ["capi-1"], "{post}");

    let mut cells = vec![pre_peaks.show(1, "MB")];
    cells.extend([guardian_peak, post_peak, retire_peak].map(|peak| format!("{peak:.1} MB")));
    cells.extend([
        [pre, init, post].map(|ran| format!("{:.1}", ran.took.as_secs_f64())).join(", ") + " s",
        format!("{:.2} s", observed.longest_stall_after_rest().as_secs_f64()),
        format!("{} of {}", observed.lost.len(), observed.acknowledged()),
    ]);
    Ok((size, cells))
}

fn megabytes(kibibytes: &str) -> Result<f64> {
    Ok(kibibytes.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0 / MB as f64)
}

async fn with_peak(first: &FirstMachine, hook: &str) -> Result<(Ran, f64)> {
    let words = [
        "time",
        "--format=%M",
        "--output=/run/peak",
        "etcd-handoff",
        hook,
        &first.endpoints[0],
        "--output=json",
    ];
    let ran = first.run(&words).await?.ok()?;
    Ok((ran, megabytes(&first.read("/run/peak")?)?))
}

/// Also gives the high-water mark of the product's background process on `machine` during `work`.
async fn watching<T>(machine: &Machine, work: impl Future<Output = Result<T>>) -> Result<(T, f64)> {
    let (mut work, mut peak) = (std::pin::pin!(work), None::<f64>);
    loop {
        for id in machine.processes(&["etcd-handoff"])? {
            let status = machine.read(&format!("/proc/{id}/status")).unwrap_or_default();
            if let Some(mark) = status.lines().find_map(|line| line.strip_prefix("VmHWM:")) {
                peak = Some(megabytes(mark)?.max(peak.unwrap_or_default()));
            }
        }
        if let Ok(result) = tokio::time::timeout(Duration::from_millis(100), &mut work).await {
            return Ok((result?, peak.context("the product had no background process")?));
        }
    }
}
