//! How long each wait may last.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::handoff::machine::config_edit::transfer_time;
use crate::handoff::model::state::State;
use crate::handoff::model::wait::Wait;
use crate::node::control_plane::STOP_TIMEOUT;
use crate::progress;
use crate::progress::TimedOut;

const MINUTE: Duration = Duration::from_secs(60);
const POLL_EVERY: Duration = Duration::from_millis(200);
const POLL_IN_A_HOLD_EVERY: Duration = Duration::from_millis(500);

pub struct Deadlines {
    pub endpoint: Duration,
    learner: Duration,
    transfer: Duration,
    /// Summed since the last step, so that two waits that take turns still run out.
    spent: BTreeMap<Wait, Duration>,
    current: Option<(Wait, progress::Wait)>,
}

impl Deadlines {
    pub fn new(state: Option<&State>) -> Self {
        Self {
            endpoint: 5 * MINUTE,
            learner: Duration::from_secs(state.map_or(0, |state| state.learner_timeout_seconds)),
            transfer: transfer_time(state.map_or(0, |state| state.database_bytes)),
            spent: BTreeMap::new(),
            current: None,
        }
    }

    fn limit(&self, wait: Wait) -> Duration {
        match wait {
            Wait::LearnerStart => self.learner,
            Wait::CatchUp => self.learner + self.transfer,
            Wait::Endpoint => self.endpoint,
            // kubeadm's own waits add up to less.
            Wait::Kubeadm | Wait::Guardian => 15 * MINUTE + self.transfer,
            Wait::Retirement | Wait::Return => 3 * MINUTE + self.transfer,
            Wait::LocalApiServer | Wait::LegacyApiServer => 2 * MINUTE,
            Wait::ApiServerStop => STOP_TIMEOUT,
            Wait::Postkubeadm | Wait::EtcdSettling | Wait::Retry => MINUTE,
            Wait::Quorum | Wait::Members | Wait::LegacyBackend => MINUTE / 2,
            Wait::Operator => Duration::MAX,
        }
    }

    pub fn restart(&mut self) {
        self.spent.clear();
        self.current = None;
    }

    /// After a timeout, that wait starts from zero.
    pub async fn pause(&mut self, wait: Wait, detail: &str) -> Result<(), TimedOut> {
        if wait == Wait::Operator {
            self.restart();
            tokio::time::sleep(POLL_IN_A_HOLD_EVERY).await;
            return Ok(());
        }
        if let Some((other, pace)) = self.current.take_if(|(current, _)| *current != wait) {
            *self.spent.entry(other).or_default() += pace.elapsed();
        }
        let limit = self.limit(wait);
        let left = limit.saturating_sub(self.spent.get(&wait).copied().unwrap_or_default());
        let (_, pace) = self
            .current
            .get_or_insert((wait, progress::Wait::up_to(left).polling_at_least_every(POLL_EVERY)));
        pace.pause(describe(wait, detail)).await.map_err(|timed_out| {
            self.spent.remove(&wait);
            self.current = None;
            TimedOut { timeout: limit, ..timed_out }
        })
    }
}

pub fn describe(wait: Wait, detail: &str) -> String {
    if detail.is_empty() { wait.to_string() } else { format!("{wait}: {detail}") }
}
