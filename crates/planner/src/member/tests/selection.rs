//! Which member is meant.

use super::*;
use crate::member::selection::{self, Pods, same_replacement};
use crate::refusal::Refusal;

/// The old member's ID and the new member's identity, or the refusal.
fn shown(found: Result<Journal, Refusal>) -> String {
    match found {
        Ok(Journal { old, identity, .. }) => {
            format!("{} becomes {} at {}", text::list(old), identity.name, text::list(identity.peer_urls))
        }
        Err(refusal) => format!("{}: {}", refusal.name(), refusal.observed),
    }
}

/// From the node of etcd-1, whose manifest has a peer URL on `host`.
fn from_node(scenario: &Scenario, wanted: &str, host: &str) -> String {
    let own = Identity { name: "etcd-1".into(), peer_urls: vec![format!("https://{host}:2380")] };
    shown(selection::on_node(&scenario.seen.view, wanted, &own))
}

#[test]
fn a_node_replaces_only_its_own_member() {
    let cluster = on_node("dLh");
    for wanted in ["etcd-1", "1"] {
        assert_eq!(from_node(&cluster, wanted, "etcd-1"), "1 becomes etcd-1 at https://etcd-1:2380");
    }
    assert_eq!(from_node(&cluster, "etcd-1", "moved"), "1 becomes etcd-1 at https://moved:2380");
    assert_eq!(
        from_node(&cluster, "etcd-2", "etcd-1"),
        "wrong-place: this node runs etcd-1 at https://etcd-1:2380, not etcd-2 (2) at https://etcd-2:2380"
    );
    assert!(from_node(&cluster, "etcd-2", "moved").starts_with("wrong-place"));
    assert!(from_node(&cluster, "etcd-1", "etcd-2").starts_with("wrong-place"));
    assert_eq!(
        from_node(&cluster, "etcd", "etcd-1"),
        r#"unknown-member: "etcd" is none of the members: etcd-1 (1), etcd-2 (2), etcd-3 (3)"#
    );
}

#[test]
fn half_a_replacement_by_hand_is_completed() {
    assert!(from_node(&on_node("dLh").without(1), "etcd-1", "etcd-1").starts_with("none becomes etcd-1"));
    let unstarted = on_node("dLh").after("add-learner");
    assert!(from_node(&unstarted, "etcd-1", "etcd-1").starts_with("0 becomes etcd-1"));
    assert!(from_node(&unstarted, "0", "moved").ends_with("not 0 (at https://etcd-1:2380)"));
}

#[test]
fn a_name_that_two_members_share_is_refused() {
    let cluster = on_node("dLh").member(2, |view| view.member.name = "etcd-1".into());
    assert_eq!(
        from_node(&cluster, "etcd-1", "etcd-1"),
        r#"ambiguous-member: "etcd-1" may mean etcd-1 (1) at https://etcd-1:2380 or etcd-1 (2) at https://etcd-2:2380"#
    );
    assert!(from_node(&cluster, "1", "etcd-1").starts_with("1 becomes"));
}

/// Its members run in the pods pod-1 to pod-3.
fn in_pods() -> Scenario {
    (1..=3).fold(in_set("dLh"), |it, number| {
        it.member(number, |view| view.member.peer_urls = vec![format!("https://pod-{number}.etcd:2380")])
    })
}

fn from_set(scenario: &Scenario, wanted: &str, has_launcher: bool) -> String {
    let names = ["pod-1", "pod-2", "pod-3"].map(String::from);
    match selection::in_set(&scenario.seen.view, wanted, &Pods { set: "a/pod", names: &names, has_launcher })
    {
        Ok((journal, pod)) => format!("in {pod}, {}", shown(Ok(journal))),
        Err(refusal) => shown(Err(refusal)),
    }
}

#[test]
fn a_pod_is_found_by_its_members_peer_url_or_name() {
    for wanted in ["etcd-2", "pod-2", "2"] {
        assert_eq!(
            from_set(&in_pods(), wanted, false),
            "in pod-2, 2 becomes etcd-2 at https://pod-2.etcd:2380"
        );
    }
    let unstarted = in_pods().member(1, |view| view.member.name.clear());
    assert!(from_set(&unstarted, "1", false).starts_with("in pod-1, 1 becomes pod-1"));

    let by_address = in_pods().member(1, |view| view.member.peer_urls = vec!["https://10.0.0.1:2380".into()]);
    assert!(from_set(&by_address, "1", true).starts_with("wrong-place: etcd-1 (1) at https://10.0.0.1:2380"));
    let named = by_address.member(1, |view| view.member.name = "pod-1".into());
    assert!(from_set(&named, "1", true).starts_with("in pod-1, 1 becomes pod-1"));
    assert!(from_set(&named, "1", false).starts_with("unsupported-pod: etcd in a/pod has the peer URL"));
}

#[test]
fn a_pod_whose_member_was_removed_gets_urls_like_the_others() {
    let removed = in_pods().without(1);
    assert_eq!(from_set(&removed, "pod-1", false), "in pod-1, none becomes pod-1 at https://pod-1.etcd:2380");
    assert!(from_set(&removed, "pod-9", false).starts_with("unknown-member"));
}

#[test]
fn an_unfinished_replacement_is_resumed_by_any_of_its_names_and_blocks_the_rest() {
    let Scenario { journal, seen } = in_set("dLh").after("add-learner");
    for wanted in ["etcd-1", "pod-1", "1", "0"] {
        assert_eq!(same_replacement(&journal, &seen.view, wanted), Ok(()), "{wanted}");
    }
    for wanted in ["etcd-2", "pod-2", "2", "9"] {
        assert!(
            same_replacement(&journal, &seen.view, wanted).unwrap_err().is(ReplaceReason::OtherReplacement)
        );
    }
}
