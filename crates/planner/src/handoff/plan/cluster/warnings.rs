//! What does no certain harm, but must be said while there is still a way back.

use super::details::required_endpoints;
use super::proofs::shortfall;
use super::situation::{Rule, Situation};
use crate::handoff::model::next::{Concern, Delay, Question};
use crate::handoff::model::observation::EndpointKind;
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::Record;
use crate::text;

impl Situation<'_> {
    pub(super) fn warn_of_unarmed_nodes(&self, record: &Record) -> Rule {
        self.warn_of_unarmed(record, "Run it there before the legacy members are removed")
    }

    /// Someone else has removed the legacy members, so it is too late to arm.
    pub(super) fn warn_of_nodes_without_etcd(&self, record: &Record) -> Rule {
        self.warn_of_unarmed(record, "Run `etcd-handoff retire` there now")
    }

    fn warn_of_unarmed(&self, record: &Record, advice: &str) -> Rule {
        let unarmed = self.attendance(record).unarmed();
        let warning = format!(
            "`etcd-handoff retire --on-handoff` does not run on {}. {advice}: an API server without etcd keeps its \
             connections, and the Nodes whose kubelets use them turn NotReady",
            text::list(&unarmed)
        );
        self.consider(Concern::Unarmed, || Ok((!unarmed.is_empty()).then_some(warning)))
    }

    /// All that `finish` would say, with its refusal as a warning.
    pub(super) fn warn_at_a_hold(&self, record: &Record) -> Rule {
        if !self.has_legacy_members(record) {
            return Ok(());
        }
        self.warn_of_the_cluster(record)?;
        let trial = self.trial()?;
        let warning = |lack| {
            format!("`etcd-handoff finish` will refuse while this node's API server falls short: {lack}")
        };
        self.consider(Concern::Trial, || Ok(shortfall(trial).map(warning)))?;
        self.warn_of_optional_webhooks(trial)
    }

    pub(super) fn warn_before_retiring(&self, record: &Record) -> Rule {
        self.warn_of_the_cluster(record)?;
        match self.attendance(record).retirers().next() {
            None => self.warn_of_few_snapshots(),
            // Whether they save one shows only once they have retired.
            Some(_) => Ok(()),
        }
    }

    pub(super) fn warn_of_few_snapshots(&self) -> Rule {
        let warning = match self.orders.wants_snapshot {
            true => "the only snapshot is on this machine; copy it elsewhere",
            false => "there is no snapshot of this cluster",
        };
        let is_alone = self.shared.retirers.iter().all(|retirer| retirer.snapshot.is_none());
        self.consider(Concern::Snapshots, || Ok(is_alone.then(|| warning.into())))
    }

    fn warn_of_the_cluster(&self, record: &Record) -> Rule {
        self.warn_of_unarmed_nodes(record)?;
        self.consider(Concern::LegacyEndpoint, || self.abandoned_endpoint(record))?;
        self.consider(Concern::AccessRules, || {
            let warning = |changes| {
                format!("{changes}. That stays after the handoff, since Cluster API's machines need it to join; `abort` undoes it")
            };
            Ok(self.ask(Question::AccessRulesAsFound)?.err().map(warning))
        })?;
        self.consider(Concern::NewNode, || {
            let Err(cause) = self.ask(Question::NodeIsReady)? else { return Ok(None) };
            self.wait(Delay::NewNode, &cause)?;
            Ok(Some(format!("{cause}; until that changes, Cluster API may add no further control plane")))
        })
    }

    fn abandoned_endpoint(&self, record: &Record) -> Rule<Option<String>> {
        let Some(legacy) = &record.legacy.endpoint else { return Ok(None) };
        let is_required = required_endpoints(record).contains(&legacy) && !self.waives(Check::Endpoint);
        if is_required || Some(legacy) == record.new_node.endpoint.as_ref() {
            return Ok(None);
        }
        // A virtual IP moves here only once the legacy nodes have retired.
        if self.orders.policy.endpoint_kind == EndpointKind::Vip
            && self.ask(Question::EndpointsAreOne)?.is_ok()
        {
            return Ok(None);
        }
        Ok(self.ask(Question::LegacyEndpointLeadsHere)?.err().map(|cause| {
            format!(
                "the legacy endpoint {cause}. Old kubeconfigs, kube-proxy and the retired nodes' kubelets use it, \
                 and will lose the API"
            )
        }))
    }
}
