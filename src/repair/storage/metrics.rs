//! Whether an API server encrypts a resource. Only its metrics tell.

use anyhow::Result;
use clients::kube::{Client, Request, Resource};

use super::key::Evidence;
use super::rate_limit::RateLimiter;

/// Counts the values that pass through the providers of an encryption config.
const METRIC: &str = "apiserver_storage_transformation_operations_total{";
/// Any API server that has answered a request has this one.
const ALWAYS_THERE: &str = "apiserver_request_total{";

/// The resource must have been listed, so that the server has read its values.
pub async fn encryption_of(client: &Client, limiter: &RateLimiter, resource: &str) -> Evidence {
    let read = async || -> Result<String> {
        let page = client.send(Request::get(&Resource::path("/metrics"))).await?;
        Ok(String::from_utf8_lossy(&page).into_owned())
    };
    match limiter.send(read).await {
        Ok(metrics) => shown_by(&metrics, resource),
        Err(error) => Evidence::Unknown(format!("cannot read the API server's metrics ({error:#})")),
    }
}

fn shown_by(metrics: &str, resource: &str) -> Evidence {
    let label = format!("resource=\"{resource}\"");
    let series = || metrics.lines().filter_map(|line| line.strip_prefix(METRIC));
    if series().any(|labels| labels.contains(&label)) {
        Evidence::Encrypted
    } else if series().any(|labels| !labels.contains("resource=\"")) {
        Evidence::Unknown("the API server encrypts, and is too old to tell which resources".into())
    } else if !metrics.contains(ALWAYS_THERE) {
        Evidence::Unknown("what is served at /metrics is not an API server's".into())
    } else {
        Evidence::Unencrypted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metrics_that_name_no_resource_clear_none() {
        let with = |labels: &str| format!("{ALWAYS_THERE}}} 1\n{METRIC}{labels}status=\"OK\"}} 1\n");
        assert_eq!(shown_by(&with("resource=\"secrets\","), "secrets"), Evidence::Encrypted);
        assert_eq!(shown_by(&with("resource=\"secrets.a.io\","), "secrets"), Evidence::Unencrypted);
        assert!(matches!(shown_by(&with(""), "pods"), Evidence::Unknown(_)));
        assert!(matches!(shown_by("<html>", "pods"), Evidence::Unknown(_)));
    }
}
