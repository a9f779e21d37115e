//! The labels and taints that a template gives to its Nodes.

use anyhow::Result;
use clients::kubeadm::cluster_config::arguments;
use clients::yaml::typed;
use k8s_openapi::api::core::v1::Taint;
use planner::gate::Object;
use planner::gate::cluster_api::{Bootstrap, TemplateOf};
use planner::gate::stranded::registration::{self, Labels, Registration, Route};
use planner::gate::stranded::survey::{NewNodes, Outcome, Pool};
use planner::text;
use serde_json::{Value, json};

use super::documents::Documents;
use super::metadata::Field;
use super::schema::refers_to;
use super::tree::{list_at, value_at};
use crate::capi::ApiVersion;

pub const NODE_LABELS: &str = "node-labels";
const ROLES: [&str; 2] = ["initConfiguration", "joinConfiguration"];

planner::partial_types! {
    /// The spec of a KubeadmControlPlane, of a KubeadmConfig or of its template.
    struct Config {
        init_configuration: NodeConfig,
        join_configuration: NodeConfig,
        kubeadm_config_spec: Option<Box<Config>>,
        template: Option<Box<Object<Config>>>,
        machine_template: Object<MachineSpec>,
    }

    struct NodeConfig {
        node_registration: NodeRegistration,
    }

    pub struct NodeRegistration {
        /// An empty list means none, and no list means kubeadm's default.
        taints: Option<Vec<Taint>>,
        kubelet_extra_args: Value,
    }

    struct Workers {
        cluster_name: String,
        replicas: Option<usize>,
        #[serde(flatten)]
        machines: TemplateOf<MachineSpec>,
    }

    struct MachineSpec {
        bootstrap: Bootstrap,
        taints: Vec<Taint>,
    }
}

impl NodeRegistration {
    pub fn of_a_control_plane(&self) -> Registration {
        self.beyond(Registration::kubeadms_default())
    }

    fn beyond(&self, default: Registration) -> Registration {
        let flags = arguments(&self.kubelet_extra_args);
        let labels =
            flags.iter().filter(|(name, _)| *name == NODE_LABELS).flat_map(|(_, list)| labels_in(list));
        Registration { labels: labels.collect(), taints: self.taints.clone().unwrap_or(default.taints) }
    }
}

/// Reads the value of `--node-labels`.
pub fn labels_in(list: &str) -> Labels {
    let pairs = list.split(',').filter_map(|label| label.trim().split_once('='));
    pairs.map(|(key, value)| (key.into(), value.into())).collect()
}

/// Adds what Cluster API copies from a Machine to its Node.
fn with_those_of_the_machine(mut own: Registration, labels: Labels, taints: &[Taint]) -> Registration {
    own.labels.extend(labels.into_iter().filter(|(key, _)| Route::of(key) == Some(Route::Machine)));
    own.taints.extend_from_slice(taints);
    own
}

impl Documents {
    /// For the machines of the handoff, and for those that join later.
    pub fn control_plane_registrations(&self) -> Result<[Registration; 2]> {
        let Config { kubeadm_config_spec, machine_template, .. } = typed::<Object<_>>(self.pair().1)?.spec;
        let spec = kubeadm_config_spec.unwrap_or_default();
        Ok([spec.init_configuration, spec.join_configuration].map(|config| {
            let (own, labels) =
                (config.node_registration.of_a_control_plane(), self.metadata(Field::MachineLabels));
            with_those_of_the_machine(own, labels, &machine_template.spec.taints)
        }))
    }

    pub fn new_nodes(&self) -> Result<NewNodes> {
        let [control_planes, _] = self.control_plane_registrations()?;
        let (cluster, mut pools) = (self.pair().0, Vec::new());
        for object in
            self.objects().filter(|it| it["kind"] == "MachineDeployment" || it["kind"] == "MachinePool")
        {
            let Workers { cluster_name, replicas, machines } = typed::<Object<_>>(object)?.spec;
            let Object { metadata, spec, .. } = machines.template;
            let config = self.objects().find(|it| refers_to(&spec.bootstrap.config_ref, it));
            let config = config.map(typed::<Object<Config>>).transpose()?.unwrap_or_default().spec;
            let join = config.template.map_or(config.join_configuration, |it| it.spec.join_configuration);
            let own = join.node_registration.beyond(Registration::default());
            let registration =
                with_those_of_the_machine(own, metadata.labels.unwrap_or_default(), &spec.taints);
            let pool = Pool { registration, is_empty: replicas == Some(0) };
            pools.extend((cluster["metadata"]["name"] == cluster_name).then_some(pool));
        }
        let of_a_class =
            cluster["spec"]["topology"]["workers"].as_object().into_iter().flat_map(|it| it.values());
        for workers in of_a_class.flat_map(clients::kube::items) {
            let labels = super::metadata::texts(&workers["metadata"]["labels"]).collect();
            let registration = with_those_of_the_machine(Registration::default(), labels, &[]);
            pools.push(Pool { registration, is_empty: workers["replicas"] == 0 });
        }
        Ok(NewNodes { control_planes, pools })
    }
}

/// Gives the new control planes the legacy ones' taints, and those of their labels that workloads select.
pub fn carry_over(documents: &mut Documents, legacy: &Outcome, warnings: &mut Vec<String>) -> Result<()> {
    let (carried, given) = (legacy.carried(), documents.control_plane_registrations()?);
    let taints = carried.lasting_taints();
    if let Some(other) = given.iter().map(Registration::lasting_taints).find(|it| *it != taints) {
        let (taints, other) = (text::list(&taints), text::list(other));
        warnings.push(format!(
            "the new control planes get the legacy ones' taints ({taints}), in place of {other}"
        ));
    }
    for (role, given) in ROLES.into_iter().zip(given).filter(|(_, it)| it.lasting_taints() != taints) {
        // A provider's taint that a controller removes at the start is no choice of where pods run.
        let all = Vec::from_iter(
            carried.taints.iter().chain(given.taints.iter().filter(|it| registration::is_passing(it))),
        );
        let plain = |it: &&Taint| Taint { time_added: None, ..(*it).clone() };
        *value_at(documents.config_spec(), &[role, "nodeRegistration", "taints"]) =
            json!(Vec::from_iter(all.iter().map(plain)));
    }
    for (key, value) in &carried.labels {
        match Route::of(key) {
            Some(Route::Machine) => documents.set_metadata(Field::MachineLabels, key, value),
            _ => ROLES.into_iter().for_each(|role| give_to_the_kubelet(documents, role, key, value)),
        }
        let reason = legacy.selected.get(key).map(|workload| format!(", which {workload} selects"));
        warnings.push(format!(
            "the new control planes get the label {key}={value}{}",
            reason.unwrap_or_default()
        ));
    }
    Ok(())
}

/// Extends the provider's `--node-labels`, since Cluster API allows each flag once.
fn give_to_the_kubelet(documents: &mut Documents, role: &str, key: &str, value: &str) {
    let is_a_mapping = documents.api_version == ApiVersion::V1beta1;
    let flags = value_at(documents.config_spec(), &[role, "nodeRegistration", "kubeletExtraArgs"]);
    let list = if is_a_mapping {
        value_at(flags, &[NODE_LABELS])
    } else {
        let flags = list_at(flags, &[]);
        let at = flags.iter().rposition(|flag| flag["name"] == NODE_LABELS).unwrap_or_else(|| {
            flags.push(json!({"name": NODE_LABELS}));
            flags.len() - 1
        });
        value_at(&mut flags[at], &["value"])
    };
    let own = format!("{key}={value}");
    let mut labels = Vec::from_iter(list.as_str().unwrap_or_default().split_terminator(','));
    if !labels.contains(&own.as_str()) {
        labels.retain(|label| label.trim().split('=').next() != Some(key));
        *list = json!(text::joined(labels.into_iter().chain([own.as_str()]), ","));
    }
}
