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
    for (sabotage, expected, first_seed) in [
        (Sabotage::PromoteWithoutCatchingUp, Invariant::Quorum, 0),
        (Sabotage::IgnoreDeadMembers, Invariant::Quorum, 0),
        (Sabotage::KnowNodesByAddress, Invariant::Quorum, 0),
        (Sabotage::RemoveTheLeader, Invariant::Removal, 0),
        (Sabotage::TrustUnequalHashes, Invariant::Proof, 90),
        (Sabotage::TrustAnOldSnapshot, Invariant::Proof, 1527),
        (Sabotage::IgnoreAlarmsWhileRemoving, Invariant::Proof, 898),
        (Sabotage::ForgetVanishedNodes, Invariant::Retirement, 0),
        (Sabotage::UndoWithoutCallingOff, Invariant::Retirement, 6353),
        (Sabotage::SkipTheTrial, Invariant::Retirement, 231),
        (Sabotage::RemoveWithoutSwitching, Invariant::VitalSigns, 0),
        (Sabotage::TrustEarlierRenewals, Invariant::VitalSigns, 0),
        (Sabotage::TrustAControllerThatWorks, Invariant::VitalSigns, 233),
        (Sabotage::TrustAControllerThatLeads, Invariant::VitalSigns, 1816),
        (Sabotage::IgnoreApisAndMachines, Invariant::VitalSigns, 1995),
        (Sabotage::TrustTheTrialFromBefore, Invariant::VitalSigns, 0),
        (Sabotage::ReturnWithoutTheAddress, Invariant::WayBack, 657),
        (Sabotage::StopWithoutLooking, Invariant::Service, 0),
        (Sabotage::RetireOutOfTurn, Invariant::Service, 0),
        (Sabotage::SkipTheRestore, Invariant::WayBack, 0),
        (Sabotage::AbortWhileRemoving, Invariant::WayBack, 278),
        (Sabotage::IgnoreUnknownMembers, Invariant::Membership, 257),
    ] {
        assert_caught(seeded_one::run, sabotage, expected, first_seed);
    }
}

#[test]
fn a_planner_of_several_without_one_of_its_rules_is_caught() {
    for (sabotage, expected, first_seed) in [
        (Sabotage::RemoveBeforeAllHaveJoined, Invariant::Strength, 0),
        (Sabotage::OpenWithoutProofs, Invariant::Tie, 0),
        (Sabotage::LingerAtATie, Invariant::Tie, 109),
        (Sabotage::ExcuseUnarmedNodes, Invariant::Tie, 0),
        (Sabotage::TryOnlyTheDriver, Invariant::Tie, 67),
        (Sabotage::AskTheBalancerForAnyMachine, Invariant::Tie, 311),
        (Sabotage::IgnoreDeadMembers, Invariant::Removal, 355),
        (Sabotage::IgnoreUnknownMembers, Invariant::Membership, 355),
        (Sabotage::AbortAllFromAnywhere, Invariant::AbortScope, 0),
        (Sabotage::ForgetARefusedAbort, Invariant::FinalAbort, 0),
        (Sabotage::TakeEveryOpenPlace, Invariant::Tie, 158),
        (Sabotage::LeaveBeforeTheLegacyNodesServe, Invariant::Strength, 270),
    ] {
        assert_caught(seeded_several::run, sabotage, expected, first_seed);
    }
}

/// Few runs show some of these faults, so a search may begin at a seed that is known to.
fn assert_caught(run_of: Run, sabotage: Sabotage, expected: Invariant, first_seed: u64) {
    let is_caught =
        |seed: &u64| run_of(*seed, sabotage, false).is_err_and(|violation| violation.invariant == expected);
    let seed = (first_seed..20_000).find(is_caught);
    println!("{sabotage:?} is caught at seed {seed:?}");
    assert!(seed.is_some(), "{sabotage:?} went unnoticed");
}
