//! From `verified` to `complete`.

use super::situation::{Decision, Handoff, Rule, Situation, require};
use crate::etcd::MemberView;
use crate::handoff::model::observation::{EndpointKind, Local, Probe};
use crate::handoff::model::reason;
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::Phase;
use crate::handoff::model::remedy;
use crate::handoff::model::step::{Plan, Step};
use crate::handoff::model::wait::Wait;
use crate::rule::answer;
use crate::text;

const THEN: &str = "then run `etcd-handoff finish`";

impl Situation<'_> {
    /// The phases `verified` and `retiring`.
    pub(super) fn retire_legacy(&self, handoff: &Handoff, local: &Local) -> Decision {
        let retiring = handoff.record.phase == Phase::Retiring;
        match self.approach_removal(handoff, local, retiring) {
            // A refusal leaves a hold, in which the legacy API servers serve.
            Err(Plan::Refuse(_)) if retiring => answer(Step::Enter(Phase::Verified)),
            decision => decision,
        }
    }

    fn approach_removal(&self, handoff: &Handoff, local: &Local, retiring: bool) -> Decision {
        self.prove_fit(handoff)?;
        // With no legacy member left, there is nothing to protect by holding on.
        if self.legacy_members(handoff.record).next().is_some() {
            for wait in [Wait::Endpoint, Wait::Retirement] {
                self.evidence.expired.get(&wait).map_or(Ok(()), |seen| self.give_up_on(wait, seen, local))?;
            }
            if self.policy.endpoint_kind == EndpointKind::Balancer {
                self.endpoint_leads_here()?;
            }
            require(self.evidence.fresh_snapshot, Step::SaveSnapshot)?;
        }
        self.prove_equal(handoff)?;
        require(retiring, Step::Enter(Phase::Retiring))?;

        let pending =
            self.shared.retirers.iter().filter(|retirer| retirer.retired_for != Some(handoff.version));
        let pending: Vec<_> = pending
            .map(|retirer| match &retirer.problem {
                Some(problem) => format!("{} ({problem})", retirer.node),
                None => retirer.node.clone(),
            })
            .collect();
        if !pending.is_empty() {
            self.wait(Wait::Retirement, &text::list(pending))?;
        }
        if self.policy.endpoint_kind == EndpointKind::Vip {
            self.endpoint_leads_here()?;
        }
        answer(Step::Enter(Phase::Removing))
    }

    fn endpoint_leads_here(&self) -> Rule {
        if self.waives(Check::Endpoint) {
            return Ok(());
        }
        self.probe(Probe::EndpointLeadsHere)?.or_else(|cause| self.wait(Wait::Endpoint, &cause))
    }

    fn give_up_on(&self, wait: Wait, seen: &str, local: &Local) -> Rule {
        let (check, observed, fix) = match (wait, self.policy.endpoint_kind) {
            (Wait::Retirement, _) => (
                Check::Retirement,
                format!("these legacy nodes ran `retire --on-handoff`, but their API servers are still running: {seen}"),
                "see `journalctl -t etcd-handoff` there, and fix the cause".into(),
            ),
            (_, EndpointKind::Balancer) => {
                let backend = local.node.api_server();
                (Check::Endpoint, seen.into(), format!("add the backend {backend} to the load balancer"))
            }
            (_, EndpointKind::Vip) => (
                Check::Endpoint,
                seen.into(),
                "run `etcd-handoff retire --on-handoff` on each legacy control plane, or move the address here".into(),
            ),
        };
        if self.waives(check) { Ok(()) } else { answer(check.refuse(observed, format!("{fix}; {THEN}"))) }
    }

    /// This node could carry the cluster alone, and let others join it.
    pub(super) fn prove_fit(&self, handoff: &Handoff) -> Rule {
        if self.own_member(handoff.record).is_none() {
            return self.abort_because(handoff, "this node's member was removed");
        }
        if let Err(cause) = self.probe(Probe::LocalApiReady)? {
            self.wait(Wait::LocalApiServer, &cause)?;
            return answer(
                Check::LocalApiServer.refuse(cause, format!("fix this node's control plane, {THEN}")),
            );
        }
        require(self.probe(Probe::KubeadmConfigClean)?.is_ok(), Step::CleanKubeadmConfig)
    }

    /// Every voter, ours among them, is in this cluster, has caught up and has the same hash.
    pub(super) fn prove_equal(&self, handoff: &Handoff) -> Rule {
        let ailments: Vec<_> = self.view.voters().filter_map(MemberView::ailment).collect();
        if !ailments.is_empty() {
            self.wait(Wait::Members, &ailments.join("; "))?;
            let observed = format!("not every member can be compared: {}", ailments.join("; "));
            let fix = format!(
                "bring it back, or remove it with {}; {THEN}",
                remedy::remove_ailing(self.view.voters())
            );
            return answer(Check::DataEquality.refuse(observed, fix));
        }
        if let Some(alarm) = self.shared.alarms.first().filter(|_| !self.waives(Check::Alarm)) {
            return answer(reason::alarm(alarm));
        }
        let Some(hashes) = &self.evidence.hashes else { return answer(Step::CompareData) };
        if !hashes.are_equal() {
            let fix = "do not finish; run `etcd-handoff abort`, find the member that differs from the others, \
                       and replace it with `etcd-handoff member replace`";
            return answer(Check::DataEquality.refuse(format!("the members' data differs. {hashes}"), fix));
        }
        let compared = |voter: &MemberView| hashes.by_member.iter().any(|(id, _)| *id == voter.member.id);
        let all_compared =
            self.own_member(handoff.record).is_some_and(compared) && self.view.voters().all(compared);
        require(all_compared, Step::CompareData)
    }

    /// The phase `removing`.
    pub(super) fn remove_legacy(&self, handoff: &Handoff) -> Decision {
        if self.own_member(handoff.record).is_none() {
            return self.abort_because(handoff, "this node's member was removed");
        }
        let legacy = self.legacy_members(handoff.record);
        // A dead member goes first: removing a live one beside it would bring quorum nearer the edge.
        if let Some(next) = legacy.min_by_key(|view| view.is_healthy()) {
            let Some(own) = self.own_member(handoff.record).filter(|own| own.is_healthy()) else {
                return self.wait_for_members("this node's member is not healthy");
            };
            let leader = self.leader()?.member;
            if leader != own.member.id {
                if !self.membership().has_caught_up(own) {
                    return self.wait_for_members("this node's member lags behind the leader");
                }
                return answer(Step::MoveLeader { from: leader, to: own.member.clone() });
            }
            if !self.membership().survives_removal_of(next.member.id) {
                return self.wait_for_members(&format!("removing {} would cost quorum", next.member));
            }
            return answer(Step::RemoveMember(next.member.clone()));
        }
        require(self.probe(Probe::ResultPublished)?.is_ok(), Step::PublishResult)?;
        answer(Step::Enter(Phase::Complete))
    }
}
