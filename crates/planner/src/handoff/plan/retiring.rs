//! The driver's way from a hold to the phase `removing`: when the legacy API servers may stop, and when they must
//! come back.

use super::context::{Decision, Handoff, Rule, require};
use crate::handoff::model::{
    AgentStatus, Change, Check, EndpointKind, Goal, Next, Phase, Place, Probe, Step, Wait, Warning, reason,
    remedy,
};
use crate::refusal::Refusal;
use crate::rule::answer;
use crate::text;

/// In each try at `retiring` the legacy API servers stop and start, and their nodes save another snapshot.
const MOST_TIMES_RETIRING: u32 = 3;

impl Handoff<'_> {
    pub(super) fn retire_the_legacy_side(&self) -> Decision {
        let decision = match self.record.phase {
            Phase::Retiring => self.while_retiring(),
            _ => self.go_on_from_a_hold(),
        };
        match decision {
            Err(Next::Refuse(refusal)) => self.set_back(refusal),
            decision => decision,
        }
    }

    fn go_on_from_a_hold(&self) -> Decision {
        let (is_switched, finishes) =
            (self.record.phase == Phase::Switched, self.group.goal() == Some(Goal::Finish));
        self.both_sides_are_fit()?;
        // With no legacy member left, there is nothing to protect by holding on.
        if !self.has_legacy_members() {
            require(finishes, reason::no_way_back())?;
            self.warn_of_nodes_without_etcd()?;
            self.every_voter_is_equal()?;
            return self.enter(if is_switched { Phase::Removing } else { Phase::Retiring });
        }
        self.every_node_is_armed()?;
        require(finishes || self.can_stop_the_legacy_side(), self.cannot_switch())?;
        self.standbys_run()?;
        self.balancer_leads_to_every_machine()?;
        self.warn_before_retiring()?;
        self.api_servers_pass_the_trial()?;
        let observed =
            format!("the retirement of the legacy nodes was called off {MOST_TIMES_RETIRING} times");
        let fix = format!("see `journalctl -t etcd-handoff` here and there; {}", self.then_again());
        require(self.run.times_retiring < MOST_TIMES_RETIRING, Check::Retirement.refuse(observed, fix))?;
        self.data_is_safe()?;
        if is_switched {
            self.is_still_switched()?;
        } else if self.can_stop_the_legacy_side() {
            return self.begin_the_switch();
        }
        if self.group.places.len() < self.group.wanted.count() {
            return self.write(Change::OpenPlaces);
        }
        if !self.can_stop_the_legacy_side() {
            let warning = "the vital signs are not proven, since not every legacy control plane is known to stop \
                           while there is a way back";
            self.warn(Warning::Unproven, warning.into())?;
        }
        if is_switched { self.begin_the_removal() } else { self.enter(Phase::Retiring) }
    }

    fn cannot_switch(&self) -> Refusal {
        let (observed, fix) = match self.waives(Check::Retirement) {
            true => (
                "the check retirement is skipped".into(),
                "a switch needs every legacy control plane armed, so run it without --skip-check retirement; if prekubeadm had that flag, only `etcd-handoff finish` goes on",
            ),
            false => (
                format!(
                    "`etcd-handoff retire --on-handoff` does not run on {}",
                    text::list(self.agents().unarmed())
                ),
                "run it there; then run `etcd-handoff switch`",
            ),
        };
        Check::Retirement.refuse(format!("nothing would stop the legacy side: {observed}"), fix)
    }

    /// Days may have passed since the switch. The agents save new snapshots, before they confirm.
    fn is_still_switched(&self) -> Rule {
        self.legacy_side_has_left()?;
        self.signs_hold().map(drop)
    }

    fn begin_the_removal(&self) -> Decision {
        if self.has_legacy_members() {
            self.warn_of_few_snapshots()?;
        }
        self.enter(Phase::Removing)
    }

    /// The legacy API servers are leaving, so any doubt brings them back at once. In the hold, the same rules then
    /// wait or refuse.
    fn while_retiring(&self) -> Decision {
        let or_call_off = |rule: Rule| match rule {
            Err(Next::Refuse(_) | Next::Wait(Wait::LocalApiServer, _)) => self.enter(self.record.way_back()),
            rule => rule,
        };
        if self.record.switch.is_some() {
            if !self.has_legacy_members() {
                return self.write(Change::ProveSwitch(None, Default::default()));
            }
            self.go_back_if_a_sign_has_failed()?;
            or_call_off(self.both_sides_are_fit().and_then(|()| self.balancer_leads_to_every_machine()))?;
            self.every_node_is_armed()?;
            self.legacy_side_has_left()?;
            return self.prove_the_switch();
        }
        or_call_off(self.both_sides_are_fit())?;
        if self.has_legacy_members() {
            if !self.trial_has_passed() {
                return self.enter(Phase::Verified);
            }
            or_call_off(self.balancer_leads_to_every_machine().and_then(|()| self.data_is_safe()))?;
            self.every_node_is_armed()?;
        } else {
            or_call_off(self.every_voter_is_equal())?;
        }
        self.legacy_side_has_left()?;
        self.begin_the_removal()
    }

    fn legacy_side_has_left(&self) -> Rule {
        self.agents_have_retired()?;
        // A virtual IP moves only once the legacy nodes have let go of it.
        if self.options.endpoint_kind == EndpointKind::Vip && !self.waives(Check::Endpoint) {
            self.wait_until(Probe::EndpointLeadsToAny, Wait::Endpoint)?;
        }
        Ok(())
    }

    fn both_sides_are_fit(&self) -> Rule {
        self.group.places.iter().try_for_each(|place| self.api_server_is_ready(place))?;
        self.kubeadm_config_is_clean()?;
        self.every_member_is_known()?;
        if !self.has_legacy_members() {
            return Ok(());
        }
        self.no_alarm_stands()?;
        self.new_disks_have_room()?;
        self.no_wait_has_run_out()
    }

    fn api_server_is_ready(&self, place: &Place) -> Rule {
        // An API server answers for a moment after its member has gone.
        let readiness = match self.voter_of(place) {
            Some(_) => self.ask(Probe::ApiServerIsReady(place.claim))?,
            None => Err(format!("{} is no etcd member", place.node.name)),
        };
        let Err(cause) = readiness else { return Ok(()) };
        self.wait(Wait::LocalApiServer, &cause)?;
        let take_out = remedy::abort_machine(Some(&place.node.name));
        let fix = format!("fix that control plane, or take it out with {take_out}; {}", self.then_again());
        answer(Check::LocalApiServer.refuse(cause, fix))
    }

    fn data_is_safe(&self) -> Rule {
        // A hold may have come since `prekubeadm`, and in it anything may have been written.
        let takes_both = self.view.is_large() && self.fresh_hashes().is_err();
        let step = if takes_both { Step::SaveAndCompare } else { Step::SaveSnapshot };
        require(self.has_fresh_snapshot(self.may_reuse_the_first_snapshot()), step)?;
        self.every_voter_is_equal()
    }

    pub(super) fn balancer_leads_to_every_machine(&self) -> Rule {
        if self.options.endpoint_kind == EndpointKind::Vip || self.waives(Check::Endpoint) {
            return Ok(());
        }
        // Once the sign has been seen, it is asked for first. Each unanswered probe takes seconds of a switch.
        let has_been_seen = self.run.considered.contains(&Warning::OwnRoute);
        if has_been_seen && self.cannot_route_back()? {
            return Ok(());
        }
        if self.ask(Probe::EndpointLeadsToEvery)?.is_err() && self.cannot_route_back()? {
            let warning = "some connections from this machine to the endpoint get no answer, and none leads back to \
                           it, as with a load balancer that cannot route a machine to itself; the switch proves the \
                           endpoint from the other Nodes, so see for yourself that this machine is a backend";
            return self.warn(Warning::OwnRoute, warning.into());
        }
        self.wait_until(Probe::EndpointLeadsToEvery, Wait::Endpoint)
    }

    /// This excuses the driver's own machine only where the vital signs will prove the endpoint from outside.
    fn cannot_route_back(&self) -> Rule<bool> {
        Ok(self.can_stop_the_legacy_side() && self.ask(Probe::EndpointLeadsToTheOthers)?.is_ok())
    }

    fn agents_have_retired(&self) -> Rule {
        let describe = |agent: &AgentStatus| match &agent.problem {
            Some(problem) => format!("{} ({problem})", agent.node),
            None => agent.node.clone(),
        };
        let pending = self.agents().signed_in().filter(|agent| agent.retired_for != self.keys.version);
        let pending: Vec<_> = pending.map(describe).collect();
        if pending.is_empty() { Ok(()) } else { self.wait(Wait::Retirement, &text::list(pending)) }
    }

    /// The waits for the endpoint and for the agents run out while the legacy API servers are down. The refusal
    /// comes only once those are back.
    fn no_wait_has_run_out(&self) -> Rule {
        let expired = |wait, check| self.run.expired.get(&wait).filter(|_| !self.waives(check));
        if let Some(seen) = expired(Wait::Endpoint, Check::Endpoint) {
            let fix = match (self.options.endpoint_kind, &self.group.places[..]) {
                (EndpointKind::Vip, _) => {
                    "run `etcd-handoff retire --on-handoff` on each legacy control plane, or move the address here"
                }
                (_, [only]) if !self.can_stop_the_legacy_side() => &format!(
                    "add the backend {} to the load balancer; if that cannot route a machine to itself, run \
                     `etcd-handoff retire --on-handoff` on each legacy control plane, so that a switch proves it",
                    only.node.api_server()
                ),
                (_, [only]) => &format!("add the backend {} to the load balancer", only.node.api_server()),
                _ => {
                    "add every new machine to the load balancer, or if that keeps each client on one backend, see for \
                     yourself that it has them all and add --skip-check endpoint"
                }
            };
            return answer(Check::Endpoint.refuse(seen, format!("{fix}; {}", self.then_again())));
        }
        let Some(seen) = expired(Wait::Retirement, Check::Retirement) else { return Ok(()) };
        let observed = format!(
            "these legacy nodes ran `retire --on-handoff`, but have not saved a snapshot and stopped: {seen}"
        );
        let fix = format!("see `journalctl -t etcd-handoff` there, and fix the cause; {}", self.then_again());
        answer(Check::Retirement.refuse(observed, fix))
    }
}
