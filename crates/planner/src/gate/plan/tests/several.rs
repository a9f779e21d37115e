//! Handoffs to three machines: `first`, `second` and `third`.

use std::net::IpAddr;

use super::*;
use crate::gate::cluster_api::{ControlPlaneSpec, KubeadmConfig};
use crate::gate::twin::{ATTEMPT_LABEL, PLACE_LABEL};
use crate::handoff::model::{PlaceProgress, PlaceState, ProgressConfigMap, Size};

const NAMES: [&str; 4] = ["first", "second", "third", "fourth"];
const JUST_NOW: &str = "2026-06-01T11:59:00Z";
const WAITS: &str = "await handoff-incomplete";
const BEGINS_A_TWIN: &str = "create the KubeadmConfig prod-control-plane-x7x7x; await handoff-incomplete";

fn address(index: usize) -> IpAddr {
    [10, 77, 0, 4 + index as u8].into()
}

/// Host names are not the Machines' names.
fn host(index: usize) -> String {
    format!("host-{index}")
}

fn config(name: &str, created: &str, made_for: Option<(&str, &str)>) -> KubeadmConfig {
    let mut config: KubeadmConfig = object(name, created);
    (config.kind, config.spec) = ("KubeadmConfig".into(), json!({"of": name}));
    config.metadata.labels =
        made_for.map(|(attempt, place)| parse(json!({ATTEMPT_LABEL: attempt, PLACE_LABEL: place})));
    config
}

/// Several Machines, of which the oldest `placed` are verified. Two places are open.
pub fn holding(machines: usize, placed: usize) -> Observation {
    let machine = |index: usize| {
        let (name, created) = (NAMES[index], if index == 0 { MORNING } else { JUST_NOW });
        let mut machine = protected_machine(name, created, &address(index).to_string());
        machine.metadata.labels = (index > 0).then(|| parse(json!({PLACE_LABEL: index.to_string()})));
        machine.spec = parse(json!({"bootstrap": {"configRef": {"name": name}, "dataSecretName": name}}));
        machine.status.conditions = conditions(&["UpToDate"]);
        machine
    };
    let place = |index: usize| json!({"place": index + 1, "name": host(index), "address": address(index), "state": "verified", "isSilent": false});
    let participants = (0..placed).map(|index| (host(index), address(index))).collect();
    let mut seen = booting()
        .record(Phase::Verified, NOON)
        .keys(|keys| keys.record.as_mut().unwrap().participants = Some(participants));
    seen.objects.machines = (0..machines).map(machine).collect();
    seen.objects.members = Size(3);
    let template = json!({"infrastructureRef": {"kind": "DevMachineTemplate"}});
    seen.objects.control_plane.spec = parse(json!({"replicas": 3, "machineTemplate": template}));
    seen.progress = parse(json!({
        "format": 2, "attempt": 9, "startedAt": NOON, "phase": "verified", "goal": "hold", "placesWanted": 3,
        "placesOpen": 2, "machines": Value::from_iter((0..placed).map(place)), "failures": [],
    }));
    seen.twin_sources = Some(TwinSources {
        configs: NAMES[..machines].iter().map(|name| config(name, MORNING, Some(("9", "2")))).collect(),
        template: Default::default(),
        random: "x7x7x".into(),
    });
    seen
}

pub fn aborted(machines: usize) -> Observation {
    holding(machines, 0).with(|it| it.progress = None).keys(|keys| keys.record = None)
}

/// The result names three machines, and the legacy etcd is gone.
pub fn complete(machines: usize) -> Observation {
    let recipient = |index: usize| Recipient {
        member: parse(
            json!({"place": index + 1, "nodeName": host(index), "nodeAddress": address(index), "memberId": "2"}),
        ),
        node: object(&host(index), JUST_NOW),
    };
    let seen = holding(machines, 3).announcing(|it| it.phase = Phase::Complete).etcd_unreachable();
    seen.result(OWN_ADDRESS, NOON).published(|it| it.recipients = (0..3).map(recipient).collect())
}

impl Observation {
    pub fn announcing(self, change: impl FnOnce(&mut ProgressConfigMap)) -> Self {
        self.with(|it| change(it.progress.as_mut().unwrap()))
    }

    fn place(self, index: usize, change: impl FnOnce(&mut PlaceProgress)) -> Self {
        self.announcing(|it| change(&mut it.machines[index]))
    }

    fn nth(self, index: usize, change: impl FnOnce(&mut Machine)) -> Self {
        self.with(|it| change(&mut it.objects.machines[index]))
    }

    fn deleting(self, index: usize) -> Self {
        self.nth(index, |it| it.metadata.deletion_timestamp = time(NOON))
    }

    fn healthy(self, index: usize) -> Self {
        let conditions = booting().at_full_size().objects.machines.remove(0).status.conditions;
        self.nth(index, |it| it.status.conditions = conditions)
    }

    fn failure(self, name: &str, index: usize, at: &str) -> Self {
        let failure = json!({"format": 2, "name": name, "address": address(index), "cause": "its disk is full", "at": at});
        self.announcing(|it| it.failures.push(parse(failure)))
    }

    fn spec(self, change: impl FnOnce(&mut ControlPlaneSpec)) -> Self {
        self.with(|it| change(&mut it.objects.control_plane.spec))
    }

    fn incomplete(self, config: KubeadmConfig) -> Self {
        self.with(|it| it.twin_sources.as_mut().unwrap().configs.push(config))
    }
}

fn deletion(name: &str) -> String {
    format!(
        "delete the Machine {name}; release the Machine {name}; take KubeadmControlPlane's hook off {name}"
    )
}

fn gone(name: &str) -> String {
    format!("wait until the Machine {name} is gone")
}

fn with_admission_closed(last: &str, steps: &[String]) -> String {
    let steps = steps.join("; ");
    format!(
        "close admission until {last} is gone; {steps}; reopen admission, which was closed for {last}; retried"
    )
}

#[test]
fn a_twin_is_made_only_for_an_open_place_when_every_machine_is_verified() {
    assert_eq!(holding(1, 1).plan(WAIT), BEGINS_A_TWIN);
    assert_eq!(holding(2, 2).announcing(|it| it.places_open = 3).plan(WAIT), BEGINS_A_TWIN);
    assert_eq!(holding(1, 1).with(|it| it.twin_sources = None).plan(WAIT), "look at TwinSources");
    assert_eq!(holding(1, 1).plan(PLAIN), WAITS);
    assert!(holding(2, 2).refusal(WAIT).contains("it holds until `etcd-handoff finish`"));
    for too_early in [
        aborted(1),
        holding(2, 2),
        holding(2, 1),
        holding(2, 2).announcing(|it| it.places_open = 3).place(1, |it| it.state = PlaceState::Joining),
        holding(2, 2).announcing(|it| it.places_open = 3).place(1, |it| it.state = PlaceState::Leaving),
        holding(1, 1).announcing(|it| it.phase = Phase::Aborting),
        holding(1, 1).announcing(|it| it.phase = Phase::Complete).result(OWN_ADDRESS, LAST_YEAR),
    ] {
        assert_eq!(too_early.plan(WAIT), WAITS);
    }
    assert_eq!(holding(1, 1).result(OWN_ADDRESS, LAST_YEAR).plan(WAIT), BEGINS_A_TWIN);
    assert!(aborted(2).refusal(WAIT).contains("--retry"));
    assert!(aborted(1).refusal(WAIT).contains("no handoff has completed there"));
}

#[test]
fn a_hook_that_is_hidden_in_a_script_still_gets_its_twins() {
    let hidden = |seen: Observation| seen.with(|it| it.objects.members = Size(1));
    assert_eq!(hidden(holding(1, 1)).plan(WAIT), BEGINS_A_TWIN);
    assert_eq!(hidden(holding(1, 1)).spec(|it| it.replicas = Some(1)).plan(WAIT), "refuse too-few-replicas");
    assert_eq!(hidden(holding(1, 1)).etcd_unreachable().plan(RETRY_WITHOUT_ETCD), "refuse still-a-member");
    assert_eq!(hidden(complete(3)).plan(PLAIN), OPENS);
}

#[test]
fn a_control_plane_that_cannot_have_twins_is_refused_once_its_machine_is_protected() {
    let unprotected = || aborted(1).machine(|it| it.metadata.annotations = None);
    let named = json!({"nodeRegistration": {"name": "cp-1"}});
    for (seen, name) in [
        (unprotected().spec(|it| it.replicas = Some(1)), "too-few-replicas"),
        (unprotected().with(|it| it.objects.members = Size(2)), "member-count"),
        (unprotected().spec(|it| it.kubeadm_config_spec["initConfiguration"] = named), "literal-identity"),
    ] {
        assert_eq!(seen.plan(WAIT), format!("protect the Machine first; refuse {name}"));
    }
}

#[test]
fn only_a_machine_that_is_up_to_date_gets_a_twin() {
    let with_conditions = |status: Value| holding(1, 1).machine(|it| it.status = parse(status));
    let status = |field: &str, is: &str| {
        let mut status = json!({"addresses": [{"address": OWN_ADDRESS}]});
        let conditions = json!([{"type": "UpToDate", "status": is}]);
        status[field] = if field == "v1beta2" { json!({"conditions": conditions}) } else { conditions };
        status
    };
    for field in ["conditions", "v1beta2"] {
        assert_eq!(with_conditions(status(field, "True")).plan(WAIT), BEGINS_A_TWIN);
        assert_eq!(with_conditions(status(field, "False")).plan(WAIT), "await machine-outdated");
    }
    let counted = |updated: u8| {
        let counts = json!({"replicas": 1, "updatedReplicas": updated});
        with_conditions(status("elsewhere", "")).with(|it| it.objects.control_plane.status = parse(counts))
    };
    assert_eq!(counted(1).plan(WAIT), BEGINS_A_TWIN);
    assert_eq!(counted(0).plan(WAIT), "await machine-outdated");
}

#[test]
fn a_rerun_completes_the_oldest_half_made_twin_and_discards_those_of_another_attempt() {
    let mut of_a_deleted_machine = config("used", LAST_YEAR, Some(("9", "2")));
    of_a_deleted_machine.metadata.owner_references = parse(json!([{"kind": "Machine"}]));
    let mut discarded = config("discarded", LAST_YEAR, Some(("9", "2")));
    discarded.metadata.deletion_timestamp = time(NOON);
    let seen = holding(1, 1)
        .incomplete(config("rival", NOON, Some(("9", "2"))))
        .incomplete(config("begun", JUST_NOW, Some(("9", "2"))))
        .incomplete(config("stale", MORNING, Some(("8", "2"))))
        .incomplete(config("not-ours", MORNING, None))
        .incomplete(discarded)
        .incomplete(of_a_deleted_machine);
    assert_eq!(
        seen.plan(WAIT),
        "discard the half-made twin stale; create the Secret begun; create the DevMachine begun; \
         create the Machine begun; await handoff-incomplete"
    );
    let Some(Step::Create { object, .. }) = plan(&seen, WAIT).steps.pop() else {
        panic!("nothing is created")
    };
    let twin: Machine = parse(object);
    assert!(PROTECTION.iter().all(|key| twin.annotation(key).is_some()));
    assert_eq!((twin.label(ATTEMPT_LABEL), twin.label(PLACE_LABEL)), (Some("9"), Some("2")));
}

#[test]
fn a_twin_takes_the_lowest_free_place_also_that_of_the_first() {
    let seen = holding(2, 2)
        .with(|it| drop(it.objects.machines.remove(0)))
        .announcing(|it| drop(it.machines.remove(0)));
    let Some(Step::Create { object, .. }) = plan(&seen, WAIT).steps.pop() else {
        panic!("nothing is created")
    };
    assert_eq!(
        (&object["metadata"]["labels"][PLACE_LABEL], &object["spec"]["of"]),
        (&json!("1"), &json!("second"))
    );
}

#[test]
fn a_twin_in_trouble_is_named_with_its_cause() {
    let failed = holding(2, 1).failure("host-1", 1, NOON);
    assert_eq!(failed.plan(WAIT), "await machine-failed");
    assert!(failed.refusal(WAIT).contains("the Machine second has failed: its disk is full"));
    assert!(plan(&failed, WAIT).warnings[0].contains("open-gate --retry"));
    assert_eq!(holding(2, 1).failure("second", 3, LAST_YEAR).plan(WAIT), "await machine-failed");
    // These failures belong to an earlier Machine with the same address.
    assert_eq!(holding(2, 1).failure("host-1", 1, MORNING).plan(WAIT), WAITS);
    assert_eq!(holding(1, 1).failure("host-1", 1, NOON).plan(WAIT), BEGINS_A_TWIN);

    let problem = json!([{"type": "InfrastructureReady", "status": "False", "message": "quota exceeded"}]);
    let overdue = holding(2, 1).with(|it| it.now = EVENING.parse().unwrap());
    let overdue = overdue.nth(1, |it| it.status.conditions = parse(problem));
    assert_eq!(overdue.plan(WAIT), "await machine-silent");
    assert!(
        overdue.refusal(WAIT).contains("second has not reported") && overdue.refusal(WAIT).contains("quota")
    );
    assert_eq!(holding(2, 1).with(|it| it.now = "2026-06-01T12:14:00Z".parse().unwrap()).plan(WAIT), WAITS);

    let signing_in = holding(1, 1).place(0, |it| (it.is_silent, it.state) = (true, PlaceState::Joining));
    assert_eq!(signing_in.plan(WAIT), WAITS);
    let dead = holding(1, 1).place(0, |it| it.is_silent = true);
    assert_eq!(dead.plan(WAIT), "await machine-silent");
    assert!(dead.refusal(WAIT).contains("abort --machine host-0"));
    assert_eq!(holding(2, 2).deleting(1).plan(WAIT), "await machine-deleting");
    assert_eq!(holding(2, 1).deleting(1).plan(WAIT), "await machine-deleting");
    assert_eq!(holding(1, 2).plan(WAIT), "await other-machine");
}

#[test]
fn a_machine_without_addresses_is_known_by_its_provider_id() {
    let unknown = || {
        holding(2, 2)
            .nth(1, |it| (it.status, it.spec.provider_id) = (Default::default(), Some("cloud://2".into())))
    };
    assert_eq!(unknown().plan(RETRY), "await other-machine");
    let node = json!({"metadata": {"name": "host-1"}, "spec": {"providerID": "cloud://2"}});
    let known = unknown().with(|it| it.progress_nodes.push(parse(node)));
    assert_eq!((known.plan(WAIT).as_str(), known.plan(RETRY).as_str()), (WAITS, "refuse still-a-member"));
}

#[test]
fn the_gate_opens_only_when_the_result_and_the_machines_are_the_same() {
    assert_eq!(complete(3).plan(PLAIN), OPENS);
    assert_eq!(complete(3).deleting(2).plan(PLAIN), OPENS);
    let made_by_hand =
        complete(3).nth(1, |it| it.metadata.labels = None).nth(2, |it| it.metadata.labels = None);
    assert_eq!(made_by_hand.plan(PLAIN), OPENS);
    let fast_clock = complete(3).nth(2, |it| it.metadata.creation_timestamp = time(EVENING));
    assert_eq!(fast_clock.plan(PLAIN), OPENS);
    assert_eq!(complete(2).plan(WAIT), "refuse other-machine");
    assert_eq!(complete(1).plan(WAIT), "refuse other-machine");
    assert_eq!(complete(4).plan(WAIT), "await several-machines");
    assert_eq!(complete(3).spec(|it| it.replicas = Some(1)).plan(WAIT), "refuse too-few-replicas");
    assert_eq!(holding(3, 3).announcing(|it| it.phase = Phase::Removing).plan(WAIT), WAITS);
}

#[test]
fn a_dead_machine_is_released_for_remediation_once_a_majority_is_healthy() {
    let open = || complete(3).opened();
    assert_eq!(open().healthy(0).plan(WAIT), "await not-full-size");
    assert_eq!(
        open().healthy(0).healthy(2).plan(WAIT),
        "release the Machine first; release the Machine second; release the Machine third; await not-full-size"
    );
}

#[test]
fn a_retry_replaces_only_the_machine_that_holds_no_place() {
    let replaces_third = with_admission_closed("third", &[deletion("third"), gone("third")]);
    assert_eq!(holding(3, 2).plan(RETRY), replaces_third);
    assert_eq!(holding(3, 2).deleting(2).endpoint_unreachable().plan(RETRY), replaces_third);
    for goal in [RETRY, RETRY_WITHOUT_ETCD] {
        assert_eq!(holding(1, 1).plan(goal), "refuse still-a-member");
        assert_eq!(holding(2, 2).place(1, |it| it.is_silent = true).plan(goal), "refuse still-a-member");
        assert_eq!(holding(3, 2).record(Phase::Aborting, NOON).plan(goal), "refuse still-a-member");
        let joined_by_hand =
            |it: &mut Observation| it.etcd.as_mut().unwrap().members[0].name = "third".into();
        assert_eq!(holding(3, 2).with(joined_by_hand).plan(goal), "refuse still-a-member");
    }
}

#[test]
fn a_retry_after_an_abort_replaces_every_machine_and_the_oldest_last() {
    let steps = [
        deletion("second"),
        deletion("third"),
        gone("second"),
        gone("third"),
        deletion("first"),
        gone("first"),
    ];
    assert_eq!(aborted(3).plan(RETRY), with_admission_closed("first", &steps));
    assert_eq!(
        aborted(3).admission_closed("first").deleting(1).plan(RETRY),
        with_admission_closed("first", &steps)
    );
    assert_eq!(aborted(1).plan(RETRY), REPLACES);
    assert_eq!(aborted(3).machine_is_a_member().plan(RETRY), "refuse still-a-member");
    assert_eq!(aborted(3).record(Phase::Complete, NOON).plan(RETRY), "refuse handoff-complete");
}

#[test]
fn a_retry_without_etcd_goes_by_the_progress_and_never_guesses() {
    let blind = || holding(3, 2).etcd_unreachable();
    assert_eq!(blind().plan(RETRY), "refuse membership-unknown");
    assert_eq!(
        blind().plan(RETRY_WITHOUT_ETCD),
        format!("{}; {}; retried", deletion("third"), gone("third"))
    );
    assert_eq!(aborted(2).etcd_unreachable().plan(RETRY), "refuse membership-unknown");
    assert!(aborted(2).etcd_unreachable().plan(RETRY_WITHOUT_ETCD).contains("delete the Machine first"));
    for doubtful in [
        blind().with(|it| it.progress = None).endpoint_unreachable(),
        blind().announcing(|it| it.phase = Phase::Complete),
    ] {
        assert_eq!(doubtful.plan(RETRY_WITHOUT_ETCD), "refuse membership-unknown");
    }
}

#[test]
fn after_the_handoff_a_retry_deletes_only_a_machine_too_many() {
    for goal in [RETRY, RETRY_WITHOUT_ETCD] {
        assert_eq!(complete(3).plan(goal), "refuse handoff-complete");
        assert_eq!(complete(2).plan(goal), "refuse handoff-complete");
        let lookalike = complete(4).nth(3, |it| it.status.addresses[0].address = OWN_ADDRESS.into());
        assert_eq!(lookalike.plan(goal), "refuse handoff-complete");
        assert_eq!(complete(4).plan(goal), format!("{}; {}; retried", deletion("fourth"), gone("fourth")));
    }
}
