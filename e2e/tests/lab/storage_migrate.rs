//! `storage migrate` on a real API server.

mod controller;
mod interference;
mod job;
mod keys;
mod unproven;

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use lab::loopback::{ApiServer, ApiServerSpec, Etcd, EtcdSpec};
use lab::process::{self, Ran};
use lab::product;
use lab::repair::objects::{self, Widgets};
use serde_json::{Value, json};

/// Those that the manual lists, for every resource.
const PERMISSIONS: &str = "
{apiVersion: v1, kind: ServiceAccount, metadata: {name: operator}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: operator}
rules:
- {apiGroups: ['*'], resources: ['*'], verbs: [list, patch]}
- {apiGroups: [''], resources: [namespaces], verbs: [get]}
- {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get]}
- {apiGroups: [storagemigration.k8s.io], resources: [storageversionmigrations], verbs: [get, create, delete]}
- {nonResourceURLs: [/metrics], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: operator}
subjects: [{kind: ServiceAccount, name: operator, namespace: default}]";

struct Cluster {
    etcd: Etcd,
    server: ApiServer,
    /// For an account with [`PERMISSIONS`], so that every test also tries those.
    kubeconfig: PathBuf,
}

impl Cluster {
    async fn start(flags: &[&str]) -> Result<Self> {
        Self::of(ApiServerSpec {
            flags: flags.iter().map(ToString::to_string).collect(),
            ..Default::default()
        })
        .await
    }

    async fn of(spec: ApiServerSpec) -> Result<Self> {
        let etcd = Etcd::start(EtcdSpec::default()).await?;
        let server = ApiServer::start(&etcd, spec).await?;
        server.kubectl(&["create", "-f", "-"], PERMISSIONS).await?.ok()?;
        let kubeconfig = lab::repair::job::kubeconfig(&server, "default", "operator").await?;
        Ok(Self { etcd, server, kubeconfig })
    }

    /// Widgets that are stored as v1alpha1, in a CRD that now stores v1.
    async fn old_widgets(&self, plural: &str, count: usize) -> Result<Widgets> {
        let widgets = Widgets::define(&self.server.client, plural).await?;
        widgets.create(count).await?;
        widgets.store_as("v1", &["v1alpha1", "v1"]).await?;
        Ok(widgets)
    }

    /// The word PROOF stands for the flags that give access to etcd.
    fn command(&self, flags: &str) -> Result<Command> {
        let proof = format!(
            "--etcd-endpoints={} {}",
            self.etcd.client_urls()[0],
            self.etcd.credential_flags().join(" ")
        );
        let mut command = product::command(["storage", "migrate", "--kubeconfig"])?;
        command.arg(&self.kubeconfig).args(flags.replace("PROOF", &proof).split_whitespace());
        Ok(command)
    }

    async fn migrate(&self, flags: &str) -> Result<Ran> {
        process::run(self.command(&format!("{flags} --output=json"))?).await
    }

    /// The JSON account of the one resource that a good run names.
    async fn account(&self, flags: &str) -> Result<Value> {
        Ok(self.migrate(flags).await?.ok()?.json()["resources"][0].take())
    }

    /// How many values under /registry/`directory` begin with `start`, and how many there are.
    async fn stored(&self, directory: &str, start: &str) -> Result<(usize, usize)> {
        let entries =
            lab::repair::keys::under(&self.etcd.connect(0).await?, &format!("/registry/{directory}/"))
                .await?;
        Ok((entries.values().filter(|(value, _)| value.starts_with(start.as_bytes())).count(), entries.len()))
    }

    async fn stored_as(&self, plural: &str, version: &str) -> Result<(usize, usize)> {
        self.stored(&format!("example.com/{plural}"), &format!(r#"{{"apiVersion":"example.com/{version}""#))
            .await
    }

    async fn encrypt_with(&mut self, keys: &[(&str, &str)]) -> Result<()> {
        self.server.flags.push(objects::encryption_flag(self.etcd.directory(), keys)?);
        self.server.restart().await
    }
}

#[tokio::test]
async fn a_crd_moves_to_v1_and_can_then_drop_v1alpha1() -> Result<()> {
    let cluster = Cluster::start(&[]).await?;
    let widgets = cluster.old_widgets("widgets", 600).await?;
    let without_versions = async || -> Result<Vec<Value>> {
        let mut all = cluster.server.client.list(&widgets.collection("v1"), &[]).await?;
        all.iter_mut().for_each(|widget| drop(widget["metadata"]["resourceVersion"].take()));
        Ok(all)
    };
    let before = without_versions().await?;

    let plan = cluster.account("widgets-short --dry-run PROOF").await?;
    assert_eq!(plan["needs"], json!(["v1alpha1 in storedVersions", "600 objects in an old version"]));
    assert_eq!(cluster.stored_as("widgets", "v1alpha1").await?, (600, 600));
    assert!(widgets.store_as("v1", &["v1"]).await.is_err());

    let account = cluster.account("widgets.example.com PROOF").await?;
    assert_eq!(account["rewritten"], 600);
    assert_eq!(account["before"]["byVersion"], json!({"example.com/v1alpha1": 600}));
    assert_eq!(account["after"]["byVersion"], json!({"example.com/v1": 600}));
    assert_eq!(cluster.stored_as("widgets", "v1").await?, (600, 600));
    assert_eq!(widgets.stored_versions().await?, json!(["v1"]));
    assert!(without_versions().await? == before);

    let again = cluster.account("Widget").await?;
    assert_eq!((&again["rewritten"], &again["alreadyCurrent"]), (&json!(0), &json!(600)));
    widgets.store_as("v1", &["v1"]).await
}

#[tokio::test]
async fn secrets_are_encrypted_and_then_leave_their_old_key() -> Result<()> {
    let mut cluster = Cluster::start(&[]).await?;
    objects::create_secrets(&cluster.server.client, 100).await?;
    let unaware = cluster.migrate("secrets PROOF --expect-key one").await?.exited(1)?;
    assert!(unaware.stderr.contains("100 objects not under the key one"), "{unaware}");

    cluster.encrypt_with(&[("aescbc", "one")]).await?;
    let first = process::run(cluster.command("secrets PROOF --expect-key one")?).await?.ok()?;
    assert!(
        first.stdout.contains("by key: 100 identity\n") && first.stdout.contains("by key: 100 aescbc:v1:one"),
        "{first}"
    );
    assert!(!first.to_string().contains("hunter2"));

    cluster.encrypt_with(&[("aesgcm", "two"), ("aescbc", "one")]).await?;
    assert_eq!(cluster.account("secrets PROOF --expect-key two").await?["rewritten"], 100);
    assert_eq!(cluster.stored("secrets", "k8s:enc:aesgcm:v1:two:").await?, (100, 100));
    cluster.encrypt_with(&[("aesgcm", "two")]).await?;
    assert_eq!(
        cluster.server.kubectl(&["get", "secrets", "-o", "name"], "").await?.ok()?.stdout.lines().count(),
        100
    );
    Ok(())
}

#[tokio::test]
async fn all_finds_every_resource_in_etcd_and_changes_no_object() -> Result<()> {
    let cluster = Cluster::start(&[]).await?;
    cluster.old_widgets("widgets", 5).await?;
    let odd_directories = "---
{apiVersion: v1, kind: Node, metadata: {name: a}}
---
{apiVersion: v1, kind: Endpoints, metadata: {name: a}}
---
{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: a}, spec: {defaultBackend: {service: {name: a, port: {number: 1}}}}}
---
{apiVersion: v1, kind: ReplicationController, metadata: {name: a}, spec: {template: {metadata: {labels: {a: a}}, spec: {containers: [{name: a, image: a}]}}}}";
    cluster.server.kubectl(&["create", "-f", "-"], odd_directories).await?.ok()?;
    let contents = async || -> Result<Vec<Value>> {
        let all = objects::everything(&cluster.server).await?.into_values();
        Ok(all.filter(|object| object["kind"] != "CustomResourceDefinition").collect())
    };
    let before = contents().await?;

    let ran = cluster.migrate("--all PROOF").await?.ok()?.json();
    assert_eq!(ran["warnings"], json!([]));
    let accounts = clients::kube::items(&ran["resources"]);
    assert_eq!(
        accounts
            .iter()
            .filter(|account| account["resource"].as_str().is_some_and(|name| name.starts_with("events")))
            .count(),
        1
    );
    for account in accounts {
        assert_eq!(account["before"]["objects"], account["objects"], "{account}");
    }
    assert_eq!(cluster.stored_as("widgets", "v1").await?, (5, 5));
    for (before, after) in before.iter().zip(contents().await?) {
        assert_eq!(*before, after);
    }

    assert_eq!(cluster.migrate("nonsense bindings").await?.exited(3)?.refusals(), ["unknown-resource"; 2]);
    assert_eq!(
        cluster.migrate("widgets PROOF --etcd-prefix /other").await?.exited(3)?.refusals(),
        ["not-in-etcd"]
    );
    assert_eq!(
        cluster.migrate("widgets --method controller").await?.exited(3)?.refusals(),
        ["no-migration-api"]
    );
    Ok(())
}

#[tokio::test]
async fn a_rerun_finishes_after_a_kill_at_each_crash_point() -> Result<()> {
    let cluster = Cluster::start(&[]).await?;
    for (plural, point) in [("apples", "rewrite:20"), ("pears", "pass"), ("plums", "drop-old-versions")] {
        let widgets = cluster.old_widgets(plural, 100).await?;
        let mut doomed = cluster.command(plural)?;
        doomed.env("ETCD_HANDOFF_CRASH_AFTER", point);
        process::run(doomed).await?.exited(process::KILLED)?;
        assert_eq!(widgets.stored_versions().await? == json!(["v1"]), point == "drop-old-versions");

        cluster.migrate(plural).await?.ok()?;
        assert_eq!(cluster.stored_as(plural, "v1").await?, (100, 100));
        assert_eq!(widgets.stored_versions().await?, json!(["v1"]));
    }
    Ok(())
}
