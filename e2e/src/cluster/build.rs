//! Builds a legacy cluster, and joins machines to it, the way kubeadm's manual says.

use anyhow::{Context, Result, ensure};
use clients::kube::{Access, Resource};
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::config::{Author, fill_in, merge, render};
use super::{Balancer, Layout, Legacy, Settings, etcd_endpoint};
use crate::kind::NODE_IMAGE;
use crate::machine::Machine;
use crate::network::Lab;
use crate::{loopback, tools, wait};

const PKI: &str = "/etc/kubernetes/pki";
const CONFIG: &str = "/etc/lab/kubeadm.yaml";
const SECRETS: [&str; 8] = [
    "ca.crt",
    "ca.key",
    "etcd/ca.crt",
    "etcd/ca.key",
    "front-proxy-ca.crt",
    "front-proxy-ca.key",
    "sa.pub",
    "sa.key",
];

impl Legacy {
    /// Returns when the endpoint serves and every Node is registered. The endpoint is the balancer,
    /// unless `cluster_patch` names another.
    pub async fn start(lab: &Lab, layout: Layout, settings: Settings) -> Result<Self> {
        let mut legacy = Self::without_machines(lab, settings).await?;
        match layout {
            Layout::EtcdOnly(members) => legacy.start_etcd_hosts(members).await?,
            Layout::External(members) => {
                legacy.start_etcd_hosts(members).await?;
                legacy.init().await?;
            }
            Layout::Stacked(control_planes) => {
                if lab.engine().is_ok() && legacy.settings == Settings::default() {
                    legacy.create_with_kind().await?;
                } else {
                    legacy.init().await?;
                }
                for number in 2..=control_planes {
                    let name = format!("legacy-{number}");
                    let joined =
                        legacy.join_control_plane(&name, &legacy.control_planes[0], &legacy.settings).await?;
                    legacy.control_planes.push(joined);
                }
                legacy.etcd = legacy.control_planes.clone();
            }
        }
        Ok(legacy)
    }

    pub(super) async fn without_machines(lab: &Lab, settings: Settings) -> Result<Self> {
        tools::etcd(settings.etcd)?;
        let balancer = Balancer::start(lab, "balancer", settings.kubernetes).await?;
        let endpoint = settings.cluster_patch["controlPlaneEndpoint"].as_str();
        Ok(Self {
            lab: lab.clone(),
            etcd: Vec::new(),
            control_planes: Vec::new(),
            endpoint: endpoint.map_or_else(|| balancer.endpoint(), Into::into),
            balancer,
            settings,
            secrets: Vec::new(),
            admin: None,
        })
    }

    async fn start_etcd_hosts(&mut self, members: usize) -> Result<()> {
        for number in 1..=members {
            self.etcd.push(self.lab.host(&format!("etcd-{number}"), self.settings.kubernetes).await?);
        }
        let mut settings = self.settings.clone();
        let given =
            |name: &str| settings.etcd_flags.iter().find(|flag| flag.0 == name).map(|flag| flag.1.clone());
        if given("initial-cluster").is_none() {
            let name = given("name").unwrap_or("{name}".into());
            let urls = given("initial-advertise-peer-urls").unwrap_or("https://{address}:2380".into());
            let entries = urls.split(',').map(|url| format!("{name}={url}")).collect::<Vec<_>>().join(",");
            let peers: Vec<_> = self.etcd.iter().map(|machine| fill_in(&entries, machine)).collect();
            settings.etcd_flags.push(("initial-cluster".into(), peers.join(",")));
        }
        for machine in self.etcd.clone() {
            self.provision(&machine, &settings)?;
            let author = Author { settings: &settings, machine: &machine, endpoint: &self.endpoint };
            machine.write(CONFIG, fill_in(&render(&[author.cluster(), author.init()]), &machine))?;
            machine.run(&["kubeadm", "init", "phase", "certs", "all", "--config", CONFIG]).await?.ok()?;
            self.collect_secrets(&machine)?;
        }
        let start = ["kubeadm", "init", "phase", "etcd", "local", "--config", CONFIG];
        try_join_all(self.etcd.iter().map(async |machine| machine.run(&start).await?.ok())).await?;
        for machine in &self.etcd {
            let connection = self.etcd_at(machine).await?;
            let what = format!("etcd to serve (see {})", machine.logs().display());
            wait::until(&what, async || Ok(connection.current_revision().await?)).await?;
        }
        Ok(())
    }

    async fn init(&mut self) -> Result<()> {
        let machine = self.lab.machine("legacy-1", self.settings.kubernetes).await?;
        self.provision(&machine, &self.settings)?;
        let author = Author { settings: &self.settings, machine: &machine, endpoint: &self.endpoint };
        let mut cluster = author.cluster();
        if let Some(etcd_host) = self.etcd.first() {
            let [certificate, key] = ["crt", "key"].map(|kind| format!("{PKI}/apiserver-etcd-client.{kind}"));
            for path in [&certificate, &key] {
                machine.write(path, etcd_host.read(path)?)?;
            }
            let endpoints: Vec<_> = self.etcd.iter().map(etcd_endpoint).collect();
            let ca = format!("{PKI}/etcd/ca.crt");
            let external =
                json!({"endpoints": endpoints, "caFile": ca, "certFile": certificate, "keyFile": key});
            merge(&mut cluster, &json!({"etcd": {"local": null, "external": external}}));
        }
        self.init_with(machine, cluster).await
    }

    /// `kubeadm init`, with this ClusterConfiguration.
    pub(super) async fn init_with(&mut self, machine: Machine, cluster: Value) -> Result<()> {
        let author = Author { settings: &self.settings, machine: &machine, endpoint: &self.endpoint };
        machine.write(CONFIG, fill_in(&render(&[cluster, author.init(), kubelet_config()]), &machine))?;
        self.balancer.add(&machine).await?;
        machine.run(&["kubeadm", "init", "--config", CONFIG]).await?.ok()?;

        self.finish_init(machine).await
    }

    /// Lets kind found the cluster, so that the legacy side has a config that the lab did not write.
    async fn create_with_kind(&mut self) -> Result<()> {
        let patch = json!({
            "clusterName": "lab",
            "controlPlaneEndpoint": self.endpoint,
            "etcd": {"local": {"imageTag": format!("{}-0", self.settings.etcd)}},
        });
        // Docker picks the node's address, from the start of its range.
        for host in 128..132 {
            self.balancer.add_address(crate::network::address(host)).await?;
        }
        self.finish_init(create_with_kind(&self.lab, "legacy", patch).await?).await
    }

    async fn finish_init(&mut self, machine: Machine) -> Result<()> {
        self.collect_secrets(&machine)?;
        let admin = Access::from_yaml(machine.read("/etc/kubernetes/admin.conf")?.as_bytes())?;
        self.admin = Some(Access { direct: true, ..admin });
        let api = self.api()?;
        wait::until("the endpoint", async || loopback::is_ready(&api).await).await?;
        self.wait_until_registered(&machine).await?;
        self.control_planes.push(machine);
        Ok(())
    }

    /// Plain `kubeadm join --control-plane`, with a token made on `sponsor`.
    pub async fn join_control_plane(
        &self,
        name: &str,
        sponsor: &Machine,
        settings: &Settings,
    ) -> Result<Machine> {
        self.join_as_control_plane(self.lab.machine(name, settings.kubernetes).await?, sponsor, settings)
            .await
    }

    pub async fn join_as_control_plane(
        &self,
        machine: Machine,
        sponsor: &Machine,
        settings: &Settings,
    ) -> Result<Machine> {
        self.provision(&machine, settings)?;
        self.balancer.add(&machine).await?;
        self.join(&machine, sponsor, settings, true).await?;
        self.balancer.wait_until_it_uses(&machine).await?;
        Ok(machine)
    }

    /// The worker lives as long as the value returned.
    pub async fn join_worker(&self, name: &str) -> Result<Machine> {
        let machine = self.lab.machine(name, self.settings.kubernetes).await?;
        self.join(&machine, &self.control_planes[0], &self.settings, false).await?;
        Ok(machine)
    }

    pub(super) async fn join(
        &self,
        machine: &Machine,
        sponsor: &Machine,
        settings: &Settings,
        control_plane: bool,
    ) -> Result<()> {
        let token = sponsor.sh("kubeadm token create").await?;
        let (id, _) = token.split_once('.').context("kubeadm printed no token")?;
        // kubeadm would wait for this too, but in steps of five seconds.
        let (api, info) =
            (self.api()?, Resource::new("v1", "configmaps").within("kube-public").named("cluster-info"));
        wait::until("the controller manager to sign cluster-info", async || {
            let info = api.get(&info).await?.unwrap_or_default();
            ensure!(info["data"].get(format!("jws-kubeconfig-{id}")).is_some(), "no signature yet");
            Ok(())
        })
        .await?;
        let author = Author { settings, machine, endpoint: &self.endpoint };
        machine.write(CONFIG, render(&[author.join(token.trim(), control_plane)]))?;
        machine.run(&["kubeadm", "join", "--config", CONFIG]).await?.ok()?;
        self.wait_until_registered(machine).await
    }

    /// Writes the cluster's secrets, with Cluster API's modes, then the settings' files.
    pub fn provision(&self, machine: &Machine, settings: &Settings) -> Result<()> {
        for (name, contents) in &self.secrets {
            let mode = if name.ends_with(".key") { 0o600 } else { 0o640 };
            machine.write_with_mode(&format!("{PKI}/{name}"), contents, mode)?;
        }
        settings.files.iter().try_for_each(|(path, contents)| machine.write(path, contents))
    }

    /// One that is known already need not be in kubeadm's directory.
    fn collect_secrets(&mut self, machine: &Machine) -> Result<()> {
        let directory = self.settings.cluster_patch["certificatesDir"].as_str().unwrap_or(PKI);
        let read = |name| match self.secret(name) {
            Ok(known) => Ok((name, known.to_owned())),
            Err(_) => Ok((name, machine.read(&format!("{directory}/{name}"))?)),
        };
        self.secrets = SECRETS.into_iter().map(read).collect::<Result<_>>()?;
        Ok(())
    }
}

/// The only node of a new kind cluster. `patch` is for its ClusterConfiguration.
pub async fn create_with_kind(lab: &Lab, name: &str, mut patch: Value) -> Result<Machine> {
    patch["kind"] = json!("ClusterConfiguration");
    let cluster = json!({
        "kind": "Cluster",
        "apiVersion": "kind.x-k8s.io/v1alpha4",
        "networking": {"disableDefaultCNI": true, "podSubnet": "10.244.0.0/16", "serviceSubnet": "10.96.0.0/12"},
        "kubeadmConfigPatches": [patch.to_string(), kubelet_config().to_string()],
    });
    let create = ["create", "cluster", "--name", name, "--retain", "--config=-", "--image", NODE_IMAGE];
    let created = lab.engine()?.kind(&create, &cluster.to_string()).await?;
    let machine = lab.adopt(&format!("{name}-control-plane")).await;
    created.ok().and(machine)
}

/// With a setting that a careless second `kubeadm init` would reset. The host may have swap, or cgroup v1.
fn kubelet_config() -> Value {
    json!({"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "failSwapOn": false, "failCgroupV1": false, "maxPods": 77})
}
