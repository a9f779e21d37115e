//! When a change of membership is safe. The handoff and `member replace` both ask here. No I/O.

use std::time::{Duration, Instant};

use super::model::{MemberId, MemberView, Status, View, quorum};

/// Under writes a follower always trails a little, so it is held to what was committed this long ago.
/// An observation takes 2 s when a member is silent.
const RECENT: Duration = Duration::from_secs(3);

/// The rules, over one view of the cluster.
#[derive(Debug, Clone, Copy)]
pub struct Membership<'a> {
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
        self.view.healthy_voters().count() + 1 >= quorum(self.view.voters().count() + 1)
    }

    pub fn survives_removal_of(self, id: MemberId) -> bool {
        self.view.survives_removal_of(id)
    }

    /// Whether quorum holds while this voter is down, but still counts.
    pub fn survives_absence_of(self, id: MemberId) -> bool {
        let others = self.view.healthy_voters().filter(|voter| voter.member.id != id);
        others.count() >= quorum(self.view.voters().count())
    }

    pub fn leader(self) -> Option<&'a Status> {
        self.view.leader()
    }

    /// The voter that could lead soonest. One that lags would stall every write while it catches up.
    pub fn successor(self, is_eligible: impl Fn(&MemberView) -> bool) -> Option<&'a MemberView> {
        let fit = self.view.voters().filter(|voter| is_eligible(voter) && self.has_caught_up(voter));
        fit.min_by_key(|voter| std::cmp::Reverse(voter.status.as_ref().map_or(0, |it| it.applied_index)))
    }
}

/// A failed member's term proves nothing. One that is cut off raises it with each election that it
/// loses, and one that restarted on empty data leads a cluster of its own under the same IDs.
pub fn believe_the_quorum(view: &mut View) {
    let source = view.member(view.source).filter(|_| view.has_quorum);
    let vouched = source.and_then(|source| source.status.as_ref().ok());
    let Some((leader, term)) = vouched.and_then(|status| Some((status.leader?, status.term))) else { return };
    for member in &mut view.members {
        let Ok(status) = &mut member.status else { continue };
        match status.leader {
            None => status.term = term,
            Some(own) if own == leader => {}
            Some(own) => member.status = Err(format!("its leader is {own}, and the quorum's is {leader}")),
        }
    }
}

/// Remembers the leader's commit index from one observation to the next.
#[derive(Debug, Default)]
pub struct CommitHistory(Option<(Instant, u64)>);

impl CommitHistory {
    /// What a member must have applied to count as caught up in `view`, which was taken at `now`.
    pub fn catch_up_index(&mut self, view: &View, now: Instant) -> Option<u64> {
        let committed = view.leader()?.committed_index;
        let earlier = self.0.replace((now, committed));
        Some(earlier.filter(|(at, _)| now - *at < RECENT).map_or(committed, |(_, index)| index))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::etcd::model::{ClusterId, Member};

    /// Each member has applied so many entries, or is down. The first leads, and has committed as many.
    fn view(applied: &[Option<u64>]) -> View {
        let member = |(applied, id): (&Option<u64>, u64)| {
            let status = |index| Status {
                applied_index: index,
                committed_index: index,
                ..Status::of_follower(ClusterId(1), MemberId(id), MemberId(0))
            };
            let member = Member {
                id: MemberId(id),
                name: "m".into(),
                peer_urls: vec![],
                client_urls: vec![],
                is_learner: false,
            };
            MemberView { member, status: applied.map(status).ok_or_else(|| "down".into()) }
        };
        View {
            cluster: ClusterId(1),
            has_quorum: true,
            source: MemberId(0),
            members: applied.iter().zip(0..).map(member).collect(),
        }
    }

    #[test]
    fn the_successor_is_the_eligible_voter_that_has_applied_most_and_has_caught_up() {
        let view = view(&[Some(10), Some(8), Some(9), None]);
        let successor = |catch_up_index| {
            Membership { view: &view, catch_up_index }
                .successor(|voter| voter.member.id != MemberId(0))
                .map(|it| it.member.id.0)
        };
        assert_eq!([Some(8), Some(9), Some(10), None].map(successor), [Some(2), Some(2), None, None]);
    }

    #[test]
    fn quorum_is_counted_in_the_cluster_as_it_would_be() {
        let (up, down) = (Some(1), None);
        // Survives a promotion, the removal of the second, and its absence.
        for (members, expected) in [
            (&[up, up][..], (true, true, false)),
            (&[up, up, up], (true, true, true)),
            (&[up, up, down], (true, false, false)),
            (&[up, down, down], (false, false, false)),
            (&[up, up, up, down, down], (true, false, false)),
            (&[up, up, down, down, down], (false, false, false)),
        ] {
            let rules = Membership { view: &view(members), catch_up_index: None };
            let second = MemberId(1);
            let found = (
                rules.survives_promotion(),
                rules.survives_removal_of(second),
                rules.survives_absence_of(second),
            );
            assert_eq!(found, expected, "{members:?}");
        }
    }

    #[test]
    fn a_member_is_held_to_the_last_commit_index_only_while_that_is_recent() {
        let (mut history, start) = (CommitHistory::default(), Instant::now());
        let mut due = |committed, second| {
            history.catch_up_index(&view(&[Some(committed)]), start + Duration::from_secs(second))
        };
        assert_eq!([due(10, 0), due(20, 2), due(30, 5), due(40, 9)], [10, 10, 30, 40].map(Some));
    }

    #[test]
    fn a_failed_members_term_hides_no_leader() {
        let mut view = view(&[Some(1); 3]);
        for (index, leader) in [(1, None), (2, Some(MemberId(2)))] {
            view.members[index]
                .status
                .iter_mut()
                .for_each(|status| (status.term, status.leader) = (9, leader));
        }
        believe_the_quorum(&mut view);
        assert_eq!(view.leader().map(|leader| leader.member), Some(MemberId(0)));
        assert_eq!(view.healthy_voters().count(), 1);
    }
}
