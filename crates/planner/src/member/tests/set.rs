//! A StatefulSet.

use super::*;

const CONTROLLER: &str = "wait: the StatefulSet's controller to see the change";
const NO_POD: &str = "there is no pod; under OrderedReady, those before it must be ready";

#[test]
fn the_template_is_edited_only_while_updates_are_held_and_restored_before_the_vote() {
    in_set("dLh").expect_plan(
        "pause-owner: pause the Cluster xyz
         hold-updates: set the update strategy to OnDelete
         edit-template: set the template's initial cluster state to existing
         remove-member: remove the member 1
         add-learner: add a learner at https://etcd-1:2380
         delete-claims: delete the volume claim data-pod-1
         delete-pod: delete the pod pod-1
         restore-template: restore the template
         restart-learner: restart pod-1 on that template, while it has no vote
         promote: promote the learner
         verify: compare the members' data
         resume-updates: restore the update strategy
         resume-owner: unpause the Cluster xyz
         done",
    );
}

#[test]
fn what_was_found_paused_or_held_stays_so() {
    let on = Toggle { found: true, now: true };
    for owner_pause in [Some(on), None] {
        let held = in_set("dLh")
            .set(|set| (set.owner_pause, set.on_delete, set.template_joins) = (owner_pause, on, true));
        assert_eq!(held.steps(), "remove-member add-learner delete-claims delete-pod promote verify done");
    }
}

#[test]
fn the_controller_must_have_seen_each_edit() {
    in_set("dLh").after("edit-template").set(|set| set.is_observed = false).expect(CONTROLLER);
    in_set("dLh").after("verify").set(|set| set.is_observed = false).expect(CONTROLLER);
}

#[test]
fn a_learner_that_someone_removed_is_replaced_with_its_data() {
    let removed = in_set("dLh").after("delete-pod").without(NEW);
    removed.expect("condemn-claims: mark the volume of a removed learner for deletion");
    assert!(removed.steps().starts_with("condemn-claims add-learner delete-claims delete-pod"));
}

#[test]
fn a_pod_is_deleted_only_if_it_keeps_a_new_claim_from_coming() {
    let deleting = || in_set("dLh").after("delete-claims");
    let unscheduled = || deleting().pod(|pod| pod.is_scheduled = false);
    let waits = "wait: a new volume claim (as found)";
    deleting().expect("delete-pod");
    deleting().pod(|pod| pod.is_terminating = true).expect(waits);
    unscheduled().expect(waits);
    unscheduled().set(|set| set.claims = Claims::Missing).expect("delete-pod");
    let nothing_left = deleting().set(|set| (set.claims, set.pod) = (Claims::Missing, None));
    nothing_left.expect(&format!("wait: a new volume claim ({NO_POD})"));
}

#[test]
fn a_pod_that_would_found_a_cluster_is_deleted() {
    let renewed = || in_set("dLh").after("delete-claims").set(|set| set.claims = Claims::New);
    renewed().expect("delete-pod");
    renewed().pod(|pod| pod.joins = true).expect("wait: etcd-1 to start (as found)");
    renewed().set(|set| set.pod = None).expect(&format!("wait: etcd-1 to start ({NO_POD})"));
}

#[test]
fn the_promotion_waits_for_the_restarted_pod() {
    in_set("dLh")
        .after("restart-learner")
        .set(|set| set.pod = None)
        .expect(&format!("wait: a new pod ({NO_POD})"));
}

#[test]
fn a_voter_is_never_restarted() {
    in_set("dLh").after("promote").pod(|pod| pod.is_on_template = false).expect("verify");
}

#[test]
fn updates_resume_once_every_healthy_voters_pod_is_ready() {
    let verified = || in_set("dLhhd").after("verify");
    let unready = verified().pod(|pod| (pod.is_ready, pod.condition) = (false, "starting".into()));
    unready.expect("wait: the pod to be ready (starting)");
    verified().set(|set| set.pod = None).expect("wait");
    verified().set(|set| set.ready_pods = 3).expect("wait: the other pods to be ready");
    verified().set(|set| set.ready_pods = 4).expect("resume-updates");
}

#[test]
fn a_pending_rollout_is_not_resumed_while_a_member_is_down() {
    let pending = |members| in_set(members).after("verify").set(|set| set.rollout_is_pending = true);
    pending("dLhhh").expect("resume-updates");
    pending("dLhhd").expect(
        "wait: every member, since a rollout from before would go on (etcd-5 (5) does not answer (refused))",
    );
}

#[test]
fn a_launcher_gets_a_new_volume_and_nothing_else() {
    assert_eq!(with_launcher("dLh").steps(), "delete-claims delete-pod verify done");
    assert_eq!(with_launcher("Lhh").steps(), "move-leader delete-claims delete-pod verify done");
    let alarmed = with_launcher("dLh").alarm(1, AlarmKind::Corrupt);
    assert_eq!(alarmed.steps(), "delete-claims delete-pod disarm-alarm verify done");
    with_launcher("dLh").after("verify").set(|set| set.on_delete.now = true).expect("done");
}

#[test]
fn with_a_launcher_the_member_is_relieved_only_while_its_pod_still_has_the_old_volume() {
    let leading = |claims| with_launcher("Lhh").set(|set| set.claims = claims);
    leading(Claims::Old).expect("move-leader");
    leading(Claims::Deleting).expect("move-leader");
    leading(Claims::Missing).expect("delete-pod");
    leading(Claims::Old).pod(|pod| pod.is_scheduled = false).expect("delete-claims");
}

#[test]
fn a_launchers_member_is_known_by_its_name_or_its_peer_url() {
    let joined = || with_launcher("dLh").after("delete-pod").pod(|pod| pod.condition = "running".into());
    let renamed = |view: &mut MemberView| view.member.name = "other".into();
    let moved = |view: &mut MemberView| view.member.peer_urls = vec!["https://10.0.0.9:2380".into()];
    let waits = "wait: the launcher to join the cluster (running)";
    joined().member(NEW, renamed).expect("verify");
    joined().member(NEW, moved).expect("verify");
    joined().member(NEW, renamed).member(NEW, moved).expect(waits);
    joined().down(NEW).expect(waits);
    joined().member(NEW, |view| view.member.is_learner = true).expect(waits);
    joined().status(NEW, |it| it.applied_index = 90).expect("wait: etcd-1 to apply 10 more entries");
}
