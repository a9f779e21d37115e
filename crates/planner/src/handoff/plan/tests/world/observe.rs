//! What an observer sees of the world.

use super::World;
use super::control_plane::LegacyNode;
use super::machine::{Defect, Flaw, Machine};
use super::traffic::Ailment;
use crate::etcd::{ClusterId, Status, View};
use crate::handoff::model::{
    AgentStatus, EtcdState, FailedMachine, Failure, Kubeadm, LegacyOutcome, Local, PlaceState, Probe,
    Standby, Standbys, StoredKeys, Trial,
};

impl World {
    /// `view` may be out of date by now.
    pub fn etcd_state(&self, view: Result<View, String>) -> Result<EtcdState, String> {
        let view = self.etcd.answers().map_err(String::from).and(view)?;
        let agents = self.nodes.iter().filter_map(|node| {
            let (status, _) = node.status.clone()?;
            Some(if node.is_outdated { AgentStatus { reads_format: 0, ..status } } else { status })
        });
        let signed_in = self.machines().filter(|machine| machine.guardian_signed_in_until >= self.etcd.now);
        let keys = StoredKeys {
            agents: agents.collect(),
            guardians: signed_in.filter_map(|machine| Some(machine.state?.claim.id)).collect(),
            full_disks: self
                .machines()
                .filter(|it| it.has(Flaw::DiskFull))
                .map(|it| it.node().name)
                .collect(),
            ..self.keys.clone()
        };
        let catch_up_index = view.leader().map(|leader| leader.committed_index);
        Ok(EtcdState { catch_up_index, view, alarms: self.etcd.alarms.clone(), keys })
    }

    /// Among several machines, it says on which one the actor runs.
    pub fn label(&self, actor: &str) -> String {
        if self.size.is_several() { format!("{} {actor}", self.machine.node().name) } else { actor.into() }
    }

    pub fn note_failure(&mut self, failed: FailedMachine) {
        self.keys.failures.retain(|it| it.name != failed.name);
        self.keys.failures.push(failed);
        self.keys.has_just_failed = true;
    }

    fn endpoint_leads_to(&self, machine: &Machine) -> bool {
        let can_hold = !machine.stopped.contains(&Standby::AddressHolder);
        let is_free = !self.has_vip || (can_hold && !self.legacy_api_answers());
        self.api_answers(machine) && is_free && !machine.has(Flaw::NotInTheBalancer)
    }

    pub fn answer(&self, question: Probe) -> Result<(), String> {
        let (machine, mut placed) = (&self.machine, self.placed_machines());
        let is_ready = |machine: &Machine| self.api_answers(machine) && machine.node_registered;
        let (holds, otherwise) = match question {
            Probe::MemberListens => {
                (machine.etcd_manifest && machine.defect != Defect::ImageMissing, "refused")
            }
            Probe::LocalApiClosed => (!machine.api_listens, "it still listens"),
            Probe::KubeadmConfigClean => (!self.kubeadm_config_dirty, "dirty"),
            Probe::LegacyApiServerIsReady | Probe::EndpointLeadsElsewhere => {
                (self.legacy_api_answers(), "refused")
            }
            Probe::ObjectsAsFound => (!self.objects_changed, "changed"),
            Probe::ResultPublished => (self.has_published(), "there is none"),
            Probe::NodeIsReady => (!machine.has(Flaw::NodeNotReady), "the Node is not Ready"),
            Probe::LegacyEndpointLeadsHere => {
                (!machine.has(Flaw::NotInTheLegacyBalancer), "old:6443 leads elsewhere")
            }
            Probe::EndpointLeadsToLegacy => (
                self.legacy_api_answers() && !self.traffic.has_new_address_holder,
                "api:6443 leads to a new machine",
            ),
            Probe::KubeletsUseTheEndpoint => {
                (!self.traffic.has(Ailment::VisiblyTiedWorker), "the Node worker would lose the API")
            }
            Probe::VitalSigns => unreachable!("its answer is a reading"),
            Probe::EndpointsAreOne => (self.endpoints_are_one || !self.endpoint_changes, "they differ"),
            Probe::AccessRulesAsFound => {
                (!machine.has(Flaw::AccessRulesReset), "kubeadm init has reset a role")
            }
            Probe::ApiServerIsReady(claim) => {
                let is_meant = |it: &&Machine| self.place_of(it).is_some_and(|place| place.claim == claim);
                let is_alone = placed
                    .clone()
                    .filter(is_meant)
                    .any(|it| !self.size.is_several() || !self.place_of(it).unwrap().is_proven());
                (
                    placed.filter(is_meant).any(is_ready),
                    if is_alone { "not ready" } else { "one is not ready" },
                )
            }
            Probe::NewApiServerIsReady => {
                let stays =
                    |it: &&Machine| self.place_of(it).is_some_and(|it| it.state() == PlaceState::Verified);
                (placed.filter(stays).any(is_ready), "none is ready")
            }
            Probe::AnyApiServerIsReady => {
                let stays = |it: &&Machine| {
                    self.place_of(it).is_some_and(|place| place.state() == PlaceState::Verified)
                };
                (self.legacy_api_answers() || placed.filter(stays).any(is_ready), "refused")
            }
            Probe::EndpointLeadsToEvery => (
                placed.all(|it| self.endpoint_leads_to(it)),
                if self.size.is_several() { "api:6443 misses one" } else { "api:6443 leads elsewhere" },
            ),
            Probe::EndpointLeadsToTheOthers => (false, "every connection is answered"),
            Probe::EndpointLeadsToAny => {
                (placed.any(|it| self.endpoint_leads_to(it)), "api:6443 leads elsewhere")
            }
            Probe::ArmedNodesServe => {
                let is_awaited = |it: &&LegacyNode| {
                    it.status.as_ref().is_some_and(|(status, _)| !status.is_stopped_by_hand)
                };
                (self.nodes.iter().filter(is_awaited).all(|it| it.answers(&self.etcd)), "refused")
            }
            Probe::NodeIsGone(claim) => {
                let is_meant = |it: &&Machine| self.place_of(it).is_some_and(|place| place.claim == claim);
                (placed.find(is_meant).is_none_or(|it| !it.node_registered), "it exists")
            }
            Probe::OwnNodeIsGone => (!machine.node_registered, "it exists"),
            Probe::LegacyNodeIsGone(index) => (self.nodes[index].is_deleted, "it exists"),
        };
        if holds { Ok(()) } else { Err(otherwise.into()) }
    }

    pub fn has_published(&self) -> bool {
        let member = self.result.as_ref().map(|it| it.node_address);
        self.machines().any(|machine| Some(machine.address()) == member)
    }

    pub fn trial(&self, machine: &Machine) -> Trial {
        let compared =
            if self.legacy_api_answers() { LegacyOutcome::Succeeds } else { LegacyOutcome::Unknown };
        let mut failures = Vec::new();
        for (flaw, count, is_optional, legacy) in [
            (Flaw::UnreachableWebhook, 1, false, compared),
            (Flaw::ManyUnreachableWebhooks, 5, false, compared),
            (Flaw::UnreachableOptionalWebhook, 1, true, compared),
            (
                Flaw::WebhookDownForAll,
                1,
                false,
                if self.legacy_api_answers() { LegacyOutcome::Fails } else { compared },
            ),
        ] {
            let task =
                if flaw == Flaw::WebhookDownForAll { "reach a dead webhook" } else { "reach a webhook" };
            let failure = Failure { task: task.into(), cause: "no route".into(), is_optional, legacy };
            failures.extend(std::iter::repeat_n(failure, if machine.has(flaw) { count } else { 0 }));
        }
        if self.traffic.has(Ailment::TiedWebhook) && !self.legacy_api_answers() {
            let (task, cause) = ("reach a tied webhook".into(), "it has lost the API".into());
            failures.push(Failure { task, cause, is_optional: false, legacy: compared });
        }
        Trial::new(machine.has(Flaw::ResultRejected).then(|| "denied".into()), failures)
    }

    pub fn local(&self) -> Option<Local> {
        let (machine, state) = (&self.machine, self.machine.state?);
        let stray = || Status { cluster: ClusterId(0xbad), ..self.etcd.status(&self.etcd.servers[0]) };
        Some(Local {
            attempt: state.attempt,
            claim: state.claim,
            node: machine.node(),
            abort_reason: machine.abort_reason.clone(),
            snapshot_written: machine.snapshot_written.map(super::time),
            intent: state.intent,
            was_recorded: state.was_recorded,
            rebooted: machine.rebooted,
            kubeadm: match (machine.kubeadm, machine.kubeadm_has_run) {
                (Some(_), _) => Kubeadm::Running,
                (None, true) => Kubeadm::Exited,
                (None, false) => Kubeadm::NotSeen,
            },
            kubeadm_blocked: machine.blocked,
            config_edited: machine.config_edited,
            guardian_running: machine.guardian_installed,
            etcd: match machine.defect {
                Defect::FoundsItsOwnCluster => machine.etcd_manifest.then(stray),
                _ => self.own().filter(|own| own.up).map(|own| self.etcd.status(own)),
            },
            api_server_in_service: machine.api_manifest,
            api_server_set_aside: machine.api_set_aside,
            etcd_in_place: machine.etcd_manifest || machine.data_of.is_some(),
            standbys: Standbys {
                to_stop: self
                    .keys
                    .record
                    .as_ref()
                    .map(|it| &it.stopped - &machine.stopped)
                    .unwrap_or_default(),
                stopped: machine.stopped.clone(),
            },
        })
    }
}
