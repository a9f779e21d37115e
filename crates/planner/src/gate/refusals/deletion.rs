//! Why `--retry` or `--give-up` deletes nothing.

use super::Reason::*;
use super::{abort_machine_advice, names};
use crate::etcd::Member;
use crate::gate::{Machine, Node, Participant, RecordSummary};
use crate::handoff::model::Phase;
use crate::refusal::Refusal;
use crate::text;

const ABORT_FIRST: &str = "run `etcd-handoff abort --cluster NAME` first";

pub fn too_late_to_retry() -> Refusal {
    let fix =
        "keep the first Machine, which may hold the only copy of the data; run open-gate without --retry";
    GateOpen.refuse("the gate is open, so a new Machine would join instead", fix)
}

pub fn too_late_to_give_up() -> Refusal {
    let fix = "keep the Cluster, whose Machines may hold the only copy of the data";
    GateOpen.refuse("the gate is open, so Cluster API runs this cluster", fix)
}

pub fn handoff_complete(node: &str) -> Refusal {
    let observed = format!("the handoff to {node} is complete, and the data is nowhere else");
    HandoffComplete.refuse(observed, "keep the Machine, and run `open-gate --wait`")
}

/// `machine` is a Machine's name, or a phrase such as "each Machine".
pub fn handoff_in_progress(record: &RecordSummary, machine: &str) -> Refusal {
    let (node, phase) = (&record.first_machine.name, record.phase);
    let observed = format!(
        "the handoff to {node} is in the phase {phase}, so {machine} may be or become an etcd member"
    );
    let keep = "keep the Machine, since the legacy members are being removed; run `etcd-handoff finish --cluster NAME`, \
                or follow docs/troubleshooting.md if it is lost";
    StillAMember.refuse(observed, if phase.is_reversible() { ABORT_FIRST } else { keep })
}

/// etcd does not answer, but the progress ConfigMap shows a handoff.
pub fn not_aborted(phase: Phase) -> Refusal {
    let keep = "keep the Machines, since the legacy members are being removed";
    let fix = if phase.is_reversible() { ABORT_FIRST } else { keep };
    StillAMember.refuse(format!("the handoff is in the phase {phase}"), fix)
}

pub fn abort_under_way() -> Refusal {
    let fix = "wait for `etcd-handoff abort` to end, or run it again; then repeat this";
    StillAMember.refuse("the handoff is still being aborted", fix)
}

pub fn all_hold_places(participants: &[Participant]) -> Refusal {
    let names = text::list(participants.iter().map(|(name, _)| name));
    let fix = format!("to replace one, {}; to start over, {ABORT_FIRST}", abort_machine_advice("<its name>"));
    StillAMember.refuse(format!("every Machine holds a place in the handoff: {names}"), fix)
}

/// The Machine is an etcd member, although no handoff is recorded for it.
pub fn still_a_member(member: &Member, machine: &Machine) -> Refusal {
    let observed =
        format!("{} is etcd member {} ({})", machine.name(), member.id, text::list(&member.peer_urls));
    let fix =
        "keep the Machine while it is a member; `etcd-handoff status --cluster NAME` shows the next step";
    StillAMember.refuse(observed, fix)
}

pub fn has_a_node(machine: &Machine, node: &Node, cause: &str) -> Refusal {
    let (machine, node) = (machine.name(), node.name());
    let observed = format!("{machine} has registered the Node {node}, so it may be an etcd member; {cause}");
    let fix = "keep the Machine; `etcd-handoff status --cluster NAME` shows the next step, and an abort deletes that Node";
    MembershipUnknown.refuse(observed, fix)
}

pub fn machines_without_cluster(machines: &[Machine]) -> Refusal {
    let observed =
        format!("the Cluster is gone, but the Machines {} remain, and may be etcd members", names(machines));
    let fix = "keep them and the Secrets until `etcd-handoff status` on a legacy control plane lists only the legacy members";
    MembershipUnknown.refuse(observed, fix)
}

pub fn etcd_unreachable(cause: &str) -> Refusal {
    let fix = "run this where etcd can be reached, or pass --etcd-endpoints; or see that `etcd-handoff status` \
               on a legacy control plane lists the members and no handoff, and add --skip-check membership-unknown";
    MembershipUnknown.refuse(cause, fix)
}

pub fn admission_out_of_reach(cause: &str) -> Refusal {
    let fix = "run this where etcd can be reached, or pass --etcd-endpoints; or see that cloud-init has ended on \
               each Machine that holds no place, and add --skip-check membership-unknown";
    MembershipUnknown.refuse(cause, fix)
}

/// Neither etcd nor the API answers. This cannot be waived, since it is unknown which Machines etcd needs.
pub fn nothing_answers(cause: &str) -> Refusal {
    let fix = "keep the Machines; run this where etcd can be reached, such as on a legacy control plane";
    MembershipUnknown.refuse(format!("{cause}; the control-plane endpoint does not answer either"), fix)
}

/// The legacy etcd also stops answering after a complete handoff. `doubt` says why one may have completed.
pub fn handoff_may_be_complete(cause: &str, doubt: &str) -> Refusal {
    let fix = "keep the Machine, which holds the only copy of the data if its handoff has completed; run this \
               where the endpoint and etcd can be reached, or pass --etcd-endpoints";
    MembershipUnknown.refuse(format!("{cause}; {doubt}"), fix)
}
