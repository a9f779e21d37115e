//! Warns of an untested release of Cluster API. The gate and the twins rest on behaviour that no contract promises.

use std::collections::BTreeSet;
use std::time::Duration;

use clients::kube::Resource;
use k8s_openapi::api::apps::v1::Deployment;
use planner::text;

use super::retrying::RetryingClient;
use crate::capi::legacy::etcd::split_image;
use crate::output::report::Report;

/// The minor releases of 1.x under which a move has been run.
const TESTED: [u64; 3] = [8, 12, 14];
/// clusterctl, the operator and the Helm charts all keep this label of the providers' manifests.
const MANAGERS: &str = "cluster.x-k8s.io/provider in (cluster-api,bootstrap-kubeadm,control-plane-kubeadm)";
const TIMEOUT: Duration = Duration::from_secs(5);

/// Does nothing for a user who may not list Deployments, such as the Job.
pub async fn warn_if_untested(client: &RetryingClient, report: &Report) {
    let (all, query) = (Resource::new("apps/v1", "deployments"), [("labelSelector", MANAGERS)]);
    match tokio::time::timeout(TIMEOUT, client.list(&all, &query)).await {
        Ok(Ok(managers)) => warning(&managers).into_iter().for_each(|warning| report.warn(warning)),
        failure => tracing::debug!("cannot read the release of Cluster API: {failure:?}"),
    }
}

fn warning(managers: &[Deployment]) -> Option<String> {
    let containers = managers
        .iter()
        .filter_map(|it| it.spec.as_ref()?.template.spec.as_ref())
        .flat_map(|pod| &pod.containers);
    let releases =
        containers.filter(|it| it.name == "manager").filter_map(|it| release_of(it.image.as_ref()?));
    let untested: BTreeSet<_> = releases.filter(|it| it.major != 1 || !TESTED.contains(&it.minor)).collect();
    (!untested.is_empty()).then(|| {
        format!(
            "etcd-handoff has not been run with Cluster API {}, only with {}; rehearse the move on a test cluster, \
             and use --hold",
            text::list(untested),
            text::list(TESTED.map(|minor| format!("1.{minor}"))),
        )
    })
}

fn release_of(image: &str) -> Option<semver::Version> {
    split_image(image).1?.trim_start_matches('v').parse().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn warning_for(image: &str) -> Option<String> {
        let containers =
            json!([{"name": "proxy", "image": "proxy:v0.8.0"}, {"name": "manager", "image": image}]);
        warning(&[serde_json::from_value(
            json!({"spec": {"template": {"spec": {"containers": containers}}}}),
        )
        .unwrap()])
    }

    #[test]
    fn only_a_known_and_untested_release_is_warned_of() {
        for quiet in
            ["mirror:5000/capi:v1.14.9", "capi:v1.8.0@sha256:00", "mirror:5000/capi", "capi@sha256:00"]
        {
            assert_eq!(warning_for(quiet), None, "{quiet}");
        }
        for (image, release) in [("capi:v1.15.0-rc.1@sha256:00", "1.15.0-rc.1"), ("capi:v2.8.0", "2.8.0")] {
            assert!(warning_for(image).unwrap().contains(&format!("Cluster API {release}, only with 1.8")));
        }
    }
}
