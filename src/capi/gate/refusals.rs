//! The words of the gate's refusals.
//!
//! After a handoff the first Machine holds the only live copy of the data, and from here a completed
//! handoff can look like one that never began. So no fix says to delete a Machine or the Cluster.

use serde_json::Value;

use super::machine::{Machine, provider_id};
use super::sight::{AtEndpoint, Objects, Published};
use crate::capi::Reason;
use crate::etcd::Member;
use crate::handoff::model::group::FailedMachine;
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::Record;
use crate::handoff::model::result::NewMember;
use crate::kube::{name_of, namespace_of};
use crate::refusal::Refusal;
use crate::text;

const REACH_THE_ENDPOINT: &str =
    "run this where the control-plane endpoint can be reached, and check that it has a backend";

/// Beside [`Reason`], which is public and so cannot grow.
#[derive(Debug, Clone, Copy, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum GateReason {
    GateMissing,
    MachineFailed,
    MachineSilent,
    MachineOutdated,
    GateReturned,
    ClusterDeleting,
    NoNewWorker,
    WorkersUnknown,
    PolicyMissing,
}

impl crate::refusal::Reason for GateReason {}

pub fn names<'a>(machines: impl IntoIterator<Item = &'a Machine>) -> String {
    text::list(machines.into_iter().map(Machine::name))
}

pub fn cluster_missing(namespace: &str, what: &str) -> Refusal {
    let fix = "apply the template, or name the right place with --namespace and --context";
    Refusal::new(Reason::ClusterMissing, format!("the namespace {namespace} has no {what}"), fix)
}

pub fn foreign_secret(secret: &Value) -> Refusal {
    let observed = format!("the Secret {} is neither the gate nor Cluster API's own", name_of(secret));
    let fix = "if it is a gate that lost its annotation, delete it by hand once the handoff is complete";
    Refusal::new(Reason::ForeignSecret, observed, fix)
}

pub fn ca_missing(objects: &Objects) -> Refusal {
    let observed = format!("the Secret {}-ca is missing", name_of(&objects.cluster));
    Refusal::new(Reason::KeyMissing, observed, "create it with `generate secrets`")
}

/// The Cluster has none of the legacy cluster's Secrets.
pub fn secrets_missing(objects: &Objects, gates_elsewhere: &[String]) -> Refusal {
    let name = name_of(&objects.cluster);
    let namespace = namespace_of(&objects.cluster);
    let ca = if objects.ca.is_some() { "Cluster API has made a new CA there" } else { "no CA either" };
    let mut observed = format!("the namespace {namespace} has no gate for {name}, and {ca}");
    if !gates_elsewhere.is_empty() {
        observed += &format!("; the Secrets are in the namespace {}", text::list(gates_elsewhere));
    }
    let fix = format!(
        "the output of `generate secrets {name} --namespace {namespace}` must exist before the Cluster does; \
         follow \"If the gate is missing\" in docs/troubleshooting.md"
    );
    Refusal::new(GateReason::GateMissing, observed, fix)
}

/// The Cluster has a CA that someone supplied, but no gate.
pub fn gate_missing(objects: &Objects, endpoint: &AtEndpoint) -> Refusal {
    let (handoff, fix) = match endpoint {
        AtEndpoint::Unreachable(cause) => (format!("the result cannot be read: {cause}"), REACH_THE_ENDPOINT),
        AtEndpoint::Unconfirmed => return unsigned_result(),
        AtEndpoint::NoResult(_) | AtEndpoint::Published(_) => (
            "its handoff has not completed".into(),
            "if you work without the gate on purpose, add --wait; otherwise follow \"If the gate is missing\" in \
             docs/troubleshooting.md at once, since nothing keeps KubeadmControlPlane from removing the legacy members",
        ),
    };
    let name = name_of(&objects.cluster);
    let observed = format!("the Cluster {name} has no gate and no sign that one was opened, and {handoff}");
    Refusal::new(GateReason::GateMissing, observed, fix)
}

pub fn gate_open() -> Refusal {
    let fix =
        "keep the first Machine, which may hold the only copy of the data; run open-gate without --retry";
    Refusal::new(Reason::GateOpen, "the gate is open, so a new Machine would join instead", fix)
}

pub fn too_late_to_give_up() -> Refusal {
    let fix = "keep the Cluster, whose Machines may hold the only copy of the data";
    Refusal::new(Reason::GateOpen, "the gate is open, so Cluster API runs this cluster", fix)
}

pub fn gate_returned(objects: &Objects) -> Refusal {
    let (name, namespace) = (name_of(&objects.cluster), namespace_of(&objects.cluster));
    let observed = format!(
        "the Secret {name}-kubeconfig is the gate again, although it had been opened, so Cluster API cannot reach the cluster"
    );
    let fix = format!(
        "keep the Machines; take that Secret out of Git or whatever applied it, then run \
         `kubectl delete secret {name}-kubeconfig --namespace {namespace}`, and KubeadmControlPlane writes a real one"
    );
    Refusal::new(GateReason::GateReturned, observed, fix)
}

pub fn cluster_deleting(objects: &Objects) -> Refusal {
    let observed = format!("the Cluster {} is being deleted", name_of(&objects.cluster));
    let fix = "do not release its Machines by hand; run `open-gate --give-up`, which does so only if etcd does not need them";
    Refusal::new(GateReason::ClusterDeleting, observed, fix)
}

pub fn machine_failed(
    reason: impl crate::refusal::Reason,
    machine: &Machine,
    failure: &FailedMachine,
) -> Refusal {
    let observed = format!("the Machine {} has failed: {}", machine.name(), failure.cause);
    let fixes = text::joined(failure.refusals.iter().map(|refusal| &refusal.fix), "; ");
    let fix = if fixes.is_empty() { "remove the cause" } else { &fixes };
    Refusal::new(
        reason,
        observed,
        format!("{fix}; then run `open-gate --retry`, which replaces that Machine"),
    )
}

pub fn no_new_worker(next: &Value) -> Refusal {
    let observed = format!(
        "no worker of a Machine is Ready and schedulable, so the pods of {} have nowhere to go",
        name_of(next)
    );
    Refusal::new(GateReason::NoNewWorker, observed, "scale a MachineDeployment up, and add --wait")
}

pub fn workers_unknown() -> Refusal {
    let observed = "the result does not name the legacy workers, as when an earlier release wrote it";
    Refusal::new(
        GateReason::WorkersUnknown,
        observed,
        "replace them with `kubectl drain` and `kubectl delete node`",
    )
}

pub fn machine_missing() -> Refusal {
    let fix = "add --wait, and see `clusterctl describe cluster` if none appears";
    Refusal::new(Reason::MachineMissing, "the control plane has no Machine yet", fix)
}

pub fn machine_deleting(machine: &Machine) -> Refusal {
    let fix =
        "do not release it by hand; run `open-gate --retry`, which does so only if etcd does not need it";
    Refusal::new(Reason::MachineDeleting, format!("the Machine {} is being deleted", machine.name()), fix)
}

pub fn several_machines(machines: &[&Machine]) -> Refusal {
    let names = names(machines.iter().copied());
    let fix = "if the gate was closed on a cluster that Cluster API already runs, delete its kubeconfig Secret by hand";
    Refusal::new(
        Reason::SeveralMachines,
        format!("behind the gate there should be one Machine, not {names}"),
        fix,
    )
}

pub fn endpoint_unreachable(cause: &str) -> Refusal {
    Refusal::new(Reason::EndpointUnreachable, format!("cannot read the result: {cause}"), REACH_THE_ENDPOINT)
}

pub fn no_result(endpoint: &str) -> Refusal {
    handoff_incomplete(format!("{endpoint} answers, but no handoff has completed there"))
}

pub fn unsigned_result() -> Refusal {
    Check::UnsignedResult.refuse(
        "the result is not signed, so either an earlier release wrote it or it is forged; etcd cannot be read from here",
        "run this where etcd can be reached; or see that `etcd-handoff status` on a new machine shows the phase \
         complete, and run `open-gate --skip-check unsigned-result`",
    )
}

pub fn only_an_earlier_result(published: &Published, machine: &Machine) -> Refusal {
    handoff_incomplete(format!(
        "the last handoff, to {}, completed at {}, before the Machine {} was created",
        published.node_names(),
        published.result.completed_at,
        machine.name()
    ))
}

fn handoff_incomplete(observed: String) -> Refusal {
    let fix = "add --wait; `etcd-handoff status --cluster NAME` shows where it stands, and `etcd-handoff finish --cluster NAME` ends a hold";
    Refusal::new(Reason::HandoffIncomplete, observed, fix)
}

pub fn other_machine(heir: &NewMember, machines: &[&Machine]) -> Refusal {
    let described = machines.iter().map(|machine| {
        let (addresses, id) = (text::list(machine.addresses()), provider_id(&machine.0).unwrap_or("none"));
        format!("{} (addresses: {addresses}; providerID: {id})", machine.name())
    });
    let observed = format!(
        "the handoff went to {} ({}), but the {} {}",
        heir.node_name,
        heir.node_address,
        if machines.len() == 1 { "Machine is" } else { "Machines are" },
        text::list(described),
    );
    let fix = "KubeadmControlPlane would remove the member that holds the data; check the Cluster's name and \
               endpoint, and if these are one machine after all, delete the kubeconfig Secret by hand";
    Refusal::new(Reason::OtherMachine, observed, fix)
}

pub fn not_full_size(shortfall: String) -> Refusal {
    let fix = "add --wait, and see `clusterctl describe cluster` if it does not grow";
    Refusal::new(Reason::NotFullSize, shortfall, fix)
}

pub fn handoff_complete(node: &str) -> Refusal {
    let observed = format!("the handoff to {node} is complete, and the data is nowhere else");
    Refusal::new(Reason::HandoffComplete, observed, "keep the Machine, and run `open-gate --wait`")
}

/// `machine` is a Machine's name, or words for any of them.
pub fn handoff_in_progress(record: &Record, machine: &str) -> Refusal {
    let observed = format!(
        "the handoff to {} is in the phase {}, so {machine} may be or become an etcd member",
        record.new_node.name, record.phase,
    );
    let fix = if record.phase.is_reversible() {
        "run `etcd-handoff abort --cluster NAME` first"
    } else {
        "keep the Machine, since the legacy members are being removed; run `etcd-handoff finish --cluster NAME`, \
         or follow docs/troubleshooting.md if it is lost"
    };
    Refusal::new(Reason::StillAMember, observed, fix)
}

/// The Machine is a member, and no record says why.
pub fn still_a_member(member: &Member, machine: &Machine) -> Refusal {
    let observed =
        format!("{} is etcd member {} ({})", machine.name(), member.id, text::list(&member.peer_urls));
    let fix =
        "keep the Machine while it is a member; `etcd-handoff status --cluster NAME` shows the next step";
    Refusal::new(Reason::StillAMember, observed, fix)
}

pub fn has_a_node(machine: &Machine, node: &Value, cause: &str) -> Refusal {
    let observed = format!(
        "{} has registered the Node {}, so it may be an etcd member; {cause}",
        machine.name(),
        name_of(node)
    );
    let fix = "keep the Machine; `etcd-handoff status --cluster NAME` shows the next step, and an abort deletes that Node";
    Refusal::new(Reason::MembershipUnknown, observed, fix)
}

pub fn machines_without_cluster(machines: &[Machine]) -> Refusal {
    let observed =
        format!("the Cluster is gone, but the Machines {} remain, and may be etcd members", names(machines));
    let fix = "keep them and the Secrets until `etcd-handoff status` on a legacy control plane lists only the legacy members";
    Refusal::new(Reason::MembershipUnknown, observed, fix)
}

pub fn etcd_unreachable(cause: &str) -> Refusal {
    let fix = "run this where etcd can be reached, or pass --etcd-endpoints; or see that `etcd-handoff status` \
               on a legacy control plane lists the members and no handoff, and add --skip-check membership-unknown";
    Refusal::new(Reason::MembershipUnknown, cause, fix)
}

/// The legacy etcd does not answer after a completed handoff either, and the endpoint does not rule that out.
pub fn handoff_may_be_complete(cause: &str, doubt: &str) -> Refusal {
    let fix = "keep the Machine, which holds the only copy of the data if its handoff has completed; run this \
               where the endpoint and etcd can be reached, or pass --etcd-endpoints";
    Refusal::new(Reason::MembershipUnknown, format!("{cause}; {doubt}"), fix)
}
