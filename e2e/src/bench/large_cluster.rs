//! `check --template` in a cluster of the largest size that Kubernetes supports, beside `kubectl get nodes,pods -A`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clients::etcd::Connection;
use clients::kube::{Client, Request, Resource, items, uid_of};
use serde_json::{Value, json};

use super::switch::table;
use super::usage::{MB, watching, with_peak};
use super::{Samples, filler, seconds};
use crate::cluster::{Layout, Legacy, Settings};
use crate::network::{self, Lab};
use crate::{kubelet, loopback, wait};

const PODS_PER_NODE: usize = 30;
/// Each has one ReplicaSet, and as many pods as a Node.
const APP: &str = "app-000000";
const NODE: &str = "node-000000";
const POD: &str = "pod-0000000";
const TEMPLATE: &str = "/run/prod.yaml";
const START_TIME: Duration = Duration::from_secs(600);

pub async fn measure(nodes: usize, runs: usize) -> Result<String> {
    // The lab's pod network has ranges for only 256 Nodes.
    let settings = Settings { cluster_patch: json!({"networking": {"podSubnet": null}}), ..filler::roomy() };
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), settings).await?;
    let (node, api) = (&legacy.control_planes[0], legacy.api()?);
    let (etcd, pods) = (legacy.etcd_at(node).await?, nodes * PODS_PER_NODE);
    let template =
        node.run(&["etcd-handoff", "generate", "template", "prod", "--infrastructure=Lab"]).await?;
    node.write(TEMPLATE, template.ok()?.stdout)?;

    let account = Resource::new("v1", "serviceaccounts").within("default").named("default");
    wait::until_true("a service account", async || Ok(api.get(&account).await?.is_some())).await?;
    let stop = async |program: &str| {
        node.withhold(program)?;
        node.signal(&[program], nix::sys::signal::Signal::SIGKILL).await
    };
    // No kubelet renews these Nodes, so the controllers would evict every pod.
    stop("kube-controller-manager").await?;
    stop("kube-scheduler").await?;
    let originals = Originals::create(&api, &etcd).await?;
    // The API server reads them far quicker at its start than from a watch.
    stop("kube-apiserver").await?;
    originals.multiply(&etcd, nodes).await?;
    eprintln!("lab: etcd has {pods} pods");
    node.release("kube-apiserver")?;
    wait::within(START_TIME, "the API server's caches", async || {
        tokio::time::sleep(Duration::from_secs(1)).await;
        loopback::is_ready(&api).await?;
        let none = [("resourceVersion", "0"), ("fieldSelector", "spec.nodeName=none")];
        api.send(Request::get(&Resource::new("v1", "pods")).query(&none)).await
    })
    .await?;
    eprintln!("lab: the API server serves them");

    let (writer, mut results) = (legacy.etcd_writer(&[])?, Vec::new());
    for _ in 0..runs {
        let ((ran, largest), own) =
            watching(node, with_peak(node, &["check", "--template", TEMPLATE])).await?;
        let named = Vec::from_iter(items(&ran.json()["workloads"]).iter().map(|it| it["name"].clone()));
        ensure!(named == ["zz-last"], "the plan must name the last pod, and no other: {named:?}");
        results.push((ran.took, own, largest));
    }
    let (stall, started) = (writer.stop()?.longest_stall(), Instant::now());
    let mut kubectl =
        node.command(&["kubectl", "--kubeconfig=/etc/kubernetes/admin.conf", "get", "nodes,pods", "-A"])?;
    let listed = tokio::task::spawn_blocking(move || crate::process::output_of(&mut kubectl)).await??;
    let (kubectl, check) = (started.elapsed(), Samples::seconds(&results, |run| run.0));
    ensure!(listed.lines().count() > nodes + pods, "kubectl has not listed everything");

    let rows = [
        ("`check --template`", [check.show(2, "s")], ""),
        ("`kubectl get nodes,pods -A`, one run", [seconds(kubectl)], ""),
        ("The first ÷ the second", [format!("{:.2}", check.median() / kubectl.as_secs_f64())], "0.25"),
        ("Peak memory", [Samples::of(&results, |run| run.1).show(1, "MB")], "64 MB"),
        (
            "The same, or that of a kubeadm that it runs",
            [Samples::of(&results, |run| run.2).show(1, "MB")],
            "",
        ),
        ("Longest stall of a write to etcd, in all runs", [seconds(stall)], ""),
    ];
    let (size, database) = (originals.pod.value.len(), etcd.status().await?.db_bytes / MB);
    Ok(format!(
        "{runs} runs with {nodes} Nodes, {nodes} Deployments and {pods} pods of {size} bytes, in {database} MB.\n\n{}",
        table(["Result"], &rows)
    ))
}

/// An object as the API server has stored it.
struct Original {
    key: String,
    value: Vec<u8>,
    uid: String,
}

struct Originals {
    node: Original,
    deployment: Original,
    replica_set: Original,
    pod: Original,
}

impl Originals {
    async fn create(api: &Client, etcd: &Connection) -> Result<Self> {
        let store = async |collection: Resource, directory: &str, object: Value| {
            let (name, status) = (clients::kube::name_of(&object), json!({"status": object["status"]}));
            let uid = uid_of(&api.create(&collection, &object).await?).to_owned();
            if object["status"].is_object() {
                api.patch(&collection.named(name).named("status"), &status).await?;
            }
            let key = format!("/registry/{directory}/{name}");
            let value = etcd.get(key.clone()).await?.context("it is not in etcd")?.value().to_vec();
            anyhow::Ok(Original { key, value, uid })
        };
        let within = |version, plural| Resource::new(version, plural).within("default");
        let (labels, set_name) = (labels(), format!("{APP}-7c5ddbdf54"));
        let template = json!({"metadata": {"labels": labels}, "spec": pod_spec()});
        let spec =
            json!({"replicas": PODS_PER_NODE, "selector": {"matchLabels": labels}, "template": template});
        let owned = |name: &str, kind: &str, owner: &str, uid: &str| {
            let owner =
                json!({"apiVersion": "apps/v1", "kind": kind, "name": owner, "uid": uid, "controller": true});
            json!({"name": name, "labels": labels, "ownerReferences": [owner]})
        };

        let node = store(Resource::new("v1", "nodes"), "minions", node()).await?;
        let deployment = json!({"metadata": {"name": APP}, "spec": spec});
        let deployment = store(within("apps/v1", "deployments"), "deployments/default", deployment).await?;
        let set = json!({"metadata": owned(&set_name, "Deployment", APP, &deployment.uid), "spec": spec});
        let replica_set = store(within("apps/v1", "replicasets"), "replicasets/default", set).await?;

        let (pods, name) = (within("v1", "pods"), format!("{set_name}-{POD}"));
        let metadata = owned(&name, "ReplicaSet", &set_name, &replica_set.uid);
        let mut pod = store(
            pods.clone(),
            "pods/default",
            json!({"metadata": metadata, "spec": pod_spec(), "status": pod_status()}),
        )
        .await?;
        let binding = json!({"metadata": {"name": name}, "target": {"name": NODE}});
        api.create(&pods.named(&name).named("binding"), &binding).await?;
        pod.value = etcd.get(pod.key.clone()).await?.context("it is not in etcd")?.value().to_vec();

        // Only a scan that reaches the end finds this one.
        let last = json!({"nodeName": NODE, "containers": [{"name": "app", "image": "app"}]});
        api.create(&pods, &json!({"metadata": {"name": "zz-last"}, "spec": last})).await?;
        Ok(Self { node, deployment, replica_set, pod })
    }

    /// Writes copies that differ in their numbers. Each name keeps its length, so the protobuf stays valid.
    async fn multiply(&self, etcd: &Connection, nodes: usize) -> Result<()> {
        let numbered = |zeros: &str, number: usize| {
            let digits = number.to_string();
            (zeros.to_owned(), format!("{}{digits}", &zeros[..zeros.len() - digits.len()]))
        };
        let uid = |of: &Original, number: usize| (of.uid.clone(), format!("{}{number:012}", &of.uid[..24]));
        let of_app = |app| vec![numbered(APP, app), uid(&self.deployment, app), uid(&self.replica_set, app)];
        let of_pod = |pod| {
            [
                of_app(pod / PODS_PER_NODE),
                vec![numbered(POD, pod), numbered(NODE, pod % nodes), uid(&self.pod, pod)],
            ]
            .concat()
        };
        self.node.copy(etcd, nodes, |node| vec![numbered(NODE, node), uid(&self.node, node)]).await?;
        self.deployment.copy(etcd, nodes, of_app).await?;
        self.replica_set.copy(etcd, nodes, of_app).await?;
        self.pod.copy(etcd, nodes * PODS_PER_NODE, of_pod).await
    }
}

impl Original {
    /// `changes` gives the same texts for each number, each with what replaces it.
    async fn copy(
        &self,
        etcd: &Connection,
        count: usize,
        changes: impl Fn(usize) -> Vec<(String, String)>,
    ) -> Result<()> {
        let places_of = |(text, _): (String, _)| {
            let windows = self.value.windows(text.len()).enumerate();
            Vec::from_iter(windows.filter(|(_, window)| *window == text.as_bytes()).map(|(at, _)| at))
        };
        let places = Vec::from_iter(changes(0).into_iter().map(places_of));
        let entry = |number| {
            let (mut key, mut value) = (self.key.clone(), self.value.clone());
            for ((old, new), places) in changes(number).into_iter().zip(&places) {
                key = key.replace(&old, &new);
                places.iter().for_each(|at| value[*at..at + new.len()].copy_from_slice(new.as_bytes()));
            }
            (key, value)
        };
        filler::entries(etcd, 0..count, self.value.len(), entry).await
    }
}

fn labels() -> Value {
    json!({"app.kubernetes.io/name": APP, "app.kubernetes.io/part-of": "shop", "app.kubernetes.io/version": "2.14.1", "team": "checkout"})
}

fn node() -> Value {
    let labels = json!({
        "kubernetes.io/hostname": NODE, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64",
        "beta.kubernetes.io/os": "linux", "beta.kubernetes.io/arch": "amd64", "node.kubernetes.io/instance-type": "large",
        "topology.kubernetes.io/region": "north", "topology.kubernetes.io/zone": "north-a", "pool": "general",
    });
    let image = |number| {
        let name = format!("registry.example/shop/service-{number}");
        json!({"names": [format!("{name}@sha256:{}", "a".repeat(64)), format!("{name}:2.14.1")], "sizeBytes": 80_000_000})
    };
    let resources = json!({"cpu": "16", "memory": "64Gi", "ephemeral-storage": "200Gi", "pods": "110"});
    // No machine of the lab has this address, so `check` waits for the kubelets as long as it ever does.
    let addresses = json!([{"type": "InternalIP", "address": network::address(250)}]);
    let status = json!({
        "conditions": kubelet::ready(), "addresses": addresses, "capacity": resources, "allocatable": resources,
        "nodeInfo": {"kubeletVersion": format!("v{}", crate::tools::KUBERNETES)}, "images": Vec::from_iter((0..30).map(image)),
    });
    json!({"metadata": {"name": NODE, "labels": labels}, "spec": {"providerID": format!("lab://{NODE}")}, "status": status})
}

fn pod_spec() -> Value {
    let variable = |number| json!({"name": format!("SERVICE_SETTING_{number}"), "value": "https://backend.shop.svc:8443"});
    let probe = json!({"httpGet": {"path": "/healthz", "port": 8080}});
    let container = json!({
        "name": "app",
        "image": "registry.example/shop/service:2.14.1",
        "args": ["--config=/etc/app/config.yaml", "--log-format=json"],
        "env": Vec::from_iter((0..12).map(variable)),
        "ports": [{"name": "http", "containerPort": 8080}],
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"memory": "512Mi"}},
        "livenessProbe": probe,
        "readinessProbe": probe,
        "volumeMounts": [{"name": "config", "mountPath": "/etc/app"}],
    });
    let volumes = json!([{"name": "config", "configMap": {"name": APP}}]);
    json!({"containers": [container], "volumes": volumes, "nodeSelector": {"kubernetes.io/os": "linux"}})
}

fn pod_status() -> Value {
    let (at, digest) = ("2026-01-01T00:00:00Z", "a".repeat(64));
    let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": at}));
    let container = json!({
        "name": "app", "ready": true, "started": true, "restartCount": 0, "state": {"running": {"startedAt": at}},
        "image": "registry.example/shop/service:2.14.1", "imageID": format!("registry.example/shop/service@sha256:{digest}"),
        "containerID": format!("containerd://{digest}"),
    });
    json!({"phase": "Running", "conditions": conditions, "podIP": "10.244.0.9", "startTime": at, "containerStatuses": [container]})
}
