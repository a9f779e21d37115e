//! Whole moves under real controllers, each with a provider's habit that gets in the way.

use anyhow::{Context, Result, ensure};
use clients::kube::{Resource, items, name_of};
use lab::capi::{Habit, LabProvider, Management, cloud_init};
use lab::cluster::{Layout, Legacy};
use lab::network::Lab;
use lab::process::{self, Daemon};
use lab::scenario::arm_retirement;
use lab::wait;
use serde_json::json;

use super::generate::customised;
use super::gitops::full_hold;
use super::operator::{LONG, NAME, Operator, patched, step};
use crate::handoff::assert_says;

async fn move_with(
    habit: impl FnOnce(&Legacy) -> Result<Habit>,
    scenario: impl AsyncFnOnce(&Operator<'_>, &LabProvider<'_>) -> Result<Daemon>,
) -> Result<()> {
    let lab = Lab::kind().await?;
    let legacy = Legacy::start(&lab, Layout::Stacked(1), customised()).await?;
    let management = Management::with_controllers(&lab).await?;
    let provider = LabProvider::new(&lab, &management, &legacy.balancer).with(habit(&legacy)?);
    let operator = Operator { legacy: &legacy, management: &management };
    let whole = async {
        let writer = legacy.api_writer()?;
        let mut job = scenario(&operator, &provider).await?;
        let uids = operator.uids().await?;
        step("the gate opens");
        wait::within(LONG, "the Job to end", async || {
            ensure!(!job.is_running(), "{}", process::tail(job.log(), 3));
            Ok(())
        })
        .await?;
        let machines = operator.settled(3, 0).await?;
        assert_eq!(operator.uids().await?, uids, "KubeadmControlPlane replaced a Machine");
        let hosts = machines.iter().map(|name| provider.machine(name)).collect::<Result<Vec<_>>>()?;
        let mut names = Vec::from_iter(hosts.iter().map(|host| host.name()));
        names.sort();
        assert_eq!(legacy.member_names(&hosts[0]).await?, names);
        assert_says(&operator.status().await?["nextStep"].to_string(), &["etcd-handoff decommission"]);
        operator.ensure_none_lost(writer).await
    };
    provider.serve(operator.keeping_evidence(whole)).await
}

async fn without_workers(operator: &Operator<'_>) -> Result<String> {
    patched(&operator.cloud_init_template().await?, "MachineDeployment", &json!({"spec": {"replicas": 0}}))
}

/// Gives the Job.
async fn hold(operator: &Operator<'_>, provider: &str) -> Result<Daemon> {
    let template = operator.prepare_a_hold(provider, &[]).await?;
    let job = operator.start_job(&template, &["--delete-legacy-nodes"]).await?;
    operator.apply(&template).await?;
    full_hold(operator).await?;
    Ok(job)
}

/// No cloud controller runs before the gate opens either.
async fn move_with_a_provider_that_waits_for_the_gate(shows_addresses: bool) -> Result<()> {
    let habit = |legacy: &Legacy| Ok(Habit::WaitsForTheGate { workload: legacy.api()?, shows_addresses });
    move_with(habit, async |operator, provider| {
        let node = json!({"nodeRegistration": {"kubeletExtraArgs": [{"name": "cloud-provider", "value": "external"}]}});
        let spec = json!({"spec": {"kubeadmConfigSpec": {"initConfiguration": node, "joinConfiguration": node}}});
        let job = hold(operator, &patched(&without_workers(operator).await?, "KubeadmControlPlane", &spec)?).await?;

        for machine in operator.control_plane_machines().await? {
            assert!(machine["spec"]["providerID"].is_null() && machine["status"]["addresses"].is_null());
            let host = provider.machine(name_of(&machine))?;
            let noted = machine["metadata"]["annotations"]["etcd-handoff/node"].as_str();
            assert_eq!(noted, (!shows_addresses).then_some(host.name()));
            let node = operator.legacy.api()?.get(&Resource::new("v1", "nodes").named(host.name())).await?;
            let node = node.unwrap_or_default();
            assert_says(&node["spec"]["taints"].to_string(), &["uninitialized"]);
            assert_says(&node["status"]["addresses"].to_string(), &[&host.address().to_string()]);
        }
        let status = operator.status().await?;
        assert_eq!(Vec::from_iter(items(&status["machines"]).iter().map(|it| &it["state"])), ["verified"; 3]);
        let refused = operator.management.open_gate(&[NAME, "--retry"]).await?.exited(3)?;
        assert_eq!(refused.refusals(), ["still-a-member"]);
        operator.ask(&["finish"]).await?.ok()?;
        Ok(job)
    })
    .await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn a_provider_reports_nothing_until_the_gate_opens() -> Result<()> {
    move_with_a_provider_that_waits_for_the_gate(false).await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn only_the_providers_own_machines_have_addresses_until_the_gate_opens() -> Result<()> {
    move_with_a_provider_that_waits_for_the_gate(true).await
}

/// A learner of someone else's makes the first `prekubeadm` refuse. That Machine is then replaced.
async fn a_failed_machine_is_never_provisioned(
    operator: &Operator<'_>,
    provider: &LabProvider<'_>,
    template: &str,
) -> Result<()> {
    let etcd = operator.legacy.etcd_at(&operator.legacy.etcd[0]).await?;
    let learner = etcd.add_learner(&["https://10.77.0.250:2380".into()]).await?;
    operator.apply(template).await?;
    let has_succeeded = wait::within(LONG, "the first cloud-init to end", async || {
        let name = operator.uids().await?.into_keys().next().context("there is no Machine")?;
        cloud_init::has_succeeded(&provider.machine(&name)?).context("it runs")
    })
    .await?;
    assert!(!has_succeeded);
    operator.event("has failed").await?;
    assert!(operator.control_plane_machines().await?[0]["spec"]["providerID"].is_null());
    etcd.remove(learner.id).await?;
    operator.management.open_gate(&[NAME, "--retry", "--timeout=5m"]).await?.ok().map(drop)
}

/// Nothing is armed, so the last machine's `postkubeadm` refuses to finish, and that machine stays a voter.
#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn a_provider_takes_a_failed_cloud_init_as_final() -> Result<()> {
    move_with(
        |_| Ok(Habit::TakesFailedCloudInitAsFinal),
        async |operator, provider| {
            let template =
                operator.generate_template(&without_workers(operator).await?, &["--no-hold"]).await?;
            operator.create_secrets(true).await?;
            let job = operator.start_job(&template, &["--delete-legacy-nodes"]).await?;
            a_failed_machine_is_never_provisioned(operator, provider, &template).await?;
            let outputs = wait::within(LONG, "cloud-init to end on three machines", async || {
                tokio::time::sleep(std::time::Duration::from_secs(2)).await;
                let names = operator.uids().await?.into_keys();
                let outputs = names.map(|name| cloud_init::output_of(&provider.machine(&name)?));
                let outputs = outputs.collect::<Result<Vec<_>>>()?;
                ensure!(outputs.len() == 3, "there are {}", outputs.len());
                Ok(outputs)
            })
            .await?;
            assert_says(&outputs.concat(), &["refused (retirement)", "cloud-init does not fail"]);
            arm_retirement(operator.legacy).await?;
            operator.ask(&["finish"]).await?.ok()?;
            Ok(job)
        },
    )
    .await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn a_providers_balancer_cannot_route_a_machine_to_itself() -> Result<()> {
    move_with(
        |_| Ok(Habit::CannotRouteAMachineToItself),
        async |operator, _| {
            let job = hold(operator, &without_workers(operator).await?).await?;
            step("switch");
            let switched = operator.ask(&["switch"]).await?.ok()?;
            assert_says(&switched.json()["warnings"].to_string(), &["cannot route a machine to itself"]);
            assert_eq!(operator.ask(&["finish"]).await?.ok()?.json()["vitalSignsProven"], true);
            Ok(job)
        },
    )
    .await
}
