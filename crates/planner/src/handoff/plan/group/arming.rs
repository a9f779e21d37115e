//! With several machines, every legacy control plane must have armed `retire`.

use super::entry;
use super::situation::{Rule, Situation};
use crate::handoff::model::next::{Concern, Delay, Question};
use crate::handoff::model::reason::Check;
use crate::handoff::model::result::LegacyNode;
use crate::rule::answer;
use crate::text;

impl Situation<'_> {
    pub(super) fn every_node_is_armed(&self) -> Rule {
        let mut unarmed = Vec::new();
        for (index, node) in self.record.legacy.nodes.iter().enumerate() {
            let is_signed_in = self.shared.retirers.iter().any(|retirer| node.runs(retirer));
            if !is_signed_in && !self.is_gone(index, node)? {
                unarmed.push(&node.name);
            }
        }
        let (basis, nodes) = (self.basis(), text::list(&unarmed));
        let observed = format!("`etcd-handoff retire --on-handoff` does not run on {nodes}");
        if basis.waives(Check::Retirement) {
            let warning = format!(
                "skipping the check retirement: {observed}, whose API servers would run on without etcd"
            );
            return if unarmed.is_empty() {
                Ok(())
            } else {
                basis.consider(Concern::Excused, || Ok(Some(warning)))
            };
        }
        entry::require_current_agents(&self.facts.annex)?;
        if unarmed.is_empty() {
            return Ok(());
        }
        basis.wait(Delay::SignIn, &nodes)?;
        let fix = "run it there; if that machine is gone for good, remove its etcd member and delete its Node; then \
                   run `etcd-handoff finish`. To go on without that node, add --skip-check retirement";
        answer(Check::Retirement.refuse(observed, fix))
    }

    fn is_gone(&self, index: usize, node: &LegacyNode) -> Rule<bool> {
        let mut members = self.shared.view.members.iter().map(|view| &view.member);
        let has_member = members.any(|member| self.record.legacy.has_member(member.id) && node.hosts(member));
        Ok(!has_member && self.basis().ask(Question::LegacyNodeIsGone(index))?.is_ok())
    }
}
