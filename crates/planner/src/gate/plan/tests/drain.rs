//! A drain is planned only for legacy Nodes whose pods can do without them.

use super::*;
use crate::handoff::model::LegacyNode;

const WORKERS: Goal = Goal { drain_workers: true, ..PLAIN };
const BOTH: Goal = Goal { drain_workers: true, ..DELETE_NODES };
const REFUSED: &str = "await stranded-pod";
const LEAVES_OLD: &str = "full size";
const DELETES_OLD: &str = "drain and delete the Node old";

/// A Ready Node, with its name as a label.
pub fn node(name: &str) -> Node {
    let mut node: Node = object(name, NOON);
    node.metadata.labels = parse(json!({name: "", "any": ""}));
    node.status.conditions = conditions(&["Ready"]);
    node
}

pub fn machine_of(node: &str) -> Machine {
    parse(json!({"status": {"nodeRef": {"name": node}}}))
}

/// A pod that selects the Nodes with this label.
pub fn pod(name: &str, node: Option<&str>, label: &str) -> Pod {
    Pod {
        namespace: "shop".into(),
        name: name.into(),
        uid: name.into(),
        node: node.map(Into::into),
        controller: Some("owner".into()),
        node_selector: [(label.into(), String::new())].into(),
        ..Pod::default()
    }
}

/// The recorded workers are `a`, `b`, `taken`, which a Machine has since taken over, and an earlier `anew`.
fn with_workers(change_the_new_one: impl FnOnce(&mut Node)) -> Observation {
    let mut all = ["new-worker", "a", "b", "taken", "anew"].map(|name| object::<Node>(name, NOON));
    all[0] = node("new-worker");
    all[2].spec.unschedulable = Some(true);
    change_the_new_one(&mut all[0]);
    let nodes = Nodes { all: all.into(), worker_machines: ["new-worker", "taken"].map(machine_of).into() };
    let seen = booting().result(OWN_ADDRESS, NOON).opened().at_full_size().with(|it| it.nodes = Some(nodes));
    seen.machine(|it| it.metadata.annotations = None)
        .published(|it| it.result.legacy_workers = parse(json!(["a", "b", "taken", "an-earlier-uid"])))
}

/// The legacy control plane `old` and the legacy worker `a` are Ready, and have the label `legacy`.
fn running(pods: &[(&str, Option<&str>, &str)]) -> Observation {
    let legacy = |name| {
        let mut node = node(name);
        node.metadata.labels.get_or_insert_default().insert("legacy".into(), String::new());
        node
    };
    with_workers(|_| {}).published(|it| it.legacy_nodes[0] = legacy("old")).with(|it| {
        let nodes = &mut it.nodes.as_mut().unwrap().all;
        nodes[1] = legacy("a");
        nodes.push(legacy("old"));
        it.pods = Some(pods.iter().map(|(name, node, label)| pod(name, *node, label)).collect());
    })
}

#[test]
fn only_recorded_workers_go_and_only_while_a_new_one_can_take_their_pods() {
    assert_eq!(
        with_workers(|_| {}).plan(WORKERS),
        "drain and delete the legacy worker b; drain and delete the legacy worker a; full size"
    );
    assert_eq!(
        with_workers(|_| {}).adopted_as("b").plan(WORKERS),
        "drain and delete the legacy worker a; full size"
    );
    assert_eq!(with_workers(|_| {}).plan(PLAIN), "full size");
    assert_eq!(with_workers(|it| it.status.conditions = None).plan(WORKERS), "await no-new-worker");
    assert_eq!(with_workers(|it| it.spec.unschedulable = Some(true)).plan(WORKERS), "await no-new-worker");
    assert_eq!(
        with_workers(|_| {}).machine(|it| it.status.conditions.clear()).plan(WORKERS),
        "await not-full-size"
    );
    assert_eq!(with_workers(|_| {}).result(OWN_ADDRESS, NOON).plan(WORKERS), "refuse workers-unknown");
}

#[test]
fn a_node_that_was_registered_anew_stays_with_a_warning() {
    let warning = "leaving the Node reused: it was registered anew since the handoff";
    assert_eq!([DELETE_NODES, WORKERS].map(|goal| running(&[]).warnings(goal)), [warning, ""]);
}

#[test]
fn the_node_of_a_machine_that_is_being_deleted_is_no_refuge() {
    let seen = running(&[("web", Some("old"), "new-worker")]);
    assert_eq!(seen.plan(DELETE_NODES), format!("{DELETES_OLD}; full size"));
    let deleting = seen
        .with(|it| it.nodes.as_mut().unwrap().worker_machines[0].metadata.deletion_timestamp = time(NOON));
    assert_eq!(deleting.plan(DELETE_NODES), LEAVES_OLD);
}

#[test]
fn a_legacy_node_that_will_go_too_is_no_refuge() {
    let on_the_control_plane = running(&[("web", Some("old"), "legacy")]);
    assert_eq!(on_the_control_plane.plan(DELETE_NODES), format!("{DELETES_OLD}; full size"));
    assert_eq!(
        on_the_control_plane.plan(BOTH),
        "drain and delete the legacy worker b; drain and delete the legacy worker a; full size"
    );
    let on_a_worker = running(&[("web", Some("a"), "legacy")]);
    assert_eq!(on_a_worker.plan(WORKERS), REFUSED);
    assert_eq!(on_a_worker.plan(BOTH), format!("{DELETES_OLD}; {REFUSED}"));
}

#[test]
fn the_refusal_names_a_workers_pods_and_a_waiver_warns_of_all() {
    let seen = running(&[("web", Some("old"), "old"), ("db", Some("a"), "a")]);
    let names = "1 pod: shop/db on a (no remaining Node fits its nodeSelector a=)";
    assert!(seen.refusal(BOTH).contains(names), "{}", seen.refusal(BOTH));
    assert!(
        seen.warnings(Goal { wait: true, ..BOTH }).contains(names) && !seen.warnings(BOTH).contains(names)
    );
    let waived = plan(&seen, Goal { may_strand: true, ..BOTH });
    let names = "2 pods: shop/web on old (no remaining Node fits its nodeSelector old=); shop/db on a (";
    assert!(waived.steps.len() == 3 && waived.warnings.iter().any(|warning| warning.contains(names)));
}

#[test]
fn a_pod_that_is_restarting_keeps_its_node() {
    assert_eq!(running(&[("db", None, "old")]).plan(DELETE_NODES), LEAVES_OLD);
    let changed = |change: fn(&mut Pod)| {
        let seen = running(&[("db", Some("old"), "old")]);
        seen.with(|it| change(&mut it.pods.as_mut().unwrap()[0])).plan(DELETE_NODES)
    };
    assert_eq!(changed(|pod| pod.is_terminating = true), LEAVES_OLD);

    let drains = format!("{DELETES_OLD}; full size");
    assert_eq!(changed(|pod| (pod.is_terminating, pod.controller) = (true, None)), drains);
    assert_eq!(changed(|pod| pod.belongs_to_node = true), drains);
    assert_eq!(running(&[("never-ran", None, "nowhere")]).plan(DELETE_NODES), drains);
}

#[test]
fn pods_are_read_only_for_the_nodes_that_go() {
    let unread = running(&[]).with(|it| it.pods = None);
    assert_eq!(unread.plan(DELETE_NODES), r#"look at Pods(["old"])"#);
    assert_eq!(unread.plan(PLAIN), "full size");
}

#[test]
fn a_control_plane_that_is_needed_stays_and_the_others_go() {
    let seen = running(&[("db", Some("old"), "old")]).published(|it| {
        it.legacy_nodes.push(node("other"));
        let recorded = LegacyNode { name: "other".into(), uid: "other".into(), addresses: Vec::new() };
        it.result.legacy_nodes.push(recorded);
    });
    assert_eq!(seen.plan(Goal { wait: true, ..DELETE_NODES }), "drain and delete the Node other; full size");
    assert!(seen.warnings(DELETE_NODES).contains("old stays on as a worker, for shop/db on old ("));
}

#[test]
fn a_node_that_is_still_coming_up_is_awaited() {
    let changed = |label, change: fn(&mut Nodes)| {
        running(&[("web", Some("old"), label)])
            .with(|it| change(it.nodes.as_mut().unwrap()))
            .plan(DELETE_NODES)
    };
    assert_eq!(changed("new-worker", |nodes| nodes.all[0].status.conditions = None), REFUSED);
    assert_eq!(changed("old", |nodes| nodes.worker_machines.push(Machine::default())), REFUSED);
}

#[test]
fn a_claimed_local_volume_keeps_its_node_unless_it_is_a_daemon_sets() {
    let term = json!({"matchExpressions": [{"key": "old", "operator": "Exists"}]});
    let spec = json!({"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}});
    let volume: PersistentVolume = parse(json!({"metadata": {"name": "data"}, "spec": spec}));
    let unused = running(&[]).with(|it| it.idle.push(Pod::using(volume.clone())));
    assert_eq!(unused.plan(DELETE_NODES), LEAVES_OLD);
    let agent = Pod { belongs_to_node: true, volumes: vec![volume], ..pod("agent", Some("old"), "any") };
    assert_eq!(
        unused.with(|it| it.pods = Some(vec![agent])).plan(DELETE_NODES),
        format!("{DELETES_OLD}; full size")
    );
}

#[test]
fn a_node_that_stays_loses_its_role_unless_its_pods_need_that() {
    const ROLE: &str = "node-role.kubernetes.io/control-plane";
    let with_role = |label| {
        running(&[("db", Some("old"), label)]).published(|it| {
            _ = it.legacy_nodes[0].metadata.labels.as_mut().unwrap().insert(ROLE.into(), "".into())
        })
    };
    let makes_a_worker = "take the control-plane role off the Node old; full size";
    assert_eq!(with_role("old").plan(DELETE_NODES), makes_a_worker);
    assert_eq!(with_role(ROLE).plan(DELETE_NODES), LEAVES_OLD);
    assert!(
        with_role(ROLE)
            .warnings(DELETE_NODES)
            .contains("old keeps its control-plane label, which shop/db selects")
    );

    let beside = |host_paths: Value| {
        let agent =
            Pod { belongs_to_node: true, written_host_paths: parse(host_paths), ..pod("agent", None, ROLE) };
        with_role("old").with(|it| it.idle.push(agent)).plan(DELETE_NODES)
    };
    assert_eq!(beside(json!([])), makes_a_worker);
    assert_eq!(beside(json!([{"path": "/var/lib/kubelet"}])), LEAVES_OLD);
}
