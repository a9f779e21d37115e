//! What programs and operators rely on, pinned in `tests/golden`. A change there needs a line in the changelog.

use std::collections::BTreeSet;
use std::path::Path;

use clap::CommandFactory;
use planner::handoff::model::{Change, Check, NodeStep, Phase, Step, Wait, WarningName};
use planner::{stored_format, text};
use strum::VariantNames;

use super::Cli;
use crate::{capi, repair};

/// `REWRITE=1` writes the file instead, for review with `git diff`.
pub fn assert_pinned(name: &str, now: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden").join(name);
    if std::env::var_os("REWRITE").is_some() {
        std::fs::write(&path, now).unwrap();
    }
    let pinned = std::fs::read_to_string(&path).unwrap();
    let difference = pinned.lines().zip(now.lines()).find(|(pinned, now)| pinned != now);
    assert!(pinned == now, "tests/golden/{name} has changed, first at {difference:#?}");
}

fn sorted<T: Ord + std::fmt::Display>(names: impl IntoIterator<Item = T>) -> String {
    text::joined(BTreeSet::from_iter(names), "\n") + "\n"
}

#[test]
fn the_help_of_every_command() {
    fn visit(command: &mut clap::Command, pages: &mut String) {
        let page = command.render_long_help();
        *pages += &format!("$ {} --help\n{page}\n", command.get_bin_name().unwrap());
        let shown = command.get_subcommands_mut().filter(|it| !it.is_hide_set() && it.get_name() != "help");
        shown.for_each(|command| visit(command, pages));
    }
    // Help shows the values of variables such as KUBECONFIG, and wraps at the terminal's width.
    fn neutral(command: clap::Command) -> clap::Command {
        command
            .term_width(110)
            .mut_args(|it| it.clone().hide_env_values(it.get_env().is_some()))
            .mut_subcommands(neutral)
    }
    let (mut command, mut pages) = (neutral(Cli::command()), String::new());
    command.build();
    visit(&mut command, &mut pages);
    assert_pinned("help.txt", &pages);
}

#[test]
fn the_names_of_refusals() {
    let families = [
        Check::VARIANTS,
        WarningName::VARIANTS,
        capi::Reason::VARIANTS,
        planner::gate::Reason::VARIANTS,
        planner::hosts::HostReason::VARIANTS,
        planner::member::ReplaceReason::VARIANTS,
        planner::recover::RecoverReason::VARIANTS,
        repair::prefix::PrefixReason::VARIANTS,
        repair::storage::StorageReason::VARIANTS,
        stored_format::FormatReason::VARIANTS,
    ];
    assert_pinned("refusals.txt", &sorted(families.concat()));
}

#[test]
fn the_names_of_the_handoffs_steps() {
    use Phase::*;
    let named = [Step::VARIANTS, Change::VARIANTS, NodeStep::VARIANTS];
    // These only wrap a name.
    let named = named.concat().into_iter().filter(|name| !["enter", "amend"].contains(name));
    let phases = [Verified, Retiring, Returning, Removing, Complete].map(|phase| Step::Enter(phase).name());
    assert_pinned(
        "steps.txt",
        &sorted(named.map(String::from).chain(phases).chain(["try-api-server".into()])),
    );
}

#[test]
fn the_names_of_the_handoffs_waits() {
    assert_pinned("waits.txt", &sorted(Wait::VARIANTS));
}

#[test]
fn the_reasons_of_events() {
    assert_pinned("events.txt", &sorted(capi::gate::events::EventReason::VARIANTS));
}
