//! Clusters as installers and guides lay them out, moved by the manual's commands under Cluster API's controllers.

mod keepalived;
mod kubespray;

use anyhow::{Result, ensure};
use clients::kube::items;
use lab::cluster::Legacy;
use lab::process::{self, Daemon};
use lab::scenario::stays_ready;
use lab::wait;
use lab::writer::{Connections, Writer};
use serde_json::json;

use crate::capi::operator::{CONTROL_PLANES, LONG, Operator, patched, step};

/// Starts two writers, and watches `legacy-worker`. The check that it returns ends that.
pub async fn users_of(legacy: &Legacy) -> Result<impl Future<Output = Result<()>> + use<>> {
    let api = legacy.api()?;
    let worker_stayed_ready = stays_ready(api.clone(), "legacy-worker").await?;
    let writers = [
        ("new connections", Writer::to_api(legacy.admin()?, Connections::Fresh)?),
        ("a kept connection", Writer::to_api(legacy.admin()?, Connections::Kept)?),
    ];
    Ok(async move {
        for (kind, writer) in writers {
            let writes = writer.stop()?;
            let (lost, failed) = (writes.lost_at(&api).await?, writes.failures());
            step(&format!(
                "on {kind}: {} writes acknowledged, {} lost, longest stall {:.2?}, {} failed: {failed:?}",
                writes.acknowledged(),
                lost.len(),
                writes.longest_stall(),
                failed.len(),
            ));
            ensure!(lost.is_empty(), "acknowledged writes were lost: {lost:?}");
        }
        worker_stayed_ready.await
    })
}

fn is_bare(operator: &Operator<'_>) -> bool {
    operator.legacy.control_planes[0].is_bare()
}

/// With a new worker on kind nodes only, where its kubelet is real.
async fn provider_template(operator: &Operator<'_>) -> Result<String> {
    let workers = json!({"spec": {"replicas": u8::from(!is_bare(operator))}});
    patched(&operator.cloud_init_template().await?, "MachineDeployment", &workers)
}

/// Waits until KubeadmControlPlane has the cluster, and on kind nodes until every Machine is Ready.
async fn adopted(operator: &Operator<'_>, open_gate: &mut Daemon) -> Result<()> {
    step("the gate opens");
    let management = operator.management;
    wait::within(LONG, "KubeadmControlPlane to adopt the cluster", async || {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        let kubeconfig = management.get("secrets", "prod-kubeconfig").await?;
        let control_plane = management.get(CONTROL_PLANES, "prod-control-plane").await?;
        ensure!(
            items(&kubeconfig["metadata"]["ownerReferences"])
                .iter()
                .any(|it| it["kind"] == "KubeadmControlPlane")
                && control_plane["status"]["initialization"]["controlPlaneInitialized"] == true
                && (is_bare(operator) || !open_gate.is_running()),
            "{}",
            process::tail(open_gate.log(), 3)
        );
        Ok(())
    })
    .await?;
    if !is_bare(operator) {
        operator.settled(3, 1).await?;
    }
    let names = Vec::from_iter(operator.uids().await?.into_keys());
    let machines = operator.legacy.lab.machines();
    let new = machines.iter().find(|it| it.name() == names[0]).expect("the Machine has booted");
    assert_eq!(operator.legacy.member_names(new).await?, names);
    assert_eq!(names.len(), 3);
    Ok(())
}
