//! A drain is planned only for Nodes whose pods can do without them.

use super::endings::with_workers;
use super::*;
use crate::capi::gate::drain::pods::Pod;
use crate::capi::stranded::Workload;

const CONTROL_PLANES: Draining = Draining { control_planes: true, ..NO_DRAIN };
const WORKERS: Draining = Draining { workers: true, ..NO_DRAIN };
const BOTH: Draining = Draining { workers: true, ..CONTROL_PLANES };
const REFUSED: &str = "await stranded-pod";
const DELETES_OLD: &str = "drain and delete the Node old";

fn goal(drain: Draining) -> Goal {
    Goal::Open(Opening { drain, wait: false })
}

/// The legacy control plane `old` and the legacy worker `a` are Ready, and each has its name as a label.
fn running(pods: &[(&str, Option<&str>, &str)]) -> Sight {
    let ready = |node: &mut Value| {
        let name = crate::kube::name_of(node).to_owned();
        node["metadata"]["labels"] = json!({name: "", "legacy": ""});
        node["status"]["conditions"] = json!([{"type": "Ready", "status": "True"}]);
    };
    let pod = |(name, node, label): &(&str, Option<&str>, &str)| Pod {
        namespace: "shop".into(),
        name: (*name).into(),
        uid: (*name).into(),
        node: node.map(Into::into),
        controller: Some("owner".into()),
        is_terminating: false,
        belongs_to_node: false,
        workload: Workload {
            spec: json!({"nodeSelector": {*label: ""}}),
            volumes: Vec::new(),
            has_controller: true,
        },
    };
    with_workers(|_| {}).with(|it| {
        let Some(AtEndpoint::Published(published)) = &mut it.endpoint else { unreachable!() };
        let nodes = &mut it.workers.as_mut().unwrap().nodes;
        ready(&mut published.legacy_nodes[0]);
        ready(&mut nodes[1]);
        nodes.push(published.legacy_nodes[0].clone());
        it.pods = Some(pods.iter().map(pod).collect());
    })
}

#[test]
fn a_legacy_node_that_will_go_too_is_no_refuge() {
    let on_the_control_plane = running(&[("web", Some("old"), "legacy")]);
    assert_eq!(on_the_control_plane.plan(goal(CONTROL_PLANES)), format!("{DELETES_OLD}; full size"));
    assert_eq!(on_the_control_plane.plan(goal(BOTH)), REFUSED);
    let on_a_worker = running(&[("web", Some("a"), "legacy")]);
    assert_eq!(on_a_worker.plan(goal(WORKERS)), REFUSED);
    assert_eq!(on_a_worker.plan(goal(BOTH)), format!("{DELETES_OLD}; {REFUSED}"));
}

#[test]
fn the_refusal_names_the_pods_of_every_node_and_a_waiver_warns_of_them() {
    let sight = running(&[("web", Some("old"), "old"), ("db", Some("a"), "a")]);
    let names = "2 pods: shop/web on old (no remaining Node fits its nodeSelector old=); shop/db on a (";
    assert!(sight.refusal(goal(BOTH)).contains(names), "{}", sight.refusal(goal(BOTH)));
    let waived = plan(&sight, goal(Draining { may_strand: true, ..BOTH }));
    assert!(waived.steps.len() == 3 && waived.warnings.iter().any(|warning| warning.contains(names)));
}

#[test]
fn a_pod_that_is_restarting_keeps_its_node() {
    assert_eq!(running(&[("db", None, "old")]).plan(goal(CONTROL_PLANES)), REFUSED);
    let changed = |change: fn(&mut Pod)| {
        let sight = running(&[("db", Some("old"), "old")]);
        sight.with(|it| change(&mut it.pods.as_mut().unwrap()[0])).plan(goal(CONTROL_PLANES))
    };
    assert_eq!(changed(|pod| pod.is_terminating = true), REFUSED);

    let drains = format!("{DELETES_OLD}; full size");
    assert_eq!(changed(|pod| (pod.is_terminating, pod.controller) = (true, None)), drains);
    assert_eq!(changed(|pod| pod.belongs_to_node = true), drains);
    assert_eq!(running(&[("never-ran", None, "nowhere")]).plan(goal(CONTROL_PLANES)), drains);
}

#[test]
fn pods_are_read_only_for_the_nodes_that_go() {
    let unread = running(&[]).with(|it| it.pods = None);
    assert_eq!(unread.plan(goal(CONTROL_PLANES)), r#"look at Pods(["old"])"#);
    assert_eq!(unread.plan(PLAIN), "full size");
}
