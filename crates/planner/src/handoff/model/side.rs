//! Which side of a handoff each of etcd's live members is on.

use serde::Serialize;

use super::{Phase, Record};
use crate::etcd::{Member, MemberView, View};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Side {
    Legacy,
    New,
    /// Someone else has added it since the handoff began.
    Unknown,
}

#[derive(Debug, Clone, Copy)]
pub struct Sides<'a> {
    pub record: &'a Record,
    pub view: &'a View,
}

impl<'a> Sides<'a> {
    pub fn of(self, member: &Member) -> Side {
        let is_new = self.record.group.place_of(member).is_some();
        // Cluster API adds members of its own once the handoff is complete.
        let has_joined_since = self.record.phase == Phase::Complete && !self.record.legacy.hosts(member);
        match (self.record.legacy.has_member(member.id), is_new || has_joined_since) {
            (true, _) => Side::Legacy,
            (false, true) => Side::New,
            (false, false) => Side::Unknown,
        }
    }

    pub fn members(self, side: Side) -> impl Iterator<Item = &'a MemberView> + Clone {
        self.view.members.iter().filter(move |view| self.of(&view.member) == side)
    }

    /// The recorded legacy members that are gone, and that no live member has replaced.
    pub fn missing(self) -> impl Iterator<Item = &'a Member> {
        let is_live = move |old: &Member| {
            self.view.members.iter().any(|now| now.member.id == old.id || now.member.may_replace(old))
        };
        self.record.legacy.members.iter().filter(move |old| !is_live(old))
    }
}
