//! The journal of a recovery which has begun to move the old data.

use anyhow::Result;
use clients::files;
use planner::recover::Journal;

use super::data::Directories;
use super::programs;
use crate::handoff::machine::state_file;
use crate::node::etcd::LocalMember;

pub const PATH: &str = "/var/lib/etcd-handoff/recover.json";

pub fn load() -> Result<Option<Journal>> {
    state_file::read(PATH.as_ref())
}

pub fn save(journal: &Journal) -> Result<()> {
    state_file::write(PATH.as_ref(), journal)
}

/// Also removes all else that a recovery leaves, but not the old data.
pub fn delete(member: &LocalMember) -> Result<()> {
    [Directories(member).work(), programs::kept(), PATH.into()]
        .iter()
        .try_for_each(|it| files::remove_if_present(it))
}
