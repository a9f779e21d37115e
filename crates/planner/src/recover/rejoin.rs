//! Whether a host may join the cluster that has a quorum, for `recover --rejoin`.

use super::{Note, RecoverReason};
use crate::etcd::{ClusterId, Member, View};
use crate::handoff::model::{AttemptId, Phase, Record};
use crate::refusal::Refusal;

pub struct Host {
    /// By its settings, and with the ID in its log if it has one.
    pub member: Option<Member>,
    /// That of its data.
    pub cluster: Option<ClusterId>,
    /// The handoff in which it is a new machine.
    pub attempt: Option<AttemptId>,
}

/// A cluster that has a quorum.
pub struct Found {
    pub view: View,
    pub note: Option<Note>,
    pub record: Option<Record>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// The host gives up its data, and joins as a learner.
    AsLearner,
    /// The host's member, if it has one, is in the cluster, and only needs to run.
    AsItIs,
}

/// `found` is what each member that this host knows of belongs to.
pub fn choose<'a>(host: &Host, found: &'a [Found]) -> Result<(&'a Found, Way), Refusal> {
    // A successor comes first: lost members that have come back may have a quorum of their own.
    let successor = found.iter().find(|it| it.supersedes(host));
    let own = || found.iter().find(|it| host.cluster.is_none_or(|cluster| cluster == it.view.cluster));
    let Some(found) = successor.or_else(own) else {
        let fix = "first run `etcd-handoff recover` on the host that is kept, or name a member with --endpoints; \
                   `etcd-handoff recover --undo` starts this member again as it was";
        return Err(Refusal::new(
            RecoverReason::NoQuorum,
            "no member that this host knows of has a quorum",
            fix,
        ));
    };
    let is_listed =
        |own: &Member| host.cluster == Some(found.view.cluster) && found.view.member(own.id).is_some();
    if host.attempt.is_some() && host.attempt == found.note.as_ref().and_then(|note| note.aborted_attempt) {
        let observed = "this is a new machine of a handoff that the recovery has aborted";
        return Err(Refusal::new(RecoverReason::HandedOff, observed, "delete this machine"));
    }
    let way = if host.member.as_ref().is_none_or(is_listed) { Way::AsItIs } else { Way::AsLearner };
    found.record.as_ref().map_or(Ok(()), |record| may_return(host, record))?;
    Ok((found, way))
}

/// A legacy host must not come back into a cluster that has left it, or is about to.
fn may_return(host: &Host, record: &Record) -> Result<(), Refusal> {
    let is_new = host.attempt == Some(record.attempt);
    let is_legacy = host.member.as_ref().is_none_or(|own| record.legacy.has_member(own.id));
    let (observed, fix) = match record.phase {
        Phase::Aborting => return Ok(()),
        _ if is_new => return Ok(()),
        Phase::Complete if !is_legacy => return Ok(()),
        Phase::Complete => ("the cluster has been handed to new machines".into(), "leave this host retired"),
        phase => (
            format!("a handoff is in the phase {phase}"),
            "see `etcd-handoff status`, and abort or finish it",
        ),
    };
    Err(Refusal::new(RecoverReason::HandedOff, observed, fix))
}

impl Found {
    pub fn supersedes(&self, host: &Host) -> bool {
        let note = self.note.as_ref().filter(|note| note.cluster == self.view.cluster);
        note.zip(host.member.as_ref()).is_some_and(|(note, own)| note.supersedes(host.cluster, own))
    }
}
