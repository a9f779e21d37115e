//! Pauses this node's API server while etcd's leadership moves.
//!
//! A leader that is handing over drops the writes that followers forward, and tells nobody. Their
//! clients wait 7 s for an error. A write that is held back for a moment instead goes through.

use std::net::SocketAddr;
use std::time::Duration;

use clients::crash_point;
use clients::etcd::{Connection, Error, MemberId};
use clients::progress::poll_while;

use super::failsafe::{Action, Failsafe, Options};

/// The longest pause, whatever etcd does. The election can take five round trips to begin: two for a read that is
/// under way, two for ours, and one for the request. That allows 150 ms for each.
const LIMIT: Duration = Duration::from_secs(1);
/// The time for this node's member to receive what the API server has already sent.
pub const SETTLE: Duration = Duration::from_millis(10);
pub const POLL_EVERY: Duration = Duration::from_millis(5);

pub struct Pause<'a> {
    own: &'a Connection,
    term: u64,
    _failsafe: Option<Failsafe>,
}

impl<'a> Pause<'a> {
    /// `own` is the member that `api_server` uses.
    pub async fn begin(own: &'a Connection, api_server: Option<SocketAddr>) -> Result<Self, Error> {
        let term = own.status().await?.term;
        let _failsafe = api_server
            .and_then(|api_server| Options { action: Action::Pause, api_server, limit: LIMIT }.begin());
        crash_point::after("pause-api-server");
        Ok(Self { own, term, _failsafe })
    }

    /// Ends the pause when the election begins. From then on, the member queues new writes until there is a
    /// leader.
    pub async fn until_the_election(self) {
        let is_same_term = || async { self.own.status().await.is_ok_and(|status| status.term == self.term) };
        poll_while(LIMIT, POLL_EVERY, is_same_term).await;
    }
}

/// Moves leadership to this node's member, the successor, with `api_server` paused.
pub async fn move_leader(
    leader: &Connection,
    (successor, successor_id): (&Connection, MemberId),
    api_server: SocketAddr,
) -> Result<(), Error> {
    let pause = Pause::begin(successor, Some(api_server)).await?;
    let flush = async {
        tokio::time::sleep(SETTLE).await;
        // This read follows the forwarded writes to the leader.
        successor.current_revision().await.map(drop)
    };
    tokio::join!(transfer(leader, (successor, successor_id), flush), pause.until_the_election()).0
}

/// Moves leadership once `ready`, and returns as soon as the successor can act as the leader.
pub async fn transfer(
    leader: &Connection,
    (successor, successor_id): (&Connection, MemberId),
    ready: impl Future<Output = Result<(), Error>>,
) -> Result<(), Error> {
    let request = async {
        ready.await?;
        leader.move_leader(successor_id).await
    };
    // The old leader answers only at its next heartbeat.
    let successor_leads = async {
        while successor.status().await?.leader != Some(successor_id) {
            tokio::time::sleep(POLL_EVERY).await;
        }
        // Until it has applied an entry of its own term, it would ignore a removal.
        successor.current_revision().await
    };
    tokio::select! {
        answer = request => answer,
        Ok(_) = successor_leads => Ok(()),
    }
}
