//! On a control plane: the objects that name the API's address. Each keeps the earlier value in an annotation.

use std::time::Duration;

use anyhow::{Context, Result};
use clients::kube::{Client, Resource, items, name_of, namespace_of};
use clients::kubeadm::PKI;
use clients::{network, yaml};
use planner::gate::ControllerKind;
use serde_json::{Value, json};

use super::{Change, rollout};
use crate::capi::api_endpoint::ApiEndpoint;
use crate::capi::gate::retrying::with_retries;
use crate::capi::template::tree::value_at;
use crate::handoff::checks::shared_endpoint::bound_to_a_node;
use crate::handoff::cluster::api;
use crate::handoff::cluster::legacy::{CLUSTER_INFO, KUBE_PROXY, KUBEADM_CONFIG, LegacyCluster};
use crate::handoff::cluster::objects::{Collection, ConfigMap, Objects};
use crate::handoff::cluster::scheduling::collection_of;
use crate::handoff::cluster::workloads::{HOST_VARIABLE, HostSetting, PORT_VARIABLE, Workloads};
use crate::host::survey::Stored;
use crate::node::kubeconfig::SERVER;

pub const API_TIMEOUT: Duration = Duration::from_secs(20);
/// The earlier value, as JSON.
const BEFORE: &str = "etcd-handoff/endpoint-before";
/// On `kubeadm-config`, from the first change to the last.
const PENDING: &str = "etcd-handoff/endpoint-pending";
/// On the pod template of a workload that reads a changed ConfigMap, so that its pods are replaced.
const RESTARTED_FOR: &str = "etcd-handoff/endpoint";

/// Where an object has the address.
#[derive(Clone, Copy)]
enum Field {
    /// In the kubeconfig under this key.
    Kubeconfig(&'static str),
    ClusterConfiguration,
    /// Under these keys for the host and the port.
    Keys([&'static str; 2]),
    Variables,
}

impl Field {
    fn document(object: &Value, key: &str) -> Result<yaml::Document> {
        let parsed = yaml::parse_mapping(object["data"][key].as_str().unwrap_or_default().as_bytes());
        parsed.with_context(|| format!("cannot read {key} in the ConfigMap {}", name_of(object)))
    }

    fn value_for(self, endpoint: &ApiEndpoint) -> Value {
        match self {
            Self::Kubeconfig(_) => json!(format!("https://{endpoint}")),
            Self::ClusterConfiguration => json!(endpoint.to_string()),
            Self::Keys(_) | Self::Variables => json!([endpoint.host, endpoint.port.to_string()]),
        }
    }

    /// Writes `value`, and returns what was there. Null stands for a missing field.
    fn replace(self, object: &mut Value, value: &Value) -> Result<Value> {
        let swap = |parent: &mut Value, key: &str, value: &Value| match parent.as_object_mut() {
            Some(fields) if value.is_null() => fields.shift_remove(key).unwrap_or_default(),
            Some(fields) => fields.insert(key.into(), value.clone()).unwrap_or_default(),
            None => Value::Null,
        };
        let mut within = |key, pointer: &str| {
            let (mut document, (parent, field)) =
                (Self::document(object, key)?, pointer.rsplit_once('/').unwrap_or_default());
            let parent =
                document.value.pointer_mut(parent).with_context(|| format!("{key} names no server"))?;
            let before = swap(parent, field, value);
            object["data"][key] = json!(document.text());
            Ok(before)
        };
        match self {
            Self::Kubeconfig(key) => within(key, SERVER),
            Self::ClusterConfiguration => within("ClusterConfiguration", "/controlPlaneEndpoint"),
            Self::Keys(keys) => {
                Ok((0..2).map(|at| swap(&mut object["data"], keys[at], &value[at])).collect())
            }
            Self::Variables => Ok(replace_variables(&mut object["spec"]["template"]["spec"], value)),
        }
    }

    /// Points `object` at `endpoint`, or back.
    fn set(self, object: &mut Value, endpoint: Option<&ApiEndpoint>) -> Result<()> {
        let saved = object["metadata"]["annotations"][BEFORE].as_str().map(serde_json::from_str::<Value>);
        match (endpoint, saved) {
            (Some(endpoint), saved) => {
                let before = self.replace(object, &self.value_for(endpoint))?;
                if saved.is_none() && before != self.value_for(endpoint) {
                    annotate(object, BEFORE, Some(before.to_string()));
                }
            }
            (None, Some(saved)) => {
                self.replace(object, &saved.with_context(|| format!("the annotation {BEFORE} is damaged"))?)?;
                annotate(object, BEFORE, None);
            }
            (None, None) => {}
        }
        Ok(())
    }
}

/// Changes each container that has the host as a literal, and returns what the first had.
fn replace_variables(pod: &mut Value, value: &Value) -> Value {
    let lists = pod.as_object_mut().into_iter().flatten().filter(|(name, _)| name.ends_with("ontainers"));
    let containers = lists.filter_map(|(_, list)| list.as_array_mut()).flatten();
    let mut before = None;
    for variables in containers.filter_map(|it| it.get_mut("env")?.as_array_mut()) {
        let value_of = |name| variables.iter().find(|it| it["name"] == name).map(|it| it["value"].clone());
        let Some(host @ Value::String(_)) = value_of(HOST_VARIABLE) else { continue };
        before.get_or_insert(json!([host, value_of(PORT_VARIABLE)]));
        for (name, value) in [HOST_VARIABLE, PORT_VARIABLE].into_iter().zip(items(value)) {
            let entry = json!({"name": name, "value": value});
            match variables.iter().position(|it| it["name"] == name) {
                Some(at) if value.is_null() => drop(variables.remove(at)),
                Some(at) => variables[at] = entry,
                None => variables.extend((!value.is_null()).then_some(entry)),
            }
        }
    }
    before.unwrap_or(value.clone())
}

fn annotate(object: &mut Value, key: &str, value: Option<String>) {
    match value {
        Some(value) => *value_at(object, &["metadata", "annotations", key]) = json!(value),
        None => drop(
            object.pointer_mut("/metadata/annotations").and_then(|it| it.as_object_mut()?.shift_remove(key)),
        ),
    }
}

pub async fn pending(objects: &Objects) -> Result<Option<ApiEndpoint>> {
    let config = objects.get::<ConfigMap>(KUBEADM_CONFIG).await?;
    Ok(config.and_then(|it| it.metadata.annotations.get(PENDING)?.parse().ok()))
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
        let edit = |it: &mut Value| Ok(annotate(it, PENDING, endpoint.map(ToString::to_string)));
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
    Ok(editor.changes)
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

#[test]
fn each_field_goes_there_and_back() {
    let variables = json!([{"name": "A", "value": "1"}, {"name": HOST_VARIABLE, "value": "10.0.0.1"}]);
    let pod = json!({"initContainers": [{"env": variables}], "containers": [{"env": variables}, {"name": "plain"}]});
    for (field, mut object) in [
        (Field::Kubeconfig("k"), json!({"data": {"k": "clusters:\n- cluster:\n    server: https://a:1\n"}})),
        (
            Field::ClusterConfiguration,
            json!({"data": {"ClusterConfiguration": "kind: ClusterConfiguration\n"}}),
        ),
        (Field::Keys(["h", "p"]), json!({"data": {"h": "localhost"}})),
        (Field::Variables, json!({"spec": {"template": {"spec": pod}}})),
    ] {
        object["metadata"] = json!({"annotations": {}});
        let original = object.clone();
        for endpoint in ["first:6443", "api:8443", "api:8443"] {
            field.set(&mut object, Some(&endpoint.parse().unwrap())).unwrap();
        }
        let text = object.to_string();
        assert!(text.contains("api") && text.contains("8443") && !text.contains("first"), "{text}");
        field.set(&mut object, None).unwrap();
        assert_eq!(object, original);
    }
}
