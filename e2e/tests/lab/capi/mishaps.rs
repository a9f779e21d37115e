//! docs/migrate.md's move to three machines, under real controllers and with any provider, and what goes wrong in it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clients::kube::{Resource, items, name_of};
use lab::capi::ApiVersion;
use lab::machine::Machine;
use lab::process::Daemon;
use lab::wait;
use serde_json::{Value, json};

use super::operator::{LONG, NAME, Operator, step};

/// The least that Cluster API allows. Behind the gate no Machine has a Node, so each soon outlives it.
const NODE_STARTUP_SECONDS: u64 = 30;

pub fn health_check(version: ApiVersion, node_startup_seconds: u64) -> String {
    let mut spec = match version {
        ApiVersion::V1beta1 => json!({
            "nodeStartupTimeout": format!("{node_startup_seconds}s"),
            "unhealthyConditions": [{"type": "Ready", "status": "Unknown", "timeout": "60s"}],
        }),
        ApiVersion::V1beta2 => json!({"checks": {
            "nodeStartupTimeoutSeconds": node_startup_seconds,
            "unhealthyNodeConditions": [{"type": "Ready", "status": "Unknown", "timeoutSeconds": 60}],
        }}),
    };
    spec["clusterName"] = json!(NAME);
    spec["selector"] = json!({"matchLabels": {"cluster.x-k8s.io/control-plane": ""}});
    let api = format!("cluster.x-k8s.io/{version}");
    json!({"apiVersion": api, "kind": "MachineHealthCheck", "metadata": {"name": NAME}, "spec": spec})
        .to_string()
}

/// A move that holds.
pub struct Move<'a> {
    operator: &'a Operator<'a>,
    pub template: String,
    pub open_gate: Daemon,
}

impl<'a> Move<'a> {
    /// Steps 1 to 3, with a MachineHealthCheck. `open-gate` dies half-way through the first twin, whose
    /// bootstrap data then gets a mistake that `prekubeadm` refuses.
    pub async fn with_a_twin_that_refuses(
        operator: &'a Operator<'a>,
        provider: &str,
        flags: &[&str],
    ) -> Result<Self> {
        let template = prepare_and_apply(operator, provider, flags).await?;
        step("the first machine, and half a twin");
        operator
            .management
            .kill_open_gate_after("create-twin-secret", &[NAME, "--wait", "--timeout=15m"])
            .await?;
        let first = operator.uids().await?;
        assert_eq!(first.len(), 1, "{first:?}");
        let twin = spoil_the_half_made_twin(operator).await?;

        step("the twin refuses");
        let moving =
            Self { operator, template, open_gate: operator.start_open_gate(&["--delete-legacy-nodes"])? };
        let named = moving.open_gate_says(&format!("the Machine {twin} has failed")).await?;
        assert!(named.contains("mistake.example"), "{named}");
        assert_eq!(moving.retry().await?, json!([twin]));
        let held = moving.hold().await?;
        assert!(first.iter().all(|(name, uid)| held.get(name) == Some(uid)), "{first:?} is not in {held:?}");
        Ok(moving)
    }

    /// The same steps, with nothing in the way.
    pub async fn smooth(operator: &'a Operator<'a>, provider: &str) -> Result<Self> {
        let template = prepare_and_apply(operator, provider, &[]).await?;
        let moving =
            Self { operator, template, open_gate: operator.start_open_gate(&["--delete-legacy-nodes"])? };
        moving.hold().await?;
        Ok(moving)
    }

    /// Its Machine is replaced, by a twin of a twin.
    pub async fn lose_the_first_machine(&self) -> Result<()> {
        step("the first machine dies");
        let first = self.machine_in_place(0).await?;
        first.destroy().await?;
        self.open_gate_says(&format!("abort --machine {}", first.name())).await?;
        self.refuses_to_retry().await?;
        self.operator.legacy.control_planes[0].handoff(&["abort", "--machine", first.name()]).await?.ok()?;
        assert_eq!(self.retry().await?, json!([first.name()]));
        self.hold().await.map(drop)
    }

    pub async fn abort_and_start_over(&self) -> Result<()> {
        step("an abort at full hold");
        let (legacy, before) = (self.operator.legacy, self.operator.uids().await?);
        legacy.control_planes[0].handoff(&["abort"]).await?.ok()?;
        assert_eq!(legacy.members(&legacy.etcd[0]).await?.len(), legacy.etcd.len());
        assert_eq!(items(&self.retry().await?).len(), before.len());
        let after = self.hold().await?;
        assert!(after.keys().all(|name| !before.contains_key(name)), "{before:?}, then {after:?}");
        Ok(())
    }

    /// Step 4, on a twin. Gives the UIDs of the three Machines, which are then etcd's only members.
    pub async fn finish(&self) -> Result<BTreeMap<String, String>> {
        step("finish");
        let (held, twin) = (self.operator.uids().await?, self.machine_in_place(1).await?);
        twin.handoff(&["finish", "--dry-run"]).await?.ok()?;
        twin.handoff(&["finish"]).await?.ok()?;
        let uids = self.operator.uids().await?;
        assert!(held.iter().all(|(name, uid)| uids.get(name) == Some(uid)), "{held:?}, then {uids:?}");
        assert_eq!(self.operator.legacy.member_names(&twin).await?, Vec::from_iter(uids.keys().cloned()));
        assert_eq!(uids.len(), 3);
        Ok(uids)
    }

    /// Waits for the hold to be full, and gives its Machines' UIDs.
    pub async fn hold(&self) -> Result<BTreeMap<String, String>> {
        step("growing to a full hold");
        let Operator { legacy, management } = self.operator;
        let wanted = if legacy.etcd.len() == 1 { 3 } else { legacy.etcd.len() - 1 };
        let uids = wait::within(LONG, "the hold to be full", async || {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let (progress, uids) = (self.progress().await?, self.operator.uids().await?);
            let is_verified =
                |it: &&Value| it["state"] == "verified" && uids.keys().any(|name| it["name"] == **name);
            ensure!(items(&progress["machines"]).iter().filter(is_verified).count() == wanted, "{progress}");
            Ok(uids)
        })
        .await?;
        assert_eq!(uids.len(), wanted, "{uids:?}");
        assert_eq!(legacy.members(&legacy.etcd[0]).await?.len(), legacy.etcd.len() + wanted);
        assert_eq!(management.open_gate(&[NAME, "--dry-run"]).await?.ok()?.json()["outcome"], "holding");
        self.refuses_to_retry().await?;
        Ok(uids)
    }

    async fn refuses_to_retry(&self) -> Result<()> {
        let refused = self.operator.management.open_gate(&[NAME, "--retry"]).await?.exited(3)?;
        assert_eq!(refused.refusals(), ["still-a-member"]);
        Ok(())
    }

    /// Gives the names of the Machines that were deleted.
    async fn retry(&self) -> Result<Value> {
        let retried = self.operator.management.open_gate(&[NAME, "--retry", "--timeout=5m"]).await?.ok()?;
        Ok(retried.json()["deletedMachines"].clone())
    }

    async fn progress(&self) -> Result<Value> {
        let address = Resource::new("v1", "configmaps").within("kube-system").named("etcd-handoff-progress");
        let config_map = self.operator.legacy.api()?.get(&address).await?.context("there is no progress")?;
        Ok(serde_json::from_str(config_map["data"]["progress.json"].as_str().unwrap_or_default())?)
    }

    pub async fn machine_in_place(&self, index: usize) -> Result<Machine> {
        let name = self.progress().await?["machines"][index]["name"].clone();
        let machines = self.operator.legacy.lab.machines();
        machines
            .into_iter()
            .find(|machine| name == machine.name())
            .with_context(|| format!("{name} has not booted"))
    }

    /// Gives the line.
    async fn open_gate_says(&self, words: &str) -> Result<String> {
        wait::within(LONG, &format!("open-gate to say \"{words}\""), async || {
            let log = std::fs::read_to_string(self.open_gate.log())?;
            let found = log.lines().find(|line| line.contains(words));
            Ok(found.with_context(|| lab::process::tail(self.open_gate.log(), 3))?.to_owned())
        })
        .await
    }
}

/// Gives the template.
async fn prepare_and_apply(operator: &Operator<'_>, provider: &str, flags: &[&str]) -> Result<String> {
    let template = operator.prepare_a_hold(provider, flags).await?;
    operator
        .apply(&format!(
            "{template}\n---\n{}",
            health_check(operator.management.version, NODE_STARTUP_SECONDS)
        ))
        .await?;
    Ok(template)
}

/// Gives it the wrong token issuer, and returns its name.
async fn spoil_the_half_made_twin(operator: &Operator<'_>) -> Result<String> {
    let management = operator.management;
    let secrets = management.list("secrets").await?;
    let twin = secrets.iter().find(|it| it["metadata"]["labels"]["etcd-handoff/place"] == "2");
    let twin = name_of(twin.context("no Secret is a twin's")?);
    let data =
        management.secret(twin, "value").await?.replace("https://issuer.example", "https://mistake.example");
    management.patch("secrets", twin, &json!({"data": {"value": BASE64_STANDARD.encode(data)}})).await?;
    Ok(twin.into())
}
