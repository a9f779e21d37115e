//! The differences between two manifests, each with its cause or its consequence, and with no credential in it.

use std::collections::BTreeSet;
use std::path::Path;

use clients::kubeadm::{PKI, standard};
use planner::harm::{self, Flags, Harm};
use planner::text::{is_listed, joined};
use serde_json::Value;

use super::change::{Area, Change};
use super::identity::Identity;
use super::manifest::{Difference, Manifest, Volume, text_of};
use crate::capi::allowlist::file::allows_pod_field;
use crate::capi::allowlist::setting::{HIDDEN, Setting};

/// What follows from a change that is not refused, by the flag's name.
const CONSEQUENCES: [(&str, &str); 9] = [
    (
        "cloud-provider",
        "with `external`, a new Node stays tainted until a cloud controller manager initializes it, \
         and that controller may delete a legacy Node that is not Ready; no other value works from Kubernetes 1.31",
    ),
    (
        "kubelet-preferred-address-types",
        "the API server reaches every kubelet, the legacy ones too, by that kind of address",
    ),
    ("allocate-node-cidrs", "this decides whether Nodes get a podCIDR, which cannot be taken back"),
    ("cluster-name", "cloud load balancers and volumes are found by this name"),
    ("egress-selector-config-file", "this decides how the API server reaches kubelets and webhooks"),
    ("etcd-servers-overrides", "what is in the second etcd stays behind"),
    (
        "election-timeout heartbeat-interval",
        "members with different raft timings can start needless elections",
    ),
    ("quota-backend-bytes", "a member that outgrows its quota stops all writes"),
    (VERIFYING_KEYS, "`generate secrets` puts all of those keys into that file"),
];
pub const VERIFYING_KEYS: &str = "service-account-key-file";
pub const NAMES_THIS_NODE: &str = "it holds this node's own address or name";
/// The flags that tell a control plane or a member where it is.
pub const PER_NODE: &str = "advertise-* etcd-cafile etcd-certfile etcd-keyfile etcd-servers force-new-cluster \
                            initial-* listen-client-urls listen-peer-urls name";

pub fn all(area: Area, pod: &str, old: &Manifest, new: &Manifest, node: &Identity) -> Vec<Change> {
    let mut changes = flags(area, pod, &old.flags, &new.flags, node);
    changes.extend(Change::between(area, &format!("{pod}'s image"), Some(&old.image), Some(&new.image)));
    for name in BTreeSet::from_iter(old.variables.keys().chain(new.variables.keys())) {
        let value = |it: &Value| text_of(it.get("valueFrom").unwrap_or(&it["value"]));
        let [from, to] = [old, new].map(|side| side.variables.get(name).map(value));
        let note = from.as_ref().filter(|it| is_own_variable(name, it, node)).map(|_| NAMES_THIS_NODE.into());
        let change = Change::between(area, &format!("{pod}'s variable {name}"), from, to);
        changes
            .extend(change.map(|it| Change { note, ..it.showing(|it| Setting::Variable.shown(name, it)) }));
    }
    for at in BTreeSet::from_iter(old.volumes.keys().chain(new.volumes.keys())) {
        let [from, to] = [old, new].map(|side| side.volumes.get(at));
        if from.map(|it| (&it.mount, &it.source)) != to.map(|it| (&it.mount, &it.source)) {
            let change =
                Change::of(area, format!("{pod}'s volume at {at}"), from.map(describe), to.map(describe));
            let loses_the_log = holds_the_audit_log(old, at)
                && new.flags.get("audit-log-path").is_some_and(|path| *path != ["-"])
                && !new.volumes.keys().any(|at| holds_the_audit_log(new, at));
            changes.push(change.harming(loses_the_log.then_some(Harm::Audit), ""));
        }
    }
    changes.extend(old.other_differences(new).into_iter().map(|Difference { path, old, new }| {
        let shown = |value: &Value| match value {
            Value::Null => None,
            _ if allows_pod_field(&path, value) => Some(text_of(value)),
            _ => Some(HIDDEN.into()),
        };
        let name = joined(path.iter().skip_while(|it| **it == "container"), ".");
        let note = (!old.is_null() && is_own_field(old, node)).then(|| NAMES_THIS_NODE.into());
        Change { note, ..Change::of(area, format!("{pod}'s {name}"), shown(old), shown(new)) }
    }));
    changes
}

pub fn flags(area: Area, program: &str, old: &Flags, new: &Flags, node: &Identity) -> Vec<Change> {
    let names = BTreeSet::from_iter(old.keys().chain(new.keys())).into_iter();
    let change = |name: &String| {
        let shown =
            |values: &Vec<String>| joined(values.iter().map(|it| Setting::Flag.shown(name, it)), " and ");
        let [from, to] = [old, new].map(|side| side.get(name).map(shown));
        let change = Change::of(area, format!("{program} --{name}"), from, to);
        let cause = old.get(name).and_then(|values| why_it_stays(name, values, new.get(name), node));
        let change = Change { note: cause.or(consequence_of(name)).map(Into::into), ..change };
        let is_merged =
            name == VERIFYING_KEYS && new.get(name).is_some_and(|it| *it == [format!("{PKI}/sa.pub")]);
        if is_merged { change.of_every_move() } else { change.harming(harm::of_flag(name, old, new), name) }
    };
    names.filter(|name| old.get(*name) != new.get(*name)).map(change).collect()
}

pub fn consequence_of(flag: &str) -> Option<&'static str> {
    CONSEQUENCES.iter().find(|(names, _)| is_listed(names, flag)).map(|(_, it)| *it)
}

/// Why no other machine can have a legacy flag. `kubeadms` is what kubeadm writes in its place.
pub fn why_it_stays(
    name: &str,
    values: &[String],
    kubeadms: Option<&Vec<String>>,
    node: &Identity,
) -> Option<&'static str> {
    if kubeadms.into_iter().flatten().any(|path| standard::is_each_machines_own(path.as_ref(), PKI.as_ref()))
    {
        Some("kubeadm makes that file anew on each machine, from the cluster's CAs")
    } else if values.iter().any(|value| node.is_in(value)) {
        Some(NAMES_THIS_NODE)
    } else {
        is_listed(PER_NODE, name).then_some("kubeadm sets that for each machine")
    }
}

/// A list of hosts that need no proxy does no harm on another machine.
pub fn is_own_variable(name: &str, value: &str, node: &Identity) -> bool {
    node.is_in(value) && !name.eq_ignore_ascii_case("no_proxy")
}

pub fn is_own_field(value: &Value, node: &Identity) -> bool {
    match value {
        Value::String(text) => node.is_in(text),
        Value::Array(list) => list.iter().any(|it| is_own_field(it, node)),
        Value::Object(fields) => fields.values().any(|it| is_own_field(it, node)),
        _ => false,
    }
}

fn holds_the_audit_log(manifest: &Manifest, mount_point: &str) -> bool {
    manifest
        .flags
        .get("audit-log-path")
        .into_iter()
        .flatten()
        .any(|path| Path::new(path).starts_with(mount_point))
}

/// Such as "/etc/a (DirectoryOrCreate, readOnly: true)". Of any other source than the host, only the kind is shown.
fn describe(volume: &Volume) -> String {
    let kinds = volume.source.as_object().into_iter().flat_map(|it| it.keys());
    let options =
        volume.mount.as_object().into_iter().flatten().map(|(name, it)| format!("{name}: {}", text_of(it)));
    let details =
        joined(volume.source["hostPath"]["type"].as_str().map(String::from).into_iter().chain(options), ", ");
    let source = volume.host_path().map_or_else(|| planner::text::list(kinds), Into::into);
    if details.is_empty() { source } else { format!("{source} ({details})") }
}
