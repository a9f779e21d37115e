//! A typed snapshot of a template's fields.

use anyhow::Result;
use clients::yaml::typed;
use planner::gate::Object;
use planner::gate::cluster_api::{ClusterSpec, ControlPlane, MachineTemplate, Reference, TemplateOf};
use serde::de::DeserializeOwned;

use super::documents::Documents;
use super::schema::{AddOn, Cluster, ConfigSpec, Kubeadm};
use crate::capi::api_endpoint::ApiEndpoint;
use crate::capi::provider::{Cloud, Provider};

pub struct View {
    pub cluster: Object<Cluster>,
    pub control_plane: ControlPlane,
    pub version: String,
    pub config_spec: ConfigSpec,
    pub cloud: Option<Cloud>,
    /// `None` for an unknown provider, or if the provider's cluster object is not in the template.
    pub provider: Option<Provider>,
    /// The endpoint in the provider's cluster object.
    pub provider_endpoint: Option<ApiEndpoint>,
    pub add_ons: Vec<Object<AddOn>>,
}

impl Documents {
    /// Fails on a value of the wrong type, in any field that is read or edited.
    pub fn view(&self) -> Result<View> {
        let mut add_ons = Vec::new();
        for object in self.objects() {
            // Every object gets annotations, so the metadata of each is checked.
            match typed::<Object>(object)?.kind.as_str() {
                "ClusterResourceSet" | "HelmChartProxy" => add_ons.push(typed(object)?),
                "KubeadmConfigTemplate" => drop(typed::<Object<TemplateOf<ConfigSpec>>>(object)?),
                "MachineDeployment" | "MachinePool" | "DevMachineTemplate" | "DockerMachineTemplate" => {
                    drop(typed::<MachineTemplate>(object)?)
                }
                _ => {}
            }
        }
        let (cloud, mut provider) = (Cloud::of(&self.infrastructure.kind), None);
        if let Some(cloud) = cloud
            && let Some(cluster) = self.spec_of(&self.infrastructure)?
        {
            let machine = self.spec_of::<TemplateOf<_>>(&self.machines)?.map(|it| it.template.spec);
            provider =
                Some(Provider { cloud, cluster, machine, machine_kind: self.machines.machine_kind().into() });
        }
        let of_provider: Option<ClusterSpec> = self.spec_of(&self.infrastructure)?;
        let provider_endpoint = of_provider.and_then(|spec| ApiEndpoint::of(&spec.control_plane_endpoint));
        let (cluster, control_plane) = (typed(self.pair().0)?, typed(self.pair().1)?);
        let Kubeadm { version, kubeadm_config_spec: config_spec } = typed::<Object<_>>(self.pair().1)?.spec;
        Ok(View { cluster, control_plane, version, config_spec, cloud, provider, provider_endpoint, add_ons })
    }

    fn spec_of<Spec: DeserializeOwned + Default>(&self, reference: &Reference) -> Result<Option<Spec>> {
        self.find(reference).map(|object| Ok(typed::<Object<Spec>>(object)?.spec)).transpose()
    }
}

impl View {
    /// The Cluster's control-plane endpoint. `None` if the provider has yet to create it.
    pub fn endpoint(&self) -> Option<ApiEndpoint> {
        self.stated_endpoints().next().map(|(_, endpoint)| endpoint)
    }

    /// Every endpoint in the template, with the object that states it. kubeadm uses the first.
    pub fn stated_endpoints(&self) -> impl Iterator<Item = (&'static str, ApiEndpoint)> {
        let configured = &self.config_spec.cluster_configuration.control_plane_endpoint;
        let all = [
            ("the clusterConfiguration", configured.parse().ok()),
            ("the Cluster", ApiEndpoint::of(&self.cluster.spec.control_plane_endpoint)),
            ("the provider's cluster object", self.provider_endpoint.clone()),
        ];
        all.into_iter().filter_map(|(place, endpoint)| Some((place, endpoint?)))
    }
}
