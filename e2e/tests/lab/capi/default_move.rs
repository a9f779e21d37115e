//! The manual's move, with no flag that it does not show, under real controllers and with real kubelets.

use anyhow::{Context, Result, ensure};
use clients::kube::{Resource, has_condition, name_of, uid_of};
use lab::capi::{LabProvider, Management};
use lab::cluster::{Layout, Legacy};
use lab::network::Lab;
use lab::{process, wait};
use serde_json::{Value, json};

use super::drain::{create_volume, local_volume};
use super::generate::customised;
use super::gitops::{any_image, full_hold};
use super::operator::{LONG, Operator, patched, step};
use crate::handoff::assert_says;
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

/// The pod's UID, and its container's ID.
async fn running_database(legacy: &Legacy) -> Result<(String, String)> {
    let pod = legacy.api()?.get(&Resource::new("v1", "pods").within("default").named("db-0")).await?;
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
async fn it_stops_at_the_hold_and_its_drain_waits_for_a_local_volume() -> Result<()> {
    let lab = Lab::kind().await?;
    let legacy = Legacy::start(&lab, Layout::Stacked(1), customised()).await?;
    let database = deploy_a_database(&legacy).await?;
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
        let why = "1 pod: default/db-0 on legacy-1 (no remaining Node has its volume data)";
        operator.event(why).await?;
        assert_says(&std::fs::read_to_string(job.log())?, &[why, "copy the data"]);
        assert_eq!(wait::until("the database", async || running_database(&legacy).await).await?, running);
        let (api, nodes) = (legacy.api()?, Resource::new("v1", "nodes"));
        assert!(
            api.get(&nodes.named("legacy-1")).await?.is_some_and(|it| it["spec"]["unschedulable"] != true)
        );
        assert!(job.is_running() && !operator.status().await?["nextStep"].to_string().contains("complete"));

        step("the database goes, and the drain goes on");
        api.delete(&database, None).await?;
        wait::within(LONG, "the Job to end", async || {
            ensure!(!job.is_running(), "{}", process::tail(job.log(), 3));
            Ok(())
        })
        .await?;
        let left = api.list(&nodes, &[]).await?;
        assert_eq!(Vec::from_iter(left.iter().map(name_of)), operator.settled(3, 0).await?);
        assert_eq!(operator.status().await?["nextStep"], "none; the move is complete");
        Ok(())
    };
    provider.serve(operator.keeping_evidence(scenario)).await
}
