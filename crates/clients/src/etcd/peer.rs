//! Learns where the log of a member without a leader ends. etcd's client API tells only the commit index.
//!
//! Such a member keeps asking the others for their votes, and each request names its last entry. This reads the
//! requests that are meant for a voter that is down, from the peer port. It sends no Raft message.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::Request;
use http_body_util::BodyExt;
use kube::client::Body;
use prost::Message;

use super::{ClusterId, Credentials, LogPosition, Member, MemberId, endpoints_in};
use crate::https;

const VOTE: i32 = 5;
const PRE_VOTE: i32 = 17;
/// Any release that every etcd from 3.4 takes for a peer.
const VERSION: &str = "3.4.0";

#[derive(Message)]
struct RaftMessage {
    #[prost(int32, tag = "1")]
    kind: i32,
    #[prost(uint64, tag = "5")]
    log_term: u64,
    #[prost(uint64, tag = "6")]
    index: u64,
}

pub async fn last_position(
    (member, cluster): (&Member, ClusterId),
    absent_voter: MemberId,
    credentials: &Credentials,
    timeout: Duration,
) -> Result<LogPosition> {
    let peer = endpoints_in(&member.peer_urls).next().context("it has no peer URL")?;
    let request = Request::get(format!("{peer}/raft/stream/message/{absent_voter}"))
        .header("X-Server-From", absent_voter.to_string())
        .header("X-Raft-To", member.id.to_string())
        .header("X-Etcd-Cluster-ID", cluster.to_string())
        .header("X-Server-Version", VERSION)
        .header("X-Min-Cluster-Version", VERSION);
    https::within(timeout, async {
        let pool = https::pool(credentials.for_http(&peer)?, None, None, timeout)?;
        let mut stream = pool.request(request.body(Body::empty())?).await?;
        ensure!(stream.status().is_success(), "{peer} answers {}", stream.status());
        let mut pending = Vec::new();
        loop {
            pending.extend(
                stream.frame().await.context("the stream has ended")??.into_data().unwrap_or_default(),
            );
            // Each message follows its length.
            while let Some((length, rest)) = pending.split_first_chunk()
                && let Some(bytes) = rest.get(..usize::try_from(u64::from_be_bytes(*length))?)
            {
                let RaftMessage { kind, log_term, index } = RaftMessage::decode(bytes)?;
                if [VOTE, PRE_VOTE].contains(&kind) {
                    return Ok(LogPosition { term: log_term, index });
                }
                pending.drain(..length.len() + bytes.len());
            }
        }
    })
    .await
}
