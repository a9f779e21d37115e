//! Drives the real planners against the model, under seeded faults.
//!
//! `SEEDS=1000000 cargo test -p planner --release every_run` runs more seeds.
//! `SEED=7 cargo test -p planner every_run_to_one -- --nocapture` replays one as a trace.

use std::collections::BTreeMap;

use super::invariants::{Invariant, Violation};
use super::sabotage::Sabotage;
use super::{seeded_one, seeded_several};

const SEEDS: u64 = 3_000;
const SEEDS_FOR_SEVERAL: u64 = 400;
const LEAST_FOR_SHARES: u64 = 400;

type Run = fn(u64, Sabotage, bool) -> Result<Vec<&'static str>, Violation>;

fn number(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| text.parse().expect("a number"))
}

#[test]
fn every_run_to_one_machine_keeps_the_invariants_and_ends() {
    every_run(seeded_one::run, SEEDS);
}

#[test]
fn every_run_to_several_machines_keeps_the_invariants_and_ends() {
    every_run(seeded_several::run, SEEDS_FOR_SEVERAL);
}

fn every_run(run_of: Run, usual_seeds: u64) {
    let seeds = number("SEED").map_or(0..number("SEEDS").unwrap_or(usual_seeds), |seed| seed..seed + 1);
    let (threads, count) = (std::thread::available_parallelism().unwrap().get(), seeds.end - seeds.start);
    let tracing = number("SEED").is_some();
    let runs = std::thread::scope(|scope| {
        let share = |first| {
            let seeds = seeds.clone().skip(first).step_by(threads);
            scope.spawn(move || {
                Vec::from_iter(seeds.map(|seed| (seed, run_of(seed, Sabotage::None, tracing))))
            })
        };
        let shares: Vec<_> = (0..threads).map(share).collect();
        Vec::from_iter(shares.into_iter().flat_map(|share| share.join().unwrap()))
    });

    let (mut endings, mut failures) = (BTreeMap::<_, u64>::new(), BTreeMap::<_, Vec<_>>::new());
    for (seed, run) in runs {
        match run {
            Ok(names) => names.into_iter().for_each(|name| *endings.entry(name).or_default() += 1),
            Err(violation) => failures.entry(violation.detail).or_default().push(seed),
        }
    }
    println!("{endings:#?}");
    let summary = |(detail, seeds): (&String, &Vec<u64>)| {
        format!("{detail}: {} seeds, {:?}", seeds.len(), &seeds[..seeds.len().min(8)])
    };
    assert!(failures.is_empty(), "{:#?}", Vec::from_iter(failures.iter().map(summary)));
    for (ending, one_in) in
        [("complete", 10), ("aborted", 10), ("complete twice", 200), ("complete once", 100)]
    {
        assert!(count < LEAST_FOR_SHARES || endings[ending] > count / one_in, "too few runs end {ending}");
    }
}

#[test]
fn a_planner_without_one_of_its_rules_is_caught() {
    for (sabotage, expected) in [
        (Sabotage::PromoteWithoutCatchingUp, Invariant::Quorum),
        (Sabotage::IgnoreDeadMembers, Invariant::Quorum),
        (Sabotage::KnowNodesByAddress, Invariant::Quorum),
        (Sabotage::RemoveTheLeader, Invariant::Removal),
        (Sabotage::TrustUnequalHashes, Invariant::Proof),
        (Sabotage::TrustAnOldSnapshot, Invariant::Proof),
        (Sabotage::IgnoreAlarmsWhileRemoving, Invariant::Proof),
        (Sabotage::ForgetVanishedNodes, Invariant::Retirement),
        (Sabotage::UndoWithoutCallingOff, Invariant::Retirement),
        (Sabotage::SkipTheTrial, Invariant::Retirement),
        (Sabotage::RemoveWithoutSwitching, Invariant::VitalSigns),
        (Sabotage::TrustEarlierRenewals, Invariant::VitalSigns),
        (Sabotage::TrustAControllerThatWorks, Invariant::VitalSigns),
        (Sabotage::TrustAControllerThatLeads, Invariant::VitalSigns),
        (Sabotage::IgnoreApisAndMachines, Invariant::VitalSigns),
        (Sabotage::TrustTheTrialFromBefore, Invariant::VitalSigns),
        (Sabotage::ReturnWithoutTheAddress, Invariant::WayBack),
        (Sabotage::StopWithoutLooking, Invariant::Service),
        (Sabotage::RetireOutOfTurn, Invariant::Service),
        (Sabotage::SkipTheRestore, Invariant::WayBack),
        (Sabotage::AbortWhileRemoving, Invariant::WayBack),
        (Sabotage::IgnoreUnknownMembers, Invariant::Membership),
    ] {
        assert_caught(seeded_one::run, sabotage, expected, 0);
    }
}

#[test]
fn a_planner_of_several_without_one_of_its_rules_is_caught() {
    for (sabotage, expected) in [
        (Sabotage::RemoveBeforeAllHaveJoined, Invariant::Strength),
        (Sabotage::OpenWithoutProofs, Invariant::Tie),
        (Sabotage::LingerAtATie, Invariant::Tie),
        (Sabotage::ExcuseUnarmedNodes, Invariant::Tie),
        (Sabotage::TryOnlyTheDriver, Invariant::Tie),
        (Sabotage::AskTheBalancerForAnyMachine, Invariant::Tie),
        (Sabotage::IgnoreDeadMembers, Invariant::Removal),
        (Sabotage::IgnoreUnknownMembers, Invariant::Membership),
        (Sabotage::AbortAllFromAnywhere, Invariant::AbortScope),
        (Sabotage::ForgetARefusedAbort, Invariant::FinalAbort),
        (Sabotage::TakeEveryOpenPlace, Invariant::Tie),
    ] {
        assert_caught(seeded_several::run, sabotage, expected, 0);
    }
    // Few runs abort just while the legacy API servers are down, so this search begins at one that does.
    assert_caught(seeded_several::run, Sabotage::LeaveBeforeTheLegacyNodesServe, Invariant::Strength, 2645);
}

fn assert_caught(run_of: Run, sabotage: Sabotage, expected: Invariant, first_seed: u64) {
    let is_caught =
        |seed: &u64| run_of(*seed, sabotage, false).is_err_and(|violation| violation.invariant == expected);
    let seed = (first_seed..20_000).find(is_caught);
    println!("{sabotage:?} is caught at seed {seed:?}");
    assert!(seed.is_some(), "{sabotage:?} went unnoticed");
}
