//! What an observer sees of the world.

use super::World;
use super::machine::{Defect, Flaw};
use crate::etcd::{ClusterId, Status, View};
use crate::handoff::model::annex::Annex;
use crate::handoff::model::next::Question;
use crate::handoff::model::observation::{Kubeadm, Local, Probe, Shared};
use crate::handoff::model::trial::{Failure, LegacyOutcome, Trial};

impl World {
    /// `view` may be out of date by now.
    pub fn shared(&self, view: Result<View, String>) -> Result<(Shared, Annex), String> {
        let view = self.etcd.answers().map_err(String::from).and(view)?;
        let words = || self.nodes.iter().filter_map(|node| Some(&node.word.as_ref()?.0));
        let retirers_members =
            words().filter_map(|word| Some((word.retirer.api_server, word.member?))).collect();
        let shared = Shared {
            catch_up_index: view.leader().map(|leader| leader.committed_index),
            view,
            alarms: self.etcd.alarms.clone(),
            record: self.record.clone(),
            retirers: words().map(|word| word.retirer.clone()).collect(),
            guardian_signed_in: self.machine.guardian_signed_in_until >= self.etcd.now,
        };
        Ok((shared, Annex { retirers_members, ..self.annex.clone() }))
    }

    pub fn answer(&self, question: Question) -> Result<(), String> {
        let machine = &self.machine;
        let (holds, otherwise) = match question {
            Question::Machine(Probe::MemberListens) => {
                (machine.etcd_manifest && machine.defect != Defect::ImageMissing, "refused")
            }
            Question::Machine(Probe::LocalApiReady) => {
                (self.new_api_answers() && self.node_registered, "not ready")
            }
            Question::Machine(Probe::LocalApiClosed) => (!machine.api_listens, "it still listens"),
            Question::Machine(Probe::KubeadmConfigClean) => (!self.kubeadm_config_dirty, "dirty"),
            Question::Machine(Probe::EndpointLeadsHere) => {
                let is_free = !self.has_vip || !self.legacy_api_answers();
                (
                    self.new_api_answers() && is_free && !machine.has(Flaw::NotInTheBalancer),
                    "api:6443 leads elsewhere",
                )
            }
            Question::Machine(Probe::LegacyApiReady | Probe::EndpointLeadsElsewhere) => {
                (self.legacy_api_answers(), "refused")
            }
            Question::Machine(Probe::ObjectsAsFound) => (!self.objects_changed, "changed"),
            Question::Machine(Probe::ResultPublished) => (
                self.result.as_ref().is_some_and(|result| result.node_name == machine.node().name),
                "there is none",
            ),
            Question::NodeIsReady => (!machine.has(Flaw::NodeNotReady), "the Node is not Ready"),
            Question::LegacyEndpointLeadsHere => {
                (!machine.has(Flaw::NotInTheLegacyBalancer), "old:6443 leads elsewhere")
            }
            Question::EndpointsAreOne => (self.endpoints_are_one, "they differ"),
            Question::AccessRulesAsFound => {
                (!machine.has(Flaw::AccessRulesReset), "kubeadm init has reset a role")
            }
        };
        if holds { Ok(()) } else { Err(otherwise.into()) }
    }

    pub fn trial(&self) -> Trial {
        let compared =
            if self.legacy_api_answers() { LegacyOutcome::Succeeds } else { LegacyOutcome::Unknown };
        let mut failures = Vec::new();
        for (flaw, count, is_optional, legacy) in [
            (Flaw::UnreachableWebhook, 1, false, compared),
            (Flaw::ManyUnreachableWebhooks, 5, false, compared),
            (Flaw::UnreachableOptionalWebhook, 1, true, compared),
            (Flaw::WebhookDownForAll, 1, false, LegacyOutcome::Fails),
        ] {
            let failure =
                Failure { task: "reach a webhook".into(), cause: "no route".into(), is_optional, legacy };
            failures.extend(std::iter::repeat_n(failure, if self.machine.has(flaw) { count } else { 0 }));
        }
        Trial { result_rejected: self.machine.has(Flaw::ResultRejected).then(|| "denied".into()), failures }
    }

    pub fn local(&self) -> Option<Local> {
        let (machine, state) = (&self.machine, self.machine.state?);
        let stray = || Status { cluster: ClusterId(0xbad), ..self.etcd.status(&self.etcd.servers[0]) };
        Some(Local {
            attempt: state.attempt,
            node: machine.node(),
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
        })
    }
}
