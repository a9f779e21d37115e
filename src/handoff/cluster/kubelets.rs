//! Finds the workers whose kubelet reaches the API at one control plane's own address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use clients::kube::{Client, Resource};
use clients::network;
use futures::future::join_all;
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::metrics;

const MOST_ASKED: usize = 300;
/// Each answer may be a megabyte.
const AT_ONCE: usize = 24;
/// Short, so that a few dead Nodes do not use up the time of the others.
const KUBELET_TIMEOUT: Duration = Duration::from_millis(1500);
const ASKING_TIME: Duration = Duration::from_millis(2500);
/// The rest is for resolving names.
const TOTAL_TIME: Duration = Duration::from_secs(3);
const HTTPS_PORT: u16 = 443;

/// A host and a port.
type Server = (String, u16);

/// Each such worker's name, in order, with its server as `HOST:PORT`. `endpoint` is the shared one.
/// A large cluster is only sampled, and a kubelet that does not answer in time is left out.
pub async fn tied_to_one_host(
    api: &Client,
    workers: &[String],
    control_planes: &[IpAddr],
    endpoint: Option<&str>,
) -> Vec<(String, String)> {
    let (api, started) = (api.clone().with_timeout(KUBELET_TIMEOUT), Instant::now());
    let questions: Vec<_> = sample(workers).map(|worker| server_of(&api, worker)).collect();
    let answers = stream::iter(questions).buffer_unordered(AT_ONCE);
    let answers: Vec<_> = answers.take_until(sleep_until(started + ASKING_TIME)).collect().await;
    let in_use: BTreeMap<_, _> = answers.into_iter().flatten().collect();

    let servers: BTreeSet<_> = in_use.values().collect();
    let verdicts = servers.into_iter().map(|server| async move {
        let verdict = timeout_at(started + TOTAL_TIME, is_one_host(server, control_planes, endpoint));
        (verdict.await == Ok(true)).then_some(server)
    });
    let doomed: Vec<_> = join_all(verdicts).await.into_iter().flatten().collect();
    let tied = in_use.iter().filter(|(_, server)| doomed.contains(server));
    tied.map(|(worker, server)| (worker.to_string(), network::authority(server))).collect()
}

/// Spread evenly, since the Nodes of one pool have similar names and were set up alike.
fn sample(workers: &[String]) -> impl Iterator<Item = &str> {
    let size = workers.len().min(MOST_ASKED);
    (0..size).map(move |index| workers[index * workers.len() / size].as_str())
}

async fn server_of<'a>(api: &Client, worker: &'a str) -> Option<(&'a str, Server)> {
    let address = Resource::new("v1", "nodes").named(worker).named("proxy").named("metrics");
    Some((worker, busiest_server(&metrics::read(api, &address).await.ok()?)?))
}

/// A kubelet may also count a few requests to another server, such as that of its bootstrap kubeconfig.
fn busiest_server(page: &str) -> Option<Server> {
    let mut requests = BTreeMap::<Server, f64>::new();
    for series in metrics::series(page, "rest_client_requests_total") {
        if let Some(server) = series.label("host").and_then(|host| network::host_and_port(host, HTTPS_PORT)) {
            *requests.entry(server).or_default() += series.value;
        }
    }
    requests.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(server, _)| server)
}

async fn is_one_host(server: &Server, control_planes: &[IpAddr], endpoint: Option<&str>) -> bool {
    if endpoint.and_then(|endpoint| network::host_and_port(endpoint, HTTPS_PORT)).as_ref() == Some(server) {
        return false;
    }
    let addresses = network::resolve(&server.0).await.unwrap_or_default();
    // A proxy on the worker's loopback tells nothing about where it leads.
    !addresses.is_empty() && addresses.iter().all(|ip| !ip.is_loopback() && control_planes.contains(ip))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KUBELET_METRICS: &str = r#"
rest_client_request_duration_seconds_count{host="api.example.com:6443",verb="GET"} 90000
# HELP rest_client_requests_total [ALPHA] Number of HTTP requests, partitioned by status code, method, and host.
# TYPE rest_client_requests_total counter
rest_client_requests_total{code="200",host="10.77.0.3:6443",method="GET"} 31
rest_client_requests_total{code="200",host="10.77.0.3:6443",method="PATCH"} 12
rest_client_requests_total{code="200",host="10.77.0.3:6443",method="PUT"} 38
rest_client_requests_total{code="200",host="api.example.com:6443",method="GET"} 40
rest_client_requests_total{code="201",host="api.example.com:6443",method="POST"} 1
rest_client_requests_total{code="<error>",host="10.77.0.3:6443",method="GET"} 2
"#;

    #[test]
    fn the_server_with_the_most_requests_of_all_kinds_is_the_one_in_use() {
        let with = |host: &str| {
            let server = busiest_server(&KUBELET_METRICS.replace("10.77.0.3:6443", host));
            network::authority(&server.unwrap())
        };
        assert_eq!(with("10.77.0.3:6443"), "10.77.0.3:6443");
        assert_eq!(with("[fd77::3]:6443"), "[fd77::3]:6443");
        assert_eq!(with("Legacy-1"), "legacy-1:443");
        assert_eq!(busiest_server("<html>"), None);
    }

    #[tokio::test]
    async fn only_a_control_planes_own_address_ties() {
        let control_planes = ["10.77.0.3", "10.77.0.4", "fd77::3", "127.0.0.1"].map(|it| it.parse().unwrap());
        for (server, endpoint, is_tied) in [
            ("10.77.0.3:6443", Some("10.77.0.2:6443"), true),
            ("[fd77::3]:6443", None, true),
            ("10.77.0.4:6443", Some("10.77.0.4:8443"), true),
            ("10.77.0.4:8443", Some("10.77.0.4:8443"), false),
            ("10.77.0.9:6443", Some("10.77.0.2:6443"), false),
            ("127.0.0.1:6443", None, false),
            ("localhost:6443", None, false),
        ] {
            let parsed = network::host_and_port(server, HTTPS_PORT).unwrap();
            assert_eq!(is_one_host(&parsed, &control_planes, endpoint).await, is_tied, "{server}");
        }
    }

    #[test]
    fn a_large_cluster_is_sampled_from_end_to_end() {
        let workers: Vec<_> = (0..900).map(|number| number.to_string()).collect();
        assert!(sample(&workers).eq(workers.iter().step_by(3)));
        assert!(sample(&workers[..7]).eq(&workers[..7]));
        assert_eq!(sample(&[]).count(), 0);
    }
}
