//! A property: whichever field of a legacy manifest is changed, the template has the change or the plan names it.

use anyhow::{Result, ensure};
use clients::yaml;
use lab::cluster::{Layout, Legacy};
use serde_json::json;

use super::*;

const PODS: [&str; 4] = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "etcd"];
/// The lab's kubelet does not run these, so no process contradicts an edited manifest.
const DIRECTORY: &str = "/etc/kubernetes/manifests-retired";
/// Fields that a real kubelet would reject or ignore if they changed alone, and the history of etcd's member.
const WITHOUT_EFFECT: [&str; 4] = ["/apiVersion", "/kind", "/status", "--initial-cluster="];

#[derive(Debug, Clone)]
struct Edit {
    pod: &'static str,
    pointer: String,
    /// `None` removes the field.
    value: Option<Value>,
}

/// Each value of a manifest changed, and removed; and some fields added.
fn edits_of(pod: &'static str, manifest: &Value) -> Vec<Edit> {
    fn leaves(pointer: String, value: &Value) -> Vec<(String, &Value)> {
        let below = |name: &str, field| leaves(format!("{pointer}/{}", name.replace('/', "~1")), field);
        match value {
            Value::Object(fields) => fields.iter().flat_map(|(name, field)| below(name, field)).collect(),
            Value::Array(list) => {
                list.iter().enumerate().flat_map(|(at, item)| below(&at.to_string(), item)).collect()
            }
            _ => vec![(pointer, value)],
        }
    }
    let edit = |pointer: &str, value| Edit { pod, pointer: pointer.into(), value };
    let mut edits = Vec::new();
    for (pointer, value) in leaves(String::new(), manifest) {
        if WITHOUT_EFFECT
            .iter()
            .any(|it| pointer.starts_with(it) || value.to_string().contains(it) && it.starts_with('-'))
        {
            continue;
        }
        let changed = match value {
            Value::Bool(on) => json!(!on),
            Value::Number(number) => json!(number.as_u64().unwrap_or_default() + 7),
            other => json!(format!("{}7", other.as_str().unwrap_or_default())),
        };
        edits.extend([edit(&pointer, Some(changed)), edit(&pointer, None)]);
    }
    let added = [
        ("/metadata/labels/team", json!("platform")),
        ("/spec/dnsPolicy", json!("ClusterFirstWithHostNet")),
        ("/spec/initContainers", json!([{"name": "first", "image": "first"}])),
        (
            "/spec/containers/0/env",
            json!([{"name": "GOGC", "value": "70"}, {"name": "ODD", "value": "{{ a }}"}]),
        ),
        ("/spec/containers/0/args", json!(["--unheard-of=text", "--v=1", "--v=2"])),
        ("/spec/containers/0/lifecycle", json!({"preStop": {"exec": {"command": ["sleep", "5"]}}})),
    ];
    edits.extend(added.map(|(pointer, value)| edit(pointer, Some(value))));
    edits
}

fn applied(edit: &Edit, manifest: &Value) -> Value {
    let (mut edited, (parent, name)) = (manifest.clone(), edit.pointer.rsplit_once('/').unwrap());
    let name = name.replace("~1", "/");
    match (edited.pointer_mut(parent).unwrap(), &edit.value) {
        (Value::Array(list), Some(value)) => list[name.parse::<usize>().unwrap()] = value.clone(),
        (Value::Array(list), None) => drop(list.remove(name.parse().unwrap())),
        (fields, Some(value)) => fields[name] = value.clone(),
        (fields, None) => drop(fields.as_object_mut().unwrap().shift_remove(&name)),
    }
    edited
}

/// The template and the plan's changes, or the error that ends either command.
async fn outcome(node: &Machine) -> Result<[String; 2]> {
    let waivers = "--skip-check=harmful-change,service-account-issuer";
    let generated = generate(node, "", &[waivers]).await?;
    if generated.stdout.is_empty() {
        return Ok([String::new(), generated.stderr]);
    }
    let plan = check(node, &generated.stdout).await?.json();
    Ok([generated.stdout, json!([plan["changes"], plan["refusals"], plan["error"]]).to_string()])
}

async fn finds_each_edit(choose: impl Fn(&mut Vec<Edit>)) -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (real, node) =
        (&legacy.control_planes[0], &legacy.lab.machine("copy", legacy.settings.kubernetes).await?);
    for path in real.sh("find /etc/kubernetes/pki /var/lib/kubelet/config.yaml -type f").await?.lines() {
        node.write(path, real.read(path)?)?;
    }
    node.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--hostname-override=legacy-1\n")?;
    let (mut manifests, mut edits) = (std::collections::BTreeMap::new(), Vec::new());
    let write = |pod: &str, manifest: &Value| {
        node.write(&format!("{DIRECTORY}/{pod}.yaml"), yaml::to_string(manifest))
    };
    for pod in PODS {
        // The copy reaches the real member, at an address that its certificate has.
        let text = real.read(&format!("/etc/kubernetes/manifests/{pod}.yaml"))?;
        let text = text.replace(
            "--etcd-servers=https://127.0.0.1",
            &format!("--etcd-servers=https://{}", real.address()),
        );
        let manifest = yaml::parse_mapping(text.as_bytes())?.value;
        write(pod, &manifest)?;
        edits.extend(edits_of(pod, &manifest));
        manifests.insert(pod, manifest);
    }
    let unedited = outcome(node).await?;
    ensure!(!unedited[0].is_empty() && !unedited[0].contains("patches"), "{unedited:?}");

    choose(&mut edits);
    let (mut unnoticed, mut counts) = (Vec::new(), [0; 3]);
    for edit in &edits {
        write(edit.pod, &applied(edit, &manifests[edit.pod]))?;
        let [template, plan] = outcome(node).await?;
        write(edit.pod, &manifests[edit.pod])?;
        match (template != unedited[0], plan != unedited[1]) {
            _ if template.is_empty() => counts[2] += 1,
            (true, _) => counts[0] += 1,
            (_, true) => counts[1] += 1,
            _ if is_without_effect(edit, &manifests[edit.pod]) => {}
            _ => unnoticed.push((edit, manifests[edit.pod].pointer(&edit.pointer))),
        }
    }
    println!(
        "of {} edits, {} are carried, {} named and {} end in an error",
        edits.len(),
        counts[0],
        counts[1],
        counts[2]
    );
    ensure!(unnoticed.is_empty(), "neither the template nor the plan shows {unnoticed:#?}");
    ensure!(counts[0] > 0 && counts[1] > 0, "{counts:?}");
    Ok(())
}

/// Removing a value that Kubernetes fills in by itself changes nothing.
fn is_without_effect(edit: &Edit, manifest: &Value) -> bool {
    let defaults = [
        ("imagePullPolicy", json!("IfNotPresent")),
        ("protocol", json!("TCP")),
        ("scheme", json!("HTTP")),
        ("periodSeconds", json!(10)),
        ("failureThreshold", json!(3)),
    ];
    let is_default = |(name, value): &(&str, Value)| {
        edit.pointer.ends_with(name) && manifest.pointer(&edit.pointer) == Some(value)
    };
    edit.value.is_none() && defaults.iter().any(is_default)
}

#[tokio::test]
async fn a_seeded_choice_of_edits_shows_in_the_template_or_the_plan() -> Result<()> {
    finds_each_edit(|edits| {
        fastrand::Rng::with_seed(24).shuffle(edits);
        edits.truncate(12);
    })
    .await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn every_edit_shows_in_the_template_or_the_plan() -> Result<()> {
    finds_each_edit(|_| {}).await
}
