//! How many requests each API server has turned down or failed.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use clients::kube::{Client, Resource};
use futures::future::join_all;
use planner::handoff::model::RequestCounts;

use super::TIMEOUT;
use crate::handoff::cluster::metrics::{self, Series};

/// An API server that does not answer is left out.
pub async fn count(
    servers: impl Iterator<Item = (SocketAddr, Client)>,
) -> BTreeMap<SocketAddr, RequestCounts> {
    let ask = async |(address, api): (SocketAddr, Client)| {
        let page = metrics::read(&api.with_timeout(TIMEOUT), &Resource::path("/metrics")).await.ok()?;
        Some((address, counts_in(&page)))
    };
    join_all(servers.map(ask)).await.into_iter().flatten().collect()
}

/// A request that fails authentication or authorization never reaches `apiserver_request_total`.
fn counts_in(page: &str) -> RequestCounts {
    let sum = |name, label, counts: fn(&str) -> bool| {
        let wanted = |series: &Series| series.label(label).is_some_and(counts);
        metrics::series(page, name).filter(wanted).map(|series| series.value).sum::<f64>() as u64
    };
    RequestCounts {
        started: metrics::series(page, "process_start_time_seconds").next().map(|series| series.value as u64),
        total: sum("authentication_attempts", "result", |_| true),
        unauthorized: sum("authentication_attempts", "result", |result| result != "success"),
        forbidden: sum("authorization_attempts_total", "result", |result| {
            ["denied", "no-opinion"].contains(&result)
        }) + sum("apiserver_request_total", "code", |code| code == "403"),
        server_errors: sum("apiserver_request_total", "code", |code| code.starts_with('5')),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_failure_is_counted_where_the_api_server_counts_it() {
        let page = r#"
apiserver_request_total{code="200",verb="GET"} 80
apiserver_request_total{code="403",verb="POST"} 1
apiserver_request_total{code="503",verb="GET"} 4
authentication_attempts{result="error"} 5
authentication_attempts{result="success"} 95
authorization_attempts_total{result="allowed"} 85
authorization_attempts_total{result="no-opinion"} 10
process_start_time_seconds 1.79884562318e+09
"#;
        let expected = RequestCounts {
            started: Some(1798845623),
            total: 100,
            unauthorized: 5,
            forbidden: 11,
            server_errors: 4,
        };
        assert_eq!(counts_in(page), expected);
    }
}
