//! What a template carries over: all in which this node's static pods differ from kubeadm's own, unless no other
//! machine could use it.

use anyhow::{Context, Result};
use clients::kube::items;
use clients::kubeadm::cluster_config::V1BETA4_SINCE;
use clients::kubeadm::render::{self, Request};
use clients::kubeadm::standard::COMPONENTS;
use clients::kubeadm::{Component, StaticPod};
use planner::harm::Flags;
use planner::text::is_listed;
use planner::version::Version;
use serde_json::{Value, json};

use super::carried_files::Collector;
use super::control_plane::ControlPlane;
use super::etcd::split_image;
use super::flags::{Flag, fits_a_template};
use super::patch::Patch;
use crate::capi::allowlist::setting::Setting;
use crate::capi::node_file::NodeFile;
use crate::comparison::identity::Identity;
use crate::comparison::manifest::{KEPT_VOLUME, Manifest, Volume, text_of};
use crate::comparison::settings::{VERIFYING_KEYS, is_own_variable, why_it_stays};
use crate::comparison::{NewPods, as_if_on};
use crate::handoff::checks::other_stores::{OVERRIDES, is_events, kept_elsewhere};

/// The first of these signs the tokens. Of any other flag that takes one value, the last counts.
const FIRST_COUNTS: &str = "service-account-issuer";

pub struct Carried {
    /// Each component's `extraArgs`, `extraEnvs` and `extraVolumes`.
    settings: Vec<(Component, Settings)>,
    pub files: Vec<NodeFile>,
    /// kubeadm patches, for what those fields cannot say or must not show.
    pub patches: Vec<NodeFile>,
    /// The flags that kubeadm gives etcd by itself.
    pub usual_etcd_flags: Flags,
    /// About the files that are left behind.
    pub warnings: Vec<String>,
}

#[derive(Default, Clone, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub extra_args: Vec<Flag>,
    pub extra_envs: Vec<Value>,
    pub extra_volumes: Vec<Value>,
}

impl Carried {
    pub async fn of(node: &ControlPlane) -> Result<Self> {
        let identity = node.identity();
        let plain = kubeadms_pods(node, &[]).await?;
        let chosen = node.pods().map(|(component, pod)| {
            let [old, usual] = aligned(component, pod, &plain, &identity);
            (component, flags_to_carry(old.flags, &usual.flags, node))
        });
        let chosen: Vec<_> = chosen.collect();
        // kubeadm derives some fields from the flags, such as a probe's host, and those need no patch.
        let derived = kubeadms_pods(node, &chosen).await?;

        let has_variables = node.version().is_some_and(|version| version >= V1BETA4_SINCE);
        let (mut settings, mut patches, mut collector) = (Vec::new(), Vec::new(), Collector::default());
        for ((component, pod), (_, flags)) in node.pods().zip(chosen) {
            let [old, usual] = aligned(component, pod, &derived, &identity);
            let mut carrier =
                Carrier { component, settings: Settings::default(), patch: Patch::new(component) };
            let variables = items(&pod.container()["env"]).iter().filter(|it| {
                let name = text_of(&it["name"]);
                old.variables.contains_key(&name)
                    && !is_own_variable(&name, &text_of(&it["value"]), &identity)
            });
            let variables: Vec<_> = variables.collect();
            let is_carried =
                |name: &str| flags.contains_key(name) || variables.iter().any(|it| it["name"] == name);
            let kept_volumes = collector.add(pod, is_carried, &usual, node)?;

            flags.iter().for_each(|(name, values)| carrier.add_flag(name, values));
            variables.into_iter().for_each(|variable| carrier.add_variable(variable, has_variables));
            let is_kubeadms = |at: &String, volume: &Volume| {
                usual.volumes.contains_key(at) || usual.volumes.values().any(|it| it.name == volume.name)
            };
            for (at, volume) in old.volumes.iter().filter(|(at, volume)| !is_kubeadms(at, volume)) {
                carrier.add_volume(at, volume.clone());
            }
            for (name, at) in kept_volumes {
                let source = json!({"hostPath": {"path": at, "type": "DirectoryOrCreate"}});
                let volume =
                    Volume { name: format!("{KEPT_VOLUME}{name}"), mount: json!({"readOnly": true}), source };
                carrier.add_volume(&at, volume);
            }
            carrier.patch.add_other_fields(&usual, &old, &identity);
            patches.extend(carrier.patch.into_file());
            settings.push((component, carrier.settings));
        }
        let etcd = plain.iter().filter(|(component, _)| *component == Component::Etcd);
        let usual_etcd_flags = etcd.flat_map(|(_, pod)| Manifest::of(pod).flags).collect();
        let (files, warnings) = collector.finish();
        Ok(Self { settings, files, patches, usual_etcd_flags, warnings })
    }

    pub fn settings_of(&self, component: Component) -> Settings {
        self.settings.iter().find(|(it, _)| *it == component).map(|(_, it)| it.clone()).unwrap_or_default()
    }

    /// Its files and patches, and the files of the endpoint's holder, whether or not a template uses them.
    pub fn all_files(&self, node: &ControlPlane) -> Result<Vec<NodeFile>> {
        let of_holders = node.holder_setups(&mut Vec::new())?.into_iter().flat_map(|it| it.files);
        Ok(self.files.iter().chain(&self.patches).cloned().chain(of_holders).collect())
    }
}

/// Puts each setting into a field of the ClusterConfiguration where it can, and else into the patch.
struct Carrier {
    component: Component,
    settings: Settings,
    patch: Patch,
}

impl Carrier {
    /// Cluster API takes a flag once. The patch's flags follow kubeadm's, and repeat all values to keep their order.
    fn add_flag(&mut self, name: &str, values: &[String]) {
        let first_counts = is_listed(FIRST_COUNTS, name);
        let main = if first_counts { values.first() } else { values.last() };
        let main = main.filter(|value| fits_a_template(Setting::Flag, name, value));
        self.settings.extra_args.extend(main.map(|value| Flag { name: name.into(), value: value.clone() }));
        let skipped = usize::from(main.is_some() && (first_counts || values.len() == 1));
        values.iter().skip(skipped).for_each(|value| self.patch.add_flag(name, value));
    }

    fn add_variable(&mut self, entry: &Value, has_the_field: bool) {
        let [name, value] = ["name", "value"].map(|field| text_of(&entry[field]));
        match has_the_field && fits_a_template(Setting::Variable, &name, &value) {
            true => self.settings.extra_envs.push(entry.clone()),
            false => self.patch.add_variable(entry),
        }
    }

    fn add_volume(&mut self, mount_point: &str, mut volume: Volume) {
        // One volume of the host may be mounted in parts, and each part needs a name of its own.
        let taken = self.settings.extra_volumes.iter().chain(self.patch.volumes());
        if volume.host_path().is_some() && taken.clone().any(|it| it["name"] == *volume.name) {
            volume.name = format!("{}-{}", volume.name, taken.count());
        }
        let has_other_options =
            volume.mount.as_object().is_some_and(|it| it.keys().any(|name| name != "readOnly"));
        match volume.host_path().filter(|_| self.component != Component::Etcd && !has_other_options) {
            Some(host_path) => self.settings.extra_volumes.push(json!({
                "name": volume.name, "hostPath": host_path, "mountPath": mount_point,
                "pathType": volume.source["hostPath"]["type"], "readOnly": volume.mount["readOnly"] == true,
            })),
            None => self.patch.add_volume(mount_point, volume),
        }
    }
}

fn flags_to_carry(mut flags: Flags, usual: &Flags, node: &ControlPlane) -> Flags {
    let identity = node.identity();
    let is_only_events = |values: &[String]| {
        let overrides = Vec::from_iter(values.iter().map(String::as_str));
        let elsewhere = kept_elsewhere(&overrides, node.api_server.flag("etcd-servers").as_slice());
        elsewhere.iter().all(|(resource, _)| is_events(resource))
    };
    flags.retain(|name, values| {
        usual.get(name) != Some(values)
            && why_it_stays(name, values, usual.get(name), &identity).is_none()
            && name != VERIFYING_KEYS
            && !(name == OVERRIDES && is_only_events(values))
    });
    flags
}

/// This node's manifest of the component, and kubeadm's among `rendered`.
fn aligned(
    component: Component,
    pod: &StaticPod,
    rendered: &[(Component, StaticPod)],
    node: &Identity,
) -> [Manifest; 2] {
    let usual = rendered.iter().find(|(it, _)| *it == component).map_or(pod, |(_, pod)| pod);
    let (mut old, mut usual) =
        (Manifest::of(pod), as_if_on(node, NewPods::unused_address(node.address), usual));
    old.align_with(&mut usual, component);
    [old, usual]
}

/// What kubeadm writes with these `flags`, and with nothing else but what the Cluster itself will say.
async fn kubeadms_pods(
    node: &ControlPlane,
    flags: &[(Component, Flags)],
) -> Result<Vec<(Component, StaticPod)>> {
    let etcd_tag = node
        .etcd
        .as_ref()
        .and_then(|pod| split_image(pod.image()).1)
        .filter(|it| Version::exact(it).is_some());
    let mut cluster = json!({
        "kind": "ClusterConfiguration",
        // The Cluster may get any name, so the legacy one must count as a setting.
        "clusterName": render::NODE_NAME.to_uppercase(),
        "kubernetesVersion": node.version(),
        "etcd": {"local": {"imageTag": etcd_tag}},
    });
    let has_pod_range = node.controller_manager.flag("cluster-cidr").is_some();
    let services = node.api_server.flag("service-cluster-ip-range").filter(|_| has_pod_range);
    cluster["controllerManager"]["extraArgs"] = json!({"service-cluster-ip-range": services});
    for (component, flags) in flags {
        let place = match COMPONENTS.iter().find(|(it, _)| it == component) {
            Some((_, field)) => &mut cluster[field],
            None => &mut cluster["etcd"]["local"],
        };
        flags.iter().for_each(|(name, values)| place["extraArgs"][name] = json!(values.last()));
    }
    let address = NewPods::unused_address(node.address());
    let request =
        Request { cluster: &cluster, address, port: node.api_port(), patches: &[], inherits_proxies: false };
    render::static_pods(request).await.context(
        "only kubeadm can tell this cluster's settings from its own defaults; install the cluster's release of it here",
    )
}
