//! `prefix migrate` and `storage migrate`, each beside the tool that an operator would otherwise use.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use etcd_client::GetOptions;

use super::usage::{cores, idle_time, percent, processor_time};
use super::{Samples, Table};
use crate::loopback::{ApiServer, ApiServerSpec, Etcd, EtcdSpec};
use crate::process::{self, Daemon};
use crate::repair::keys;
use crate::repair::objects::Widgets;
use crate::{product, scratch, tools, wait};

const KEYS: usize = 20_000;
const VALUE_BYTES: usize = 1000;
const OBJECTS: usize = 10_000;
const TIMEOUT: Duration = Duration::from_secs(900);

struct Measured {
    took: Duration,
    processor: Duration,
    peak_megabytes: f64,
}

/// The other tool takes most of the time, so it runs once.
pub async fn prefix_migrate(runs: usize) -> Result<String> {
    let mut table = Table::new(&["Keys of 1 kB", "Time", "Peak memory", "Ratio"]);
    let mirror = make_mirror().await?.as_secs_f64();
    table.row(
        "20,000 with `etcdctl make-mirror`, once",
        [format!("{mirror:.1} s"), String::new(), String::new()],
    );
    let mut small = f64::NAN;
    for (label, count) in
        [("20,000 with `prefix migrate`", KEYS), ("200,000 with `prefix migrate`", 10 * KEYS)]
    {
        let mut measured = Vec::new();
        for _ in 0..runs {
            measured.push(move_keys(count).await?);
        }
        let time = Samples::seconds(&measured, |run| run.took);
        let ratio = if count == KEYS {
            small = time.median();
            format!("{:.1} times as fast", mirror / small)
        } else {
            format!("{:.1} times as long as 20,000", time.median() / small)
        };
        table.row(
            label,
            [time.show(2, "s"), Samples::of(&measured, |run| run.peak_megabytes).show(1, "MB"), ratio],
        );
    }
    Ok(table.to_string())
}

async fn filled(count: usize) -> Result<Etcd> {
    let etcd = Etcd::start(EtcdSpec::default()).await?;
    keys::fill(&etcd.connect(0).await?, "/old", count, VALUE_BYTES).await?;
    Ok(etcd)
}

/// With its snapshot and its verification.
async fn move_keys(count: usize) -> Result<Measured> {
    let etcd = filled(count).await?;
    let mut arguments = vec![product::binary()?.display().to_string()];
    arguments
        .extend(words("prefix migrate --old-registry-prefix=/old --new-registry-prefix=/new --output=json"));
    arguments.push(format!("--backup-file={}/backup.db", etcd.directory().display()));
    arguments.push(format!("--endpoints={}", etcd.client_urls()[0]));
    let measured = measure(&[arguments, etcd.credential_flags()].concat()).await?;
    ensure!(keys::count(&etcd.connect(0).await?, "/new").await? == count, "keys are missing");
    Ok(measured)
}

/// It never ends by itself, but copies in order, so it is done when the last key is there.
async fn make_mirror() -> Result<Duration> {
    let etcd = filled(KEYS).await?;
    let (client, url) = (etcd.connect(0).await?, &etcd.client_urls()[0]);
    let all = client.range("/old", GetOptions::new().with_prefix().with_keys_only()).await?;
    let last = all.kvs().last().context("there is no key")?.key_str()?.replacen("/old", "/new", 1);
    let mut command = process::command(tools::etcdctl()?);
    command.args(["make-mirror", "--prefix=/old", "--dest-prefix=/new", "--endpoints", url, url]);
    for side in ["--", "--dest-"] {
        command.args(etcd.credential_flags().iter().map(|flag| flag.replace("--etcd-", side)));
    }
    let started = Instant::now();
    let mut mirror = Daemon::start(command, &scratch::logs()?.join("make-mirror.log"))?;
    while client.get(&*last).await?.is_none() {
        ensure!(mirror.is_running() && started.elapsed() < TIMEOUT, "see {}", mirror.log().display());
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(started.elapsed())
}

/// Before each run the CRD's storage version changes, so that every object is really written.
pub async fn storage_migrate(runs: usize) -> Result<String> {
    let headings =
        ["Custom objects", "Time", "Peak memory", "Of all cores: the tool", "The API server", "Idle"];
    let mut table = Table::new(&headings);
    for objects in [OBJECTS / 10, OBJECTS] {
        rewrite(objects, runs, &mut table).await?;
    }
    Ok(table.to_string())
}

async fn rewrite(objects: usize, runs: usize, table: &mut Table) -> Result<()> {
    let etcd = Etcd::start(EtcdSpec::default()).await?;
    let server = ApiServer::start(&etcd, ApiServerSpec::default()).await?;
    let widgets = Widgets::define(&server.client, "widgets").await?;
    widgets.create(objects).await?;
    let client = etcd.connect(0).await?;
    let mut versions = ["v1", "v1alpha1"].into_iter().cycle();
    let mut rewriting = async |run: &[String]| {
        widgets.store_as(versions.next().unwrap_or_default(), &["v1alpha1", "v1"]).await?;
        // The API server now fills a new cache, which is no part of either tool's work.
        tokio::time::sleep(Duration::from_secs(2)).await;
        wait::until("the cache", async || server.client.list(&widgets.collection("v1"), &[]).await).await?;
        let before = client.current_revision().await?;
        let used = || anyhow::Ok([processor_time(server.pid().context("it is down")?)?, idle_time()?]);
        let (earlier, measured, later) = (used()?, measure(run).await?, used()?);
        ensure!(client.current_revision().await? - before >= objects as i64, "not every object was written");
        Ok((measured, later[0] - earlier[0], later[1] - earlier[1]))
    };
    let kubeconfig = format!("KUBECONFIG={}", server.kubeconfig.display());
    let ours = [
        words("env"),
        vec![kubeconfig.clone(), product::binary()?.display().to_string()],
        words("storage migrate widgets"),
    ]
    .concat();
    let mut measured = Vec::new();
    for _ in 0..runs {
        measured.push(rewriting(&ours).await?);
    }
    let pipeline = r#""$0" get widgets -o json | "$0" replace -f - >/dev/null"#;
    let kubectl = tools::kubernetes(tools::KUBERNETES)?.join("kubectl").display().to_string();
    let home = format!("HOME={}", server.directory().display());
    let theirs =
        rewriting(&["env", &kubeconfig, &home, "sh", "-ec", pipeline, &kubectl].map(String::from)).await?;

    for (label, runs) in
        [(r"`kubectl get \| kubectl replace`, once", &[theirs][..]), ("`storage migrate`", &measured)]
    {
        let share = |of: fn(&(Measured, Duration, Duration)) -> Duration| {
            Samples::of(runs, |run| percent(of(run), run.0.took)).show(0, "%")
        };
        let cells = [
            Samples::seconds(runs, |run| run.0.took).show(1, "s"),
            Samples::of(runs, |run| run.0.peak_megabytes).show(1, "MB"),
            share(|run| run.0.processor.div_f64(cores())),
            share(|run| run.1.div_f64(cores())),
            share(|run| run.2),
        ];
        table.row(&format!("{objects} with {label}"), cells);
    }
    Ok(())
}

fn words(line: &str) -> Vec<String> {
    line.split(' ').map(Into::into).collect()
}

async fn measure(words: &[String]) -> Result<Measured> {
    let mut command = process::command("/usr/bin/time");
    command.arg("--format=%M %U %S").args(words);
    let ran = process::run(command).await?.ok()?;
    std::fs::write(scratch::logs()?.join("last-run.log"), ran.to_string())?;
    let figures = ran.stderr.lines().last().unwrap_or_default().split(' ').map(str::parse);
    let [kibibytes, user, kernel] = figures.collect::<Result<Vec<f64>, _>>()?[..] else {
        bail!("time gave no figures")
    };
    let processor = Duration::from_secs_f64(user + kernel);
    Ok(Measured { took: ran.took, processor, peak_megabytes: kibibytes * 1024.0 / 1e6 })
}
