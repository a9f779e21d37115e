//! The changes to the record, other than a driver's change of phase.

use std::collections::BTreeSet;
use std::fmt;

use super::{ClaimId, Goal, Group, Phase, Place, Record, Setback, Standby, StatedGoal, Subject, Switch};
use crate::etcd::MemberId;
use crate::text;

#[derive(Debug, Clone, PartialEq, Eq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Change {
    ClaimPlace(Box<Place>),
    StateGoal(Box<StatedGoal>),
    VerifyPlace(ClaimId, MemberId),
    OpenPlaces,
    /// With the number of places that stay open.
    ClosePlaces(usize),
    NoteSetback(Setback),
    /// The goal becomes to hold, so that only another `finish` goes on.
    Halt(Setback),
    #[strum(serialize = "enter-retiring")]
    BeginSwitch(Box<Switch>),
    /// With the time of the proof and the leaders that gave it. There is none if no legacy member was left.
    #[strum(serialize = "enter-switched")]
    ProveSwitch(Option<String>, BTreeSet<String>),
    /// The switch has failed. These standbys of the new machines are to stop.
    GoBack(Box<Setback>, BTreeSet<Standby>),
    /// With the signs that the operator has waived.
    Undo(BTreeSet<Subject>),
    /// The new machines stop these standbys, and run the others.
    StopStandbys(BTreeSet<Standby>),
    #[strum(serialize = "enter-verified")]
    EndReturn(Option<Setback>),
    /// With the reason.
    LeavePlace(Box<Place>, String),
    /// These leave, so that the legacy members are a quorum again.
    Shrink(Vec<Place>, Box<Setback>),
    FreePlace(Box<Place>),
    #[strum(serialize = "enter-aborting")]
    Abort(String),
    /// No legacy member is left to go back to, so these stay after all.
    Stay(Vec<ClaimId>),
}

impl Change {
    pub fn apply(&self, record: &mut Record) {
        let group = &mut record.group;
        let at_a_hold = group.wanted.at_a_hold(record.legacy.members.len());
        match self {
            Self::ClaimPlace(place) => {
                // The API server of an aborted attempt stays listed for a while.
                record.legacy.api_servers.retain(|listed| *listed != place.node.api_server());
                group.places.push(Place::clone(place))
            }
            Self::StateGoal(stated) => {
                group.is_opened &= stated.goal != Goal::Switch;
                (group.stated, group.setback) = (Some(StatedGoal::clone(stated)), None)
            }
            Self::VerifyPlace(claim, member) => {
                let own = group.places.iter_mut().filter(|place| place.claim == *claim);
                own.for_each(|place| place.verified_member = Some(*member));
                group.setback = None;
                if record.phase == Phase::Joining {
                    record.phase = Phase::Verified;
                }
            }
            Self::OpenPlaces => (group.open, group.is_opened) = (group.wanted.count(), true),
            Self::ClosePlaces(open) => group.open = *open,
            Self::NoteSetback(setback) => {
                group.setback = Some(setback.clone());
                record.leave_retiring();
            }
            Self::Halt(setback) => {
                hold(group, Some(setback));
                record.leave_retiring();
            }
            Self::BeginSwitch(switch) => {
                (record.phase, record.switch) = (Phase::Retiring, Some(Switch::clone(switch)))
            }
            Self::ProveSwitch(at, leaders) => {
                record
                    .switch
                    .iter_mut()
                    .for_each(|it| (it.proven_at, it.leaders) = (at.clone(), leaders.clone()));
                record.phase = Phase::Switched;
            }
            Self::GoBack(setback, broken) => {
                hold(group, Some(setback));
                record.stopped.extend(broken);
                record.go_back();
            }
            Self::Undo(skipped) => {
                let cause = group.setback.clone().filter(|_| record.phase == Phase::Returning);
                hold(group, cause.as_ref());
                group.stated.iter_mut().for_each(|stated| stated.flags.skipped.extend(skipped.clone()));
                record.go_back();
            }
            Self::StopStandbys(stopped) => record.stopped = stopped.clone(),
            Self::EndReturn(setback) => {
                (record.phase, record.switch, group.setback) = (Phase::Verified, None, setback.clone())
            }
            Self::LeavePlace(place, reason) => dismiss(place, reason, record),
            Self::Shrink(places, setback) => {
                let reason = format!("the handoff did not go on: {}", setback.observed);
                hold(group, Some(setback));
                places.iter().for_each(|place| dismiss(place, &reason, record));
            }
            Self::FreePlace(freed) => {
                group.places.retain(|place| place.claim != freed.claim);
                // The later places open only after new proofs.
                (group.open, group.is_opened) = (group.open.min(at_a_hold), false);
                if let Some(oldest) = group.places.first() {
                    record.new_node = oldest.node.clone();
                }
            }
            Self::Abort(reason) => {
                (record.phase, record.abort_reason) = (Phase::Aborting, Some(reason.clone()))
            }
            Self::Stay(staying) => {
                let reason = record.abort_reason.take();
                for place in &mut group.places {
                    let reason = place.leaving.take().or(reason.clone());
                    place.leaving = reason.filter(|_| !staying.contains(&place.claim));
                }
                (record.phase, record.switch) = (Phase::Verified, None);
            }
        }
    }
}

fn hold(group: &mut Group, setback: Option<&Setback>) {
    group.stated.iter_mut().for_each(|stated| stated.goal = Goal::Hold);
    (group.is_opened, group.setback) = (false, setback.cloned());
}

/// When the last machine leaves, the handoff is aborted.
fn dismiss(leaver: &Place, reason: &str, record: &mut Record) {
    let own = record.group.places.iter_mut().filter(|place| place.claim == leaver.claim);
    own.for_each(|place| place.leaving = Some(reason.into()));
    if record.group.places.iter().all(|place| place.leaving.is_some()) {
        (record.phase, record.abort_reason) = (Phase::Aborting, Some(reason.into()));
    } else if record.group.verified().next().is_none() && record.phase == Phase::Switched {
        hold(&mut record.group, None);
        record.go_back();
    } else {
        record.leave_retiring();
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ClaimPlace(place) => write!(f, "claim place {} in the handoff", place.number),
            Self::StateGoal(stated) => write!(f, "record the goal, which is to {}", stated.goal),
            Self::VerifyPlace(..) => f.write_str("record that this machine is verified"),
            Self::OpenPlaces => f.write_str("open the remaining places"),
            Self::ClosePlaces(open) => {
                write!(
                    f,
                    "keep only {} open, so that the legacy members stay a quorum",
                    text::count(*open, "place")
                )
            }
            Self::NoteSetback(setback) | Self::Halt(setback) => {
                write!(f, "hold, because {}", setback.observed)
            }
            Self::BeginSwitch(_) => f.write_str("note the baseline, and enter the phase retiring"),
            Self::ProveSwitch(..) => f.write_str("enter the phase switched"),
            Self::GoBack(setback, _) => {
                write!(f, "bring the legacy control planes back, because {}", setback.observed)
            }
            Self::Undo(_) => f.write_str("bring the legacy control planes back"),
            Self::StopStandbys(stopped) if stopped.is_empty() => {
                f.write_str("have the new machines start what the way back has stopped")
            }
            Self::StopStandbys(stopped) => write!(f, "have the new machines stop {}", text::list(stopped)),
            Self::EndReturn(_) => f.write_str("enter the phase verified"),
            Self::LeavePlace(place, reason) => {
                write!(f, "record that {} leaves, because {reason}", place.node.name)
            }
            Self::Shrink(places, _) => write!(
                f,
                "withdraw {}, so that the legacy members are a quorum again",
                text::list(places.iter().map(|place| &place.node.name))
            ),
            Self::FreePlace(place) => write!(f, "free the place of {}", place.node.name),
            Self::Abort(_) => f.write_str("enter the phase aborting"),
            Self::Stay(_) => f.write_str("keep the new members, since no legacy member is left"),
        }
    }
}
