//! `generate job`: a Job that runs `open-gate --wait` in the management cluster, with just the rights that it needs.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use super::gate::twin::blueprint::machine_kind;
use super::gate::twin::workshop::BOOTSTRAP_GROUP;
use super::template::{hooks, source};
use super::{CLUSTER_GROUP, CONTROL_PLANE_GROUP, ClusterName, SecretPurpose};
use crate::kube::name_of;
use crate::report::{Outcome, Report, UsageError};
use crate::yaml::Document;

/// As `image/job.Dockerfile` tags it. No registry has it.
const LOCAL_IMAGE: &str = "etcd-handoff/job";
const INFRASTRUCTURE_GROUP: &str = "infrastructure.cluster.x-k8s.io";
/// How the kinds of the common providers begin.
const PROVIDERS: [&str; 14] = [
    "AWS",
    "Azure",
    "CloudStack",
    "Dev",
    "Docker",
    "GCP",
    "HCloud",
    "Kubevirt",
    "Metal3",
    "Nutanix",
    "OpenStack",
    "Proxmox",
    "Tinkerbell",
    "VSphere",
];
/// A hold may last for as long as a review does.
const TIMEOUT: &str = "30d";
const NAME_END: &str = "-open-gate";
/// A Job's name is also a label's value.
const LONGEST_NAME: usize = 63;

pub struct Options {
    pub name: ClusterName,
    pub namespace: Option<String>,
    pub image: Option<String>,
    pub from: Option<PathBuf>,
    pub infrastructure: Option<String>,
    /// For `open-gate`.
    pub flags: Vec<&'static str>,
}

/// What the rights can be narrowed to.
struct Scope {
    namespace: Option<String>,
    control_plane: Option<String>,
    /// The group and the kinds of the provider's machines, if `open-gate` is to make twins.
    twins: Option<(String, Vec<String>)>,
}

pub fn run(options: &Options, report: &Report) -> Result<Outcome> {
    let scope = scope_of(options, report)?;
    if options.image.is_none() {
        report.warn(format!(
            "without --image the Job runs {LOCAL_IMAGE} and never pulls it, so the management cluster's nodes must have it"
        ));
    }
    let start = options.name.as_str().chars().take(LONGEST_NAME - NAME_END.len()).collect::<String>();
    let name = start.trim_end_matches(['.', '-']).replace('.', "-") + NAME_END;
    let mut metadata = json!({"name": name, "labels": {"app.kubernetes.io/name": "etcd-handoff"}});
    // Without a namespace, a subject is in that of its binding.
    let mut subject = json!({"kind": "ServiceAccount", "name": name});
    if let Some(namespace) = &scope.namespace {
        (metadata["namespace"], subject["namespace"]) = (json!(namespace), json!(namespace));
    }
    let rbac = "rbac.authorization.k8s.io";
    let objects = [
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}),
        json!({"apiVersion": format!("{rbac}/v1"), "kind": "Role", "metadata": metadata, "rules": rules(&options.name, &scope)}),
        json!({
            "apiVersion": format!("{rbac}/v1"),
            "kind": "RoleBinding",
            "metadata": metadata,
            "roleRef": {"apiGroup": rbac, "kind": "Role", "name": name},
            "subjects": [subject],
        }),
        json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": job(options, &name)}),
    ];
    Ok(super::print(&objects.map(Document::new), report))
}

fn scope_of(options: &Options, report: &Report) -> Result<Scope> {
    let namespace = options.namespace.clone();
    let Some(path) = &options.from else {
        let providers = options.infrastructure.as_deref().map_or(PROVIDERS.to_vec(), |given| vec![given]);
        if options.infrastructure.is_none() {
            report.warn("the Role covers the common providers' machines; narrow it to yours with --from or --infrastructure");
        }
        let kinds = providers.iter().map(|provider| format!("{provider}Machine")).collect();
        return Ok(Scope {
            namespace,
            control_plane: None,
            twins: Some((INFRASTRUCTURE_GROUP.into(), kinds)),
        });
    };
    let documents = source::to_judge(path, None)?;
    let (cluster, control_plane) = documents.pair();
    if name_of(cluster) != options.name.as_str() {
        let shown = source::shown(path);
        return Err(UsageError(format!(
            "the Cluster in {shown} is {:?}, not {}",
            name_of(cluster),
            options.name
        ))
        .into());
    }
    let reference = documents.machine_template_reference();
    let group = reference["apiGroup"]
        .as_str()
        .or(reference["apiVersion"].as_str().and_then(|it| it.split('/').next()));
    let kind = machine_kind(reference["kind"].as_str().unwrap_or_default());
    let config_spec = &control_plane["spec"]["kubeadmConfigSpec"];
    // A hook that is hidden in a script may ask for any number.
    let has_twins = hooks::size_asked_for(config_spec).is_several()
        || hooks::prekubeadm_arguments(config_spec).is_empty();
    Ok(Scope {
        namespace: namespace.or(cluster["metadata"]["namespace"].as_str().map(Into::into)),
        // The topology controller makes up a name.
        control_plane: documents.class().is_none().then(|| name_of(control_plane).into()),
        twins: has_twins.then(|| (group.unwrap_or(INFRASTRUCTURE_GROUP).into(), vec![kind.into()])),
    })
}

fn rules(cluster: &ClusterName, scope: &Scope) -> Vec<Value> {
    let rule = |group: &str, resources: Value, names: &[String], verbs: &[&str]| {
        let mut rule = json!({"apiGroups": [group], "resources": resources, "verbs": verbs});
        if !names.is_empty() {
            rule["resourceNames"] = json!(names);
        }
        rule
    };
    let (secrets, gate) = (json!(["secrets"]), cluster.secret(SecretPurpose::Kubeconfig));
    let control_plane = scope.control_plane.as_slice();
    let mut rules = vec![
        rule(CLUSTER_GROUP, json!(["clusters"]), &[cluster.to_string()], &["get"]),
        rule(CONTROL_PLANE_GROUP, json!(["kubeadmcontrolplanes"]), control_plane, &["get", "patch"]),
        rule(CLUSTER_GROUP, json!(["machines"]), &[], &["get", "list", "patch", "delete"]),
        rule(
            "",
            secrets.clone(),
            &[SecretPurpose::Ca, SecretPurpose::Etcd].map(|it| cluster.secret(it)),
            &["get"],
        ),
        rule("", secrets.clone(), &[gate], &["get", "delete"]),
        rule("", json!(["events"]), &[], &["create"]),
    ];
    if let Some((group, kinds)) = &scope.twins {
        let plurals = |end: &str| json!(Vec::from_iter(kinds.iter().map(|kind| kind.to_lowercase() + end)));
        rules.extend([
            rule(CLUSTER_GROUP, json!(["machines"]), &[], &["create"]),
            // A twin copies the first Machine's bootstrap data, whose name is not known yet.
            rule("", secrets, &[], &["get", "create"]),
            rule(BOOTSTRAP_GROUP, json!(["kubeadmconfigs"]), &[], &["list", "create", "delete"]),
            rule(group, plurals("templates"), &[], &["get"]),
            rule(group, plurals("s"), &[], &["get", "create", "delete"]),
            // For owner references, where OwnerReferencesPermissionEnforcement is on.
            rule(CONTROL_PLANE_GROUP, json!(["kubeadmcontrolplanes/finalizers"]), control_plane, &["update"]),
            rule(BOOTSTRAP_GROUP, json!(["kubeadmconfigs/finalizers"]), &[], &["update"]),
        ]);
    }
    rules
}

fn job(options: &Options, account: &str) -> Value {
    let timeout = format!("--timeout={TIMEOUT}");
    let arguments =
        [&["open-gate", options.name.as_str(), "--wait", &timeout], options.flags.as_slice()].concat();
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
        "podFailurePolicy": {"rules": [
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
            {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [2, 3]}},
        ]},
        "template": {"spec": {
            "serviceAccountName": account,
            "restartPolicy": "Never",
            // It may be killed at any point, so there is nothing to wait for.
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
        }},
    })
}
