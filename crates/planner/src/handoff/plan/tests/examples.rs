//! Plays the scenarios in `examples/`, and compares what the planners do with what the files say.
//!
//! A block is some events, a line `----`, and the moves that follow, up to an empty line. `event.rs` has
//! the events. After them the scheduler runs until all is quiet, or to the step that `until NAME` names.
//! An event after `given` runs to its end at once, and its moves are not shown.
//! `REWRITE=1 cargo test -p planner examples` writes the moves into the files, for review with `git diff`.

use std::path::Path;

use super::conditions::Conditions;
use super::invariants::Verdict;
use super::sabotage::Sabotage;
use super::scheduler::Scheduler;
use super::world::World;
use crate::text;

/// `cluster MEMBERS`, with any of `external`, `vip`, `lenient`, `workers`, `new-endpoint`, `one-address` and `members=N`.
fn set(members: &str, traits: &[&str]) -> Scheduler {
    let world = World {
        has_vip: traits.contains(&"vip"),
        lenient: traits.contains(&"lenient"),
        has_workers: traits.contains(&"workers"),
        endpoint_changes: traits.contains(&"new-endpoint"),
        endpoints_are_one: traits.contains(&"one-address"),
        ..World::new(members.parse().unwrap(), traits.contains(&"external").then_some(2))
    };
    let size = traits.iter().find_map(|it| it.strip_prefix("members=")?.parse().ok());
    Scheduler::new(
        world.with_size(size.unwrap_or_default()),
        Conditions { is_regular: true, ..Conditions::new(1, Sabotage::None) },
    )
}

fn show(scheduler: &mut Scheduler) {
    let record = scheduler.world.keys.record.as_ref().expect("there is a record");
    let snapshots = text::list(record.snapshots.iter().map(|copy| &copy.node));
    let (phase, is_verified, reason) =
        (record.phase, record.verified_revision.is_some(), &record.abort_reason);
    let line =
        format_args!("{phase}, verified: {is_verified}, snapshots: {snapshots}, abort reason: {reason:?}");
    scheduler.conditions.note("record", line);
    if let Some(group) = Some(&record.group).filter(|it| it.wanted.is_several()) {
        let places = group.places.iter().map(|it| format!("{} {} {}", it.number, it.node.name, it.state()));
        let (places, setback) = (text::list(places), group.setback.as_ref().map(|it| &it.name));
        let line =
            format_args!("{places}; {} open, goal: {:?}, setback: {setback:?}", group.open, group.goal());
        scheduler.conditions.note("places", line);
    }
}

pub fn play(events: &str, scheduler: &mut Option<Scheduler>) -> Verdict {
    let mut has_run = false;
    for line in events.lines().filter(|line| !line.starts_with('#')) {
        let words: Vec<_> = line.split(' ').collect();
        if let ["cluster", members, traits @ ..] = &words[..] {
            *scheduler = Some(set(members, traits));
            continue;
        }
        let scheduler = scheduler.as_mut().expect("a file begins with `cluster`");
        let shown = scheduler.conditions.log.get_or_insert_default().len();
        has_run = matches!(words[0], "until" | "ticks" | "show") || words.contains(&"dry-run");
        match &words[..] {
            ["given", event @ ..] => {
                let (event, until) = event
                    .iter()
                    .position(|word| *word == "until")
                    .map_or((event, None), |at| (&event[..at], Some(event[at + 1])));
                scheduler.apply(event);
                scheduler.settle(until)?;
                scheduler.conditions.log.get_or_insert_default().truncate(shown);
            }
            ["until", action] => scheduler.settle(Some(action))?,
            ["ticks", count] => (0..count.parse().unwrap()).try_for_each(|_: u32| scheduler.tick())?,
            ["show"] => show(scheduler),
            event => scheduler.apply(event),
        }
    }
    if has_run { Ok(()) } else { scheduler.as_mut().unwrap().settle(None) }
}

#[test]
fn the_planners_do_what_the_examples_say() {
    let paths = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("src/handoff/plan/tests/examples")
        .read_dir()
        .map(|all| Vec::from_iter(all.map(|it| it.unwrap().path())))
        .unwrap();
    assert!(!paths.is_empty());
    let mut violations = Vec::new();
    for path in paths {
        let (file, mut scheduler) = (std::fs::read_to_string(&path).unwrap(), None);
        let mut blocks = Vec::new();
        for block in file.trim_end().split("\n\n") {
            let events = block.split("\n----").next().unwrap();
            let verdict = play(events, &mut scheduler);
            let moves = scheduler.as_mut().unwrap().conditions.log.take().unwrap_or_default();
            let played = text::joined([events.into(), "----".into()].into_iter().chain(moves), "\n");
            violations.extend(verdict.err().map(|violation| format!("{violation:?} in\n{played:.2000}")));
            assert!(
                played == block || std::env::var_os("REWRITE").is_some(),
                "{} says\n{block}\n\nbut it goes\n{played}",
                path.display()
            );
            blocks.push(played);
        }
        if std::env::var_os("REWRITE").is_some() {
            std::fs::write(&path, blocks.join("\n\n") + "\n").unwrap();
        }
    }
    assert!(violations.is_empty(), "{}", violations.join("\n\n"));
}
