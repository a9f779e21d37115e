//! Lets a service sleep until a key changes in etcd, so that it costs next to nothing in a hold of days.

use std::time::Duration;

use clients::etcd::{CALL_TIMEOUT, Connection, Endpoint};
use etcd_client::{WatchOptions, WatchStream};
use futures::FutureExt;

/// How soon an idle service notices what changes no key, such as an alarm or a dead API server.
pub const IDLE: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Changes(Option<(Endpoint, WatchStream)>);

impl Changes {
    /// Returns once a key under `prefix` may have changed since the last call, or else after `limit`.
    pub async fn wait(&mut self, etcd: &Connection, prefix: &str, limit: Duration) {
        let Some((_, watch)) = self.0.as_mut().filter(|(endpoint, _)| endpoint == etcd.endpoint()) else {
            let (mut client, options) = (etcd.client(), WatchOptions::new().with_prefix());
            let watch = etcd.within(CALL_TIMEOUT, client.watch(prefix, Some(options))).await;
            self.0 = watch.ok().map(|watch| (etcd.endpoint().clone(), watch));
            // Whatever changed before the watch began is for the caller to find, so this does not wait.
            return if self.0.is_none() {
                tokio::time::sleep(limit).await
            };
        };
        let mut answer = tokio::time::timeout(limit, watch.message()).await.ok();
        while let Some(Ok(Some(_))) = answer {
            answer = watch.message().now_or_never();
        }
        if answer.is_some() {
            self.0 = None;
            // A member that refuses every watch must not make the caller spin.
            tokio::time::sleep(limit / 10).await;
        }
    }
}
