//! How the scheduler matches a pod's spec with one Node.

use serde_json::{Value, json};

use crate::kube::{has_condition, items, name_of};
use crate::text;

const CORDONED: &str = "node.kubernetes.io/unschedulable";
/// These mirror the Node's own fields, a little later, so [`is_available`] reads the fields.
const MIRRORING_TAINTS: [&str; 3] =
    [CORDONED, "node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];

pub fn node_name(spec: &Value) -> Option<&str> {
    spec["nodeName"].as_str().filter(|name| !name.is_empty())
}

pub fn has_labels(labels: &Value, node: &Value) -> bool {
    labels.as_object().into_iter().flatten().all(|(key, value)| node["metadata"]["labels"][key] == *value)
}

pub fn shown(labels: &Value) -> String {
    let pairs = labels.as_object().into_iter().flatten();
    text::joined(pairs.map(|(key, value)| format!("{key}={}", string(value))), ",")
}

/// `selector` is a NodeSelector: one of its terms must hold, and an empty term holds nowhere.
pub fn selects(selector: &Value, node: &Value) -> bool {
    items(&selector["nodeSelectorTerms"]).iter().any(|term| {
        let (labels, fields) = (items(&term["matchExpressions"]), items(&term["matchFields"]));
        !(labels.is_empty() && fields.is_empty())
            && labels.iter().all(|it| holds(it, node["metadata"]["labels"][string(&it["key"])].as_str()))
            // The API allows no field but the name.
            && fields.iter().all(|it| holds(it, Some(name_of(node))))
    })
}

fn holds(requirement: &Value, found: Option<&str>) -> bool {
    let values = items(&requirement["values"]);
    let is_listed = found.is_some_and(|found| values.iter().any(|value| value == found));
    let number = |text: Option<&str>| text?.parse::<i64>().ok();
    let numbers = number(found).zip(number(values.first().and_then(Value::as_str)));
    match string(&requirement["operator"]) {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => found.is_some(),
        "DoesNotExist" => found.is_none(),
        "Gt" => numbers.is_some_and(|(found, bound)| found > bound),
        "Lt" => numbers.is_some_and(|(found, bound)| found < bound),
        _ => false,
    }
}

/// The taints that keep the pod off the Node, as `kubectl taint` writes them.
pub fn barring_taints(spec: &Value, node: &Value) -> impl Iterator<Item = String> {
    let bars = move |taint: &&Value| {
        // A pod that names its Node never meets the scheduler, and the kubelet heeds only NoExecute.
        let applies =
            taint["effect"] == "NoExecute" || (taint["effect"] == "NoSchedule" && node_name(spec).is_none());
        applies && !MIRRORING_TAINTS.contains(&string(&taint["key"])) && !tolerates(spec, taint)
    };
    items(&node["spec"]["taints"]).iter().filter(bars).map(|taint| {
        let [key, value, effect] = ["key", "value", "effect"].map(|field| string(&taint[field]));
        format!("{key}{}{value}:{effect}", if value.is_empty() { "" } else { "=" })
    })
}

pub fn is_available(spec: &Value, node: &Value) -> bool {
    let ignores_cordon =
        || node_name(spec).is_some() || tolerates(spec, &json!({"key": CORDONED, "effect": "NoSchedule"}));
    has_condition(node, "Ready") && (node["spec"]["unschedulable"] != true || ignores_cordon())
}

fn tolerates(spec: &Value, taint: &Value) -> bool {
    items(&spec["tolerations"]).iter().any(|toleration| {
        let covers = |field: &str| string(&toleration[field]).is_empty() || toleration[field] == taint[field];
        let has_value = match string(&toleration["operator"]) {
            "Exists" => true,
            "" | "Equal" => string(&toleration["value"]) == string(&taint["value"]),
            _ => false,
        };
        covers("key") && covers("effect") && has_value
    })
}

fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
