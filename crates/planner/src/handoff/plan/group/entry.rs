//! Whether a machine may begin a handoff, take a place in one, or must wait for its turn.

use crate::handoff::model::annex::Annex;
use crate::handoff::model::group::{Aim, Group};
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::{AttemptId, Phase, Record};
use crate::handoff::model::remedy;
use crate::handoff::model::size::Size;
use crate::refusal::Refusal;
use crate::text;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Entry {
    /// The checks judge any record that is there.
    First,
    Later,
    /// With what stands in the way.
    Wait(String),
}

/// `awaited` is the handoff whose turn this machine has been waiting for.
pub fn entry(
    size: Size,
    record: Option<&Record>,
    annex: &Annex,
    awaited: Option<AttemptId>,
) -> Result<Entry, Refusal> {
    size.require_odd()?;
    let under_way = record.filter(|record| record.phase != Phase::Complete);
    if awaited.is_some() && awaited != under_way.map(|record| record.attempt) {
        return Err(has_ended());
    }
    let wanted = annex.group.as_ref().map_or(Size::ONE, |group| group.wanted);
    under_way.map_or(Ok(()), |record| require_same_size(size, wanted, record))?;
    if size.is_several() {
        require_current_agents(annex)?;
    }
    under_way.zip(annex.group.as_ref()).map_or(Ok(Entry::First), |(record, group)| turn_in(record, group))
}

pub fn require_same_size(size: Size, wanted: Size, record: &Record) -> Result<(), Refusal> {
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

fn turn_in(record: &Record, group: &Group) -> Result<Entry, Refusal> {
    if record.phase == Phase::Aborting {
        return Err(has_ended());
    }
    // Without legacy members, a handoff goes on with the machines that it has.
    let is_past_joining = matches!(record.phase, Phase::Retiring | Phase::Removing);
    let is_held = group.aim() == Some(Aim::Hold) || group.setback.is_some();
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

/// Such an agent keeps its lease, and so would look armed.
pub fn require_current_agents(annex: &Annex) -> Result<(), Refusal> {
    if annex.outdated_agents.is_empty() {
        return Ok(());
    }
    let observed = format!(
        "`retire --on-handoff` on {} is of a release that cannot follow a handoff to several machines",
        text::list(&annex.outdated_agents)
    );
    let fix = "install this release there, and run `etcd-handoff retire --on-handoff` again";
    Err(Check::OutdatedAgent.refuse(observed, fix))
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
