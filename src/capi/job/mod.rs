//! `generate job`: a Job that runs `open-gate --wait` in the management cluster, with just the rights that it needs.

mod names;
mod policy;
mod rights;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clients::yaml::Document;
use planner::gate::Reason;
use serde_json::{Value, json};

use self::names::Names;
use self::rights::Scope;
use super::gate::job_rights::{RBAC_GROUP, grants_of};
use super::gate::options::DrainFlags;
use super::template::view::View;
use super::template::{hooks, source};
use super::{ClusterName, INFRASTRUCTURE_GROUP, parse_kind_prefix, parse_namespace};
use crate::output::report::{Outcome, Report, UsageError};

/// The tag of a local build of `image/job.Dockerfile`. The image is in no registry.
const LOCAL_IMAGE: &str = "etcd-handoff/job";
/// The prefixes of the common providers' kinds.
const PROVIDERS: [&str; 15] = [
    "AWS",
    "Azure",
    "CloudStack",
    "Dev",
    "Docker",
    "GCP",
    "HCloud",
    "HetznerBareMetal",
    "Kubevirt",
    "Metal3",
    "Nutanix",
    "OpenStack",
    "Proxmox",
    "Tinkerbell",
    "VSphere",
];
/// The Job's `--timeout`. It is long, because a hold can wait for a change review.
const TIMEOUT: &str = "30d";
/// How long a finished Job keeps its logs. If its pod could not delete the RoleBindings, they go with the Job.
const KEPT_SECONDS: u32 = 24 * 60 * 60;
const NAME_END: &str = "-open-gate";
/// A Job's name is also a label's value, which limits its length.
const LONGEST_NAME: usize = 63;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The Cluster's name
    name: ClusterName,
    /// The Cluster's namespace, where the Job runs [default: as in --from, else none is written]
    #[arg(short, long, value_parser = parse_namespace)]
    namespace: Option<String>,
    /// An image built from image/job.Dockerfile [default: etcd-handoff/job, which is never pulled]
    #[arg(long, value_parser = parse_image)]
    image: Option<String>,
    /// The output of `generate template`, to narrow the rights to; - reads standard input
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// Without --from: how the provider's kinds begin, such as VSphere or Metal3 [default: the common providers]
    #[arg(long, value_name = "PREFIX", conflicts_with = "from", value_parser = parse_kind_prefix)]
    infrastructure: Option<String>,
    /// Give the Job rights in the whole namespace, and no admission policy: for a Cluster that has its namespace to itself
    #[arg(long)]
    whole_namespace: bool,
    #[command(flatten)]
    drains: DrainFlags,
    /// Passed on to open-gate: drain a Node although a pod can run nowhere else
    #[arg(long, value_name = "NAME", requires = "drains", value_parser = [<&str>::from(Reason::StrandedPod)])]
    skip_check: Option<String>,
}

fn parse_image(text: &str) -> Result<String, &'static str> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c));
    let is_reference = is_plain && !text.is_empty() && !text.contains("://");
    is_reference.then(|| text.into()).ok_or("write a reference such as registry.example/etcd-handoff:0.1.0")
}

pub fn run(options: &Options, report: &Report) -> Result<Outcome> {
    let (scope, namespace) = scope_of(options)?;
    if options.image.is_none() {
        report.warn(format!(
            "without --image the Job runs {LOCAL_IMAGE} and never pulls it, so the management cluster's nodes must have it"
        ));
    }
    let labels = json!({"app.kubernetes.io/name": "etcd-handoff"});
    let in_namespace = |mut fields: Value| {
        if let Some(namespace) = &namespace {
            fields["namespace"] = json!(namespace);
        }
        fields
    };
    let object = |api_version: &str, kind: &str, name: &str| json!({"apiVersion": api_version, "kind": kind, "metadata": in_namespace(json!({"name": name, "labels": labels}))});
    let role_and_binding = |name: &str, rules: Option<Vec<Value>>| {
        let [mut role, mut binding] =
            ["Role", "RoleBinding"].map(|kind| object(&format!("{RBAC_GROUP}/v1"), kind, name));
        if let Some(rules) = rules {
            role["rules"] = rules.into();
        }
        binding["roleRef"] = json!({"apiGroup": RBAC_GROUP, "kind": "Role", "name": name});
        // A subject without a namespace defaults to the namespace of its RoleBinding.
        binding["subjects"] = json!([in_namespace(json!({"kind": "ServiceAccount", "name": scope.job}))]);
        [role, binding]
    };

    let mut objects = vec![object("v1", "ServiceAccount", &scope.job)];
    if options.whole_namespace {
        objects.extend(role_and_binding(&scope.job, Some(scope.rules_for_the_whole_namespace())));
    } else {
        objects.extend(policy::objects(&scope, namespace.as_deref(), &labels));
        objects.extend(role_and_binding(&scope.job, Some(scope.rules_by_name())));
        // `rules` is omitted, so that applying this Role again keeps the rules that the pod has added.
        objects.extend(role_and_binding(&grants_of(&scope.job), None));
    }
    let mut batch = object("batch/v1", "Job", &scope.job);
    batch["spec"] = job(options, &scope.job);
    Ok(super::print(&Vec::from_iter(objects.into_iter().chain([batch]).map(Document::new)), report))
}

/// A name that has to be altered gets a hash, so that two Clusters never share a Job and its rights.
pub fn job_name(cluster: &str) -> String {
    if cluster.len() + NAME_END.len() <= LONGEST_NAME && !cluster.contains('.') {
        return format!("{cluster}{NAME_END}");
    }
    let hash = ring::digest::digest(&ring::digest::SHA256, cluster.as_bytes());
    let end = format!("-{}{NAME_END}", hex::encode(&hash.as_ref()[..4]));
    cluster.replace('.', "-").chars().take(LONGEST_NAME - end.len()).chain(end.chars()).collect()
}

/// Also returns the Job's namespace, if it is known.
fn scope_of(options: &Options) -> Result<(Scope, Option<String>)> {
    let job = job_name(options.name.as_str());
    let scope = |names, twins| Scope { cluster: options.name.clone(), job, names, twins };
    let (name, namespace) = (&options.name, options.namespace.clone());
    let Some(path) = &options.from else {
        let providers = options.infrastructure.as_deref().map_or(PROVIDERS.to_vec(), |given| vec![given]);
        let kinds = providers.iter().map(|provider| format!("{provider}Machine")).collect();
        return Ok((scope(Names::usual(name), Some((INFRASTRUCTURE_GROUP.into(), kinds))), namespace));
    };
    let documents = source::to_judge(path, None)?;
    let View { cluster, control_plane, .. } = documents.view()?;
    ensure!(
        cluster.name() == name.as_str(),
        UsageError(format!("the Cluster in {} is {:?}, not {name}", source::shown(path), cluster.name()))
    );
    let reference = control_plane.spec.infrastructure_ref();
    // A hook inside a script cannot be read, so it is assumed to ask for several machines.
    let has_twins =
        hooks::size_if_known(&control_plane.spec.kubeadm_config_spec).is_none_or(|size| size.is_several());
    let group = reference.group().unwrap_or(INFRASTRUCTURE_GROUP);
    let twins = has_twins.then(|| (group.into(), vec![reference.machine_kind().into()]));
    let names = match &documents.class {
        Some(class) => {
            let spec: Option<_> =
                clients::yaml::typed(&class.control_plane_template()["spec"]["template"]["spec"])?;
            Names::of_class(name, class.control_plane_naming.as_deref(), &spec.unwrap_or_default())
        }
        None => Names::of_control_plane(name, &control_plane),
    };
    // --whole-namespace needs no name pattern, so an unsupported naming template is no error.
    let names = if options.whole_namespace { names.unwrap_or_else(|_| Names::usual(name)) } else { names? };
    Ok((scope(names, twins), namespace.or(cluster.metadata.namespace)))
}

fn job(options: &Options, account: &str) -> Value {
    let (timeout, job) = (format!("--timeout={TIMEOUT}"), format!("--job={account}"));
    let mut arguments = vec!["open-gate", options.name.as_str(), "--wait", &timeout, &job];
    arguments.extend(options.drains.delete_legacy_nodes.then_some("--delete-legacy-nodes"));
    arguments.extend(options.drains.drain_legacy_workers.then_some("--drain-legacy-workers"));
    arguments.extend(options.skip_check.is_some().then_some("--skip-check=stranded-pod"));
    let container = json!({
        "name": "etcd-handoff",
        "image": options.image.as_deref().unwrap_or(LOCAL_IMAGE),
        // The pod can read the CAs' keys, so it must not run a stranger's image of that name.
        "imagePullPolicy": if options.image.is_some() { "IfNotPresent" } else { "Never" },
        "args": arguments,
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}},
        "securityContext": {
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
    });
    json!({
        "backoffLimit": 20,
        "ttlSecondsAfterFinished": KEPT_SECONDS,
        "podFailurePolicy": {"rules": [
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
            {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [2, 3]}},
        ]},
        "template": {"spec": {
            "serviceAccountName": account,
            "restartPolicy": "Never",
            // `open-gate` is safe to kill at any point, so it needs no grace period.
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
        }},
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_cluster_has_a_job_of_its_own() {
        let long = "a".repeat(60);
        let jobs = ["a-b", "a.b", &format!("{long}1"), &format!("{long}2")].map(job_name);
        assert_eq!(jobs[0], "a-b-open-gate");
        assert!(jobs.iter().all(|job| job.len() <= LONGEST_NAME && !job.contains('.')), "{jobs:?}");
        assert_eq!(BTreeSet::from(jobs).len(), 4);
    }
}
