//! The API's address in an object, with the earlier value in an annotation.

use anyhow::{Context, Result};
use clients::kube::{items, name_of};
use clients::yaml;
use serde_json::{Value, json};

use crate::capi::api_endpoint::ApiEndpoint;
use crate::capi::template::tree::value_at;
use crate::handoff::cluster::workloads::{HOST_VARIABLE, PORT_VARIABLE};
use crate::node::kubeconfig::SERVER;

/// The earlier value, as JSON.
pub const BEFORE: &str = "etcd-handoff/endpoint-before";

/// Where an object has the address.
#[derive(Clone, Copy)]
pub enum Field {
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
    pub fn set(self, object: &mut Value, endpoint: Option<&ApiEndpoint>) -> Result<()> {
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

pub fn annotate(object: &mut Value, key: &str, value: Option<String>) {
    match value {
        Some(value) => *value_at(object, &["metadata", "annotations", key]) = json!(value),
        None => drop(
            object.pointer_mut("/metadata/annotations").and_then(|it| it.as_object_mut()?.shift_remove(key)),
        ),
    }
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
