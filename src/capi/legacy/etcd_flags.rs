//! Reads the legacy etcd's settings from its flags, variables or config file, on this node or on external hosts.

use std::path::Path;

use clients::etcd::{Credentials, Endpoint, View, quota};
use clients::kube::items;
use clients::kubeadm::flags::{self, Flags};
use clients::kubeadm::{StaticPod, parse_flags};
use clients::process::Process;
use clients::{files, yaml};
use planner::text::is_listed;
use serde_json::Value;

/// Where Kubespray and KubeKey put etcd's variables.
pub const ENVIRONMENT_FILE: &str = "/etc/etcd.env";
/// The flags that mean the same in every etcd from 3.4, and need no file. Only these are converted from variables,
/// because etcd ignores an unknown variable but exits on an unknown flag.
const TUNING: &str = "auto-compaction-* backend-batch-* cipher-suites election-timeout grpc-keepalive-* \
    heartbeat-interval listen-metrics-urls log-level max-concurrent-streams max-request-bytes max-snapshots \
    max-txn-ops max-wals metrics quota-backend-bytes snapshot-count tls-max-version tls-min-version";

pub fn is_tuning(flag: &str) -> bool {
    is_listed(TUNING, flag)
}

/// The pod's flags, and the variables that stand for [tuning](is_tuning).
pub fn of_pod(pod: &StaticPod) -> Flags {
    let mut all = flags::of_etcd_variables(
        pod.fields.variables().iter().filter_map(|it| Some((it.name.clone(), it.value.clone()?))),
    );
    all.retain(|(name, _)| is_tuning(name));
    [all, flags::owned(pod.flags())].concat()
}

/// The flags of an external member: from a local process, the environment file, or the member's `/debug/vars`.
pub async fn of_external_member(
    view: &View,
    endpoints: &[Endpoint],
    credentials: &Credentials,
) -> Option<Flags> {
    let is_a_members = |flags: &Flags| {
        let urls = flags::last(flags, "advertise-client-urls").unwrap_or_default();
        view.members
            .iter()
            .flat_map(|view| &view.member.client_urls)
            .any(|url| urls.split(',').any(|it| it == url))
    };
    let processes = Process::on_host_network("etcd");
    let mut here: Vec<_> = processes.map(|process| of_process(&process)).collect();
    let file = files::read(Path::new(ENVIRONMENT_FILE)).unwrap_or_default();
    here.push(flags::of_etcd_variables(flags::variables_in(&String::from_utf8_lossy(&file))));
    if let Some(found) = here.into_iter().find(is_a_members) {
        return Some(found);
    }
    let pages = endpoints.iter().map(|endpoint| quota::page(endpoint, credentials, "/debug/vars"));
    let command_lines = futures::future::join_all(pages).await.into_iter().flatten().filter_map(|page| {
        let variables: Value = serde_json::from_str(&page).ok()?;
        Some(flags::owned(parse_flags(items(&variables["cmdline"]).iter().filter_map(Value::as_str))))
    });
    command_lines.into_iter().find(is_a_members)
}

fn of_process(process: &Process) -> Flags {
    let given = flags::of_etcd_process(process);
    let Some(path) = flags::last(&given, "config-file") else { return given };
    flags::of_etcd_config(&yaml::load_mapping(&process.file(path)).map(|it| it.value).unwrap_or_default())
}
