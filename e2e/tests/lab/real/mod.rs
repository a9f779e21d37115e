//! Clusters and templates as other installers and real providers make them.

mod class;
mod defaults;
mod every_field;
mod golden;
mod hand_edits;
mod legacy_habits;
mod needs;
mod new_machine;
mod plan;
mod provider_habits;
mod templates;
mod unfit;
pub mod workloads;

use anyhow::Result;
use clients::kube::items;
use lab::machine::Machine;
use lab::process::Ran;
use serde_json::Value;

const TEMPLATE: &str = "/run/prod.yaml";

/// `generate template prod`, merging into `provider` if that is not empty.
async fn generate(node: &Machine, provider: &str, flags: &[&str]) -> Result<Ran> {
    node.write("/run/provider.yaml", provider)?;
    let from: &[&str] =
        if provider.is_empty() { &["--infrastructure=Lab"] } else { &["--from=/run/provider.yaml"] };
    node.run(&[&["etcd-handoff", "generate", "template", "prod"], from, flags].concat()).await
}

async fn check(node: &Machine, template: &str) -> Result<Ran> {
    node.write(TEMPLATE, template)?;
    node.handoff(&["check", "--template", TEMPLATE]).await
}

fn result_of(ran: &Ran, check: &str) -> Value {
    let found = items(&ran.json()["checks"]).iter().find(|line| line["name"] == check).cloned();
    found.unwrap_or_else(|| panic!("no check {check}: {ran}"))["result"].clone()
}

fn object(template: &str, kind: &str) -> Value {
    let documents = clients::yaml::parse(template.as_bytes()).unwrap();
    documents
        .into_iter()
        .find(|it| it.kind() == kind)
        .unwrap_or_else(|| panic!("no {kind} in {template}"))
        .value
}

fn config_spec(template: &str) -> Value {
    object(template, "KubeadmControlPlane")["spec"]["kubeadmConfigSpec"].clone()
}

/// Runs kubectl on a control plane.
async fn kubectl(node: &Machine, arguments: &str) -> Result<String> {
    node.sh(&format!("export KUBECONFIG=/etc/kubernetes/admin.conf; kubectl -n kube-system {arguments}"))
        .await
}

async fn edit_config_map(node: &Machine, name: &str, sed: &str) -> Result<()> {
    kubectl(node, &format!("get configmap {name} -o yaml | sed '{sed}' | kubectl replace -f -"))
        .await
        .map(drop)
}

/// Creates or replaces an object, by default in `kube-system`.
async fn apply(node: &Machine, object: Value) -> Result<()> {
    node.write("/run/object.json", object.to_string())?;
    kubectl(node, "apply -f /run/object.json").await.map(drop)
}
