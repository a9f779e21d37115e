//! The files in `capi-templates/`, booted by the stock Docker provider, and the Job in a real pod.

use anyhow::{Context, Result, ensure};
use clients::kube::{Resource, has_condition, name_of};
use clients::yaml;
use lab::capi::{self, Management};
use lab::cluster::{Layout, Legacy, Settings};
use lab::kind::{BASE_IMAGE, NODE_IMAGE};
use lab::network::Lab;
use lab::scenario::{Evidence, arm_retirement};
use lab::{product, tools, wait};
use serde_json::{Value, json};

use super::gitops::full_hold;
use super::operator::{JOB, LONG, NAME, Operator, patched, step};
use super::templates::create_patched_class;
use crate::handoff::assert_says;
use crate::release::{serve, sha256};

async fn legacy_in(lab: &Lab) -> Result<Legacy> {
    let settings = Settings { cluster_patch: json!({"clusterName": NAME}), ..Settings::default() };
    Legacy::start(lab, Layout::Stacked(1), settings).await
}

/// As clusterctl prints it, with etcd kept at the legacy release as docs/templates.md says.
async fn filled_in(operator: &Operator<'_>, file: &str, more: &[(&str, &str)]) -> Result<String> {
    let Operator { legacy, management } = operator;
    let (version, host) = (format!("v{}", tools::KUBERNETES), legacy.balancer.machine.address().to_string());
    let etcd = legacy.etcd[0].address().to_string();
    let variables = [
        ("KUBERNETES_VERSION", version.as_str()),
        ("INFRASTRUCTURE", "Dev"),
        ("NODE_IMAGE", NODE_IMAGE),
        ("CONTROL_PLANE_HOST", &host),
        ("LEGACY_ENDPOINT_HOST", &host),
        ("POD_CIDR", "10.244.0.0/16"),
        ("SERVICE_CIDR", "10.96.0.0/12"),
        ("ETCD_ENDPOINTS", &etcd),
    ];
    let path = format!("capi-templates/{file}");
    let objects = management.generate_cluster(NAME, &path, &[&variables, more].concat()).await?;
    let cluster = json!({"etcd": {"local": {"imageTag": format!("{}-0", tools::ETCD)}}});
    let spec = json!({"spec": {"kubeadmConfigSpec": {"clusterConfiguration": cluster}}});
    patched(
        &patched(&objects, "KubeadmControlPlane", &spec)?,
        "MachineDeployment",
        &json!({"spec": {"replicas": 0}}),
    )
}

async fn under_the_provider(
    operator: &Operator<'_>,
    scenario: impl Future<Output = Result<()>>,
) -> Result<()> {
    let Operator { legacy, management } = operator;
    tokio::select! {
        outcome = operator.keeping_evidence(scenario) => outcome,
        failure = capi::keep_behind(&legacy.balancer, &legacy.lab, management) => failure,
    }
}

fn pods() -> Resource {
    Resource::new("v1", "pods").within("default")
}

/// The name of the Job's pod, once one runs that is not `earlier`.
async fn running_pod(management: &Management, earlier: &str) -> Result<String> {
    wait::until("the Job's pod to run", async || {
        let all = management.client.list(&pods(), &[]).await?;
        let running = all.iter().find(|pod| name_of(pod) != earlier && pod["status"]["phase"] == "Running");
        Ok(name_of(running.with_context(|| json!(Vec::from_iter(all.iter().map(|it| &it["status"]))))?)
            .into())
    })
    .await
}

async fn evict(management: &Management, pod: &str) -> Result<String> {
    step(&format!("evicting {pod}"));
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
    management.client.create(&pods().named(pod).named("eviction"), &eviction).await?;
    running_pod(management, pod).await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn the_docker_template_goes_to_three_machines_under_a_job_that_is_evicted() -> Result<()> {
    let lab = Lab::kind().await?;
    let (legacy, mut management) = (legacy_in(&lab).await?, Management::on_kind(&lab).await?);
    capi::start_docker_provider(&lab, &mut management).await?;
    management.load_the_jobs_image(&lab).await?;
    let (operator, evidence) =
        (Operator { legacy: &legacy, management: &management }, Evidence::plant(&legacy).await?);
    let scenario = async {
        let (template, writer) =
            (filled_in(&operator, "cluster-template-capd.yaml", &[]).await?, legacy.api_writer()?);
        operator.create_secrets(true).await?;
        arm_retirement(&legacy).await?;
        operator.apply(&management.handoff_in_words(&["generate", "job", NAME]).await?.ok()?.stdout).await?;
        let pod = running_pod(&management, "").await?;
        operator.apply(&template).await?;
        operator.event("TwinCreated").await?;
        let pod = evict(&management, &pod).await?;

        let attempt = full_hold(&operator).await?["attempt"].take();
        operator.request(&format!("finish:{attempt}")).await?;
        operator.event("HandoffRetiring").await?;
        let pod = evict(&management, &pod).await?;
        operator.event("GateOpened").await?;

        step("growing to full size");
        let job = Resource::new("batch/v1", "jobs").within("default").named(JOB);
        let job = wait::within(LONG, "the Job to end", async || {
            let job = management.client.get(&job).await?.unwrap_or_default();
            ensure!(has_condition(&job, "Complete"), "{}", job["status"]);
            Ok(job)
        })
        .await?;
        assert_eq!(job["status"]["failed"], Value::Null, "an eviction counted as a failure");
        let log = management.kubectl(&["logs", &pod], "").await?.ok()?.stdout;
        assert_says(&log, &["The control plane is at full size", "deleted the Job's RoleBindings"]);
        assert_says(&operator.event("RequestDone").await?, &[&format!("finish:{attempt}")]);
        let machines = operator.settled(3, 0).await?;
        // Dropping it would end its container.
        let machine = lab.adopt(&machines[0]).await?;
        assert_eq!(legacy.member_names(&machine).await?, machines);
        operator.ensure_none_lost(writer).await?;
        evidence.verify(&legacy).await
    };
    let a_pod_fails = async {
        loop {
            let events = management.events().await?;
            ensure!(events.iter().all(|it| !it.contains("The pod of the Job")), "{events:#?}");
            tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        }
    };
    tokio::select! {
        outcome = under_the_provider(&operator, scenario) => outcome,
        failure = a_pod_fails => failure,
    }
}

/// What the other templates leave to their user.
async fn provider_objects(operator: &Operator<'_>, image: &str) -> Result<String> {
    let all = filled_in(operator, "cluster-template-capd.yaml", &[("NODE_IMAGE", image)]).await?;
    let mut own = yaml::parse(all.replace("prod-machine", "prod-control-plane").as_bytes())?;
    own.retain(|it| it.kind().starts_with("Dev"));
    Ok(yaml::join(&own))
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn each_other_template_reaches_a_hold_and_is_given_up() -> Result<()> {
    let lab = Lab::kind().await?;
    let (legacy, mut management) = (legacy_in(&lab).await?, Management::with_controllers(&lab).await?);
    capi::start_docker_provider(&lab, &mut management).await?;
    let operator = Operator { legacy: &legacy, management: &management };
    let binary = std::fs::read(product::binary()?)?;
    let (checksum, url) = (sha256(&binary), serve(binary).await?);
    let variables =
        [("ETCD_HANDOFF_MEMBERS", "1"), ("ETCD_HANDOFF_SHA256", &checksum), ("ETCD_HANDOFF_URL", &url)];
    let scenario = async {
        arm_retirement(&legacy).await?;
        for (flavor, image) in
            [("", NODE_IMAGE), ("-v1beta1", NODE_IMAGE), ("-ignition", NODE_IMAGE), ("-download", BASE_IMAGE)]
        {
            let file = format!("cluster-template{flavor}.yaml");
            step(&file);
            operator.create_secrets(true).await?;
            operator.apply(&provider_objects(&operator, image).await?).await?;
            operator.apply(&filled_in(&operator, &file, &variables).await?).await?;
            assert_eq!(full_hold(&operator).await?["machines"][0]["state"], "verified");
            assert_eq!(legacy.member_names(&legacy.etcd[0]).await?.len(), 2);

            operator.ask(&["abort"]).await?.ok()?;
            management.open_gate(&[NAME, "--give-up"]).await?.ok()?;
            assert_eq!(legacy.member_names(&legacy.etcd[0]).await?, ["legacy-1"]);
            management.kubectl(&["delete", "devmachinetemplates", "--all"], "").await?.ok()?;
        }
        Ok(())
    };
    under_the_provider(&operator, scenario).await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn a_patched_class_reaches_a_hold() -> Result<()> {
    let lab = Lab::kind().await?;
    let (legacy, mut management) = (legacy_in(&lab).await?, Management::with_controllers(&lab).await?);
    capi::start_docker_provider(&lab, &mut management).await?;
    let operator = Operator { legacy: &legacy, management: &management };
    let skipped =
        ["coredns", "kube-proxy"].map(|it| (format!("controlplane.cluster.x-k8s.io/skip-{it}"), ""));
    let cluster = json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "metadata": {"name": NAME},
        "spec": {
            "clusterNetwork": {"pods": {"cidrBlocks": ["10.244.0.0/16"]}, "services": {"cidrBlocks": ["10.96.0.0/12"]}},
            "topology": {
                "classRef": {"name": "base"}, "version": format!("v{}", tools::KUBERNETES),
                "controlPlane": {"replicas": 1, "metadata": {"annotations": Value::from_iter(skipped)}},
                "variables": [{"name": "etcdHandoffEndpoints", "value": legacy.etcd[0].address()}],
            },
        },
    });
    let scenario = async {
        arm_retirement(&legacy).await?;
        operator.create_secrets(true).await?;
        create_patched_class(&management).await?;
        operator.apply(&cluster.to_string()).await?;
        assert_eq!(full_hold(&operator).await?["machines"][0]["state"], "verified");
        assert_eq!(legacy.member_names(&legacy.etcd[0]).await?.len(), 2);
        Ok(())
    };
    under_the_provider(&operator, scenario).await
}
