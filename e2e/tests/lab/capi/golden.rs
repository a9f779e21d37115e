//! What `open-gate` and `status --cluster` print during a move, and its Events, pinned in `tests/golden/gate.txt`.
//! A change there needs a line in the changelog. `REWRITE=1` writes the file, for review with `git diff`.

use std::fmt::Write;

use anyhow::Result;
use clients::kube::{Resource, uid_of};
use lab::loopback::{Etcd, EtcdSpec};
use serde_json::{Value, json};

use super::clusters::{Clusters, gate, healthy};
use super::operator::{CONTROL_PLANES, NAME};

const PINNED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/golden/gate.txt");
const MACHINES: [(&str, &str); 3] = [("first", "127.0.1.1"), ("second", "127.0.1.2"), ("third", "127.0.1.3")];
const AT: &str = "2026-01-01T00:00:00Z";

struct Transcript<'a> {
    clusters: &'a Clusters,
    text: String,
}

impl Transcript<'_> {
    /// JSON is written with one line for each top-level field.
    async fn run(&mut self, command: &str) -> Result<()> {
        let ran = self.clusters.management.handoff_in_words(&Vec::from_iter(command.split(' '))).await?;
        writeln!(self.text, "$ {command}\nexit status {}", ran.status)?;
        match ran.json() {
            Value::Object(mut fields) => {
                fields["seconds"] = json!(0);
                fields.sort_keys();
                fields.iter().try_for_each(|(field, value)| writeln!(self.text, "{field}: {value}"))?
            }
            _ => self.text += &ran.stdout,
        }
        Ok(writeln!(self.text)?)
    }
}

#[tokio::test]
async fn the_output_and_the_events_of_a_move_are_as_pinned() -> Result<()> {
    let etcd = Etcd::start(EtcdSpec::default()).await?;
    let clusters = Clusters::new(&etcd, "127.0.0.1:1").await?;
    let Clusters { management, workload } = &clusters;
    let mut transcript = Transcript { clusters: &clusters, text: String::new() };
    clusters.create_authorities(&etcd).await?;
    clusters.create_secret(&gate()).await?;
    let hook = json!({"preKubeadmCommands": ["etcd-handoff prekubeadm --members 3 127.0.0.1:1"]});
    let spec = json!({"spec": {"replicas": 3, "kubeadmConfigSpec": hook}});
    management.patch(CONTROL_PLANES, "prod-control-plane", &spec).await?;
    let node = async |name: &str, labels: Value| {
        let node = json!({"metadata": {"name": name, "labels": labels}});
        workload.client.create(&Resource::new("v1", "nodes"), &node).await
    };
    let old = node("old", json!({"node-role.kubernetes.io/control-plane": ""})).await?;
    let worker = node("worker", json!({})).await?;
    transcript.run("open-gate prod --give-up --dry-run --skip-check=membership-unknown -o json").await?;

    for (name, address) in MACHINES {
        management.create_machine(name, address).await?;
    }
    let places = || (1..).zip(MACHINES);
    let placed = places().take(2).map(|(place, (name, address))| {
        json!({"place": place, "name": name, "address": address, "state": "verified", "isSilent": false})
    });
    let progress = json!({
        "format": 2, "attempt": 7, "startedAt": AT, "phase": "verified", "goal": "hold", "placesWanted": 3,
        "placesOpen": 3, "machines": Value::from_iter(placed),
        "failures": [{"format": 2, "name": "third", "address": null, "cause": "its disk is full", "at": AT}],
    });
    clusters.set_config_map("etcd-handoff-progress", "progress.json", &progress).await?;
    transcript.run("open-gate prod --wait --timeout=0s -o json").await?;
    transcript.run("open-gate prod --retry --dry-run --skip-check=membership-unknown -o json").await?;
    transcript.run("status --cluster prod -o json").await?;
    transcript.run("status --all-clusters -o json").await?;

    let members = places().map(|(place, (name, address))| {
        json!({"place": place, "nodeName": name, "nodeAddress": address, "memberId": format!("{place}")})
    });
    let result = json!({
        "format": 2, "clusterId": "1", "completedAt": AT, "nodeName": "first", "nodeAddress": MACHINES[0].1,
        "memberId": "1", "removedMembers": [], "snapshots": [], "machines": Value::from_iter(members),
        "legacyNodes": [{"name": "old", "uid": uid_of(&old), "addresses": []}], "legacyWorkers": [uid_of(&worker)],
    });
    clusters.set_config_map("etcd-handoff", "result.json", &result).await?;
    transcript.run("open-gate prod --wait --timeout=0s -o json").await?;
    for (name, _) in MACHINES {
        clusters.set_machine_status(name, healthy()).await?;
    }
    for output in ["json", "text", "markdown"] {
        transcript.run(&format!("status --cluster {NAME} -o {output}")).await?;
    }
    transcript.run("open-gate prod --wait --delete-legacy-nodes -o json").await?;

    // Whether a run has recorded a phase before it ends is a matter of timing.
    let mut events = management.events().await?;
    events.retain(|event| !event.starts_with("Handoff"));
    let server = workload.client.access().server.authority().to_owned();
    let now = format!("{}$ the Cluster's Events\n{}\n", transcript.text, events.join("\n"))
        .replace(&server, "ENDPOINT")
        .replace(uid_of(&old), "UID")
        .replace(uid_of(&worker), "UID");
    // The tree's columns are as wide as the endpoint's address.
    let now = now.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    if std::env::var_os("REWRITE").is_some() {
        std::fs::write(PINNED, &now)?;
    }
    let pinned = std::fs::read_to_string(PINNED)?;
    let difference = pinned.lines().zip(now.lines()).find(|(pinned, now)| pinned != now);
    assert!(pinned == now, "tests/golden/gate.txt has changed, first at {difference:#?}");
    Ok(())
}
