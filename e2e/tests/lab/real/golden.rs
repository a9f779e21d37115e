//! What `generate template` prints, and what `check --template` makes of it, pinned in `tests/golden/generate`.
//! `REWRITE=1` writes the files instead, for review with `git diff`.

use anyhow::Result;
use lab::cluster::{Layout, Legacy};
use lab::network::Lab;
use lab::scratch;
use serde_json::json;

use super::class::{CLASS, TOPOLOGY};
use super::*;
use crate::capi::generate::customised;

const CLOUD: &str = include_str!("providers/cloud.yaml");
const VIRTUAL_IP: &str = include_str!("providers/virtual-ip.yaml");
const BARE_METAL: &str = include_str!("providers/bare-metal.yaml");

#[tokio::test]
async fn generated_templates_and_their_plans_are_as_pinned() -> Result<()> {
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), customised()).await?;
    let node = &legacy.control_planes[0];
    node.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--node-labels=a=b --manifest-url-header=X:y\n")?;
    let class = format!("{CLASS}---\n{TOPOLOGY}");
    let with_variables = CLOUD
        .replace("replicas: 3", "replicas: ${CONTROL_PLANE_MACHINE_COUNT}")
        .replace("version: v1.34.3", "version: ${KUBERNETES_VERSION}");
    let download = ["--binary-url=https://files.example/e", &format!("--binary-sha256={}", "0".repeat(64))];
    for (name, provider, flags) in [
        ("alone", "", &[][..]),
        ("v1beta1-download", "", &["--api-version=v1beta1", "-n=fleet", download[0], download[1]]),
        ("cloud-with-variables", &with_variables, &["--endpoint=provider"]),
        ("virtual-ip", VIRTUAL_IP, &["--members=1", "--no-hold"]),
        ("bare-metal", BARE_METAL, &[]),
        ("class", &class, &[]),
    ] {
        let generated = generate(node, provider, flags).await?.ok()?;
        let warnings = generated.stderr.lines().filter_map(|line| line.split_once("s] "));
        let warnings: String = warnings.map(|(_, line)| format!("# {line}\n")).collect();
        assert_pinned(&format!("{name}.yaml"), &(warnings + &generated.stdout))?;

        let plan = check(node, &generated.stdout).await?.json();
        let fields =
            ["cluster", "endpoint", "nodes", "changes", "tasks", "warnings", "refusals", "conclusion"];
        let mut pinned: Value = fields.map(|field| (field, plan[field].clone())).into_iter().collect();
        if name == "alone" {
            let line = |it: &Value| json!([it["name"], it["result"], it["description"]]).to_string();
            pinned["checks"] = items(&plan["checks"]).iter().map(line).collect();
        }
        assert_pinned(&format!("{name}-plan.json"), &format!("{pinned:#}\n"))?;
    }
    Ok(())
}

fn assert_pinned(name: &str, now: &str) -> Result<()> {
    let path = scratch::repository().join("tests/golden/generate").join(name);
    if std::env::var_os("REWRITE").is_some() {
        std::fs::write(&path, now)?;
    }
    let pinned = std::fs::read_to_string(&path)?;
    let difference = pinned.lines().zip(now.lines()).find(|(pinned, now)| pinned != now);
    assert!(pinned == now, "tests/golden/generate/{name} has changed, first at {difference:#?}");
    Ok(())
}
