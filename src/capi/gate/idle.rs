//! Reads what may need a Node although it has no pod there: idle workloads, and local volumes with a claim.

use anyhow::Result;
use clients::kube::Request;
use k8s_openapi::api::core::v1::PersistentVolumeClaimSpec;
use planner::gate::{Controller, ControllerKind, Node, Nodes, Object, PersistentVolume, Pod};
use prost::Message;
use serde::de::DeserializeOwned;
use strum::VariantArray;

use super::retrying::{RetryingClient, with_retries};
use super::workload_objects::PODS_TIMEOUT;
use crate::handoff::cluster::api_list;
use crate::handoff::cluster::objects::Collection;
use crate::handoff::cluster::scheduling::{self, Source};

impl Source for RetryingClient {
    async fn each<T: Message + Default + DeserializeOwned>(
        &self,
        collection: &Collection,
        mut visit: impl FnMut(T),
    ) -> Result<()> {
        let client = self.0.clone().with_timeout(PODS_TIMEOUT);
        let send = async |request: Request| with_retries(async || client.send(request.clone()).await).await;
        api_list::each(collection, None, send, |_, object| visit(object)).await
    }
}

/// A pod for each of those that fits one of the Nodes with these names, and for each such DaemonSet.
pub async fn read(api: &RetryingClient, names: &[String], nodes: Option<&Nodes>) -> Result<Vec<Pod>> {
    let all = nodes.iter().flat_map(|nodes| &nodes.all);
    let (leaving, others): (Vec<&Node>, Vec<_>) =
        all.partition(|node| names.iter().any(|it| it == node.name()));
    let (mut idle, mut volumes) = (Vec::new(), Vec::new());
    if leaving.is_empty() {
        return Ok(idle);
    }
    let fits_one = |pod: &Pod, nodes: &[&Node]| nodes.iter().any(|node| pod.fits(node));
    // Nearly every ReplicaSet is an old revision of a Deployment, so their long list is not read.
    for kind in ControllerKind::VARIANTS.iter().filter(|kind| **kind != ControllerKind::ReplicaSet) {
        let visit = |controller: Controller| {
            let pod = controller.next_pod();
            let counts = pod.belongs_to_node || (controller.is_idle && !controller.is_a_revision());
            idle.extend((counts && fits_one(&pod, &leaving)).then_some(pod));
        };
        scheduling::controllers(api, *kind, visit).await?;
    }
    let visit = |volume: PersistentVolume| {
        let Some(claim) = volume.claim().filter(|_| volume.required_affinity().is_some()) else { return };
        let pod = Pod::using(volume);
        volumes.extend((fits_one(&pod, &leaving) && !fits_one(&pod, &others)).then_some((claim, pod)));
    };
    scheduling::volumes(api, visit).await?;
    for (claim, pod) in volumes {
        if is_wanted(api, &claim, &pod).await? {
            idle.push(pod);
        }
    }
    Ok(idle)
}

/// Whoever deletes a claim gives its data up, and an ephemeral volume ends with its pod.
async fn is_wanted(api: &RetryingClient, claim: &str, user: &Pod) -> Result<bool> {
    let address = Collection::named("v1", "persistentvolumeclaims").address(claim);
    let Some(claim) = api.get::<Object<PersistentVolumeClaimSpec>>(&address).await? else { return Ok(false) };
    let is_bound = user.volumes.iter().any(|volume| claim.spec.volume_name.as_deref() == Some(volume.name()));
    Ok(is_bound && !claim.is_deleting() && !claim.is_owned_by("Pod"))
}
