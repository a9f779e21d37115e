//! A handoff for each pair of versions that users meet, and a look at the pairs that the product refuses.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use crate::bench::{self, Table};
use crate::cluster::{Layout, Legacy, Settings};
use crate::machine::Machine;
use crate::network::{Lab, isolated};
use crate::scenario::Handoff;
use crate::tools::{
    ETCD, ETCD_3_4, ETCD_3_5_EARLY, ETCD_3_6, ETCD_3_7, KUBERNETES_1_35, KUBERNETES_1_36, KUBERNETES_1_37,
};
use crate::wait;

/// Kubernetes and etcd.
type Side = (&'static str, &'static str);

const SUPPORTED: &[(Side, Side)] = &[
    (("1.29.4", ETCD_3_4), ("1.29.4", ETCD_3_4)),
    (("1.29.4", ETCD_3_5_EARLY), ("1.29.4", ETCD_3_5_EARLY)),
    (("1.29.4", ETCD_3_4), ("1.30.3", ETCD_3_5_EARLY)),
    (("1.30.3", ETCD_3_5_EARLY), ("1.30.3", ETCD_3_5_EARLY)),
    (("1.30.3", ETCD_3_5_EARLY), ("1.31.4", ETCD_3_5_EARLY)),
    (("1.31.4", ETCD_3_5_EARLY), ("1.31.4", ETCD_3_5_EARLY)),
    (("1.31.4", ETCD_3_5_EARLY), ("1.32.3", ETCD_3_5_EARLY)),
    (("1.32.3", ETCD_3_5_EARLY), ("1.32.3", ETCD_3_5_EARLY)),
    (("1.32.3", ETCD_3_5_EARLY), ("1.33.4", ETCD)),
    (("1.33.4", ETCD), ("1.33.4", ETCD)),
    (("1.33.4", ETCD), ("1.34.3", ETCD_3_6)),
    (("1.34.3", ETCD), ("1.34.3", ETCD)),
    (("1.34.3", ETCD), ("1.34.3", ETCD_3_6)),
    (("1.34.3", ETCD_3_6), ("1.34.3", ETCD_3_6)),
    (("1.34.3", ETCD_3_6), ("1.34.3", ETCD_3_7)),
    (("1.34.3", ETCD_3_7), ("1.34.3", ETCD_3_7)),
    (("1.34.3", ETCD_3_6), (KUBERNETES_1_35, ETCD_3_6)),
    ((KUBERNETES_1_35, ETCD_3_6), (KUBERNETES_1_35, ETCD_3_6)),
    ((KUBERNETES_1_35, ETCD_3_6), (KUBERNETES_1_36, ETCD_3_6)),
    ((KUBERNETES_1_36, ETCD_3_6), (KUBERNETES_1_36, ETCD_3_6)),
    ((KUBERNETES_1_37, ETCD_3_6), (KUBERNETES_1_37, ETCD_3_7)),
    ((KUBERNETES_1_37, ETCD_3_7), (KUBERNETES_1_37, ETCD_3_7)),
];

const REFUSED: &[(Side, Side)] = &[
    (("1.33.4", ETCD_3_4), ("1.34.3", ETCD_3_6)),
    (("1.34.3", ETCD), ("1.34.3", ETCD_3_7)),
    (("1.34.3", ETCD_3_6), ("1.34.3", ETCD)),
];

/// A pair spends most of its time waiting.
const AT_ONCE: usize = 3;

/// Runs the pairs whose name, such as `1.33.4-3.5.30-to-1.34.3-3.6.17`, contains `filter`.
pub fn run(filter: &str) -> Result<()> {
    let pairs: Vec<_> = SUPPORTED.iter().chain(REFUSED).filter(|pair| name(pair).contains(filter)).collect();
    ensure!(!pairs.is_empty(), "no pair's name contains {filter:?}");
    let results: Vec<OnceLock<Option<String>>> = pairs.iter().map(|_| OnceLock::new()).collect();
    let (work, next) = (pairs.iter().zip(&results).collect::<Vec<_>>(), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        for _ in 0..AT_ONCE {
            scope.spawn(|| {
                while let Some((pair, result)) = work.get(next.fetch_add(1, Ordering::Relaxed)) {
                    result.get_or_init(|| try_pair(pair));
                }
            });
        }
    });

    let results: Vec<_> = results.into_iter().map(|result| result.into_inner().flatten()).collect();
    let failed = results.iter().filter(|result| result.is_none()).count();
    let mut table = Table::new(&["Legacy Kubernetes", "Legacy etcd", "New Kubernetes", "New etcd", "Result"]);
    for ((old, new), result) in pairs.iter().zip(results) {
        table.row(old.0, [old.1.into(), new.0.into(), new.1.into(), result.unwrap_or("FAILED".into())]);
    }
    print!("{table}");
    std::fs::write(bench::output("versions.md")?, table.to_string())?;
    ensure!(failed == 0, "{failed} of {} pairs failed", pairs.len());
    Ok(())
}

fn name((old, new): &(Side, Side)) -> String {
    format!("{}-{}-to-{}-{}", old.0, old.1, new.0, new.1)
}

/// Prints the result or the failure as soon as it is known.
fn try_pair(pair @ (old, new): &(Side, Side)) -> Option<String> {
    let result = isolated(&name(pair), async || {
        let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), settings(old)).await?;
        if REFUSED.contains(pair) { force(&legacy, new).await } else { hand_over(&legacy, new).await }
    });
    eprintln!(
        "lab: {}: {}",
        name(pair),
        result.as_ref().map_or_else(|error| format!("{error:#}"), Clone::clone)
    );
    result.ok()
}

fn settings(&(kubernetes, etcd): &Side) -> Settings {
    Settings { kubernetes, etcd, ..Settings::default() }
}

async fn hand_over(legacy: &Legacy, new: &Side) -> Result<String> {
    let first = legacy.first_machine_with("capi-1", settings(new)).await?;
    Handoff::run(legacy, &first, Duration::ZERO, &[]).await?;
    let second = legacy.join_control_plane("capi-2", &first, &first.settings).await?;
    ensure!(legacy.member_names(&second).await? == ["capi-1", "capi-2"], "the second machine is no member");
    Ok("handed over, and a second machine joined".into())
}

/// Waives the refusal, to see whether etcd bears it out.
async fn force(legacy: &Legacy, new: &Side) -> Result<String> {
    let first = legacy.first_machine_with("capi-1", settings(new)).await?;
    let refusals = first.prekubeadm(&[]).await?.exited(3)?.refusals();
    let waivers: Vec<&str> = refusals.iter().flat_map(|name| ["--skip-check", name]).collect();
    let crash = wait::within(Duration::from_secs(600), "an etcd to crash", async || {
        let new = last_words(&first).map(|words| (true, words));
        new.or_else(|| Some((false, last_words(&legacy.etcd[0])?))).context("both run")
    });
    let forced = tokio::select! {
        handoff = Handoff::run(legacy, &first, Duration::ZERO, &waivers) => handoff.map(|_| "handed over".into())?,
        crash = crash => match crash? {
            (false, words) => format!("the legacy etcd dies with `{words}`"),
            (true, words) => format!("the new etcd dies with `{words}`; {}", go_back(legacy, &first).await?),
        },
    };
    Ok(format!("refused (`{}`). If waived: {forced}", refusals.join("`, `")))
}

async fn go_back(legacy: &Legacy, first: &Machine) -> Result<&'static str> {
    // `abort` would wait for kubeadm to give up. It may have ended already.
    let _ = first.signal(&["kubeadm"], Signal::SIGKILL).await;
    if first.handoff(&["abort"]).await?.status != 0 {
        return Ok("`abort` fails");
    }
    ensure!(legacy.member_names(&legacy.etcd[0]).await? == ["legacy-1"], "the new member is still there");
    Ok("`abort` cleans up")
}

/// Why the machine's etcd died, unless it was for its removal.
fn last_words(machine: &Machine) -> Option<String> {
    let log = std::fs::read_to_string(machine.logs().join("etcd.log")).ok()?;
    let until_removal = log.lines().take_while(|line| !line.contains(r#""msg":"removed member""#));
    until_removal.filter(|line| !line.contains("removed")).find_map(|line| {
        let entry: serde_json::Value = serde_json::from_str(line).unwrap_or_default();
        let is_fatal = entry["level"] == "fatal" || entry["level"] == "panic";
        let structured = entry["error"].as_str().or(entry["msg"].as_str()).filter(|_| is_fatal);
        // etcd 3.4 logs plain text.
        structured.or(line.strip_prefix("panic: ")).or(line.split(" C | ").nth(1)).map(Into::into)
    })
}
