//! Which member is meant, and the reasons not to start replacing it.

use super::situation::Situation;
use crate::etcd::Hashes;
use crate::etcd::{AlarmKind, Member, MemberId, MemberView, View, quorum};
use crate::refusal::{Reason, Refusal};
use crate::repair::member::journal::Journal;
use crate::text;
use crate::version::Version;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, clap::ValueEnum, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum ReplaceReason {
    Alarm,
    HandoffInProgress,
    MemberHealthy,
    OtherLearner,
    OtherMemberDown,
    SurvivorsDiffer,
    UnknownOwner,
    #[value(skip)]
    AmbiguousMember,
    #[value(skip)]
    DataMismatch,
    #[value(skip)]
    NoQuorum,
    #[value(skip)]
    OtherReplacement,
    #[value(skip)]
    UnknownMember,
    #[value(skip)]
    UnsupportedPod,
    #[value(skip)]
    WrongPlace,
}

impl Reason for ReplaceReason {}

/// `None` if no member has that name or ID.
pub fn select<'a>(view: &'a View, wanted: &str) -> Result<Option<&'a Member>, Refusal> {
    let members = view.members.iter().map(|view| &view.member);
    let matching: Vec<_> =
        members.filter(|member| member.name == wanted || wanted.parse() == Ok(member.id)).collect();
    match matching[..] {
        [] => Ok(None),
        [member] => Ok(Some(member)),
        _ => Err(Refusal::new(
            ReplaceReason::AmbiguousMember,
            format!(
                "{wanted:?} may mean {}",
                text::joined(matching.iter().map(|member| located(member)), " or ")
            ),
            "give the member's ID",
        )),
    }
}

pub fn unknown_member(view: &View, wanted: &str) -> Refusal {
    let members = text::list(view.members.iter().map(|view| &view.member));
    Refusal::new(
        ReplaceReason::UnknownMember,
        format!("{wanted:?} is none of the members: {members}"),
        "give a member's name or ID",
    )
}

pub fn located(member: &Member) -> String {
    if member.has_started() {
        format!("{member} at {}", text::list(&member.peer_urls))
    } else {
        member.to_string()
    }
}

/// An unfinished replacement is resumed by any name that it has had, and blocks all others.
pub fn same_replacement(journal: &Journal, view: &View, wanted: &str) -> Result<(), Refusal> {
    let name = &journal.seat.name;
    let is_seated = |id: MemberId| {
        journal.old == Some(id) || view.member(id).is_some_and(|view| journal.seat.is_taken_by(&view.member))
    };
    let is_the_pod = journal.stateful_set.as_ref().is_some_and(|saved| saved.pod == wanted);
    if name == wanted || is_the_pod || wanted.parse().is_ok_and(is_seated) {
        return Ok(());
    }
    let fix = format!("finish it first, by running this command with {name}");
    Err(Refusal::new(
        ReplaceReason::OtherReplacement,
        format!("the replacement of {name} is unfinished"),
        fix,
    ))
}

pub fn before_starting(situation: Situation) -> Vec<Refusal> {
    match no_quorum(situation) {
        Some(refusal) => vec![refusal],
        None => [healthy, other_member_down, other_learner, alarm]
            .iter()
            .filter_map(|check| check(situation))
            .collect(),
    }
}

/// The new member copies the leader, and the old member's data may be all that shows who is right.
pub fn survivors_differ(hashes: &Hashes) -> Option<Refusal> {
    (!hashes.are_equal()).then(|| {
        Refusal::new(
            ReplaceReason::SurvivorsDiffer,
            format!("the members that would stay hold different data: {hashes}"),
            "replace the member that is wrong first; if etcd cannot spare it, make a member that is right the \
             leader with `etcdctl move-leader`, and add --skip-check survivors-differ",
        )
    })
}

fn no_quorum(situation: Situation) -> Option<Refusal> {
    let (view, name) = (&situation.seen.view, &situation.journal.seat.name);
    let (observed, fix) = if situation.bystanders().next().is_none() {
        (
            format!("{name} is the only voter that it knows of, so there is nobody to copy the data from"),
            "if it has restarted on empty data and there are others, name one with --endpoints; else restore a snapshot",
        )
    } else if !view.has_quorum {
        (
            format!(
                "etcd has no quorum, so its membership cannot change ({})",
                text::list(view.members.iter().filter_map(MemberView::ailment))
            ),
            "bring other members back; if they are lost for good, restore a snapshot",
        )
    } else if !situation.can_spare_old() {
        (
            format!(
                "without {name}, {} would be healthy, which is no quorum (down: {})",
                text::count(situation.healthy_bystanders(), "voter"),
                situation.ailments()
            ),
            "repair or add other members first",
        )
    } else {
        return None;
    };
    Some(Refusal::new(ReplaceReason::NoQuorum, observed, fix))
}

fn healthy(situation: Situation) -> Option<Refusal> {
    let old = situation.old()?;
    let is_corrupt = situation
        .seen
        .alarms
        .iter()
        .any(|alarm| alarm.member == old.member.id && alarm.kind == AlarmKind::Corrupt);
    (old.is_healthy() && !is_corrupt).then(|| {
        Refusal::new(
            ReplaceReason::MemberHealthy,
            format!("{} is healthy", old.member),
            "to replace it all the same, add --force",
        )
    })
}

/// Removing would work, but etcd would then refuse the learner.
fn other_member_down(situation: Situation) -> Option<Refusal> {
    let (others, healthy) = (situation.bystanders().count(), situation.healthy_bystanders());
    let asks_only_for_quorum = |version: Version| {
        version >= Version::new(3, 6, 11)
            || (Version::new(3, 5, 30)..Version::new(3, 6, 0)).contains(&version)
    };
    let is_lenient = situation.seen.view.statuses().all(|status| asks_only_for_quorum(status.version));
    (healthy < others && !(is_lenient && healthy >= quorum(others + 1))).then(|| {
        Refusal::new(
            ReplaceReason::OtherMemberDown,
            format!("etcd would add no member while {}", situation.ailments()),
            "bring that member back, or remove it with `etcdctl member remove` and replace it afterwards, by its name",
        )
    })
}

fn other_learner(situation: Situation) -> Option<Refusal> {
    let mut members = situation.seen.view.members.iter().map(|view| &view.member);
    let learner = members.find(|member| member.is_learner && Some(member.id) != situation.journal.old)?;
    let observed = format!("{learner} is a learner, and etcd admits one at a time");
    Some(Refusal::new(ReplaceReason::OtherLearner, observed, "promote or remove it first"))
}

fn alarm(situation: Situation) -> Option<Refusal> {
    let alarm = situation.seen.alarms.iter().find(|alarm| Some(alarm.member) != situation.journal.old)?;
    let observed = format!("member {} has raised the alarm {}", alarm.member, alarm.kind);
    let fix = match alarm.kind {
        AlarmKind::NoSpace => "compact and defragment, then run `etcdctl alarm disarm`",
        AlarmKind::Corrupt => "replace that member first, or the new one might copy its data",
    };
    Some(Refusal::new(ReplaceReason::Alarm, observed, fix))
}
