//! Follows a handoff until it holds, and every new machine is a backend of the endpoint.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, bail};
use planner::handoff::model::Phase;
use planner::text;

use crate::capi::remote::etcd_status::{EtcdStatus, PlaceEntry, PlaceState, Side};
use crate::output::screen::Screen;

const LOOK_EVERY: Duration = Duration::from_secs(2);

/// One look at the handoff.
pub struct Progress {
    /// For a terminal.
    pub view: String,
    pub status: EtcdStatus,
}

pub struct Follower {
    pub needs_backends: bool,
    pub has_workers: bool,
    pub timeout: Duration,
}

/// Whether no machine is due to join.
pub fn is_full(status: &EtcdStatus) -> bool {
    let is_settled = |place: &PlaceEntry| matches!(place.state, PlaceState::Verified | PlaceState::Closed);
    status.phase.is_some_and(|phase| phase != Phase::Joining) && status.places.iter().all(is_settled)
}

impl Follower {
    /// `look` gives `None` if the state cannot be read just now. Returns the last view.
    pub async fn follow(&self, mut look: impl AsyncFnMut() -> Result<Option<Progress>>) -> Result<String> {
        let (mut screen, started, mut has_begun) = (Screen::new(), std::time::Instant::now(), false);
        let mut awaited = "the first machine".to_owned();
        while started.elapsed() < self.timeout {
            if let Some(Progress { view, status }) = look().await? {
                if status.phase == Some(Phase::Aborting) || (has_begun && status.phase.is_none()) {
                    bail!("the handoff was aborted\n  fix: run this again, to start over");
                }
                has_begun |= status.phase.is_some_and(|phase| phase != Phase::Joining);
                let tasks = self.missing_backends(&status);
                if is_full(&status) && tasks.is_empty() {
                    return Ok(view);
                }
                awaited = if is_full(&status) { "the backends" } else { "the new machines" }.into();
                let state = |it: &PlaceEntry| Some(format!("{} is {}", it.name.as_ref()?, it.state));
                let summary = status.places.iter().filter_map(state).chain(tasks.clone()).collect();
                let tasks = text::joined(tasks.iter().map(|task| format!("\nNow {task}.")), "");
                screen
                    .show(&format!("{view}\n\nWaiting for {awaited}. Ctrl-C does no harm.{tasks}"), summary);
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
        bail!(
            "gave up after {} waiting for {awaited}\n  fix: run this again to go on",
            text::duration(self.timeout)
        )
    }

    /// A new endpoint is the provider's, which adds the machines itself.
    fn missing_backends(&self, status: &EtcdStatus) -> Vec<String> {
        let is_due =
            |side| self.needs_backends && (side == Side::Both || (side == Side::Legacy && self.has_workers));
        let port = status.new_node.as_ref().map_or(6443, |node| node.api_server().port());
        let mut tasks = Vec::new();
        for endpoint in status.endpoints.iter().filter(|it| is_due(it.side) && !it.leads_to.is_empty()) {
            let verified = status.places.iter().filter(|place| place.state == PlaceState::Verified);
            for (name, address) in verified.filter_map(|place| place.name.as_ref().zip(place.address)) {
                let backend = SocketAddr::new(address, port);
                let task = || format!("add {backend} ({name}) as a backend of {}", endpoint.address);
                tasks.extend((!endpoint.leads_to.contains(name)).then(task));
            }
        }
        tasks
    }
}
