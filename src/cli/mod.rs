//! The command line: parses arguments, runs one command, and reports how it ended.

mod capi;
#[cfg(test)]
pub(crate) mod golden;
mod handoff;
mod manual;
mod repair;
mod workstation;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use futures::future::LocalBoxFuture;

use crate::host::{self, Call};
use crate::output::flags::{Format, OutputFlags};
use crate::output::logging;
use crate::output::report::{Outcome, Output, Purpose, Report};

const EXIT_STATUS: &str = "Exit status: 0 done or nothing to do, 1 failed, 2 usage, \
                           3 refused with etcd's membership unchanged.";
/// With these commands and flags a run changes nothing, so it fails if its output cannot be written.
const PRINTING_COMMANDS: [&str; 5] = ["check", "completions", "generate", "man", "status"];
const PRINTING_FLAGS: [&str; 2] = ["dry_run", "print_manifest"];

/// Moves a running kubeadm cluster into Cluster API, without an outage
#[derive(Debug, Parser)]
#[command(name = "etcd-handoff", bin_name = "etcd-handoff", version, after_help = EXIT_STATUS, max_term_width = 110)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: OutputFlags,
}

#[derive(Debug, Subcommand)]
enum Command {
    #[command(flatten)]
    Workstation(workstation::Command),
    #[command(flatten)]
    Handoff(handoff::Command),
    #[command(flatten)]
    Capi(capi::Command),
    #[command(flatten)]
    Repair(repair::Command),
    #[command(flatten)]
    Manual(manual::Command),
}

impl Command {
    /// Boxed, since the commands' futures together would overflow the stack of a debug build.
    fn run<'a>(self, output: &'a OutputFlags, report: &'a Report) -> LocalBoxFuture<'a, Result<Outcome>> {
        match self {
            Self::Workstation(command) => Box::pin(command.run(report)),
            Self::Handoff(command) => Box::pin(command.run(output, report)),
            Self::Capi(command) => Box::pin(command.run(report)),
            Self::Repair(command) => Box::pin(command.run(report)),
            Self::Manual(command) => Box::pin(async { command.run(Cli::command(), report) }),
        }
    }
}

pub fn main(arguments: Vec<OsString>) -> ExitCode {
    if arguments.get(1).is_some_and(|first| first == host::ARGUMENT) {
        return answer_a_call();
    }
    let matches = match Cli::command().try_get_matches_from(&arguments).and_then(reject_conflicts) {
        Ok(matches) => matches,
        Err(error) if error.use_stderr() => {
            handoff::block_after_usage_error(&arguments);
            error.exit()
        }
        Err(help_or_version) => {
            logging::start(false, Output::Text);
            let report = Report::new("help", Output::Text).with_purpose(Purpose::Print);
            report.printed(help_or_version.print());
            return report.finish(Ok(Outcome::Done));
        }
    };
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let output = if cli.flags.output == Format::Json { Output::Json } else { Output::Text };
    logging::start(cli.flags.verbose, output);
    let report = Report::new(command_name(&matches), output).with_purpose(purpose(&matches));
    to_the_end(cli.command.run(&cli.flags, &report), &report)
}

fn answer_a_call() -> ExitCode {
    let (call, report) = (Call::from_standard_input(), Report::new(host::ARGUMENT, Output::Relayed));
    logging::start(call.as_ref().is_ok_and(|(_, is_verbose)| *is_verbose), Output::Relayed);
    to_the_end(async { call?.0.run(&report).await }, &report)
}

/// Runs a command line that has come in a call.
pub(crate) async fn run_relayed(words: Vec<String>, report: &Report) -> Result<Outcome> {
    let cli = Cli::try_parse_from(["etcd-handoff".into()].into_iter().chain(words))?;
    cli.command.run(&cli.flags, report).await
}

fn to_the_end(command: impl Future<Output = Result<Outcome>>, report: &Report) -> ExitCode {
    let result = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Into::into);
    report.finish(result.and_then(|runtime| {
        let result = runtime.block_on(command);
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        result
    }))
}

/// The rules that clap cannot express, since they cross levels or concern flags that a variable may set.
fn reject_conflicts(matches: ArgMatches) -> Result<ArgMatches, clap::Error> {
    let (command, format) =
        (command_name(&matches), matches.get_one::<Format>("output").copied().unwrap_or_default());
    let has = |ids: &[&str]| given(&matches).any(|id| ids.contains(&id));
    let (takes_cluster, is_remote) = (
        ["status", "switch", "finish", "abort"].contains(&command.as_str()),
        has(&["cluster", "all_clusters"]),
    );
    let conflict = if format == Format::Markdown
        && command != "check"
        && !(command == "status" && has(&["cluster"]))
    {
        "only `check` and `status --cluster` have --output markdown"
    } else if takes_cluster && has(&["watch"]) && format != Format::Text {
        "--watch prints only text"
    } else if takes_cluster && !is_remote && has(&["namespace", "kubeconfig", "context"]) {
        "--namespace, --kubeconfig and --context find a Cluster, so add --cluster NAME"
    } else if takes_cluster && !has(&["legacy"]) && has(&["ssh_config", "binary"]) {
        "--ssh-config and --binary are for ssh, so add --legacy HOST"
    } else if takes_cluster
        && has(&["legacy"])
        && has(&["etcd-cacert", "etcd-cert", "etcd-key", "all_clusters", "reopen"])
    {
        "with --legacy, the host finds etcd by itself, and takes none of --etcd-*, --all-clusters and --reopen"
    } else if takes_cluster && is_remote && has(&["etcd-cacert", "etcd-cert", "etcd-key"]) {
        "with --cluster, etcd's credentials come from the Cluster's Secrets, so drop the --etcd flags"
    } else {
        return Ok(matches);
    };
    Err(Cli::command().error(clap::error::ErrorKind::ArgumentConflict, conflict))
}

/// The IDs of the arguments that are on the command line.
fn given(matches: &ArgMatches) -> impl Iterator<Item = &str> {
    levels(matches).flat_map(|(_, arguments)| {
        let ids = arguments.ids().map(|id| id.as_str());
        ids.filter(|id| arguments.value_source(id) == Some(ValueSource::CommandLine))
    })
}

/// The subcommand, its own subcommand and so on, each with its arguments.
fn levels(matches: &ArgMatches) -> impl Iterator<Item = (&str, &ArgMatches)> {
    std::iter::successors(matches.subcommand(), |(_, matches)| matches.subcommand())
}

/// Such as "member replace".
fn command_name(matches: &ArgMatches) -> String {
    planner::text::joined(levels(matches).map(|(name, _)| name), " ")
}

fn purpose(matches: &ArgMatches) -> Purpose {
    let only_prints = levels(matches).any(|(name, _)| PRINTING_COMMANDS.contains(&name))
        || given(matches).any(|id| PRINTING_FLAGS.contains(&id));
    if only_prints { Purpose::Print } else { Purpose::Change }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_run_that_changes_nothing_depends_on_its_output() {
        for (line, expected) in [
            ("status", Purpose::Print),
            ("check", Purpose::Print),
            ("generate secrets prod", Purpose::Print),
            ("storage migrate secrets --print-manifest", Purpose::Print),
            ("finish --dry-run", Purpose::Print),
            ("open-gate prod --dry-run", Purpose::Print),
            ("storage migrate secrets", Purpose::Change),
            ("finish", Purpose::Change),
            ("open-gate status", Purpose::Change),
        ] {
            let words = std::iter::once("etcd-handoff").chain(line.split(' '));
            assert_eq!(purpose(&Cli::command().try_get_matches_from(words).unwrap()), expected, "{line}");
        }
    }

    #[test]
    fn a_flag_for_the_management_cluster_never_acts_on_this_node() {
        for (line, fits) in [
            ("abort --cluster prod -n fleet --context a --machine m --attempt 7", true),
            ("status --cluster prod -o markdown", true),
            ("status --all-clusters -n fleet", true),
            ("open-gate prod --give-up --etcd-endpoints a --dry-run", true),
            ("abort --kubeconfig management", false),
            ("finish -n fleet", false),
            ("switch --undo --cluster prod --skip-node a,b --skip-lease x/y", true),
            ("switch -n fleet", false),
            ("switch --undo --timeout 1s", false),
            ("switch --skip-check vital-signs", false),
            ("switch --skip-lease y", false),
            ("switch --skip-node node/a", false),
            ("abort --cluster prod 10.0.0.1", false),
            ("abort --cluster prod --etcd-cacert ca.crt", false),
            ("status --watch", false),
            ("finish --legacy a --yes", true),
            ("finish --legacy a --cluster prod", false),
            ("switch --legacy a 10.0.0.1", false),
            ("migrate prod --legacy a --to b,c,d --init-config f", true),
            ("migrate prod --legacy a", false),
            ("migrate prod --from f", false),
            ("migrate prod --legacy a --from f --to b", false),
            ("migrate prod --legacy a --to b --no-apply", false),
            ("endpoint set --undo --legacy a", true),
            ("endpoint set --legacy a", false),
            ("status --cluster prod --watch -o json", false),
            ("status --all-clusters -o markdown", false),
            ("open-gate prod --give-up --retry", false),
            ("open-gate prod --give-up --wait", false),
            ("open-gate prod --etcd-endpoints a", false),
        ] {
            let words = std::iter::once("etcd-handoff").chain(line.split(' '));
            assert_eq!(
                Cli::command().try_get_matches_from(words).and_then(reject_conflicts).is_ok(),
                fits,
                "{line}"
            );
        }
    }

    #[test]
    fn every_command_shows_an_example() {
        fn visit(command: &clap::Command) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let exempt = command.has_subcommands() || command.is_hide_set();
            assert!(exempt || help.contains("etcd-handoff "), "{} has no example", command.get_name());
            command.get_subcommands().for_each(visit);
        }
        Cli::command().debug_assert();
        visit(&Cli::command());
    }
}
