//! The manual's move, with no flag that it does not show, under real controllers and with real kubelets.

use anyhow::{Context, Result, ensure};
use clients::kube::{Resource, has_condition, name_of, uid_of};
use lab::capi::{LabProvider, Management};
use lab::cluster::{Layout, Legacy};
use lab::network::Lab;
use lab::{process, wait};
use serde_json::{Value, json};

use super::drain::{claims, create_volume, local_volume};
use super::generate::customised;
use super::gitops::{any_image, full_hold};
use super::operator::{CONTROL_PLANES, LONG, NAME, Operator, patched, step};
use crate::handoff::assert_says;
use crate::real::workloads::{INGRESS_ROLE, workload};
use crate::switch::states::{await_switched, ensure_held};

/// A StatefulSet whose volume is on the legacy control plane.
async fn deploy_a_database(legacy: &Legacy) -> Result<Resource> {
    let (api, labels) = (legacy.api()?, json!({"run": "db"}));
    create_volume(&api, &local_volume("data", legacy.control_planes[0].name())).await?;
    let mounts = json!([{"name": "data", "mountPath": "/data"}]);
    let pod = json!({
        "terminationGracePeriodSeconds": 1,
        "tolerations": [{"key": clients::kubeadm::CONTROL_PLANE_LABEL, "operator": "Exists"}],
        "containers": [{"name": "db", "image": any_image(legacy).await?, "volumeMounts": mounts}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    });
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    let sets = Resource::new("apps/v1", "statefulsets").within("default");
    api.create(&sets, &json!({"metadata": {"name": "db"}, "spec": spec})).await?;
    Ok(sets.named("db"))
}

/// Takes the control plane's taint off, labels it for an ingress, and repoints the add-ons, which it then gives.
async fn customise_by_hand(legacy: &Legacy) -> Result<Vec<Value>> {
    let (api, node) = (legacy.api()?, &legacy.control_planes[0]);
    let labels = json!({"edge": "true", INGRESS_ROLE: ""});
    let patch = json!({"metadata": {"labels": labels}, "spec": {"taints": null}});
    api.patch(&Resource::new("v1", "nodes").named(node.name()), &patch).await?;
    let ingress = workload("CronJob", "ingress", json!({"nodeSelector": labels}));
    api.create(&Resource::new("batch/v1", "cronjobs").within("default"), &ingress).await?;
    for edit in [
        "set image deployment/coredns coredns=mirror.example/dns/coredns:v1.12.1",
        r#"patch configmap coredns -p '{"data":{"own.hosts":"10.77.0.9 files"}}'"#,
        // The running pods stay, since the nodes cannot pull that image.
        r#"patch daemonset kube-proxy -p '{"spec":{"updateStrategy":{"type":"OnDelete"}}}'"#,
        "set image daemonset/kube-proxy kube-proxy=mirror.example/kube-proxy:v1.34.1",
    ] {
        node.sh(&format!("kubectl --kubeconfig=/etc/kubernetes/admin.conf -n kube-system {edit}")).await?;
    }
    built_in_add_ons(legacy).await
}

async fn built_in_add_ons(legacy: &Legacy) -> Result<Vec<Value>> {
    let mut all = Vec::new();
    for (version, plural, name) in [
        ("apps/v1", "deployments", "coredns"),
        ("v1", "configmaps", "coredns"),
        ("apps/v1", "daemonsets", "kube-proxy"),
    ] {
        let object =
            legacy.api()?.get(&Resource::new(version, plural).within("kube-system").named(name)).await?;
        all.extend(object.map(|it| json!([it["spec"], it["data"]])));
    }
    Ok(all)
}

/// The retired control plane's kubelet starts pods, KubeadmControlPlane is content, and `kubeadm join` works.
async fn works_as_a_worker(operator: &Operator<'_>, pod: &str) -> Result<()> {
    let (legacy, management) = (operator.legacy, operator.management);
    step("the legacy control plane works as a worker");
    legacy.api()?.delete(&database_pod(), None).await?;
    wait::until_true("a new pod", async || Ok(running_database(legacy).await?.0 != pod)).await?;
    wait::within(LONG, "a healthy KubeadmControlPlane", async || {
        let control_plane = &management.list(CONTROL_PLANES).await?[0];
        let all = ["Available", "ControlPlaneComponentsHealthy", "EtcdClusterHealthy"];
        ensure!(all.iter().all(|it| has_condition(control_plane, it)), "{}", control_plane["status"]);
        Ok(())
    })
    .await?;

    step("a Machine is replaced beside it");
    let replaced = operator.settled(3, 0).await?.remove(0);
    management.client.delete(&management.resource("machines").named(&replaced), None).await?;
    wait::within(LONG, "the replacement", async || {
        ensure!(!operator.settled(3, 0).await?.contains(&replaced), "{replaced} is still there");
        Ok(())
    })
    .await
}

fn database_pod() -> Resource {
    Resource::new("v1", "pods").within("default").named("db-0")
}

/// The pod's UID, and its container's ID.
async fn running_database(legacy: &Legacy) -> Result<(String, String)> {
    let pod = legacy.api()?.get(&database_pod()).await?;
    let pod = pod.context("there is no pod")?;
    ensure!(
        has_condition(&pod, "Ready") && pod["metadata"]["deletionTimestamp"].is_null(),
        "{}",
        pod["status"]
    );
    Ok((uid_of(&pod).into(), pod["status"]["containerStatuses"][0]["containerID"].to_string()))
}

async fn switch_undo_and_switch(operator: &Operator<'_>, attempt: &Value) -> Result<()> {
    let (legacy, old) = (operator.legacy, &operator.legacy.control_planes[0]);
    let by_annotation = async |command: &str| {
        step(&format!("{command}, by annotation"));
        operator.request(&format!("{command}:{attempt}")).await?;
        operator.event(&format!("{command}:{attempt}: done on")).await
    };
    step("switch");
    operator.ask(&["switch"]).await?.ok()?;
    await_switched(legacy, old).await?;
    assert_eq!(operator.status().await?["phase"], "switched");
    operator.event("HandoffSwitched").await?;

    by_annotation("undo").await?;
    ensure_held(legacy, old).await?;
    operator.event("HandoffReturning").await?;

    by_annotation("switch").await?;
    await_switched(legacy, old).await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn it_stops_at_the_hold_and_keeps_a_node_for_its_local_volume() -> Result<()> {
    let lab = Lab::kind().await?;
    let legacy = Legacy::start(&lab, Layout::Stacked(1), customised()).await?;
    let database = deploy_a_database(&legacy).await?;
    let add_ons = customise_by_hand(&legacy).await?;
    let management = Management::with_controllers(&lab).await?;
    let provider = LabProvider::new(&lab, &management, &legacy.balancer);
    let operator = Operator { legacy: &legacy, management: &management };
    let scenario = async {
        let running = wait::until("the database to run", async || running_database(&legacy).await).await?;
        let no_workers = json!({"spec": {"replicas": 0}});
        let objects = patched(&operator.cloud_init_template().await?, "MachineDeployment", &no_workers)?;
        let template = operator.prepare_a_hold(&objects, &[]).await?;
        let mut job = operator.start_job(&template, &["--delete-legacy-nodes"]).await?;
        operator.apply(&template).await?;
        let hold = full_hold(&operator).await?;
        assert_eq!(hold["phase"], "verified");
        let members = legacy.member_names(&legacy.etcd[0]).await?;
        assert!(members.len() == 4 && members.contains(&"legacy-1".into()), "{members:?}");

        switch_undo_and_switch(&operator, &hold["attempt"]).await?;

        step("finish");
        operator.ask(&["finish"]).await?.ok()?;
        wait::within(LONG, "the Job to end", async || {
            ensure!(!job.is_running(), "{}", process::tail(job.log(), 3));
            Ok(())
        })
        .await?;
        let why = "legacy-1 stays on as a worker, for default/db-0 on legacy-1 (no remaining Node has its volume data)";
        operator.event(why).await?;
        assert_says(&std::fs::read_to_string(job.log())?, &[why, "copy the data"]);
        assert_says(&operator.status().await?["nextStep"].to_string(), &[why]);
        assert_eq!(wait::until("the database", async || running_database(&legacy).await).await?, running);
        works_as_a_worker(&operator, &running.0).await?;

        step("the new control planes are like the legacy one, and the add-ons are untouched");
        let (api, nodes) = (legacy.api()?, Resource::new("v1", "nodes"));
        for name in operator.settled(3, 0).await? {
            let node = api.get(&nodes.named(&name)).await?.context("a Machine has no Node")?;
            let labels = &node["metadata"]["labels"];
            assert!(
                labels["edge"] == "true" && labels[INGRESS_ROLE] == "" && node["spec"]["taints"].is_null(),
                "{node}"
            );
        }
        assert_eq!(built_in_add_ons(&legacy).await?, add_ons);

        step("the database goes, and then its Node");
        api.delete(&database, None).await?;
        api.delete(&claims().named("data"), None).await?;
        wait::until_true("the pod to end", async || Ok(api.get(&database_pod()).await?.is_none())).await?;
        management.open_gate(&[NAME, "--delete-legacy-nodes", "--wait"]).await?.ok()?;
        let left = api.list(&nodes, &[]).await?;
        assert_eq!(Vec::from_iter(left.iter().map(name_of)), operator.settled(3, 0).await?);
        assert_says(&operator.status().await?["nextStep"].to_string(), &["etcd-handoff decommission"]);
        operator.ask(&["decommission", "--skip-host=legacy-1", "--yes"]).await?.ok()?;
        assert_eq!(operator.status().await?["nextStep"], "none; the move is complete");
        Ok(())
    };
    provider.serve(operator.keeping_evidence(scenario)).await
}
