//! The smallest infrastructure provider: it boots a lab machine for each DevMachine, with cloud-init or Ignition.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use super::ApiVersion;
use anyhow::{Context, Result};
use clients::kube::{items, name_of};
use serde_json::{Value, json};

use super::{Management, cloud_init, ignition};
use crate::cluster::Balancer;
use crate::machine::Machine;
use crate::network::Lab;
use crate::process::Daemon;
use crate::tools;

const CLUSTERS: &str = "devclusters.infrastructure";
const MACHINES: &str = "devmachines.infrastructure";
const FAILURE_DOMAINS: [&str; 3] = ["a", "b", "c"];

pub struct LabProvider<'a> {
    lab: &'a Lab,
    management: &'a Management,
    balancer: &'a Balancer,
    machines: RefCell<BTreeMap<String, (Machine, Option<Daemon>)>>,
}

impl<'a> LabProvider<'a> {
    /// Control planes become backends of `balancer`, which is also the endpoint that the provider offers.
    pub fn new(lab: &'a Lab, management: &'a Management, balancer: &'a Balancer) -> Self {
        Self { lab, management, balancer, machines: RefCell::default() }
    }

    /// Reconciles for as long as `scenario` runs.
    pub async fn serve<T>(&self, scenario: impl Future<Output = Result<T>>) -> Result<T> {
        let reconcile = async {
            loop {
                self.reconcile().await.context("the infrastructure provider failed")?;
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! {
            failure = reconcile => failure,
            outcome = scenario => outcome,
        }
    }

    pub fn machine(&self, name: &str) -> Result<Machine> {
        Ok(self.machines.borrow().get(name).with_context(|| format!("{name} has not booted"))?.0.clone())
    }

    async fn reconcile(&self) -> Result<()> {
        let is_new = |object: &&Value| object.pointer(self.provisioned()) != Some(&json!(true));
        for cluster in self.management.list(CLUSTERS).await?.iter().filter(is_new) {
            let endpoint = json!({"host": self.balancer.machine.address(), "port": 6443});
            let domains: Value = match self.management.version {
                ApiVersion::V1beta1 => {
                    FAILURE_DOMAINS.iter().map(|name| (*name, json!({"controlPlane": true}))).collect()
                }
                ApiVersion::V1beta2 => {
                    FAILURE_DOMAINS.iter().map(|name| json!({"name": name, "controlPlane": true})).collect()
                }
            };
            self.report(
                CLUSTERS,
                name_of(cluster),
                json!({"controlPlaneEndpoint": endpoint}),
                json!({"failureDomains": domains}),
            )
            .await?;
        }

        let wanted = self.management.list(MACHINES).await?;
        let is_gone = |name: &String, _: &mut _| wanted.iter().all(|object| name_of(object) != name);
        let gone: Vec<_> = self.machines.borrow_mut().extract_if(.., is_gone).collect();
        for (_, (machine, _)) in gone {
            self.balancer.remove(&machine).await?;
            machine.destroy().await?;
        }
        let owners = self.management.list("machines").await?;
        for object in wanted.iter().filter(is_new) {
            let is_owner = |owner: &&Value| {
                items(&object["metadata"]["ownerReferences"])
                    .iter()
                    .any(|it| it["uid"] == owner["metadata"]["uid"])
            };
            if let Some(owner) = owners.iter().find(is_owner)
                && let Some(secret) = owner["spec"]["bootstrap"]["dataSecretName"].as_str()
            {
                let is_control_plane =
                    owner["metadata"]["labels"]["cluster.x-k8s.io/control-plane"].is_string();
                self.provision(name_of(object), secret, is_control_plane).await?;
            }
        }
        Ok(())
    }

    async fn provision(&self, name: &str, secret: &str, is_control_plane: bool) -> Result<()> {
        let machine = self.lab.machine(name, tools::KUBERNETES).await?;
        if is_control_plane {
            self.balancer.add(&machine).await?;
        }
        let data = self.management.secret(secret, "value").await?;
        let cloud_init = match self.management.secret(secret, "format").await?.as_str() {
            "ignition" => ignition::boot(&machine, &data).await.map(|()| None)?,
            _ => Some(cloud_init::start(&machine, &data)?),
        };
        let addresses = json!([{"type": "InternalIP", "address": machine.address()}]);
        self.machines.borrow_mut().insert(name.into(), (machine, cloud_init));
        self.report(
            MACHINES,
            name,
            json!({"providerID": format!("lab://{name}")}),
            json!({"addresses": addresses}),
        )
        .await
    }

    fn provisioned(&self) -> &'static str {
        match self.management.version {
            ApiVersion::V1beta1 => "/status/ready",
            ApiVersion::V1beta2 => "/status/initialization/provisioned",
        }
    }

    async fn report(&self, collection: &str, name: &str, spec: Value, mut status: Value) -> Result<()> {
        self.management.patch(collection, name, &json!({"spec": spec})).await?;
        match self.management.version {
            ApiVersion::V1beta1 => status["ready"] = json!(true),
            ApiVersion::V1beta2 => status["initialization"] = json!({"provisioned": true}),
        }
        self.management.patch(collection, &format!("{name}/status"), &json!({"status": status})).await
    }
}
