//! Large databases: the snapshot's speed, memory, and a whole handoff under the default timeouts.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::usage::{MB, idle_time, watching, with_peak};
use super::{Samples, Table, filler, seconds};
use crate::cluster::{Layout, Legacy, etcd_endpoint};
use crate::machine::Machine;
use crate::network::{Lab, isolated};
use crate::process::Ran;
use crate::scenario::{Evidence, Traffic, arm_retirement};

const REST: Duration = Duration::from_secs(10);

pub fn measure(sizes: &[u64], runs: usize) -> Result<String> {
    let mut columns = Vec::new();
    for size in sizes {
        let column = isolated(&format!("size-{size}"), async || {
            at_size(size * MB, if *size > 1000 { 1 } else { runs }).await
        })?;
        eprintln!("lab: {column:?}");
        columns.push(column);
    }
    let row = |index: usize| columns.iter().map(move |column| column[index].1.as_str());
    let mut table = Table::new(&std::iter::once("Database").chain(row(0)).collect::<Vec<_>>());
    for (index, (label, _)) in columns.first().context("no size was given")?.iter().enumerate().skip(1) {
        table.row(label, row(index).map(Into::into));
    }
    Ok(format!(
        "On bare machines, under writes: {runs} runs of `prekubeadm` (one above 1000 MB), the last going on to the end.\n\n{table}"
    ))
}

async fn at_size(bytes: u64, runs: usize) -> Result<Vec<(&'static str, String)>> {
    let settings = filler::roomy();
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), settings.clone()).await?;
    let (old, first) = (&legacy.etcd[0], legacy.first_machine_with("capi-1", settings).await?);
    // Stands for a disk of its own. On the shared one, its sync of the whole database holds up the legacy log.
    first.sh("mkdir -m 700 /var/lib/etcd; mount -t tmpfs -o size=12g,mode=700 etcd /var/lib/etcd").await?;
    let size = filler::grow_to(&legacy.etcd_at(old).await?, bytes).await?;
    let evidence = Evidence::plant(&legacy).await?;
    arm_retirement(&legacy).await?;
    let traffic = Traffic::start(&legacy, Duration::from_secs(1)).await?;

    let mut starts = Vec::new();
    for run in 0..runs {
        if run > 0 {
            first.handoff(&["abort"]).await?.ok()?;
            first.sh("rm /var/lib/etcd-handoff/snapshot-*; sync").await?;
        }
        let by_hand = save_with_etcdctl(old, &first).await?;
        let (pre, peak) = with_peak(&first, &["prekubeadm", &first.endpoints[0]]).await?;
        starts.push((pre, peak, by_hand));
    }
    let (init, guardian_peak) = watching(&first, async { first.kubeadm_init().await?.ok() }).await?;
    legacy.balancer.wait_until_it_uses(&first).await?;
    // Left alone for a minute, the guardian would begin a comparison of its own.
    let pause = File::open(first.path("/run/etcd-handoff/run.lock")?)?;
    pause.lock()?;
    let rest = Instant::now();
    tokio::time::sleep(REST).await;
    // Only now are there two members to compare. That a handoff is under way is no concern here.
    let check = old.handoff(&["check"]).await?;
    ensure!(check.json()["verifiedRevision"].is_i64(), "{check}");
    drop(pause);
    let hook = ["postkubeadm", &first.endpoints[0]];
    let idle = idle_time()?;
    let ((post, post_peak), retire_peak) = watching(old, with_peak(&first, &hook)).await?;
    let idle = idle_time()? - idle;
    let observed = traffic.stop(&legacy).await?;
    observed.ensure_nothing_lost()?;
    evidence.verify(&legacy).await?;
    ensure!(legacy.member_names(&first).await? == ["capi-1"], "{post}");

    let retirement = post.json()["waits"]["retirement"].as_f64().context("there was no retirement")?;
    let signs = post.json()["waits"]["vital-signs"].as_f64().unwrap_or(0.0);
    // The retirement and the vital signs follow the proof, and only the quick removal follows them.
    let proven = post.started + post.took.saturating_sub(Duration::from_secs_f64(retirement + signs));
    let stall = |ran: &Ran| observed.longest_stall_during(ran);
    Ok(vec![
        ("Database", format!("{} MB", size / MB)),
        ("`etcdctl snapshot save`", Samples::seconds(&starts, |run| run.2.took).show(2, "s")),
        ("`prekubeadm`", Samples::seconds(&starts, |run| run.0.took).show(2, "s")),
        (
            "`prekubeadm` ÷ `etcdctl`",
            Samples::of(&starts, |run| run.0.took.div_duration_f64(run.2.took)).show(2, ""),
        ),
        ("`kubeadm init`", seconds(init.took)),
        ("`check`, with two members", seconds(check.took)),
        ("`postkubeadm`, with its waits", seconds(post.took)),
        ("Of that, the wait for the legacy node to retire", format!("{retirement:.2} s")),
        ("Of that, the wait for the vital signs", format!("{signs:.2} s")),
        ("Of that, both cores were idle for", seconds(idle)),
        (
            "`postkubeadm` without the vital signs ÷ `etcdctl`",
            Samples::of(&starts, |run| (post.took.as_secs_f64() - signs) / run.2.took.as_secs_f64())
                .show(2, ""),
        ),
        ("Peak memory: `prekubeadm`", Samples::of(&starts, |run| run.1).show(1, "MB")),
        ("Peak memory: guardian", format!("{guardian_peak:.1} MB")),
        ("Peak memory: `postkubeadm`", format!("{post_peak:.1} MB")),
        ("Peak memory: `retire`", format!("{retire_peak:.1} MB")),
        ("Longest stall: `etcdctl`", Samples::seconds(&starts, |run| stall(&run.2)).show(2, "s")),
        ("Longest stall: `prekubeadm`", Samples::seconds(&starts, |run| stall(&run.0)).show(2, "s")),
        ("Longest stall: `kubeadm init`", seconds(stall(&init))),
        (
            "Longest stall: at rest, with two members",
            seconds(observed.longest_stall_between(rest, rest + REST)),
        ),
        ("Longest stall: `check`", seconds(stall(&check))),
        (
            "Longest stall: the proof in `postkubeadm`",
            seconds(observed.longest_stall_between(post.started, proven)),
        ),
        ("Longest stall: all of `postkubeadm`", seconds(stall(&post))),
        ("Writes failed, new connections", observed.fresh.failures().len().to_string()),
        ("Writes lost", format!("{} of {}", observed.lost.len(), observed.acknowledged())),
    ])
}

async fn save_with_etcdctl(member: &Machine, on: &Machine) -> Result<Ran> {
    for kind in ["crt", "key"] {
        on.write(
            &format!("/run/client.{kind}"),
            member.read(&format!("/etc/kubernetes/pki/etcd/healthcheck-client.{kind}"))?,
        )?;
    }
    let endpoint = format!("--endpoints={}", etcd_endpoint(member));
    let credentials =
        ["--cacert=/etc/kubernetes/pki/etcd/ca.crt", "--cert=/run/client.crt", "--key=/run/client.key"];
    let save =
        [&["etcdctl", "snapshot", "save", "/var/lib/by-hand.db", &endpoint], &credentials[..]].concat();
    let ran = on.run(&save).await?.ok()?;
    on.sh("rm /var/lib/by-hand.db; sync").await?;
    Ok(ran)
}
