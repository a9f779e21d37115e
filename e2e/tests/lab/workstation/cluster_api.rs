//! The four commands under Cluster API's own controllers.

use anyhow::Result;
use clients::kube::name_of;
use lab::capi::{LabProvider, Management};
use lab::cluster::{Layout, Legacy, kubespray};
use lab::machine::Machine;
use lab::network::Lab;
use lab::scenario::Evidence;
use lab::workstation::Workstation;
use serde_json::json;

use super::{BINARY, node_names, plain_cluster, reboots_have_no_effect, said};
use crate::capi::operator::{Operator, patched, step};
use crate::handoff::assert_says;
use crate::layouts::users_of;

/// With `provider.yaml`, which has a Secret and a MachineHealthCheck. Also gives the command line of `migrate`.
async fn desk_of(operator: &Operator<'_>, worker: &Machine) -> Result<(Workstation, String)> {
    let legacy = operator.legacy;
    let mut desk = Workstation::reaching(legacy.control_planes.iter().chain([worker])).await?;
    desk.kubeconfig = Some(operator.management.kubeconfig.clone());
    let objects = patched(
        &operator.cloud_init_template().await?,
        "MachineDeployment",
        &json!({"spec": {"replicas": 0}}),
    )?;
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "login"}, "stringData": {"password": "hunter2"}});
    let selector = json!({"matchLabels": {"cluster.x-k8s.io/control-plane": ""}});
    let check = json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineHealthCheck", "metadata": {"name": "control-planes"},
        "spec": {"clusterName": "prod", "selector": selector, "checks": {"nodeStartupTimeoutSeconds": 600}},
    });
    std::fs::write(desk.home().join("provider.yaml"), format!("{objects}\n---\n{secret}\n---\n{check}\n"))?;
    let line =
        format!("migrate prod --legacy root@legacy-1 --from provider.yaml --endpoint {}", legacy.endpoint);
    Ok((desk, line))
}

async fn is_paused(management: &Management) -> Result<bool> {
    Ok(management.get("machinehealthchecks", "control-planes").await?["metadata"]["annotations"]["cluster.x-k8s.io/paused"].is_string())
}

async fn four_commands(legacy: &Legacy, worker: &Machine) -> Result<()> {
    let management = Management::with_controllers(&legacy.lab).await?;
    let provider = LabProvider::new(&legacy.lab, &management, &legacy.balancer);
    let operator = Operator { legacy, management: &management };
    let scenario = async {
        let (desk, migrate) = desk_of(&operator, worker).await?;
        let old = &legacy.control_planes[0];
        [old, worker].iter().try_for_each(|it| anyhow::Ok(std::fs::remove_file(it.path(BINARY)?)?))?;
        let users_noticed_nothing = users_of(legacy).await?;
        let prepared = desk.on_a_terminal(&migrate, "y\nn\n").await?.exited(3)?;
        assert_says(&said(&prepared), &["must be prepared", "The move:", "(not-confirmed)"]);
        let evidence = Evidence::plant(legacy).await?;

        for (line, next) in [
            (format!("{migrate} --yes"), "etcd-handoff switch --cluster prod"),
            ("switch --cluster prod".into(), "etcd-handoff finish --cluster prod"),
            ("finish --cluster prod".into(), "etcd-handoff decommission --cluster prod"),
            ("decommission prod --yes".into(), "etcd-handoff decommission --wipe --cluster prod"),
        ] {
            let ran = desk.run(&line).await?.ok()?;
            step(&format!("{line}: {:.1?}", ran.took));
            assert!(!said(&ran).contains("hunter2"), "{ran}");
            assert_says(ran.stdout.lines().last().unwrap_or_default(), &[next]);
        }
        let mut expected = operator.settled(3, 0).await?;
        expected.insert(0, worker.name().into());
        assert_eq!(node_names(legacy).await?, expected);
        assert!(
            !operator
                .control_plane_machines()
                .await?
                .iter()
                .any(|it| it.to_string().contains("skip-remediation"))
        );
        assert!(!is_paused(&management).await? && !worker.exists(BINARY) && old.exists(BINARY));
        assert_says(&operator.status().await?["nextStep"].to_string(), &["--drain-legacy-workers"]);

        step("the legacy host is rebooted, and wiped");
        reboots_have_no_effect(legacy, &legacy.control_planes).await?;
        desk.admit(old).await?;
        desk.run("decommission prod --wipe --yes").await?.ok()?;
        let left = "grep -rl 'PRIVATE KEY' /etc/kubernetes/ /etc/ssl/etcd || true; find /var/lib/etcd* -type f -size +1M";
        assert_eq!(old.sh(left).await?, "");
        let files = desk.files()?;
        assert!(
            files.len() == 3 && files[0].ends_with(".db 600") && files[1] == "prod.yaml 644",
            "{files:?}"
        );
        evidence.verify(legacy).await?;
        users_noticed_nothing.await
    };
    provider.serve(operator.keeping_evidence(scenario)).await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn a_plain_cluster_goes_to_three_machines_and_its_host_is_switched_off() -> Result<()> {
    let (legacy, worker) = plain_cluster(&Lab::kind().await?, Layout::Stacked(1)).await?;
    four_commands(&legacy, &worker).await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn so_does_kubesprays_default_layout() -> Result<()> {
    let (legacy, worker) = kubespray::start_without_a_balancer(&Lab::kind().await?).await?;
    four_commands(&legacy, &worker).await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn migrate_is_killed_at_each_step_and_starts_over_after_an_abort() -> Result<()> {
    let lab = Lab::bare()?;
    let (legacy, worker) = plain_cluster(&lab, Layout::Stacked(1)).await?;
    let management = Management::with_controllers(&lab).await?;
    let provider = LabProvider::new(&lab, &management, &legacy.balancer);
    let operator = Operator { legacy: &legacy, management: &management };
    let scenario = async {
        let (desk, unconfirmed) = desk_of(&operator, &worker).await?;
        let (old, migrate) = (&legacy.control_planes[0], format!("{unconfirmed} --yes"));
        std::fs::remove_file(old.path(BINARY)?)?;
        let users_noticed_nothing = users_of(&legacy).await?;
        let of_the_endpoint = ["certificate", "settings", "kubelet", "proxy", "kubeadm-config"]
            .map(|it| format!("endpoint-{it}"));
        for point in of_the_endpoint.iter().map(String::as_str).chain(["write-template"]) {
            desk.kill_after(point, &migrate).await?;
        }

        let own_output = desk.run(&migrate.replace("provider.yaml", "./prod.yaml")).await?.exited(2)?;
        assert_says(&own_output.stderr, &["give your own file another name"]);

        step("nothing changes without consent, or over another cluster's Secret");
        assert_eq!(desk.run(&format!("{unconfirmed} -o json")).await?.refusals(), ["not-confirmed"]);
        assert!(management.list("secrets").await?.is_empty() && !old.exists(BINARY));
        management
            .kubectl(&["create", "secret", "generic", "prod-sa", "--from-literal=a=b"], "")
            .await?
            .ok()?;
        assert_eq!(desk.run(&format!("{migrate} -o json")).await?.refusals(), ["foreign-secret"]);
        management.kubectl(&["delete", "secret", "prod-sa"], "").await?.ok()?;

        for point in ["create-secret", "create-secret:2", "install", "arm"] {
            desk.kill_after(point, &migrate).await?;
        }
        assert_says(&desk.run(&format!("{migrate} --no-apply")).await?.ok()?.stdout, &["commit prod.yaml"]);
        assert!(management.list("clusters").await?.is_empty());
        for point in ["apply-object:3", "apply"] {
            desk.kill_after(point, &migrate).await?;
        }
        assert!(is_paused(&management).await?);
        for point in ["verified", "verified:3"] {
            desk.kill_after(point, &migrate).await?;
        }
        let held = desk.on_a_terminal(&unconfirmed, "y\n").await?.ok()?;
        assert_says(&said(&held), &["├─Machines", "Next step: `etcd-handoff switch --cluster prod`"]);
        assert!(!is_paused(&management).await? && legacy.member_names(old).await?.len() == 4);
        assert_eq!(management.secret("login", "password").await?, "hunter2");
        let template = std::fs::read_to_string(desk.home().join("prod.yaml"))?;
        assert!(!template.contains("hunter2") && desk.files()? == ["prod.yaml 644", "provider.yaml 644"]);
        let reapplied = management.kubectl(&["apply", "-f", "-"], &template).await?.ok()?;
        assert!(
            !reapplied.stderr.contains("missing") && !reapplied.stdout.contains("created"),
            "{reapplied}"
        );

        step("abort, and the same command again");
        let first = operator.uids().await?;
        desk.run("abort --cluster prod").await?.ok()?;
        assert_says(&desk.run(&migrate).await?.ok()?.stdout, &["Delete the Machines", "The handoff holds"]);
        assert!(operator.control_plane_machines().await?.iter().all(|it| !first.contains_key(name_of(it))));
        users_noticed_nothing.await
    };
    provider.serve(operator.keeping_evidence(scenario)).await
}
