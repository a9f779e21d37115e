//! A move to three machines under older Cluster API releases, and from Ignition.

use anyhow::Result;
use lab::capi::{LabProvider, Management, Release};
use lab::cluster::{Layout, Legacy};
use lab::network::Lab;
use lab::wait;
use serde_json::json;

use super::generate::customised;
use super::migrate::grow;
use super::mishaps::Move;
use super::operator::{Operator, patched, step};

#[derive(Clone, Copy, PartialEq)]
enum Format {
    CloudInit,
    Ignition,
}

/// Ignition has no templates, so providers fill the config in with a command.
fn with_ignition(objects: &str) -> Result<String> {
    let spec = json!({"format": "ignition", "preKubeadmCommands": ["sed -i s/@@NAME@@/$(hostname)/ /etc/kubeadm.yml"]});
    let objects = objects.replace("{{ local_hostname }}", "@@NAME@@");
    let objects = patched(&objects, "KubeadmControlPlane", &json!({"spec": {"kubeadmConfigSpec": spec}}))?;
    patched(&objects, "KubeadmConfigTemplate", &json!({"spec": {"template": {"spec": spec}}}))
}

async fn move_under(release: Release, format: Format) -> Result<()> {
    let lab = Lab::kind().await?;
    let legacy = Legacy::start(&lab, Layout::Stacked(1), customised()).await?;
    let management = Management::with_controllers_of(release, &lab).await?;
    let provider = LabProvider::new(&lab, &management, &legacy.balancer);
    let operator = Operator { legacy: &legacy, management: &management };
    let scenario = async {
        let (mut objects, writer) = (operator.cloud_init_template().await?, legacy.api_writer()?);
        if format == Format::Ignition {
            objects = with_ignition(&objects)?;
        }
        let moving = Move::smooth(&operator, &objects).await?;
        if format == Format::Ignition {
            reboot_in_the_hold(&moving).await?;
        }
        let uids = moving.finish().await?;
        grow(&operator, moving.open_gate).await?;
        assert_eq!(operator.uids().await?, uids, "KubeadmControlPlane replaced a Machine");
        operator.ensure_none_lost(writer).await
    };
    provider.serve(operator.keeping_evidence(scenario)).await
}

/// The unit is still enabled, and must not run kubeadm or the hooks again.
async fn reboot_in_the_hold(moving: &Move<'_>) -> Result<()> {
    step("a reboot in the hold");
    let machine = moving.machine_in_place(1).await?;
    let unit =
        async |property| machine.sh(&format!("systemctl show --value -p {property} kubeadm.service")).await;
    wait::until_true("the unit to end", async || Ok(unit("ActiveState").await? == "inactive\n")).await?;
    assert_eq!(unit("ExecMainStatus").await?, "0\n");
    machine.reboot().await?;
    moving.hold().await?;
    assert_eq!([unit("UnitFileState").await?, unit("ConditionResult").await?], ["enabled\n", "no\n"]);
    Ok(())
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn under_1_8_with_v1beta1() -> Result<()> {
    move_under(Release::V1_8, Format::CloudInit).await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn under_1_12_from_ignition_with_a_reboot() -> Result<()> {
    move_under(Release::V1_12, Format::Ignition).await
}
