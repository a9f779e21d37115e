//! When a change of membership is safe. The handoff and `member replace` both ask here. No I/O.

use std::time::{Duration, Instant};

use super::model::{MemberId, MemberView, Status, View, quorum};

/// Under writes a follower always trails a little, so it is held to what was committed this long ago.
const RECENT: Duration = Duration::from_secs(1);

/// The rules, over one view of the cluster.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Membership<'a> {
    pub view: &'a View,
    /// From [`CommitHistory`].
    pub catch_up_index: Option<u64>,
}

impl<'a> Membership<'a> {
    /// How many entries the member has yet to apply; `None` if it or the leader does not serve.
    pub fn backlog(self, member: &MemberView) -> Option<u64> {
        let status = member.status.as_ref().ok().filter(|_| member.is_healthy())?;
        Some(self.catch_up_index?.saturating_sub(status.applied_index))
    }

    /// etcd's own test for a promotion admits a learner that is a tenth of the log behind.
    pub fn has_caught_up(self, member: &MemberView) -> bool {
        self.backlog(member) == Some(0)
    }

    /// Whether the healthy voters, with one more, are a quorum of the larger cluster.
    pub fn survives_promotion(self) -> bool {
        let voters = self.view.voters();
        voters.clone().filter(|voter| voter.is_healthy()).count() + 1 >= quorum(voters.count() + 1)
    }

    pub fn survives_removal_of(self, id: MemberId) -> bool {
        self.view.survives_removal_of(id)
    }

    /// Whether quorum holds while this voter is down, but still counts.
    pub fn survives_absence_of(self, id: MemberId) -> bool {
        let others = self.view.voters().filter(|voter| voter.member.id != id && voter.is_healthy());
        others.count() >= quorum(self.view.voters().count())
    }

    pub fn leader(self) -> Option<&'a Status> {
        self.view.leader()
    }

    /// The voter that could lead soonest. One that lags would stall every write while it catches up.
    pub fn heir(self, is_eligible: impl Fn(&MemberView) -> bool) -> Option<&'a MemberView> {
        let fit = self.view.voters().filter(|voter| is_eligible(voter) && self.has_caught_up(voter));
        fit.min_by_key(|voter| std::cmp::Reverse(voter.status.as_ref().map_or(0, |it| it.applied_index)))
    }
}

/// Remembers the leader's commit index from one observation to the next.
#[derive(Debug, Default)]
pub(crate) struct CommitHistory(Option<(Instant, u64)>);

impl CommitHistory {
    /// What a member must have applied to count as caught up in `view`, which was taken at `now`.
    pub fn catch_up_index(&mut self, view: &View, now: Instant) -> Option<u64> {
        let committed = view.leader()?.committed_index;
        let earlier = self.0.replace((now, committed));
        Some(earlier.filter(|(at, _)| now - *at < RECENT).map_or(committed, |(_, index)| index))
    }
}
