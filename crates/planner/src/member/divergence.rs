//! Whether a member that looks healthy has another history than the rest.
//!
//! kubeadm's first node founds a cluster of its own when its data is lost, under the same IDs. It
//! can then follow the real leader and report no fault, while it serves other data.
//!
//! Each answer completes "the member ...", and is `None` if the member agrees with the rest.

use std::collections::BTreeSet;

use crate::etcd::{Hashes, MemberId, View};
use crate::text;

/// What the member says when it is asked directly.
#[derive(Debug, Clone)]
pub struct Probe {
    /// The revision of the view's source, read just before the member's own.
    pub others_revision: i64,
    /// From a linearizable read, or that read's error.
    pub revision: Result<i64, String>,
    pub members: BTreeSet<MemberId>,
}

pub fn in_answers(probe: &Probe, view: &View) -> Option<String> {
    let Probe { others_revision, revision, members } = probe;
    match revision {
        Err(error) => Some(format!("serves no reads ({error})")),
        Ok(own) if own < others_revision => {
            Some(format!("is at revision {own}, and the others at {others_revision}"))
        }
        Ok(_) => (*members != view.members.iter().map(|view| view.member.id).collect())
            .then(|| format!("has another member list ({})", text::list(members))),
    }
}

/// Also `None` if no majority shows who is right.
pub fn in_data(member: MemberId, hashes: &Hashes) -> Option<String> {
    hashes.outvoted().contains(&member).then(|| format!("holds other data than the rest ({hashes})"))
}
