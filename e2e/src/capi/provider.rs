//! The smallest infrastructure provider: it boots a lab machine for each DevMachine, with cloud-init or Ignition.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use super::ApiVersion;
use anyhow::{Context, Result};
use clients::kube::{Client, Resource, items, name_of};
use planner::gate::GATE_ANNOTATION;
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

const UNINITIALIZED_TAINT: &str = "node.cloudprovider.kubernetes.io/uninitialized";

/// What real providers do that gets in the way of a move.
pub enum Habit {
    /// As Metal3: a host has a name of its own, and a machine is provisioned only once its Node can be seen, after the
    /// gate has opened. The provider then initializes the Node, as a cloud controller would.
    WaitsForTheGate {
        workload: Client,
        /// Whether the DevMachine shows its address before that, which Cluster API does not copy.
        shows_addresses: bool,
    },
    /// As Proxmox: a machine is provisioned once cloud-init has succeeded, and never if it has failed.
    TakesFailedCloudInitAsFinal,
    /// As a load balancer that keeps its clients' addresses.
    CannotRouteAMachineToItself,
}

pub struct LabProvider<'a> {
    lab: &'a Lab,
    management: &'a Management,
    balancer: &'a Balancer,
    habit: Option<Habit>,
    machines: RefCell<BTreeMap<String, (Machine, Option<Daemon>)>>,
}

impl<'a> LabProvider<'a> {
    /// Control planes become backends of `balancer`, which is also the endpoint that the provider offers.
    pub fn new(lab: &'a Lab, management: &'a Management, balancer: &'a Balancer) -> Self {
        Self { lab, management, balancer, habit: None, machines: RefCell::default() }
    }

    pub fn with(self, habit: Habit) -> Self {
        Self { habit: Some(habit), ..self }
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
                let name = name_of(object);
                if self.machine(name).is_err() {
                    self.boot(name, secret, is_control_plane).await?;
                }
                self.report_if_provisioned(name).await?;
            }
        }
        Ok(())
    }

    async fn boot(&self, name: &str, secret: &str, is_control_plane: bool) -> Result<()> {
        let host = self.lab.next_host();
        let host_name = match self.habit {
            Some(Habit::WaitsForTheGate { .. }) => &format!("host-{host}"),
            _ => name,
        };
        let machine = self.lab.machine_at(host_name, tools::KUBERNETES, host).await?;
        if let Some(Habit::CannotRouteAMachineToItself) = self.habit {
            self.balancer.never_route_back_to(&machine).await?;
        }
        if is_control_plane {
            self.balancer.add(&machine).await?;
        }
        let data = self.management.secret(secret, "value").await?;
        let cloud_init = match self.management.secret(secret, "format").await?.as_str() {
            "ignition" => ignition::boot(&machine, &data).await.map(|()| None)?,
            _ => Some(cloud_init::start(&machine, &data)?),
        };
        self.machines.borrow_mut().insert(name.into(), (machine, cloud_init));
        Ok(())
    }

    async fn report_if_provisioned(&self, name: &str) -> Result<()> {
        let (machine, id) = (self.machine(name)?, format!("lab://{name}"));
        let status = json!({"addresses": [{"type": "InternalIP", "address": machine.address()}]});
        let (is_provisioned, shows_addresses) = match &self.habit {
            Some(Habit::WaitsForTheGate { workload, shows_addresses }) => (
                self.is_gate_open().await && initialize(workload, &machine, &id).await.is_ok(),
                *shows_addresses,
            ),
            Some(Habit::TakesFailedCloudInitAsFinal) => {
                (cloud_init::has_succeeded(&machine) == Some(true), true)
            }
            _ => (true, true),
        };
        if is_provisioned {
            self.report(MACHINES, name, json!({"providerID": id}), status).await?;
        } else if shows_addresses {
            self.management.patch(MACHINES, &format!("{name}/status"), &json!({"status": status})).await?;
        }
        Ok(())
    }

    async fn is_gate_open(&self) -> bool {
        let is_real = |secret: &Value| {
            name_of(secret).ends_with("-kubeconfig")
                && secret["metadata"]["annotations"][GATE_ANNOTATION].is_null()
        };
        self.management.list("secrets").await.is_ok_and(|secrets| secrets.iter().any(is_real))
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

/// Gives the machine's Node its provider ID, and takes off the taint with which it waits for that.
async fn initialize(workload: &Client, machine: &Machine, id: &str) -> Result<()> {
    let address = Resource::new("v1", "nodes").named(machine.name());
    let node = workload.get(&address).await?.context("it has no Node")?;
    let taints = items(&node["spec"]["taints"]).iter().filter(|taint| taint["key"] != UNINITIALIZED_TAINT);
    let unchanged = json!({"resourceVersion": node["metadata"]["resourceVersion"]});
    let spec = json!({"providerID": id, "taints": Vec::from_iter(taints)});
    workload.patch(&address, &json!({"metadata": unchanged, "spec": spec})).await.map(drop)
}
