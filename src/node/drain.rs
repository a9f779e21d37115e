//! Turns new clients away from this node's API server, so that it can stop without failing a request.
//!
//! An API server that stops fails each client that has connected but not yet sent its request. A load balancer
//! cannot retry that request, but it does retry a refused connection on another server. The kernel refuses
//! connections once the listening socket is bound to the loopback device, and that ends with the socket.
//!
//! It also fails an HTTP/1.1 request that crosses the closing of a kept connection. A client that waits for an answer
//! sends no request, so answers are held back for a moment, and reach their clients together with the closing.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use clients::crash_point;
use clients::kubeadm::Component;
use clients::kubeadm::flags::{self, parse_flags};
use clients::progress::poll_while;

use super::api_server::{self, is_listening};
use super::failsafe::{Action, Options};
use super::manifests;

/// The time for a client 100 ms away to finish its handshake and send its request.
const FIRST_REQUESTS: Duration = Duration::from_millis(250);
/// A client that sends more often than this is waiting for an answer by the time the API server is told to stop.
const HOLD_BEFORE: Duration = Duration::from_millis(50);
/// By then a kubelet that is not busy has acted, and the API server has closed its idle connections.
const LONGEST_HOLD: Duration = Duration::from_millis(180);
/// A running kubelet acts on a moved manifest well within this.
const KUBELET_ACTS: Duration = Duration::from_secs(3);
const SLOW_KUBELET_ACTS: Duration = Duration::from_secs(10);
const POLL_EVERY: Duration = Duration::from_millis(50);
/// The longest that clients are turned away, even if this process is suspended.
const LIMIT: Duration = Duration::from_secs(4);

/// Turns clients away, calls `first` and then `stop`, and admits them again if the API server does not stop after all.
pub async fn before(
    api_server: SocketAddr,
    first: impl FnOnce() -> Result<()>,
    stop: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let options = Options { action: Action::RefuseClients, api_server, limit: LIMIT };
    let Some(_refusing) = (!drains_itself(api_server)).then(|| options.begin()).flatten() else {
        return first().and_then(|()| stop());
    };
    crash_point::after("turn-clients-away");
    tokio::time::sleep(FIRST_REQUESTS).await;
    first()?;
    // kube-vip stops too, and an answer cannot follow an address that has left.
    let hold = Options { action: Action::HoldAnswers, api_server, limit: LONGEST_HOLD };
    let holding = (!manifests::in_service(Component::KubeVip)?).then(|| hold.begin()).flatten();
    if holding.is_some() {
        tokio::time::sleep(HOLD_BEFORE).await;
    }
    stop()?;
    closes_within(KUBELET_ACTS, api_server).await;
    Ok(())
}

/// Whether the API server still listens, well after its manifest has moved.
pub async fn is_left_running(api_server: SocketAddr) -> bool {
    !drains_itself(api_server) && !closes_within(SLOW_KUBELET_ACTS, api_server).await
}

async fn closes_within(limit: Duration, api_server: SocketAddr) -> bool {
    poll_while(limit, POLL_EVERY, || is_listening(api_server)).await
}

/// With `--shutdown-delay-duration`, an API server fails its health checks before it stops, and needs no drain.
fn drains_itself(api_server: SocketAddr) -> bool {
    api_server::processes(api_server).any(|process| delays_shutdown(&process.words))
}

fn delays_shutdown(command_line: &[String]) -> bool {
    let flags = parse_flags(command_line.iter().map(String::as_str));
    flags::last(&flags, "shutdown-delay-duration")
        .is_some_and(|delay| delay.contains(|digit| matches!(digit, '1'..='9')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_delay_above_zero_counts() {
        let delays = |flags: &str| delays_shutdown(&flags.split(' ').map(String::from).collect::<Vec<_>>());
        assert!(delays("--shutdown-delay-duration=70s") && delays("--shutdown-delay-duration 0.5s"));
        assert!(!delays("--secure-port=6443") && !delays("--shutdown-delay-duration=0s"));
    }
}
