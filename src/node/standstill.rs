//! Holds this node's API server still for the moment in which etcd's leadership moves here.
//!
//! A leader that is handing over drops the writes that followers forward, and tells nobody. Their
//! clients wait 7 s for an error. A write that is held back for a moment instead goes through.

use std::net::SocketAddr;
use std::time::Duration;

use super::failsafe::{Hindrance, Order};
use crate::crash_point;
use crate::etcd::{Connection, Error, MemberId};

/// After it the API server goes on, whatever etcd does. The election can take five round trips to begin:
/// two for a read that is under way, two for ours, and one for the request. That allows 150 ms for each.
const LIMIT: Duration = Duration::from_secs(1);
/// For the heir to take in what the API server has already sent.
const SETTLE: Duration = Duration::from_millis(10);
const POLL_EVERY: Duration = Duration::from_millis(5);

pub async fn move_leader(
    leader: &Connection,
    (heir, heir_id): (&Connection, MemberId),
    api_server: SocketAddr,
) -> Result<(), Error> {
    let term = heir.status().await?.term;
    let standstill = Order { hindrance: Hindrance::Pause, api_server, limit: LIMIT }.begin();
    crash_point::after("pause-api-server");
    let transfer = async {
        tokio::time::sleep(SETTLE).await;
        // This read follows the forwarded writes to the leader.
        heir.current_revision().await?;
        leader.move_leader(heir_id).await
    };
    // Once the heir stands for election, it keeps new writes until there is a leader.
    let election = async {
        while heir.status().await.is_ok_and(|status| status.term == term) {
            tokio::time::sleep(POLL_EVERY).await;
        }
    };
    let release = async move {
        let _ = tokio::time::timeout(LIMIT, election).await;
        drop(standstill);
    };
    // The old leader answers only at its next heartbeat.
    let heir_leads = async {
        while heir.status().await?.leader != Some(heir_id) {
            tokio::time::sleep(POLL_EVERY).await;
        }
        // Until it has applied an entry of its own term, it would ignore a removal.
        heir.current_revision().await
    };
    let outcome = async {
        tokio::select! {
            answer = transfer => answer,
            Ok(_) = heir_leads => Ok(()),
        }
    };
    tokio::join!(outcome, release).0
}
