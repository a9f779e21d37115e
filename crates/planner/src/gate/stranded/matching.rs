//! How the scheduler matches a pod with one Node.

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, PodSpec, Taint, Toleration};

use super::registration;
use crate::gate::{Node, Pod};

const CORDONED: &str = "node.kubernetes.io/unschedulable";
/// These taints follow the Node's own fields with a delay, so [`is_available`] reads the fields instead.
const MIRRORING_TAINTS: [&str; 3] =
    [CORDONED, "node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];

/// At least one of the selector's terms must match. An empty term matches no Node.
pub fn selects(selector: &NodeSelector, node: &Node) -> bool {
    selector.node_selector_terms.iter().any(|term| {
        let labels = term.match_expressions.as_deref().unwrap_or_default();
        let fields = term.match_fields.as_deref().unwrap_or_default();
        !(labels.is_empty() && fields.is_empty())
            && labels.iter().all(|it| holds(it, node.label(&it.key)))
            // `matchFields` supports only `metadata.name`.
            && fields.iter().all(|it| holds(it, Some(node.name())))
    })
}

pub fn requirements(selector: &NodeSelector) -> impl Iterator<Item = &NodeSelectorRequirement> {
    let terms = selector.node_selector_terms.iter();
    terms.flat_map(|term| term.match_expressions.iter().chain(&term.match_fields).flatten())
}

/// The keys of the Node labels that a pod requires, avoids, prefers or spreads over.
pub fn selected_keys(spec: &PodSpec) -> impl Iterator<Item = &str> {
    let affinity = || spec.affinity.iter().flat_map(|it| &it.node_affinity);
    let required = affinity().flat_map(|it| &it.required_during_scheduling_ignored_during_execution);
    let preferred =
        affinity().flat_map(|it| &it.preferred_during_scheduling_ignored_during_execution).flatten();
    let preferred = preferred.flat_map(|it| &it.preference.match_expressions).flatten();
    let spread = spec.topology_spread_constraints.iter().flatten().map(|it| &it.topology_key);
    let keys = required.flat_map(requirements).chain(preferred).map(|it| &it.key).chain(spread);
    keys.chain(spec.node_selector.iter().flat_map(|labels| labels.keys())).map(String::as_str)
}

fn holds(requirement: &NodeSelectorRequirement, found: Option<&str>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let is_listed = found.is_some_and(|found| values.iter().any(|value| value == found));
    let number = |text: Option<&str>| text?.parse::<i64>().ok();
    let numbers = number(found).zip(number(values.first().map(String::as_str)));
    match requirement.operator.as_str() {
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
pub fn barring_taints(pod: &Pod, node: &Node) -> impl Iterator<Item = String> {
    let bars = move |taint: &&Taint| {
        // A pod with a `nodeName` bypasses the scheduler, and the kubelet enforces only NoExecute.
        let applies =
            taint.effect == "NoExecute" || (taint.effect == "NoSchedule" && pod.pinned_to.is_none());
        applies && !MIRRORING_TAINTS.contains(&taint.key.as_str()) && !tolerates(pod, taint)
    };
    node.spec.taints.iter().flatten().filter(bars).map(registration::written)
}

pub fn is_available(pod: &Pod, node: &Node) -> bool {
    let cordon = || Taint { key: CORDONED.into(), effect: "NoSchedule".into(), ..Taint::default() };
    node.is_ready() && (!node.is_cordoned() || pod.pinned_to.is_some() || tolerates(pod, &cordon()))
}

fn tolerates(pod: &Pod, taint: &Taint) -> bool {
    let covers = |field: &Option<String>, taints: &str| ["", taints].contains(&or_empty(field));
    pod.tolerations.iter().any(|Toleration { key, operator, value, effect, .. }| {
        let has_value = match or_empty(operator) {
            "Exists" => true,
            "" | "Equal" => or_empty(value) == or_empty(&taint.value),
            _ => false,
        };
        covers(key, &taint.key) && covers(effect, &taint.effect) && has_value
    })
}

fn or_empty(field: &Option<String>) -> &str {
    field.as_deref().unwrap_or_default()
}
