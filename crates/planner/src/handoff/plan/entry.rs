//! Whether a machine may begin a handoff, take a place in one, or must wait for its turn.

use super::start;
use crate::handoff::model::{
    AttemptId, Check, ClaimId, Goal, Group, Phase, PlaceClaim, Record, Size, StoredKeys, Waivers, remedy,
};
use crate::refusal::Refusal;
use crate::text;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Entry {
    /// The machine begins a handoff. The checks judge any record that is there.
    First,
    Later,
    /// The machine has a place already, and has not started etcd.
    Resumed(PlaceClaim),
    /// With what stands in the way.
    Wait(String),
}

/// `awaited` is the handoff whose turn this machine has been waiting for.
pub fn entry(size: Size, keys: &StoredKeys, awaited: Option<AttemptId>) -> Result<Entry, Refusal> {
    size.require_odd()?;
    let under_way = keys.record.as_ref().filter(|record| record.phase != Phase::Complete);
    if awaited.is_some() && awaited != under_way.map(|record| record.attempt) {
        return Err(has_ended());
    }
    under_way.map_or(Ok(()), |record| require_same_size(size, record))?;
    require_current_agents(keys)?;
    // Beside a handoff to one machine there is no place to wait for.
    under_way.filter(|_| size.is_several()).map_or(Ok(Entry::First), turn_in)
}

/// The handoff that a machine is about to take part in.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Participation {
    pub attempt: AttemptId,
    pub claim: PlaceClaim,
    /// The complete handoff whose record this one replaces, and puts back if it is aborted.
    pub earlier_record: Option<Record>,
    /// The aborted handoff that this machine was part of, whose closing of admission does not keep it out.
    pub retries: Option<AttemptId>,
}

/// `past_attempts` are those that this machine remembers. `random` makes the numbers that are new.
pub fn part(
    entry: &Entry,
    size: Size,
    keys: &StoredKeys,
    past_attempts: &[AttemptId],
    random: u32,
) -> Participation {
    let joined = keys.record.as_ref().filter(|_| *entry != Entry::First);
    Participation {
        attempt: joined.map_or(AttemptId(random), |record| record.attempt),
        claim: match entry {
            Entry::Resumed(claim) => *claim,
            _ => PlaceClaim { wanted: size, id: ClaimId(random), is_first: joined.is_none() },
        },
        earlier_record: joined
            .map_or(keys.record.as_ref(), |_| super::details::record_after_abort(keys))
            .cloned(),
        retries: keys.closed().and_then(|it| it.aborted_attempt).filter(|it| past_attempts.contains(it)),
    }
}

/// Asked before the checks, which take time. The planner asks again when it writes.
pub fn require_admission(part: &Participation, keys: &StoredKeys, waived: &Waivers) -> Result<(), Refusal> {
    let closed = keys.closed().filter(|_| !waived.has(Check::AdmissionClosed));
    closed.map_or(Ok(()), |closed| start::require_no_abort(closed, part.retries))
}

/// `None` unless the record has a place for what this machine claimed in an earlier run.
pub fn resumed(
    size: Size,
    keys: &StoredKeys,
    (attempt, claim): (AttemptId, PlaceClaim),
) -> Option<Result<Entry, Refusal>> {
    let record = keys.record.as_ref().filter(|record| record.place_in(attempt, claim).is_some())?;
    Some(require_same_size(size, record).map(|()| Entry::Resumed(claim)))
}

pub fn require_current_agents(keys: &StoredKeys) -> Result<(), Refusal> {
    let outdated: Vec<_> = keys.agents.iter().filter(|it| it.is_outdated()).map(|it| &it.node).collect();
    if outdated.is_empty() {
        return Ok(());
    }
    let observed = format!(
        "`retire --on-handoff` on {} is of a release that cannot follow this handoff",
        text::list(outdated)
    );
    let fix = "install this release there, and run `etcd-handoff retire --on-handoff` again";
    Err(Check::OutdatedAgent.refuse(observed, fix))
}

fn require_same_size(size: Size, record: &Record) -> Result<(), Refusal> {
    let wanted = record.group.wanted;
    if size == wanted {
        return Ok(());
    }
    let observed = format!(
        "this machine asks for {}, and the handoff that began at {} is to {wanted}",
        text::count(size.count(), "new member"),
        record.started_at
    );
    let fix = format!("give every machine --members {wanted}, or run `etcd-handoff abort` and begin again");
    Err(Check::MemberCount.refuse(observed, fix))
}

fn turn_in(record: &Record) -> Result<Entry, Refusal> {
    let group = &record.group;
    if record.phase == Phase::Aborting {
        return Err(has_ended());
    }
    // Without legacy members, a handoff goes on with the machines that it has.
    let is_past_joining =
        record.phase == Phase::Removing || (record.phase == Phase::Retiring && record.switch.is_none());
    let is_held = matches!(group.goal(), Some(Goal::Hold | Goal::Switch)) || group.setback.is_some();
    let room = if is_held { group.open } else { group.wanted.count() };
    let staying: Vec<_> =
        group.places.iter().filter(|it| it.leaving.is_none()).map(|it| &it.node.name).collect();
    if staying.len() >= group.wanted.count() {
        let observed = format!("all {} places are taken, by {}", group.wanted, text::list(staying));
        let fix =
            format!("delete this machine; or take one of those out with {}", remedy::abort_machine(None));
        return Err(Check::NoOpenPlace.refuse(observed, fix));
    }
    if is_past_joining {
        return Err(has_ended());
    }
    if staying.len() >= room {
        let observed = format!(
            "the handoff holds with {}, since with one more the legacy members would be no quorum by themselves",
            text::list(staying)
        );
        let fix =
            "run `etcd-handoff finish` on a new machine, which opens the remaining places; then try again";
        return Err(Check::NoOpenPlace.refuse(observed, fix));
    }
    Ok(match group.in_transit() {
        Some(place) => Entry::Wait(format!("{} is {}", place.node.name, place.state())),
        None if group.places.len() >= group.open => Entry::Wait("the next place is not open yet".into()),
        None => Entry::Later,
    })
}

pub fn has_ended() -> Refusal {
    let fix = "see `etcd-handoff status`; after an abort, begin again with new machines";
    Check::NoOpenPlace.refuse("the handoff that this machine was to join has ended, or is about to", fix)
}

pub fn turn_never_came(obstacle: &str, group: Option<&Group>) -> Refusal {
    let take_out = group.and_then(Group::in_transit).map(|place| {
        let name = &place.node.name;
        format!("; if {name} is dead, run {}", remedy::abort_machine(Some(name)))
    });
    let fix = format!("see `etcd-handoff status`{}; then try again", take_out.unwrap_or_default());
    Check::NoOpenPlace.refuse(format!("this machine's turn has not come: {obstacle}"), fix)
}
