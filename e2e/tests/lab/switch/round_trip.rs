//! Hold, switch, undo, switch and finish, where all goes well.

use anyhow::Result;
use lab::cluster::{Layout, Legacy, Settings, VirtualIp};
use lab::network::Lab;
use lab::scenario::{arm_retirement, finish_with, hold_alone};
use serde_json::json;

use super::states::{STOPPED, await_switched, ended, ensure_held, ensure_no_probes, finish, switch, undo};
use crate::handoff::{assert_says, refused, start_guardian};
use crate::several::stage::{RECORD, Stage, kill_after, places, status};

#[tokio::test]
async fn under_writes_and_without_a_worker() -> Result<()> {
    let stage = Stage::around(Legacy::bare(Layout::Stacked(1)).await?).await?;
    let (legacy, old) = (&stage.legacy, stage.old());
    let new = hold_alone(legacy).await?;

    let etcd = legacy.etcd_at(old).await?;
    let state = async || {
        let record = etcd.get(RECORD).await?.map(|record| record.mod_revision());
        anyhow::Ok((record, old.processes(&["kube-apiserver"])?))
    };
    let before = state().await?;
    new.handoff(&["switch", "--dry-run"]).await?.ok()?;
    assert_eq!(state().await?, before);
    ensure_no_probes(legacy).await?;

    let ran = switch(legacy, &new).await?;
    assert!(ran.json()["waits"]["vital-signs"].is_number(), "{ran}");
    ensure_no_probes(legacy).await?;
    ended(new.handoff(&["switch"]).await?, "nothing-to-do", "switched")?;
    let seen = status(&new).await?;
    let shown = &seen.json()["switch"];
    assert_eq!(shown["failing"], json!([]), "{seen}");
    assert!(["since", "requests", "firstExpiry"].iter().all(|field| !shown[field].is_null()), "{seen}");

    undo(legacy, old).await?;
    ended(new.handoff(&["switch", "--undo"]).await?, "nothing-to-do", "verified")?;
    switch(legacy, &new).await?;
    finish(legacy, &new, &[]).await?;
    stage.end().await?.ensure_no_outage()
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios switch::"]
async fn beside_external_etcd_with_a_finish_that_is_killed() -> Result<()> {
    let stage = Stage::set(Layout::External(3)).await?;
    let (legacy, first, second) = (&stage.legacy, stage.join().await?, stage.join().await?);
    switch(legacy, &first).await?;
    assert_eq!(places(&status(&second).await?), ["capi-1 verified", "capi-2 verified", "closed"]);
    undo(legacy, &second).await?;

    // From a plain hold, the switch comes before the last place opens.
    kill_after(&second, "finish", "open-places").await?;
    await_switched(legacy, &first).await?;
    start_guardian(&second).await?;
    assert_eq!(places(&status(&first).await?), ["capi-1 verified", "capi-2 verified", "open"]);

    let last = stage.boot().await?;
    finish_with(&first, &[], &last).await?;
    ensure_no_probes(legacy).await?;
    stage.end_handed_to([&first, &second, &last]).await?.ensure_no_outage()
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios switch::"]
async fn a_virtual_ip_moves_in_both_directions() -> Result<()> {
    let lab = Lab::bare()?;
    let vip = VirtualIp::start(&lab);
    let cluster_patch = json!({"controlPlaneEndpoint": format!("{}:6443", vip.address)});
    let settings = Settings { cluster_patch, files: vec![vip.manifest()], ..Settings::default() };
    let legacy = Legacy::start(&lab, Layout::Stacked(1), settings).await?;
    arm_retirement(&legacy).await?;
    // No watch: the lab's would wait for ever on a machine that has lost the address.
    let (writer, new) = (legacy.api_writer()?, hold_alone(&legacy).await?);
    let state = || (vip.holder().unwrap_or_default(), new.exists(&format!("{STOPPED}/kube-vip.yaml")));
    assert_eq!(state(), ("legacy-1".into(), false));

    switch(&legacy, &new).await?;
    assert_eq!(state(), ("capi-1".into(), false));
    undo(&legacy, &new).await?;
    assert_eq!(state(), ("legacy-1".into(), true));
    switch(&legacy, &new).await?;
    finish(&legacy, &new, &[]).await?;
    assert_eq!(state(), ("capi-1".into(), false));
    assert_eq!(writer.stop()?.lost_at(&legacy.api()?).await?, [""; 0]);
    Ok(())
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios switch::"]
async fn an_unarmed_node_rules_out_a_switch_but_not_a_finish() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let new = hold_alone(&legacy).await?;
    assert_says(&refused(new.handoff(&["switch"]).await?, &["retirement"])?, &["legacy-1"]);
    ensure_held(&legacy, &new).await?;
    let ran = ended(new.handoff(&["finish"]).await?, "done", "complete")?;
    assert_says(&ran.stderr, &["vital signs are not proven"]);
    Ok(())
}
