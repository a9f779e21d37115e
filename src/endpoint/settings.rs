//! On a control plane: the objects that name the API's address.

use std::time::Duration;

use anyhow::Result;
use clients::kube::{Client, Resource, items, name_of, namespace_of};
use clients::kubeadm::PKI;
use clients::network;
use planner::gate::ControllerKind;
use serde_json::Value;

use super::field::{BEFORE, Field, annotate};
use super::{Change, rollout};
use crate::capi::api_endpoint::ApiEndpoint;
use crate::capi::gate::retrying::with_retries;
use crate::handoff::checks::shared_endpoint::bound_to_a_node;
use crate::handoff::cluster::api;
use crate::handoff::cluster::legacy::{CLUSTER_INFO, KUBE_PROXY, KUBEADM_CONFIG, LegacyCluster};
use crate::handoff::cluster::objects::{Collection, ConfigMap, Objects};
use crate::handoff::cluster::scheduling::collection_of;
use crate::handoff::cluster::workloads::{HostSetting, Workloads};
use crate::host::survey::Stored;

pub const API_TIMEOUT: Duration = Duration::from_secs(20);
/// On `kubeadm-config`, from the first change to the last.
const PENDING: &str = "etcd-handoff/endpoint-pending";
/// On the pod template of a workload that reads a changed ConfigMap, so that its pods are replaced.
const RESTARTED_FOR: &str = "etcd-handoff/endpoint";

pub async fn pending(objects: &Objects) -> Result<Option<ApiEndpoint>> {
    let config = objects.get::<ConfigMap>(KUBEADM_CONFIG).await?;
    Ok(config.and_then(|it| it.metadata.annotations.get(PENDING)?.parse().ok()))
}

pub async fn earlier_server(objects: &Objects) -> Result<Option<String>> {
    for path in [KUBE_PROXY, CLUSTER_INFO] {
        if let Some(saved) =
            objects.get::<ConfigMap>(path).await?.and_then(|mut it| it.metadata.annotations.remove(BEFORE))
        {
            return Ok(serde_json::from_str(&saved).ok());
        }
    }
    Ok(None)
}

struct Editor<'a> {
    api: Client,
    change: &'a Change,
    changes: Vec<String>,
}

impl<'a> Editor<'a> {
    async fn of(cluster: &LegacyCluster, change: &'a Change) -> Result<Self> {
        let api = api::first_ready_at(&cluster.api_addresses, PKI.as_ref(), API_TIMEOUT).await?;
        Ok(Self { api, change, changes: Vec::new() })
    }

    /// Returns the object as it was and as it is to be, unless it does not exist.
    async fn edit(
        &self,
        address: &Resource,
        edit: impl Fn(&mut Value) -> Result<()>,
    ) -> Result<Option<[Value; 2]>> {
        with_retries(async || {
            let Some(before) = self.api.get(address).await? else { return Ok(None) };
            let mut after = before.clone();
            edit(&mut after)?;
            if after != before && !self.change.dry_run {
                self.api.replace(address, &after).await?;
            }
            Ok(Some([before, after]))
        })
        .await
    }

    /// Returns whether the ConfigMap differs from what it was before any `endpoint set`.
    async fn config_map(&mut self, path: &str, field: Field) -> Result<bool> {
        let (address, endpoint) =
            (Collection::of::<ConfigMap>().address(path), self.change.endpoint.as_ref());
        let Some([before, after]) = self.edit(&address, |it| field.set(it, endpoint)).await? else {
            return Ok(false);
        };
        if before != after {
            self.note(format!("the ConfigMap {path}"));
        }
        Ok(after["metadata"]["annotations"][BEFORE].is_string())
    }

    fn note(&mut self, what: String) {
        let to = self.change.endpoint.as_ref().map_or("back".into(), |it| format!("at {it}"));
        if !self.change.dry_run {
            tracing::info!("pointed {what} {to}");
        }
        self.changes.push(format!("Point {what} {to}"));
    }

    async fn set_pending(&self, endpoint: Option<&ApiEndpoint>) -> Result<bool> {
        let edit = |it: &mut Value| {
            annotate(it, PENDING, endpoint.map(ToString::to_string));
            Ok(())
        };
        let edited = self.edit(&Collection::of::<ConfigMap>().address(KUBEADM_CONFIG), edit).await?;
        Ok(edited.is_some_and(|[before, after]| before != after))
    }
}

/// All but `kubeadm-config`. Returns once the pods that read a changed object have been replaced.
pub async fn repoint(change: &Change) -> Result<Vec<String>> {
    let cluster = Stored::read().await?.cluster;
    let (mut editor, endpoint) = (Editor::of(&cluster, change).await?, change.endpoint.as_ref());
    editor.set_pending(endpoint).await?;
    let configured =
        cluster.config["controlPlaneEndpoint"].as_str().and_then(|it| network::host_and_port(it, 0));
    let mut config_maps = vec![
        (CLUSTER_INFO, Field::Kubeconfig("kubeconfig")),
        (KUBE_PROXY, Field::Kubeconfig("kubeconfig.conf")),
    ];
    let mut with_variables = Vec::new();
    for (setting, host) in Workloads::read(&cluster).await?.api_hosts {
        let is_an_endpoint =
            endpoint.is_none_or(|it| it.host == host) || configured.as_ref().is_some_and(|it| it.0 == host);
        match setting {
            // It has a shared address of its own.
            _ if !is_an_endpoint && bound_to_a_node(&host, &cluster).await.is_none() => {}
            HostSetting::ConfigMap { path, keys } => config_maps.push((path, Field::Keys(keys))),
            HostSetting::Variable { kind, path } => with_variables.push((kind, path)),
        }
    }
    let mut changed = Vec::new();
    for (path, field) in config_maps {
        changed.extend(editor.config_map(path, field).await?.then_some(path));
    }
    replace_the_pods(&mut editor, &changed, &with_variables).await?;
    Ok(editor.changes)
}

/// Of the workloads that read a `changed` ConfigMap, or have the address in their variables.
async fn replace_the_pods(
    editor: &mut Editor<'_>,
    changed: &[&str],
    with_variables: &[(ControllerKind, String)],
) -> Result<()> {
    let (change, endpoint) = (editor.change, editor.change.endpoint.as_ref());
    for kind in [ControllerKind::DaemonSet, ControllerKind::Deployment] {
        let collection = collection_of(kind);
        let concerns = |object: Value| {
            let (path, template) =
                (format!("{}/{}", namespace_of(&object), name_of(&object)), &object["spec"]["template"]);
            let is_here = |it: &&str| {
                it.strip_prefix(namespace_of(&object))?.strip_prefix('/').map(|name| reads(template, name))
            };
            let is_a_reader = changed.iter().any(|it| is_here(it) == Some(true));
            let (has_variables, is_marked) = (
                with_variables.contains(&(kind, path.clone())),
                template["metadata"]["annotations"][RESTARTED_FOR].is_string(),
            );
            (is_a_reader || has_variables || is_marked).then_some((path, is_a_reader, has_variables))
        };
        let concerned = editor.api.list_only(&collection.all(), &[], concerns).await?;
        for (path, is_a_reader, has_variables) in concerned.into_iter().flatten() {
            let edit = |object: &mut Value| {
                let mark = endpoint.filter(|_| is_a_reader).map(ToString::to_string);
                annotate(&mut object["spec"]["template"], RESTARTED_FOR, mark);
                if has_variables { Field::Variables.set(object, endpoint) } else { Ok(()) }
            };
            let (address, name) = (collection.address(&path), format!("the {} {path}", <&str>::from(kind)));
            let Some([before, after]) = editor.edit(&address, edit).await? else { continue };
            if before != after {
                editor.note(format!("the pods of {name}"));
            }
            if !change.dry_run {
                rollout::wait(&editor.api, &address, &before, &name).await?;
            }
        }
    }
    Ok(())
}

/// Whether a pod template takes anything from the ConfigMap.
fn reads(template: &Value, config_map: &str) -> bool {
    match template {
        Value::Object(fields) => fields.iter().any(|(key, value)| {
            (key.starts_with("configMap") && value["name"] == config_map) || reads(value, config_map)
        }),
        other => items(other).iter().any(|item| reads(item, config_map)),
    }
}

pub async fn conclude(change: &Change) -> Result<Vec<String>> {
    let mut editor = Editor::of(&Stored::read().await?.cluster, change).await?;
    editor.config_map(KUBEADM_CONFIG, Field::ClusterConfiguration).await?;
    if editor.set_pending(None).await? && editor.changes.is_empty() {
        editor.changes.push("End the run that was interrupted".into());
    }
    Ok(editor.changes)
}
