//! A static pod's manifest, in a form in which two that mean the same are equal.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use clients::kube::items;
use clients::kubeadm::flags::of_etcd_variable;
use clients::kubeadm::{Component, ETCD_DATA, PKI, StaticPod, standard};
use planner::harm::Flags;
use planner::text::is_listed;
use serde_json::{Value, json};

use crate::capi::legacy::etcd::split_image;
use crate::capi::legacy::etcd_flags::is_tuning;

/// Flags whose repetitions mean the same as one list.
const LISTS: &str = "api-audiences authorization-mode controllers disable-admission-plugins \
                     enable-admission-plugins feature-gates runtime-config tls-cipher-suites";
/// What the API server fills in, so that a mirror pod has it and its manifest has not.
const DEFAULTS: &str = "apiVersion=v1 dnsPolicy=ClusterFirst enableServiceLinks=true failureThreshold=3 \
    periodSeconds=10 preemptionPolicy=PreemptLowerPriority protocol=TCP readOnly=false \
    schedulerName=default-scheduler scheme=HTTP successThreshold=1 terminationGracePeriodSeconds=30 \
    terminationMessagePath=/dev/termination-log terminationMessagePolicy=File timeoutSeconds=1 type= value=";
/// Names for the volumes of a legacy `certificatesDir`, which a new machine keeps only for further files in it.
pub const KEPT_VOLUME: &str = "legacy-";
const CERTIFICATE_VOLUMES: &str = "k8s-certs etcd-certs etcd-certs-*";

/// It has no `Debug`, since any part may hold a password.
#[derive(Clone)]
pub struct Manifest {
    pub flags: Flags,
    /// Each variable's entry, by its name.
    pub variables: BTreeMap<String, Value>,
    /// The first container's volumes, by their mount points.
    pub volumes: BTreeMap<String, Volume>,
    pub image: String,
    /// All else, under `metadata`, `spec` and, for the first container, `container`.
    pub rest: Value,
}

#[derive(Clone)]
pub struct Volume {
    pub name: String,
    /// The other fields of its entry in `volumeMounts`.
    pub mount: Value,
    /// The other fields of its entry in `volumes`.
    pub source: Value,
}

/// A field of [`Manifest::rest`] that differs, with both values.
pub struct Difference<'a> {
    pub path: Vec<&'a str>,
    pub old: &'a Value,
    pub new: &'a Value,
}

impl Manifest {
    pub fn of(pod: &StaticPod) -> Self {
        let mut whole = pod.manifest.value.clone();
        let mut spec = take(&mut whole, "spec");
        // In an init container, the same value makes it a sidecar.
        if spec["restartPolicy"] == "Always" {
            take(&mut spec, "restartPolicy");
        }
        for list in ["containers", "initContainers"] {
            spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten().for_each(fill_in_defaults);
        }
        let mut containers = items(&take(&mut spec, "containers")).to_vec();
        let mut container = if containers.is_empty() { json!({}) } else { containers.remove(0) };

        let (mut sources, mounts) =
            (items(&take(&mut spec, "volumes")).to_vec(), take(&mut container, "volumeMounts"));
        let volumes = volumes_of(items(&mounts), &sources);
        sources.retain(|source| volumes.values().all(|volume| source["name"] != *volume.name));
        let variables = take(&mut container, "env");
        let variables =
            items(&variables).iter().map(|it| (text_of(&it["name"]), without_defaults(it.clone())));
        let words = [take(&mut container, "command"), take(&mut container, "args")];
        let program = words.iter().flat_map(items).take_while(|word| !text_of(word).starts_with('-'));
        container["command"] = program.cloned().collect();
        take(&mut container, "image");
        (spec["containers"], spec["volumes"]) = (containers.into(), sources.into());

        let rest =
            without_defaults(json!({"metadata": whole["metadata"], "spec": spec, "container": container}));
        let (flags, variables, image) = (flags_by_name(pod.flags()), variables.collect(), pod.image().into());
        let mut manifest = Self { flags, variables, volumes, image, rest };
        manifest.use_the_usual_directories(pod);
        manifest
    }

    /// Where the certificates and etcd's data lie is each machine's own matter.
    fn use_the_usual_directories(&mut self, pod: &StaticPod) {
        let (pki, data) = (certificates_of(pod), pod.flag("data-dir"));
        for value in self.flags.values_mut().flatten() {
            let name = Path::new(value).strip_prefix(&pki).ok();
            if let Some(name) = name.filter(|_| standard::is_made_by_kubeadm(value.as_ref(), &pki)) {
                *value = Path::new(PKI).join(name).display().to_string();
            }
        }
        self.flags.entry("data-dir".into()).and_modify(|values| *values = vec![ETCD_DATA.into()]);
        for (mount_point, mut volume) in std::mem::take(&mut self.volumes) {
            let is_plain = volume.host_path() == Some(&mount_point);
            let usual = match volume.name.as_str() {
                "k8s-certs" if is_plain => PKI.into(),
                "etcd-certs" if is_plain => format!("{PKI}/etcd"),
                _ if data == Some(&mount_point) && volume.host_path().is_some() => ETCD_DATA.into(),
                name if is_listed("etcd-certs-*", name.trim_start_matches(KEPT_VOLUME)) => continue,
                name if name.strip_prefix(KEPT_VOLUME).is_some_and(is_for_certificates) => continue,
                _ => {
                    self.volumes.insert(mount_point, volume);
                    continue;
                }
            };
            volume.source["hostPath"]["path"] = json!(usual);
            self.volumes.insert(usual, volume);
        }
    }

    /// Removes the differences from kubeadm's manifest that have no effect, or that no operator has made.
    pub fn align_with(&mut self, other: &mut Self, component: Component) {
        if component == Component::Etcd {
            let known = BTreeSet::from_iter(self.flags.keys().chain(other.flags.keys()).cloned());
            for side in [&mut *self, &mut *other] {
                side.take_variables_as_flags(&known);
                // These tell how the member once joined.
                side.flags.retain(|name, _| !name.starts_with("initial-cluster"));
            }
        }
        if component == Component::KubeControllerManager {
            // kubeadm would set these, so their defaults are spelled out.
            for side in [&mut *self, &mut *other] {
                let has_pod_range = side.flags.contains_key("cluster-cidr");
                side.flags.entry("cluster-name".into()).or_insert(vec!["kubernetes".into()]);
                if has_pod_range {
                    side.flags.entry("allocate-node-cidrs".into()).or_insert(vec!["false".into()]);
                }
            }
        }
        // The networks are compared as settings of the Cluster.
        let networks =
            if component == Component::KubeApiserver { "service-cluster-ip-range" } else { "cluster-cidr" };
        self.flags.remove(networks);
        other.flags.remove(networks);
        self.volumes
            .retain(|at, volume| other.volumes.contains_key(at) || !volume.is_a_trust_store_of_kubeadms(at));
        other
            .volumes
            .retain(|at, volume| self.volumes.contains_key(at) || !volume.is_a_trust_store_of_kubeadms(at));
    }

    /// etcd exits if it has a setting as both, or an unknown flag. It ignores an unknown variable.
    fn take_variables_as_flags(&mut self, known: &BTreeSet<String>) {
        self.variables.retain(|name, entry| {
            let flag = of_etcd_variable(name).filter(|flag| is_tuning(flag) || known.contains(flag));
            let Some((flag, value)) = flag.zip(entry["value"].as_str()) else { return true };
            self.flags.entry(flag).or_insert(vec![value.into()]);
            false
        });
    }

    /// Whether the image is the one that goes with the API server's.
    pub fn has_usual_image(&self, component: Component, api_server: &StaticPod) -> bool {
        let has_its_name =
            self.image.rsplit('/').next().is_some_and(|it| it.starts_with(&format!("{component}:")));
        let is_of_that_release =
            component == Component::Etcd || split_image(&self.image) == split_image(api_server.image());
        has_its_name && is_of_that_release && !self.image.contains('@')
    }

    pub fn other_differences<'a>(&'a self, new: &'a Self) -> Vec<Difference<'a>> {
        fn between<'a>(path: Vec<&'a str>, old: &'a Value, new: &'a Value) -> Vec<Difference<'a>> {
            // A label or an annotation is a setting of its own.
            let is_a_group = path.len() < 2 || (path.len() == 2 && path[0] == "metadata");
            let sides = [old, new].map(Value::as_object);
            if old == new {
                Vec::new()
            } else if sides.iter().all(Option::is_some) || (is_a_group && sides.iter().any(Option::is_some)) {
                let fields = BTreeSet::from_iter(sides.into_iter().flatten().flat_map(|it| it.keys()));
                let below =
                    |field: &'a String| between([&path[..], &[field]].concat(), &old[field], &new[field]);
                fields.into_iter().flat_map(below).collect()
            } else {
                vec![Difference { path, old, new }]
            }
        }
        between(Vec::new(), &self.rest, &new.rest)
    }
}

impl Volume {
    pub fn host_path(&self) -> Option<&str> {
        self.source["hostPath"]["path"].as_str()
    }

    /// kubeadm mounts those of the system's trust stores that the machine has.
    fn is_a_trust_store_of_kubeadms(&self, mount_point: &str) -> bool {
        standard::is_trust_store(mount_point.as_ref())
            && self.name == mount_point.trim_start_matches('/').replace('/', "-")
            && self.source == json!({"hostPath": {"path": mount_point, "type": "DirectoryOrCreate"}})
            && self.mount == json!({"readOnly": true})
    }
}

/// Each flag's distinct values, in order. Of a value that is repeated, the last place counts.
pub fn flags_by_name<'a>(given: impl IntoIterator<Item = (&'a str, &'a str)>) -> Flags {
    let mut flags = Flags::new();
    for (name, value) in given {
        let values = flags.entry(name.into()).or_default();
        values.retain(|earlier| earlier != value);
        values.push(value.into());
    }
    for (_, values) in flags.iter_mut().filter(|(name, _)| is_listed(LISTS, name)) {
        *values = vec![values.join(",")];
    }
    flags
}

/// The `certificatesDir` that kubeadm wrote the manifest for.
pub fn certificates_of(pod: &StaticPod) -> PathBuf {
    let of_volume = |(name, path): (&str, &Path)| match name {
        "k8s-certs" => Some(path.to_owned()),
        "etcd-certs" => path.parent().map(Path::to_owned),
        _ => None,
    };
    let is_plain = |(_, path): &(&str, &Path)| pod.mounted(path).as_deref() == Some(path);
    pod.fields.host_volumes().filter(is_plain).find_map(of_volume).unwrap_or(PKI.into())
}

pub fn is_for_certificates(volume: &str) -> bool {
    is_listed(CERTIFICATE_VOLUMES, volume)
}

fn volumes_of(mounts: &[Value], sources: &[Value]) -> BTreeMap<String, Volume> {
    let volume = |mount: &Value| {
        let mut source = sources.iter().find(|it| it["name"] == mount["name"]).cloned().unwrap_or_default();
        let mut mount = mount.clone();
        let (name, mount_point) =
            (text_of(&take(&mut mount, "name")), text_of(&take(&mut mount, "mountPath")));
        take(&mut source, "name");
        if let Some(host) = source.get_mut("hostPath").filter(|it| it.is_object()) {
            let (path, part) = (text_of(&host["path"]), text_of(&take(&mut mount, "subPath")));
            host["path"] = json!(tidy(&format!("{path}/{part}")));
            // A directory or a log file does not exist yet on a new machine.
            host["type"] = match host["type"].as_str() {
                _ if !part.is_empty() => Value::Null,
                Some("Directory") => json!("DirectoryOrCreate"),
                Some("File") if path.starts_with("/var/log/") => json!("FileOrCreate"),
                _ => host["type"].take(),
            };
        }
        (
            tidy(&mount_point),
            Volume { name, mount: without_defaults(mount), source: without_defaults(source) },
        )
    };
    mounts.iter().map(volume).collect()
}

/// Gives a container the defaults that follow from its other fields.
fn fill_in_defaults(container: &mut Value) {
    let Some(fields) = container.as_object_mut() else { return };
    let image = fields.get("image").map(text_of).unwrap_or_default();
    let floats = !image.contains('@') && split_image(&image).1.is_none_or(|tag| tag == "latest");
    fields.entry("imagePullPolicy").or_insert(json!(if floats { "Always" } else { "IfNotPresent" }));
    let Some(resources) = fields.get_mut("resources").and_then(Value::as_object_mut) else { return };
    let mut requests = resources.get("limits").and_then(Value::as_object).cloned().unwrap_or_default();
    requests.extend(resources.get("requests").and_then(Value::as_object).cloned().unwrap_or_default());
    resources.insert("requests".into(), requests.into());
}

fn without_defaults(value: Value) -> Value {
    let is_default = |name: &str, field: &Value| match field {
        Value::Null => true,
        Value::Array(list) => list.is_empty(),
        // An empty `emptyDir` is what makes the volume one.
        Value::Object(fields) => fields.is_empty() && name != "emptyDir",
        _ => {
            let setting = format!("{name}={}", text_of(field));
            DEFAULTS.split_whitespace().any(|it| it == setting)
        }
    };
    match value {
        Value::Array(list) => list.into_iter().map(without_defaults).collect(),
        Value::Object(mut fields) => {
            if fields.get("hostPort").is_some_and(|port| Some(port) == fields.get("containerPort")) {
                fields.shift_remove("hostPort");
            }
            let fields = fields.into_iter().map(|(name, field)| (name, without_defaults(field)));
            fields.filter(|(name, field)| !is_default(name, field)).collect()
        }
        other => other,
    }
}

fn tidy(path: &str) -> String {
    Path::new(path).components().collect::<PathBuf>().display().to_string()
}

fn take(object: &mut Value, field: &str) -> Value {
    object.as_object_mut().and_then(|it| it.shift_remove(field)).unwrap_or_default()
}

/// A text as it is, and anything else as JSON.
pub fn text_of(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use clients::yaml;

    use super::*;

    fn manifest(text: &str) -> Manifest {
        Manifest::of(&StaticPod::new("".into(), yaml::parse_mapping(text.as_bytes()).unwrap()).unwrap())
    }

    #[test]
    fn what_the_api_server_fills_in_is_no_difference() {
        let written = manifest(
            "spec: {containers: [{image: a, resources: {limits: {cpu: '1'}}, ports: [{containerPort: 1}]}]}",
        );
        let mirrored = manifest(
            "spec: {restartPolicy: Always, dnsPolicy: ClusterFirst, containers: [{image: a, imagePullPolicy: Always,
             resources: {limits: {cpu: '1'}, requests: {cpu: '1'}}, ports: [{containerPort: 1, hostPort: 1, protocol: TCP}]}]}",
        );
        assert!(written.other_differences(&mirrored).is_empty());
    }

    #[test]
    fn a_value_that_is_a_default_elsewhere_is_kept() {
        let sidecar = json!({"image": "a", "imagePullPolicy": "IfNotPresent", "restartPolicy": "Always"});
        let pod = manifest(&json!({"spec": {"containers": [{}], "initContainers": [sidecar]}}).to_string());
        assert_eq!(pod.rest["spec"]["initContainers"][0], sidecar);
    }

    #[test]
    fn a_manifest_of_any_shape_can_be_compared() {
        for text in [
            "metadata: {labels: [a]}",
            "spec: {containers: [], initContainers: 5}",
            "spec: {containers: [{resources: 5, volumeMounts: [{name: etcd-certs, mountPath: /a}]}], initContainers: [5]}",
        ] {
            assert!(
                !manifest(text).other_differences(&manifest("spec: {hostNetwork: true}")).is_empty(),
                "{text}"
            );
        }
    }
}
