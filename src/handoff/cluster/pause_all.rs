//! Pauses every new API server while etcd's leadership moves, as [`pause`] does for one.
//!
//! The driver writes a key. Each machine's guardian watches it, pauses its own API server, and answers with a key
//! of its own. That answer follows the writes that the API server has forwarded, so none is left to be dropped.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use clients::crash_point;
use clients::etcd::{CALL_TIMEOUT, Connection, MemberId};
use clients::progress::poll_while;
use etcd_client::{EventType, GetOptions, PutOptions};

use crate::node::pause::{self, Pause};

const REQUEST: &str = "/etcd-handoff/pause";
const ANSWERS: &str = "/etcd-handoff/paused/";
/// The request and the answers share a lease, so they are deleted even if the driver dies.
const LEASE_SECONDS: i64 = 5;
/// Short, since the API servers that have answered are paused meanwhile, and resume after a second.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

/// Requests the pause, waits for so many `guardians` to answer, and moves leadership.
pub async fn move_leader(
    leader: &Connection,
    (successor, successor_id): (&Connection, MemberId),
    guardians: usize,
) -> Result<()> {
    let lease = leader.within(CALL_TIMEOUT, leader.client().lease_grant(LEASE_SECONDS, None)).await?.id();
    put(leader, REQUEST, lease).await?;
    crash_point::after("request-pause");
    let lacks_an_answer = || async {
        let answers = leader.range(ANSWERS, GetOptions::new().with_prefix().with_count_only()).await;
        answers.is_ok_and(|answers| answers.count() < guardians as i64)
    };
    if !poll_while(ANSWER_TIMEOUT, pause::POLL_EVERY, lacks_an_answer).await {
        tracing::info!("not every new API server is paused, so a write on its way may time out");
    }
    let moved = pause::transfer(leader, (successor, successor_id), async { Ok(()) }).await;
    let _ = successor.within(CALL_TIMEOUT, successor.client().lease_revoke(lease)).await;
    Ok(moved?)
}

/// Pauses `api_server` for each request, and answers through this machine's `own` member, until the watch breaks.
pub async fn answer_requests(
    own: &Connection,
    name: &str,
    api_server: impl Fn() -> Option<SocketAddr>,
) -> Result<()> {
    let mut requests = own.within(CALL_TIMEOUT, own.client().watch(REQUEST, None)).await?;
    loop {
        let response = requests.message().await?.context("the watch has ended")?;
        for event in response.events().iter().filter(|event| event.event_type() == EventType::Put) {
            let pause = Pause::begin(own, api_server()).await?;
            let answer = async {
                tokio::time::sleep(pause::SETTLE).await;
                put(own, &format!("{ANSWERS}{name}"), event.kv().map_or(0, |request| request.lease())).await
            };
            tokio::join!(answer, pause.until_the_election()).0?;
            tracing::info!("this node's API server was paused while leadership moved");
        }
    }
}

async fn put(etcd: &Connection, key: &str, lease: i64) -> Result<()> {
    etcd.within(CALL_TIMEOUT, etcd.client().put(key, "", Some(PutOptions::new().with_lease(lease)))).await?;
    Ok(())
}
