//! The smallest infrastructure provider: it boots a lab machine for each DevMachine, and hands the
//! bootstrap data to real cloud-init, which Cluster API's Docker provider only imitates.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use etcd_handoff::kube::{items, name_of};
use serde_json::{Value, json};

use super::Management;
use crate::cluster::Balancer;
use crate::machine::Machine;
use crate::network::Lab;
use crate::process::Daemon;
use crate::tools::{self, cache, debian};

const CLUSTERS: &str = "devclusters.infrastructure";
const MACHINES: &str = "devmachines.infrastructure";
const FAILURE_DOMAINS: [&str; 3] = ["a", "b", "c"];
const SEED: &str = "/var/lib/cloud/seed/nocloud";
const FINISHED: &str = "/run/cloud-init-finished";
const PACKAGES: &str = "cloud-init python3-certifi python3-chardet python3-charset-normalizer python3-configobj \
    python3-idna python3-jinja2 python3-json-pointer python3-jsonpatch python3-markupsafe python3-requests \
    python3-six python3-urllib3 python3-yaml";
/// It reads the seed directory and no metadata service, and runs only the modules that Cluster API's data needs.
const CONFIG: &str = "\
datasource_list: [NoCloud]
datasource: {NoCloud: {fs_label: null}}
network: {config: disabled}
log_basic: false
system_info: {distro: debian}
cloud_init_modules: [write-files]
cloud_config_modules: [runcmd]
cloud_final_modules: [scripts-user]
";

pub struct CloudInitProvider<'a> {
    lab: &'a Lab,
    management: &'a Management,
    balancer: &'a Balancer,
    machines: RefCell<BTreeMap<String, (Machine, Daemon)>>,
}

impl<'a> CloudInitProvider<'a> {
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

    /// What the bootstrap commands printed, once cloud-init has ended.
    pub fn output_of(machine: &Machine) -> Result<String> {
        anyhow::ensure!(machine.exists(FINISHED), "cloud-init is still running on {}", machine.name());
        Ok(std::fs::read_to_string(machine.logs().join("cloud-init-output.log"))?)
    }

    async fn reconcile(&self) -> Result<()> {
        let is_new = |object: &&Value| object["status"]["initialization"]["provisioned"] != true;
        for cluster in self.management.list(CLUSTERS).await?.iter().filter(is_new) {
            let endpoint = json!({"host": self.balancer.machine.address(), "port": 6443});
            let domains = FAILURE_DOMAINS.map(|name| json!({"name": name, "controlPlane": true}));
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
                self.provision(
                    name_of(object),
                    &self.management.secret(secret, "value").await?,
                    is_control_plane,
                )
                .await?;
            }
        }
        Ok(())
    }

    async fn provision(&self, name: &str, user_data: &str, is_control_plane: bool) -> Result<()> {
        let machine = self.lab.machine(name, tools::KUBERNETES).await?;
        if is_control_plane {
            self.balancer.add(&machine).await?;
        }
        let cloud_init = start_cloud_init(&machine, user_data)?;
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

    async fn report(&self, collection: &str, name: &str, spec: Value, mut status: Value) -> Result<()> {
        self.management.patch(collection, name, &json!({"spec": spec})).await?;
        status["initialization"] = json!({"provisioned": true});
        self.management.patch(collection, &format!("{name}/status"), &json!({"status": status})).await
    }
}

/// Runs cloud-init's stages in the order of its units.
fn start_cloud_init(machine: &Machine, user_data: &str) -> Result<Daemon> {
    let name = machine.name();
    machine.write("/etc/cloud/cloud.cfg", CONFIG)?;
    machine.write(&format!("{SEED}/meta-data"), format!("instance-id: {name}\nlocal-hostname: {name}\n"))?;
    machine.write(&format!("{SEED}/user-data"), user_data)?;
    let stages = format!(
        r#"for stage in "init --local" init "modules --mode=config" "modules --mode=final"; do "$@" $stage; done; touch {FINISHED}"#
    );
    let mut command = machine.command(&["sh", "-c", &stages, "stages"])?;
    if machine.is_bare() {
        let packages: Vec<_> = PACKAGES.split_whitespace().collect();
        let root = cache::once("cloud-init", |directory| debian::unpack("bookworm", &packages, directory))?;
        command
            .env("PYTHONPATH", root.join("usr/lib/python3/dist-packages"))
            .arg(root.join("usr/bin/cloud-init"));
    } else {
        // Debian's settings would send the commands' output elsewhere.
        machine.write("/etc/cloud/cloud.cfg.d/05_logging.cfg", "")?;
        command.arg("cloud-init");
    }
    Daemon::start(command, &machine.logs().join("cloud-init-output.log"))
}
