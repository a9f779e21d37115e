//! Shell completions and the man page.

use std::io::Write;

use anyhow::Result;
use clap::Subcommand;
use clap_mangen::Man;

use crate::output::report::{Outcome, Output, Report, UsageError};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  etcd-handoff completions bash >/etc/bash_completion.d/etcd-handoff")]
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    #[command(after_help = "Example:\n  etcd-handoff man | man -l -")]
    Man,
}

impl Command {
    /// `root` is the whole command line, which these commands describe.
    pub fn run(self, mut root: clap::Command, report: &Report) -> Result<Outcome> {
        anyhow::ensure!(
            report.output() == Output::Text,
            UsageError("this command has no JSON output".into())
        );
        let mut text = Vec::new();
        match self {
            Self::Completions { shell } => {
                clap_complete::generate(shell, &mut root, "etcd-handoff", &mut text)
            }
            Self::Man => man_page(root, &mut text)?,
        }
        report.say(String::from_utf8_lossy(&text).trim_end());
        Ok(Outcome::Done)
    }
}

/// One page, with a section for each command.
fn man_page(root: clap::Command, out: &mut Vec<u8>) -> Result<()> {
    let mut root = root.disable_help_subcommand(true);
    root.build();
    let man = Man::new(root.clone());
    man.render_title(out)?;
    man.render_name_section(out)?;
    man.render_synopsis_section(out)?;
    man.render_description_section(out)?;
    if let Some(exit_status) = root.get_after_help() {
        writeln!(out, ".PP\n{exit_status}")?;
    }
    root.get_subcommands().try_for_each(|command| describe(command, out))
}

fn describe(command: &clap::Command, out: &mut Vec<u8>) -> Result<()> {
    if command.has_subcommands() {
        return command.get_subcommands().try_for_each(|command| describe(command, out));
    }
    if !command.is_hide_set() {
        let help = command.clone().term_width(90).render_long_help().to_string();
        let escaped = help.replace('\\', "\\e").replace('-', "\\-").replace('\n', "\n\\&");
        let title = command.get_bin_name().unwrap_or_default().to_uppercase();
        writeln!(out, ".SH \"{title}\"\n.nf\n\\&{escaped}\n.fi")?;
    }
    Ok(())
}
