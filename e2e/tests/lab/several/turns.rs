//! Machines come and go one at a time, and the progress ConfigMap tells of each.

use anyhow::{Result, ensure};
use lab::cluster::Layout;
use lab::scenario::Bootstrap;
use lab::wait;
use serde_json::Value;

use super::stage::{Stage, THREE, places, status};
use crate::handoff::{aborted, assert_says, promoted};

async fn progress_shows(stage: &Stage, expected: &[(&str, Value)]) -> Result<Value> {
    wait::until("the progress ConfigMap", async || {
        let progress = stage.progress().await?;
        for (pointer, value) in expected {
            ensure!(progress.pointer(pointer) == Some(value), "{pointer} is not {value} in {progress:#}");
        }
        Ok(progress)
    })
    .await
}

#[tokio::test]
async fn a_machine_waits_for_its_turn_and_withdraws_only_itself() -> Result<()> {
    let stage = Stage::set(Layout::External(3)).await?;
    let (first, early) = (stage.boot().await?, stage.boot().await?);
    first.prekubeadm(THREE).await?.ok()?;
    let go_on = async {
        first.kubeadm_init().await?.ok()?;
        assert_eq!(stage.legacy.members(&first).await?.len(), 4, "the early machine did not wait");
        first.postkubeadm(&["--hold"]).await?.ok()
    };
    let (waited, _) = tokio::try_join!(early.prekubeadm(THREE), go_on)?;
    assert_says(&waited.ok()?.stderr, &["this machine's turn: capi-1 is joining"]);
    let hold =
        [("/goal", "hold".into()), ("/placesWanted", 3.into()), ("/machines/1/state", "joining".into())];
    progress_shows(&stage, &hold).await?;
    early.kubeadm_init().await?.ok()?;
    // The goal in the record overrides a later machine's hooks.
    assert_eq!(
        places(&early.postkubeadm(&[]).await?.ok()?),
        ["capi-1 verified", "capi-2 verified", "closed"]
    );

    early.handoff(&["abort", "--machine", first.name()]).await?.ok()?;
    aborted(&first).await?;

    // Its kubeadm fails after it has started etcd.
    let broken = stage.boot().await?;
    broken.prekubeadm(THREE).await?.ok()?;
    broken.start_etcd_only().await?;
    promoted(&stage.legacy, &broken).await?;
    assert_says(&broken.postkubeadm(&[]).await?.exited(1)?.stderr, &["this machine has left the handoff"]);
    assert_eq!(places(&status(&early).await?), ["open", "capi-2 verified", "closed"]);
    assert_eq!(stage.legacy.member_names(&early).await?, ["capi-2", "etcd-1", "etcd-2", "etcd-3"]);
    let progress = progress_shows(&stage, &[("/failures/1/name", broken.name().into())]).await?;
    assert_says(&progress["failures"][1]["cause"].to_string(), &["kubeadm init did not succeed"]);

    // Without the first machine, `finish` waits for two more, which boot at the same time.
    let more = [stage.boot().await?, stage.boot().await?];
    let boot_both = async {
        progress_shows(&stage, &[("/goal", "finish".into())]).await?;
        futures::future::try_join_all(more.iter().map(|machine| Bootstrap::run(machine, THREE, &["--hold"])))
            .await
    };
    let (finish, _) = tokio::try_join!(early.handoff(&["finish"]), boot_both)?;
    assert_eq!(finish.ok()?.json()["phase"], "complete");
    progress_shows(&stage, &[("/phase", "complete".into()), ("/machines/2/state", "verified".into())])
        .await?;
    stage.end_handed_to([&early, &more[0], &more[1]]).await.map(drop)
}
