//! Shows a plan, and asks before it is carried out.

use std::fs::File;
use std::io::{BufRead, BufReader, IsTerminal, Write};

use anyhow::{Context, Result};
use planner::hosts::HostReason;
use planner::text;

use super::report::{Output, Report};

#[derive(Debug, Clone, Copy, clap::Args)]
pub struct ConsentFlags {
    /// Do not ask. Without a terminal, nothing changes unless this is given
    #[arg(short, long)]
    pub yes: bool,
    /// Print the plan, but change nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl ConsentFlags {
    /// Prints the plan. Returns whether to carry it out, which only a dry run does not.
    pub fn approve(self, title: &str, steps: &[String], report: &Report) -> Result<bool> {
        let numbered = (1..).zip(steps).map(|(number, step)| format!("  {number:>2}. {step}"));
        let plan = text::printable(&format!("\n{title}:\n{}\n", text::joined(numbered, "\n")));
        report.say(&plan);
        report.set("dryRun", self.dry_run);
        steps.iter().for_each(|step| report.append("plan", step));
        if self.dry_run {
            report.say("Nothing was changed, since this is a dry run.");
        } else if !self.yes {
            ask(if report.output() == Output::Text { "" } else { &plan })?;
        }
        Ok(!self.dry_run)
    }
}

/// The terminal itself, since standard input may carry a file.
pub fn terminal() -> Option<File> {
    File::options().read(true).write(true).open("/dev/tty").ok().filter(|_| std::io::stderr().is_terminal())
}

/// Fails unless the operator agrees.
pub fn ask(preface: &str) -> Result<()> {
    let refuse = |observed| HostReason::NotConfirmed.refuse(observed, "to go on, answer yes or add --yes");
    let mut terminal = terminal().ok_or(refuse("there is no terminal on which to ask"))?;
    let mut answer = String::new();
    write!(terminal, "{preface}Go on? [y/N] ")
        .and_then(|()| BufReader::new(&terminal).read_line(&mut answer))
        .context("cannot ask on the terminal")?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(refuse("the answer was not yes").into()),
    }
}
