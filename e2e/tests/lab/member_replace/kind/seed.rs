//! A one-node kind cluster that hosts etcd in a StatefulSet. The lab's nodes have no cluster DNS and
//! no volume provisioner, so a hosts file and a stock of volumes stand in for them.

use anyhow::{Context, Result, ensure};
use clients::etcd::{Connection, Credentials, Endpoint};
use clients::kube::{self, Client, Resource};
use clients::kubeadm::StaticPod;
use clients::pki::tls::Trust;
use clients::pki::{Certificate, Identity};
use clients::yaml;
use lab::cluster::{Layout, Legacy, Settings};
use lab::machine::Machine;
use lab::network::Lab;
use lab::pki::Pair;
use lab::process::{self, Ran};
use lab::{product, wait};
use serde_json::{Value, json};

pub const NAMESPACE: &str = "cluster-xyz";
const POD_NETWORK: &str = "/etc/cni/net.d/10-node-local.conflist";
const VOLUMES: usize = 14;
const HOSTS: &str = r#"
while sleep 0.5; do
  pods=$(kubectl -n cluster-xyz get pods -l app=etcd --no-headers -o custom-columns=:status.podIP,:metadata.name) || continue
  hosts=$(echo "$pods" | sed '/none/d; s/$/.etcd.cluster-xyz.svc.cluster.local/')
  [ "$hosts" = "$(cat /var/lab-hosts)" ] || echo "$hosts" >/var/lab-hosts
done"#;

pub struct Seed {
    pub legacy: Legacy,
    pub api: Client,
    pub credentials: Credentials,
    _hosts: process::Daemon,
}

impl Seed {
    /// `launcher` is a piece of script that runs before etcd.
    pub async fn start(launcher: &str) -> Result<Self> {
        let legacy = Legacy::start(&Lab::kind().await?, Layout::Stacked(1), Settings::default()).await?;
        let node = legacy.control_planes[0].clone();
        node.write("/var/lab-hosts", "")?;
        let hosts = node.command(&["env", "KUBECONFIG=/etc/kubernetes/admin.conf", "sh", "-c", HOSTS])?;
        // The writer and the Jobs need a way between the pods and the lab's network.
        let mut network: Value = serde_json::from_str(&node.read(POD_NETWORK)?)?;
        network["plugins"][0]["ipam"]["routes"] = json!([{"dst": "10.77.0.0/24"}]);
        node.write(POD_NETWORK, network.to_string())?;
        let mut route = process::command("ip");
        route.args(["route", "add", "10.244.0.0/24", "via", &node.address().to_string()]);
        process::run(route).await?.ok()?;
        node.sh(&format!(
            "mkdir /var/lab-volumes; cd /var/lab-volumes; seq 0 {VOLUMES} | xargs mkdir -m 777"
        ))
        .await?;

        let authority = Pair::authority("etcd-ca")?;
        let pair = authority.issue("etcd", None, &["*.etcd.cluster-xyz.svc.cluster.local", "etcd"])?;
        let trust = Trust::RootsForAnyName(Certificate::bundle_from_pem(authority.certificate.as_bytes())?);
        let identity = Identity::from_pem(pair.certificate.as_bytes(), pair.key.as_bytes())?;
        let seed = Self {
            api: legacy.api()?,
            credentials: Credentials::fixed(&trust, Some(&identity))?,
            _hosts: process::Daemon::start(hosts, &node.logs().join("hosts.log"))?,
            legacy,
        };

        let files =
            json!({"ca.crt": authority.certificate, "tls.crt": pair.certificate, "tls.key": pair.key});
        let mut objects = vec![
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}),
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "etcd-tls"}, "stringData": files}),
        ];
        objects.extend((0..VOLUMES).map(|number| {
            json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": format!("volume-{number}")},
                   "spec": {"capacity": {"storage": "10Gi"}, "accessModes": ["ReadWriteOnce"],
                            "hostPath": {"path": format!("/var/lab-volumes/{number}")}}})
        }));
        seed.apply(&planner::text::joined(objects.iter().map(yaml::to_string), "---\n")).await?;
        let image = StaticPod::load(&node.path("/etc/kubernetes/manifests/etcd.yaml")?)?.image().to_owned();
        let set = include_str!("etcd.yaml").replace("THE_IMAGE", &image).replace("THE_NAMESPACE", NAMESPACE);
        seed.apply(&set.replace("# THE_LAUNCHER", launcher)).await?;
        seed.until_ready(3).await?;
        Ok(seed)
    }

    pub fn node(&self) -> &Machine {
        &self.legacy.control_planes[0]
    }

    pub async fn kubectl(&self, arguments: &[&str]) -> Result<Ran> {
        let kubectl = ["kubectl", "--kubeconfig=/etc/kubernetes/admin.conf", "--namespace", NAMESPACE];
        self.node().run(&[&kubectl, arguments].concat()).await
    }

    pub async fn apply(&self, manifests: &str) -> Result<()> {
        self.node().write("/var/lab-objects.yaml", manifests)?;
        self.kubectl(&["apply", "-f", "/var/lab-objects.yaml"]).await?.ok().map(drop)
    }

    pub async fn get(&self, api_version: &str, plural: &str, name: &str) -> Result<Value> {
        let address = Resource::new(api_version, plural).within(NAMESPACE).named(name);
        self.api.get(&address).await?.with_context(|| format!("there is no {address}"))
    }

    pub async fn stateful_set(&self) -> Result<Value> {
        self.get("apps/v1", "statefulsets", "etcd").await
    }

    pub async fn until_ready(&self, pods: usize) -> Result<()> {
        let ready = wait::until("etcd's pods", async || {
            let status = &self.stateful_set().await?["status"];
            ensure!(status["readyReplicas"] == pods && status["updatedReplicas"] == 3, "{status}");
            Ok(())
        });
        if let Err(error) = ready.await {
            self.kubectl(&["describe", "pods"]).await?;
            self.kubectl(&["logs", "--selector=app=etcd", "--prefix"]).await?;
            return Err(error);
        }
        Ok(())
    }

    pub async fn endpoint(&self, pod: &str) -> Result<Endpoint> {
        Ok(self.get("v1", "pods", pod).await?["status"]["podIP"].as_str().context("no address")?.parse()?)
    }

    pub async fn etcd(&self, pod: &str) -> Result<Connection> {
        Ok(Connection::new(&self.endpoint(pod).await?, &self.credentials).await?)
    }

    /// What changes when a pod or its container restarts.
    pub async fn incarnation(&self, pod: &str) -> Result<(String, Value)> {
        let pod = self.get("v1", "pods", pod).await?;
        Ok((kube::uid_of(&pod).into(), pod["status"]["containerStatuses"][0]["containerID"].clone()))
    }

    /// Ruins the member's log, so that it exits at every start.
    pub async fn ruin(&self, pod: &str) -> Result<()> {
        let name = format!("--name={pod}");
        self.node().signal(&["etcd", &name], nix::sys::signal::Signal::SIGSTOP).await?;
        self.node()
            .sh(&format!(
                "for log in /var/lab-volumes/*/pod_{pod}/member/wal/*.wal; do echo ruined >$log; done"
            ))
            .await?;
        self.node().signal(&["etcd", &name], nix::sys::signal::Signal::SIGKILL).await?;
        self.until_ready(2).await
    }

    /// `member replace` from a workstation, which has only a kubeconfig.
    pub async fn replace(&self, arguments: &str, crash_after: &str) -> Result<Ran> {
        let kubeconfig = self.node().path("/etc/kubernetes/admin.conf")?;
        let mut command = match crash_after {
            "" => process::command(product::binary()?),
            _ => process::command(product::with_crash_points()?),
        };
        command.args(["member", "replace", "--statefulset", "cluster-xyz/etcd"]).args(arguments.split(' '));
        command
            .env("KUBECONFIG", kubeconfig)
            .env("ETCD_HANDOFF_CRASH_AFTER", crash_after)
            .env("XDG_STATE_HOME", self.node().path("/var")?);
        let ran = process::run(command).await?;
        println!("{ran}");
        Ok(ran)
    }

    /// Runs one of the manifests in `jobs/` to its end, and gives its log.
    pub async fn run_job(&self, manifests: &str) -> Result<String> {
        let engine = self.legacy.lab.engine()?;
        engine.import_programs(&[(&product::binary()?, "etcd-handoff")], "etcd-handoff/job")?;
        let archive = self.node().path("/var/job.tar")?;
        process::output_of(
            engine.command("sh").args(["-c", r#"docker save etcd-handoff/job >"$0""#]).arg(archive),
        )?;
        self.node().sh("ctr --namespace k8s.io images import /var/job.tar").await?;

        let mut documents = yaml::parse(manifests.as_bytes())?;
        let job =
            &mut documents.iter_mut().find(|document| document.kind() == "Job").context("no Job")?.value;
        let name = format!("job/{}", kube::name_of(job));
        // The image's own user; and without kube-proxy, the API server's Service leads nowhere.
        let container = &mut job["spec"]["template"]["spec"]["containers"][0];
        container["securityContext"]["runAsUser"] = 65532.into();
        container["env"] = json!([
            {"name": "KUBERNETES_SERVICE_HOST", "value": self.node().address()},
            {"name": "KUBERNETES_SERVICE_PORT", "value": "6443"},
        ]);
        self.apply(&yaml::join(&documents).replace("namespace: kube-system", "namespace: cluster-xyz"))
            .await?;
        let ended = wait::until("the Job", async || {
            let job = self.get("batch/v1", "jobs", &name[4..]).await?;
            ensure!(
                kube::has_condition(&job, "Complete") || kube::has_condition(&job, "Failed"),
                "{}",
                job["status"]
            );
            Ok(job)
        });
        let ended = ended.await;
        let log = self.kubectl(&["logs", &name]).await?.to_string();
        println!("{log}");
        ensure!(kube::has_condition(&ended?, "Complete"), "{log}");
        Ok(log)
    }
}
