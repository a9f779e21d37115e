//! The admission policy that keeps the Job to its own Cluster. A Role cannot: it matches no name by pattern,
//! and says nothing about what an object that is created or patched may contain.

use planner::gate::twin::PLACE_LABEL;
use planner::text;
use serde_json::{Value, json};

use super::rights::{Grant, Scope};
use crate::capi::gate::job_rights::RBAC_GROUP;
use crate::capi::{CLUSTER_GROUP, CLUSTER_NAME_LABEL, CONTROL_PLANE_GROUP};

const API_VERSION: &str = "admissionregistration.k8s.io/v1";

/// The ValidatingAdmissionPolicy and its binding. A JSON string or list is also a CEL literal.
pub fn objects(scope: &Scope, namespace: Option<&str>, labels: &Value) -> [Value; 2] {
    // Both objects are cluster-scoped, so their name includes the Job's namespace.
    let name = text::joined([Some(scope.job.as_str()), namespace].into_iter().flatten(), ".");
    let metadata = json!({"name": name, "labels": labels});
    let account = format!(
        "request.userInfo.username == 'system:serviceaccount:' + {} + ':{}'",
        namespace.map_or("request.namespace".into(), |it| json!(it).to_string()),
        scope.job
    );
    let mut watched = vec![
        (RBAC_GROUP, vec!["roles".into(), "rolebindings".into()]),
        (CONTROL_PLANE_GROUP, vec!["kubeadmcontrolplanes".into()]),
    ];
    watched.extend(scope.twins.is_none().then(|| (CLUSTER_GROUP, vec!["machines".into()])));
    watched.extend(scope.twin_parts());
    let rule = |(group, resources): (&str, Vec<String>)| json!({"apiGroups": [group], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE", "DELETE"], "resources": resources});
    let spec = json!({
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": Value::from_iter(watched.into_iter().map(rule))},
        "matchConditions": [{"name": "by-the-job", "expression": account}],
        "variables": [{"name": "resource", "expression": "request.resource.resource"}],
        "validations": validations(scope),
    });
    let binding = json!({"policyName": name, "validationActions": ["Deny"]});
    [("ValidatingAdmissionPolicy", spec), ("ValidatingAdmissionPolicyBinding", binding)].map(
        |(kind, spec)| json!({"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec}),
    )
}

fn validations(scope: &Scope) -> Vec<Value> {
    let cluster = json!(scope.cluster.as_str());
    let check = |when: &str, must: &[&str], message: &str| {
        let expression = format!("!({when}) || ({})", must.join(" && "));
        json!({"expression": expression, "message": message, "reason": "Forbidden"})
    };
    let is_ours =
        |object: &str| format!("{object}.metadata.?labels['{CLUSTER_NAME_LABEL}'].orValue('') == {cluster}");
    let same = |field: &str| format!("object.{field} == oldObject.{field}");
    let grantable = text::joined(scope.grants().iter().map(allows), " || ");
    let creates = "request.operation == 'CREATE'";
    let names_its_parts = ["bootstrap.dataSecretName", "bootstrap.configRef.name", "infrastructureRef.name"]
        .map(|field| format!("object.spec.{field} == object.metadata.name"));
    let (control_plane, machines) =
        (json!(scope.names.control_plane.regex()), json!(scope.names.machines.regex()));
    vec![
        check(
            "variables.resource == 'roles'",
            &[&format!(
                "!has(object.rules) || object.rules == null || \
                 object.rules.all(r, has(r.resourceNames) && size(r.resourceNames) > 0 && ({grantable}))"
            )],
            "the Job may use only objects with the names that `generate job` expected; generate it again with --from",
        ),
        check(
            "variables.resource == 'rolebindings' && request.operation == 'UPDATE'",
            &[&same("?subjects")],
            "the Job may not pass its rights on",
        ),
        check(
            "variables.resource in ['machines', 'kubeadmcontrolplanes'] && request.operation == 'UPDATE'",
            &[&same("spec"), &same("metadata.?labels"), &same("metadata.?ownerReferences")],
            "the Job may change only annotations",
        ),
        check(
            &format!("variables.resource == 'machines' && !({creates})"),
            &[&is_ours("oldObject")],
            "the Job may change only its own Cluster's Machines",
        ),
        check(
            "request.operation == 'DELETE' && !(variables.resource in ['machines', 'secrets', 'rolebindings'])",
            &[&is_ours("oldObject"), &format!("oldObject.metadata.?labels['{PLACE_LABEL}'].hasValue()")],
            "the Job may discard only its own twins",
        ),
        check(
            creates,
            &[
                &is_ours("object"),
                &format!("object.metadata.name.matches({machines})"),
                &format!(
                    "object.metadata.?ownerReferences.orValue([]).all(o, o.kind == 'KubeadmConfig' ? \
                     o.name == object.metadata.name : o.kind == 'KubeadmControlPlane' && o.name.matches({control_plane}))"
                ),
            ],
            "the Job may create only twins of its own Cluster",
        ),
        check(
            &format!("variables.resource == 'secrets' && {creates}"),
            &["object.type == 'cluster.x-k8s.io/secret'"],
            "the Job may create no Secret but bootstrap data",
        ),
        // Without this check, the Job could pass any Secret to the bootstrap provider or to a machine.
        check(
            &format!("variables.resource == 'machines' && {creates}"),
            &[&format!("object.spec.clusterName == {cluster}"), &names_its_parts.join(" && ")],
            "a twin may refer only to its own Cluster and its own objects",
        ),
    ]
}

/// A CEL expression that is true if the RBAC rule `r` stays within this grant.
fn allows(grant: &Grant<'_>) -> String {
    let Grant { group, resources, verbs, names } = grant;
    format!(
        "r.apiGroups == {} && r.resources.all(x, x in {}) && r.verbs.all(x, x in {}) && r.resourceNames.all(x, x.matches({}))",
        json!([group]),
        json!(resources),
        json!(verbs),
        json!(names.regex())
    )
}
