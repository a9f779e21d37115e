//! The survey of a cluster with the control planes `cp-1` and `cp-2`, and the workers `w-1` to `w-3`.

use serde_json::{Value, from_value, json};

use super::{CONTROL_PLANE, node, term};
use crate::gate::ControllerKind::{self, *};
use crate::gate::stranded::hosts::NodeList;
use crate::gate::stranded::registration::{HOSTNAME_LABEL, NO_BALANCER_LABEL, Registration, Route};
use crate::gate::stranded::survey::{NewNodes, Outcome, Pool, Stage, Survey};
use crate::gate::stranded::volumes::VolumeList;
use crate::gate::{Controller, Node};
use crate::text;

const ZONE: &str = "topology.kubernetes.io/zone";

struct Cluster {
    nodes: Vec<Node>,
    volumes: Vec<Value>,
    pods: Vec<Value>,
    controllers: Vec<Controller>,
    /// `None` for what `generate template` would give.
    planned: Option<NewNodes>,
}

fn cluster() -> Cluster {
    let host = |name: &str| {
        let (mut labels, mut spec) = (json!({HOSTNAME_LABEL: name, "kubernetes.io/os": "linux"}), json!({}));
        if name.starts_with("cp") {
            (labels[CONTROL_PLANE], labels[NO_BALANCER_LABEL]) = (json!(""), json!(""));
            spec["taints"] = json!([{"key": CONTROL_PLANE, "effect": "NoSchedule"}]);
        }
        node(name, labels, spec)
    };
    let nodes = ["cp-1", "cp-2", "w-1", "w-2", "w-3"].map(host).into();
    Cluster { nodes, volumes: Vec::new(), pods: Vec::new(), controllers: Vec::new(), planned: None }
}

fn metadata(name: &str, owner: Option<(&str, &str)>) -> Value {
    let owner =
        owner.map(|(kind, name)| [json!({"kind": kind, "name": name, "uid": name, "controller": true})]);
    json!({"name": name, "namespace": "shop", "uid": name, "ownerReferences": owner})
}

fn selecting(key: &str, value: &str) -> Value {
    json!({"nodeSelector": {key: value}, "tolerations": [{"key": CONTROL_PLANE, "operator": "Exists"}]})
}

fn requiring(term: Value) -> Value {
    json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}})
}

fn writing(path: &str, mut spec: Value) -> Value {
    spec["volumes"] = json!([{"name": "host", "hostPath": {"path": path}}]);
    spec["containers"] = json!([{"volumeMounts": [{"name": "host"}]}]);
    spec
}

impl Cluster {
    fn each(mut self, start: &str, change: impl Fn(&mut Node)) -> Self {
        self.nodes.iter_mut().filter(|node| node.name().starts_with(start)).for_each(change);
        self
    }

    fn label(self, start: &str, key: &str, value: &str) -> Self {
        self.each(start, |node| _ = node.metadata.labels.as_mut().unwrap().insert(key.into(), value.into()))
    }

    fn taints(self, start: &str, taints: Value) -> Self {
        self.each(start, |node| node.spec.taints = from_value(taints.clone()).unwrap())
    }

    fn pod(mut self, name: &str, owner: Option<(&str, &str)>, node: &str, mut spec: Value) -> Self {
        spec["nodeName"] = json!(node);
        self.pods.push(json!({"metadata": metadata(name, owner), "spec": spec}));
        self
    }

    fn owned(mut self, kind: ControllerKind, name: &str, owner: Option<(&str, &str)>, spec: Value) -> Self {
        let template = from_value(json!({"metadata": metadata(name, owner), "spec": spec})).unwrap();
        let claim_templates = Vec::from_iter((kind == StatefulSet).then(|| "data".into()));
        self.controllers.push(Controller { claim_templates, ..Controller::new(kind, template, false) });
        self
    }

    fn with(self, kind: ControllerKind, name: &str, spec: Value) -> Self {
        self.owned(kind, name, None, spec)
    }

    fn volume(mut self, name: &str, claim: Option<&str>, source: &str, (key, value): (&str, &str)) -> Self {
        let claim = claim.map(|name| json!({"namespace": "shop", "name": name}));
        let affinity = json!({"required": {"nodeSelectorTerms": [term(key, "In", &[value])]}});
        let spec =
            json!({source: {}, "claimRef": claim, "nodeAffinity": (!key.is_empty()).then_some(affinity)});
        self.volumes.push(json!({"metadata": {"name": name}, "spec": spec}));
        self
    }

    fn planning(self, control_planes: Registration, pools: Vec<Pool>) -> Self {
        Self { planned: Some(NewNodes { control_planes, pools }), ..self }
    }

    fn outcome(&self) -> Outcome {
        let (mut nodes, mut volumes) = (NodeList::default(), VolumeList::default());
        self.nodes.iter().for_each(|node| nodes.add(node.clone()));
        self.volumes.iter().for_each(|volume| volumes.add(&from_value(volume.clone()).unwrap()));
        let generated =
            |shared: &Registration| NewNodes { control_planes: shared.clone(), pools: Vec::new() };
        let mut survey =
            Survey::new(nodes, volumes, |it| self.planned.clone().unwrap_or_else(|| generated(it)));
        self.pods.iter().for_each(|pod| survey.pod(&from_value(pod.clone()).unwrap()));
        self.controllers.iter().for_each(|controller| survey.controller(controller));
        survey.finish()
    }

    /// What is tied to the control planes, and what to the workers.
    fn tied(&self) -> [String; 2] {
        let outcome = self.outcome();
        [Stage::ControlPlanes, Stage::Workers].map(|stage| {
            let ties = outcome.ties.get(&stage).into_iter().flat_map(|ties| &ties.kept);
            text::joined(
                ties.map(|(it, tie)| format!("{} {} ({})", it.kind, it.name, text::list(&tie.hosts))),
                "; ",
            )
        })
    }

    fn differences(&self, planned: &Registration) -> String {
        let shown = |it: Option<String>| it.unwrap_or("-".into());
        let all = self.outcome().differences(planned).into_iter();
        text::joined(
            all.map(|it| format!("{}: {} > {} ({})", it.setting, shown(it.from), shown(it.to), it.note)),
            "\n",
        )
    }
}

#[test]
fn an_ordinary_cluster_has_nothing_to_name() {
    let ordinary = cluster()
        .with(Deployment, "coredns", selecting("kubernetes.io/os", "linux"))
        .with(Deployment, "manager", selecting(CONTROL_PLANE, ""))
        .with(Deployment, "fits-nowhere", selecting("absent", ""))
        .with(
            DaemonSet,
            "network",
            writing("/var/lib/calico", json!({"tolerations": [{"operator": "Exists"}]})),
        )
        .pod("network-1", Some(("DaemonSet", "network")), "cp-1", writing("/var/lib/calico", json!({})))
        .pod("etcd-cp-1", Some(("Node", "cp-1")), "cp-1", writing("/var/lib/etcd", json!({})))
        .pod("web-1", Some(("ReplicaSet", "web")), "w-2", json!({}))
        .each("", |node| node.spec.provider_id = Some("cloud://1".into()))
        .label("", ZONE, "a")
        .volume("disk", Some("disk"), "csi", (ZONE, "a"));
    assert_eq!(ordinary.tied(), ["", ""]);
    assert_eq!(ordinary.outcome().carried(), Registration::kubeadms_default());
    assert_eq!(ordinary.differences(&Registration::kubeadms_default()), "");
}

#[test]
fn what_has_no_pod_is_named_too() {
    let named =
        |name: &str| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]});
    let idle = cluster()
        .with(CronJob, "backup", selecting(HOSTNAME_LABEL, "cp-1"))
        .with(CronJob, "dump", writing("/srv/dumps", selecting(CONTROL_PLANE, "")))
        .with(Job, "later", json!({"nodeName": "cp-2"}))
        .with(DaemonSet, "agent", selecting(HOSTNAME_LABEL, "cp-2"))
        .with(Deployment, "cache", json!({"affinity": requiring(named("w-3"))}))
        .with(StatefulSet, "db", selecting("kubernetes.io/os", "linux"))
        .volume("db-data", Some("data-db-0"), "local", (HOSTNAME_LABEL, "cp-1"))
        .volume("of-another", Some("data-db-old-0"), "local", (HOSTNAME_LABEL, "w-2"))
        .volume("of-a-lost-host", None, "local", (HOSTNAME_LABEL, "gone"))
        .volume("spare", None, "local", (HOSTNAME_LABEL, "cp-2"));
    assert_eq!(
        idle.tied(),
        [
            "CronJob backup (cp-1); CronJob dump (cp-1, cp-2); DaemonSet agent (cp-2); Job later (cp-2); \
             PersistentVolume db-data (cp-1); PersistentVolume spare (cp-2); StatefulSet db (cp-1)",
            "Deployment cache (w-3); PersistentVolume of-another (w-2)",
        ]
    );
}

#[test]
fn pods_are_named_by_their_workload() {
    let (set, data) = (Some(("ReplicaSet", "web-5d8")), || writing("/srv/web", json!({})));
    let claiming = json!({"volumes": [{"name": "a", "persistentVolumeClaim": {"claimName": "files"}}]});
    let running = cluster()
        .pod("web-5d8-a", set, "cp-1", data())
        .pod("web-5d8-b", set, "cp-2", data())
        .owned(ReplicaSet, "web-5d8", Some(("Deployment", "web")), data())
        .owned(ReplicaSet, "web-old", Some(("Deployment", "web")), selecting(HOSTNAME_LABEL, "w-1"))
        .with(Deployment, "web", data())
        .pod("debug", None, "w-1", json!({}))
        .pod("pg-1", Some(("Postgres", "pg")), "cp-2", claiming)
        .volume("files", Some("files"), "hostPath", ("", ""));
    assert_eq!(
        running.tied(),
        ["Deployment web (cp-1, cp-2); PersistentVolume files (cp-2); Postgres pg (cp-2)", "Pod debug (w-1)"]
    );
}

#[test]
fn the_planned_nodes_count_with_their_taints_and_labels() {
    let alone = || Cluster { nodes: cluster().nodes[..2].into(), ..cluster() }.taints("cp", json!([]));
    let untainted = || alone().with(Deployment, "web", json!({}));
    let tainted = |pools| untainted().planning(Registration::kubeadms_default(), pools).tied();
    assert_eq!(untainted().tied(), ["", ""]);
    assert_eq!(tainted(vec![]), ["Deployment web (cp-1, cp-2)", ""]);
    assert_eq!(tainted(vec![Pool { is_empty: true, ..Pool::default() }])[0], "Deployment web (cp-1, cp-2)");
    assert_eq!(tainted(vec![Pool::default()]), ["", ""]);

    let labelled =
        |start| cluster().label(start, "edge", "yes").with(Deployment, "ingress", selecting("edge", "yes"));
    assert_eq!(labelled("cp").tied(), ["", ""]);
    assert_eq!(labelled("cp-2").tied(), ["Deployment ingress (cp-2)", ""]);
    assert_eq!(
        labelled("cp").planning(Registration::default(), vec![]).tied()[0],
        "Deployment ingress (cp-1, cp-2)"
    );
    assert_eq!(labelled("w").tied(), ["", "Deployment ingress (none)"]);
    let registration = Registration { labels: [("edge".into(), "yes".into())].into(), taints: vec![] };
    let pool = Pool { registration, is_empty: true };
    assert_eq!(labelled("w").planning(Registration::default(), vec![pool]).tied(), ["", ""]);
}

#[test]
fn a_few_workers_stand_for_all_that_are_alike() {
    let avoiding = |names: &[&str]| {
        let spec = json!({"affinity": requiring(term(HOSTNAME_LABEL, "NotIn", names))});
        cluster().pod("web-1", Some(("ReplicaSet", "web")), "cp-1", spec).tied()[0].clone()
    };
    assert_eq!(avoiding(&["w-1", "w-2"]), "");
    assert_eq!(avoiding(&["w-1", "w-2", "w-3"]), "ReplicaSet web (cp-1)");
    let sized = cluster().label("w-1", "cores", "2").label("w-2", "cores", "4").label("w-3", "cores", "8");
    let spec = json!({"affinity": requiring(term("cores", "Gt", &["6"]))});
    assert_eq!(sized.pod("big-1", Some(("ReplicaSet", "big")), "cp-1", spec).tied()[0], "");
}

#[test]
fn the_list_is_bounded() {
    let many =
        (0..2500).fold(cluster(), |all, number| all.pod(&format!("p{number}"), None, "w-1", json!({})));
    let outcome = many.pod("last", None, "cp-1", json!({})).outcome();
    let sizes = Vec::from_iter(outcome.ties.values().map(|ties| (ties.kept.len(), ties.is_cut_short)));
    assert_eq!(sizes, [(1, false), (2000, true)]);
}

#[test]
fn a_label_is_carried_if_all_have_it_and_a_workload_selects_it() {
    let preferred = json!([{"weight": 1, "preference": term("preferred", "Exists", &[])}]);
    let preferring =
        json!({"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}});
    let mut all =
        cluster().label("cp", "idle", "1").label("cp", "preferred", "1").with(Job, "soft", preferring);
    for key in [
        "edge",
        "disk",
        "kubernetes.io/role",
        "node-role.kubernetes.io/master",
        "feature.node.kubernetes.io/x",
        ZONE,
    ] {
        all = all.label("cp", key, "1").with(Deployment, "web", selecting(key, "1"));
    }
    let all = all.label("cp-1", "one", "1").with(Job, "one", selecting("one", "1"));
    let all = all.volume("data", None, "local", ("disk", "1"));
    let carried = all.outcome().carried();
    assert_eq!(
        text::list(carried.labels.keys()),
        format!("edge, node-role.kubernetes.io/master, preferred, {ZONE}")
    );
    let named = all.differences(&carried);
    for words in [
        "label disk: disk=1 > - (the Deployment shop/web selects it; a local volume finds its host by it",
        "label kubernetes.io/role: kubernetes.io/role=1 > - (the Deployment shop/web selects it; only an administrator may set it",
        "label one: one=1 > - (the Job shop/one selects it; not every control plane has it",
        "labels: idle=1 > - (no workload selects",
    ] {
        assert!(named.contains(words), "{words} in {named}");
    }
    assert_eq!(named.lines().count(), 4, "{named}");
}

#[test]
fn a_kubelet_is_given_no_label_that_would_stop_it() {
    for (key, route) in [
        ("edge", Some(Route::Kubelet)),
        ("example.com/kubernetes.io", Some(Route::Kubelet)),
        ("notkubernetes.io/a", Some(Route::Kubelet)),
        ("a.node.kubernetes.io/b", Some(Route::Kubelet)),
        ("node-role.kubernetes.io/ingress", Some(Route::Machine)),
        ("team.node-restriction.kubernetes.io/pci", Some(Route::Machine)),
        ("a.node-role.kubernetes.io/ingress", None),
        ("storage.k8s.io/tier", None),
    ] {
        assert_eq!(Route::of(key), route, "{key}");
    }
}

#[test]
fn the_taints_that_all_have_are_carried_and_a_difference_is_named() {
    let taint = |key: &str| json!({"key": key, "value": "", "effect": "NoSchedule"});
    let own = cluster().taints("cp", json!([taint("infra"), taint("node.kubernetes.io/unschedulable")]));
    assert_eq!(text::list(own.outcome().carried().lasting_taints()), "infra:NoSchedule");

    let mixed = cluster().taints("cp-2", json!([]));
    assert_eq!(mixed.outcome().carried().taints, []);
    let named = mixed.differences(&Registration::default());
    assert!(
        named.starts_with(&format!("the list of taints of cp-1: {CONTROL_PLANE}:NoSchedule > none")),
        "{named}"
    );

    let balanced =
        cluster().each("cp", |node| _ = node.metadata.labels.as_mut().unwrap().remove(NO_BALANCER_LABEL));
    assert!(balanced.differences(&Registration::kubeadms_default()).contains("a LoadBalancer Service"));
}
