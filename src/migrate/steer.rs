//! `status`, `switch`, `finish` and `abort` with `--legacy`: the command itself, on the host that can run it.

use std::cell::Cell;
use std::rc::Rc;

use anyhow::{Context, Result};
use planner::handoff::model::request::RequestedCommand;
use planner::handoff::model::{AttemptId, Check, Phase};
use planner::text;

use super::new_hosts::NewHosts;
use super::own_hosts::fill_places;
use crate::host::Call;
use crate::host::survey::Survey;
use crate::output::report::{Outcome, Report};
use crate::ssh::{Host, Hosts, SshFlags, on_each};

pub const TO_THE_HOLD: &str = "Wait until the new machines have joined etcd and proven their data. The legacy control \
    planes keep serving, and `abort` undoes it all.";

pub fn announce_the_hold(view: &str, hosts: &Hosts<'_>, report: &Report) {
    let flags = hosts.later();
    let next = format!("`etcd-handoff switch {flags}`; or `etcd-handoff abort {flags}`");
    report.say(format_args!("{view}\n\nThe handoff holds, and both sides serve.\nNext step: {next}"));
    report.set("nextStep", next);
}

pub async fn run(
    ssh: &SshFlags,
    command: RequestedCommand,
    attempt: Option<AttemptId>,
    report: &Report,
) -> Result<Outcome> {
    let mut words = command.arguments();
    words.extend(attempt.map(|attempt| format!("--attempt={}", attempt.0)));
    let work = async |hosts: &Hosts<'_>| {
        let steering = Steering { hosts, first: hosts.first().await?, report };
        match command {
            RequestedCommand::Abort { dry_run: false, machine, .. } => steering.abort(words, machine).await,
            RequestedCommand::Switch { undo: false, dry_run, .. }
            | RequestedCommand::Finish { dry_run, .. } => steering.go_on(words, dry_run).await,
            _ => steering.first.answer(&Call::Command(words)).await?.relay(report),
        }
    };
    ssh.with_hosts(ssh.repeated(), report, work).await
}

struct Steering<'a, 'h> {
    hosts: &'a Hosts<'h>,
    first: Rc<Host<'h>>,
    report: &'a Report,
}

impl<'h> Steering<'_, 'h> {
    async fn stored(&self) -> Result<Option<NewHosts>> {
        self.first.ask(&Call::ReadNewHosts).await
    }

    /// Runs the command on a new machine, and meanwhile boots each host for which it opens a place.
    async fn go_on(&self, words: Vec<String>, is_a_dry_run: bool) -> Result<Outcome> {
        let (survey, stored): (Survey, _) = tokio::try_join!(self.first.ask(&Call::Survey), self.stored())?;
        let new = match &stored {
            Some(stored) if survey.phase.is_some() => self.hosts.reach_each(&stored.to).await,
            _ => self.hosts.find_each(&survey.machines).await?,
        };
        let (new, failures): (Vec<_>, Vec<_>) = new.into_iter().partition(Result::is_ok);
        let new = Vec::from_iter(new.into_iter().flatten());
        let runner = survey.machines.iter().find_map(|it| new.iter().find(|host| host.identity.is(it)));
        // The removals need only one machine. Before them, a host that cannot be reached could not be booted.
        if runner.is_none() || survey.phase.is_some_and(Phase::is_reversible) {
            planner::refusal::Refused::all_or(failures)?;
        }
        let fix = format!("`etcd-handoff status {}` shows the next step", self.hosts.later());
        let runner = runner.or(self.first.identity.is_a_new_machine.then_some(&self.first));
        let runner = runner.ok_or(Check::NoHandoff.refuse("no handoff is in progress", fix))?;

        let has_ended = Cell::new(false);
        let boot = async {
            let plan = match stored.filter(|_| !is_a_dry_run) {
                Some(stored) if stored.bootstrap.is_none() => self.with_keys(stored).await?,
                stored => stored,
            };
            let Some(plan) = plan else { return Ok(()) };
            let advice =
                "the command goes on waiting for that host; once the cause is mended, run this again";
            fill_places(runner, &new, &plan, |status| {
                has_ended.get() || status.is_some_and(|it| it.phase.is_none())
            })
            .await
            .inspect_err(|_| self.report.advise(advice))
        };
        let command = async {
            let outcome = runner.answer(&Call::Command(words)).await?.relay(self.report)?;
            // The last host may still be at its last steps.
            has_ended.set(true);
            Ok(outcome)
        };
        Ok(tokio::try_join!(command, boot)?.0)
    }

    /// Only the legacy control planes keep the keys, and `--legacy` may have named a new host.
    async fn with_keys(&self, stored: NewHosts) -> Result<Option<NewHosts>> {
        for host in self.hosts.reach_each(&stored.legacy).await.into_iter().flatten() {
            let found: Option<NewHosts> = host.ask(&Call::ReadNewHosts).await?;
            if found.as_ref().is_some_and(|it| it.bootstrap.is_some()) {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// Also makes the new hosts as they were, since they hold the cluster's keys.
    async fn abort(&self, mut words: Vec<String>, machine: Option<String>) -> Result<Outcome> {
        let stored = self.stored().await?;
        words.extend((machine.is_none() && stored.is_some()).then(|| "--reopen".into()));
        let outcome = self.first.answer(&Call::Command(words)).await?.relay(self.report)?;
        let Some(stored) = stored else { return Ok(outcome) };

        let is_meant = |host: &Host<'_>| {
            let addresses = host.identity.addresses.iter().map(ToString::to_string);
            machine.as_ref().is_none_or(|it| addresses.chain([host.name().into()]).any(|own| own == *it))
        };
        let reset = async |found: Result<Rc<Host<'h>>>| {
            let attempt = async {
                let host = found?;
                let was_reset = is_meant(&host) && host.ask(&Call::Reset(stored.ca.clone())).await?;
                anyhow::Ok(was_reset.then(|| host.name().to_owned()))
            };
            Ok(attempt.await.context("a new host may still hold the cluster's keys"))
        };
        let (mut names, mut is_whole) = (Vec::new(), machine.is_none());
        for outcome in on_each(self.hosts.reach_each(&stored.to).await, reset).await? {
            match outcome {
                Ok(name) => names.extend(name),
                Err(error) => {
                    is_whole = false;
                    self.report.warn(format!("{error:#}\n  Run this again once that is mended"));
                }
            }
        }
        if !names.is_empty() {
            self.report.say(format_args!(
                "Reset {}, so `etcd-handoff migrate` can use them again.",
                text::list(names)
            ));
        }
        if is_whole {
            let forget = Call::WriteNewHosts(Some(stored.clone().without_keys()));
            for host in self.hosts.reach_each(&stored.legacy).await.into_iter().flatten() {
                if host.ask::<Option<NewHosts>>(&Call::ReadNewHosts).await?.is_some() {
                    host.ask::<()>(&forget).await?;
                }
            }
        }
        Ok(outcome)
    }
}
