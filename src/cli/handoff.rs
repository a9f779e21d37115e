//! The handoff's commands.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Subcommand;
use clients::kubeadm::flags;
use planner::handoff::model::request::RequestedCommand;
use planner::handoff::model::{self, AttemptId};

use crate::capi::remote;
use crate::capi::remote::target::Target;
use crate::check;
use crate::handoff::commands::hook::Hook;
use crate::handoff::commands::{
    abort, finish, guardian, pending_abort, prekubeadm, retire, retire_agent, status, switch,
};
use crate::migrate::steer;
use crate::node::failsafe;
use crate::output::consent;
use crate::output::flags::{Format, OutputFlags};
use crate::output::report::{Outcome, Report, UsageError};

const NO_WAY_BACK: &str = "This removes the legacy members from etcd. After that there is no way back: `abort` no \
                           longer works, and only a snapshot restores the legacy cluster.\n";

#[derive(Debug, Subcommand)]
pub enum Command {
    /// On a legacy control plane: say whether this cluster can be adopted, and what a template would change. Changes nothing
    #[command(
        after_help = "Examples:\n  etcd-handoff check\n  etcd-handoff check --template prod.yaml --output markdown"
    )]
    Check(check::Options),
    #[command(flatten)]
    Hook(Hook),
    /// With --cluster or --legacy, or on a new machine: stop the legacy control planes, and see that the cluster works without them
    #[command(
        after_help = "Examples:\n  etcd-handoff switch --cluster prod --dry-run\n  etcd-handoff switch --cluster prod\n  etcd-handoff switch --undo --cluster prod"
    )]
    Switch {
        #[command(flatten)]
        attempt: AttemptFlag,
        #[command(flatten)]
        it: switch::Options,
        #[command(flatten)]
        target: Target,
    },
    /// With --cluster or --legacy, or on a new machine: switch unless that is done, and remove the legacy members for good
    #[command(
        after_help = "Examples:\n  etcd-handoff finish --cluster prod --dry-run\n  etcd-handoff finish --cluster prod\n  etcd-handoff finish"
    )]
    Finish {
        /// With several new machines: how long to wait for the remaining ones [default: 1h]
        #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
        timeout: Option<Duration>,
        /// With --cluster or --legacy, on a terminal: do not ask
        #[arg(short, long)]
        yes: bool,
        /// With --cluster: return when the handoff is complete, and leave the machines and the gate to `open-gate --wait`
        #[arg(long, requires = "cluster")]
        leave_gate: bool,
        #[command(flatten)]
        attempt: AttemptFlag,
        #[command(flatten)]
        it: finish::Options,
        #[command(flatten)]
        target: Target,
    },
    /// With --cluster or --legacy, on a new machine or on a legacy control plane: go back to the legacy cluster
    #[command(
        after_help = "Examples:\n  etcd-handoff abort --cluster prod --dry-run\n  etcd-handoff abort\n  etcd-handoff abort --machine prod-x7k2p"
    )]
    Abort {
        #[command(flatten)]
        attempt: AttemptFlag,
        #[command(flatten)]
        it: abort::Options,
        #[command(flatten)]
        target: Target,
    },
    /// Show etcd's members, the topology, the handoff's phase and its next step
    #[command(
        after_help = "Examples:\n  etcd-handoff status --cluster prod --watch\n  etcd-handoff status --all-clusters\n  etcd-handoff status --output json"
    )]
    Status {
        /// With --cluster: print the view whenever it changes, until the control plane is at full size
        #[arg(long, requires = "cluster")]
        watch: bool,
        /// One line for each move in the management cluster, or in --namespace
        #[arg(long, conflicts_with_all = ["cluster", "endpoints", "watch"])]
        all_clusters: bool,
        /// Leave out what takes time, for a request from the management cluster
        #[arg(long, hide = true)]
        brief: bool,
        #[command(flatten)]
        options: status::Options,
        #[command(flatten)]
        target: Target,
    },
    /// On a legacy control plane: take it out of service, now or at the right moment
    #[command(after_help = "Examples:\n  etcd-handoff retire --on-handoff\n  etcd-handoff retire --undo")]
    Retire(retire::Options),
    /// What etcd-handoff-guardian.service runs
    #[command(hide = true)]
    Guardian,
    /// What etcd-handoff-retire.service runs
    #[command(hide = true)]
    RetireAgent(retire_agent::AgentOptions),
    /// What etcd-handoff-abort.service runs
    #[command(hide = true)]
    PendingAbort(pending_abort::Options),
    /// What drains or pauses an API server, and undoes that whatever becomes of its parent
    #[command(hide = true)]
    Failsafe(failsafe::Options),
}

#[derive(Debug, clap::Args)]
pub struct AttemptFlag {
    /// Refuse unless the handoff is this attempt, as `status` shows it
    #[arg(long, value_name = "NUMBER", value_parser = |text: &str| text.parse().map(AttemptId))]
    attempt: Option<AttemptId>,
}

impl Command {
    pub async fn run(self, output: &OutputFlags, report: &Report) -> Result<Outcome> {
        match self {
            Self::Check(options) => check::run(options, output, report).await,
            Self::Hook(hook) => {
                let program = std::env::args_os().next().unwrap_or_default();
                hook.called_as(program.as_ref()).run(report).await
            }
            Self::Switch { it, attempt: AttemptFlag { attempt }, target } => {
                if !target.is_remote() {
                    return switch::run(&it, attempt, report).await;
                }
                require_whole_path(&it.finish)?;
                let command = |attempt| RequestedCommand::Switch {
                    attempt,
                    undo: it.undo,
                    timeout_seconds: it.timeout.map(|timeout| timeout.as_secs()),
                    flags: it.finish.flags(),
                    dry_run: it.finish.dry_run,
                };
                send(&target, attempt, command, false, report).await
            }
            Self::Finish { it, timeout, yes, leave_gate, attempt: AttemptFlag { attempt }, target } => {
                if !target.is_remote() {
                    let timeout = timeout.unwrap_or(finish::PLACES_TIMEOUT);
                    return finish::run(model::Command::Finish, &it, timeout, attempt, report).await;
                }
                require_whole_path(&it)?;
                if !yes && !it.dry_run && std::io::stdin().is_terminal() && consent::terminal().is_some() {
                    consent::ask(NO_WAY_BACK)?;
                }
                let command = |attempt| RequestedCommand::Finish {
                    attempt,
                    timeout_seconds: timeout.map(|timeout| timeout.as_secs()),
                    flags: it.flags(),
                    dry_run: it.dry_run,
                };
                send(&target, attempt, command, leave_gate, report).await
            }
            Self::Abort { it, attempt: AttemptFlag { attempt }, target } => {
                if !target.is_remote() {
                    return abort::run(it, attempt, report).await;
                }
                let command = |attempt| RequestedCommand::Abort {
                    attempt,
                    machine: it.machine.clone(),
                    flags: it.flags(),
                    dry_run: it.dry_run,
                };
                send(&target, attempt, command, false, report).await
            }
            Self::Status { options, target, watch, all_clusters, brief } => match &target.cluster {
                Some(name) if watch => remote::status::watch((&target, name), report).await,
                Some(name) => {
                    remote::status::show((&target, name), output.output == Format::Markdown, report).await
                }
                None if all_clusters => remote::status::show_all(&target, report).await,
                None if target.is_remote() => {
                    steer::run(&target.ssh, RequestedCommand::Status { brief }, None, report).await
                }
                None => status::run(options, brief, report).await,
            },
            Self::Retire(it) => retire::run(it, report).await,
            Self::Guardian => guardian::run().await,
            Self::RetireAgent(it) => retire_agent::run(it, report).await,
            Self::PendingAbort(options) => pending_abort::run(options, report).await,
            Self::Failsafe(options) => options.run().map(|()| Outcome::Done),
        }
    }
}

/// Has a machine run the command, through the management cluster or over `ssh`.
async fn send(
    target: &Target,
    attempt: Option<AttemptId>,
    command_for: impl Fn(AttemptId) -> RequestedCommand,
    leaves_the_gate: bool,
    report: &Report,
) -> Result<Outcome> {
    match &target.cluster {
        Some(name) => {
            remote::command::run((target, name), attempt, command_for, leaves_the_gate, report).await
        }
        // The command line has an attempt only if the operator has named one.
        None => steer::run(&target.ssh, command_for(AttemptId(0)), attempt, report).await,
    }
}

fn require_whole_path(options: &finish::Options) -> Result<()> {
    ensure!(
        options.snapshot_dir.as_ref().is_none_or(|directory| directory.is_absolute()),
        UsageError(
            "with --cluster or --legacy, --snapshot-dir is a directory on the machine, so write its whole path".into()
        )
    );
    Ok(())
}

/// A mistyped `prekubeadm` must keep kubeadm from starting, like any other failure of it.
pub fn block_after_usage_error(arguments: &[OsString]) {
    let words: Vec<_> = arguments.iter().map(|argument| argument.to_string_lossy()).collect();
    let has = |wanted: &str| words.iter().any(|word| word == wanted);
    if has("prekubeadm") && !has("--dry-run") {
        let flags = flags::parse_flags(words.iter().map(|word| &**word));
        prekubeadm::block_after_usage_error(flags::last(&flags, "config").map(Path::new));
    }
}
