use super::{Case, HOLD, after, record, seen};
use crate::etcd::MemberId;
use crate::handoff::model::{Intent, RunId, Step, reason};
use crate::handoff::plan::agents::Agents;
use crate::handoff::plan::{details, forecast};

#[test]
fn a_snapshot_comes_from_the_local_member_or_else_from_a_follower() {
    let shared = seen(&after("cluster 3; elect 1"));
    assert_eq!(details::snapshot_source(&shared.view, |_| false), MemberId(2));
    for local in [MemberId(1), MemberId(3)] {
        assert_eq!(details::snapshot_source(&shared.view, |view| view.member.id == local), local);
    }
}

#[test]
fn an_abort_writes_through_a_healthy_legacy_member() {
    let world = after("cluster 3; given bootstrap hold; elect 4; cut 1");
    assert_eq!(
        details::member_to_abort_through(&seen(&world).view, &record(&mut seen(&world)).legacy),
        MemberId(2)
    );
}

#[test]
fn the_legacy_endpoint_must_lead_here_only_if_workers_use_it() {
    let mut shared = seen(&after("cluster 1 new-endpoint; given bootstrap hold"));
    let record = record(&mut shared);
    assert_eq!(Vec::from_iter(details::required_endpoints(record)), ["api:6443"]);
    record.legacy.has_workers = true;
    assert_eq!(Vec::from_iter(details::required_endpoints(record)), ["api:6443", "old:6443"]);
}

#[test]
fn an_armed_node_is_known_by_its_name_or_by_its_address() {
    let world = after("cluster 3; given arm all; given bootstrap hold");
    let shared = seen(&world);
    let mut record = shared.keys.record.clone().unwrap();
    let [renamed, readdressed, stranger] = &mut record.legacy.nodes[..] else { panic!("there are three") };
    (renamed.name, stranger.name) = ("renamed".into(), "stranger".into());
    (readdressed.addresses, stranger.addresses) = (vec![], vec![]);
    assert_eq!(Agents { etcd: &shared, record: &record }.unarmed(), ["stranger"]);
}

#[test]
fn the_roster_gains_each_node_that_arms_later() {
    let mut shared = seen(&after("cluster 3; given arm all; given bootstrap hold"));
    let (record, whole) = (record(&mut shared).clone(), shared.keys.roster.clone());
    shared.keys.roster.as_mut().unwrap().nodes.truncate(1);
    assert_eq!(Agents { etcd: &shared, record: &record }.longer_roster(), whole);
}

#[test]
fn a_node_that_armed_and_has_lost_its_member_is_not_unarmed() {
    let mut shared = seen(&after("cluster 3; given arm all; given bootstrap hold"));
    let record = record(&mut shared).clone();
    shared.view.members.remove(0);
    assert_eq!(Agents { etcd: &shared, record: &record }.unarmed(), [""; 0]);
}

#[test]
fn a_node_whose_agent_has_stopped_is_unarmed_again() {
    let mut shared = seen(&after("cluster 3 external; given arm all; given bootstrap hold"));
    let record = record(&mut shared).clone();
    shared.keys.agents.remove(0);
    assert_eq!(Agents { etcd: &shared, record: &record }.unarmed(), ["api-1"]);
}

#[test]
fn only_an_abort_that_nobody_asked_for_is_a_failure() {
    let mut shared = seen(&after(HOLD));
    for (reason, cause) in
        [(reason::ABORT_WAS_ASKED, None), ("it broke", Some("the handoff was aborted, because it broke"))]
    {
        record(&mut shared).abort_reason = Some(reason.into());
        let failure = details::failure_behind_abort(record(&mut shared), String::new());
        assert_eq!(failure.map(|it| it.cause).as_deref(), cause);
    }
}

#[test]
fn a_dry_run_assumes_a_hold_and_a_disarmed_alarm() {
    let mut case = Case::after(&format!("{HOLD}; alarm 1; alarm new"));
    case.local.intent = Intent::Join;
    let (mut observation, alarms) = (case.observation(), &case.shared.alarms);
    for step in [Step::Hold, Step::DisarmAlarm(alarms[0])] {
        forecast::assume_done(&step, None, &mut observation, &mut case.run, RunId(1));
    }
    assert_eq!(observation.with_quorum().unwrap().alarms, [alarms[1]]);
    assert_eq!(observation.local.unwrap().intent, Intent::Hold);
}
