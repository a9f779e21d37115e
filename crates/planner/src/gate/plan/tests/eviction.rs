//! The drain of the legacy Node `old`, beside the new worker `new`.

use super::drain::{machine_of, node, pod};
use super::*;
use crate::gate::plan::eviction::{Cordoned, DrainObservation, DrainStep, OWNERS_ANNOTATION, next};
use crate::text::list;

struct Case {
    drain: Drain,
    seen: DrainObservation,
}

/// `old` is cordoned, and then had the pod `web` of the controller `owner`. No volume is attached.
fn cordoned(pods: impl Into<Vec<Pod>>) -> Case {
    let mut old = node("old");
    old.spec.unschedulable = Some(true);
    let going = std::rc::Rc::new(["old".into()].into());
    let drain = Drain { node: old.id(), is_worker: false, going, may_strand: false };
    let seen = DrainObservation {
        nodes: Nodes { all: vec![old, node("new")], worker_machines: vec![machine_of("new")] },
        pods: pods.into(),
        attachments: Some(Vec::new()),
        cordoned: Some(Cordoned { pods: ["web".into()].into(), owners: ["owner".into()].into() }),
    };
    Case { drain, seen }
}

impl Case {
    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn waived(self) -> Self {
        self.with(|it| it.drain.may_strand = true)
    }

    fn next(&self) -> String {
        let names = |pods: Vec<&Pod>| list(pods.iter().map(|pod| &pod.name));
        match next(&self.drain, &self.seen) {
            DrainStep::Cancel => "call off".into(),
            DrainStep::Cordon(it) => format!("cordon with {} of {}", list(it.pods), list(it.owners)),
            DrainStep::Evict(pods) => format!("evict {}", names(pods)),
            DrainStep::AwaitScheduling(pods) => format!("await room for {}", names(pods)),
            DrainStep::ReadAttachments => "look at attachments".into(),
            DrainStep::AwaitDetachment(volumes) => format!("await {}", list(volumes)),
            DrainStep::DeleteNode => "delete".into(),
        }
    }
}

fn on_old(name: &str) -> Pod {
    pod(name, Some("old"), "any")
}

fn of_a_daemon_set() -> Pod {
    Pod { belongs_to_node: true, controller: Some("daemon-set".into()), ..on_old("agent") }
}

#[test]
fn a_drain_cordons_evicts_and_only_then_deletes() {
    let before = cordoned([on_old("web"), of_a_daemon_set(), pod("pending", None, "any")]);
    let before = before.with(|it| it.seen.cordoned = None);
    assert_eq!(before.next(), "cordon with web of owner");
    let rerun = before.with(|it| annotate(&mut it.seen.nodes.all[0], OWNERS_ANNOTATION, "earlier"));
    assert_eq!(rerun.next(), "cordon with web of earlier, owner");
    assert_eq!(cordoned([on_old("web"), of_a_daemon_set()]).next(), "evict web");
    assert_eq!(
        cordoned([of_a_daemon_set()]).with(|it| it.seen.attachments = None).next(),
        "look at attachments"
    );
    assert_eq!(cordoned([of_a_daemon_set()]).next(), "delete");
}

#[test]
fn a_drain_is_called_off_once_its_plan_no_longer_holds() {
    assert_eq!(cordoned([]).with(|it| it.drain.node.uid = "an-earlier-uid".into()).next(), "call off");
    let stranded = || cordoned([pod("web", Some("old"), "old")]);
    assert_eq!(stranded().next(), "call off");
    assert_eq!(stranded().waived().next(), "evict web");

    let (worker, no_new_one) =
        (|it: &mut Case| it.drain.is_worker = true, |it: &mut Case| it.seen.nodes.all.truncate(1));
    assert_eq!(cordoned([]).with(worker).with(no_new_one).waived().next(), "call off");
    assert_eq!(cordoned([]).with(worker).next(), "delete");
    assert_eq!(cordoned([]).with(no_new_one).next(), "delete");
}

#[test]
fn a_pod_that_came_after_the_cordon_is_evicted_unless_it_would_come_back() {
    let tolerant = || Pod { tolerations: parse(json!([{"operator": "Exists"}])), ..on_old("late") };
    assert_eq!(cordoned([on_old("late")]).next(), "evict late");
    assert_eq!(cordoned([Pod { controller: Some("other".into()), ..tolerant() }]).next(), "evict late");
    assert_eq!(cordoned([tolerant()]).next(), "delete");
    assert_eq!(cordoned([pod("late", Some("old"), "old")]).waived().next(), "delete");
}

#[test]
fn the_node_stays_until_the_successors_have_found_room() {
    let successor = || pod("web-2", None, "any");
    assert_eq!(cordoned([successor()]).next(), "await room for web-2");
    assert_eq!(cordoned([successor()]).waived().next(), "delete");
    assert_eq!(cordoned([Pod { controller: Some("other".into()), ..successor() }]).next(), "delete");
}

#[test]
fn only_this_nodes_volumes_count_and_not_those_of_pods_that_stay() {
    let logs =
        json!([{"metadata": {"name": "logs"}, "spec": {"csi": {"driver": "disk", "volumeHandle": "1"}}}]);
    let in_status =
        ["kubernetes.io/csi/disk^1", "kubernetes.io/csi/disk^2"].map(|name| json!({"name": name}));
    let attachments =
        [("old", "logs", true), ("old", "db", true), ("old", "done", false), ("new", "web", true)];
    let attachments = attachments.map(|(node, volume, attached)| {
        let spec = json!({"nodeName": node, "source": {"persistentVolumeName": volume}});
        json!({"spec": spec, "status": {"attached": attached}})
    });
    let case = cordoned([Pod { volumes: parse(logs), ..of_a_daemon_set() }]).with(|it| {
        it.seen.nodes.all[0].status.volumes_attached = parse(json!(in_status));
        it.seen.attachments = parse(json!(attachments));
    });
    assert_eq!(case.next(), "await db, kubernetes.io/csi/disk^2");
}
