//! What a handoff to several machines adds to the record: their places, and the goal that they share.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::observation::EndpointKind;
use super::reason::{Check, Waivers};
use super::record::{NewNode, Record};
use super::size::Size;
use crate::etcd::{Member, MemberId, MemberView, View};
use crate::refusal::Refusal;
use crate::text;

/// Of the record and the result. A release that knows only one machine refuses them, and so cannot half undo them.
pub const FORMAT: u32 = 2;

/// The fix for a machine that has the name or the address of one in a place.
pub const UNSHARE: &str =
    "take any literal node name or address out of the kubeadm config that the machines share";

/// The value of the record's key, in either format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FullRecord {
    #[serde(flatten)]
    pub record: Record,
    /// `None` in a handoff to one machine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<Group>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Group {
    pub wanted: Size,
    /// How many places may be taken so far.
    pub open: usize,
    /// The proofs have held, so the places beyond a hold are open too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_opened: bool,
    /// `None` until the first `postkubeadm`.
    pub goal: Option<GroupGoal>,
    /// Those that are taken, oldest first.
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
pub enum Aim {
    Hold,
    Finish,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupGoal {
    pub aim: Aim,
    #[serde(flatten)]
    pub wishes: FinishFlags,
}

/// The flags of `finish` or `postkubeadm`, for whichever machine comes to drive.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FinishFlags {
    pub endpoint_kind: Option<EndpointKind>,
    pub endpoint_timeout_seconds: Option<u64>,
    pub snapshot_directory: Option<PathBuf>,
    #[serde(flatten)]
    pub waived: Waivers,
    pub no_drain_or_pause: bool,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub take_as_legacy: BTreeSet<MemberId>,
}

/// A refusal, as it is stored.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setback {
    pub name: String,
    pub observed: String,
    pub fix: String,
}

/// What a machine remembers of its part in such a handoff.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PlaceClaim {
    pub wanted: Size,
    pub claim: ClaimId,
    /// It begins the record, and the others add to it.
    pub is_first: bool,
}

/// Tells one process from another.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RunId(pub u32);

/// The value of the driver's leased key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Driver {
    pub format: u32,
    pub run: RunId,
    pub node: String,
}

/// A machine that was refused, or has left.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FailedMachine {
    pub format: u32,
    pub name: String,
    pub address: Option<IpAddr>,
    pub cause: String,
    /// RFC 3339, by the clock of whoever noted it.
    pub at: String,
    /// Those of `prekubeadm`, each with its fix.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refusals: Vec<Setback>,
}

impl Group {
    /// With the first machine in its place.
    pub fn begin(seat: PlaceClaim, record: &Record) -> Self {
        let (wanted, open) = (seat.wanted, seat.wanted.at_a_hold(record.legacy.members.len()));
        let mut group =
            Self { wanted, open, is_opened: false, goal: None, places: Vec::new(), setback: None };
        group.places.push(group.next_place(seat.claim, &record.new_node));
        group
    }

    pub fn next_place(&self, claim: ClaimId, node: &NewNode) -> Place {
        let is_free = |number: &usize| self.places.iter().all(|place| place.number != *number);
        let number = (1..).find(is_free).unwrap_or_default();
        Place { number, claim, node: node.clone(), verified_member: None, leaving: None }
    }

    pub fn place(&self, claim: ClaimId) -> Option<&Place> {
        self.places.iter().find(|place| place.claim == claim)
    }

    /// By its name or its address.
    pub fn named(&self, machine: &str) -> Result<&Place, Refusal> {
        let is_meant = |it: &&Place| it.node.goes_by(machine);
        self.places.iter().find(is_meant).ok_or_else(|| {
            let names = text::list(self.places.iter().map(|place| &place.node.name));
            let observed = format!("{machine:?} has no place in this handoff");
            Check::NoSuchMachine.refuse(observed, format!("name one of {names}"))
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

    pub fn aim(&self) -> Option<Aim> {
        self.goal.as_ref().map(|goal| goal.aim)
    }

    pub fn wishes(&self) -> Option<&FinishFlags> {
        self.goal.as_ref().map(|goal| &goal.wishes)
    }
}

impl Place {
    /// What is remembered of its machine, if that leaves for a reason of its own.
    pub fn as_failed(&self, at: String) -> Option<FailedMachine> {
        let (name, address, cause) = (self.node.name.clone(), Some(self.node.address), self.leaving.clone()?);
        Some(FailedMachine { format: FORMAT, name, address, cause, at, refusals: Vec::new() })
    }

    pub fn state(&self) -> PlaceState {
        match (&self.leaving, self.verified_member.is_some()) {
            (Some(_), _) => PlaceState::Leaving,
            (None, true) => PlaceState::Verified,
            (None, false) => PlaceState::Joining,
        }
    }

    /// A legacy member is never its own, whatever its address.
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
