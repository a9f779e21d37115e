//! Which legacy control planes must have armed `retire` before the legacy API servers stop.

use super::context::{Handoff, Rule, require};
use super::entry;
use crate::handoff::model::{Check, LegacyNode, Probe, Step, Wait, Warning};
use crate::rule::answer;
use crate::text;

impl Handoff<'_> {
    /// Where arming is the operator's choice, the roster remembers it.
    pub(super) fn keep_the_roster(&self) -> Rule {
        // Under an alarm the roster cannot be written, and neither can the next phase.
        if self.policy.requires_arming() || !self.record.phase.is_reversible() || !self.etcd.alarms.is_empty()
        {
            return Ok(());
        }
        self.agents().longer_roster().map_or(Ok(()), |roster| answer(Step::WriteRoster(roster)))
    }

    pub(super) fn services_are_current(&self) -> Rule {
        self.agents_are_current()?;
        let outdated = self.group.places.iter().filter(|it| self.keys.outdated_guardians.contains(&it.claim));
        let names = Vec::from_iter(outdated.map(|place| &place.node.name));
        let observed = format!(
            "an earlier release's guardian runs on {}, and could not follow a switch",
            text::list(&names)
        );
        let fix = "install this release there, and run `systemctl restart etcd-handoff-guardian`";
        require(
            names.is_empty() || self.waives(Check::Retirement),
            Check::OutdatedAgent.refuse(observed, fix),
        )
    }

    fn agents_are_current(&self) -> Rule {
        if self.waives(Check::Retirement) { Ok(()) } else { Ok(entry::require_current_agents(self.keys)?) }
    }

    pub(super) fn every_node_is_armed(&self) -> Rule {
        self.agents_are_current()?;
        let missing =
            if self.policy.requires_arming() { self.not_signed_in()? } else { self.agents().vanished() };
        if missing.is_empty() {
            return Ok(());
        }
        let nodes = text::list(missing);
        let (observed, fix) = match self.policy.requires_arming() {
            true => (
                format!("`etcd-handoff retire --on-handoff` does not run on {nodes}"),
                "run it there; if that machine is gone for good, remove its etcd member and delete its Node; then \
                 run `etcd-handoff finish`. To go on without that node, add --skip-check retirement",
            ),
            false => (
                format!(
                    "`etcd-handoff retire --on-handoff` ran on {nodes}, but was cancelled or has stopped"
                ),
                "run it there again, then run `etcd-handoff finish`; to go on without that node, add --skip-check retirement",
            ),
        };
        if self.waives(Check::Retirement) {
            let warning = format!(
                "skipping the check retirement: {observed}, whose API servers would run on without etcd"
            );
            return self.warn(Warning::RetirementSkipped, warning);
        }
        self.wait(Wait::SignIn, &nodes)?;
        answer(Check::Retirement.refuse(observed, fix))
    }

    fn not_signed_in(&self) -> Rule<Vec<&str>> {
        let mut names = Vec::new();
        for (index, node) in self.record.legacy.nodes.iter().enumerate() {
            if !self.keys.agents.iter().any(|agent| node.runs(agent) && !agent.is_outdated())
                && !self.is_gone(index, node)?
            {
                names.push(node.name.as_str());
            }
        }
        Ok(names)
    }

    /// Whether the legacy control plane has neither a member nor a Node.
    fn is_gone(&self, index: usize, node: &LegacyNode) -> Rule<bool> {
        let has_member =
            self.view.members.iter().any(|view| self.is_legacy(view) && node.hosts(&view.member));
        Ok(!has_member && self.ask(Probe::LegacyNodeIsGone(index))?.is_ok())
    }
}
