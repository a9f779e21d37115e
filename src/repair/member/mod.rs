//! `member replace`: gives a failed member's place to a fresh one. `docs/repair.md` is the manual.
//!
//! One loop observes, lets `plan` choose a step, and executes it. A rerun enters the same loop.

mod dissent;
mod execute;
mod journal;
mod options;
mod plan;
mod site;
mod stateful_set;
mod static_pod;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use execute::Replacement;
use journal::{Journal, Verdict};
pub use options::{Options, SetOptions};
pub use plan::checks::ReplaceReason;
use plan::{Next, Observation, Situation, checks};
use site::Site;
use tokio::signal::unix::{SignalKind, signal};

use crate::crash_point;
use crate::etcd::membership::CommitHistory;
use crate::etcd::{Cluster, Connection, MemberView, View, snapshot};
use crate::handoff::cluster::store;
use crate::handoff::model::record::Phase;
use crate::refusal::Refusal;
use crate::report::{Outcome, Report};

pub async fn run(options: Options, report: &Report) -> Result<Outcome> {
    let (site, unfinished) = Site::open(&options).await?;
    let mut cluster = site.cluster(&options, unfinished.as_ref()).await?;
    let view = cluster.view().await.inspect_err(|_| {
        if options.endpoints.is_empty() {
            report.advise("If no other member is among those addresses, name one with --endpoints.");
        }
    })?;
    let is_resumed = unfinished.is_some();
    let journal = match unfinished {
        Some(journal) => {
            checks::same_replacement(&journal, &view, &options.member)?;
            tracing::info!("resuming the replacement of {}", journal.seat.name);
            journal
        }
        None => site.draft(&options, &view).await?,
    };
    prefer_bystanders(&mut cluster, &view, &journal)?;
    report.set("name", &journal.seat.name);
    report.set("oldId", journal.old);
    let mut replacement = Replacement {
        site,
        cluster,
        journal,
        commits: CommitHistory::default(),
        report,
        skip_checks: &options.skip_checks,
        survivors_are_compared: false,
    };

    if !is_resumed {
        check(&mut replacement, &options).await?;
    }
    if options.dry_run {
        return show_plan(&mut replacement, options.snapshot_dir.clone().filter(|_| !is_resumed)).await;
    }
    if !is_resumed {
        begin(&mut replacement, &options).await?;
    }
    report.set("snapshot", replacement.journal.snapshot.clone().map(crate::etcd::snapshot::with_sum_of_file));
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let result = tokio::select! {
        result = replacement.drive(options.timeout) => result,
        _ = interrupt.recv() => Err(anyhow!("interrupted")),
        _ = terminate.recv() => Err(anyhow!("terminated")),
    };
    if result.is_err() {
        report.advise("The replacement is unfinished. Run the same command again to resume it.");
        replacement
            .site
            .left_behind(&replacement.journal)
            .await
            .into_iter()
            .for_each(|line| report.advise(line));
    }
    conclude(&replacement, &result?).await
}

/// A mismatch also ends the replacement, which would otherwise block that of the member that is wrong.
async fn conclude(replacement: &Replacement<'_>, seen: &Observation) -> Result<Outcome> {
    let Replacement { site, journal, report, .. } = replacement;
    let Verdict { revision, mismatch } = journal.verdict.clone().context("the data was not compared")?;
    let seated =
        seen.view.members.iter().map(|view| &view.member).find(|member| journal.seat.is_taken_by(member));
    report.set("newId", seated.map(|member| member.id));
    site.end().await?;
    if let Some(hashes) = mismatch {
        report.membership_may_change();
        let observed =
            format!("{} is replaced, but the members hold different data: {hashes}", journal.seat.name);
        let fix = "the new member has copied the leader; decide which members are wrong, and replace those with --force";
        return Err(Refusal::new(ReplaceReason::DataMismatch, observed, fix).into());
    }
    report.set("verifiedRevision", revision);
    let new = seated.map_or(journal.seat.name.clone(), ToString::to_string);
    let voters = seen.view.voters().filter(|view| view.is_healthy()).count();
    report.say(format_args!(
        "The new member {new} votes. At revision {revision}, {voters} voters held the same data."
    ));
    seen.view.members.iter().filter_map(MemberView::ailment).for_each(|ailment| report.warn(ailment));
    Ok(Outcome::Done)
}

/// The member to be replaced is the last whose word should be taken.
fn prefer_bystanders(cluster: &mut Cluster, view: &View, journal: &Journal) -> Result<()> {
    for other in view.voters().filter(|view| view.is_healthy()) {
        if journal.others.iter().any(|known| known.id == other.member.id) {
            let endpoint = cluster.member(other.member.id)?.endpoint().clone();
            cluster.prefer(&endpoint);
        }
    }
    Ok(())
}

async fn check(replacement: &mut Replacement<'_>, options: &Options) -> Result<()> {
    let seen = replacement.observe().await?;
    let mut refusals = checks::before_starting(Situation { journal: &replacement.journal, seen: &seen });
    if let Some(old) = replacement.journal.old
        && refusals.iter().any(|refusal| refusal.is(ReplaceReason::MemberHealthy))
        && !options.skip_checks.contains(&ReplaceReason::MemberHealthy)
        && let Some(dissent) = dissent::of(old, &replacement.cluster, &seen.view).await?
    {
        tracing::info!("{} answers, but {dissent}", replacement.journal.seat.name);
        refusals.retain(|refusal| !refusal.is(ReplaceReason::MemberHealthy));
    }
    refusals.extend(replacement.site.refusal(&replacement.journal));
    if seen.view.has_quorum {
        refusals.extend(handoff_in_progress(&replacement.cluster.member(seen.view.source)?).await?);
    }
    replacement.report.refuse_unless_waived(refusals, &options.skip_checks)?;
    replacement.compare_survivors(&seen).await
}

/// A handoff knows the legacy members by ID, so it would leave the new one behind.
async fn handoff_in_progress(voter: &Connection) -> Result<Option<Refusal>> {
    let phase = store::read(voter).await?.record.map(|record| record.phase);
    Ok(phase.filter(|phase| *phase != Phase::Complete).map(|phase| {
        let observed = format!("a handoff is in the phase {phase}, and would not know the new member");
        Refusal::new(ReplaceReason::HandoffInProgress, observed, "run `etcd-handoff abort` or `finish` first")
    }))
}

async fn show_plan(replacement: &mut Replacement<'_>, snapshot_dir: Option<PathBuf>) -> Result<Outcome> {
    let seen = replacement.observe().await?;
    let (journal, report) = (&replacement.journal, replacement.report);
    let snapshot =
        snapshot_dir.map(|directory| ("snapshot", format!("save a snapshot in {}", directory.display())));
    let steps = plan::forecast(journal.clone(), seen).into_iter().filter_map(|next| match next {
        Next::Do(step) => Some((step.name(), step.describe(journal))),
        Next::Wait(what) => Some(("wait", format!("wait for {what}, and go on from there"))),
        Next::Done => None,
    });
    let (names, lines): (Vec<_>, Vec<_>) = snapshot.into_iter().chain(steps).unzip();
    report.say(format_args!("To replace {}, it would:", journal.seat.name));
    lines.iter().zip(1..).for_each(|(line, number)| report.say(format_args!("{number:>3}. {line}")));
    report.set("plan", names);
    Ok(Outcome::Done)
}

async fn begin(replacement: &mut Replacement<'_>, options: &Options) -> Result<()> {
    if let Some(directory) = &options.snapshot_dir {
        let source = replacement.cluster.view().await?.source;
        let voter = replacement.cluster.member(source)?;
        let snapshot = replacement.report.timed("snapshot", snapshot::save_in(&voter, directory)).await?;
        tracing::info!("saved the snapshot {snapshot}");
        replacement.journal.snapshot = Some(snapshot);
        crash_point::after("snapshot");
    }
    replacement.site.begin(&replacement.journal).await?;
    crash_point::after("begin");
    Ok(())
}
