//! Machines come and go one at a time, and the progress ConfigMap tells of each.

use anyhow::{Result, ensure};
use lab::cluster::Layout;
use lab::scenario::Bootstrap;
use lab::wait;
use nix::sys::signal::Signal;
use serde_json::Value;

use super::stage::{Stage, THREE, places, status};
use crate::handoff::{aborted, assert_says};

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
#[ignore = "slow: e2e/run scenarios"]
async fn a_machine_waits_for_its_turn_and_withdraws_only_itself() -> Result<()> {
    let stage = Stage::set(Layout::External(3)).await?;
    let first = stage.join().await?;
    let hold = [("/phase", "verified".into()), ("/goal", "hold".into()), ("/placesWanted", 3.into())];
    progress_shows(&stage, &hold).await?;

    let (broken, early) = (stage.boot().await?, stage.boot().await?);
    broken.withhold("kube-apiserver")?;
    broken.prekubeadm(THREE).await?.ok()?;
    progress_shows(&stage, &[("/machines/1/state", "joining".into())]).await?;
    let fail = async {
        // kubeadm would take four minutes to give up.
        let give_up = async {
            let votes = async || {
                let members = stage.legacy.members(&first).await?;
                Ok(members.iter().any(|member| member.name == broken.name() && !member.is_learner))
            };
            wait::until_true("the promotion", votes).await?;
            assert_eq!(stage.legacy.members(&first).await?.len(), 5, "the early machine did not wait");
            broken.signal(&["kubeadm", "init"], Signal::SIGKILL).await
        };
        tokio::try_join!(broken.kubeadm_init(), give_up)?;
        broken.postkubeadm(&[]).await?.exited(1)
    };
    let (waited, failed) = tokio::try_join!(early.prekubeadm(THREE), fail)?;
    assert_says(&failed.stderr, &["this machine has left the handoff"]);
    assert_says(&waited.ok()?.stderr, &["this machine's turn", broken.name()]);
    early.kubeadm_init().await?.ok()?;
    // The goal in the record overrides a later machine's hooks.
    assert_eq!(
        places(&early.postkubeadm(&[]).await?.ok()?),
        ["capi-1 verified", "capi-3 verified", "closed"]
    );
    let progress = progress_shows(&stage, &[("/failures/0/name", broken.name().into())]).await?;
    assert_says(&progress["failures"][0]["cause"].to_string(), &["kubeadm"]);

    // The first machine withdraws, and `finish` on another waits for two more.
    early.handoff(&["abort", "--machine", first.name()]).await?.ok()?;
    aborted(&first).await?;
    assert_eq!(places(&status(&early).await?), ["open", "capi-3 verified", "closed"]);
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
