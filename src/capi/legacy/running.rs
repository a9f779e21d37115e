//! A control plane as it runs, which is not always as its manifests say.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use clients::files;
use clients::kubeadm::flags::{self, Flags};
use clients::kubeadm::static_pod::is_hidden;
use clients::kubeadm::{Component, MANIFESTS, StaticPod, this_node};
use clients::process::Process;
use planner::text;
use serde_json::json;

use super::flags::is_per_node;
use crate::capi::allowlist::setting::Setting;
use crate::comparison::identity::{mentions, names};
use crate::handoff::cluster::legacy::{LegacyCluster, addresses_of};
use crate::handoff::cluster::workloads::{MirrorPod, Workloads};

/// The kubelet looks at its manifests at least every 20 s.
const TIME_TO_NOTICE: Duration = Duration::from_secs(25);

/// The component's manifest, with the flags of its process if that has others.
pub fn manifest(component: Component, warnings: &mut Vec<String>) -> Result<Option<StaticPod>> {
    let Some(mut pod) = this_node::manifest(component)? else { return Ok(None) };
    let written = flags::owned(pod.flags());
    // A value such as `$(POD_IP)` is filled in when the container starts.
    let is_its = |running: &Flags| {
        let agrees = |(running, written): (&(String, String), &(String, String))| {
            running == written || written.1.contains("$(")
        };
        running.len() == written.len() && running.iter().zip(&written).all(agrees)
    };
    let age = pod.path.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
    let deadline = Instant::now() + TIME_TO_NOTICE.saturating_sub(age.unwrap_or(TIME_TO_NOTICE));
    let running = loop {
        let all = processes_of(component, &pod);
        if all.is_empty() || all.iter().any(is_its) {
            return Ok(Some(pod));
        }
        if Instant::now() >= deadline {
            break all[0].clone();
        }
        std::thread::sleep(Duration::from_millis(200));
    };

    let differences = differences(&[&running, &written]).into_iter().map(|(name, values)| {
        format!("--{name} is {} in the process, and {} in the file", values[0], values[1])
    });
    warnings.push(format!(
        "{component} does not run as {} says, and the process is believed: {}",
        pod.path.display(),
        text::joined(differences, "; ")
    ));
    let runs_it = |other: &StaticPod| flags::owned(other.flags()) == running;
    if let Some(other) = StaticPod::all(Path::new(MANIFESTS), component)?.into_iter().find(runs_it) {
        warnings.push(format!("the kubelet runs {}, which is believed in its place", other.path.display()));
        return Ok(Some(other));
    }
    if let Some(container) = pod.manifest.value.pointer_mut("/spec/containers/0").filter(|it| it.is_object())
    {
        container["command"] = json!([component.to_string()]);
        container["args"] = running.iter().map(|(name, value)| format!("--{name}={value}")).collect();
    }
    StaticPod::new(pod.path, pod.manifest).map(Some)
}

/// Warns of each pod that has several manifests. The kubelet reads every file that is not hidden.
pub fn copies() -> Result<Vec<String>> {
    let mut paths = BTreeMap::<String, Vec<String>>::new();
    for path in
        files::entries(Path::new(MANIFESTS))?.into_iter().filter(|path| !is_hidden(path) && path.is_file())
    {
        if let Some(pod) = StaticPod::load(&path).ok().filter(|pod| !pod.name().is_empty()) {
            paths.entry(pod.name().into()).or_default().push(path.display().to_string());
        }
    }
    let warning = |(name, paths)| {
        format!(
            "{name} has several manifests ({}), and the kubelet may run any; move the backups out of {MANIFESTS}",
            text::list(paths)
        )
    };
    Ok(paths.into_iter().filter(|(_, paths)| paths.len() > 1).map(warning).collect())
}

fn processes_of(component: Component, pod: &StaticPod) -> Vec<Flags> {
    let all = Process::on_host_network(component.into());
    // An exiting process has no command line. The data directory tells the pod's etcd from a second one.
    let is_this_pods = |flags: &Flags| {
        !flags.is_empty()
            && (component != Component::Etcd || flags::last(flags, "data-dir") == pod.flag("data-dir"))
    };
    all.map(|process| flags::of_process(&process)).filter(is_this_pods).collect()
}

/// Each flag whose value differs between the `sides`, with every side's value. Credentials are hidden.
fn differences(sides: &[&Flags]) -> BTreeMap<String, Vec<String>> {
    let names: BTreeSet<_> = sides.iter().copied().flatten().map(|(name, _)| name).collect();
    let differing = names.into_iter().filter_map(|name| {
        let values: Vec<_> = sides.iter().map(|side| super::flags::value_of(side, name)).collect();
        let shown = values
            .iter()
            .map(|value| value.as_ref().map_or("unset".into(), |value| Setting::Flag.shown(name, value)));
        values.iter().any(|value| *value != values[0]).then(|| (name.clone(), shown.collect()))
    });
    differing.collect()
}

/// Names each flag in which the control planes' mirror pods differ.
pub fn compare_control_planes(legacy: &LegacyCluster, workloads: &Workloads) -> Vec<String> {
    use Component::*;
    let mut warnings = Vec::new();
    for component in [KubeApiserver, KubeControllerManager, KubeScheduler, Etcd] {
        let shared_flags = |pod: &MirrorPod| -> Flags {
            let node = legacy.control_planes.iter().find(|node| node.metadata.name == pod.node);
            let own = node.map(addresses_of).unwrap_or_default();
            let is_own = |value: &str| own.iter().any(|it| mentions(value, *it)) || names(value, &pod.node);
            pod.flags.iter().filter(|(name, value)| !is_per_node(name) && !is_own(value)).cloned().collect()
        };
        let (nodes, sides): (Vec<_>, Vec<_>) =
            workloads.of(component).map(|pod| (&pod.node, shared_flags(pod))).unzip();
        for (name, values) in differences(&Vec::from_iter(&sides)) {
            let values = nodes.iter().zip(values).map(|(node, value)| format!("{value} on {node}"));
            warnings.push(format!(
                "the control planes differ: {component} --{name} is {}; a template takes this node's",
                text::list(values)
            ));
        }
    }
    warnings
}
