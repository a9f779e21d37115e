//! From the hold to the phase `removing`, and back to the hold if that does not work.

use super::situation::{Decision, Rule, Situation};
use crate::handoff::model::change::Change;
use crate::handoff::model::facts::Command;
use crate::handoff::model::group::{Aim, Place, Setback};
use crate::handoff::model::next::{Action, Concern, Delay, Next, Question};
use crate::handoff::model::observation::{EndpointKind, Probe};
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::Phase;
use crate::handoff::model::remedy::{self, OPEN_GATE};
use crate::handoff::model::step::{Ending, Step};
use crate::handoff::model::wait::Wait;
use crate::refusal::Refusal;
use crate::rule::answer;
use crate::text;

const THEN: &str = "then run `etcd-handoff finish`";

impl Situation<'_> {
    /// For a verified machine, while none is leaving.
    pub(super) fn go_on(&self, own: &Place) -> Decision {
        self.halt_after_an_outage()?;
        match self.record.phase {
            Phase::Removing => return self.remove_legacy(own),
            Phase::Retiring if self.facts.annex.driver.is_none() => {
                let observed = "the driver stopped while the legacy API servers were retiring";
                return self.set_back(Check::Interrupted.refuse(observed, "run `etcd-handoff finish`"));
            }
            Phase::Retiring => {}
            _ => {
                self.keep_the_tie_closed()?;
                self.state_the_goal()?;
                if !self.is_due() {
                    return self.stand_by();
                }
            }
        }
        self.lead()?;
        match self.approach_removal(own) {
            Err(Next::Refuse(refusal)) => self.set_back(refusal),
            decision => decision,
        }
    }

    /// An operator may have tried to abort meanwhile, from where nothing remembers it.
    fn halt_after_an_outage(&self) -> Rule {
        let is_going_on = self.group.aim() == Some(Aim::Finish) && self.record.phase.is_reversible();
        let Some(cause) =
            self.progress.outage.cause().filter(|_| is_going_on && self.shared.alarms.is_empty())
        else {
            return Ok(());
        };
        let observed = format!("etcd {cause}, and could not have recorded an abort meanwhile");
        let interrupted = Check::Interrupted.refuse(observed, "to go on, run `etcd-handoff finish`");
        self.write(Change::Halt(self.group.setback.clone().unwrap_or(interrupted.into())))
    }

    /// With no legacy member left, there is nothing to protect by waiting for more machines.
    fn is_due(&self) -> bool {
        let group = self.group;
        let is_filled = group.places.len() >= group.open || !self.has_legacy_members();
        group.aim() == Some(Aim::Finish)
            && group.setback.is_none()
            && group.in_transit().is_none()
            && is_filled
    }

    fn set_back<T>(&self, refusal: Refusal) -> Rule<T> {
        self.write(Change::NoteSetback(refusal.into()))
    }

    fn approach_removal(&self, own: &Place) -> Decision {
        let endpoint = match self.orders.policy.endpoint_kind {
            EndpointKind::Balancer => Question::EndpointLeadsToEvery,
            EndpointKind::Vip => Question::EndpointLeadsToAny,
        };
        let mut projection = self
            .project(Command::Finish, self.record.phase, own)
            .meaning(Probe::LocalApiReady, Question::EveryApiServerIsReady)
            .meaning(Probe::EndpointLeadsHere, endpoint)
            .without_warning_of(Concern::Unarmed);
        // An API server answers for a moment after its member has gone.
        if let Some(place) = self.group.places.iter().find(|place| self.voter_of(place).is_none()) {
            let cause = format!("{} is no etcd member", place.node.name);
            projection.facts.observation.probes.insert(Probe::LocalApiReady, Err(cause));
        }
        let are_all_tried = self.group.places.iter().all(|place| self.progress.tried.contains(&place.claim));
        projection.progress.trial.take_if(|_| !are_all_tried);

        let next = match projection.plan() {
            Next::Refuse(refusal) => return answer(for_several(refusal, &self.group.places)),
            at_once @ (Next::Look(_) | Next::Do(Action::Machine(Step::Enter(Phase::Verified)))) => {
                return answer(at_once);
            }
            next => next,
        };
        if !self.has_legacy_members() {
            return answer(next);
        }
        self.every_node_is_armed()?;
        match next {
            Next::Do(Action::TryApiServer) => answer(Action::TryApiServers(self.group.places.clone())),
            Next::Do(Action::Machine(Step::Enter(Phase::Retiring)))
                if self.group.places.len() < self.group.wanted.count() =>
            {
                self.write(Change::OpenPlaces)
            }
            next => answer(next),
        }
    }

    fn stand_by(&self) -> Decision {
        let (basis, group) = (self.basis(), self.group);
        let is_full = group.places.len() == group.wanted.count();
        match (self.orders.command, group.setback.clone()) {
            (Command::Guardian, _) => {
                self.shrink_if_stuck()?;
                Err(Next::Wait(Delay::Machine(Wait::Operator), String::new()))
            }
            (command, Some(setback)) if command == Command::Finish || is_full => {
                answer(Refusal::from(setback))
            }
            (Command::Finish, _) => {
                basis.wait(Delay::Places, &self.vacancy())?;
                let observed = format!("not every place was filled in time: {}", self.vacancy());
                let fix = format!(
                    "see `{OPEN_GATE} --wait`, which creates the machines; the places stay open, and \
                           the handoff goes on when the last is filled"
                );
                let refusal = Check::PlacesUnfilled.refuse(observed, fix);
                if self.beyond_the_hold() > 0 { self.set_back(refusal) } else { answer(refusal) }
            }
            (_, setback) => {
                let warning = setback
                    .map(|it| format!("the next place stays closed: {}\n  fix: {}", it.observed, it.fix));
                basis.consider(Concern::Setback, || Ok(warning))?;
                answer(Ending::Holding)
            }
        }
    }

    fn vacancy(&self) -> String {
        let (group, annex) = (self.group, &self.facts.annex);
        let verified = format!("{} of {} are verified", group.verified().count(), group.wanted);
        let in_transit = group.in_transit().map(|place| format!("{} is {}", place.node.name, place.state()));
        let silent = group.places.iter().filter(|it| it.verified_member.is_some() && self.is_silent(it));
        let silent = silent.map(|place| format!("{} is silent", place.node.name));
        let failed = annex.failures.iter().filter(|_| in_transit.is_none());
        let failed: Vec<_> =
            failed.map(|it| format!("earlier, {} dropped out: {}", it.name, it.cause)).collect();
        text::joined([verified].into_iter().chain(in_transit).chain(silent).chain(failed), "; ")
    }

    fn beyond_the_hold(&self) -> usize {
        self.group.beyond_the_hold(self.record, &self.shared.view)
    }

    /// With fewer legacy members, an earlier place ends their quorum.
    fn keep_the_tie_closed(&self) -> Rule {
        let (group, due) = (self.group, self.group.at_a_hold(self.record, &self.shared.view));
        if group.is_opened || group.open <= due || !self.shared.alarms.is_empty() {
            return Ok(());
        }
        self.write(Change::ClosePlaces(due))
    }

    /// At a tie, a split between the two sides would stop etcd on both.
    fn shrink_if_stuck(&self) -> Rule {
        let cause = self.why_it_is_stuck().filter(|_| self.beyond_the_hold() > 0);
        let Some(setback) = cause else { return Ok(()) };
        self.basis().wait(Delay::Tie, &setback.observed)?;
        let leavers = self.in_leaving_order().into_iter().take(self.beyond_the_hold()).cloned();
        self.write(Change::Shrink(leavers.collect(), setback))
    }

    fn why_it_is_stuck(&self) -> Option<Setback> {
        let is_dead = |place: &Place| self.is_silent(place) && !self.votes(place);
        let has_failed = self.facts.annex.has_just_failed || self.group.places.iter().any(is_dead);
        let unfilled =
            || Check::PlacesUnfilled.refuse(self.vacancy(), format!("fix the cause; {THEN}")).into();
        let outgrown = || {
            let observed = "a legacy member is gone, and the others are no quorum without the new ones";
            Check::Quorum.refuse(observed, format!("add a legacy member, or leave it so; {THEN}")).into()
        };
        let is_held = self.group.aim() != Some(Aim::Finish);
        self.group.setback.clone().or_else(|| has_failed.then(unfilled)).or_else(|| is_held.then(outgrown))
    }
}

/// The planner of one machine advises about that one. The cause names the machine that is meant.
fn for_several(refusal: Refusal, places: &[Place]) -> Refusal {
    let fix = match refusal.name().parse() {
        Ok(Check::LocalApiServer) => {
            let mut names = places.iter().map(|place| place.node.name.as_str());
            let name = names.find(|name| refusal.observed.split([' ', ':']).any(|word| word == *name));
            &format!("fix that control plane, or take it out with {}", remedy::abort_machine(name))
        }
        Ok(Check::Endpoint) if refusal.fix.contains("load balancer") => {
            "add every new machine to the load balancer, or if that keeps each client on one backend, see for yourself that \
             it has them all and add --skip-check endpoint"
        }
        _ => return refusal,
    };
    Refusal { fix: format!("{fix}; {THEN}"), ..refusal }
}
