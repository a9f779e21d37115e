//! Whether a cluster has room for more Nodes and their pods.

use std::collections::BTreeSet;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{PodSpec, ResourceQuota};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

/// How many ranges with the prefix length `mask` the controller manager can still hand out of `whole`.
/// `taken` has the Nodes' ranges, which may have other sizes, and the Services'.
pub fn free_pod_ranges(whole: IpNet, mask: u8, taken: impl IntoIterator<Item = IpNet>) -> u64 {
    let count_in = |network: IpNet| 2_u64.saturating_pow(mask.saturating_sub(network.prefix_len()).into());
    let overlapping = taken.into_iter().filter(|it| whole.contains(it) || it.contains(&whole));
    let widened = overlapping.filter_map(|it| IpNet::new(it.addr(), it.prefix_len().min(mask)).ok());
    let occupied = IpNet::aggregate(&widened.map(|it| it.trunc()).collect());
    occupied.into_iter().fold(count_in(whole), |free, network| free.saturating_sub(count_in(network)))
}

/// A resource of which a quota has too little left.
#[derive(Debug, PartialEq)]
pub struct Shortage {
    pub resource: String,
    pub left: f64,
    pub needed: f64,
}

/// What `quota` lacks for `machines` copies of `pods`. The API server can be asked only about one pod at a time.
pub fn shortages(quota: &ResourceQuota, pods: &[PodSpec], machines: usize) -> Vec<Shortage> {
    let (spec, status) = (quota.spec.clone().unwrap_or_default(), quota.status.clone().unwrap_or_default());
    let plain = spec.scopes.iter().flatten().map(|scope| (scope.as_str(), "Exists", &[][..]));
    let selected = spec.scope_selector.iter().flat_map(|it| it.match_expressions.iter().flatten());
    let selected =
        selected.map(|it| (&*it.scope_name, &*it.operator, it.values.as_deref().unwrap_or_default()));
    let scopes: Vec<_> = plain.chain(selected).collect();
    let counted: Vec<_> = pods.iter().filter(|pod| scopes.iter().all(|it| is_in_scope(pod, *it))).collect();
    let shortage = |(resource, hard): (&String, &Quantity)| {
        let used = status.used.as_ref().and_then(|used| number(&used.get(resource)?.0)).unwrap_or_default();
        let needed = counted.iter().map(|pod| usage(pod, resource)).sum::<f64>() * machines as f64;
        let left = (number(&hard.0)? - used).max(0.0);
        // Quantities have three decimals.
        (needed > left + 0.0005).then(|| Shortage { resource: resource.clone(), left, needed })
    };
    spec.hard.iter().flatten().filter_map(shortage).collect()
}

fn is_in_scope(pod: &PodSpec, (scope, operator, values): (&str, &str, &[String])) -> bool {
    let sizes = BTreeSet::from(["cpu", "memory", "limits.cpu", "limits.memory"]);
    let is_best_effort = sizes.iter().all(|resource| usage(pod, resource) == 0.0);
    let class = pod.priority_class_name.as_ref();
    match (scope, operator) {
        ("PriorityClass", "In") => class.is_some_and(|class| values.contains(class)),
        ("PriorityClass", "NotIn") => !class.is_some_and(|class| values.contains(class)),
        ("PriorityClass", "Exists") => class.is_some(),
        ("PriorityClass", _) => class.is_none(),
        ("BestEffort", _) => is_best_effort,
        ("NotBestEffort", _) => !is_best_effort,
        (scope, _) => scope == "NotTerminating",
    }
}

fn usage(pod: &PodSpec, resource: &str) -> f64 {
    if ["pods", "count/pods"].contains(&resource) {
        return 1.0;
    }
    let of_containers = pod.containers.iter().filter_map(|container| {
        let sizes = container.resources.as_ref()?;
        let limit = |name| sizes.limits.as_ref()?.get(name);
        let request = |name| sizes.requests.as_ref().and_then(|all| all.get(name)).or(limit(name));
        let amount = match resource.strip_prefix("limits.") {
            Some(name) => limit(name),
            None => request(resource.trim_start_matches("requests.")),
        };
        number(&amount?.0)
    });
    of_containers.sum()
}

/// A quantity such as `250m`, `1Gi` or `1e3`.
pub fn number(quantity: &str) -> Option<f64> {
    let digits = quantity.trim_end_matches(char::is_alphabetic);
    let (unit, base) = quantity[digits.len()..]
        .strip_suffix('i')
        .map_or((&quantity[digits.len()..], 1000_f64), |it| (it, 1024.0));
    let power = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]
        .iter()
        .position(|it| *it == unit.replace('K', "k"))?;
    Some(digits.parse::<f64>().ok()? * base.powi(power as i32 - 3))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn ranges_of_any_size_occupy_the_pod_network() {
        for (whole, mask, taken, free) in [
            ("10.0.0.0/22", 24, "", 4),
            ("10.0.0.0/22", 24, "10.0.0.0/24 10.0.1.0/24 10.9.0.0/24 fd00::/64", 2),
            ("10.0.0.0/22", 24, "10.0.0.0/25 10.0.0.128/25 10.0.2.0/23", 1),
            ("10.0.0.0/22", 24, "10.0.0.0/12", 0),
            ("fd00::/62", 64, "fd00::/64", 3),
        ] {
            let taken = taken.split_whitespace().map(|it| it.parse().unwrap());
            assert_eq!(free_pod_ranges(whole.parse().unwrap(), mask, taken), free, "{whole}");
        }
    }

    #[test]
    fn a_quota_must_hold_the_pods_of_all_machines() {
        let container =
            json!({"name": "a", "resources": {"requests": {"cpu": "250m"}, "limits": {"memory": "1Gi"}}});
        let pod = json!({"containers": [container], "priorityClassName": "system-node-critical"});
        let short = |spec: Value| {
            let quota = json!({"metadata": {}, "spec": spec, "status": {"used": {"pods": "8", "cpu": "1"}}});
            let found = shortages(&from_value(quota).unwrap(), &[from_value(pod.clone()).unwrap()], 3);
            found.into_iter().map(|it| it.resource).collect::<Vec<_>>().join(" ")
        };
        let of_class = |class: &str| json!({"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": [class]}]});
        assert_eq!(
            short(json!({"hard": {"pods": "11", "cpu": "1750m", "memory": "3Gi", "secrets": "0"}})),
            ""
        );
        assert_eq!(
            short(json!({"hard": {"pods": "10", "cpu": "1.7", "requests.memory": "3G"}})),
            "cpu pods requests.memory"
        );
        assert_eq!(short(json!({"hard": {"pods": "0"}, "scopes": ["BestEffort"]})), "");
        assert_eq!(short(json!({"hard": {"pods": "0"}, "scopeSelector": of_class("low")})), "");
        assert_eq!(
            short(json!({"hard": {"pods": "0"}, "scopeSelector": of_class("system-node-critical")})),
            "pods"
        );
    }

    #[test]
    fn quantities_are_read_in_every_unit() {
        let read = ["250m", "2", "1Ki", "1k", "1e3", "1Gi", "many"].map(number);
        assert_eq!(
            read,
            [Some(0.25), Some(2.0), Some(1024.0), Some(1e3), Some(1e3), Some(1073741824.0), None]
        );
    }
}
