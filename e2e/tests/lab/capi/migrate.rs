//! docs/migrate.md from end to end, under writes: real controllers, kubelets and kubeadm.

use std::time::Duration;

use anyhow::{Result, ensure};
use clients::kube::{Resource, has_condition, items, name_of};
use lab::capi::{self, LabProvider, Management, cloud_init};
use lab::cluster::{Balancer, Layout, Legacy};
use lab::kind::NODE_IMAGE;
use lab::machine::Machine;
use lab::network::Lab;
use lab::process::Daemon;
use lab::scenario::{Evidence, stays_ready};
use lab::writer::Writer;
use lab::{process, wait};
use nix::sys::signal::Signal;
use serde_json::json;

use super::generate::customised;
use super::mishaps::{Move, health_check};
use super::operator::{LONG, Operator, patched, step};

/// The legacy cluster's users, who must notice nothing.
struct Users<F> {
    evidence: Evidence,
    writer: Writer,
    worker_stayed_ready: F,
    _worker: Machine,
}

async fn users_of(legacy: &Legacy) -> Result<Users<impl Future<Output = Result<()>> + use<>>> {
    let _worker = legacy.join_worker("legacy-worker").await?;
    let worker_stayed_ready = stays_ready(legacy.api()?, "legacy-worker").await?;
    let evidence = Evidence::plant(legacy).await?;
    Ok(Users { evidence, writer: legacy.api_writer()?, worker_stayed_ready, _worker })
}

impl<F: Future<Output = Result<()>>> Users<F> {
    /// Checks what was written so far, and goes on writing.
    async fn verify_so_far(&mut self, operator: &Operator<'_>) -> Result<()> {
        operator.ensure_none_lost(std::mem::replace(&mut self.writer, operator.legacy.api_writer()?)).await?;
        self.evidence.verify(operator.legacy).await
    }

    async fn verify(self, operator: &Operator<'_>) -> Result<()> {
        operator.ensure_none_lost(self.writer).await?;
        self.evidence.verify(operator.legacy).await?;
        self.worker_stayed_ready.await
    }
}

/// Waits for `open-gate --wait` to end, and for the whole cluster. Then shuts the legacy control plane down.
pub async fn grow(operator: &Operator<'_>, mut open_gate: Daemon) -> Result<Vec<String>> {
    step("growing to full size");
    wait::within(LONG, "open-gate to end", async || {
        ensure!(!open_gate.is_running(), "{}", process::tail(open_gate.log(), 3));
        Ok(())
    })
    .await?;
    let log = std::fs::read_to_string(open_gate.log())?;
    ensure!(log.contains("The control plane is at full size"), "{log}");
    let machines = operator.settled(3, 1).await?;

    step("decommissioning");
    let legacy = operator.legacy;
    for machine in legacy.control_planes.iter().chain(&legacy.etcd) {
        legacy.balancer.remove(machine).await?;
        machine.destroy().await?;
    }
    nothing_stale_remains(operator, &machines).await?;
    Ok(machines)
}

/// Gives the template, and the Machines, which are the very ones that took over from the legacy members.
async fn finish_and_grow(operator: &Operator<'_>, moving: Move<'_>) -> Result<(String, Vec<String>)> {
    let uids = moving.finish().await?;
    let machines = grow(operator, moving.open_gate).await?;
    assert_eq!(operator.uids().await?, uids);
    // On two cores, a machine of the rolling update needs longer for its Node.
    operator.apply(&health_check(operator.management.version, LONG.as_secs())).await?;
    Ok((moving.template, machines))
}

/// Applies the template again, as GitOps would, then changes it so that every control plane is replaced.
async fn roll(operator: &Operator<'_>, template: &str, before: &[String]) -> Result<Vec<String>> {
    step("applying the template again");
    operator.apply(template).await?;
    tokio::time::sleep(Duration::from_secs(5)).await;
    assert_eq!(operator.settled(3, 1).await?, before, "an unchanged template replaced Machines");

    step("a rolling update");
    let scheduler = json!({"scheduler": {"extraArgs": [{"name": "profiling", "value": "false"}]}});
    let change = json!({"spec": {"kubeadmConfigSpec": {"clusterConfiguration": scheduler}}});
    operator.apply(&patched(template, "KubeadmControlPlane", &change)?).await?;
    let after = wait::within(2 * LONG, "every control plane to be replaced", async || {
        let now = operator.settled(3, 1).await?;
        ensure!(now.iter().all(|name| !before.contains(name)), "still {now:?}");
        Ok(now)
    })
    .await?;
    nothing_stale_remains(operator, &after).await?;
    Ok(after)
}

async fn nothing_stale_remains(operator: &Operator<'_>, control_planes: &[String]) -> Result<()> {
    let (legacy, api) = (operator.legacy, operator.legacy.api()?);
    let machines = operator.control_plane_machines().await?;
    for machine in &machines {
        let annotations = machine["metadata"]["annotations"].to_string();
        ensure!(!annotations.contains("etcd-handoff"), "{} still has {annotations}", name_of(machine));
    }
    let addresses = items(&machines[0]["status"]["addresses"]).iter();
    let address =
        addresses.filter_map(|entry| entry["address"].as_str()?.parse().ok()).next().expect("an address");
    let endpoint = clients::etcd::Endpoint::at(address, 2379);
    let members =
        clients::etcd::Connection::new(&endpoint, &legacy.etcd_credentials()?).await?.members().await?;
    let mut members: Vec<_> = members.into_iter().map(|member| member.name).collect();
    members.sort();
    assert_eq!(members, control_planes);

    wait::until("only Cluster API's control-plane Nodes", async || {
        let selector = [("labelSelector", clients::kubeadm::CONTROL_PLANE_LABEL)];
        let nodes = api.list(&Resource::new("v1", "nodes"), &selector).await?;
        let nodes: Vec<_> = nodes.iter().map(name_of).collect();
        ensure!(nodes == control_planes, "there are {nodes:?}");
        Ok(())
    })
    .await?;
    let config = Resource::new("v1", "configmaps").within("kube-system").named("kubeadm-config");
    let config = api.get(&config).await?.unwrap_or_default()["data"].to_string();
    for leftover in ["initial-cluster", "external", "disabled"] {
        ensure!(!config.contains(leftover), "kubeadm-config has {leftover}: {config}");
    }
    Ok(())
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn stacked_etcd_through_real_cloud_init_to_three_machines() -> Result<()> {
    let lab = Lab::kind().await?;
    let legacy = Legacy::start(&lab, Layout::Stacked(1), customised()).await?;
    let management = Management::with_controllers(&lab).await?;
    let provider = LabProvider::new(&lab, &management, &legacy.balancer);
    let operator = Operator { legacy: &legacy, management: &management };
    let mut users = users_of(&legacy).await?;
    let scenario = async {
        let moving =
            Move::with_a_twin_that_refuses(&operator, &operator.cloud_init_template().await?, &[]).await?;
        let (template, machines) = finish_and_grow(&operator, moving).await?;
        users.verify_so_far(&operator).await?;
        for name in roll(&operator, &template, &machines).await? {
            let machine = provider.machine(&name)?;
            assert!(!machine.exists("/var/lib/etcd-handoff/state.json"), "a hook acted on {name}");
        }
        users.verify(&operator).await
    };
    provider.serve(operator.keeping_evidence(scenario)).await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn external_etcd_through_the_stock_docker_provider_to_three_machines_at_a_new_endpoint() -> Result<()> {
    let lab = Lab::kind().await?;
    let legacy = Legacy::start(&lab, Layout::External(3), customised()).await?;
    let mut management = Management::with_controllers(&lab).await?;
    capi::start_docker_provider(&lab, &mut management).await?;
    let operator = Operator { legacy: &legacy, management: &management };
    let mut users = users_of(&legacy).await?;
    let scenario = async {
        let provider = operator.provider_template(NODE_IMAGE).await?;
        let moving =
            Move::with_a_twin_that_refuses(&operator, &provider, &["--endpoint", "provider"]).await?;
        moving.abort_and_start_over().await?;
        let (template, machines) = finish_and_grow(&operator, moving).await?;
        users.verify_so_far(&operator).await?;
        roll(&operator, &template, &machines).await?;
        users.verify(&operator).await
    };
    tokio::select! {
        outcome = operator.keeping_evidence(scenario) => outcome,
        failure = capi::keep_behind(&legacy.balancer, &lab, &management) => failure,
    }
}

/// The result names the dead machine, whose Machine is protected and whose member is still there.
#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn a_machine_that_dies_before_the_gate_opens_is_remediated() -> Result<()> {
    let lab = Lab::kind().await?;
    let legacy = Legacy::start(&lab, Layout::Stacked(1), customised()).await?;
    let management = Management::with_controllers(&lab).await?;
    let provider = LabProvider::new(&lab, &management, &legacy.balancer);
    let operator = Operator { legacy: &legacy, management: &management };
    let scenario = async {
        let (objects, writer) = (operator.cloud_init_template().await?, legacy.api_writer()?);
        let moving = Move::smooth(&operator, &objects).await?;
        let doomed = moving.machine_in_place(2).await?;
        moving.open_gate.signal(Signal::SIGSTOP)?;
        let mut survivors = moving.finish().await?;
        doomed.destroy().await?;
        survivors.remove(doomed.name());
        // Until its Node says otherwise, Cluster API takes it for healthy.
        let (api, node) = (legacy.api()?, Resource::new("v1", "nodes").named(doomed.name()));
        wait::until_true("its Node to be lost", async || {
            Ok(api.get(&node).await?.is_some_and(|node| !has_condition(&node, "Ready")))
        })
        .await?;
        // Its replacement needs longer for its Node.
        operator.apply(&health_check(operator.management.version, LONG.as_secs())).await?;
        moving.open_gate.signal(Signal::SIGCONT)?;

        grow(&operator, moving.open_gate).await?;
        let uids = operator.uids().await?;
        assert!(!uids.contains_key(doomed.name()), "{uids:?}");
        assert!(
            survivors.iter().all(|(name, uid)| uids.get(name) == Some(uid)),
            "{survivors:?}, then {uids:?}"
        );
        operator.ensure_none_lost(writer).await
    };
    provider.serve(operator.keeping_evidence(scenario)).await
}

/// As with the shell scripts: a new endpoint, nothing is armed to retire, and KubeadmControlPlane races
/// `postkubeadm` to remove the legacy member. The hold lets KubeadmControlPlane win.
#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn stacked_etcd_through_real_cloud_init_without_the_gate() -> Result<()> {
    let lab = Lab::kind().await?;
    let legacy = Legacy::start(&lab, Layout::Stacked(1), customised()).await?;
    let management = Management::with_controllers(&lab).await?;
    let balancer = Balancer::start(&lab, "new-balancer", legacy.settings.kubernetes).await?;
    let provider = LabProvider::new(&lab, &management, &balancer);
    let operator = Operator { legacy: &legacy, management: &management };
    let users = users_of(&legacy).await?;
    let scenario = async {
        let template = operator
            .generate_template(
                &operator.cloud_init_template().await?,
                &["--endpoint", "provider", "--members=1"],
            )
            .await?;
        operator.create_secrets(false).await?;
        operator.apply(&template).await?;
        let first = provider.machine(&operator.first_machine(None).await?)?;
        legacy.balancer.add(&first).await?;
        let output = wait::within(LONG, "cloud-init to end", async || cloud_init::output_of(&first)).await?;
        assert_eq!(first.handoff(&["status"]).await?.json()["phase"], "verified", "{output}");

        step("KubeadmControlPlane removes the legacy member");
        wait::within(LONG, "the legacy member to vanish", async || {
            ensure!(!legacy.member_names(&first).await?.contains(&"legacy-1".into()));
            Ok(())
        })
        .await?;
        assert_eq!(first.handoff(&["abort"]).await?.exited(3)?.refusals(), ["no-way-back"]);
        let finish = first.handoff(&["finish"]).await?.ok()?;
        ensure!(finish.stderr.contains("Run `etcd-handoff retire` there now"), "{finish}");
        legacy.control_planes[0].handoff(&["retire"]).await?.ok()?;

        grow(&operator, operator.start_open_gate(&["--delete-legacy-nodes"])?).await?;
        users.verify(&operator).await
    };
    provider.serve(operator.keeping_evidence(scenario)).await
}
