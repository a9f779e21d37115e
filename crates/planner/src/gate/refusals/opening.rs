//! Why the gate stays closed, or the legacy Nodes stay.

use super::Reason::*;
use super::{Reason, names};
use crate::gate::stranded::{self, Cause};
use crate::gate::{AtEndpoint, Machine, Node, Objects, Pod, Published, Secret};
use crate::handoff::model::{Check, FailedMachine, NewMember};
use crate::refusal::Refusal;
use crate::text;

const REACH_THE_ENDPOINT: &str =
    "run this where the control-plane endpoint can be reached, and check that it has a backend";
const AWAIT_THE_HANDOFF: &str = "add --wait; `etcd-handoff status --cluster NAME` shows where it stands, and \
                                 `etcd-handoff finish --cluster NAME` ends a hold";

pub fn cluster_missing(namespace: &str, what: &str) -> Refusal {
    let fix = "apply the template, or name the right place with --namespace and --context";
    ClusterMissing.refuse(format!("the namespace {namespace} has no {what}"), fix)
}

pub fn foreign_secret(secret: &Secret) -> Refusal {
    let fix = "if it is a gate that lost its annotation, delete it by hand once the handoff is complete";
    ForeignSecret
        .refuse(format!("the Secret {} is neither the gate nor Cluster API's own", secret.name()), fix)
}

pub fn ca_missing(objects: &Objects) -> Refusal {
    let observed = format!("the Secret {}-ca is missing", objects.cluster.name());
    KeyMissing.refuse(observed, "create it with `generate secrets`")
}

/// The Cluster has none of the legacy cluster's Secrets.
pub fn secrets_missing(objects: &Objects, gates_elsewhere: &[String]) -> Refusal {
    let (name, namespace) = (objects.cluster.name(), objects.cluster.namespace());
    let ca = if objects.ca.is_some() { "Cluster API has made a new CA there" } else { "no CA either" };
    let mut observed = format!("the namespace {namespace} has no gate for {name}, and {ca}");
    if !gates_elsewhere.is_empty() {
        observed += &format!("; the Secrets are in the namespace {}", text::list(gates_elsewhere));
    }
    let fix = format!(
        "the output of `generate secrets {name} --namespace {namespace}` must exist before the Cluster does; \
         follow \"If the gate is missing\" in docs/troubleshooting.md"
    );
    GateMissing.refuse(observed, fix)
}

/// The Cluster has a CA that someone supplied, but no gate.
pub fn gate_missing(objects: &Objects, endpoint: &AtEndpoint) -> Refusal {
    let (handoff, fix) = match endpoint {
        AtEndpoint::Unreachable { cause } => {
            (format!("the result cannot be read: {cause}"), REACH_THE_ENDPOINT)
        }
        AtEndpoint::Unconfirmed => return unsigned_result(),
        AtEndpoint::NoResult { .. } | AtEndpoint::Published(_) => (
            "its handoff has not completed".into(),
            "if you work without the gate on purpose, add --wait; otherwise follow \"If the gate is missing\" in \
             docs/troubleshooting.md at once, since nothing keeps KubeadmControlPlane from removing the legacy members",
        ),
    };
    let name = objects.cluster.name();
    GateMissing
        .refuse(format!("the Cluster {name} has no gate and no sign that one was opened, and {handoff}"), fix)
}

pub fn gate_returned(objects: &Objects) -> Refusal {
    let (name, namespace) = (objects.cluster.name(), objects.cluster.namespace());
    let observed = format!(
        "the Secret {name}-kubeconfig is the gate again, although it had been opened, so Cluster API cannot reach the cluster"
    );
    let fix = format!(
        "keep the Machines; take that Secret out of Git or whatever applied it, then run \
         `kubectl delete secret {name}-kubeconfig --namespace {namespace}`, and KubeadmControlPlane writes a real one"
    );
    GateReturned.refuse(observed, fix)
}

pub fn cluster_deleting(objects: &Objects) -> Refusal {
    let fix = "do not release its Machines by hand; run `open-gate --give-up`, which does so only if etcd does not need them";
    ClusterDeleting.refuse(format!("the Cluster {} is being deleted", objects.cluster.name()), fix)
}

pub fn machine_failed(reason: Reason, machine: &Machine, failure: &FailedMachine) -> Refusal {
    let observed = format!("the Machine {} has failed: {}", machine.name(), failure.cause);
    let fixes = text::joined(failure.refusals.iter().map(|refusal| &refusal.fix), "; ");
    let fix = if fixes.is_empty() { "remove the cause" } else { &fixes };
    reason.refuse(observed, format!("{fix}; then run `open-gate --retry`, which replaces that Machine"))
}

pub fn machine_missing() -> Refusal {
    let fix = "add --wait, and see `clusterctl describe cluster` if none appears";
    MachineMissing.refuse("the control plane has no Machine yet", fix)
}

pub fn machine_deleting(machine: &Machine) -> Refusal {
    let fix =
        "do not release it by hand; run `open-gate --retry`, which does so only if etcd does not need it";
    MachineDeleting.refuse(format!("the Machine {} is being deleted", machine.name()), fix)
}

pub fn several_machines(machines: &[&Machine]) -> Refusal {
    let observed =
        format!("behind the gate there should be one Machine, not {}", names(machines.iter().copied()));
    let fix = "if the gate was closed on a cluster that Cluster API already runs, delete its kubeconfig Secret by hand";
    SeveralMachines.refuse(observed, fix)
}

/// The result at the endpoint, or why there is none.
pub fn result_at(endpoint: &AtEndpoint) -> Result<&Published, Refusal> {
    Err(match endpoint {
        AtEndpoint::Published(published) => return Ok(published),
        AtEndpoint::Unconfirmed => unsigned_result(),
        AtEndpoint::NoResult { endpoint } => HandoffIncomplete
            .refuse(format!("{endpoint} answers, but no handoff has completed there"), AWAIT_THE_HANDOFF),
        AtEndpoint::Unreachable { cause } => {
            EndpointUnreachable.refuse(format!("cannot read the result: {cause}"), REACH_THE_ENDPOINT)
        }
    })
}

fn unsigned_result() -> Refusal {
    Check::UnsignedResult.refuse(
        "the result is not signed, so either an earlier release wrote it or it is forged; etcd cannot be read from here",
        "run this where etcd can be reached; or see that `etcd-handoff status` on a new machine shows the phase \
         complete, and run `open-gate --skip-check unsigned-result`",
    )
}

pub fn only_an_earlier_result(published: &Published, machine: &Machine) -> Refusal {
    let (nodes, at, machine) = (published.node_names(), &published.result.completed_at, machine.name());
    let observed =
        format!("the last handoff, to {nodes}, completed at {at}, before the Machine {machine} was created");
    HandoffIncomplete.refuse(observed, AWAIT_THE_HANDOFF)
}

pub fn other_machine(member: &NewMember, machines: &[&Machine]) -> Refusal {
    let described = text::list(machines.iter().map(|machine| {
        let (addresses, id) = (text::list(machine.addresses()), machine.provider_id().unwrap_or("none"));
        format!("{} (addresses: {addresses}; providerID: {id})", machine.name())
    }));
    let NewMember { node_name, node_address, .. } = member;
    let subject = if machines.len() == 1 { "Machine is" } else { "Machines are" };
    let observed = format!("the handoff went to {node_name} ({node_address}), but the {subject} {described}");
    let fix = "KubeadmControlPlane would remove the member that holds the data; check the Cluster's name and \
               endpoint, and if these are one machine after all, delete the kubeconfig Secret by hand";
    OtherMachine.refuse(observed, fix)
}

pub fn not_full_size(shortfall: String) -> Refusal {
    NotFullSize.refuse(shortfall, "add --wait, and see `clusterctl describe cluster` if it does not grow")
}

pub fn workers_unknown() -> Refusal {
    let observed = "the result does not name the legacy workers, as when an earlier release wrote it";
    WorkersUnknown.refuse(observed, "replace them with `kubectl drain` and `kubectl delete node`")
}

pub fn no_new_worker(next: &Node) -> Refusal {
    let name = next.name();
    let observed =
        format!("no worker of a Machine is Ready and schedulable, so the pods of {name} have nowhere to go");
    NoNewWorker.refuse(observed, "scale a MachineDeployment up, and add --wait")
}

pub fn stranded_pods(pods: &[(&Pod, Cause)]) -> Refusal {
    let noun = if pods.iter().all(|(pod, _)| pod.stands_for.is_none()) { "pod" } else { "workload" };
    let observed =
        format!("a drain would strand {}: {}", text::count(pods.len(), noun), stranded::described(pods));
    let fix = "With --wait the drain then goes on by itself. To give these pods up instead, add --skip-check stranded-pod";
    StrandedPod.refuse(observed, format!("{}. {fix}", stranded::remedies(pods)))
}
