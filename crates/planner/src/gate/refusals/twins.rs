//! What a handoff to several machines waits for.

use std::time::Duration;

use super::Reason::*;
use super::names;
use crate::gate::{Machine, Participant};
use crate::handoff::model::{Goal, PlaceProgress, PlaceState, ProgressConfigMap};
use crate::refusal::Refusal;
use crate::text;

const REPLACE_IT: &str = "run `open-gate --retry`, which replaces that Machine and keeps the others";

/// The handoff is proceeding normally, but is not complete.
pub fn under_way(progress: &ProgressConfigMap) -> Refusal {
    let ProgressConfigMap { phase, machines, places_wanted, .. } = progress;
    let states = text::list(machines.iter().map(|it| {
        let cause = it.cause.as_ref().map(|cause| format!(" ({cause})")).unwrap_or_default();
        format!("{} is {}{cause}", it.name, it.state)
    }));
    let taken = machines.len();
    let mut observed = format!(
        "the handoff is in the phase {phase}, with {taken} of {places_wanted} places taken: {states}"
    );
    let is_settled =
        taken >= progress.places_open && machines.iter().all(|it| it.state == PlaceState::Verified);
    if let Some(setback) = &progress.setback {
        observed += &format!("; it was refused ({}): {}", setback.name, setback.observed);
    } else if is_settled && phase.is_a_hold() && progress.goal.is_some_and(|goal| goal != Goal::Finish) {
        observed += "; it holds until `etcd-handoff finish`";
    }
    let fix = "add --wait, which creates a Machine for each open place; `etcd-handoff finish --cluster NAME` ends a hold";
    HandoffIncomplete.refuse(observed, fix)
}

pub fn booting(machine: &Machine) -> Refusal {
    HandoffIncomplete.refuse(format!("the Machine {} has not reported yet", machine.name()), "add --wait")
}

pub fn no_handoff(machines: &[Machine]) -> Refusal {
    let fix = "after an abort, run `open-gate --retry` or `open-gate --give-up` at once";
    HandoffIncomplete.refuse(format!("no handoff is in progress for the Machines {}", names(machines)), fix)
}

pub fn never_reported(machine: &Machine, within: Duration) -> Refusal {
    let (name, within, state) = (machine.name(), text::duration(within), machine.provisioning());
    let observed = format!("the Machine {name} has not reported within {within} of its creation; {state}");
    let fix = "it has reached neither etcd nor the API, so see its console; unless it is still booting";
    MachineSilent.refuse(observed, format!("{fix}, {REPLACE_IT}"))
}

pub fn silent(PlaceProgress { name, place, .. }: &PlaceProgress) -> Refusal {
    let observed =
        format!("{name} holds place {place}, but its guardian is gone, so the machine may be down");
    MachineSilent.refuse(observed, format!("if it stays down, {}", abort_machine_advice(name)))
}

pub fn deleting(machine: &Machine, holds: Option<&PlaceProgress>) -> Refusal {
    let fix = holds.map_or(REPLACE_IT.into(), |place| abort_machine_advice(&place.name));
    let observed = format!("the Machine {} is being deleted", machine.name());
    MachineDeleting.refuse(observed, format!("do not release it by hand; {fix}"))
}

pub fn place_without_machine((name, address): &Participant, machines: &[Machine]) -> Refusal {
    let observed = format!(
        "{name} ({address}) holds a place, and no Machine of its own among {} has that name, address or provider ID",
        names(machines)
    );
    let fix = format!("if it is not one of them, run `etcd-handoff abort --machine {name} --cluster NAME`");
    OtherMachine.refuse(observed, fix)
}

pub fn outdated(machine: &Machine) -> Refusal {
    let name = machine.name();
    let observed =
        format!("KubeadmControlPlane does not call the Machine {name} up to date, so it gets no twin");
    let fix = "if the template has changed, change it back; or run `etcd-handoff abort --cluster NAME`, then `open-gate --retry`";
    MachineOutdated.refuse(observed, fix)
}

pub fn left_out_of_the_result(machines: &[&Machine]) -> Refusal {
    let observed = format!("the handoff is complete without {}", names(machines.iter().copied()));
    SeveralMachines.refuse(observed, "run `open-gate --retry`, which keeps the Machines that took part")
}

pub fn abort_machine_advice(name: &str) -> String {
    format!("run `etcd-handoff abort --machine {name} --cluster NAME`, then `open-gate --retry`")
}
