//! One real handoff on kind nodes, told as it happens.

use std::time::Duration;

use anyhow::Result;
use etcd_handoff::etcd::Member;

use crate::cluster::{Layout, Legacy, Settings};
use crate::network::Lab;
use crate::scenario::{Handoff, OUTSIDE_WAITS};

const REST: Duration = Duration::from_secs(10);

pub async fn run() -> Result<()> {
    println!("Starting a private Docker engine...");
    let lab = Lab::kind().await?;
    println!("Creating the legacy cluster with kind, behind haproxy...");
    let legacy = Legacy::start(&lab, Layout::Stacked(1), Settings::default()).await?;
    let before = legacy.members(&legacy.etcd[0]).await?;
    println!("Booting the new machine, with the files that Cluster API would write...");
    let first = legacy.first_machine().await?;
    println!("Writing through haproxy: {REST:?} at rest, then prekubeadm, kubeadm init and postkubeadm...");
    let handoff = Handoff::run(&legacy, &first, REST, &[]).await?;
    let (bootstrap, observed) = (&handoff.bootstrap, &handoff.observed);
    for hook in [&bootstrap.pre, &bootstrap.post] {
        print!("\n{}\n{}", hook.command, hook.stderr);
    }

    let seconds = |time: Duration| format!("{:.2} s", time.as_secs_f64());
    let names = |members: &[Member]| etcd_handoff::text::joined(members, ", ");
    let waits = OUTSIDE_WAITS.map(|kind| format!("{kind} {:.2} s", bootstrap.waited(kind)));
    let failed = [&observed.fresh, &observed.kept].map(|writes| writes.failures().len());
    println!();
    for (label, value) in [
        ("Members before", names(&before)),
        ("Members after", names(&legacy.members(&first).await?)),
        ("kubeadm init", seconds(bootstrap.init.took)),
        (
            "Both hooks",
            format!("{:.2} s, {:.2} times kubeadm init", bootstrap.hook_seconds(), bootstrap.hooks_to_init()),
        ),
        ("Waits left out of that", waits.join(", ")),
        ("Writes acknowledged", observed.acknowledged().to_string()),
        ("Writes lost", observed.lost.len().to_string()),
        ("Writes refused", format!("{} on new connections, {} on a kept one", failed[0], failed[1])),
        ("Relists by the watch", observed.watched.relists.to_string()),
        ("Longest stall at rest", seconds(observed.longest_stall_at_rest())),
        ("  to the end of kubeadm init", seconds(handoff.longest_stall_joining())),
        ("  in the whole handoff", seconds(handoff.longest_stall())),
    ] {
        println!("{label:<30}{value}");
    }
    observed.ensure_no_outage()
}
