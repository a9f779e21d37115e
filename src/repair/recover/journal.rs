//! The journal of a recovery which has begun to move the old data.

use anyhow::Result;
use clients::files;
use planner::recover::Journal;
use planner::stored_format;

use super::data::Directories;
use super::programs;
use crate::node::etcd::LocalMember;

pub const PATH: &str = "/var/lib/etcd-handoff/recover.json";

pub fn load() -> Result<Option<Journal>> {
    files::read_if_present(PATH.as_ref())?.map(|json| stored_format::decode(&json, PATH)).transpose()
}

pub fn save(journal: &Journal) -> Result<()> {
    files::write_atomically(PATH.as_ref(), serde_json::to_vec_pretty(journal)?, 0o600)
}

/// Also removes all else that a recovery leaves, but not the old data.
pub fn delete(member: &LocalMember) -> Result<()> {
    [Directories(member).work(), programs::kept(), PATH.into()]
        .iter()
        .try_for_each(|it| files::remove_if_present(it))
}
