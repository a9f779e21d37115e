//! A whole move from the management cluster, under real controllers. `open-gate` has only the Job's rights,
//! and no command runs on a new machine.

use std::time::Duration;

use anyhow::{Result, ensure};
use clients::kube::{Resource, has_condition, items, name_of};
use lab::capi::{LabProvider, Management, start_pod};
use lab::cluster::{Layout, Legacy};
use lab::network::Lab;
use lab::scenario::{AsFound, Evidence};
use lab::wait;
use serde_json::{Value, json};

use super::generate::customised;
use super::migrate::grow;
use super::mishaps::health_check;
use super::operator::{JOB, LONG, NAME, Operator, patched, step};
use crate::handoff::{assert_says, refused};

/// Gives the status.
pub async fn full_hold(operator: &Operator<'_>) -> Result<Value> {
    step("growing to a full hold");
    wait::within(LONG, "the hold to be full", async || {
        tokio::time::sleep(Duration::from_secs(5)).await;
        let status = operator.status().await?;
        ensure!(
            status["nextStep"].to_string().starts_with("\"`etcd-handoff switch --cluster"),
            "{}",
            status["nextStep"]
        );
        Ok(status)
    })
    .await
}

/// An image that every node has.
pub async fn any_image(legacy: &Legacy) -> Result<Value> {
    let kube_proxy = Resource::new("apps/v1", "daemonsets").within("kube-system").named("kube-proxy");
    let kube_proxy = legacy.api()?.get(&kube_proxy).await?.unwrap_or_default();
    Ok(kube_proxy["spec"]["template"]["spec"]["containers"][0]["image"].clone())
}

/// Two pods on the legacy worker, of which only one may be down.
async fn deploy_an_application(legacy: &Legacy) -> Result<Resource> {
    let (api, image) = (legacy.api()?, any_image(legacy).await?);
    let (metadata, selector) =
        (json!({"name": "app", "labels": {"run": "app"}}), json!({"matchLabels": {"run": "app"}}));
    let pod = json!({"metadata": {"labels": metadata["labels"]}, "spec": {"containers": [{"name": "app", "image": image}]}});
    let deployments = Resource::new("apps/v1", "deployments").within("default");
    api.create(
        &deployments,
        &json!({"metadata": metadata, "spec": {"replicas": 2, "selector": selector, "template": pod}}),
    )
    .await?;
    let budgets = Resource::new("policy/v1", "poddisruptionbudgets").within("default");
    api.create(&budgets, &json!({"metadata": metadata, "spec": {"maxUnavailable": 1, "selector": selector}}))
        .await?;
    Ok(deployments.named("app"))
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn a_job_takes_the_move_through_a_hold_an_abort_a_retry_and_a_finish() -> Result<()> {
    let lab = Lab::kind().await?;
    let legacy = Legacy::start(&lab, Layout::External(3), customised()).await?;
    let management = Management::with_controllers(&lab).await?;
    let provider = LabProvider::new(&lab, &management, &legacy.balancer);
    let operator = Operator { legacy: &legacy, management: &management };
    let _worker = legacy.join_worker("legacy-worker").await?;
    let (application, evidence) = (deploy_an_application(&legacy).await?, Evidence::plant(&legacy).await?);
    let scenario = async {
        let template = operator.prepare_a_hold(&operator.cloud_init_template().await?, &[]).await?;
        let writer = legacy.api_writer()?;
        let pod = operator.start_job(&template, &["--delete-legacy-nodes", "--drain-legacy-workers"]).await?;
        operator
            .apply(&format!("{template}\n---\n{}", health_check(operator.management.version, LONG.as_secs())))
            .await?;
        let first = full_hold(&operator).await?;

        step("an abort and a retry, each by annotation");
        operator.request(&format!("abort:{}", first["attempt"])).await?;
        let aborted = operator.event("HandoffAborted").await?;
        operator.event("RequestDone").await?;
        assert_eq!(legacy.members(&legacy.etcd[0]).await?.len(), 3);
        operator.request(aborted.rsplit('=').next().unwrap_or_default()).await?;
        let second = full_hold(&operator).await?;
        assert_ne!(second["attempt"], first["attempt"]);
        assert_eq!(second["workers"], json!({"ready": 1, "total": 1, "legacy": 1, "new": 0}));
        operator.request(&format!("abort:{}:again", first["attempt"])).await?;
        operator.event("refused (other-attempt)").await?;

        step("finish, by annotation, and an eviction");
        operator.ask(&["finish", "--dry-run"]).await?.ok()?;
        operator.request(&format!("finish:{}", second["attempt"])).await?;
        wait::until_true("the third Machine", async || Ok(operator.uids().await?.len() == 3)).await?;
        let uids = operator.uids().await?;
        drop(pod);
        let machines = grow(&operator, start_pod(&management, JOB).await?).await?;
        assert_eq!(operator.uids().await?, uids);

        for name in &machines {
            assert!(!provider.machine(name)?.logs().join("commands.log").exists(), "a command ran on {name}");
        }
        let (api, nodes) = (legacy.api()?, Resource::new("v1", "nodes"));
        let left = api.list(&nodes, &[]).await?;
        assert!(left.len() == 4 && left.iter().all(|node| name_of(node).starts_with("prod-")), "{left:#?}");
        assert!(api.get(&application).await?.is_some_and(|it| has_condition(&it, "Progressing")));
        let events = management.events().await?.join("\n");
        assert_says(
            &events,
            &["TwinCreated", "MachineDeleted", "HandoffRemoving", "legacy Node legacy-worker", "FullSize"],
        );
        assert_says(&events, &[&format!("finish:{}: done on", second["attempt"])]);
        let status = operator.status().await?;
        assert_says(&status["nextStep"].to_string(), &["etcd-handoff decommission"]);
        assert_eq!(items(&status["members"]).len(), 3);
        for format in ["text", "markdown"] {
            println!(
                "{}",
                management.handoff_in_words(&["status", "--cluster", NAME, "-o", format]).await?.ok()?.stdout
            );
        }
        println!("{events}");
        operator.ensure_none_lost(writer).await?;
        evidence.verify(&legacy).await
    };
    provider.serve(operator.keeping_evidence(scenario)).await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn giving_up_after_an_abort_leaves_nothing_on_either_side() -> Result<()> {
    let lab = Lab::bare()?;
    let legacy = Legacy::start(&lab, Layout::Stacked(3), customised()).await?;
    let management = Management::with_controllers(&lab).await?;
    let provider = LabProvider::new(&lab, &management, &legacy.balancer);
    let operator = Operator { legacy: &legacy, management: &management };
    let scenario = async {
        let objects = patched(
            &operator.cloud_init_template().await?,
            "MachineDeployment",
            &json!({"spec": {"replicas": 0}}),
        )?;
        let (template, found) =
            (operator.prepare_a_hold(&objects, &[]).await?, AsFound::note(&legacy).await?);
        let mut pod = operator.start_job(&template, &[]).await?;
        operator.apply(&template).await?;
        full_hold(&operator).await?;
        refused(management.open_gate(&[NAME, "--give-up"]).await?, &["still-a-member"])?;

        step("abort, and give up");
        operator.ask(&["abort"]).await?.ok()?;
        management.handoff_in_words(&["open-gate", NAME, "--give-up", "--timeout=5m"]).await?.ok()?;
        for collection in ["clusters", "machines"] {
            assert_eq!(management.list(collection).await?, [] as [Value; 0]);
        }
        assert!(management.get("secrets", "prod-ca").await.is_err() && !pod.is_running());
        for node in &legacy.control_planes {
            node.handoff(&["retire", "--undo"]).await?.ok()?;
        }
        let all = etcd_client::GetOptions::new().with_prefix();
        assert_eq!(legacy.etcd_at(&legacy.etcd[0]).await?.range("/etcd-handoff", all).await?.count(), 0);
        found.verify(&legacy).await
    };
    provider.serve(operator.keeping_evidence(scenario)).await
}
