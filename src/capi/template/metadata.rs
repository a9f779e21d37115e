//! The control plane's annotations and its Machines' labels. A class's patch cannot set these, so with a class they
//! go into the Cluster's topology.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::documents::Documents;
use super::tree::value_at;

const IN_THE_TOPOLOGY: [&str; 4] = ["spec", "topology", "controlPlane", "metadata"];

#[derive(Debug, Clone, Copy)]
pub enum Field {
    Annotations,
    MachineLabels,
}

impl Field {
    /// The path in a KubeadmControlPlane.
    fn path(self) -> &'static [&'static str] {
        match self {
            Self::Annotations => &["metadata", "annotations"],
            Self::MachineLabels => &["spec", "machineTemplate", "metadata", "labels"],
        }
    }

    fn name(self) -> &'static str {
        self.path()[self.path().len() - 1]
    }
}

impl Documents {
    pub fn metadata(&self, field: Field) -> BTreeMap<String, String> {
        let (cluster, control_plane) = self.pair();
        let Some(class) = &self.class else { return texts(at(control_plane, field.path())).collect() };
        let of_the_template = at(&class.control_plane_template()["spec"]["template"], field.path());
        let others =
            [&class.control_plane_metadata, at(cluster, &IN_THE_TOPOLOGY)].map(|it| &it[field.name()]);
        [of_the_template].into_iter().chain(others).flat_map(texts).collect()
    }

    pub fn set_metadata(&mut self, field: Field, key: &str, value: &str) {
        let all = match self.class {
            Some(_) => value_at(value_at(self.cluster(), &IN_THE_TOPOLOGY), &[field.name()]),
            None => value_at(self.control_plane(), field.path()),
        };
        *value_at(all, &[key]) = json!(value);
    }
}

fn at<'a>(root: &'a Value, path: &[&str]) -> &'a Value {
    path.iter().fold(root, |value, key| &value[key])
}

pub fn texts(mapping: &Value) -> impl Iterator<Item = (String, String)> {
    let entries = mapping.as_object().into_iter().flatten();
    entries.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.into())))
}
