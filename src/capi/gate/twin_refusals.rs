//! The words of the refusals that only a handoff to several machines can meet.

use std::net::IpAddr;
use std::time::Duration;

use super::machine::Machine;
use super::refusals::{GateReason, names};
use crate::capi::Reason;
use crate::handoff::model::group::{Aim, PlaceState};
use crate::handoff::model::progress::{PlaceProgress, ProgressConfigMap};
use crate::handoff::model::record::Phase;
use crate::refusal::Refusal;
use crate::text;

const REPLACE_IT: &str = "run `open-gate --retry`, which replaces that Machine and keeps the others";

/// All is well so far.
pub fn under_way(bulletin: &ProgressConfigMap) -> Refusal {
    let state = |it: &PlaceProgress| {
        let cause = it.cause.as_ref().map(|cause| format!(" ({cause})")).unwrap_or_default();
        format!("{} is {}{cause}", it.name, it.state)
    };
    let mut observed = format!(
        "the handoff is in the phase {}, with {} of {} places taken: {}",
        bulletin.phase,
        bulletin.machines.len(),
        bulletin.places_wanted,
        text::list(bulletin.machines.iter().map(state))
    );
    let is_settled = bulletin.machines.len() >= bulletin.places_open
        && bulletin.machines.iter().all(|it| it.state == PlaceState::Verified);
    if let Some(setback) = &bulletin.setback {
        observed += &format!("; it was refused ({}): {}", setback.name, setback.observed);
    } else if is_settled && bulletin.phase == Phase::Verified && bulletin.goal == Some(Aim::Hold) {
        observed += "; it holds until `etcd-handoff finish`";
    }
    let fix = "add --wait, which creates a Machine for each open place; `etcd-handoff finish --cluster NAME` ends a hold";
    Refusal::new(Reason::HandoffIncomplete, observed, fix)
}

pub fn booting(machine: &Machine) -> Refusal {
    let observed = format!("the Machine {} has not reported yet", machine.name());
    Refusal::new(Reason::HandoffIncomplete, observed, "add --wait")
}

pub fn no_handoff(machines: &[Machine]) -> Refusal {
    let observed = format!("no handoff is in progress for the Machines {}", names(machines));
    Refusal::new(
        Reason::HandoffIncomplete,
        observed,
        "after an abort, run `open-gate --retry` or `open-gate --give-up` at once",
    )
}

pub fn never_reported(machine: &Machine, within: Duration) -> Refusal {
    let observed = format!(
        "the Machine {} has not reported within {} of its creation; {}",
        machine.name(),
        text::duration(within),
        machine.provisioning()
    );
    let fix = format!(
        "it has reached neither etcd nor the API, so see its console; unless it is still booting, {REPLACE_IT}"
    );
    Refusal::new(GateReason::MachineSilent, observed, fix)
}

pub fn silent(occupant: &PlaceProgress) -> Refusal {
    let PlaceProgress { name, place, .. } = occupant;
    let observed =
        format!("{name} holds place {place}, but its guardian is gone, so the machine may be down");
    Refusal::new(GateReason::MachineSilent, observed, format!("if it stays down, {}", take_out(name)))
}

pub fn deleting(machine: &Machine, holds: Option<&PlaceProgress>) -> Refusal {
    let fix = holds.map_or(REPLACE_IT.into(), |occupant| take_out(&occupant.name));
    let observed = format!("the Machine {} is being deleted", machine.name());
    Refusal::new(Reason::MachineDeleting, observed, format!("do not release it by hand; {fix}"))
}

pub fn place_without_machine(name: &str, address: IpAddr, machines: &[Machine]) -> Refusal {
    let observed = format!(
        "{name} ({address}) holds a place, and no Machine of its own among {} has that name, address or provider ID",
        names(machines)
    );
    let fix = format!("if it is not one of them, run `etcd-handoff abort --machine {name} --cluster NAME`");
    Refusal::new(Reason::OtherMachine, observed, fix)
}

pub fn outdated(machine: &Machine) -> Refusal {
    let observed = format!(
        "KubeadmControlPlane does not call the Machine {} up to date, so it gets no twin",
        machine.name()
    );
    let fix = "if the template has changed, change it back; or run `etcd-handoff abort --cluster NAME`, then `open-gate --retry`";
    Refusal::new(GateReason::MachineOutdated, observed, fix)
}

pub fn left_out_of_the_result(machines: &[&Machine]) -> Refusal {
    let observed = format!("the handoff is complete without {}", names(machines.iter().copied()));
    Refusal::new(
        Reason::SeveralMachines,
        observed,
        "run `open-gate --retry`, which keeps the Machines that took part",
    )
}

pub fn all_hold_places(holders: &str) -> Refusal {
    let observed = format!("every Machine holds a place in the handoff: {holders}");
    let fix = format!(
        "to replace one, {}; to start over, run `etcd-handoff abort --cluster NAME` first",
        take_out("<its name>")
    );
    Refusal::new(Reason::StillAMember, observed, fix)
}

pub fn not_aborted(bulletin: &ProgressConfigMap) -> Refusal {
    let fix = match bulletin.phase.is_reversible() {
        true => "run `etcd-handoff abort --cluster NAME` first",
        false => "keep the Machines, since the legacy members are being removed",
    };
    Refusal::new(Reason::StillAMember, format!("the handoff is in the phase {}", bulletin.phase), fix)
}

pub fn abort_under_way() -> Refusal {
    let fix = "wait for `etcd-handoff abort` to end, or run it again; then repeat this";
    Refusal::new(Reason::StillAMember, "the handoff is still being aborted", fix)
}

/// Nothing says which Machines etcd needs, and the operator may have meant only one of them.
pub fn nothing_answers(cause: &str) -> Refusal {
    let observed = format!("{cause}; the control-plane endpoint does not answer either");
    let fix = "keep the Machines; run this where etcd can be reached, such as on a legacy control plane";
    Refusal::new(Reason::MembershipUnknown, observed, fix)
}

pub fn admission_out_of_reach(cause: &str) -> Refusal {
    let fix = "run this where etcd can be reached, or pass --etcd-endpoints; or see that cloud-init has ended on \
               each Machine that holds no place, and add --skip-check membership-unknown";
    Refusal::new(Reason::MembershipUnknown, cause, fix)
}

fn take_out(name: &str) -> String {
    format!("run `etcd-handoff abort --machine {name} --cluster NAME`, then `open-gate --retry`")
}
