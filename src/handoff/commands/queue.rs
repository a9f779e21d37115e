//! Machines join one at a time. This waits for this machine's turn, and detects another machine acting meanwhile.

use std::time::Duration;

use anyhow::Result;
use clients::etcd::{Cluster, MemberView, View};
use clients::progress::Wait;
use planner::handoff::model::{AttemptId, LocalState, RecordVersion, Size, StoredKeys};
use planner::handoff::plan::entry::{self, Entry};

use crate::handoff::cluster::store;
use crate::handoff::machine::state_file;
use crate::output::report::Report;

const SETTLING_TIME: Duration = Duration::from_secs(5);
const TURN_TIMEOUT: Duration = Duration::from_secs(10 * 60);

pub struct Queue {
    size: Size,
    wait: Wait,
    awaited: Option<AttemptId>,
    /// The record's version when this machine's turn came. `None` before that.
    admitted_at: Option<Option<RecordVersion>>,
}

/// The cluster when this machine's turn came.
pub struct Admitted {
    pub view: View,
    pub keys: StoredKeys,
    pub entry: Entry,
}

impl Queue {
    pub fn new(size: Size) -> Self {
        Self { size, wait: Wait::up_to(TURN_TIMEOUT), awaited: None, admitted_at: None }
    }

    /// Waits for this machine's turn. `earlier` is its own attempt, if one stopped before etcd started.
    pub async fn turn(
        &mut self,
        cluster: &mut Cluster,
        earlier: Option<&LocalState>,
        report: &Report,
    ) -> Result<Admitted> {
        loop {
            let view = settled_view(cluster).await?;
            let keys = if view.has_quorum {
                store::read(&cluster.member(view.source)?).await?
            } else {
                Default::default()
            };
            if let Some(resumed) = earlier.and_then(|state| entry::resumed(self.size, &keys, state.part())) {
                return Ok(Admitted { view, keys, entry: resumed? });
            }
            // Without a quorum the checks refuse.
            let entry = entry::entry(self.size, &keys, self.awaited.filter(|_| view.has_quorum))?;
            self.awaited =
                keys.record.as_ref().filter(|_| entry != Entry::First).map(|record| record.attempt);
            let Entry::Wait(obstacle) = entry else {
                self.admitted_at = Some(keys.version);
                // The machine before this one may have left between the two reads.
                let view = if entry == Entry::Later { settled_view(cluster).await? } else { view };
                return Ok(Admitted { view, keys, entry });
            };
            let before = self.wait.elapsed();
            let paused = self.wait.pause(format_args!("this machine's turn: {obstacle}")).await;
            report.waited("turn", self.wait.elapsed() - before);
            paused
                .map_err(|_| entry::turn_never_came(&obstacle, keys.record.as_ref().map(|it| &it.group)))?;
        }
    }

    /// Whether the record has changed since this machine's turn came. A refusal may then be due to another
    /// machine.
    pub async fn another_has_acted(&mut self, cluster: &mut Cluster) -> bool {
        let may_try_again = self.size.is_several() && self.wait.elapsed() < TURN_TIMEOUT;
        let Some(before) = self.admitted_at.take().filter(|_| may_try_again) else { return false };
        let keys = async { store::read(&cluster.any_member().await?).await };
        let (Ok(keys), Ok(state)) = (keys.await, state_file::load()) else { return false };
        keys.version != before
            && state.is_none_or(|state| entry::resumed(self.size, &keys, state.part()).is_none())
    }
}

/// Waits briefly for a healthy etcd. A machine gets one try at boot, which an election or a late route should not
/// fail.
async fn settled_view(cluster: &mut Cluster) -> Result<View> {
    let mut wait = Wait::up_to(SETTLING_TIME);
    loop {
        let view = cluster.view().await;
        let settled =
            view.as_ref().is_ok_and(|view| view.has_quorum && view.voters().all(MemberView::is_healthy));
        if settled || wait.pause("every legacy member to answer").await.is_err() {
            return view;
        }
    }
}
