//! `--members`: how many new machines vote before any legacy member goes, and what follows from that.

use serde::{Deserialize, Serialize};

use super::{Check, Policy};
use crate::etcd::quorum;
use crate::refusal::Refusal;
use crate::text;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Size(pub u8);

/// How many of these voters may fail.
pub fn tolerance(voters: usize) -> usize {
    voters.saturating_sub(quorum(voters))
}

impl Size {
    pub const ONE: Self = Self(1);

    pub fn count(self) -> usize {
        self.0.into()
    }

    pub fn is_several(self) -> bool {
        self != Self::ONE
    }

    pub fn policy(self) -> Policy {
        if self.is_several() { Policy::SeveralMachines } else { Policy::OneMachine }
    }

    /// The smallest odd size of at least `wanted` that tolerates as many failures as the legacy etcd.
    pub fn at_least(wanted: usize, legacy_voters: usize) -> Self {
        Self(wanted.max(2 * tolerance(legacy_voters) + 1).try_into().unwrap_or(u8::MAX) | 1)
    }

    /// The size for a move in which nothing names one.
    pub fn fit_for(legacy_voters: usize) -> Self {
        Self::at_least(3, legacy_voters)
    }

    pub fn require_odd(self) -> Result<(), Refusal> {
        if !self.0.is_multiple_of(2) {
            return Ok(());
        }
        let observed = format!(
            "--members is {self}, and an even number of members tolerates no more failures than one fewer"
        );
        Err(Check::MemberCount.refuse(observed, "use an odd number, such as 3 or 5"))
    }

    pub fn judge(self, legacy_voters: usize) -> Result<(), Refusal> {
        self.require_odd()?;
        let (before, after) = (tolerance(legacy_voters), tolerance(self.count()));
        if !self.is_several() || after >= before {
            return Ok(());
        }
        let observed = format!(
            "the {legacy_voters} legacy members tolerate {}, and {self} new ones would tolerate {after}",
            text::count(before, "failure")
        );
        let fix = format!("use --members {0}, with {0} replicas", Self::fit_for(legacy_voters));
        Err(Check::MemberCount.refuse(observed, fix))
    }

    /// A hook without `--members` asks for one machine, but nobody chose to lower the fault tolerance.
    pub fn judge_hook(members: Option<Self>, legacy_voters: usize) -> Result<(), Refusal> {
        let before = tolerance(legacy_voters);
        if members.is_some() || before == 0 {
            return members.unwrap_or(Self::ONE).judge(legacy_voters);
        }
        let observed = format!(
            "prekubeadm has no --members, so one machine would take over from {legacy_voters} legacy members \
             that tolerate {}",
            text::count(before, "failure")
        );
        let fix = format!(
            "give prekubeadm --members {0}, with {0} replicas; or --members 1, to accept an etcd of one member",
            Self::fit_for(legacy_voters)
        );
        Err(Check::MemberCount.refuse(observed, fix))
    }

    /// How many new voters a hold has. With one more, the legacy members would be no quorum by themselves.
    pub fn at_a_hold(self, legacy_voters: usize) -> usize {
        if legacy_voters > 1 { self.count().min(legacy_voters - 1) } else { self.count() }
    }

    /// The fewest failures that etcd tolerates at any point of the move.
    pub fn least_tolerance(self, legacy_voters: usize) -> usize {
        tolerance(legacy_voters).min(tolerance(self.count()))
    }

    /// If the move would shrink an etcd that tolerates a failure to one member.
    pub fn warning(self, legacy_voters: usize) -> Option<String> {
        (!self.is_several() && tolerance(legacy_voters) > 0).then(|| {
            format!(
                "a handoff to one machine leaves etcd with one member, and no way back, until a second has \
                 joined; --members {} avoids that",
                Self::fit_for(legacy_voters)
            )
        })
    }
}

impl Default for Size {
    fn default() -> Self {
        Self::ONE
    }
}

impl std::fmt::Display for Size {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl std::str::FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self).map_err(|_| "write a small odd number, such as 3")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_odd_and_tolerates_as_much_as_the_legacy_etcd() {
        let permitted = |legacy| Vec::from_iter((0..=7).filter(|size| Size(*size).judge(legacy).is_ok()));
        assert_eq!(permitted(1), [1, 3, 5, 7]);
        assert_eq!(permitted(4), [1, 3, 5, 7]);
        assert_eq!(permitted(5), [1, 5, 7]);
        assert_eq!([1, 2, 3, 4, 5, 6].map(|legacy| Size::fit_for(legacy).0), [3, 3, 3, 3, 5, 5]);
        let replicas_and_legacy = [(0, 1), (1, 1), (1, 2), (1, 3), (2, 1), (3, 5), (5, 3), (999, 3)];
        assert_eq!(
            replicas_and_legacy.map(|(replicas, legacy)| Size::at_least(replicas, legacy).0),
            [1, 1, 1, 3, 3, 5, 5, 255]
        );
    }

    #[test]
    fn only_a_choice_lowers_the_fault_tolerance() {
        let permitted = |members| Vec::from_iter((1..=5).filter(|it| Size::judge_hook(members, *it).is_ok()));
        assert_eq!(permitted(None), [1, 2]);
        assert_eq!(permitted(Some(Size::ONE)), [1, 2, 3, 4, 5]);
        assert_eq!(permitted(Some(Size(3))), [1, 2, 3, 4]);
    }

    #[test]
    fn a_hold_leaves_the_legacy_members_their_quorum() {
        let moves = [(1, 3), (2, 3), (3, 3), (3, 5), (4, 3), (5, 5), (3, 1)];
        assert_eq!(moves.map(|(legacy, new)| Size(new).at_a_hold(legacy)), [3, 1, 2, 2, 3, 4, 1]);
        assert_eq!(moves.map(|(legacy, new)| Size(new).least_tolerance(legacy)), [0, 0, 1, 1, 1, 2, 0]);
    }
}
