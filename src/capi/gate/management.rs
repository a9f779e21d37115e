//! One Cluster's objects in the management cluster.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::StatusCode;
use serde_json::{Value, json};

use super::job_rights::JobRights;
use super::machine::{CLEANUP_HOOK, CONTROL_PLANE_LABEL, Machine};
use super::patience::PatientClient;
use super::sight::{OPENED_ANNOTATION, Objects};
use super::{placeholder, refusals};
use crate::capi::{
    ApiVersion, CLUSTER_GROUP, CLUSTER_NAME_LABEL, CONTROL_PLANE_GROUP, ClusterName, SecretPurpose,
};
use crate::kube::{Access, ApiError, Client, KubeconfigFlags, Resource, items, name_of, uid_of};
use crate::pki::Authority;
use crate::refusal::Refusal;

pub struct ManagementCluster {
    client: PatientClient,
    version: ApiVersion,
}

pub struct Management {
    client: PatientClient,
    name: ClusterName,
    namespace: String,
    version: ApiVersion,
    job: Option<JobRights>,
}

impl ManagementCluster {
    pub async fn connect(flags: &KubeconfigFlags) -> Result<Self> {
        let access = Access::find(flags)?;
        let server = access.server.origin().ascii_serialization();
        let client = PatientClient(Client::new(access));
        let group = client.get(&Resource::path("/apis").named(CLUSTER_GROUP)).await?.unwrap_or_default();
        let served = |version: &ApiVersion| {
            items(&group["versions"]).iter().any(|it| it["version"] == version.to_string())
        };
        let version = [ApiVersion::V1beta2, ApiVersion::V1beta1].into_iter().find(served).with_context(|| {
            format!("{server} does not serve Cluster API; name the management cluster with --kubeconfig or --context")
        })?;
        Ok(Self { client, version })
    }

    /// Without a namespace, in the context's.
    pub fn of(&self, name: &ClusterName, namespace: Option<&str>) -> Management {
        let namespace = namespace.unwrap_or(&self.client.0.access().namespace).to_owned();
        Management {
            client: self.client.clone(),
            name: name.clone(),
            namespace,
            version: self.version,
            job: None,
        }
    }

    /// Without a namespace, in all of them.
    pub async fn all(&self, namespace: Option<&str>) -> Result<Vec<Management>> {
        let everywhere = Resource::new(&format!("{CLUSTER_GROUP}/{}", self.version), "clusters");
        let collection = namespace.map_or(everywhere.clone(), |namespace| everywhere.within(namespace));
        let clusters = self.client.list(&collection, &[]).await?;
        let of = |it: &Value| Some(self.of(&name_of(it).parse().ok()?, it["metadata"]["namespace"].as_str()));
        Ok(clusters.iter().filter_map(of).collect())
    }
}

impl Management {
    /// For a run in the pod of that Job.
    pub fn in_job(self, job: Option<&str>) -> Self {
        let rights = |job: &str| JobRights {
            client: self.client.clone(),
            namespace: self.namespace.clone(),
            job: job.into(),
        };
        Self { job: job.map(rights), ..self }
    }

    pub fn job(&self) -> Option<&JobRights> {
        self.job.as_ref()
    }

    /// This and the next two are for an object of this Cluster whose name the Job's Role may lack.
    pub async fn get_own(&self, object: &Resource) -> Result<Option<Value>> {
        self.with_right("get", object, async || self.client.get(object).await).await
    }

    async fn patch_own(&self, object: &Resource, patch: &Value) -> Result<()> {
        self.with_right("patch", object, async || self.client.patch(object, patch).await).await
    }

    pub async fn delete_own(&self, object: &Resource, uid: &str) -> Result<()> {
        self.with_right("delete", object, async || self.client.delete(object, uid).await).await
    }

    async fn with_right<T>(
        &self,
        verb: &str,
        object: &Resource,
        request: impl AsyncFn() -> Result<T>,
    ) -> Result<T> {
        match &self.job {
            Some(job) => job.with_right(verb, object, request).await,
            None => request().await,
        }
    }

    pub fn name(&self) -> &ClusterName {
        &self.name
    }

    pub fn client(&self) -> &PatientClient {
        &self.client
    }

    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub(crate) fn fill_in_name(&self, advice: &mut String) {
        *advice = crate::capi::advice_for(&format!("{} -n {}", self.name, self.namespace), advice);
    }

    pub fn collection(&self, group: &str, plural: &str) -> Resource {
        Resource::new(&format!("{group}/{}", self.version), plural).within(&self.namespace)
    }

    pub fn secrets(&self) -> Resource {
        Resource::new("v1", "secrets").within(&self.namespace)
    }

    pub fn cluster(&self) -> Resource {
        self.collection(CLUSTER_GROUP, "clusters").named(self.name.as_str())
    }

    pub fn secret(&self, purpose: SecretPurpose) -> Resource {
        self.secrets().named(&self.name.secret(purpose))
    }

    fn machine(&self, name: &str) -> Resource {
        self.collection(CLUSTER_GROUP, "machines").named(name)
    }

    fn control_plane(&self, name: &str) -> Resource {
        self.collection(CONTROL_PLANE_GROUP, "kubeadmcontrolplanes").named(name)
    }

    /// The refusal names what does not exist yet.
    pub async fn observe(&self) -> Result<Result<Objects, Refusal>> {
        let Self { name, namespace, .. } = self;
        let missing = |what: &str| Ok(Err(refusals::cluster_missing(namespace, &format!("{what} {name}"))));
        let Some(cluster) = self.client.get(&self.cluster()).await? else { return missing("Cluster") };
        let reference = &cluster["spec"]["controlPlaneRef"];
        let control_plane =
            match reference["name"].as_str().filter(|_| reference["kind"] == "KubeadmControlPlane") {
                Some(name) => self.get_own(&self.control_plane(name)).await?,
                None => None,
            };
        let Some(control_plane) = control_plane else { return missing("KubeadmControlPlane for") };

        Ok(Ok(Objects {
            cluster,
            control_plane,
            machines: self.control_plane_machines().await?,
            kubeconfig: self.secret_without_data(SecretPurpose::Kubeconfig).await?,
            ca: self.secret_without_data(SecretPurpose::Ca).await?,
        }))
    }

    pub async fn control_plane_machines(&self) -> Result<Vec<Machine>> {
        self.machines_with(CONTROL_PLANE_LABEL).await
    }

    pub async fn worker_machines(&self) -> Result<Vec<Machine>> {
        self.machines_with(&format!("!{CONTROL_PLANE_LABEL}")).await
    }

    /// Oldest first.
    async fn machines_with(&self, label: &str) -> Result<Vec<Machine>> {
        let selector = format!("{CLUSTER_NAME_LABEL}={},{label}", self.name);
        let all = self.collection(CLUSTER_GROUP, "machines");
        let mut machines = self.client.list(&all, &[("labelSelector", &selector)]).await?;
        machines.sort_by_key(|machine| machine["metadata"]["creationTimestamp"].to_string());
        Ok(machines.into_iter().map(Machine).collect())
    }

    pub async fn secret_without_data(&self, purpose: SecretPurpose) -> Result<Option<Value>> {
        let secret = self.client.get(&self.secret(purpose)).await?;
        Ok(secret.map(|secret| json!({"metadata": secret["metadata"], "type": secret["type"]})))
    }

    pub async fn find_machine(&self, name: &str) -> Result<Option<Machine>> {
        Ok(self.client.get(&self.machine(name)).await?.map(Machine))
    }

    /// The namespaces with a gate of this Cluster's name. A user who may not list Secrets sees the likely ones.
    pub async fn namespaces_with_gate(&self) -> Vec<String> {
        let (secrets, name) = (Resource::new("v1", "secrets"), self.name.secret(SecretPurpose::Kubeconfig));
        let everywhere =
            self.client.list(&secrets, &[("fieldSelector", &format!("metadata.name={name}"))]).await;
        let mut found = everywhere.unwrap_or_default();
        for namespace in ["default", &self.client.0.access().namespace] {
            let address = Resource::new("v1", "secrets").within(namespace).named(&name);
            found.extend(self.client.get(&address).await.ok().flatten());
        }
        let gates = found.iter().filter(|secret| placeholder::is_gate(secret));
        let namespaces: BTreeSet<_> =
            gates.filter_map(|gate| gate["metadata"]["namespace"].as_str()).collect();
        namespaces.into_iter().map(String::from).collect()
    }

    pub async fn authority(&self, purpose: SecretPurpose) -> Result<Authority> {
        let name = self.name.secret(purpose);
        let secret = self.client.get(&self.secret(purpose)).await?;
        let secret = secret
            .with_context(|| format!("the Secret {name} is missing; create it with `generate secrets`"))?;
        let field = |key: &str| {
            BASE64_STANDARD.decode(secret["data"][key].as_str().unwrap_or_default()).unwrap_or_default()
        };
        Authority::from_pem(&field("tls.crt"), &field("tls.key"))
            .with_context(|| format!("cannot use the Secret {name}"))
    }

    /// Sets or removes the annotations that keep a Machine from being remediated or torn down.
    pub async fn set_protection(&self, machine: &Machine, on: bool) -> Result<()> {
        self.annotate(machine, Machine::protection(on)).await
    }

    pub async fn skip_cleanup(&self, machine: &Machine) -> Result<()> {
        self.annotate(machine, json!({CLEANUP_HOOK: null})).await
    }

    async fn annotate(&self, machine: &Machine, annotations: Value) -> Result<()> {
        let patch = json!({"metadata": {"uid": uid_of(&machine.0), "annotations": annotations}});
        match self.patch_own(&self.machine(machine.name()), &patch).await {
            Err(error) if ApiError::status_of(&error) == Some(StatusCode::NOT_FOUND) => Ok(()),
            outcome => outcome,
        }
    }

    pub async fn delete(&self, machine: &Machine) -> Result<()> {
        self.delete_own(&self.machine(machine.name()), uid_of(&machine.0)).await
    }

    pub async fn delete_gate(&self, gate: &Value) -> Result<()> {
        self.client.delete(&self.secret(SecretPurpose::Kubeconfig), uid_of(gate)).await
    }

    /// KubeadmControlPlane does not watch a Secret that it does not own.
    pub async fn wake(&self, control_plane: &Value) -> Result<()> {
        self.mark(control_plane, json!({OPENED_ANNOTATION: crate::files::timestamp()})).await
    }

    /// `open-gate` keeps what it must remember here, since it may not change the Cluster.
    pub async fn mark(&self, control_plane: &Value, annotations: Value) -> Result<()> {
        let patch = json!({"metadata": {"annotations": annotations}});
        self.patch_own(&self.control_plane(name_of(control_plane)), &patch).await
    }
}
