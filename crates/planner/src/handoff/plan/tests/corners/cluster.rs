use super::{after, record, seen};
use crate::etcd::MemberId;
use crate::handoff::model::{AttemptId, Intent};
use crate::handoff::plan::agents::Agents;
use crate::handoff::plan::details;
use crate::handoff::plan::start::{self, Aborting, Joining};

#[test]
fn a_rerun_goes_through_the_checks_again_unless_etcd_has_started() {
    assert_eq!(start::joining(Some(Intent::Join), false, false), Ok(Joining::Begin));
}

#[test]
fn the_first_machine_of_a_complete_handoff_is_a_legacy_node_of_the_next() {
    let mut shared = seen(&after("cluster 1; given bootstrap hold"));
    let aborting = start::aborting(AttemptId(99), Intent::Completed, Some(record(&mut shared)));
    assert_eq!(aborting, Ok(Aborting::AsLegacyNode));
}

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
