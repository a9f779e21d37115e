use std::time::Duration;

use super::super::world::{World, time};
use super::{HOLD, after, record, seen};
use crate::handoff::model::{
    Check, ControlPlane, EtcdState, NodeCommand, NodeEnding, NodeNext, NodeObservation, NodeRunState,
    NodeStep, Phase, PublishedResult,
};
use crate::handoff::plan::details::result_of;
use crate::handoff::plan::legacy_node::{details, plan};

fn first_node(world: &World) -> NodeObservation {
    NodeObservation::new(time(world.etcd.now), Ok(seen(world)), world.nodes[0].observe(false))
}

fn first_move(command: NodeCommand, observation: &NodeObservation) -> NodeNext {
    plan(command, observation, &NodeRunState::default(), true)
}

#[test]
fn undo_clears_up_whatever_a_crash_has_left() {
    let untouched = first_node(&after("cluster 1"));
    assert_eq!(first_move(NodeCommand::Undo, &untouched), NodeEnding::NothingToUndo.into());
    let leftovers: [fn(&mut ControlPlane); 3] =
        [|node| node.touched = true, |node| node.by_hand = true, |node| node.etcd_set_aside = true];
    for leave in leftovers {
        let mut observation = untouched.clone();
        leave(&mut observation.node);
        assert_eq!(
            first_move(NodeCommand::Undo, &observation),
            NodeStep::Resume.into(),
            "{:?}",
            observation.node
        );
    }
}

#[test]
fn undo_calls_the_retirement_off_unless_an_alarm_bars_the_write() {
    let mut world = after("cluster 1; given bootstrap hold; given finish until enter-retiring");
    world.nodes[0].set_aside = true;
    assert_eq!(first_move(NodeCommand::Undo, &first_node(&world)), NodeStep::CallOff.into());
    world.raise_alarm(world.legacy[0]);
    assert_eq!(first_move(NodeCommand::Undo, &first_node(&world)), NodeStep::Resume.into());
}

#[test]
fn undo_is_refused_where_the_member_is_gone_and_its_manifest_is_not() {
    let mut world = after("cluster 1; given bootstrap");
    world.nodes[0].set_aside = true;
    let next = first_move(NodeCommand::Undo, &first_node(&world));
    assert!(matches!(&next, NodeNext::Refuse(refusal) if refusal.name() == "member-removed"), "{next:?}");
}

/// After a complete handoff from external etcd.
#[test]
fn a_control_plane_retires_for_good_if_the_record_names_it_and_it_has_not_moved_to_the_new_member() {
    let world = after("cluster 3 external; given bootstrap");
    let new_member = world.own().unwrap().member.client_urls.clone();
    for (among_api_servers, among_nodes, uses_the_new_member, touched, retires) in [
        (true, false, false, false, true),
        (false, true, false, false, true),
        (false, false, false, false, false),
        (true, true, true, false, false),
        // Its agent had begun, and ends what it began.
        (true, true, true, true, true),
    ] {
        let mut observation = first_node(&world);
        let legacy = &mut record(observation.etcd.as_mut().unwrap()).legacy;
        legacy.api_servers.drain(..usize::from(!among_api_servers));
        legacy.nodes.drain(..usize::from(!among_nodes));
        observation.node.etcd_servers.extend(new_member.iter().filter(|_| uses_the_new_member).cloned());
        observation.node.touched = touched;
        let expected = if retires { NodeStep::StopServing } else { NodeStep::StartAgent };
        assert_eq!(first_move(NodeCommand::Arm, &observation), expected.into(), "{observation:?}");
    }
}

#[test]
fn an_unproven_result_counts_only_if_that_check_is_skipped() {
    let shared = seen(&after("cluster 1; given bootstrap"));
    let result = result_of(shared.keys.record.as_ref().unwrap(), &shared.view, String::new());
    let published = PublishedResult { result: result.unwrap(), is_proven: false };
    let skipping = NodeRunState { waived: [Check::UnsignedResult].into(), ..NodeRunState::default() };
    assert!(!details::counts(&published, &NodeRunState::default()) && details::counts(&published, &skipping));
}

#[test]
fn an_abort_undoes_a_plain_retire_only_on_a_node_that_was_armed() {
    for (arming, expected) in [("; given arm 1", true), ("", false)] {
        let observation = first_node(&after(&format!("{HOLD}{arming}")));
        assert_eq!(details::forestalls_the_agent(&observation, &NodeRunState::default()), expected);
    }
}

#[test]
fn keepalived_lets_go_of_the_legacy_endpoint_only_if_the_new_machines_take_it_over() {
    let mut observation = first_node(&after("cluster 1 new-endpoint; given bootstrap hold"));
    assert_eq!(details::endpoint_taken_over(&observation), None);
    observation.etcd.as_mut().unwrap().keys.found.as_mut().unwrap().takes_over_keepalived = true;
    assert_eq!(details::endpoint_taken_over(&observation), Some("old:6443"));
}

#[test]
fn a_jump_of_the_clock_does_not_count_as_time_in_which_a_guardian_could_act() {
    let (mut observation, mut run) = (first_node(&after(HOLD)), NodeRunState::default());
    run.saw_new_api_server(Err("no".into()), &mut observation);
    for seconds in [0, 2, 86_400] {
        observation.now += Duration::from_secs(seconds);
        run.saw(&observation);
    }
    assert_eq!(run.guarded_for, Duration::from_secs(7));
}

#[test]
fn an_early_snapshot_is_saved_once_and_counts_only_for_the_retiring_that_follows_it() {
    let mut world = after("cluster 3; given arm all; given bootstrap hold; given finish until save-snapshot");
    world.etcd.db_bytes = 4_000_000_000;
    let due = first_node(&world);
    let with = |change: fn(&mut EtcdState)| {
        let mut observation = due.clone();
        change(observation.etcd.as_mut().unwrap());
        observation
    };
    let later =
        |it: &NodeObservation| NodeObservation { now: it.now + Duration::from_secs(3600), ..it.clone() };
    let retiring = with(|etcd| {
        etcd.keys.record.as_mut().unwrap().phase = Phase::Retiring;
        etcd.keys.version.as_mut().unwrap().0 += 1;
    });
    let aborting = with(|etcd| etcd.keys.record.as_mut().unwrap().phase = Phase::Aborting);
    let replaced = with(|etcd| etcd.view.members[1].member.id.0 += 100);
    let saves = |observations: &[&NodeObservation]| {
        let mut run = NodeRunState::default();
        let turn = |observation: &&NodeObservation| {
            let observation = &NodeObservation { new_api_server: Some(Ok(())), ..(*observation).clone() };
            run.saw(observation);
            let saves =
                plan(NodeCommand::Agent, observation, &run, true) == NodeNext::Do(NodeStep::SaveSnapshot);
            saves.then(|| run.did(NodeStep::SaveSnapshot, observation)).is_some()
        };
        Vec::from_iter(observations.iter().map(turn))
    };

    assert_eq!(saves(&[&due, &due, &retiring]), [true, false, false]);
    assert_eq!(saves(&[&due, &later(&due), &later(&retiring)]), [true, false, true]);
    assert_eq!(saves(&[&due, &aborting, &retiring]), [true, false, true]);
    assert_eq!(saves(&[&replaced, &due, &retiring]), [true, false, true]);
}
