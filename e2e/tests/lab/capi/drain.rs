//! What keeps a legacy Node from being drained or deleted, on a real API server. The test is the kubelet,
//! the scheduler and the controllers.

use anyhow::{Result, ensure};
use clients::kube::{Client, Resource, name_of, uid_of};
use clients::kubeadm::CONTROL_PLANE_LABEL;
use lab::loopback::{Etcd, EtcdSpec};
use lab::process::Daemon;
use lab::{scratch, wait};
use serde_json::{Value, json};

use super::clusters::{Clusters, MACHINE_ADDRESS, conditions, gate, healthy};
use super::operator::NAME;
use crate::handoff::assert_says;
use crate::real::workloads::{on_host, workload};

const CONTROL_PLANE: &str = "--delete-legacy-nodes";
const WORKERS: &str = "--drain-legacy-workers";

/// A move at full size. The legacy control plane `old` and the legacy worker `old-worker` have the label `legacy`.
struct Moved {
    clusters: Clusters,
    _etcd: Etcd,
}

fn nodes() -> Resource {
    Resource::new("v1", "nodes")
}

fn pods() -> Resource {
    Resource::new("v1", "pods").within("default")
}

pub fn claims() -> Resource {
    Resource::new("v1", "persistentvolumeclaims").within("default")
}

/// A local volume on that Node, and its claim.
pub fn local_volume(name: &str, node: &str) -> [Value; 2] {
    let term =
        json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
    volume(
        name,
        json!({"local": {"path": "/var/tmp"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}),
    )
}

fn volume(name: &str, mut spec: Value) -> [Value; 2] {
    let (size, modes) = (json!({"storage": "1Mi"}), json!(["ReadWriteOnce"]));
    let claim = json!({"volumeName": name, "storageClassName": "", "accessModes": modes, "resources": {"requests": size}});
    (spec["capacity"], spec["accessModes"]) = (size, modes);
    spec["claimRef"] = json!({"namespace": "default", "name": name});
    [("PersistentVolume", spec), ("PersistentVolumeClaim", claim)].map(
        |(kind, spec)| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}),
    )
}

pub async fn create_volume(api: &Client, [volume, claim]: &[Value; 2]) -> Result<()> {
    api.create(&Resource::new("v1", "persistentvolumes"), volume).await?;
    api.create(&claims(), claim).await.map(drop)
}

fn claiming(name: &str) -> Value {
    json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]})
}

impl Moved {
    async fn new() -> Result<Self> {
        let etcd = Etcd::start(EtcdSpec::default()).await?;
        let clusters = Clusters::new(&etcd, "127.0.0.1:1").await?;
        let (management, api) = (&clusters.management, &clusters.workload.client);
        let mut uids = Vec::new();
        for name in ["old", "old-worker", "new-worker"] {
            let mut labels =
                json!({"kubernetes.io/hostname": name, "legacy": name.starts_with("old").to_string()});
            if name == "old" {
                labels[CONTROL_PLANE_LABEL] = json!("");
            }
            let node = json!({"metadata": {"name": name, "labels": labels}, "status": {"conditions": conditions(&["Ready"])}});
            uids.push(uid_of(&api.create(&nodes(), &node).await?).to_owned());
        }
        clusters.create_authorities(&etcd).await?;
        clusters.create_secret(&gate()).await?;
        for name in ["first", "worker"] {
            clusters.create_machine(name).await?;
        }
        let no_control_plane = json!({"metadata": {"labels": {"cluster.x-k8s.io/control-plane": null}}});
        management.patch("machines", "worker", &no_control_plane).await?;
        clusters.set_machine_status("first", healthy()).await?;
        clusters.set_machine_status("worker", json!({"nodeRef": {"name": "new-worker"}})).await?;
        let result = json!({
            "format": 1, "clusterId": "1", "completedAt": "2999-01-01T00:00:00Z", "nodeName": "new",
            "nodeAddress": MACHINE_ADDRESS, "memberId": "2", "removedMembers": [], "snapshots": [],
            "legacyNodes": [{"name": "old", "uid": uids[0], "addresses": []}], "legacyWorkers": [uids[1]],
        });
        clusters.set_config_map("etcd-handoff", "result.json", &result).await?;
        management.open_gate(&[NAME]).await?.ok()?;
        Ok(Self { clusters, _etcd: etcd })
    }

    fn api(&self) -> &Client {
        &self.clusters.workload.client
    }

    /// A running pod whose controller has that kind, and the same name. Without a kind it has no controller.
    async fn run(&self, name: &str, node: &str, kind: &str, mut spec: Value) -> Result<()> {
        let version = if kind == "Runner" { "example.com/v1" } else { "apps/v1" };
        let owner =
            json!({"apiVersion": version, "kind": kind, "name": name, "uid": name, "controller": true});
        let metadata = json!({"name": name, "ownerReferences": (!kind.is_empty()).then_some([owner])});
        spec["containers"] = json!([{"name": "app", "image": "app"}]);
        self.api().create(&pods(), &json!({"metadata": metadata, "spec": spec})).await?;
        if spec["nodeName"].is_null() {
            let binding = json!({"metadata": {"name": name}, "target": {"name": node}});
            self.api().create(&pods().named(name).named("binding"), &binding).await?;
        }
        self.set_phase(name, "Running").await
    }

    async fn set_phase(&self, pod: &str, phase: &str) -> Result<()> {
        self.api()
            .patch(&pods().named(pod).named("status"), &json!({"status": {"phase": phase}}))
            .await
            .map(drop)
    }

    async fn remove(&self, pod: &str) -> Result<()> {
        self.api().delete_with(&pods().named(pod), &json!({"gracePeriodSeconds": 0})).await.map(drop)
    }

    /// The Nodes that are cordoned, and the pods that were evicted.
    async fn touched(&self) -> Result<Vec<String>> {
        let all = [self.api().list(&nodes(), &[]).await?, self.api().list(&pods(), &[]).await?].concat();
        let is_touched = |it: &&Value| {
            it["spec"]["unschedulable"] == true || it["metadata"]["deletionTimestamp"].is_string()
        };
        Ok(all.iter().filter(is_touched).map(|it| name_of(it).into()).collect())
    }

    async fn has_node(&self, name: &str) -> Result<bool> {
        Ok(self.api().get(&nodes().named(name)).await?.is_some())
    }

    /// Gives what it has printed on standard error.
    async fn drain(&self, flags: &[&str], status: i32) -> Result<String> {
        let arguments = [&["open-gate", NAME, "--timeout=1s"], flags].concat();
        Ok(self.clusters.management.handoff_in_words(&arguments).await?.exited(status)?.stderr)
    }

    fn start_waiting(&self) -> Result<Daemon> {
        let command = self.clusters.management.open_gate_command(&[NAME, "--wait", CONTROL_PLANE])?;
        Daemon::start(command, &scratch::logs()?.join("open-gate.log"))
    }

    async fn event(&self, words: &str) -> Result<()> {
        wait::until("an Event", async || {
            let events = self.clusters.management.events().await?;
            ensure!(events.iter().any(|event| event.contains(words)), "no {words:?} in {events:#?}");
            Ok(())
        })
        .await
    }

    async fn next_step(&self) -> Result<String> {
        let status = self.clusters.management.handoff(&["status", "--cluster", NAME]).await?.ok()?;
        Ok(status.json()["nextStep"].as_str().unwrap_or_default().into())
    }
}

#[tokio::test]
async fn no_drain_strands_a_pod_unless_that_is_waived() -> Result<()> {
    let moved = Moved::new().await?;
    let (api, on_legacy) = (moved.api(), json!({"nodeSelector": {"legacy": "true"}}));
    create_volume(api, &local_volume("data", "old")).await?;
    let pinned = json!({"nodeName": "old", "containers": [{"name": "app", "image": "app"}]});
    let labels = json!({"run": "pinned"});
    let set = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pinned}});
    let sets = Resource::new("apps/v1", "replicasets").within("default");
    api.create(&sets, &json!({"metadata": {"name": "pinned"}, "spec": set})).await?;
    for (name, node, kind, spec) in [
        ("db", "old", "StatefulSet", claiming("data")),
        ("ingress", "old", "ReplicaSet", json!({"nodeSelector": {"kubernetes.io/hostname": "old"}})),
        ("pinned", "old", "ReplicaSet", pinned.clone()),
        ("placed", "old", "Runner", pinned),
        ("bare", "old", "", json!({})),
        ("cache", "old-worker", "ReplicaSet", on_legacy.clone()),
        ("scratch", "old", "Runner", json!({"volumes": [{"name": "tmp", "emptyDir": {}}]})),
        ("agent", "old", "DaemonSet", on_legacy.clone()),
        ("finished", "old", "", json!({})),
    ] {
        moved.run(name, node, kind, spec).await?;
    }
    moved.set_phase("finished", "Succeeded").await?;

    let keepers = [
        "old stays on as a worker, for ",
        "default/db on old (no remaining Node has its volume data)",
        "default/ingress on old (no remaining Node fits its nodeSelector kubernetes.io/hostname=old)",
        "default/pinned on old (its controller sets nodeName to old)",
        "default/placed on old (its controller sets nodeName to old)",
        "default/bare on old (no controller would replace it)",
    ];
    for dry_run in [&["--dry-run"][..], &[]] {
        assert_says(&moved.drain(&[&[CONTROL_PLANE], dry_run].concat(), 0).await?, &keepers);
        assert_says(
            &moved.drain(&[&[WORKERS], dry_run].concat(), 3).await?,
            &["refused (stranded-pod): a drain would strand 1 pod: default/cache on old-worker"],
        );
    }
    moved.drain(&[CONTROL_PLANE, "--wait"], 0).await?;
    moved.event(keepers[1]).await?;
    assert_says(&moved.next_step().await?, &keepers);
    let old = api.get(&nodes().named("old")).await?.unwrap_or_default();
    assert!(moved.touched().await?.is_empty() && old["metadata"]["labels"][CONTROL_PLANE_LABEL].is_null());

    for pod in ["db", "ingress", "pinned", "placed", "bare"] {
        moved.remove(pod).await?;
    }
    let cron_jobs = Resource::new("batch/v1", "cronjobs").within("default");
    api.create(&cron_jobs, &workload("CronJob", "backup", on_host("old"))).await?;
    let idle = [
        "the CronJob default/backup (no remaining",
        "the PersistentVolume data (the claim default/data is bound",
    ];
    assert_says(&moved.drain(&[CONTROL_PLANE], 0).await?, &idle);
    let status = ["status", "--cluster", NAME];
    let management = &moved.clusters.management;
    assert_says(
        &management.handoff(&status).await?.ok()?.json()["legacyControlPlanes"][0]["keptBy"].to_string(),
        &idle,
    );
    assert_says(
        &management.handoff_in_words(&status).await?.ok()?.stdout,
        &[" kept ", "for the CronJob default/backup"],
    );
    api.delete(&cron_jobs.named("backup"), None).await?;
    api.delete(&claims().named("data"), None).await?;

    let mut waiting = moved.start_waiting()?;
    wait::until_true("the eviction", async || Ok(moved.touched().await? == ["old", "scratch"])).await?;
    moved.remove("scratch").await?;
    wait::until_true("open-gate to end", async || Ok(!waiting.is_running())).await?;
    assert!(!moved.has_node("old").await?);

    let waived = [WORKERS, "--skip-check=stranded-pod"];
    assert_says(
        &moved.drain(&waived, 1).await?,
        &["skipping the check stranded-pod", "default/cache (terminating)"],
    );
    moved.remove("cache").await?;
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "cache", "uid": "cache", "controller": true});
    let mut successor =
        json!({"metadata": {"name": "cache-2", "ownerReferences": [owner]}, "spec": on_legacy});
    successor["spec"]["containers"] = json!([{"name": "app", "image": "app"}]);
    api.create(&pods(), &successor).await?;
    moved.drain(&waived, 0).await?;
    assert_says(&moved.next_step().await?, &["no Node can run default/cache-2", "nodeSelector legacy=true"]);
    moved.remove("cache-2").await?;
    assert_says(&moved.next_step().await?, &["`etcd-handoff decommission --cluster"]);
    api.create(&nodes(), &json!({"metadata": {"name": "old"}})).await?;
    assert_says(&moved.next_step().await?, &["the kubelet of old has registered its Node again"]);
    Ok(())
}

#[tokio::test]
async fn a_successor_that_tolerates_the_cordon_is_not_evicted_for_ever() -> Result<()> {
    let (moved, tolerant) = (Moved::new().await?, json!({"tolerations": [{"operator": "Exists"}]}));
    moved.run("operator", "old", "Runner", tolerant.clone()).await?;
    let mut waiting = moved.start_waiting()?;
    wait::until_true("the eviction", async || Ok(moved.touched().await? == ["old", "operator"])).await?;

    let first = moved.api().get(&pods().named("operator")).await?.unwrap_or_default();
    let metadata = json!({"name": "successor", "ownerReferences": first["metadata"]["ownerReferences"]});
    let spec = json!({"containers": first["spec"]["containers"], "tolerations": tolerant["tolerations"]});
    moved.api().create(&pods(), &json!({"metadata": metadata, "spec": spec})).await?;
    let binding = json!({"metadata": {"name": "successor"}, "target": {"name": "old"}});
    moved.api().create(&pods().named("successor").named("binding"), &binding).await?;
    moved.remove("operator").await?;
    wait::until_true("open-gate to end", async || Ok(!waiting.is_running())).await?;
    assert!(!moved.has_node("old").await? && moved.touched().await?.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_node_stays_until_its_pods_have_ended_and_its_volumes_are_detached() -> Result<()> {
    let moved = Moved::new().await?;
    let (api, status) = (moved.api(), nodes().named("old").named("status"));
    for (name, kind) in [("db", "StatefulSet"), ("agent", "DaemonSet")] {
        create_volume(api, &volume(name, json!({"csi": {"driver": "disk", "volumeHandle": name}}))).await?;
        moved.run(name, "old", kind, claiming(name)).await?;
    }
    let attached =
        ["agent", "db"].map(|it| json!({"name": format!("kubernetes.io/csi/disk^{it}"), "devicePath": ""}));
    let cut_off = json!([{"type": "Ready", "status": "Unknown"}]);
    api.patch(&status, &json!({"status": {"conditions": cut_off, "volumesAttached": attached}})).await?;
    let attachments = Resource::new("storage.k8s.io/v1", "volumeattachments");
    let spec = json!({"attacher": "disk", "nodeName": "old", "source": {"persistentVolumeName": "db"}});
    api.create(&attachments, &json!({"metadata": {"name": "db"}, "spec": spec})).await?;
    api.patch(&attachments.named("db").named("status"), &json!({"status": {"attached": true}})).await?;

    assert_says(
        &moved.drain(&[CONTROL_PLANE], 1).await?,
        &[
            "default/db (terminating); old is not Ready",
            "kubectl taint node old node.kubernetes.io/out-of-service",
        ],
    );
    moved.remove("db").await?;
    assert_says(
        &moved.drain(&[CONTROL_PLANE], 1).await?,
        &["volumes to detach from old: db, kubernetes.io/csi/disk^db;"],
    );

    api.patch(&status, &json!({"status": {"volumesAttached": [attached[0]]}})).await?;
    let mut waiting = moved.start_waiting()?;
    moved.event("Waiting: The drain waits for volumes to detach from old: db;").await?;
    assert!(moved.has_node("old").await?);
    api.delete(&attachments.named("db"), None).await?;
    wait::until_true("open-gate to end", async || Ok(!waiting.is_running())).await?;
    assert!(!moved.has_node("old").await?);
    Ok(())
}
