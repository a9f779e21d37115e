//! `member replace --statefulset` up to the deletion of the pod, on real etcd and a real API server.
//! No kubelet starts another pod, so each run that gets so far times out.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clients::kube::Resource;
use clients::{files, yaml};
use lab::loopback::{ApiServer, ApiServerSpec, Etcd, EtcdSpec};
use lab::process::{self, KILLED, Ran};
use lab::repair::{job, keys};
use lab::{product, wait};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

const JOB: &str = include_str!("../../../../jobs/member-replace.yaml");
const JOURNAL: &str = "etcd-handoff/member-replace";
const OBJECTS: &str = "
{apiVersion: v1, kind: ServiceAccount, metadata: {name: default}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: etcd}
spec:
  replicas: 3
  serviceName: etcd
  selector: {matchLabels: {app: etcd}}
  volumeClaimTemplates:
  - {metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}
  template:
    metadata: {labels: {app: etcd}}
    spec:
      volumes: [{name: tls, secret: {secretName: etcd-tls}}]
      containers:
      - name: etcd
        image: etcd
        command: [etcd-launcher, --trusted-ca-file=/tls/ca.crt, --cert-file=/tls/tls.crt, --key-file=/tls/tls.key]
        volumeMounts: [{name: tls, mountPath: /tls}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data-etcd-0}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
---
{apiVersion: v1, kind: Pod, metadata: {name: etcd-0}, spec: {nodeName: a, containers: [{name: etcd, image: etcd}]}}";

struct Seed {
    /// The StatefulSet's. Its last member is etcd-0, and is down.
    etcd: Etcd,
    server: ApiServer,
    _store: Etcd,
}

impl Seed {
    async fn start() -> Result<Self> {
        let mut etcd = Etcd::start(EtcdSpec { members: 3, ..EtcdSpec::default() }).await?;
        keys::put(&etcd.connect(0).await?, "key", "original").await?;
        etcd.members[2].flags.push("--name=etcd-0".into());
        etcd.members[2].start()?;
        etcd.wait_for(2).await?;
        etcd.members[2].kill();

        let store = Etcd::start(EtcdSpec::default()).await?;
        let server = ApiServer::start(&store, ApiServerSpec::default()).await?;
        let read = std::fs::read_to_string;
        let tls = json!({"ca.crt": read(&etcd.ca.certificate)?, "tls.crt": read(&etcd.client.certificate)?, "tls.key": read(&etcd.client.key)?});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "etcd-tls"}, "stringData": tls});
        let all = format!("{OBJECTS}\n---\n{}---\n{JOB}", yaml::to_string(&secret));
        server.kubectl(&["create", "-f", "-"], &all).await?.ok()?;
        etcd.wait_for(0).await?;
        Ok(Self { etcd, server, _store: store })
    }

    /// The Job's command under its account, but for `--snapshot-dir`, and with no port-forward.
    async fn command(&self, flags: &str) -> Result<Command> {
        let arguments = job::arguments(JOB)?.into_iter().filter(|word| !word.starts_with("--snapshot-dir"));
        let mut command = product::command(arguments)?;
        command.args(["--output=json", "--timeout=1s", "--endpoints", &self.etcd.client_urls().join(",")]);
        command.args(flags.split_whitespace()).current_dir(self.directory("work")?);
        command.env("KUBECONFIG", job::kubeconfig(&self.server, "default", "member-replace").await?);
        command.env("HOME", self.directory("home")?);
        Ok(command)
    }

    async fn replace(&self, flags: &str) -> Result<Ran> {
        process::run(self.command(flags).await?).await
    }

    fn directory(&self, name: &str) -> Result<PathBuf> {
        let path = self.etcd.directory().join(name);
        std::fs::create_dir_all(&path)?;
        Ok(path)
    }

    async fn is_deleting(&self, plural: &str, name: &str) -> Result<bool> {
        let object =
            self.server.client.get(&Resource::new("v1", plural).within("default").named(name)).await?;
        Ok(object.is_none_or(|object| object["metadata"]["deletionTimestamp"].is_string()))
    }

    async fn damage_a_survivor(&mut self) -> Result<()> {
        let member = &mut self.etcd.members[1];
        member.signal(Signal::SIGTERM)?;
        wait::until_true("etcd to stop", async || Ok(!member.is_running())).await?;
        let database = member.data_dir.join("member/snap/db");
        process::output_of(process::command("sed").args(["-i", "s/original/damaged!/g"]).arg(database))?;
        member.start()?;
        self.etcd.wait_for(1).await
    }
}

fn stateful_set() -> Resource {
    Resource::new("apps/v1", "statefulsets").within("default").named("etcd")
}

#[tokio::test]
async fn the_job_has_the_rights_for_its_member_alone_and_the_snapshot_is_private() -> Result<()> {
    let seed = Seed::start().await?;
    let ran = seed.replace("").await?.exited(1)?;
    assert!(ran.stderr.contains("a new volume claim"), "{ran}");
    assert!(seed.is_deleting("persistentvolumeclaims", "data-etcd-0").await?);
    assert!(seed.is_deleting("pods", "etcd-0").await?);

    let state = seed.directory("home")?.join(".local/state/etcd-handoff");
    assert_eq!(files::entries(&seed.directory("work")?)?, Vec::<PathBuf>::new());
    assert_eq!(json!(files::entries(&state)?), json!([ran.json()["snapshot"]["path"]]));
    assert_eq!(state.metadata()?.permissions().mode() & 0o777, 0o700);

    for (request, is_allowed) in [
        ("get pods/etcd-2 --subresource=portforward", true),
        ("get pods/etcd-2", true),
        ("get pods/other --subresource=portforward", false),
        ("delete pods/etcd-1", false),
        ("delete persistentvolumeclaims/data-etcd-1", false),
        ("patch statefulsets/other", false),
        ("get secrets/other", false),
    ] {
        assert_eq!(
            job::may(&seed.server, "default", "member-replace", request).await?,
            is_allowed,
            "{request}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn no_claim_is_deleted_while_the_survivors_differ_even_by_a_resumed_run() -> Result<()> {
    let mut seed = Seed::start().await?;
    seed.damage_a_survivor().await?;
    assert_eq!(seed.replace("").await?.exited(3)?.refusals(), ["survivors-differ"]);

    // A journal as an earlier release left it: with no comparison, and the trailer for the snapshot's sum.
    let mut doomed = seed.command("--skip-check=survivors-differ --snapshot-dir=.").await?;
    doomed.env("ETCD_HANDOFF_CRASH_AFTER", "begin");
    process::run(doomed).await?.exited(KILLED)?;
    let set = seed.server.client.get(&stateful_set()).await?.unwrap_or_default();
    let mut journal: Value =
        serde_json::from_str(set["metadata"]["annotations"][JOURNAL].as_str().context("no journal")?)?;
    let path = files::entries(&seed.directory("work")?)?.remove(0);
    let file = std::fs::read(&path)?;
    journal["snapshot"]["sha256"] = hex::encode(&file[file.len() - 32..]).into();
    journal["snapshot"]["path"] = json!(Path::new(".").join(path.file_name().context("no name")?));
    let annotations = json!({JOURNAL: journal.to_string()});
    seed.server.client.patch(&stateful_set(), &json!({"metadata": {"annotations": annotations}})).await?;

    let resumed = seed.replace("").await?.exited(3)?;
    assert!(resumed.stderr.contains("resuming") && resumed.refusals() == ["survivors-differ"], "{resumed}");
    let sum = process::output_of(process::command("sha256sum").arg(path))?;
    assert_eq!(resumed.json()["snapshot"]["sha256"], sum[..64]);
    assert!(!seed.is_deleting("persistentvolumeclaims", "data-etcd-0").await?);

    seed.replace("--skip-check=survivors-differ").await?.exited(1)?;
    assert!(seed.is_deleting("persistentvolumeclaims", "data-etcd-0").await?);
    Ok(())
}
