//! How soon `recover` brings the API back, beside one `etcdutl snapshot restore` of the same data.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clients::etcd::snapshot;
use serde_json::json;

use super::usage::MB;
use super::{Samples, Table, filler};
use crate::cluster::{Layout, Legacy};
use crate::network::{Lab, isolated};
use crate::process::Ran;
use crate::{wait, writer};

const STEPS: [&str; 5] = ["stop", "copy", "replay", "restore", "rebuild"];

struct Run {
    restore: Duration,
    api_is_back: Duration,
    recover: Ran,
}

pub fn measure(megabytes: &[u64], runs: usize) -> Result<String> {
    let headings = ["Database", "`etcdutl snapshot restore`", "API back", "The second ÷ the first"];
    let mut table = Table::new(&[&headings[..], &STEPS].concat());
    for size in megabytes {
        let run = |number| isolated(&format!("recover-{size}-{number}"), async || once(size * MB).await);
        let runs = (1..=runs).map(run).collect::<Result<Vec<_>>>()?;
        let step = |name| {
            let seconds = |run: &Run| {
                let output = run.recover.json();
                let step = clients::kube::items(&output["steps"]).iter().find(|it| it["step"] == name);
                step.and_then(|it| it["seconds"].as_f64()).unwrap_or(0.0)
            };
            Samples::of(&runs, seconds).show(1, "s")
        };
        let cells = [
            Samples::seconds(&runs, |run| run.restore).show(1, "s"),
            Samples::seconds(&runs, |run| run.api_is_back).show(1, "s"),
            Samples::of(&runs, |run| run.api_is_back.div_duration_f64(run.restore)).show(1, ""),
        ];
        table.row(&format!("{size} MB"), cells.into_iter().chain(STEPS.map(step)));
    }
    Ok(table.to_string())
}

/// The lost voter is one that never started, so only one member is filled. Its last write is only in its log,
/// which is the slower case.
async fn once(bytes: u64) -> Result<Run> {
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), filler::roomy()).await?;
    let (host, etcd) = (&legacy.etcd[0], legacy.etcd_at(&legacy.etcd[0]).await?);
    filler::grow_to(&etcd, bytes).await?;
    snapshot::save(&etcd, &host.path("/var/lib/snapshot.db")?).await?;
    nix::unistd::sync();
    let restore = "etcdutl snapshot restore /var/lib/snapshot.db --data-dir /var/lib/restored \
                   --bump-revision 1000000000 --mark-compacted";
    let restore = host.run(&restore.split_whitespace().collect::<Vec<_>>()).await?.ok()?.took;
    host.sh("rm -r /var/lib/snapshot.db /var/lib/restored").await?;
    nix::unistd::sync();

    let added =
        etcd.client().member_add([format!("https://{}:2380", crate::network::address(250))], None).await?;
    let lost = format!("{:x}", added.member().context("no member was added")?.id());
    let _ = tokio::time::timeout(Duration::from_millis(300), etcd.client().put("/lab/last", "", None)).await;
    wait::until_true("the quorum to be lost", async || Ok(etcd.status().await?.leader.is_none())).await?;

    let api = legacy.api()?;
    wait::until_true("the outage", async || Ok(crate::loopback::is_ready(&api).await.is_err())).await?;

    let started = Instant::now();
    let is_back = async {
        let write = async || {
            let api = legacy.api()?.with_timeout(Duration::from_secs(1));
            api.create(&writer::config_maps(), &json!({"metadata": {"generateName": "probe-"}})).await
        };
        wait::within(Duration::from_secs(900), "a write through the endpoint", write)
            .await
            .map(|_| started.elapsed())
    };
    let recovering =
        async { host.handoff(&["recover", "--lost", &lost, "--confirm-powered-off"]).await?.ok() };
    let (recover, api_is_back) = tokio::try_join!(recovering, is_back)?;
    ensure!(legacy.etcd_at(host).await?.get("/lab/last").await?.is_some(), "the last write is lost");
    Ok(Run { restore, api_is_back, recover })
}
