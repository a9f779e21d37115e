//! The refusals of `member replace`.

use super::observation::HostState;
use super::replacement::Replacement;
use crate::etcd::{AlarmKind, Hashes, MemberId, MemberView, quorum};
use crate::handoff::model::Phase;
use crate::member::journal::Journal;
use crate::refusal::{Reason, Refusal};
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

/// The field managers of Argo CD and Flux, which set no owner reference.
const GITOPS_MANAGERS: [&str; 3] = ["argocd-controller", "kustomize-controller", "helm-controller"];

/// What is read once, before a replacement begins.
#[derive(Debug, Default)]
pub struct Preflight {
    /// Whether the old member looks healthy, but [diverges](super::divergence) from the others.
    pub old_diverges: bool,
    /// That of the handoff whose record is in etcd.
    pub handoff: Option<Phase>,
}

pub fn before_starting(replacement: Replacement, preflight: &Preflight) -> Vec<Refusal> {
    let of_etcd = match no_quorum(replacement) {
        Some(refusal) => vec![Some(refusal)],
        None => vec![
            healthy(replacement).filter(|_| !preflight.old_diverges),
            other_member_down(replacement),
            other_learner(replacement),
            alarm(replacement),
        ],
    };
    let others = [unknown_owner(replacement), handoff_in_progress(preflight.handoff)];
    of_etcd.into_iter().chain(others).flatten().collect()
}

/// The old member, if only its [divergence](super::divergence) could lift the refusal `member-healthy`.
pub fn to_probe(replacement: Replacement, waived: &[ReplaceReason]) -> Option<MemberId> {
    let (old, view) = (&replacement.old()?.member, &replacement.seen.view);
    let is_refused = no_quorum(replacement).is_none()
        && healthy(replacement).is_some()
        && !waived.contains(&ReplaceReason::MemberHealthy);
    // A learner serves no reads, and the view's source would be compared with itself.
    (is_refused && !old.is_learner && old.id != view.source).then_some(old.id)
}

/// For a replacement that has ended. A mismatch ends it too, or it would block that of the member that is wrong.
pub fn data_mismatch(journal: &Journal) -> Option<Refusal> {
    let hashes = journal.comparison.as_ref()?.mismatch.as_ref()?;
    Some(Refusal::new(
        ReplaceReason::DataMismatch,
        format!("{} is replaced, but the members hold different data: {hashes}", journal.identity.name),
        "the new member has copied the leader; decide which members are wrong, and replace those with --force",
    ))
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

fn no_quorum(replacement: Replacement) -> Option<Refusal> {
    let (view, name) = (&replacement.seen.view, &replacement.journal.identity.name);
    let (observed, fix) = if replacement.other_voters().next().is_none() {
        (
            format!("{name} is the only voter that it knows of, so there is nobody to copy the data from"),
            "if it has restarted on empty data and there are others, name one with --endpoints; else run `etcd-handoff recover --from-snapshot FILE`",
        )
    } else if !view.has_quorum {
        (
            format!(
                "etcd has no quorum, so its membership cannot change ({})",
                text::list(view.members.iter().filter_map(MemberView::ailment))
            ),
            "bring other members back; if they are lost for good, `etcd-handoff status` shows how to recover",
        )
    } else if !replacement.can_spare_old() {
        (
            format!(
                "without {name}, {} would be healthy, which is no quorum (down: {})",
                text::count(replacement.survivors().count(), "voter"),
                replacement.ailments()
            ),
            "repair or add other members first",
        )
    } else {
        return None;
    };
    Some(Refusal::new(ReplaceReason::NoQuorum, observed, fix))
}

fn healthy(replacement: Replacement) -> Option<Refusal> {
    let old = replacement.old()?;
    let is_corrupt = replacement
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
fn other_member_down(replacement: Replacement) -> Option<Refusal> {
    let (others, healthy) = (replacement.other_voters().count(), replacement.survivors().count());
    let asks_only_for_quorum = |version: Version| {
        version >= Version::new(3, 6, 11)
            || (Version::new(3, 5, 30)..Version::new(3, 6, 0)).contains(&version)
    };
    let is_lenient = replacement.seen.view.statuses().all(|status| asks_only_for_quorum(status.version));
    (healthy < others && !(is_lenient && healthy >= quorum(others + 1))).then(|| {
        Refusal::new(
            ReplaceReason::OtherMemberDown,
            format!("etcd would add no member while {}", replacement.ailments()),
            "bring that member back, or remove it with `etcdctl member remove` and replace it afterwards, by its name",
        )
    })
}

fn other_learner(replacement: Replacement) -> Option<Refusal> {
    let mut members = replacement.seen.view.members.iter().map(|view| &view.member);
    let learner = members.find(|member| member.is_learner && Some(member.id) != replacement.journal.old)?;
    let observed = format!("{learner} is a learner, and etcd admits one at a time");
    Some(Refusal::new(ReplaceReason::OtherLearner, observed, "promote or remove it first"))
}

fn alarm(replacement: Replacement) -> Option<Refusal> {
    let alarm = replacement.seen.alarms.iter().find(|alarm| Some(alarm.member) != replacement.journal.old)?;
    let observed = format!("member {} has raised the alarm {}", alarm.member, alarm.kind);
    let fix = match alarm.kind {
        AlarmKind::NoSpace => "compact and defragment, then run `etcdctl alarm disarm`",
        AlarmKind::Corrupt => "replace that member first, or the new one might copy its data",
    };
    Some(Refusal::new(ReplaceReason::Alarm, observed, fix))
}

/// A launcher needs no edit of the StatefulSet, and the replacement pauses Kubermatic's Cluster itself.
fn unknown_owner(replacement: Replacement) -> Option<Refusal> {
    let HostState::StatefulSet(set) = &replacement.seen.host else { return None };
    let saved = replacement.journal.stateful_set.as_ref().filter(|_| !set.has_launcher)?;
    let gitops = set.field_managers.iter().find(|manager| GITOPS_MANAGERS.contains(&manager.as_str()));
    let controller = set.controller.as_ref().filter(|_| saved.owner.is_none()).or(gitops)?;
    Some(Refusal::new(
        ReplaceReason::UnknownOwner,
        format!(
            "{controller} controls the StatefulSet, and might undo its edits while {} is down",
            saved.pod
        ),
        "pause that controller yourself, and add --skip-check unknown-owner",
    ))
}

/// A handoff knows the legacy members by ID, so it would leave the new member behind.
fn handoff_in_progress(phase: Option<Phase>) -> Option<Refusal> {
    let phase = phase.filter(|phase| *phase != Phase::Complete)?;
    let observed = format!("a handoff is in the phase {phase}, and would not know the new member");
    Some(Refusal::new(
        ReplaceReason::HandoffInProgress,
        observed,
        "run `etcd-handoff abort` or `finish` first",
    ))
}
