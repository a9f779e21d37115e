//! Reads what decides where pods can run: the Nodes, the volumes, the pods and their controllers.
//!
//! The objects are decoded only in part, and handed on one at a time, since there may be 150,000 of them.

mod convert;
pub(super) mod kinds;

use anyhow::Result;
use k8s_openapi::api::core::v1::PodSpec;
use planner::gate::{Controller, ControllerKind, Node, Object, PersistentVolume};
use prost::Message;
use serde::de::DeserializeOwned;

use self::kinds::{CronJob, DaemonSet, Job, Replicated, StatefulSet};
use super::objects::{self, Collection, Objects};

const FINISHED_PHASES: [&str; 2] = ["Succeeded", "Failed"];

/// etcd or the API.
pub trait Source {
    async fn each<T: Message + Default + DeserializeOwned>(
        &self,
        collection: &Collection,
        visit: impl FnMut(T),
    ) -> Result<()>;
}

impl Source for Objects {
    async fn each<T: Message + Default + DeserializeOwned>(
        &self,
        collection: &Collection,
        mut visit: impl FnMut(T),
    ) -> Result<()> {
        self.each_below(collection, "", |_, object| visit(object)).await
    }
}

pub async fn nodes(source: &impl Source, mut visit: impl FnMut(Node)) -> Result<()> {
    source.each(&Collection::of::<objects::Node>(), |node: kinds::Node| visit(node.into())).await
}

pub async fn volumes(source: &impl Source, mut visit: impl FnMut(PersistentVolume)) -> Result<()> {
    let collection = Collection::named("v1", "persistentvolumes");
    source.each(&collection, |volume: kinds::Volume| visit(volume.into())).await
}

pub async fn unfinished_pods(source: &impl Source, mut visit: impl FnMut(Object<PodSpec>)) -> Result<()> {
    let visit = |pod: kinds::Pod| {
        if !FINISHED_PHASES.contains(&pod.status.phase.as_str()) {
            visit(convert::pod(pod.metadata, pod.spec));
        }
    };
    source.each(&Collection::of::<objects::Pod>(), visit).await
}

pub fn collection_of(kind: ControllerKind) -> Collection {
    match kind {
        ControllerKind::CronJob => Collection::named("batch/v1", "cronjobs"),
        ControllerKind::DaemonSet => Collection::named("apps/v1", "daemonsets"),
        ControllerKind::Deployment => Collection::named("apps/v1", "deployments"),
        ControllerKind::Job => Collection::named("batch/v1", "jobs"),
        ControllerKind::ReplicaSet => Collection::named("apps/v1", "replicasets"),
        ControllerKind::ReplicationController => {
            Collection { directory: "controllers", ..Collection::named("v1", "replicationcontrollers") }
        }
        ControllerKind::StatefulSet => Collection::named("apps/v1", "statefulsets"),
    }
}

/// Finished Jobs are left out.
pub async fn controllers(
    source: &impl Source,
    kind: ControllerKind,
    mut visit: impl FnMut(Controller),
) -> Result<()> {
    let collection = &collection_of(kind);
    let of = |metadata, template: objects::Pod, is_idle| {
        Controller::new(kind, convert::pod(metadata, template.spec), is_idle)
    };
    match kind {
        ControllerKind::CronJob => {
            let visit = |it: CronJob| visit(of(it.metadata, it.spec.job_template.spec.template, true));
            source.each(collection, visit).await
        }
        ControllerKind::DaemonSet => {
            source.each(collection, |it: DaemonSet| visit(of(it.metadata, it.spec.template, false))).await
        }
        ControllerKind::Job => {
            let visit = |it: Job| {
                if !it.status.conditions.iter().any(|it| it.is("Complete") || it.is("Failed")) {
                    visit(of(it.metadata, it.spec.template, it.spec.suspend));
                }
            };
            source.each(collection, visit).await
        }
        ControllerKind::StatefulSet => {
            let visit = |StatefulSet { metadata, spec }| {
                let claim_templates =
                    spec.volume_claim_templates.into_iter().map(|it| it.metadata.name).collect();
                visit(Controller { claim_templates, ..of(metadata, spec.template, spec.replicas == Some(0)) })
            };
            source.each(collection, visit).await
        }
        ControllerKind::Deployment | ControllerKind::ReplicaSet | ControllerKind::ReplicationController => {
            let visit =
                |it: Replicated| visit(of(it.metadata, it.spec.template, it.spec.replicas == Some(0)));
            source.each(collection, visit).await
        }
    }
}
