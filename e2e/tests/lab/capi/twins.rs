//! Twins between two real API servers, with the test in the place of the controllers and of the machines.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use clients::kube::{items, name_of, uid_of};
use lab::capi::ApiVersion;
use lab::loopback::{Etcd, EtcdSpec};
use serde_json::{Value, json};

use super::clusters::{Clusters, MACHINE_ADDRESS, closed_for, conditions, gate, healthy};
use super::operator::{CONTROL_PLANES, NAME};

const WAIT: [&str; 3] = [NAME, "--wait", "--timeout=20s"];
const RETRY: [&str; 3] = [NAME, "--retry", "--timeout=20s"];
const CONTROL_PLANE: &str = "prod-control-plane";
const CONFIGS: &str = "kubeadmconfigs.bootstrap";
const INFRASTRUCTURE: &str = "devmachines.infrastructure";
const BOOTSTRAP_DATA: &str = "the CAs' keys";
const CLEANUP_HOOK: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/kcp-cleanup";
const CONFIGURATION: &str = "controlplane.cluster.x-k8s.io/kubeadm-cluster-configuration";

pub struct Stage {
    pub clusters: Clusters,
    pub etcd: Etcd,
    attempt: u32,
}

#[tokio::test]
async fn twins_are_made_retried_and_released_in_v1beta2() -> Result<()> {
    whole_move(ApiVersion::V1beta2).await
}

#[tokio::test]
async fn twins_are_made_retried_and_released_in_v1beta1() -> Result<()> {
    whole_move(ApiVersion::V1beta1).await
}

async fn whole_move(version: ApiVersion) -> Result<()> {
    let mut stage = Stage::new(version).await?;
    stage.create_first("first").await?;
    stage.report(&["first"], json!([])).await?;
    a_control_plane_that_cannot_have_twins_gets_none(&stage).await?;
    let twin = a_twin_is_completed_after_a_crash_at_each_step(&mut stage).await?;
    is_made_like_the_first(&stage, &twin).await?;
    a_failed_twin_is_named_and_replaced_alone(&stage, &twin).await?;
    after_an_abort_every_machine_is_replaced(&stage).await?;
    stage.attempt += 1;
    the_gate_opens_for_all_three_and_a_dead_one_is_released(&stage).await
}

async fn a_control_plane_that_cannot_have_twins_gets_none(stage: &Stage) -> Result<()> {
    let config = |members: u8, name: &str| {
        let hook =
            format!("etcd-handoff prekubeadm --members {members} {}", stage.etcd.members[0].client_url);
        json!({"preKubeadmCommands": [hook], "initConfiguration": {"nodeRegistration": {"name": name}}})
    };
    let set = async |replicas: u8, config: Value| {
        let spec = json!({"spec": {"replicas": replicas, "kubeadmConfigSpec": config}});
        stage.clusters.management.patch(CONTROL_PLANES, CONTROL_PLANE, &spec).await
    };
    let own_name = "{{ local_hostname }}";
    for (replicas, members, name, refusal) in [
        (1, 3, own_name, "too-few-replicas"),
        (3, 2, own_name, "member-count"),
        (3, 3, "cp-1", "literal-identity"),
    ] {
        set(replicas, config(members, name)).await?;
        assert_eq!(stage.clusters.refusals(&WAIT).await?, [refusal]);
    }
    set(3, config(3, own_name)).await?;
    let plain = stage.clusters.management.open_gate(&[NAME]).await?.exited(3)?;
    assert_eq!(plain.json()["progress"]["placesWanted"], 3, "{plain}");
    assert!(stage.clusters.is_protected("first").await?);
    assert_eq!(stage.twin_parts().await?.map(|names| names.len()), [0; 4]);
    Ok(())
}

async fn a_twin_is_completed_after_a_crash_at_each_step(stage: &mut Stage) -> Result<String> {
    // The first of these twins is left half made, and its handoff is aborted.
    for point in ["create-twin-config", "create-twin-infrastructure"] {
        stage.clusters.kill_after(point, &WAIT).await?;
    }
    stage.attempt += 1;
    stage.report(&["first"], json!([])).await?;
    for (point, parts) in [
        ("discard-twin-part", [1, 1, 0, 0]),
        ("discard-twin-part", [1, 0, 0, 0]),
        ("create-twin-config", [1, 0, 0, 0]),
        ("create-twin-secret", [1, 1, 0, 0]),
        ("create-twin-infrastructure", [1, 1, 1, 0]),
        ("create-twin-machine", [1, 1, 1, 1]),
    ] {
        let killed =
            stage.clusters.management.kill_open_gate_after(point, &[NAME, "--wait", "--verbose"]).await?;
        assert!(!killed.stderr.contains(&BASE64_STANDARD.encode(BOOTSTRAP_DATA)), "{killed}");
        assert_eq!(stage.twin_parts().await?.map(|names| names.len()), parts, "after {point}");
    }
    let parts = stage.twin_parts().await?;
    let booting = stage.clusters.management.open_gate(&[NAME, "--wait", "--timeout=0s"]).await?.exited(3)?;
    let twin = parts[0][0].clone();
    assert!(booting.stderr.contains(&format!("the Machine {twin} has not reported yet")), "{booting}");
    assert_eq!(stage.twin_parts().await?, [[twin.as_str()]; 4]);
    Ok(twin)
}

async fn is_made_like_the_first(stage: &Stage, twin: &str) -> Result<()> {
    let (clusters, management) = (&stage.clusters, &stage.clusters.management);
    let control_plane = management.get(CONTROL_PLANES, CONTROL_PLANE).await?;
    let (config, secret) = (management.get(CONFIGS, twin).await?, management.get("secrets", twin).await?);
    let (infrastructure, machine) =
        (management.get(INFRASTRUCTURE, twin).await?, management.get("machines", twin).await?);
    for (object, owner, is_controller) in [
        (&config, &control_plane, false),
        (&secret, &config, true),
        (&infrastructure, &control_plane, false),
        (&machine, &control_plane, true),
    ] {
        let (metadata, kind) = (&object["metadata"], &object["kind"]);
        let [reference] = items(&metadata["ownerReferences"]) else { panic!("{metadata}") };
        assert_eq!(
            (&reference["uid"], reference["controller"] == true),
            (&json!(uid_of(owner)), is_controller),
            "{kind}"
        );
        assert_eq!(metadata["labels"]["etcd-handoff/place"], "2", "{kind}");
        assert_eq!(metadata["labels"]["cluster.x-k8s.io/cluster-name"], NAME, "{kind}");
        assert_eq!(metadata["labels"]["team"] == "core", kind != "Secret", "{kind}");
        assert_eq!(metadata["managedFields"][0]["manager"], "etcd-handoff", "{kind}");
    }
    assert_eq!(config["spec"], management.get(CONFIGS, "first").await?["spec"]);
    assert_eq!(secret["data"], management.get("secrets", "first").await?["data"]);
    assert_eq!(secret["type"], "cluster.x-k8s.io/secret");
    assert_eq!(infrastructure["spec"]["backend"]["docker"]["customImage"], "node");
    let cloned = json!({
        "cluster.x-k8s.io/cloned-from-groupkind": "DevMachineTemplate.infrastructure.cluster.x-k8s.io",
        "cluster.x-k8s.io/cloned-from-name": CONTROL_PLANE,
    });
    assert_eq!(infrastructure["metadata"]["annotations"], cloned);
    let spec = json!({
        "bootstrap": {"configRef": clusters.management.reference("bootstrap", "KubeadmConfig", twin), "dataSecretName": twin},
        "clusterName": NAME,
        "failureDomain": "b",
        "infrastructureRef": clusters.management.reference("infrastructure", "DevMachine", twin),
        "version": "v1.34.3",
    });
    assert_eq!(machine["spec"], spec);
    assert_eq!(machine["metadata"]["annotations"][CONFIGURATION], "{}");
    assert!(clusters.is_protected(twin).await?);
    Ok(())
}

async fn a_failed_twin_is_named_and_replaced_alone(stage: &Stage, twin: &str) -> Result<()> {
    let Stage { clusters, etcd, .. } = stage;
    stage.adopt(twin).await?;
    let failure = json!({"format": 2, "name": twin, "address": null, "cause": "its disk is full", "at": "2026-01-01T00:00:00Z"});
    stage.report(&["first"], json!([failure])).await?;
    let named = clusters.management.open_gate(&[NAME]).await?.exited(3)?;
    assert_eq!(named.refusals(), ["machine-failed"]);
    assert!(named.stderr.contains(&format!("{twin} has failed: its disk is full")), "{named}");

    for point in ["close-admission", "delete-machine", "release-machine", "skip-cleanup"] {
        clusters.kill_after(point, &RETRY).await?;
        assert_eq!(closed_for(etcd).await?, twin, "after {point}");
    }
    // With the hook back, the Machine stays until the next run has seen it.
    stage.adopt(twin).await?;
    tokio::try_join!(clusters.kill_after("machine-gone", &RETRY), stage.tear_down(twin))?;
    clusters.management.open_gate(&RETRY).await?.ok()?;
    assert!(closed_for(etcd).await?.is_null());
    assert!(clusters.is_protected("first").await? && !clusters.is_deleting("first").await?);
    Ok(())
}

async fn after_an_abort_every_machine_is_replaced(stage: &Stage) -> Result<()> {
    let Stage { clusters, etcd, .. } = stage;
    let twins = stage.grow("first").await?;
    assert_eq!(clusters.refusals(&RETRY).await?, ["still-a-member"]);

    etcd.etcdctl(0, &["del", "/etcd-handoff/record"]).await?.ok()?;
    clusters
        .workload
        .kubectl(&["delete", "configmap", "etcd-handoff-progress", "-n=kube-system"], "")
        .await?
        .ok()?;
    for point in ["close-admission", "delete-machine", "skip-cleanup", "skip-cleanup:2"] {
        clusters.kill_after(point, &RETRY).await?;
        assert_eq!(closed_for(etcd).await?, "first", "after {point}");
        assert!(!clusters.is_deleting("first").await?, "after {point}");
    }
    stage.tear_down(&twins[0]).await?;
    stage.adopt(&twins[1]).await?;
    let tear_down = async { stage.tear_down(&twins[1]).await.and(stage.tear_down("first").await) };
    let (retried, ()) = tokio::try_join!(clusters.management.open_gate(&RETRY), tear_down)?;
    assert_eq!(retried.ok()?.json()["deletedMachines"], json!(["first", twins[1]]));
    assert!(closed_for(etcd).await?.is_null());
    Ok(())
}

async fn the_gate_opens_for_all_three_and_a_dead_one_is_released(stage: &Stage) -> Result<()> {
    let clusters = &stage.clusters;
    stage.create_first("anew").await?;
    let [second, dead] = stage.grow("anew").await?;
    stage.complete(["anew", &second, "stranger"]).await?;
    assert_eq!(clusters.refusals(&WAIT).await?, ["other-machine"]);
    stage.complete(["anew", &second, &dead]).await?;
    assert_eq!(clusters.refusals(&RETRY).await?, ["handoff-complete"]);
    let opened = clusters.management.open_gate(&[NAME]).await?.ok()?.json();
    assert_eq!((&opened["gate"], items(&opened["result"]["machines"]).len()), (&json!("open"), 3));
    assert!(clusters.is_protected(&dead).await?);

    for name in ["anew", &second] {
        clusters.set_machine_status(name, healthy()).await?;
    }
    clusters.kill_after("release-machine", &WAIT).await?;
    assert_eq!(clusters.refusals(&[NAME, "--wait", "--timeout=0s"]).await?, ["not-full-size"]);
    for name in ["anew", &second, &dead] {
        assert!(!clusters.is_protected(name).await?, "{name}");
    }
    Ok(())
}

impl Stage {
    pub async fn new(version: ApiVersion) -> Result<Self> {
        let etcd = Etcd::start(EtcdSpec::default()).await?;
        let clusters = Clusters::of(version, &etcd, &etcd.members[0].client_url).await?;
        clusters.create_authorities(&etcd).await?;
        clusters.create_secret(&gate()).await?;
        let stage = Self { clusters, etcd, attempt: 1 };
        let (management, fit) = (&stage.clusters.management, json!({"controlPlane": true}));
        let domains = match version {
            ApiVersion::V1beta1 => json!({"a": fit, "b": fit}),
            ApiVersion::V1beta2 => json!(["a", "b"].map(|name| json!({"name": name, "controlPlane": true}))),
        };
        management.patch("clusters", "prod/status", &json!({"status": {"failureDomains": domains}})).await?;
        let labelled = json!({"spec": {"machineTemplate": {"metadata": {"labels": {"team": "core"}}}}});
        management.patch(CONTROL_PLANES, CONTROL_PLANE, &labelled).await?;
        let spec = json!({"template": {"spec": {"backend": {"docker": {"customImage": "node"}}}}});
        stage.create("infrastructure", "DevMachineTemplate", CONTROL_PLANE, &spec).await?;
        Ok(stage)
    }

    async fn create(&self, group: &str, kind: &str, name: &str, spec: &Value) -> Result<()> {
        let management = &self.clusters.management;
        let labels = json!({"cluster.x-k8s.io/cluster-name": NAME, "cluster.x-k8s.io/control-plane": ""});
        let object = json!({
            "apiVersion": format!("{group}.cluster.x-k8s.io/{}", management.version), "kind": kind,
            "metadata": {"name": name, "labels": labels}, "spec": spec,
        });
        let collection = management.resource(&format!("{}s.{group}", kind.to_lowercase()));
        management.client.create(&collection, &object).await.map(drop)
    }

    /// As KubeadmControlPlane and the bootstrap provider do.
    pub async fn create_first(&self, name: &str) -> Result<()> {
        let clusters = &self.clusters;
        self.create("bootstrap", "KubeadmConfig", name, &json!({"preKubeadmCommands": [name]})).await?;
        let data = json!({"value": BOOTSTRAP_DATA, "format": "cloud-config"});
        clusters.create_secret(&json!({"metadata": {"name": name}, "stringData": data})).await?;
        clusters.create_machine(name).await?;
        let more =
            json!({"metadata": {"annotations": {CONFIGURATION: "{}"}}, "spec": {"failureDomain": "a"}});
        clusters.management.patch("machines", name, &more).await?;
        self.adopt(name).await
    }

    /// As KubeadmControlPlane does with any Machine that it owns.
    pub async fn adopt(&self, name: &str) -> Result<()> {
        let management = &self.clusters.management;
        let metadata = json!({"annotations": {CLEANUP_HOOK: ""}, "finalizers": ["machine.cluster.x-k8s.io"]});
        management.patch("machines", name, &json!({"metadata": metadata})).await?;
        let up_to_date = json!({"conditions": conditions(&["UpToDate"])});
        let status = if management.version == ApiVersion::V1beta1 {
            json!({"v1beta2": up_to_date})
        } else {
            up_to_date
        };
        self.clusters.set_machine_status(name, status).await
    }

    /// The Machine's objects go with it.
    pub async fn tear_down(&self, name: &str) -> Result<()> {
        let management = &self.clusters.management;
        for collection in [CONFIGS, "secrets", INFRASTRUCTURE] {
            management.client.delete(&management.resource(collection).named(name), None).await?;
        }
        self.clusters.tear_down(name).await
    }

    /// From one verified machine to three. Gives the twins.
    async fn grow(&self, first: &str) -> Result<[String; 2]> {
        let mut twins = [String::new(), String::new()];
        for index in 0..2 {
            self.report(&[first, &twins[0]][..=index], json!([])).await?;
            for point in ["create-twin-config", "create-twin-machine"] {
                self.clusters.kill_after(point, &WAIT).await?;
            }
            let [.., machines] = self.twin_parts().await?;
            twins[index] =
                machines.into_iter().find(|name| !twins.contains(name)).context("no twin was made")?;
            self.adopt(&twins[index]).await?;
        }
        self.report(&[first, &twins[0], &twins[1]], json!([])).await?;
        Ok(twins)
    }

    /// The names of the twins' KubeadmConfigs, Secrets, DevMachines and Machines.
    async fn twin_parts(&self) -> Result<[Vec<String>; 4]> {
        let mut parts = <[Vec<String>; 4]>::default();
        for (names, collection) in parts.iter_mut().zip([CONFIGS, "secrets", INFRASTRUCTURE, "machines"]) {
            let all = self.clusters.management.list(collection).await?;
            let twins = all.iter().filter(|it| it["metadata"]["labels"]["etcd-handoff/place"].is_string());
            names.extend(twins.map(|it| name_of(it).to_owned()));
        }
        Ok(parts)
    }

    /// Writes the record and the progress, as the guardians of these verified machines would.
    pub async fn report(&self, machines: &[&str], failures: Value) -> Result<()> {
        let mut record: Value =
            serde_json::from_str(include_str!("../../../../tests/fixtures/format-1/record.json"))?;
        let (mut places, mut occupants) = (Vec::new(), Vec::new());
        for (place, name) in (1..).zip(machines) {
            let mut node = record["newNode"].clone();
            (node["name"], node["address"]) = (json!(name), json!(address_in(place)));
            places.push(json!({"number": place, "claim": place, "node": node, "verifiedMember": "2"}));
            occupants.push(json!({"place": place, "name": name, "address": address_in(place), "state": "verified", "isSilent": false}));
        }
        (record["format"], record["phase"]) = (json!(2), json!("verified"));
        record["group"] = json!({"wanted": 3, "open": 3, "places": places});
        self.etcd.etcdctl(0, &["put", "/etcd-handoff/record", &record.to_string()]).await?.ok()?;
        let progress = json!({
            "format": 2, "attempt": self.attempt, "startedAt": record["startedAt"], "phase": "verified",
            "placesWanted": 3, "placesOpen": 3, "machines": occupants, "failures": failures,
        });
        self.clusters.set_config_map("etcd-handoff-progress", "progress.json", &progress).await
    }

    pub async fn complete(&self, names: [&str; 3]) -> Result<()> {
        let member = |(place, name)| json!({"place": place, "nodeName": name, "nodeAddress": address_in(place), "memberId": "2"});
        let result = json!({
            "format": 2, "clusterId": "1", "completedAt": "2026-01-01T00:00:00Z", "nodeName": names[0],
            "nodeAddress": MACHINE_ADDRESS, "memberId": "2", "removedMembers": [], "legacyNodes": [], "snapshots": [],
            "machines": Value::from_iter((1..).zip(names).map(member)),
        });
        self.clusters.set_config_map("etcd-handoff", "result.json", &result).await
    }
}

fn address_in(place: u8) -> String {
    format!("127.0.1.{place}")
}
