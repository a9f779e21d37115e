//! Files that are known to hold no credential.

use clients::yaml::{self, Document};
use planner::text::is_listed;
use serde_json::Value;

use super::setting::{has_user_or_query, is_switch, normalized};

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
/// The built-in scheduler plugins. Any other plugin's arguments could hold a credential.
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

/// The fields of a static pod, beside its flags, variables and volumes, that take no free text.
const PLAIN_FIELDS: &str = "container.imagePullPolicy container.name container.ports container.resources \
    container.securityContext container.workingDir container.*Probe metadata.labels metadata.name metadata.namespace \
    spec.dnsConfig spec.dnsPolicy spec.host* spec.priority* spec.resources spec.securityContext \
    spec.terminationGracePeriodSeconds spec.tolerations";
/// The parts of those fields that do.
const FREE_TEXT: [&str; 2] = ["exec", "httpHeaders"];

/// `path` begins with `metadata`, `spec` or, for the first container, `container`.
pub fn allows_pod_field(path: &[&str], value: &Value) -> bool {
    let (field, text) = (path[..path.len().min(2)].join("."), value.to_string());
    let is_kubeadms = path.last().is_some_and(|name| name.starts_with("kubeadm.kubernetes.io/"));
    let is_program =
        field == "container.command" && all(value, |word| word.as_str().is_some_and(|it| !it.contains(' ')));
    (is_listed(PLAIN_FIELDS, &field) || is_kubeadms || is_program || value.is_boolean() || value.is_null())
        && !FREE_TEXT.iter().any(|part| path.contains(part) || text.contains(&format!("\"{part}\":")))
        && !has_user_or_query(&text)
}

pub fn allows_configuration(content: &[u8]) -> bool {
    let documents = yaml::parse(content).unwrap_or_default();
    let [only] = documents.as_slice() else { return false };
    let is_of_known_shape = CONFIGURATIONS.iter().any(|(kind, fields)| {
        only.kind() == *kind && has_only(&only.value, &format!("apiVersion kind metadata {fields}"))
    });
    let is_known_plugin =
        |plugin: &Value| plugin["name"].as_str().is_some_and(|it| is_listed(SCHEDULER_PLUGINS, it));
    is_of_known_shape
        && has_plain_metadata(&only.value)
        && all(&only.value["profiles"], |profile| {
            profile.is_object() && all(&profile["pluginConfig"], is_known_plugin)
        })
        && !String::from_utf8_lossy(content).split_whitespace().any(has_user_or_query)
}

pub fn allows_kube_vip(manifest: &Document) -> bool {
    let pod = &manifest.value;
    // A comment could hold a disabled setting with a password.
    !manifest.text().contains('#')
        && has_only(pod, "apiVersion kind metadata spec status")
        && has_plain_metadata(pod)
        && has_only(&pod["spec"], POD_FIELDS)
        && all(&pod["spec"]["volumes"], |volume| has_only(volume, "hostPath name"))
        && all(&pod["spec"]["containers"], is_plain_kube_vip)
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
        (_, value) => variable.is_object() && value.is_null(),
    };
    has_only(container, CONTAINER_FIELDS)
        && ["command", "args"]
            .iter()
            .all(|it| all(&container[it], |word| word.as_str().is_some_and(is_known_word)))
        && all(&container["env"], is_known_variable)
}

/// Annotations are not allowed, because one can hold a whole earlier version of the object.
fn has_plain_metadata(object: &Value) -> bool {
    has_only(&object["metadata"], "creationTimestamp labels name namespace")
}

fn has_only(object: &Value, fields: &str) -> bool {
    object.as_object().map_or(object.is_null(), |object| object.keys().all(|field| is_listed(fields, field)))
}

/// False for a value that is neither a list nor null, since that could hold anything.
fn all(list: &Value, is_known: impl Fn(&Value) -> bool) -> bool {
    list.as_array().map_or(list.is_null(), |list| list.iter().all(is_known))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kube_vips_manifest_is_allowed_until_it_holds_anything_unknown() {
        let usual = "kind: Pod\nmetadata: {name: kube-vip}\nspec:\n  hostNetwork: true\n  containers:\n  - args: [manager]\n    \
                     env: [{name: vip_arp, value: 'true'}, {name: address, value: 10.0.0.1}, {name: vip_nodename, valueFrom: {}}]\n";
        let is_allowed = |text: &str| allows_kube_vip(&yaml::parse_mapping(text.as_bytes()).unwrap());
        assert!(is_allowed(usual));
        for (old, new) in [
            ("[manager]", "[manager, --peerPass, hunter2]"),
            ("[manager]", "[manager, --peerPass=hunter2]"),
            ("[manager]", "[manager] # --peerPass=hunter2"),
            ("[manager]", "manager --peerPass=hunter2"),
            ("{name: address, value: 10.0.0.1}", "bgp_peers=hunter2"),
            ("{name: kube-vip}", "hunter2"),
            ("name: address", "name: bgp_peers"),
            ("hostNetwork: true", "initContainers: [{args: [hunter2]}]"),
            ("name: kube-vip", "annotations: {note: hunter2}"),
        ] {
            assert!(!is_allowed(&usual.replace(old, new)), "{new}");
        }
    }

    #[test]
    fn a_configuration_is_allowed_only_in_its_known_parts() {
        for (text, expected) in [
            ("kind: Policy\nrules: [{level: None, users: ['system:kube-proxy']}]", true),
            (
                "kind: KubeSchedulerConfiguration\nprofiles: [{pluginConfig: [{name: NodeResourcesFit}]}]",
                true,
            ),
            ("kind: KubeSchedulerConfiguration\nprofiles: [{pluginConfig: [{name: Trimaran}]}]", false),
            ("kind: KubeSchedulerConfiguration\nextenders: [{tlsConfig: {keyData: abc}}]", false),
            ("kind: EgressSelectorConfiguration\negressSelections: [{url: 'https://T0KEN@proxy'}]", false),
            ("kind: KubeSchedulerConfiguration\nprofiles: {pluginConfig: [{name: Trimaran}]}", false),
            ("kind: EncryptionConfiguration", false),
        ] {
            assert_eq!(allows_configuration(text.as_bytes()), expected, "{text}");
        }
    }
}
