//! Machines of which Cluster API knows no address and no provider ID while the gate is closed.

use super::several::{aborted, complete, holding};
use super::*;
use crate::handoff::model::PlaceState;

const WAITS: &str = "await handoff-incomplete";

impl Observation {
    fn without_addresses(self) -> Self {
        self.with(|it| it.objects.machines.iter_mut().for_each(|machine| machine.status.addresses.clear()))
    }

    /// The oldest `count` Machines have their Nodes noted.
    fn noted(mut self, count: usize) -> Self {
        for (index, machine) in self.objects.machines.iter_mut().take(count).enumerate() {
            annotate(machine, NODE_ANNOTATION, &format!("host-{index}"));
        }
        self
    }

    fn registered(self, name: &str, at: &str) -> Self {
        self.with(|it| it.progress_nodes.push(object(name, at)))
    }

    fn identified(self) -> Self {
        self.with(Self::identify_by_elimination)
    }
}

#[test]
fn the_providers_machine_tells_the_address_or_the_host() {
    let with = |own: Value| {
        holding(2, 2).with(|it| {
            it.objects.machines[1].status.addresses.clear();
            it.objects.machines[1].learn_from(parse(own))
        })
    };
    let at = |address: &str| json!({"addresses": [{"address": address}]});
    let on_a_host = json!({"annotations": {"metal3.io/BareMetalHost": "fleet/host-1"}});
    assert_eq!(with(json!({"status": at("10.77.0.5")})).plan(WAIT), WAITS);
    assert_eq!(with(json!({"status": at("10.77.0.5/26")})).plan(WAIT), WAITS);
    assert_eq!(with(json!({"metadata": on_a_host, "status": at("172.22.0.9")})).plan(WAIT), WAITS);
    let elsewhere = with(json!({"status": at("172.22.0.9")})).registered("host-1", NOON).identified();
    assert_eq!(elsewhere.plan(WAIT), "await other-machine");
}

#[test]
fn a_machines_node_is_noted_before_its_twin_is_made() {
    let first = holding(1, 1).without_addresses().registered("host-0", NOON).identified();
    assert_eq!(
        first.plan(WAIT),
        format!(
            "note that the Machine first runs host-0; create the KubeadmConfig prod-control-plane-x7x7x; {WAITS}"
        )
    );
    assert_eq!(first.plan(PLAIN), WAITS);
    let second = holding(2, 2).without_addresses().noted(1).registered("host-1", NOON).identified();
    assert_eq!(second.plan(WAIT), format!("note that the Machine second runs host-1; {WAITS}"));
    assert_eq!(second.plan(RETRY), "refuse still-a-member");
}

#[test]
fn a_machine_that_is_joining_is_awaited_quietly() {
    let joining =
        |it: &mut Observation| it.progress.as_mut().unwrap().machines[0].state = PlaceState::Joining;
    assert_eq!(holding(1, 1).without_addresses().with(joining).identified().plan(WAIT), WAITS);
}

#[test]
fn nothing_is_guessed_while_there_is_a_choice_or_the_node_is_older() {
    let either = holding(2, 1).without_addresses().registered("host-0", NOON).identified();
    assert_eq!([either.plan(WAIT), either.plan(RETRY)], ["await other-machine"; 2]);
    let replaced = holding(1, 1).without_addresses().registered("host-0", LAST_YEAR).identified();
    assert_eq!(replaced.plan(WAIT), "await other-machine");
    let other_id = booting().result(OWN_ADDRESS, NOON).without_addresses().provider_ids("a", "b");
    assert_eq!(other_id.identified().plan(PLAIN), "refuse other-machine");
}

#[test]
fn the_gate_opens() {
    assert_eq!(booting().result(OWN_ADDRESS, NOON).without_addresses().identified().plan(PLAIN), OPENS);
    assert_eq!(complete(3).without_addresses().noted(2).identified().plan(PLAIN), OPENS);
    assert_eq!(complete(3).without_addresses().noted(1).identified().plan(PLAIN), "refuse other-machine");
}

#[test]
fn a_twin_that_has_failed_is_named_and_replaced() {
    let failure = |name: &str| parse(json!({"format": 2, "name": name, "cause": "no disk", "at": NOON}));
    let failed = |name| holding(2, 1).without_addresses().noted(1).with(|it| it.failure = failure(name));
    let seen = failed("host-1").identified();
    assert_eq!(seen.plan(WAIT), "await machine-failed");
    assert!(seen.plan(RETRY).starts_with("close admission until second is gone; delete the Machine second;"));
    assert_eq!(failed("host-0").plan(WAIT), WAITS);
    assert!(aborted(2).without_addresses().noted(1).identified().plan(RETRY).ends_with("retried"));
}
