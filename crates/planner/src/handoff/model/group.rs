//! The new machines of a handoff: their places, and the goal that they share.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{AttemptId, Check, FinishFlags, NewNode, Policy, Record, Size, Subject};
use crate::etcd::{Member, MemberId, MemberView, View};
use crate::refusal::Refusal;
use crate::text;

/// The fix for a machine that has the name or the address of one in a place.
pub const UNSHARE: &str =
    "take any literal node name or address out of the kubeadm config that the machines share";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Group {
    pub wanted: Size,
    /// How many places may be taken so far.
    pub open: usize,
    /// The proofs have held, so the places beyond a hold are open too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_opened: bool,
    /// `None` until the first `postkubeadm`.
    #[serde(rename = "goal")]
    pub stated: Option<StatedGoal>,
    /// The places that are taken, oldest first.
    pub places: Vec<Place>,
    /// Why the handoff does not go on until the next `finish`.
    pub setback: Option<Setback>,
}

/// Tells one claim to a place from the next, also by the same machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ClaimId(pub u32);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Place {
    /// From 1.
    pub number: usize,
    pub claim: ClaimId,
    pub node: NewNode,
    /// Its member, once that is proven equal.
    pub verified_member: Option<MemberId>,
    /// It was proven equal under format 1, which did not note the member.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub verified_in_format_1: bool,
    /// Why its machine is to leave, if it is.
    pub leaving: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum PlaceState {
    Joining,
    Verified,
    Leaving,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Goal {
    Hold,
    Switch,
    Finish,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StatedGoal {
    #[serde(rename = "aim")]
    pub goal: Goal,
    #[serde(flatten)]
    pub flags: FinishFlags,
}

/// A refusal, as it is stored.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setback {
    pub name: String,
    pub observed: String,
    pub fix: String,
}

/// What a machine remembers of its part in a handoff.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PlaceClaim {
    pub wanted: Size,
    #[serde(rename = "claim")]
    pub id: ClaimId,
    /// It begins the record, and the others add to it.
    pub is_first: bool,
}

impl Group {
    /// A group with only the first machine in its place.
    pub fn begin(claim: PlaceClaim, node: &NewNode, legacy_members: usize) -> Self {
        let mut group =
            Self { wanted: claim.wanted, open: claim.wanted.at_a_hold(legacy_members), ..Self::default() };
        group.places.push(group.next_place(claim.id, node));
        group
    }

    pub fn policy(&self) -> Policy {
        self.wanted.policy()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &NewNode> + Clone {
        self.places.iter().map(|place| &place.node)
    }

    pub fn names(&self) -> String {
        text::list(self.nodes().map(|node| &node.name))
    }

    pub fn next_place(&self, claim: ClaimId, node: &NewNode) -> Place {
        let is_free = |number: &usize| self.places.iter().all(|place| place.number != *number);
        let number = (1..).find(is_free).unwrap_or_default();
        Place {
            number,
            claim,
            node: node.clone(),
            verified_member: None,
            verified_in_format_1: false,
            leaving: None,
        }
    }

    pub fn place(&self, claim: ClaimId) -> Option<&Place> {
        self.places.iter().find(|place| place.claim == claim)
    }

    /// The place of the machine with this name or address.
    pub fn named(&self, machine: &str) -> Result<&Place, Refusal> {
        let is_meant = |it: &&Place| it.node.goes_by(machine);
        self.places.iter().find(is_meant).ok_or_else(|| {
            let observed = format!("{machine:?} has no place in this handoff");
            Check::NoSuchMachine.refuse(observed, format!("name one of {}", self.names()))
        })
    }

    pub fn place_of(&self, member: &Member) -> Option<&Place> {
        self.places.iter().find(|place| place.node.owns(member))
    }

    pub fn verified(&self) -> impl Iterator<Item = &Place> + Clone {
        self.places.iter().filter(|place| place.state() == PlaceState::Verified)
    }

    /// The machine whose turn it is: machines join and leave one at a time.
    pub fn in_transit(&self) -> Option<&Place> {
        self.places.iter().find(|place| place.state() != PlaceState::Verified)
    }

    /// How many places a hold has, beside the other voters that there are now.
    pub fn at_a_hold(&self, record: &Record, view: &View) -> usize {
        let is_other = |it: &Member| record.legacy.has_member(it.id) || self.place_of(it).is_none();
        self.wanted.at_a_hold(view.voters().filter(|voter| is_other(&voter.member)).count())
    }

    /// How many more new machines there are than the legacy members can do without.
    pub fn beyond_the_hold(&self, record: &Record, view: &View) -> usize {
        self.places.len().saturating_sub(self.at_a_hold(record, view))
    }

    pub fn goal(&self) -> Option<Goal> {
        self.stated.as_ref().map(|stated| stated.goal)
    }

    /// The vital signs that were waived with the goal.
    pub fn skipped(&self) -> BTreeSet<Subject> {
        self.stated.iter().flat_map(|stated| stated.flags.skipped.clone()).collect()
    }

    /// The flags that outlast the command that stated the goal.
    pub fn flags(&self) -> Option<&FinishFlags> {
        self.stated.as_ref().filter(|_| self.policy().shares_the_goal()).map(|stated| &stated.flags)
    }
}

impl PlaceClaim {
    /// Format 1 has one machine, and no claims.
    pub fn in_format_1(attempt: AttemptId) -> Self {
        Self { wanted: Size::ONE, id: ClaimId(attempt.0), is_first: true }
    }
}

impl Place {
    /// Whether its data has been proven equal, also if it is leaving by now.
    pub fn is_proven(&self) -> bool {
        self.verified_member.is_some() || self.verified_in_format_1
    }

    pub fn state(&self) -> PlaceState {
        match (&self.leaving, self.is_proven()) {
            (Some(_), _) => PlaceState::Leaving,
            (None, true) => PlaceState::Verified,
            (None, false) => PlaceState::Joining,
        }
    }

    /// The place's etcd member. A legacy member never counts, whatever its address.
    pub fn member<'a>(&self, record: &Record, view: &'a View) -> Option<&'a MemberView> {
        view.members.iter().find(|it| self.node.owns(&it.member) && !record.legacy.has_member(it.member.id))
    }
}

impl From<Refusal> for Setback {
    fn from(refusal: Refusal) -> Self {
        Self { name: refusal.name().into(), observed: refusal.observed, fix: refusal.fix }
    }
}

impl From<Setback> for Refusal {
    fn from(Setback { name, observed, fix }: Setback) -> Self {
        name.parse().unwrap_or(Check::Interrupted).refuse(observed, fix)
    }
}
