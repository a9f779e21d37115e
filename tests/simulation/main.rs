//! Drives the real planners against a model of etcd's membership rules, under seeded faults.
//!
//! `SEEDS=1000000 cargo test --release --test simulation` runs more seeds.
//! `SEED=7 cargo test --test simulation every_run -- --nocapture` replays one as a trace.

mod actor;
mod etcd;
mod invariants;
mod machine;
mod sabotage;
mod script;
mod steps;
mod world;

use std::collections::BTreeMap;

use invariants::Invariant;
use sabotage::Sabotage;
use script::Simulation;

const SEEDS: u64 = 10_000;

fn number(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| text.parse().expect("a number"))
}

#[test]
fn every_run_keeps_the_invariants_and_ends() {
    let seeds = number("SEED").map_or(0..number("SEEDS").unwrap_or(SEEDS), |seed| seed..seed + 1);
    let mut failures = Vec::new();
    let mut endings = BTreeMap::<String, u64>::new();
    for seed in seeds.clone() {
        match Simulation::new(seed, Sabotage::None, number("SEED").is_some()).run() {
            Ok(ending) => *endings.entry(ending).or_default() += 1,
            Err(violation) => failures.push((seed, violation.invariant, violation.detail)),
        }
    }
    if let Some((seed, ..)) = failures.first().filter(|_| number("SEED").is_none()) {
        let _ = Simulation::new(*seed, Sabotage::None, true).run();
    }
    assert!(failures.is_empty(), "{} seeds fail: {:#?}", failures.len(), &failures[..failures.len().min(20)]);
    println!("{endings:#?}");
    if seeds.end - seeds.start >= SEEDS {
        for ending in ["complete", "aborted"] {
            assert!(endings[ending] > (seeds.end - seeds.start) / 10, "too few runs end {ending}");
        }
    }
}

/// In these, the first machine is cut off during the abort.
#[test]
fn objects_are_restored_when_kubeadm_outlives_an_abort_from_a_legacy_node() {
    for seed in [368_462, 407_430, 571_193, 686_148, 978_893] {
        let ending = Simulation::new(seed, Sabotage::None, false).run().map_err(|violation| violation.detail);
        assert_eq!(ending.as_deref(), Ok("aborted"), "seed {seed}");
    }
}

#[test]
fn a_planner_without_one_of_its_rules_is_caught() {
    for (sabotage, expected) in [
        (Sabotage::PromoteWithoutCatchingUp, Invariant::Quorum),
        (Sabotage::IgnoreDeadMembers, Invariant::Quorum),
        (Sabotage::RemoveTheLeader, Invariant::Removal),
        (Sabotage::TrustUnequalHashes, Invariant::Proof),
        (Sabotage::SkipTheSnapshot, Invariant::Proof),
        (Sabotage::SkipTheRestore, Invariant::WayBack),
        (Sabotage::AbortWhileRemoving, Invariant::WayBack),
    ] {
        let violations = (0..SEEDS).filter_map(|seed| Simulation::new(seed, sabotage, false).run().err());
        assert!(
            violations.take(50).any(|violation| violation.invariant == expected),
            "{sabotage:?} went unnoticed"
        );
    }
}
