//! The released methods of `State` that have no use left.

use std::time::Duration;

use anyhow::Result;

use crate::handoff::model::state::{Memory, State};

const SNAPSHOT_LIFETIME: Duration = Duration::from_secs(15 * 60);

impl State {
    pub fn load() -> Result<Option<Self>> {
        Ok(Memory::load()?.map(|memory| memory.state))
    }

    /// Keeps what else the file holds about this attempt.
    pub fn save(&self) -> Result<()> {
        let (state, also_waived) = (self.clone(), Default::default());
        match Memory::load().ok().flatten().filter(|memory| memory.state.attempt == self.attempt) {
            Some(memory) => Memory { state, ..memory }.save(),
            None => Memory { state, also_waived, no_drain_or_pause: false, follows: None, seat: None }.save(),
        }
    }

    /// Whether the verified snapshot is still on disk, whole and recent.
    pub fn has_fresh_snapshot(&self) -> bool {
        self.snapshot_written()
            .and_then(|written| written.elapsed().ok())
            .is_some_and(|age| age < SNAPSHOT_LIFETIME)
    }
}
