//! What a rerun of `recover` could not observe again. Written before the old data moves, and deleted at the end.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Loss, OwnData, Survey};
use crate::etcd::Member;
use crate::stored_format::Stored;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Journal {
    format: u32,
    pub stage: Stage,
    /// Names the directory of the old data.
    pub started_at: String,
    /// `None` for this member's own data.
    pub snapshot: Option<PathBuf>,
    pub old: Option<OwnData>,
    /// The other members of the old cluster.
    pub lost: Vec<Member>,
    /// How many of those make a quorum, if there are that many.
    pub old_quorum: Option<usize>,
    pub loss: Loss,
    /// The last revision of the old data, once that is rebuilt.
    pub last_revision: Option<i64>,
}

/// A run that ends before `Swapping` leaves no journal, and the next begins anew.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    Begun,
    /// The new cluster's data is whole, beside the old.
    Rebuilt,
    /// The old data is being moved away. From here on, etcd must not start on the old manifest.
    Swapping,
    SetAside,
    Installed,
}

impl Stored for Journal {
    const FORMAT: u32 = 1;
}

impl Journal {
    pub fn new(survey: &Survey, snapshot: Option<PathBuf>, started_at: String) -> Self {
        Self {
            format: Self::FORMAT,
            stage: Stage::Begun,
            started_at,
            loss: survey.loss(snapshot.is_some()),
            snapshot,
            old: survey.data,
            lost: survey.others.iter().map(|peer| peer.member.clone()).collect(),
            old_quorum: Some(survey.quorum()).filter(|quorum| survey.other_voters().count() >= *quorum),
            last_revision: None,
        }
    }
}
