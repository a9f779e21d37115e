//! One Cluster's objects in the management cluster.

use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::machine::Machine;
use super::placeholder;
use crate::capi::template::ApiEndpoint;
use crate::capi::{
    ApiVersion, CLUSTER_GROUP, CLUSTER_NAME_LABEL, CONTROL_PLANE_GROUP, ClusterName, Reason, SecretPurpose,
};
use crate::kube::{Access, Client, Resource, items, name_of, uid_of};
use crate::pki::Authority;
use crate::refusal::Refusal;

const CONTROL_PLANE_LABEL: &str = "cluster.x-k8s.io/control-plane";
const WAKE_ANNOTATION: &str = "etcd-handoff/gate-opened";
const CERTIFICATE_LIFETIME: Duration = Duration::from_secs(3600);
const WORKLOAD_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Management {
    client: Client,
    pub name: ClusterName,
    pub namespace: String,
    version: ApiVersion,
}

/// The objects at one moment.
pub struct Objects {
    pub cluster: Value,
    pub control_plane: Value,
    /// The control plane's, oldest first.
    pub machines: Vec<Machine>,
    /// The placeholder Secret, while the gate is closed.
    pub gate: Option<Value>,
}

impl Objects {
    /// Why the control plane is not at full size yet.
    pub fn shortfall(&self) -> Option<String> {
        let wanted = self.control_plane["spec"]["replicas"].as_u64().unwrap_or(1) as usize;
        let healthy = self.machines.iter().filter(|machine| machine.is_healthy()).count();
        (healthy < wanted.max(1)).then(|| format!("{healthy} of {wanted} control-plane Machines are healthy"))
    }
}

impl Management {
    pub async fn connect(access: Access, name: &ClusterName, namespace: Option<&str>) -> Result<Self> {
        let namespace = namespace.unwrap_or(&access.namespace).to_owned();
        let server = access.server.origin().ascii_serialization();
        let client = Client::new(access);
        let group = client.get(&Resource::path("/apis").named(CLUSTER_GROUP)).await?.unwrap_or_default();
        let served = |version: &ApiVersion| {
            items(&group["versions"]).iter().any(|it| it["version"] == version.to_string())
        };
        let version = [ApiVersion::V1beta2, ApiVersion::V1beta1].into_iter().find(served).with_context(|| {
            format!("{server} does not serve Cluster API; name the management cluster with --kubeconfig or --context")
        })?;
        Ok(Self { client, name: name.clone(), namespace, version })
    }

    fn collection(&self, group: &str, plural: &str) -> Resource {
        Resource::new(&format!("{group}/{}", self.version), plural).within(&self.namespace)
    }

    fn secret(&self, purpose: SecretPurpose) -> Resource {
        Resource::new("v1", "secrets").within(&self.namespace).named(&self.name.secret(purpose))
    }

    fn machine(&self, machine: &Machine) -> Resource {
        self.collection(CLUSTER_GROUP, "machines").named(machine.name())
    }

    fn control_plane(&self, name: &str) -> Resource {
        self.collection(CONTROL_PLANE_GROUP, "kubeadmcontrolplanes").named(name)
    }

    pub async fn observe(&self) -> Result<Objects> {
        let Self { name, namespace, .. } = self;
        let missing = |what: String| {
            let fix = "apply the template, or name the right place with --namespace and --context";
            Refusal::new(Reason::ClusterMissing, format!("the namespace {namespace} has no {what}"), fix)
        };
        let cluster =
            self.client.get(&self.collection(CLUSTER_GROUP, "clusters").named(name.as_str())).await?;
        let cluster = cluster.ok_or_else(|| missing(format!("Cluster {name}")))?;
        let reference = &cluster["spec"]["controlPlaneRef"];
        let control_plane =
            match reference["name"].as_str().filter(|_| reference["kind"] == "KubeadmControlPlane") {
                Some(name) => self.client.get(&self.control_plane(name)).await?,
                None => None,
            };
        let control_plane =
            control_plane.ok_or_else(|| missing(format!("KubeadmControlPlane for {name}")))?;

        let selector = format!("{CLUSTER_NAME_LABEL}={name},{CONTROL_PLANE_LABEL}");
        let mut machines = self
            .client
            .list(&self.collection(CLUSTER_GROUP, "machines"), &[("labelSelector", &selector)])
            .await?;
        machines.sort_by_key(|machine| machine["metadata"]["creationTimestamp"].to_string());

        let kubeconfig = self.client.get(&self.secret(SecretPurpose::Kubeconfig)).await?;
        if let Some(secret) =
            kubeconfig.as_ref().filter(|it| !placeholder::is_gate(it) && it["type"] == "Opaque")
        {
            let is_in_use = machines.iter().any(|machine| machine["status"]["nodeRef"].is_object());
            if !is_in_use {
                let observed =
                    format!("the Secret {} is neither the gate nor Cluster API's own", name_of(secret));
                let fix = "if it is a gate that lost its annotation, delete it by hand once the handoff is complete";
                return Err(Refusal::new(Reason::ForeignSecret, observed, fix).into());
            }
        }
        let machines = machines.into_iter().map(Machine).collect();
        Ok(Objects { cluster, control_plane, machines, gate: kubeconfig.filter(placeholder::is_gate) })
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

    /// An administrator of the adopted cluster, whose key is only ever in memory.
    pub async fn workload(&self, objects: &Objects) -> Result<Client> {
        let endpoint = ApiEndpoint::of(&objects.cluster).ok_or_else(|| {
            let observed = format!("the Cluster {} has no controlPlaneEndpoint yet", self.name);
            Refusal::new(Reason::EndpointUnreachable, observed, "wait for the infrastructure provider")
        })?;
        let authority = self.authority(SecretPurpose::Ca).await?;
        let identity =
            authority.issue_client("etcd-handoff", "system:masters", CERTIFICATE_LIFETIME)?.identity()?;
        let server =
            format!("https://{endpoint}").parse().context("the Cluster's controlPlaneEndpoint is invalid")?;
        let access = Access::with_certificate(server, authority.bundle().to_vec(), identity);
        Ok(Client::new(access).with_timeout(WORKLOAD_TIMEOUT))
    }

    /// Sets or removes the annotations that keep a Machine from being remediated or torn down.
    pub async fn set_protection(&self, machine: &Machine, on: bool) -> Result<()> {
        let patch = json!({"metadata": {"uid": uid_of(&machine.0), "annotations": Machine::protection(on)}});
        self.client.patch(&self.machine(machine), &patch).await.map(drop)
    }

    pub async fn delete(&self, machine: &Machine) -> Result<()> {
        self.client.delete(&self.machine(machine), Some(uid_of(&machine.0))).await.map(drop)
    }

    pub async fn delete_gate(&self, gate: &Value) -> Result<()> {
        self.client.delete(&self.secret(SecretPurpose::Kubeconfig), Some(uid_of(gate))).await.map(drop)
    }

    /// KubeadmControlPlane does not watch a Secret that it does not own.
    pub async fn wake(&self, control_plane: &Value) -> Result<()> {
        let patch = json!({"metadata": {"annotations": {WAKE_ANNOTATION: crate::files::timestamp()}}});
        self.client.patch(&self.control_plane(name_of(control_plane)), &patch).await.map(drop)
    }
}
