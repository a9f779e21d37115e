//! The switch: the legacy control planes stop while their members still vote, and the vital signs decide whether
//! they stay so.

use std::collections::BTreeSet;

use super::context::{Decision, Handoff, Rule, require};
use super::signs::{self, Signs, Verdict};
use crate::handoff::model::{
    Change, Check, EndpointKind, Phase, Probe, Probes, Standby, Step, Subject, Switch, Wait, Warning,
};
use crate::refusal::Refusal;
use crate::rule::answer;
use crate::text;

const WITHOUT_LEGACY: &str = "without the legacy control planes";

impl<'a> Handoff<'a> {
    /// Otherwise an API server may serve on, and renewals prove nothing.
    pub(super) fn can_stop_the_legacy_side(&self) -> bool {
        !self.waives(Check::Retirement)
            && (self.policy.requires_arming() || self.agents().unarmed().is_empty())
    }

    /// Notes the baseline, and has the legacy control planes stop.
    pub(super) fn begin_the_switch(&self) -> Decision {
        let signs = self.read_the_signs(None)?;
        let doubtful = signs.doubtful();
        if !doubtful.is_empty() {
            self.wait(Wait::Baseline, &text::first(doubtful, 3, ", "))?;
        }
        let failing = signs.failing_before();
        let warning =
            format!("what fails before the switch does not count against it: {}", signs::describe(&failing));
        self.consider(Warning::FailingBefore, || Ok((!failing.is_empty()).then_some(warning)))?;
        if let Err(cause) = self.ask(Probe::KubeletsUseTheEndpoint)? {
            let fix = format!(
                "set `server:` in /etc/kubernetes/kubelet.conf there to the endpoint, and restart the kubelet; {}",
                self.then_again()
            );
            return answer(Check::VitalSigns.refuse(format!("{WITHOUT_LEGACY}, {cause}"), fix));
        }
        let switch = Switch {
            began_at: humantime::format_rfc3339_seconds(self.run.signs.read_at).to_string(),
            excused: failing.into_iter().map(|fault| fault.subject).chain(self.skipped()).collect(),
            excused_tasks: self.tasks_that_fail_on_both_sides(),
            shares_the_address: self.options.endpoint_kind == EndpointKind::Vip
                && self.ask(Probe::EndpointsAreOne)?.is_ok(),
            ..Switch::default()
        };
        self.write(Change::BeginSwitch(switch.into()))
    }

    /// Asked first in `retiring`, since a Node's time runs from its last renewal, whatever else is awaited.
    pub(super) fn go_back_if_a_sign_has_failed(&self) -> Rule {
        if self.ask(Probe::VitalSigns)?.is_err() {
            return Ok(());
        }
        let signs = self.signs(self.proof_of_the_stop());
        let verdict = signs.verdict();
        if verdict.failed.is_empty() {
            return Ok(());
        }
        let broken = signs.broken(&verdict);
        let stopped = (!broken.is_empty()).then(|| {
            format!(
                "the new machines' {} stays in /etc/kubernetes/manifests-stopped until the next switch; ",
                text::list(&broken)
            )
        });
        let then = stopped.unwrap_or_default() + &self.then_again();
        self.go_back(signs::refusal(WITHOUT_LEGACY, &verdict.failed, &then), broken)
    }

    fn go_back<T>(&self, refusal: Refusal, broken: BTreeSet<Standby>) -> Rule<T> {
        self.write(Change::GoBack(Box::new(refusal.into()), broken))
    }

    /// The end of `retiring`, once every legacy control plane has stopped.
    pub(super) fn prove_the_switch(&self) -> Decision {
        let probes = self.signs_hold()?;
        if let Some(shortfall) = self.shortfall_since(probes.created_at)? {
            let fix =
                format!("give the new machines the routes that the legacy ones have; {}", self.then_again());
            let refusal = Check::VitalSigns
                .refuse(format!("{WITHOUT_LEGACY}, a new API server falls short: {shortfall}"), fix);
            return self.go_back(refusal, BTreeSet::new());
        }
        let leaders = probes.worked.values().filter_map(|(_, holder)| holder.clone()).collect();
        let at = humantime::format_rfc3339_seconds(self.observation.now).to_string();
        self.write(Change::ProveSwitch(Some(at), leaders))
    }

    /// Passes once every sign has held since the last legacy API server stopped, and holds now.
    pub(super) fn signs_hold(&self) -> Rule<&'a Probes> {
        let signs = self.read_the_signs(self.proof_of_the_stop())?;
        let Some((_, probes)) = signs.proof else { return answer(Step::CreateProbes) };
        let verdict = signs.verdict();
        if verdict.failed.is_empty() && !verdict.pending.is_empty() {
            self.wait(Wait::VitalSigns, &pending(&verdict))?;
        }
        // A webhook may have rejected them only because it had just lost its API server.
        require(
            probes.rejected.is_empty() || probes.is_repeated || !verdict.failed.is_empty(),
            Step::CreateProbes,
        )?;
        require(probes.are_deleted, Step::DeleteProbes)?;
        let then = format!("{}, or `etcd-handoff switch --undo`", self.then_again());
        require(verdict.failed.is_empty(), signs::refusal(WITHOUT_LEGACY, &verdict.failed, &then))?;
        let unproven = format!("{WITHOUT_LEGACY}, no proof came from {}", pending(&verdict));
        require(verdict.pending.is_empty(), Check::VitalSigns.refuse(unproven, then))?;
        let rejected = probes.rejected.iter().map(|(controller, cause)| {
            format!("{controller} is not proven to work, since its probe was rejected: {cause}")
        });
        let warning = Some(text::joined(rejected, "; ")).filter(|warning| !warning.is_empty());
        self.consider(Warning::Probes, || Ok(warning)).map(|()| probes)
    }

    fn read_the_signs(&self, proof: Option<(i64, &'a Probes)>) -> Rule<Signs<'a>> {
        let Err(cause) = self.ask(Probe::VitalSigns)? else { return Ok(self.signs(proof)) };
        self.wait(Wait::NewSide, &cause)?;
        let fix = format!("see the API servers' logs; {}", self.then_again());
        answer(Check::VitalSigns.refuse(format!("the vital signs cannot be read: {cause}"), fix))
    }

    pub(super) fn signs(&self, proof: Option<(i64, &'a Probes)>) -> Signs<'a> {
        Signs { watch: &self.run.signs, record: self.record, skipped: self.skipped(), proof }
    }

    fn skipped(&self) -> BTreeSet<Subject> {
        &self.group.skipped() | &self.options.flags.skipped
    }

    /// The probes, if they were made under the record as it is.
    pub(super) fn probes(&self) -> Option<&'a Probes> {
        self.run.signs.probes.as_ref().filter(|probes| probes.version == self.keys.version)
    }

    /// An agent that had to stop its API server again, as after a reboot, has voided the earlier renewals.
    fn proof_of_the_stop(&self) -> Option<(i64, &'a Probes)> {
        let stopped_at =
            self.agents().signed_in().try_fold(0, |last, agent| Some(agent.stopped_at?.max(last)))?;
        Some((stopped_at, self.probes().filter(|probes| probes.revision >= stopped_at)?))
    }

    /// The only thing that ends a switch by itself.
    pub(super) fn go_back_if_no_api_server_serves(&self) -> Rule {
        let is_concerned = self.own_place().is_some_and(|own| own.is_proven()) && self.has_legacy_members();
        if self.record.phase != Phase::Switched || !is_concerned || !self.etcd.alarms.is_empty() {
            return Ok(());
        }
        let Err(cause) = self.ask(Probe::NewApiServerIsReady)? else { return Ok(()) };
        self.wait(Wait::NewSide, &cause)?;
        self.go_back(no_api_server_served(&cause), BTreeSet::new())
    }

    /// While switched, a legacy member leads, so that the loss of a new machine causes no election.
    pub(super) fn lead_from_the_legacy_side(&self) -> Option<Step> {
        let is_calm =
            self.group.setback.is_none() && self.group.in_transit().is_none() && self.etcd.alarms.is_empty();
        let is_staying = self.record.phase == Phase::Switched && !self.record.is_going_on();
        let from = self.new_leader().filter(|_| is_calm && is_staying)?.member.id;
        Some(Step::MoveLeader {
            from,
            to: self.etcd.membership().successor(|it| self.is_legacy(it))?.member.clone(),
        })
    }

    /// The standbys that an earlier way back has stopped get another chance.
    pub(super) fn standbys_run(&self) -> Rule {
        if self.record.stopped.is_empty() {
            Ok(())
        } else {
            self.write(Change::StopStandbys(BTreeSet::new()))
        }
    }
}

pub(super) fn pending(verdict: &Verdict) -> String {
    text::first(&verdict.pending, 3, ", ")
}

pub fn no_api_server_served(cause: &str) -> Refusal {
    let observed = format!("no new API server served, so the legacy control planes came back: {cause}");
    Check::VitalSigns.refuse(observed, "repair the new control planes; then run `etcd-handoff switch`")
}
