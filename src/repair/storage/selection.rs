//! Which resources a run migrates.

use clients::kube::discovery::{ApiResource, Discovery};
use planner::refusal::{Refusal, Refused};
use planner::text;

use super::StorageReason;

/// The resources of these names, or with no names each stored resource.
pub fn select(discovery: &Discovery, names: &[String]) -> Result<Vec<ApiResource>, Refused> {
    if names.is_empty() {
        return Ok(distinct(discovery.listable().filter(|resource| can_be_rewritten(resource))));
    }
    let (mut resources, mut refusals) = (Vec::new(), Vec::new());
    for name in names {
        match find(discovery.resources(), &discovery.failures, name) {
            Ok(resource) if resources.contains(&resource) => {}
            Ok(resource) => resources.push(resource),
            Err(refusal) => refusals.push(refusal),
        }
    }
    Refused::unless_empty(refusals).map(|()| resources)
}

fn find(served: &[ApiResource], failures: &[String], name: &str) -> Result<ApiResource, Refusal> {
    let called = || served.iter().filter(|resource| resource.is_called(name));
    // "pods" means the core group's, whatever other groups have.
    let core = called().find(|resource| resource.group.is_empty());
    let found = core.map_or_else(|| distinct(called()), |resource| vec![resource.clone()]);
    match &found[..] {
        [] => {
            let silent = failures.iter().map(|failure| format!("; it may be behind {failure}"));
            Err(Refusal::new(
                StorageReason::UnknownResource,
                format!("the API server serves no resource called {name:?}{}", text::joined(silent, "")),
                "take a name from `kubectl api-resources`",
            ))
        }
        [resource] if can_be_rewritten(resource) => Ok(resource.clone()),
        [resource] => Err(Refusal::new(
            StorageReason::UnknownResource,
            format!("{resource} cannot be listed and patched, so nothing is stored for it"),
            "leave it out",
        )),
        several => Err(Refusal::new(
            StorageReason::AmbiguousResource,
            format!("{name:?} may mean {}", text::joined(several, " or ")),
            "write the name with its group",
        )),
    }
}

fn can_be_rewritten(resource: &ApiResource) -> bool {
    resource.allows("list") && resource.allows("patch")
}

/// Each stored resource once: Events are served by two groups.
fn distinct<'a>(resources: impl Iterator<Item = &'a ApiResource>) -> Vec<ApiResource> {
    let mut seen = std::collections::HashSet::new();
    resources
        .filter(|resource| resource.storage_version_hash.as_ref().is_none_or(|hash| seen.insert(hash)))
        .cloned()
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn finds_resources_by_kubectls_names_and_never_guesses() {
        let resource = |group, plural, kind: &str| {
            let entry =
                json!({"name": plural, "kind": kind, "shortNames": ["short"], "verbs": ["list", "patch"]});
            ApiResource::from_entry(group, "v1", clients::kube::read(&entry).unwrap()).unwrap()
        };
        let served = [
            resource("", "services", "Service"),
            resource("serving.knative.dev", "services", "Service"),
            resource("a.io", "clusters", "Cluster"),
            resource("b.io", "clusters", "Cluster"),
        ];
        let find = |name| {
            find(&served, &[], name).map_or_else(|refusal| refusal.name().into(), |found| found.to_string())
        };
        assert_eq!(find("Service"), "services");
        assert_eq!(find("services.serving.knative.dev"), "services.serving.knative.dev");
        assert_eq!(find("short.v1beta1.b.io"), "clusters.b.io");
        assert_eq!(find("clusters"), "ambiguous-resource");
        assert_eq!(find("services.knative.dev"), "unknown-resource");
    }
}
