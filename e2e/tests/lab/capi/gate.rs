//! The gate against Cluster API's real controllers, with real cloud-init and kubeadm on bare machines.
//! Those have no kubelet through which KubeadmControlPlane could reach etcd, so nothing scales up here.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use clients::kube::{items, name_of};
use lab::capi::{LabProvider, Management, cloud_init};
use lab::cluster::{Layout, Legacy};
use lab::machine::Machine;
use lab::network::Lab;
use lab::scenario::arm_retirement;
use lab::wait;
use serde_json::json;

use super::generate::customised;
use super::mishaps::Move;
use super::operator::{CONTROL_PLANES, LONG, NAME, Operator, patched, step};

async fn bootstrapped(
    operator: &Operator<'_>,
    provider: &LabProvider<'_>,
    earlier: Option<&str>,
) -> Result<(Machine, String)> {
    let machine = provider.machine(&operator.first_machine(earlier).await?)?;
    let output = wait::within(LONG, "cloud-init to end", async || cloud_init::output_of(&machine)).await?;
    Ok((machine, output))
}

/// Applies `template` with a mistake that `prekubeadm` refuses, mends it, and retries. Gives the failed Machine's name.
async fn fail_once(operator: &Operator<'_>, provider: &LabProvider<'_>, template: &str) -> Result<String> {
    step("a first attempt, with the wrong token issuer");
    let (legacy, management) = (operator.legacy, operator.management);
    let members = legacy.members(&legacy.etcd[0]).await?;
    operator.apply(&template.replace("https://issuer.example", "https://mistake.example")).await?;
    let (machine, output) = bootstrapped(operator, provider, None).await?;
    assert!(output.contains("refused (") && output.contains("mistake.example"), "{output}");
    assert!(!machine.exists("/etc/kubernetes/manifests/etcd.yaml"), "kubeadm ran after a refusal");
    let by_hand = machine.run(&["kubeadm", "init", "--config", lab::cluster::CONFIG]).await?;
    assert!(by_hand.status != 0 && !machine.exists("/etc/kubernetes/manifests/etcd.yaml"), "{by_hand}");
    assert_eq!(legacy.members(&legacy.etcd[0]).await?, members);
    let annotations = &management.get("machines", machine.name()).await?["metadata"]["annotations"];
    assert!(annotations["cluster.x-k8s.io/skip-remediation"].is_string(), "{annotations}");

    step("open-gate --retry");
    operator.apply(template).await?;
    management.open_gate(&[NAME, "--retry"]).await?.ok()?;
    Ok(machine.name().into())
}

async fn the_gate_opens(management: &Management) -> Result<()> {
    step("the gate opens");
    wait::within(LONG, "KubeadmControlPlane to adopt the cluster", async || {
        let kubeconfig = management.get("secrets", "prod-kubeconfig").await?;
        ensure!(
            items(&kubeconfig["metadata"]["ownerReferences"])
                .iter()
                .any(|it| it["kind"] == "KubeadmControlPlane")
        );
        let control_plane = management.get(CONTROL_PLANES, "prod-control-plane").await?;
        ensure!(
            control_plane["status"]["initialization"]["controlPlaneInitialized"] == true,
            "{} is not initialized",
            name_of(&control_plane)
        );
        Ok(())
    })
    .await?;
    assert_eq!(management.open_gate(&[NAME, "--retry"]).await?.exited(3)?.refusals(), ["gate-open"]);
    Ok(())
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn the_gate_keeps_the_controllers_out_through_a_refusal_an_abort_and_a_hold() -> Result<()> {
    let lab = Lab::bare()?;
    let legacy = Legacy::start(&lab, Layout::Stacked(1), customised()).await?;
    let management = Management::with_controllers(&lab).await?;
    let provider = LabProvider::new(&lab, &management, &legacy.balancer);
    let operator = Operator { legacy: &legacy, management: &management };
    provider
        .serve(operator.keeping_evidence(async {
            let template =
                operator.generate_template(&operator.cloud_init_template().await?, &["--members=1"]).await?;
            let template = patched(&template, "MachineDeployment", &json!({"spec": {"replicas": 0}}))?;
            operator.create_secrets(true).await?;
            arm_retirement(&legacy).await?;
            let _open_gate = operator.start_open_gate(&[])?;
            let refused = fail_once(&operator, &provider, &template).await?;

            step("a second attempt, held and aborted");
            let (second, output) = bootstrapped(&operator, &provider, Some(&refused)).await?;
            assert_eq!(second.handoff(&["status"]).await?.json()["phase"], "verified", "{output}");
            assert_eq!(
                management.open_gate(&[NAME, "--retry"]).await?.exited(3)?.refusals(),
                ["still-a-member"]
            );
            second.handoff(&["abort"]).await?.ok()?;
            management.open_gate(&[NAME, "--retry"]).await?.ok()?;

            step("a third attempt, held and finished");
            let (third, output) = bootstrapped(&operator, &provider, Some(second.name())).await?;
            assert_eq!(management.open_gate(&[NAME, "--dry-run"]).await?.ok()?.json()["outcome"], "holding");
            assert_eq!(management.open_gate(&[NAME]).await?.exited(3)?.refusals(), ["handoff-incomplete"]);
            assert_eq!(legacy.member_names(&legacy.etcd[0]).await?, ["legacy-1", third.name()], "{output}");
            let control_plane = management.get(CONTROL_PLANES, "prod-control-plane").await?;
            assert_ne!(control_plane["status"]["initialization"]["controlPlaneInitialized"], true);
            third.handoff(&["finish"]).await?.ok()?;

            the_gate_opens(&management).await
        }))
        .await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn three_twins_take_over_from_three_members_after_a_refusal_a_death_and_an_abort() -> Result<()> {
    let lab = Lab::bare()?;
    let legacy = Legacy::start(&lab, Layout::Stacked(3), customised()).await?;
    let management = Management::with_controllers(&lab).await?;
    let provider = LabProvider::new(&lab, &management, &legacy.balancer);
    let operator = Operator { legacy: &legacy, management: &management };
    let scenario = async {
        let no_workers = json!({"spec": {"replicas": 0}});
        let objects = patched(&operator.cloud_init_template().await?, "MachineDeployment", &no_workers)?;
        let writer = legacy.api_writer()?;
        let moving = Move::with_a_twin_that_refuses(&operator, &objects, &[]).await?;
        moving.lose_the_first_machine().await?;
        moving.abort_and_start_over().await?;
        let uids = moving.finish().await?;
        the_gate_opens(&management).await?;
        assert_eq!(operator.uids().await?, uids);
        let machines = operator.control_plane_machines().await?;
        let domains: BTreeSet<_> =
            machines.iter().filter_map(|it| it["spec"]["failureDomain"].as_str()).collect();
        assert_eq!(domains.len(), 3, "{domains:?}");
        operator.ensure_none_lost(writer).await
    };
    provider.serve(operator.keeping_evidence(scenario)).await
}
