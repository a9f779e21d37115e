//! The steps of docs/migrate.md, for the tests that follow that page.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clients::kube::{has_condition, name_of, uid_of};
use clients::yaml::{self, Document};
use lab::capi::ApiVersion;
use lab::capi::{Management, start_pod};
use lab::cluster::Legacy;
use lab::cluster::config::merge;
use lab::process::{self, Daemon, Ran};
use lab::scenario::arm_retirement;
use lab::writer::Writer;
use lab::{scratch, wait};
use serde_json::{Value, json};

pub const NAME: &str = lab::capi::CLUSTER;
pub const JOB: &str = "prod-open-gate";
pub const CONTROL_PLANES: &str = "kubeadmcontrolplanes.controlplane";
/// For anything that boots machines, on a host that may be busy.
pub const LONG: Duration = Duration::from_secs(900);

pub struct Operator<'a> {
    pub legacy: &'a Legacy,
    pub management: &'a Management,
}

pub fn step(what: &str) {
    eprintln!("{} {what}", time::OffsetDateTime::now_utc().time());
}

/// Applies a merge patch to each document of that kind.
pub fn patched(objects: &str, kind: &str, patch: &Value) -> Result<String> {
    let mut documents = yaml::parse(objects.as_bytes())?;
    documents.iter_mut().filter(|it| it.kind() == kind).for_each(|it| merge(&mut it.value, patch));
    Ok(yaml::join(&documents))
}

impl Operator<'_> {
    /// The provider's side of the cluster, as clusterctl prints it.
    pub async fn provider_template(&self, image: &str) -> Result<String> {
        if self.management.version == ApiVersion::V1beta1 {
            return Ok(include_str!("provider-v1beta1.yaml").into());
        }
        let version = format!("v{}", self.legacy.settings.kubernetes);
        let variables = [
            ("KUBERNETES_VERSION", version.as_str()),
            ("NODE_IMAGE", image),
            ("CONTROL_PLANE_MACHINE_COUNT", "3"),
        ];
        self.management.generate_cluster(NAME, "capi-templates/source/capd.yaml", &variables).await
    }

    /// The same with what a provider that has no cloud controller would add, as a Jinja expression.
    pub async fn cloud_init_template(&self) -> Result<String> {
        let in_a_container =
            ["SystemVerification", "Swap", "FileContent--proc-sys-net-bridge-bridge-nf-call-iptables"];
        let provider_id = "lab://{{ local_hostname }}";
        let flags = match self.management.version {
            ApiVersion::V1beta1 => json!({"provider-id": provider_id}),
            ApiVersion::V1beta2 => json!([{"name": "provider-id", "value": provider_id}]),
        };
        let node = json!({
            "nodeRegistration": {
                "ignorePreflightErrors": in_a_container,
                "kubeletExtraArgs": flags,
            },
            "skipPhases": self.legacy.control_planes[0].is_bare().then_some(["preflight"]),
        });
        let control_plane =
            json!({"spec": {"kubeadmConfigSpec": {"initConfiguration": node, "joinConfiguration": node}}});
        let objects =
            patched(&self.provider_template("unused").await?, "KubeadmControlPlane", &control_plane)?;
        patched(
            &objects,
            "KubeadmConfigTemplate",
            &json!({"spec": {"template": {"spec": {"joinConfiguration": node}}}}),
        )
    }

    /// All that happens on the legacy nodes before a handoff to three machines. Gives the template.
    pub async fn prepare_a_hold(&self, provider: &str, flags: &[&str]) -> Result<String> {
        self.legacy.control_planes[0].handoff(&["check"]).await?.ok()?;
        let template = self.generate_template(provider, flags).await?;
        self.create_secrets(true).await?;
        arm_retirement(self.legacy).await?;
        Ok(template)
    }

    pub async fn generate_template(&self, provider: &str, flags: &[&str]) -> Result<String> {
        let node = &self.legacy.control_planes[0];
        node.write("/run/provider.yaml", provider)?;
        let command = ["etcd-handoff", "generate", "template", NAME, "--from", "/run/provider.yaml"];
        Ok(node.run(&[&command, flags].concat()).await?.ok()?.stdout)
    }

    /// Without the gate, these are the Secrets that `prepare_secrets.sh` made.
    pub async fn create_secrets(&self, with_gate: bool) -> Result<()> {
        let command =
            self.legacy.control_planes[0].command(&["etcd-handoff", "generate", "secrets", NAME])?;
        let mut secrets: Vec<Document> = yaml::parse(process::run(command).await?.ok()?.stdout.as_bytes())?;
        secrets.retain(|secret| with_gate || name_of(&secret.value) != "prod-kubeconfig");
        self.management.kubectl(&["create", "-f", "-"], &yaml::join(&secrets)).await?.ok().map(drop)
    }

    /// `open-gate --wait`, in the background. Its output goes to `open-gate.log`.
    pub fn start_open_gate(&self, flags: &[&str]) -> Result<Daemon> {
        let command = self.management.open_gate_command(&[&[NAME, "--wait"], flags].concat())?;
        Daemon::start(command, &scratch::logs()?.join("open-gate.log"))
    }

    pub async fn apply(&self, objects: &str) -> Result<String> {
        Ok(self.management.kubectl(&["apply", "-f", "-"], objects).await?.ok()?.stdout)
    }

    /// Applies the output of `generate job`, and starts its pod.
    pub async fn start_job(&self, template: &str, flags: &[&str]) -> Result<Daemon> {
        let generate =
            [&["generate", "job", NAME, "--from=-", "--image=registry.example/job:1"], flags].concat();
        let job =
            process::run_with_input(self.management.command(&generate)?, template.as_bytes()).await?.ok()?;
        ensure!(job.stderr.is_empty(), "{job}");
        self.apply(&job.stdout).await?;
        start_pod(self.management, JOB).await
    }

    /// Runs `status`, `switch`, `finish` or `abort` with `--cluster`.
    pub async fn ask(&self, arguments: &[&str]) -> Result<Ran> {
        self.management.handoff(&[arguments, &["--cluster", NAME]].concat()).await
    }

    pub async fn status(&self) -> Result<Value> {
        Ok(self.ask(&["status"]).await?.ok()?.json())
    }

    /// As a pull request would.
    pub async fn request(&self, value: &str) -> Result<()> {
        let patch = json!({"metadata": {"annotations": {"etcd-handoff/request": value}}});
        self.management.patch("clusters", NAME, &patch).await
    }

    /// Waits for an Event that has these words, and gives it.
    pub async fn event(&self, words: &str) -> Result<String> {
        wait::within(LONG, &format!("an Event with \"{words}\""), async || {
            tokio::time::sleep(Duration::from_millis(500)).await;
            let events = self.management.events().await?;
            events.iter().find(|event| event.contains(words)).cloned().with_context(|| format!("{events:#?}"))
        })
        .await
    }

    pub async fn control_plane_machines(&self) -> Result<Vec<Value>> {
        let mut machines = self.management.list("machines").await?;
        machines
            .retain(|machine| machine["metadata"]["labels"]["cluster.x-k8s.io/control-plane"].is_string());
        Ok(machines)
    }

    /// The name of the one control-plane Machine, once it is provisioned and is not `earlier`.
    pub async fn first_machine(&self, earlier: Option<&str>) -> Result<String> {
        wait::within(LONG, "the first Machine", async || {
            let machines = self.control_plane_machines().await?;
            let [only] = machines.as_slice() else { anyhow::bail!("there are {} Machines", machines.len()) };
            ensure!(Some(name_of(only)) != earlier, "the earlier Machine is still there");
            only["spec"]["providerID"].as_str().context("it is not provisioned")?;
            Ok(name_of(only).to_owned())
        })
        .await
    }

    /// Each control-plane Machine's UID, by its name.
    pub async fn uids(&self) -> Result<BTreeMap<String, String>> {
        Ok(self
            .control_plane_machines()
            .await?
            .iter()
            .map(|it| (name_of(it).into(), uid_of(it).into()))
            .collect())
    }

    /// Waits for exactly this many Machines, all Ready and up to date.
    pub async fn settled(&self, control_planes: usize, workers: usize) -> Result<Vec<String>> {
        wait::within(LONG, "every Machine to be Ready and up to date", async || {
            // This runs for minutes, beside machines that need the processors.
            tokio::time::sleep(Duration::from_secs(2)).await;
            let all = self.management.list("machines").await?;
            // In v1beta1, Ready does not wait for the Node, and only the KubeadmControlPlane knows what is up to date.
            let also = match self.management.version {
                ApiVersion::V1beta1 => {
                    let control_plane = &self.management.list(CONTROL_PLANES).await?[0];
                    ensure!(
                        control_plane["status"]["updatedReplicas"] == control_planes,
                        "some are outdated"
                    );
                    "NodeHealthy"
                }
                ApiVersion::V1beta2 => "UpToDate",
            };
            let behind: Vec<_> = all
                .iter()
                .filter(|it| !has_condition(it, "Ready") || !has_condition(it, also))
                .map(name_of)
                .collect();
            ensure!(behind.is_empty(), "{behind:?} are not");
            let mut names: Vec<_> =
                self.control_plane_machines().await?.iter().map(|it| name_of(it).to_owned()).collect();
            ensure!(
                (names.len(), all.len()) == (control_planes, control_planes + workers),
                "{names:?} of {}",
                all.len()
            );
            names.sort();
            Ok(names)
        })
        .await
    }

    pub async fn ensure_none_lost(&self, writer: Writer) -> Result<()> {
        let (writes, api) = (writer.stop()?, self.legacy.api()?);
        let lost = wait::until("the list of writes", async || writes.lost_at(&api).await).await?;
        let (acknowledged, failed) = (writes.acknowledged(), writes.failures());
        step(&format!("{acknowledged} writes acknowledged, {} lost; failed: {failed:?}", lost.len()));
        ensure!(lost.is_empty(), "acknowledged writes were lost: {lost:?}");
        Ok(())
    }

    /// Saves the management cluster's objects, whatever the outcome.
    pub async fn keeping_evidence<T>(&self, scenario: impl Future<Output = Result<T>>) -> Result<T> {
        let save = async {
            loop {
                let _ = self.management.save_objects().await;
                tokio::time::sleep(Duration::from_secs(20)).await;
            }
        };
        tokio::select! {
            outcome = scenario => outcome,
            never = save => never,
        }
    }
}
