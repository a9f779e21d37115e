//! Machines join one at a time: waiting for this one's turn, and seeing whether another came between.

use std::time::Duration;

use anyhow::Result;

use crate::etcd::{Cluster, MemberView, View};
use crate::handoff::cluster::store;
use crate::handoff::machine::state_file;
use crate::handoff::model::annex::Annex;
use crate::handoff::model::record::{AttemptId, Record, RecordVersion};
use crate::handoff::model::size::Size;
use crate::handoff::model::state::LocalState;
use crate::handoff::plan::group::entry::{self, Entry};
use crate::progress::Wait;
use crate::report::Report;

const SETTLING_TIME: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(10 * 60);

pub struct Queue {
    pub size: Size,
    wait: Wait,
    awaited: Option<AttemptId>,
    /// The record's version when this machine's turn came, if it has.
    came_at: Option<Option<RecordVersion>>,
}

/// The cluster when this machine's turn came.
pub struct Opening {
    pub view: View,
    pub record: Option<Record>,
    pub annex: Annex,
    /// The record names this machine already.
    pub is_resumed: bool,
    /// It takes a place in the handoff under way.
    pub is_later: bool,
}

impl Queue {
    pub fn new(size: Size) -> Self {
        Self { size, wait: Wait::up_to(PATIENCE), awaited: None, came_at: None }
    }

    /// `earlier` is an attempt of this machine's that has not come as far as starting etcd.
    pub async fn turn(
        &mut self,
        cluster: &mut Cluster,
        earlier: Option<&LocalState>,
        report: &Report,
    ) -> Result<Opening> {
        loop {
            let view = settled_view(cluster).await?;
            let (stored, annex) = match view.has_quorum {
                true => store::read_with_annex(&cluster.member(view.source)?).await?,
                false => Default::default(),
            };
            let (record, version) = stored.record.unzip();
            if let Some(memory) = earlier.filter(|memory| names(record.as_ref(), &annex, memory)) {
                let size = memory.seat.map_or(Size::ONE, |seat| seat.wanted);
                record.iter().try_for_each(|record| entry::require_same_size(self.size, size, record))?;
                let is_later = memory.seat.is_some_and(|seat| !seat.is_first);
                return Ok(Opening { view, record, annex, is_resumed: true, is_later });
            }
            // Without a quorum the checks refuse.
            let entry =
                entry::entry(self.size, record.as_ref(), &annex, self.awaited.filter(|_| view.has_quorum))?;
            self.awaited = record.as_ref().filter(|_| entry != Entry::First).map(|record| record.attempt);
            let Entry::Wait(obstacle) = entry else {
                self.came_at = Some(version);
                // The machine before this one may have left between the two reads.
                let view = if entry == Entry::Later { settled_view(cluster).await? } else { view };
                return Ok(Opening {
                    view,
                    record,
                    annex,
                    is_resumed: false,
                    is_later: entry == Entry::Later,
                });
            };
            let before = self.wait.elapsed();
            let paused = self.wait.pause(format_args!("this machine's turn: {obstacle}")).await;
            report.waited("turn", self.wait.elapsed() - before);
            paused.map_err(|_| entry::turn_never_came(&obstacle, annex.group.as_ref()))?;
        }
    }

    /// Whether another machine has acted since this one's turn came, so that a refusal may be about that one.
    pub async fn was_overtaken(&mut self, cluster: &mut Cluster) -> bool {
        let may_try_again = self.size.is_several() && self.wait.elapsed() < PATIENCE;
        let Some(before) = self.came_at.take().filter(|_| may_try_again) else { return false };
        let (Ok((stored, annex)), Ok(memory)) = (read(cluster).await, state_file::load()) else {
            return false;
        };
        let (record, version) = stored.record.unzip();
        version != before && !memory.is_some_and(|memory| names(record.as_ref(), &annex, &memory))
    }
}

/// Whether the record names the machine with this memory.
fn names(record: Option<&Record>, annex: &Annex, memory: &LocalState) -> bool {
    record.is_some_and(|record| record.attempt == memory.attempt) && annex.seats(memory.seat)
}

async fn read(cluster: &mut Cluster) -> Result<(store::Stored, Annex)> {
    let source = cluster.view().await?.source;
    store::read_with_annex(&cluster.member(source)?).await
}

/// A machine gets one try at boot, so a moment's election or a late route should not cost it that.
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
