//! `member replace`: replaces a failed etcd member with a fresh one of the same name and peer URLs.
//!
//! One loop observes, lets the planner choose a step, and executes it. A rerun enters the same loop.

mod execute;
mod host;
mod options;
mod preflight;
mod stateful_set;
pub mod this_node;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clients::crash_point;
use clients::etcd::parse_endpoints;
use clients::etcd::{Cluster, Endpoint, MemberView, snapshot};
use execute::Runner;
use host::Host;
pub use options::Options;
use planner::member::{Journal, Next, Observation, checks, forecast, selection};
use this_node::Node;

use super::until_signalled;
use crate::node::etcd::LocalMember;
use crate::node::lock::Lock;
use crate::output::report::{Outcome, Report};

pub async fn run(options: &Options, report: &Report) -> Result<Outcome> {
    let endpoints = parse_endpoints(&options.endpoints)?;
    match &options.statefulset {
        None => {
            let _lock = Lock::for_a_run_unless(options.dry_run).await?;
            replace(Node::find().await?, endpoints, options, report).await
        }
        Some(path) => {
            replace(stateful_set::Set::open(path, options).await?, endpoints, options, report).await
        }
    }
}

async fn replace(
    host: impl Host,
    endpoints: Vec<Endpoint>,
    options: &Options,
    report: &Report,
) -> Result<Outcome> {
    let unfinished = host.journal()?;
    let snapshot_dir = options.snapshot_dir()?.filter(|_| unfinished.is_none());
    let mut cluster = host.connect(endpoints, &options.credentials, unfinished.as_ref()).await?;
    if let Some(journal) = &unfinished {
        cluster = cluster.expecting(journal.cluster);
    }
    let view = cluster.view().await.inspect_err(|_| {
        if options.endpoints.is_empty() {
            report.advise("If no other member is among those addresses, name one with --endpoints.");
        }
    })?;
    let is_new = unfinished.is_none();
    let journal = match unfinished {
        Some(journal) => {
            selection::same_replacement(&journal, &view, &options.member)?;
            tracing::info!("resuming the replacement of {}", journal.identity.name);
            journal
        }
        None => host.new_journal(&options.member, &view).await?,
    };
    for voter in cluster.members(journal.trusted_voters(&view))? {
        cluster.prefer(voter.endpoint());
    }
    report.set("name", &journal.identity.name);
    report.set("oldId", journal.old);
    let mut runner = Runner::new(host, cluster, journal, options.waived(), report);

    if is_new {
        runner.preflight().await?;
    }
    if options.dry_run {
        return runner.show_plan(snapshot_dir).await;
    }
    if is_new {
        runner.begin(snapshot_dir).await?;
    }
    report.set("snapshot", runner.journal.snapshot.clone().map(snapshot::with_sum_of_file));
    runner.complete(options.timeout).await
}

/// For `recover --rejoin`: brings this node's member, which has stopped, into `cluster` with empty data.
pub async fn rejoin(
    member: LocalMember,
    mut cluster: Cluster,
    timeout: Duration,
    report: &Report,
) -> Result<Outcome> {
    let view = cluster.view().await?;
    let unfinished = this_node::journal()?.filter(|journal| journal.cluster == view.cluster);
    let at_own_url = view.members.iter().map(|it| &it.member).find(|it| member.identity.matches(it));
    let journal = unfinished
        .unwrap_or_else(|| Journal::new(&view, at_own_url.map(|it| it.id), member.identity.clone()));
    let mut runner = Runner::new(Node(member), cluster, journal, Vec::new(), report);
    runner.begin(None).await?;
    runner.complete(timeout).await
}

impl<H: Host> Runner<'_, H> {
    async fn complete(&mut self, timeout: Duration) -> Result<Outcome> {
        let result = until_signalled(self.drive(timeout)).await;
        if result.is_err() {
            self.report.advise("The replacement is unfinished. Run the same command again to resume it.");
            self.host.left_behind(&self.journal).await.into_iter().for_each(|line| self.report.advise(line));
        }
        self.conclude(&result?).await
    }

    async fn show_plan(&mut self, snapshot_dir: Option<PathBuf>) -> Result<Outcome> {
        let seen = self.observe().await?;
        let Self { journal, report, .. } = self;
        let snapshot =
            snapshot_dir.map(|directory| ("snapshot", format!("save a snapshot in {}", directory.display())));
        let steps = forecast(journal.clone(), seen).into_iter().filter_map(|next| match next {
            Next::Do(step) => Some((step.name(), step.describe(journal))),
            Next::Wait(what) => Some(("wait", format!("wait for {what}, and go on from there"))),
            Next::Done => None,
        });
        let (names, lines): (Vec<_>, Vec<_>) = snapshot.into_iter().chain(steps).unzip();
        report.say(format_args!("To replace {}, it would:", journal.identity.name));
        lines.iter().zip(1..).for_each(|(line, number)| report.say(format_args!("{number:>3}. {line}")));
        report.set("plan", names);
        Ok(Outcome::Done)
    }

    async fn begin(&mut self, snapshot_dir: Option<PathBuf>) -> Result<()> {
        if let Some(directory) = snapshot_dir {
            let voter = self.cluster.any_member().await?;
            let saving = snapshot::save_in(&voter, &directory);
            self.journal.snapshot = Some(super::save_snapshot(saving, self.report).await?);
        }
        self.host.begin(&self.journal).await?;
        crash_point::after("begin");
        Ok(())
    }

    async fn conclude(&self, seen: &Observation) -> Result<Outcome> {
        let Self { host, journal, report, .. } = self;
        let revision = journal.comparison.as_ref().context("the data was not compared")?.revision;
        let new = seen.view.members.iter().map(|view| &view.member).find(|it| journal.identity.matches(it));
        report.set("newId", new.map(|member| member.id));
        host.save(None).await?;
        if let Some(refusal) = checks::data_mismatch(journal) {
            report.membership_may_change();
            return Err(refusal.into());
        }
        report.set("verifiedRevision", revision);
        let new = new.map_or(journal.identity.name.clone(), ToString::to_string);
        let voters = seen.view.healthy_voters().count();
        report.say(format_args!(
            "The new member {new} votes. At revision {revision}, {voters} voters held the same data."
        ));
        seen.view.members.iter().filter_map(MemberView::ailment).for_each(|ailment| report.warn(ailment));
        Ok(Outcome::Done)
    }
}
