//! The command line: parses arguments, runs one command, and reports how it ended.

mod capi;
mod handoff;
mod manual;
mod repair;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::logging;
use crate::report::{Outcome, Output, Report};

const EXIT_STATUS: &str = "Exit status: 0 done or nothing to do, 1 failed, 2 usage, \
                           3 refused with etcd's membership unchanged.";

/// Moves a running kubeadm cluster into Cluster API, without an outage
#[derive(Debug, Parser)]
#[command(name = "etcd-handoff", bin_name = "etcd-handoff", version, after_help = EXIT_STATUS, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    /// What to print on standard output; logs go to standard error
    #[arg(
        short,
        long,
        global = true,
        value_enum,
        default_value_t,
        value_name = "FORMAT",
        help_heading = "Output"
    )]
    output: Output,
    /// Also log each retry and observation
    #[arg(short, long, global = true, help_heading = "Output")]
    verbose: bool,
}

#[derive(Debug, Subcommand)]
enum Command {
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
    async fn run(self, report: &Report) -> Result<Outcome> {
        match self {
            Self::Handoff(command) => command.run(report).await,
            Self::Capi(command) => command.run(report).await,
            Self::Repair(command) => command.run(report).await,
            Self::Manual(command) => command.run(Cli::command(), report),
        }
    }
}

pub fn main(arguments: Vec<OsString>) -> ExitCode {
    let matches = Cli::command().try_get_matches_from(&arguments).unwrap_or_else(|error| {
        if error.use_stderr() {
            handoff::block_after_usage_error(&arguments);
        }
        error.exit()
    });
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    logging::start(cli.verbose);
    let report = Report::new(command_name(&matches), cli.output);
    let result = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Into::into);
    report.finish(result.and_then(|runtime| {
        let result = runtime.block_on(cli.command.run(&report));
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        result
    }))
}

/// Such as "member replace".
fn command_name(matches: &ArgMatches) -> String {
    let levels = std::iter::successors(matches.subcommand(), |(_, matches)| matches.subcommand());
    crate::text::joined(levels.map(|(name, _)| name), " ")
}

#[cfg(test)]
mod tests {
    use super::*;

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
