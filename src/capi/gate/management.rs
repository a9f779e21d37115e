//! One Cluster's objects in the management cluster.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use clients::kube::{self, Access, Client, KubeconfigFlags, Resource};
use clients::pki::Authority;
use http::StatusCode;
use k8s_openapi::api::core::v1 as core;
use planner::gate::cluster_api::{CLUSTER_NAME_LABEL, CONTROL_PLANE_LABEL};
use planner::gate::{Cluster, ControlPlane, Id, Machine, Object, Objects, Secret, refusals};
use planner::refusal::Refusal;
use serde_json::{Value, json};

use super::retrying::{RetryingClient, tolerate_status};
use super::workload::AdminClients;
use crate::capi::template::hooks;
use crate::capi::{ApiVersion, CLUSTER_GROUP, CONTROL_PLANE_GROUP, ClusterName, SecretPurpose};

/// As many as [`Management::observe`] uses at once.
const CONNECTIONS: usize = 5;

pub struct Management {
    pub client: RetryingClient,
    version: ApiVersion,
    pub name: ClusterName,
    pub namespace: String,
    /// The Job from `generate job` whose pod this is.
    pub job: Option<String>,
    /// The CAs as the last observation found them.
    authorities: RefCell<BTreeMap<SecretPurpose, Authority>>,
    pub(super) admin_clients: AdminClients,
}

async fn connect(flags: &KubeconfigFlags) -> Result<(RetryingClient, ApiVersion)> {
    let client = RetryingClient(Client::new(Access::find(flags)?));
    client.0.sign_in().await?;
    let served =
        futures::join!(client.versions_of(CLUSTER_GROUP), client.0.open_connections(CONNECTIONS - 1)).0?;
    let version =
        [ApiVersion::V1beta2, ApiVersion::V1beta1].into_iter().find(|it| served.contains(&it.to_string()));
    let version = version.with_context(|| {
        let server = client.0.access().server.origin().ascii_serialization();
        format!(
            "{server} does not serve Cluster API; name the management cluster with --kubeconfig or --context"
        )
    })?;
    Ok((client, version))
}

impl Management {
    /// `namespace` defaults to that of the kubeconfig's context.
    pub async fn of(flags: &KubeconfigFlags, name: &ClusterName, namespace: Option<&str>) -> Result<Self> {
        let (client, version) = connect(flags).await?;
        let namespace = namespace.unwrap_or(&client.0.access().namespace).to_owned();
        Ok(Self::new(client, version, name.clone(), namespace))
    }

    fn new(client: RetryingClient, version: ApiVersion, name: ClusterName, namespace: String) -> Self {
        let (job, authorities, admin_clients) = Default::default();
        Self { client, version, name, namespace, job, authorities, admin_clients }
    }

    /// One for each Cluster in `namespace`, or in all namespaces.
    pub async fn all(flags: &KubeconfigFlags, namespace: Option<&str>) -> Result<Vec<Self>> {
        let (client, version) = connect(flags).await?;
        let everywhere = Resource::new(&format!("{CLUSTER_GROUP}/{version}"), "clusters");
        let collection = namespace.map_or(everywhere.clone(), |namespace| everywhere.within(namespace));
        let of = |cluster: Object| {
            let (name, namespace) = (cluster.name().parse().ok()?, cluster.namespace().into());
            Some(Self::new(client.clone(), version, name, namespace))
        };
        Ok(client.list(&collection, &[]).await?.into_iter().filter_map(of).collect())
    }

    /// Replaces `--cluster NAME` in advice with this Cluster's name and namespace, so that it can be pasted.
    pub fn fill_in_cluster(&self, advice: &str) -> String {
        advice.replace("--cluster NAME", &format!("--cluster {} -n {}", self.name, self.namespace))
    }

    pub fn collection(&self, group: &str, plural: &str) -> Resource {
        Resource::new(&format!("{group}/{}", self.version), plural).within(&self.namespace)
    }

    pub fn secrets(&self) -> Resource {
        Resource::new("v1", "secrets").within(&self.namespace)
    }

    pub fn machines(&self) -> Resource {
        self.collection(CLUSTER_GROUP, "machines")
    }

    pub fn cluster_address(&self) -> Resource {
        self.collection(CLUSTER_GROUP, "clusters").named(self.name.as_str())
    }

    fn control_planes(&self) -> Resource {
        self.collection(CONTROL_PLANE_GROUP, "kubeadmcontrolplanes")
    }

    /// The inner error is a refusal that names the missing Cluster or KubeadmControlPlane.
    pub async fn observe(&self) -> Result<Result<Objects, Refusal>> {
        let (owners, machines, kubeconfig, ca, _) = futures::join!(
            self.cluster_and_control_plane(),
            self.machines_with(CONTROL_PLANE_LABEL),
            self.secret(SecretPurpose::Kubeconfig),
            self.secret_of_an_authority(SecretPurpose::Ca),
            self.secret_of_an_authority(SecretPurpose::Etcd),
        );
        let (cluster, control_plane) = match owners? {
            Ok(both) => both,
            Err(what) => {
                return Ok(Err(refusals::cluster_missing(&self.namespace, &format!("{what} {}", self.name))));
            }
        };
        let mut objects = Objects {
            // A hook that cannot be read counts as asking for one machine.
            members: hooks::size_if_known(&control_plane.spec.kubeadm_config_spec).unwrap_or_default(),
            cluster,
            control_plane,
            machines: machines?,
            kubeconfig: kubeconfig?,
            ca: ca?.as_ref().map(kube::read_secret).transpose()?,
        };
        if objects.has_returned_gate() {
            // Another run may have opened it since it was read.
            objects.kubeconfig = self.secret(SecretPurpose::Kubeconfig).await?;
        }
        self.add_what_the_provider_knows(&mut objects).await;
        Ok(Ok(objects))
    }

    /// The inner error names the one that is missing.
    async fn cluster_and_control_plane(&self) -> Result<Result<(Cluster, ControlPlane), &'static str>> {
        let Some(cluster) = self.cluster().await? else { return Ok(Err("Cluster")) };
        let reference = &cluster.spec.control_plane_ref;
        let control_plane = match reference.kind == "KubeadmControlPlane" {
            true => self.get_own(&self.control_planes().named(&reference.name)).await?,
            false => None,
        };
        Ok(control_plane.map(|it| (cluster, it)).ok_or("KubeadmControlPlane for"))
    }

    pub async fn cluster(&self) -> Result<Option<Cluster>> {
        self.client.get(&self.cluster_address()).await
    }

    pub async fn machine(&self, name: &str) -> Result<Option<Machine>> {
        self.client.get(&self.machines().named(name)).await
    }

    /// This Cluster's Machines that match the label selector, oldest first.
    pub async fn machines_with(&self, selector: &str) -> Result<Vec<Machine>> {
        let selector = self.among_its_own(selector);
        let mut machines = self.client.list(&self.machines(), &[("labelSelector", &selector)]).await?;
        machines.sort_by_key(Machine::created);
        Ok(machines)
    }

    pub(super) fn among_its_own(&self, selector: &str) -> String {
        format!("{CLUSTER_NAME_LABEL}={},{selector}", self.name)
    }

    pub async fn secret(&self, purpose: SecretPurpose) -> Result<Option<Secret>> {
        self.client.get(&self.secrets().named(&self.name.secret(purpose))).await
    }

    /// The namespaces with a gate of this Cluster's name. Without the right to list Secrets, only `default` and the
    /// context's namespace are searched.
    pub async fn namespaces_with_gate(&self) -> Vec<String> {
        let (secrets, name) = (Resource::new("v1", "secrets"), self.name.secret(SecretPurpose::Kubeconfig));
        let everywhere =
            self.client.list(&secrets, &[("fieldSelector", &format!("metadata.name={name}"))]).await;
        let mut found: Vec<Secret> = everywhere.unwrap_or_default();
        for namespace in ["default", &self.client.0.access().namespace] {
            found.extend(self.client.get(&secrets.within(namespace).named(&name)).await.ok().flatten());
        }
        let namespaces: BTreeSet<_> = found.iter().filter(|it| it.is_gate()).map(Secret::namespace).collect();
        namespaces.into_iter().map(String::from).collect()
    }

    pub async fn authority(&self, purpose: SecretPurpose) -> Result<Authority> {
        if let Some(known) = self.authorities.borrow().get(&purpose) {
            return Ok(known.clone());
        }
        let (name, secret) = (self.name.secret(purpose), self.secret_of_an_authority(purpose).await?);
        let secret = secret
            .with_context(|| format!("the Secret {name} is missing; create it with `generate secrets`"))?;
        authority_in(&secret).with_context(|| format!("cannot use the Secret {name}"))
    }

    /// Also remembers its CA.
    async fn secret_of_an_authority(&self, purpose: SecretPurpose) -> Result<Option<Value>> {
        let secret: Option<Value> =
            self.client.get(&self.secrets().named(&self.name.secret(purpose))).await?;
        let mut known = self.authorities.borrow_mut();
        known.remove(&purpose);
        known.extend(secret.iter().flat_map(authority_in).map(|authority| (purpose, authority)));
        Ok(secret)
    }

    /// Does nothing if the Machine is gone.
    pub async fn annotate_machine(&self, machine: &Id, annotations: Value) -> Result<()> {
        let patch = json!({"metadata": {"uid": machine.uid, "annotations": annotations}});
        tolerate_status(
            StatusCode::NOT_FOUND,
            self.patch_own(&self.machines().named(&machine.name), &patch).await,
        )
        .map(drop)
    }

    /// `open-gate` stores its state in these annotations, because it may not modify the Cluster.
    pub async fn annotate_control_plane(&self, objects: &Objects, annotations: Value) -> Result<()> {
        let patch = json!({"metadata": {"annotations": annotations}});
        self.patch_own(&self.control_planes().named(objects.control_plane.name()), &patch).await
    }
}

fn authority_in(secret: &Value) -> Result<Authority> {
    let core::Secret { data, .. } = kube::read_secret(secret)?;
    let field = |key| data.as_ref().and_then(|data| data.get(key)).map_or(&[][..], |bytes| &bytes.0);
    Authority::from_pem(field("tls.crt"), field("tls.key"))
}
