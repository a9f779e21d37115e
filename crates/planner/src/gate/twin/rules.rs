//! What a KubeadmControlPlane must satisfy to have twins, which all boot from one init config. `generate template`,
//! `check` and `open-gate` share these rules.

use std::net::IpAddr;

use serde_json::Value;

use crate::gate::Reason;
use crate::gate::cluster_api::ControlPlaneSpec;
use crate::handoff::model::Size;
use crate::refusal::Refusal;
use crate::text;

/// The settings that name one machine. An entry of `extraArgs` is written as if it were a field.
const IDENTITIES: [&str; 9] = [
    "initConfiguration.nodeRegistration.name",
    "initConfiguration.nodeRegistration.kubeletExtraArgs.hostname-override",
    "initConfiguration.nodeRegistration.kubeletExtraArgs.node-ip",
    "initConfiguration.nodeRegistration.kubeletExtraArgs.provider-id",
    "initConfiguration.localAPIEndpoint.advertiseAddress",
    "clusterConfiguration.apiServer.extraArgs.advertise-address",
    "clusterConfiguration.etcd.local.extraArgs.name",
    "clusterConfiguration.etcd.local.extraArgs.advertise-client-urls",
    "clusterConfiguration.etcd.local.extraArgs.initial-advertise-peer-urls",
];

pub fn refusals(spec: &ControlPlaneSpec, size: Size) -> Vec<Refusal> {
    let identity = literal_identity(&spec.kubeadm_config_spec);
    let all = [size.require_odd().err(), too_few_replicas(spec.replicas(), size), identity];
    all.into_iter().flatten().filter(|_| size.is_several()).collect()
}

fn too_few_replicas(replicas: usize, size: Size) -> Option<Refusal> {
    (replicas < size.count()).then(|| {
        let observed = format!(
            "--members is {size}, but the KubeadmControlPlane has {}, so it would delete new members",
            text::count(replicas, "replica")
        );
        let fix = format!("set its replicas to {size}, as clusterctl's --control-plane-machine-count does");
        Refusal::new(Reason::TooFewReplicas, observed, fix)
    })
}

fn literal_identity(config_spec: &Value) -> Option<Refusal> {
    let literal: Vec<_> = IDENTITIES
        .iter()
        .filter(|path| path.split('.').fold(config_spec, field).as_str().is_some_and(is_literal))
        .collect();
    (!literal.is_empty()).then(|| {
        let observed = format!(
            "every new machine boots from one config, and would get the same {}",
            text::list(literal)
        );
        let fix = "remove the setting from kubeadmConfigSpec, or use a placeholder that each machine fills in, \
                   such as {{ local_hostname }}";
        Refusal::new(Reason::LiteralIdentity, observed, fix)
    })
}

/// Flags are a mapping in v1beta1, and a list of names and values in v1beta2.
fn field<'a>(parent: &'a Value, name: &str) -> &'a Value {
    let entry = parent.as_array().into_iter().flatten().find(|entry| entry["name"] == name);
    entry.map_or(&parent[name], |entry| &entry["value"])
}

/// A value with a `_`, such as `PROVIDER_ID`, is a placeholder, since no host name or address has one.
fn is_literal(value: &str) -> bool {
    let means_any = value.parse::<IpAddr>().is_ok_and(|address| address.is_unspecified());
    !(value.is_empty() || means_any || text::has_placeholder(value) || value.contains('_'))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn refused(replicas: u8, size: u8, init: &Value) -> Vec<&'static str> {
        let spec = json!({"replicas": replicas, "kubeadmConfigSpec": {"initConfiguration": init}});
        refusals(&serde_json::from_value(spec).unwrap(), Size(size)).iter().map(Refusal::name).collect()
    }

    #[test]
    fn the_size_is_odd_and_within_the_replicas() {
        let found = [(3, 3), (5, 3), (1, 1), (1, 3), (3, 2), (3, 4), (3, 0)]
            .map(|(replicas, size)| refused(replicas, size, &Value::Null).join(" "));
        let (few, even) = ("too-few-replicas", "member-count");
        assert_eq!(found, ["", "", "", few, even, &format!("{even} {few}"), even]);
    }

    #[test]
    fn a_name_or_address_must_differ_from_machine_to_machine() {
        let spellings = |value: &str| {
            [
                json!({"nodeRegistration": {"name": value}}),
                json!({"localAPIEndpoint": {"advertiseAddress": value}}),
                json!({"nodeRegistration": {"kubeletExtraArgs": {"node-ip": value}}}),
                json!({"nodeRegistration": {"kubeletExtraArgs": [{"name": "node-ip", "value": value}]}}),
            ]
        };
        for init in ["cp-1", "10.0.0.5", "fd00::5"].into_iter().flat_map(spellings) {
            assert_eq!(refused(3, 3, &init), ["literal-identity"], "{init}");
            assert!(refused(3, 1, &init).is_empty(), "{init}");
        }
        let harmless =
            ["{{ ds.meta_data.hostname }}", "${HOST}", "@@HOST@@", "PROVIDER_ID", "0.0.0.0", "::", ""];
        for init in harmless.into_iter().flat_map(spellings) {
            assert!(refused(3, 3, &init).is_empty(), "{init}");
        }
    }
}
