//! Files that are known to hold no credential.

use serde_json::Value;

use super::setting::{has_user_or_query, is_listed, is_switch, normalized};
use crate::kube::items;
use crate::yaml::{self, Document};

/// For each kind of configuration, the fields that it may have. A scheduler's `extenders` can hold keys.
const CONFIGURATIONS: [(&str, &str); 3] = [
    ("Policy", "rules omitStages omitManagedFields"),
    ("EgressSelectorConfiguration", "egressSelections"),
    (
        "KubeSchedulerConfiguration",
        "clientConnection delayCacheUntilActive enableContentionProfiling enableProfiling leaderElection parallelism \
         percentageOfNodesToScore podInitialBackoffSeconds podMaxBackoffSeconds profiles",
    ),
];
/// Any other plugin's arguments can be anything.
const SCHEDULER_PLUGINS: &str = "DefaultPreemption DynamicResources InterPodAffinity NodeAffinity \
    NodeResourcesBalancedAllocation NodeResourcesFit PodTopologySpread VolumeBinding";

const POD_FIELDS: &str =
    "containers dnsPolicy hostAliases hostNetwork priority priorityClassName securityContext volumes";
const CONTAINER_FIELDS: &str =
    "args command env image imagePullPolicy name resources securityContext volumeMounts";
/// kube-vip's variables and flags, as [`normalized`] spells them. Those for BGP peers can hold passwords.
const KUBE_VIP_SETTINGS: &str = "address bgp-as bgp-routerid cp-namespace dns-mode interface k8s-config-file \
    lb-fwdmethod lb-port port prometheus-server svc-leasename vip-address vip-cidr vip-interface vip-leaseduration \
    vip-leasename vip-loglevel vip-nodename vip-renewdeadline vip-retryperiod vip-servicesinterface vip-subnet";
const KUBE_VIP_WORDS: &str = "/kube-vip kube-vip manager --arp --controlplane --leaderElection --services";

pub fn is_harmless_configuration(content: &[u8]) -> bool {
    let documents = yaml::parse(content).unwrap_or_default();
    let [only] = documents.as_slice() else { return false };
    let is_of_known_shape = CONFIGURATIONS.iter().any(|(kind, fields)| {
        only.kind() == *kind && has_only(&only.value, &format!("apiVersion kind metadata {fields}"))
    });
    let mut plugins =
        items(&only.value["profiles"]).iter().flat_map(|profile| items(&profile["pluginConfig"]));
    is_of_known_shape
        && has_plain_metadata(&only.value)
        && plugins.all(|plugin| is_listed(SCHEDULER_PLUGINS, plugin["name"].as_str().unwrap_or_default()))
        && !String::from_utf8_lossy(content).split_whitespace().any(has_user_or_query)
}

pub fn is_harmless_kube_vip(manifest: &Document) -> bool {
    let pod = &manifest.value;
    // A comment may be a setting that was turned off.
    !manifest.text().contains('#')
        && has_only(pod, "apiVersion kind metadata spec status")
        && has_plain_metadata(pod)
        && has_only(&pod["spec"], POD_FIELDS)
        && items(&pod["spec"]["volumes"]).iter().all(|volume| has_only(volume, "hostPath name"))
        && items(&pod["spec"]["containers"]).iter().all(is_plain_kube_vip)
}

fn is_plain_kube_vip(container: &Value) -> bool {
    let is_known = |name: &str, value: &str| {
        is_switch(value) || (is_listed(KUBE_VIP_SETTINGS, &normalized(name)) && !has_user_or_query(value))
    };
    let is_known_word = |word: &str| match word.strip_prefix("--").and_then(|flag| flag.split_once('=')) {
        Some((name, value)) => is_known(name, value),
        None => is_listed(KUBE_VIP_WORDS, word),
    };
    let is_known_variable = |variable: &Value| match (variable["name"].as_str(), &variable["value"]) {
        (Some(name), Value::String(value)) => is_known(name, value),
        (_, value) => value.is_null(),
    };
    let mut words = items(&container["command"]).iter().chain(items(&container["args"]));
    has_only(container, CONTAINER_FIELDS)
        && words.all(|word| word.as_str().is_some_and(is_known_word))
        && items(&container["env"]).iter().all(is_known_variable)
}

/// An annotation can hold a whole earlier version of the object.
fn has_plain_metadata(object: &Value) -> bool {
    has_only(&object["metadata"], "creationTimestamp labels name namespace")
}

fn has_only(object: &Value, fields: &str) -> bool {
    object.as_object().into_iter().flatten().all(|(field, _)| is_listed(fields, field))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kube_vips_manifest_is_harmless_until_it_holds_anything_unknown() {
        let usual = "kind: Pod\nmetadata: {name: kube-vip}\nspec:\n  hostNetwork: true\n  containers:\n  - args: [manager]\n    \
                     env: [{name: vip_arp, value: 'true'}, {name: address, value: 10.0.0.1}, {name: vip_nodename, valueFrom: {}}]\n";
        let is_harmless = |text: &str| is_harmless_kube_vip(&yaml::parse_mapping(text.as_bytes()).unwrap());
        assert!(is_harmless(usual));
        for (old, new) in [
            ("[manager]", "[manager, --peerPass, hunter2]"),
            ("[manager]", "[manager, --peerPass=hunter2]"),
            ("[manager]", "[manager] # --peerPass=hunter2"),
            ("name: address", "name: bgp_peers"),
            ("hostNetwork: true", "initContainers: [{args: [hunter2]}]"),
            ("name: kube-vip", "annotations: {note: hunter2}"),
        ] {
            assert!(!is_harmless(&usual.replace(old, new)), "{new}");
        }
    }

    #[test]
    fn a_configuration_is_harmless_only_in_its_known_parts() {
        for (text, expected) in [
            ("kind: Policy\nrules: [{level: None, users: ['system:kube-proxy']}]", true),
            (
                "kind: KubeSchedulerConfiguration\nprofiles: [{pluginConfig: [{name: NodeResourcesFit}]}]",
                true,
            ),
            ("kind: KubeSchedulerConfiguration\nprofiles: [{pluginConfig: [{name: Trimaran}]}]", false),
            ("kind: KubeSchedulerConfiguration\nextenders: [{tlsConfig: {keyData: abc}}]", false),
            ("kind: EgressSelectorConfiguration\negressSelections: [{url: 'https://T0KEN@proxy'}]", false),
            ("kind: EncryptionConfiguration", false),
        ] {
            assert_eq!(is_harmless_configuration(text.as_bytes()), expected, "{text}");
        }
    }
}
