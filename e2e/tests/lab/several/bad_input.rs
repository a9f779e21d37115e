//! What is refused before any change.

use anyhow::Result;
use lab::cluster::{FirstMachine, Layout, Settings};
use serde_json::json;

use super::stage::{RECORD, Stage, THREE, status};
use crate::handoff::{assert_blocked, assert_says, refused};

/// Gives what `prekubeadm` said.
async fn turned_away(stage: &Stage, machine: &FirstMachine, flags: &[&str], name: &str) -> Result<String> {
    let (etcd, witness) = (stage.legacy.etcd_at(&stage.legacy.etcd[0]).await?, &stage.legacy.etcd[0]);
    let look = async || {
        let version = etcd.get(RECORD).await?.map(|record| record.mod_revision());
        anyhow::Ok((version, stage.legacy.members(witness).await?))
    };
    let before = look().await?;
    let said = refused(machine.prekubeadm(flags).await?, &[name])?;
    assert_eq!(look().await?, before);
    assert_blocked(machine, name).await.map(|()| said)
}

#[tokio::test]
async fn changes_neither_the_record_nor_the_members() -> Result<()> {
    let stage = Stage::set(Layout::External(3)).await?;
    let stranger = stage.boot().await?;
    assert_says(&turned_away(&stage, &stranger, &["--members", "2"], "member-count").await?, &["odd number"]);
    stage.found.verify(&stage.legacy).await?;

    let first = stage.join().await?;
    assert!(stage.legacy.etcd_at(&first).await?.get(RECORD).await?.is_some());
    for other_size in [&["--members", "5"][..], &[]] {
        assert_says(&turned_away(&stage, &stranger, other_size, "member-count").await?, &["--members 3"]);
    }
    let init_patch = json!({"nodeRegistration": {"name": first.name()}});
    let namesake = stage.boot_with(Settings { init_patch, ..first.settings.clone() }).await?;
    assert_says(
        &turned_away(&stage, &namesake, THREE, "member-name").await?,
        &[first.name(), "any literal node name"],
    );
    let unknown = stage.old().handoff(&["abort", "--machine", stranger.name()]).await?;
    assert_says(&refused(unknown, &["no-such-machine"])?, &[first.name()]);

    let second = stage.join().await?;
    assert_says(&turned_away(&stage, &stranger, THREE, "no-open-place").await?, &["etcd-handoff finish"]);
    assert_eq!(status(&second).await?.json()["failures"][0]["name"], stranger.name());

    stage.abort_from(&first).await?;
    stage.end().await?.ensure_no_outage()
}
