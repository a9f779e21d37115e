//! Merges the running cluster's settings into a provider's template. The cluster's settings win, even those that are
//! unset or default. The provider keeps the settings that describe its machines.

use anyhow::Result;
use clients::kube::name_of;
use clients::kubeadm::cluster_config::{arguments, extra_args, remove_arguments, remove_extra_args};
use clients::kubeadm::flags::{Flags, owned};
use clients::kubeadm::standard::COMPONENTS;
use planner::text::is_listed;
use serde_json::{Value, json};

use super::documents::Documents;
use super::settings::Settings;
use super::tree::{self, is_empty, merge, overridden, take, value_at};
use super::v1beta1;
use crate::capi::ApiVersion;
use crate::capi::legacy::{Baseline, flags};

const CONFIGURATION: &str = "KubeadmControlPlane spec.kubeadmConfigSpec.clusterConfiguration";
/// The provider's flags that are always kept. Machines need them for a provider ID, and controllers for cloud access.
const PROVIDERS_OWN: &str = "cloud-config cloud-provider external-cloud-volume-plugin";

/// Call this before `merge_control_plane`, because a class's patches may read the Cluster.
pub fn merge_cluster(
    mut documents: Documents,
    settings: &Settings,
    warnings: &mut Vec<String>,
) -> Result<Documents> {
    let mut cluster = json!({"clusterNetwork": settings.network});
    tree::prune(&mut cluster);
    if documents.class.is_some() {
        cluster["topology"] = json!({"version": settings.version});
    }
    if cluster["clusterNetwork"]["pods"].is_null()
        && let Some(pods) = take(documents.cluster(), "/spec/clusterNetwork/pods")
    {
        warnings.push(overridden(
            "Cluster spec.clusterNetwork.pods.cidrBlocks",
            &pods["cidrBlocks"],
            &Value::Null,
        ));
    }
    merge(value_at(documents.cluster(), &["spec"]), cluster, "Cluster spec", warnings);
    for workers in documents.workers() {
        let place = format!("{} {} version", workers["kind"].as_str().unwrap_or_default(), name_of(workers));
        merge(
            value_at(workers, &["spec", "template", "spec", "version"]),
            json!(settings.version),
            &place,
            warnings,
        );
    }
    documents.render_again()
}

pub fn merge_control_plane(
    documents: &mut Documents,
    settings: Settings,
    baseline: &Baseline,
    warnings: &mut Vec<String>,
) {
    let mut own = json!({"version": settings.version, "kubeadmConfigSpec": settings.config_spec});
    let provider = value_at(documents.config_spec(), &["clusterConfiguration"]);
    if take(provider, "/etcd/external").is_some() {
        warnings.push("dropped the provider's etcd.external: the new control plane has stacked etcd".into());
    }
    // The provider's `dataDir` is kept, because that is where its machines mount etcd's disk.
    if provider["etcd"]["local"]["dataDir"].is_string() {
        take(&mut own, "/kubeadmConfigSpec/clusterConfiguration/etcd/local/dataDir");
    }
    tree::prune(&mut own);
    drop_what_the_cluster_lacks(
        provider,
        &own["kubeadmConfigSpec"]["clusterConfiguration"],
        baseline,
        warnings,
    );
    drop_the_providers_dns(documents, baseline, warnings);
    if documents.api_version == ApiVersion::V1beta1 {
        v1beta1::convert(&mut own);
    }
    merge(value_at(documents.control_plane(), &["spec"]), own, "KubeadmControlPlane spec", warnings);
}

/// Drops the provider's kubelet DNS flags that differ from the cluster's. Its other kubelet flags are kept.
fn drop_the_providers_dns(documents: &mut Documents, baseline: &Baseline, warnings: &mut Vec<String>) {
    let mut drop_from = |config_spec: &mut Value, place: &str| {
        for role in ["initConfiguration", "joinConfiguration"] {
            let pointer = format!("/{role}/nodeRegistration/kubeletExtraArgs");
            let Some(given) = config_spec.pointer_mut(&pointer) else { continue };
            let is_foreign = |(name, value): &(String, String)| {
                is_listed("cluster-dns cluster-domain", name)
                    && flags::value_of(&baseline.kubelet, name).as_ref() != Some(value)
            };
            for (name, value) in owned(arguments(given)).into_iter().filter(is_foreign) {
                warnings.push(format!("{place} {role}: the provider's kubelet --{name} {value} gave way to this cluster's kubelet-config"));
                remove_arguments(given, |it| it == name);
            }
            if is_empty(given) {
                take(config_spec, &pointer);
            }
        }
    };
    drop_from(documents.config_spec(), "KubeadmControlPlane");
    for template in documents.worker_configs() {
        let place = format!("KubeadmConfigTemplate {}", name_of(template));
        template.pointer_mut("/spec/template/spec").into_iter().for_each(|spec| drop_from(spec, &place));
    }
}

fn drop_what_the_cluster_lacks(
    provider: &mut Value,
    own: &Value,
    baseline: &Baseline,
    warnings: &mut Vec<String>,
) {
    // In v1beta1 the first three override the Cluster's.
    let gates = provider["featureGates"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(gate, _)| format!("/featureGates/{gate}"));
    let fields = [
        "/networking",
        "/kubernetesVersion",
        "/clusterName",
        "/encryptionAlgorithm",
        "/dns/imageTag",
        "/dns/imageRepository",
    ];
    for pointer in fields.into_iter().map(String::from).chain(gates).collect::<Vec<_>>() {
        if own.pointer(&pointer).is_none()
            && let Some(dropped) = take(provider, &pointer).filter(|it| !is_empty(it))
        {
            let running = baseline.configuration().pointer(&pointer).unwrap_or(&Value::Null);
            warnings.push(overridden(
                &format!("{CONFIGURATION}{}", pointer.replace('/', ".")),
                &dropped,
                running,
            ));
        }
    }

    let components =
        baseline.node.components().map(|(_, field, pod)| (format!("/{field}"), owned(pod.flags())));
    for (pointer, running) in components.chain([("/etcd/local".into(), baseline.etcd.flags.clone())]) {
        let carried: Flags = owned(own.pointer(&pointer).map(extra_args).unwrap_or_default());
        let Some(component) = provider.pointer_mut(&pointer) else { continue };
        let mut unwanted = Vec::new();
        for (name, value) in owned(extra_args(component)) {
            let running = flags::value_of(&running, &name);
            let is_each_machines_own = planner::text::has_placeholder(&value) || flags::is_per_node(&name);
            let is_settled = running.as_ref() == Some(&value) || carried.iter().any(|flag| flag.0 == name);
            if !(is_settled || is_each_machines_own || is_listed(PROVIDERS_OWN, &name)) {
                let place = format!("{CONFIGURATION}{}.extraArgs[{name}]", pointer.replace('/', "."));
                warnings.push(overridden(&place, &json!(value), &json!(running)));
                unwanted.push(name);
            }
        }
        remove_extra_args(component, |name| unwanted.iter().any(|it| it == name));
    }
    // v1beta2 rejects empty sections.
    for field in COMPONENTS.map(|(_, field)| field).into_iter().chain(["etcd", "dns", "featureGates"]) {
        if provider.get_mut(field).is_some_and(|it| {
            tree::prune(it);
            is_empty(it)
        }) {
            take(provider, &format!("/{field}"));
        }
    }
}
