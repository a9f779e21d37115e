//! The command lines of the two hooks. One parser serves both to run them and to read them out of templates.

use std::path::Path;

use anyhow::Result;
use clap::{Parser, Subcommand};
use planner::handoff::model::Size;

use super::{finish, prekubeadm};
use crate::output::flags::OutputFlags;
use crate::output::report::{Outcome, Report};

/// The program can also be run under the name of the script that it replaces.
pub const SCRIPT_NAME: &str = "etcd_migration.sh";

#[derive(Debug, Subcommand)]
pub enum Hook {
    /// In preKubeadmCommands: check, snapshot, edit the kubeadm config and join etcd as a learner
    #[command(
        after_help = "Example:\n  etcd-handoff prekubeadm --members 3 10.0.0.11 10.0.0.12 10.0.0.13 || exit 1"
    )]
    Prekubeadm(prekubeadm::Options),
    /// In postKubeadmCommands: prove the data equal, move leadership and remove the legacy members
    #[command(
        after_help = "Examples:\n  etcd-handoff postkubeadm --hold || exit 1\n  etcd-handoff postkubeadm || exit 1"
    )]
    Postkubeadm(finish::HookOptions),
}

#[derive(Parser)]
struct CommandLine {
    #[command(subcommand)]
    hook: Hook,
    #[command(flatten)]
    _output: OutputFlags,
}

impl Hook {
    /// `words` begin with the program.
    pub fn parse(words: &[String]) -> Result<Self, clap::Error> {
        let program = words.first().map_or("", String::as_str);
        Ok(CommandLine::try_parse_from(words)?.hook.called_as(program.as_ref()))
    }

    /// The script hands off to one machine, so its name implies `--members 1`.
    pub fn called_as(mut self, program: &Path) -> Self {
        if let Self::Prekubeadm(it) = &mut self
            && program.ends_with(SCRIPT_NAME)
        {
            it.members.get_or_insert(Size::ONE);
        }
        self
    }

    pub async fn run(self, report: &Report) -> Result<Outcome> {
        match self {
            Self::Prekubeadm(it) => prekubeadm::run(it, report).await,
            Self::Postkubeadm(it) => finish::run_as_hook(it, report).await,
        }
    }
}
