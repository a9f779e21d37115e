//! Whether an API server encrypts a resource. Only its metrics tell.

use clients::kube::{Client, Resource};

use super::key::Evidence;
use super::rate_limit::RateLimiter;
use crate::handoff::cluster::metrics;

/// Counts the values that pass through the providers of an encryption config.
const METRIC: &str = "apiserver_storage_transformation_operations_total";
/// Any API server that has answered a request has this one.
const ALWAYS_THERE: &str = "apiserver_request_total";

/// The resource must have been listed, so that the server has read its values.
pub async fn encryption_of(client: &Client, limiter: &RateLimiter, resource: &str) -> Evidence {
    match limiter.send(async || metrics::read(client, &Resource::path("/metrics")).await).await {
        Ok(page) => shown_by(&page, resource),
        Err(error) => Evidence::Unknown(format!("cannot read the API server's metrics ({error:#})")),
    }
}

fn shown_by(page: &str, resource: &str) -> Evidence {
    let series = || metrics::series(page, METRIC);
    if series().any(|it| it.label("resource") == Some(resource)) {
        Evidence::Encrypted
    } else if series().any(|it| it.label("resource").is_none()) {
        Evidence::Unknown("the API server encrypts, and is too old to tell which resources".into())
    } else if metrics::series(page, ALWAYS_THERE).next().is_none() {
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
        let with = |labels: &str| format!("{ALWAYS_THERE} 1\n{METRIC}{{{labels}status=\"OK\"}} 1\n");
        assert_eq!(shown_by(&with("resource=\"secrets\","), "secrets"), Evidence::Encrypted);
        assert_eq!(shown_by(&with("resource=\"secrets.a.io\","), "secrets"), Evidence::Unencrypted);
        assert!(matches!(shown_by(&with(""), "pods"), Evidence::Unknown(_)));
        assert!(matches!(shown_by("<html>", "pods"), Evidence::Unknown(_)));
    }
}
