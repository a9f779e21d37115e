//! The kubeadm patch that carries those settings of a static pod for which a ClusterConfiguration has no field.

use clients::kube::items;
use clients::kubeadm::Component;
use clients::yaml;
use planner::text::is_listed;
use serde_json::{Value, json};

use crate::capi::allowlist::file::allows_pod_field;
use crate::capi::allowlist::setting::Setting;
use crate::capi::node_file::NodeFile;
use crate::capi::template::tree::{list_at, value_at};
use crate::comparison::identity::Identity;
use crate::comparison::manifest::{Difference, Manifest, Volume, text_of};
use crate::comparison::settings::is_own_field;

/// Where the patches go, unless the template has a `patches.directory`.
pub const DIRECTORY: &str = "/etc/kubernetes/patches";
/// kubeadm and Cluster API find a pod by its names, a program's path belongs to its image, and the IDs of users
/// belong to their machine.
const STAYS: &str = "container.command container.name metadata.name metadata.namespace \
                     *.runAsGroup *.runAsUser *.supplementalGroups";

/// A strategic merge patch, which finds a list's entries by name, and so also fits later releases.
pub struct Patch {
    component: Component,
    /// In the shape of [`Manifest::rest`].
    fields: Value,
    /// Whether all of it is known to hold no credential.
    is_public: bool,
}

impl Patch {
    pub fn new(component: Component) -> Self {
        Self { component, fields: Value::Null, is_public: true }
    }

    /// A patch would replace `command` whole. kubeadm leaves `args` unused.
    pub fn add_flag(&mut self, name: &str, value: &str) {
        self.is_public &= Setting::Flag.is_allowed(name, value);
        list_at(&mut self.fields, &["container", "args"]).push(json!(format!("--{name}={value}")));
    }

    pub fn add_variable(&mut self, entry: &Value) {
        self.is_public &= Setting::Variable.is_allowed(&text_of(&entry["name"]), &text_of(&entry["value"]));
        list_at(&mut self.fields, &["container", "env"]).push(entry.clone());
    }

    pub fn volumes(&self) -> &[Value] {
        items(&self.fields["spec"]["volumes"])
    }

    pub fn add_volume(&mut self, mount_point: &str, Volume { name, mut mount, mut source }: Volume) {
        self.is_public &= source["hostPath"].is_object() || source["emptyDir"].is_object();
        (mount["name"], mount["mountPath"], source["name"]) = (json!(name), json!(mount_point), json!(name));
        list_at(&mut self.fields, &["container", "volumeMounts"]).push(mount);
        if !self.volumes().contains(&source) {
            list_at(&mut self.fields, &["spec", "volumes"]).push(source);
        }
    }

    /// Adds what makes kubeadm's `usual` manifest into the `legacy` one. A whole field that only kubeadm's has is
    /// kept, since an earlier kubeadm may have written the legacy one.
    pub fn add_other_fields(&mut self, usual: &Manifest, legacy: &Manifest, node: &Identity) {
        let differences = usual.other_differences(legacy);
        let field_of =
            |path: &[&str]| path[..path.len().min(if path[0] == "metadata" { 3 } else { 2 })].join(".");
        let of_this_node = differences.iter().filter(|it| is_own_field(it.new, node));
        let of_this_node: Vec<_> = of_this_node.map(|it| field_of(&it.path)).collect();
        for Difference { path, old: kubeadms, new: wanted } in differences {
            let is_kubeadms_to_keep = match path[0] {
                "metadata" => !kubeadms.is_null(),
                _ => wanted.is_null() && path.len() <= 2,
            };
            let names_a_user = wanted.as_object().is_some_and(|it| it.contains_key("runAsUser"));
            // A part of a probe may not be valid without the others, so all of it stays.
            let names_this_node = of_this_node.contains(&field_of(&path));
            if is_kubeadms_to_keep || names_a_user || names_this_node || is_listed(STAYS, &path.join(".")) {
                continue;
            }
            self.is_public &= allows_pod_field(&path, wanted);
            match path[..] {
                ["spec", "volumes"] => list_at(&mut self.fields, &path).extend(items(wanted).iter().cloned()),
                // kubeadm would merge the two lists.
                _ if kubeadms[0].is_object() && wanted.is_array() => {
                    let entries = items(wanted).iter().cloned().chain([json!({"$patch": "replace"})]);
                    *value_at(&mut self.fields, &path) = entries.collect();
                }
                _ => *value_at(&mut self.fields, &path) = wanted.clone(),
            }
        }
    }

    pub fn into_file(self) -> Option<NodeFile> {
        let Value::Object(mut fields) = self.fields else { return None };
        let own = fields.shift_remove("container");
        let mut patch = Value::Object(fields);
        // The component's container is named even if it is unchanged, so that it stays the first.
        let mut container = json!({"name": self.component.to_string()});
        own.iter()
            .filter_map(Value::as_object)
            .flatten()
            .for_each(|(name, field)| container[name] = field.clone());
        list_at(&mut patch, &["spec", "containers"]).insert(0, container);
        let file = if self.is_public { NodeFile::public } else { NodeFile::private };
        Some(file(&format!("{DIRECTORY}/{}-legacy.yaml", self.component), yaml::to_string(&patch)))
    }
}
