mod survey;

use serde_json::{Value, from_value, json};

use super::*;

const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

fn node(name: &str, labels: Value, spec: Value) -> Node {
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    from_value(json!({"metadata": {"name": name, "labels": labels}, "spec": spec, "status": status})).unwrap()
}

/// A control plane in the zone `a`, and a worker in `b`.
fn remaining() -> [Node; 2] {
    let taints = json!({"taints": [{"key": CONTROL_PLANE, "effect": "NoSchedule"}]});
    let soft = json!({"taints": [{"key": "spot", "effect": "PreferNoSchedule"}]});
    [
        node("control", json!({CONTROL_PLANE: "", "os": "linux", "zone": "a"}), taints),
        node("worker", json!({"os": "linux", "zone": "b", "cores": "8"}), soft),
    ]
}

/// A controller's pod on the Node `legacy`. A `nodeName` in the spec stands for one in its template.
fn pod(spec: Value) -> Pod {
    let pod = Pod::of(&from_value(json!({"spec": spec})).unwrap());
    Pod { pinned_to: pod.node.clone(), node: Some("legacy".into()), controller: Some("owner".into()), ..pod }
}

fn cause_among(pod: &Pod, remaining: &[&Node]) -> Option<Cause> {
    pod.stranded_by(&[&node("legacy", json!({}), json!({}))], remaining)
}

fn cause(pod: &Pod) -> Option<Cause> {
    cause_among(pod, &remaining().each_ref())
}

fn term(key: &str, operator: &str, values: &[&str]) -> Value {
    json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]})
}

fn tainted(taint: &str) -> Option<Cause> {
    Some(Cause::Taints([taint.to_owned()].into()))
}

#[test]
fn ordinary_pods_can_move() {
    let host = |path: &str, read_only: bool| {
        let mounts = json!([{"name": "host", "readOnly": read_only}]);
        json!({"volumes": [{"name": "host", "hostPath": {"path": path}}], "containers": [{"volumeMounts": mounts}]})
    };
    let preferred = json!([{"weight": 1, "preference": term("zone", "In", &["gone"])}]);
    for spec in [
        json!({}),
        json!({"nodeSelector": {"os": "linux"}, "tolerations": [{"key": CONTROL_PLANE, "effect": "NoSchedule"}]}),
        json!({"nodeSelector": {CONTROL_PLANE: ""}, "tolerations": [{"operator": "Exists"}]}),
        json!({"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}}),
        json!({"volumes": [{"name": "scratch", "emptyDir": {}}], "containers": [{"volumeMounts": [{"name": "scratch"}]}]}),
        json!({"nodeName": "control"}),
        host("/etc/ssl/certs", false),
        host("/var/lib/calico", true),
    ] {
        assert_eq!(cause(&pod(spec.clone())), None, "{spec}");
    }
    for path in ["/srv/data", "/etcd-backups"] {
        assert_eq!(cause(&pod(host(path, false))), Some(Cause::HostPath(path.into())));
    }
}

#[test]
fn a_pod_needs_a_controller_and_a_node() {
    assert_eq!(cause(&Pod { controller: None, ..pod(json!({})) }), Some(Cause::NoController));
    assert_eq!(cause_among(&pod(json!({})), &[]), Some(Cause::NoNode));
    assert_eq!(cause(&pod(json!({"nodeName": "legacy"}))), Some(Cause::NodeName("legacy".into())));
}

#[test]
fn one_node_must_meet_every_demand() {
    let selecting = |labels: Value| cause(&pod(json!({"nodeSelector": labels})));
    assert_eq!(selecting(json!({"ingress": ""})), Some(Cause::NodeSelector("ingress=".into())));
    assert_eq!(
        selecting(json!({"zone": "a", "cores": "8"})),
        Some(Cause::NodeSelector("cores=8,zone=a".into()))
    );
    assert_eq!(selecting(json!({"zone": "a"})), tainted(&format!("{CONTROL_PLANE}:NoSchedule")));
}

#[test]
fn required_affinity_follows_the_schedulers_operators() {
    let named =
        |name: &str| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]});
    let mut both = named("control");
    both["matchExpressions"] = term("zone", "In", &["b"])["matchExpressions"].take();
    for (limits, fits) in [
        (json!([term("zone", "In", &["b", "c"])]), true),
        (json!([term("zone", "In", &["c"])]), false),
        (json!([term("zone", "In", &["c"]), term("cores", "Exists", &[])]), true),
        (json!([term("absent", "NotIn", &["x"])]), true),
        (json!([term("os", "NotIn", &["linux"])]), false),
        (json!([term("absent", "Exists", &[])]), false),
        (json!([term("absent", "DoesNotExist", &[])]), true),
        (json!([term("os", "DoesNotExist", &[])]), false),
        (json!([term("cores", "Gt", &["7"])]), true),
        (json!([term("cores", "Gt", &["8"])]), false),
        (json!([term("cores", "Lt", &["10"])]), true),
        (json!([term("cores", "Lt", &["8"])]), false),
        (json!([named("worker")]), true),
        (json!([named("legacy")]), false),
        (json!([both]), false),
        (json!([{}]), false),
    ] {
        let required =
            json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": limits}});
        let found = cause(&pod(json!({"affinity": {"nodeAffinity": required}})));
        assert_eq!(found, (!fits).then_some(Cause::NodeAffinity), "{limits}");
    }
}

#[test]
fn a_toleration_must_match_the_key_the_value_and_the_effect() {
    let only =
        node("gpu", json!({}), json!({"taints": [{"key": "team", "value": "ml", "effect": "NoExecute"}]}));
    for (toleration, fits) in [
        (json!({"key": "team", "value": "ml"}), true),
        (json!({"key": "team", "operator": "Exists", "effect": "NoExecute"}), true),
        (json!({"key": "team", "operator": "Equal", "value": "web"}), false),
        (json!({"key": "other", "operator": "Exists"}), false),
        (json!({"operator": "Exists", "effect": "NoSchedule"}), false),
    ] {
        for name in [None, Some("gpu")] {
            let found = cause_among(&pod(json!({"nodeName": name, "tolerations": [toleration]})), &[&only]);
            assert_eq!(found, tainted("team=ml:NoExecute").filter(|_| !fits), "{toleration}");
        }
    }
}

#[test]
fn a_volume_must_be_usable_where_the_pod_can_run() {
    let with = |spec: Value| {
        let volumes = from_value(json!([{"metadata": {"name": "data"}, "spec": spec}])).unwrap();
        cause(&Pod { volumes, ..pod(json!({})) })
    };
    let tied = |key: &str, value: &str| {
        with(json!({"nodeAffinity": {"required": {"nodeSelectorTerms": [term(key, "In", &[value])]}}}))
    };
    let lost = Some(Cause::LocalVolume("data".into()));
    assert_eq!(with(json!({"nfs": {"path": "/data"}})), None);
    assert_eq!(with(json!({"hostPath": {"path": "/tmp/data"}})), lost);
    assert_eq!(tied("kubernetes.io/hostname", "legacy"), lost);
    assert_eq!(tied("zone", "b"), None);
    assert_eq!(tied("zone", "a"), tainted(&format!("{CONTROL_PLANE}:NoSchedule")));
}

#[test]
fn a_node_that_is_cordoned_or_not_ready_takes_no_pod() {
    let unavailable = Some(Cause::Unavailable(vec!["worker".into()]));
    let cordoned = node("worker", json!({}), json!({"unschedulable": true}));
    let mut down = node("worker", json!({}), json!({}));
    down.status.conditions.as_mut().unwrap()[0].status = "Unknown".into();
    let (plain, tolerant) = (pod(json!({})), pod(json!({"tolerations": [{"operator": "Exists"}]})));
    assert_eq!(cause_among(&plain, &[&cordoned]), unavailable);
    assert_eq!(cause_among(&tolerant, &[&cordoned]), None);
    assert_eq!(cause_among(&tolerant, &[&down]), unavailable);
}
