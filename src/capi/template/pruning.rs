//! Keeps Argo CD and Flux from pruning a template's objects. Deleting the Cluster or its control plane would delete
//! the Machines, which hold the only copy of the cluster's data.

use planner::text;
use serde_json::{Value, json};

use super::tree::value_at;

const ARGO_CD: &str = "argocd.argoproj.io/sync-options";
const FLUX: &str = "kustomize.toolkit.fluxcd.io/prune";

pub fn prevent(object: &mut Value) {
    let options = value_at(object, &["metadata", "annotations", ARGO_CD]);
    let given = options.as_str().unwrap_or_default().split(',').map(str::trim);
    let others = given.filter(|option| !matches!(option.split('=').next(), Some("" | "Prune" | "Delete")));
    *options = json!(text::joined(others.chain(["Prune=false", "Delete=false"]), ","));
    *value_at(object, &["metadata", "annotations", FLUX]) = json!("disabled");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_options_and_annotations_stay() {
        let annotated = |annotations: Value| json!({"metadata": {"annotations": annotations}});
        let mut object = annotated(json!({"a": "b", ARGO_CD: "Prune=true, ServerSideApply=true"}));
        for _ in 0..2 {
            prevent(&mut object);
            let options = "ServerSideApply=true,Prune=false,Delete=false";
            assert_eq!(object, annotated(json!({"a": "b", ARGO_CD: options, FLUX: "disabled"})));
        }
    }
}
