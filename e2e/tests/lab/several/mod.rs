//! A handoff to several machines, on bare machines.

use anyhow::Result;
use lab::cluster::{Layout, Legacy};
use lab::scenario::{AsFound, Bootstrap, Traffic, arm_retirement};
use std::time::Duration;

#[tokio::test]
async fn smoke() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(3)).await?;
    arm_retirement(&legacy).await?;
    legacy.control_planes[0].run(&["etcd-handoff", "check", "--members", "3"]).await?.ok()?;
    let found = AsFound::note(&legacy).await?;
    let traffic = Traffic::start(&legacy, Duration::ZERO).await?;
    let mut new = Vec::new();
    for name in ["capi-1", "capi-2"] {
        let machine = legacy.first_machine_with(name, legacy.settings.clone()).await?;
        Bootstrap::run(&machine, &["--members", "3"], &["--hold"]).await?;
        new.push(machine);
    }
    new[0].sh("etcd-handoff status; etcd-handoff finish --dry-run; etcd-handoff abort --dry-run; kubectl --kubeconfig /etc/kubernetes/admin.conf -n kube-system get cm etcd-handoff-progress -o yaml").await?;
    let third = legacy.first_machine_with("capi-3", legacy.settings.clone()).await?;
    third.prekubeadm(&["--members", "3"]).await?.exited(3)?;
    new[1].sh("etcd-handoff abort --machine capi-1; etcd-handoff status").await?;
    Bootstrap::run(&new[0], &["--members", "3"], &[]).await?;
    legacy.control_planes[1].sh("etcd-handoff abort").await?;
    found.verify(&legacy).await?;
    new.push(third);
    for machine in &new {
        Bootstrap::run(machine, &["--members", "3"], &[]).await?;
    }
    tokio::time::sleep(Duration::from_secs(3)).await;
    new[0].sh("etcd-handoff status").await?;
    let observed = traffic.stop(&legacy).await?;
    println!("{observed}");
    observed.ensure_no_outage()
}
