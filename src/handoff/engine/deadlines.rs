//! How long each wait may last.

use std::collections::BTreeMap;
use std::time::Duration;

use clients::crash_point;
use clients::progress::{self, TimedOut};
use planner::handoff::model::{EndpointKind, FinishFlags, LocalState, Wait};

use crate::handoff::machine::config_edit::transfer_time;
use crate::node::manifests::STOP_TIMEOUT;

const MINUTE: Duration = Duration::from_secs(60);
const POLL_EVERY: Duration = Duration::from_millis(200);
/// Each reading lists every Lease.
const READ_THE_SIGNS_EVERY: Duration = Duration::from_secs(1);

pub struct Deadlines {
    /// `--endpoint-timeout`.
    pub chosen: Option<Duration>,
    /// `--timeout`.
    pub for_places: Duration,
    /// The flags that were recorded with the goal.
    pub flags: FinishFlags,
    endpoint_kind: EndpointKind,
    learner: Duration,
    transfer: Duration,
    /// The time in each wait since the last step. It is summed so that two alternating waits still time out.
    spent: BTreeMap<Wait, Duration>,
    current: Option<(Wait, progress::Wait)>,
}

impl Deadlines {
    pub fn new(state: Option<&LocalState>, endpoint_kind: EndpointKind) -> Self {
        Self {
            chosen: None,
            for_places: Duration::MAX,
            flags: FinishFlags::default(),
            endpoint_kind,
            learner: Duration::from_secs(state.map_or(0, |state| state.learner_timeout_seconds)),
            transfer: transfer_time(state.map_or(0, |state| state.database_bytes)),
            spent: BTreeMap::new(),
            current: None,
        }
    }

    /// How long a proof stays valid: long enough for the other proofs to be made meanwhile.
    pub fn proof_lifetime(&self) -> Duration {
        15 * MINUTE + self.transfer
    }

    fn chosen(&self) -> Option<Duration> {
        self.chosen.or(self.flags.endpoint_timeout_seconds.map(Duration::from_secs))
    }

    fn limit(&self, wait: Wait) -> Duration {
        match wait {
            Wait::Admission => 10 * MINUTE,
            Wait::NewApiServer => self.chosen().unwrap_or(2 * MINUTE),
            Wait::NewNode => self.chosen().map_or(MINUTE / 2, |chosen| chosen.min(MINUTE / 2)),
            // Twice an agent's lease.
            Wait::SignIn | Wait::NewMembers => MINUTE / 2,
            // The planner goes on waiting, since the driver has deadlines of its own.
            Wait::Driver => 60 * MINUTE,
            Wait::Command => Duration::from_secs(3),
            Wait::Places => self.for_places,
            Wait::Tie => crash_point::duration("TIE").unwrap_or(15 * MINUTE),
            // Long enough for a guardian to restart.
            Wait::SilentMachine => MINUTE / 3,
            Wait::ArmedNodes => MINUTE,
            Wait::LearnerStart => self.learner,
            Wait::CatchUp => self.learner + self.transfer,
            // While a virtual IP has not moved, nobody can reach the API.
            Wait::Endpoint if self.flags.endpoint_kind.unwrap_or(self.endpoint_kind) == EndpointKind::Vip => {
                self.chosen().unwrap_or(MINUTE / 2)
            }
            Wait::Endpoint => self.chosen().unwrap_or(5 * MINUTE),
            // kubeadm's own waits add up to less.
            Wait::Kubeadm | Wait::Guardian => 15 * MINUTE + self.transfer,
            Wait::Retirement | Wait::Return => 3 * MINUTE + self.transfer,
            Wait::LocalApiServer | Wait::LegacyApiServer => 2 * MINUTE,
            Wait::ApiServerStop => STOP_TIMEOUT,
            Wait::Postkubeadm | Wait::EtcdSettling | Wait::Retry => MINUTE,
            Wait::Quorum | Wait::Members | Wait::LegacyBackend => MINUTE / 2,
            // Longer than a kubelet takes to renew its Lease.
            Wait::Baseline => Duration::from_secs(15),
            // Each sign has its own, shorter deadline.
            Wait::VitalSigns => 11 * MINUTE,
            // Longer than an election in etcd.
            Wait::NewSide => Duration::from_secs(10),
            Wait::Recovery => MINUTE,
            Wait::Operator => Duration::MAX,
        }
    }

    pub fn restart(&mut self) {
        self.spent.clear();
        self.current = None;
    }

    /// Sleeps once within `wait`. After a timeout, that wait starts from zero.
    pub async fn pause(&mut self, wait: Wait, detail: &str) -> Result<(), TimedOut> {
        if let Some((other, pace)) = self.current.take_if(|(current, _)| *current != wait) {
            *self.spent.entry(other).or_default() += pace.elapsed();
        }
        // The handoff is advancing again, so the next setback gets the full time at the tie.
        if matches!(wait, Wait::Driver | Wait::Command) {
            self.spent.remove(&Wait::Tie);
        }
        let limit = self.limit(wait);
        let left = limit.saturating_sub(self.spent.get(&wait).copied().unwrap_or_default());
        let reads_the_signs = matches!(wait, Wait::Baseline | Wait::VitalSigns | Wait::Recovery);
        let interval = if reads_the_signs { READ_THE_SIGNS_EVERY } else { POLL_EVERY };
        let (_, pace) =
            self.current.get_or_insert((wait, progress::Wait::up_to(left).polling_at_least_every(interval)));
        pace.pause(wait.describe(detail)).await.map_err(|timed_out| {
            self.spent.remove(&wait);
            self.current = None;
            TimedOut { timeout: limit, ..timed_out }
        })
    }
}
