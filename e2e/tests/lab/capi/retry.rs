//! `open-gate --retry` against a real etcd, in a cluster that has been handed off once before.

use std::time::Duration;

use anyhow::Result;
use lab::loopback::{Etcd, EtcdSpec};
use lab::repair::paused;
use lab::wait;
use serde_json::{Value, json};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::clusters::{Clusters, MACHINE_ADDRESS, closed_for, gate};
use super::operator::NAME;

const RETRY: [&str; 2] = [NAME, "--retry"];
const LONG_AGO: &str = "2020-01-01T00:00:00Z";

pub async fn write_record(etcd: &Etcd, phase: &str, started_at: &str) -> Result<()> {
    let mut record: Value =
        serde_json::from_str(include_str!("../../../../tests/fixtures/format-1/record.json"))?;
    (record["phase"], record["startedAt"]) = (json!(phase), json!(started_at));
    etcd.etcdctl(0, &["put", "/etcd-handoff/record", &record.to_string()]).await?.ok().map(drop)
}

#[tokio::test]
async fn the_endpoints_are_found_after_any_flag_of_the_hook() -> Result<()> {
    let etcd = Etcd::start(EtcdSpec::default()).await?;
    let endpoint = &etcd.members[0].client_url;
    let clusters = Clusters::new(&etcd, endpoint).await?;
    clusters.create_authorities(&etcd).await?;
    clusters.create_secret(&gate()).await?;
    clusters.create_machine("first").await?;
    let hook = format!("etcd-handoff prekubeadm --no-drain-or-pause {endpoint} || exit 1");
    let spec = json!({"spec": {"kubeadmConfigSpec": {"preKubeadmCommands": [hook]}}});
    clusters.management.patch(super::operator::CONTROL_PLANES, "prod-control-plane", &spec).await?;

    let dry_run = clusters.management.open_gate(&[NAME, "--retry", "--dry-run"]).await?.ok()?;
    assert_eq!(dry_run.json()["deletedMachine"], "first");
    Ok(())
}

#[tokio::test]
async fn admission_stays_closed_while_the_machine_exists_and_any_rerun_reopens_it() -> Result<()> {
    let etcd = Etcd::start(EtcdSpec::default()).await?;
    let clusters = Clusters::new(&etcd, &etcd.members[0].client_url).await?;
    clusters.create_authorities(&etcd).await?;
    clusters.create_secret(&gate()).await?;
    // The earlier handoff's machine had the address that each new Machine gets.
    write_record(&etcd, "complete", LONG_AGO).await?;
    clusters.publish(MACHINE_ADDRESS, LONG_AGO, json!([])).await?;
    // Kubernetes keeps creation times in whole seconds.
    tokio::time::sleep(Duration::from_secs(1)).await;

    clusters.create_machine("first").await?;
    assert_eq!(clusters.refusals(&[NAME, "--wait", "--timeout=1s"]).await?, ["handoff-incomplete"]);
    let dry_run = clusters.management.open_gate(&[NAME, "--retry", "--dry-run"]).await?.ok()?;
    assert_eq!(dry_run.json()["deletedMachine"], "first");
    assert!(closed_for(&etcd).await?.is_null() && !clusters.is_deleting("first").await?);

    a_handoff_that_begins_at_the_last_moment_keeps_its_machine(&clusters, &etcd).await?;
    a_retry_is_killed_after_each_step(&clusters, &etcd).await?;
    a_rerun_reopens_admission_and_spares_the_next_machine(&clusters, &etcd).await?;
    a_completed_handoff_is_known_without_the_endpoint(clusters, &etcd).await
}

async fn a_handoff_that_begins_at_the_last_moment_keeps_its_machine(
    clusters: &Clusters,
    etcd: &Etcd,
) -> Result<()> {
    let now = OffsetDateTime::now_utc().format(&Rfc3339)?;
    let retry = clusters.management.open_gate_with_crash_points(&[NAME, "--retry", "--output=json"])?;
    let overtaken =
        paused::at("judge-machine", retry, async || write_record(etcd, "joining", &now).await).await?;
    assert_eq!(overtaken.exited(3)?.refusals(), ["still-a-member"]);
    assert!(closed_for(etcd).await?.is_null() && !clusters.is_deleting("first").await?);
    write_record(etcd, "complete", LONG_AGO).await
}

async fn a_retry_is_killed_after_each_step(clusters: &Clusters, etcd: &Etcd) -> Result<()> {
    for (point, deleting, protected) in
        [("close-admission", false, true), ("delete-machine", true, true), ("release-machine", true, false)]
    {
        clusters.kill_after(point, &RETRY).await?;
        let found = (clusters.is_deleting("first").await?, clusters.is_protected("first").await?);
        assert_eq!(found, (deleting, protected), "after {point}");
        let plain = clusters.management.open_gate(&[NAME]).await?.exited(3)?;
        assert!(plain.stderr.contains("no handoff can begin until the Machine first is gone"), "{plain}");
        assert_eq!(closed_for(etcd).await?, "first", "after {point}");
    }
    let stuck = clusters.management.open_gate(&[NAME, "--retry", "--timeout=1s"]).await?.exited(1)?;
    assert!(stuck.stderr.contains("run this again to reopen it"), "{stuck}");
    assert_eq!(closed_for(etcd).await?, "first");

    let retry = clusters.management.open_gate_with_crash_points(&RETRY)?;
    paused::at("delete-machine", retry, async || clusters.tear_down("first").await).await?.ok()?;
    assert!(closed_for(etcd).await?.is_null());
    Ok(())
}

async fn a_rerun_reopens_admission_and_spares_the_next_machine(
    clusters: &Clusters,
    etcd: &Etcd,
) -> Result<()> {
    let management = &clusters.management;
    let die_with_admission_closed = async |machine: &str, next: &str| {
        tokio::try_join!(clusters.kill_after("machine-gone", &RETRY), clusters.tear_down(machine))?;
        clusters.create_machine(next).await
    };
    clusters.create_machine("second").await?;
    die_with_admission_closed("second", "third").await?;
    management.open_gate(&[NAME, "--dry-run"]).await?.ok()?;
    assert_eq!(closed_for(etcd).await?, "second");
    assert_eq!(clusters.refusals(&[NAME]).await?, ["handoff-incomplete"]);
    assert!(closed_for(etcd).await?.is_null());

    die_with_admission_closed("third", "fourth").await?;
    management.open_gate(&RETRY).await?.ok()?;
    assert!(closed_for(etcd).await?.is_null() && !clusters.is_deleting("fourth").await?);

    // A run that has been waiting all along notices too.
    let reopened = async {
        wait::until_true("--wait to protect the Machine", async || clusters.is_protected("fourth").await)
            .await?;
        clusters.kill_after("release-machine", &RETRY).await?;
        clusters.tear_down("fourth").await?;
        wait::until_true("admission to reopen", async || Ok(closed_for(etcd).await?.is_null())).await
    };
    tokio::select! {
        ended = management.open_gate(&[NAME, "--wait"]) => anyhow::bail!("it stopped waiting: {}", ended?),
        reopened = reopened => reopened,
    }
}

async fn a_completed_handoff_is_known_without_the_endpoint(
    mut clusters: Clusters,
    etcd: &Etcd,
) -> Result<()> {
    clusters.create_machine("last").await?;
    write_record(etcd, "complete", &OffsetDateTime::now_utc().format(&Rfc3339)?).await?;
    clusters.workload.kill();
    let refused = clusters.management.open_gate(&RETRY).await?.exited(3)?;
    assert_eq!(refused.refusals(), ["handoff-complete"]);
    assert!(!refused.stderr.contains("abort") && !clusters.is_deleting("last").await?, "{refused}");
    Ok(())
}
