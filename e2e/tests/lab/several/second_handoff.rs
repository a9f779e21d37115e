//! A handoff to one machine, of a cluster that was handed to three before.

use std::time::Duration;

use anyhow::Result;
use lab::cluster::{Layout, Legacy};
use lab::scenario::{AsFound, Bootstrap, HandoffToSeveral};

use super::stage::{RECORD, places, status};
use crate::handoff::refused;

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn its_abort_puts_the_earlier_record_back_whole() -> Result<()> {
    const AGAIN: &[&str] = &["--skip-check", "handoff-complete"];
    let mut legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let machines = legacy.new_machines(3).await?;
    HandoffToSeveral::run(&legacy, &machines, Duration::ZERO).await?.ensure_never_weaker(&legacy)?;

    let _retired = legacy.control_planes.pop();
    legacy.etcd = machines.iter().map(|it| it.machine.clone()).collect();
    legacy.control_planes = legacy.etcd.clone();
    let (etcd, found, writer) =
        (legacy.etcd_at(&machines[0]).await?, AsFound::note(&legacy).await?, legacy.api_writer()?);
    let record = async || {
        anyhow::Ok(etcd.get(RECORD).await?.map(|it| String::from_utf8_lossy(it.value()).into_owned()))
    };
    let (earlier, next) =
        (record().await?, legacy.first_machine_with("next-1", legacy.settings.clone()).await?);
    refused(next.prekubeadm(&[]).await?, &["handoff-complete"])?;
    lab::scenario::arm_retirement(&legacy).await?;
    Bootstrap::run(&next, AGAIN, &["--hold"]).await?;
    assert_eq!(places(&status(&next).await?), ["next-1 verified"]);

    machines[1].handoff(&["abort"]).await?.ok()?;
    assert_eq!(record().await?, earlier);
    found.verify(&legacy).await?;
    assert_eq!(
        places(&status(&machines[2]).await?),
        ["capi-1 verified", "capi-2 verified", "capi-3 verified"]
    );

    Bootstrap::run(&next, AGAIN, &[]).await?;
    assert_eq!(legacy.member_names(&next).await?, ["next-1"]);
    assert_eq!(writer.stop()?.lost_at(&legacy.api()?).await?, [""; 0]);
    Ok(())
}
