//! Does each worker's kubelet use the shared endpoint? One that names a control plane is lost with it.

use std::collections::BTreeSet;

use planner::handoff::model::Check::SharedEndpoint;
use planner::text;

use super::findings::Findings;
use super::shared_endpoint::repoint_at;
use crate::handoff::cluster::legacy::{LegacyCluster, addresses_of};
use crate::handoff::cluster::{api, kubelets};

const MOST_NAMED: usize = 5;

/// `endpoint` is the shared one, as `HOST:PORT`.
pub async fn judge(legacy: &LegacyCluster, endpoint: &str, findings: &mut Findings) {
    if legacy.workers.is_empty() {
        return;
    }
    // Another check tells when no API server is in reach.
    let Ok(api) = api::first_ready(&legacy.objects.api_servers).await else { return };
    let workers: Vec<_> = legacy.workers.iter().map(|node| node.metadata.name.clone()).collect();
    let control_planes: Vec<_> = legacy.control_planes.iter().flat_map(addresses_of).collect();
    let tied = kubelets::tied_to_one_host(&api, &workers, &control_planes, Some(endpoint)).await;
    if !tied.is_empty() {
        findings.refuse(SharedEndpoint, describe(&tied), repoint_at(Some(endpoint)));
    }
}

fn describe(tied: &[(String, String)]) -> String {
    let names = text::first(tied.iter().map(|(worker, _)| worker), MOST_NAMED, ", ");
    let servers: BTreeSet<_> = tied.iter().map(|(_, server)| server).collect();
    format!(
        "the kubelet of {names} reaches the API at {}, which is a control plane itself and goes away with it",
        text::joined(servers, " or ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn five_workers_are_named_and_the_rest_counted() {
        let tied: Vec<_> = (1..=7).map(|it| (format!("w{it}"), format!("cp{}:6443", it % 2))).collect();
        assert!(
            describe(&tied)
                .contains("of w1, w2, w3, w4, w5, and 2 more reaches the API at cp0:6443 or cp1:6443,")
        );
        assert!(describe(&tied[..5]).contains("w4, w5 reaches"));
    }
}
