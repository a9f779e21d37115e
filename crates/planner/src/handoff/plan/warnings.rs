//! What does no certain harm, but must be said while there is still a way back.

use super::context::{Handoff, Rule};
use super::details::required_endpoints;
use crate::handoff::model::{Check, EndpointKind, Place, Probe, Wait, Warning};
use crate::text;

impl Handoff<'_> {
    pub(super) fn warn_of_unarmed_nodes(&self) -> Rule {
        self.warn_of_unarmed("Run it there before the legacy members are removed")
    }

    /// Someone else has removed the legacy members, so it is too late to arm.
    pub(super) fn warn_of_nodes_without_etcd(&self) -> Rule {
        self.warn_of_unarmed("Run `etcd-handoff retire` there now")
    }

    fn warn_of_unarmed(&self, advice: &str) -> Rule {
        let unarmed = self.agents().unarmed();
        let warning = format!(
            "`etcd-handoff retire --on-handoff` does not run on {}. {advice}: an API server without etcd keeps its \
             connections, and the Nodes whose kubelets use them turn NotReady",
            text::list(&unarmed)
        );
        self.consider(Warning::Unarmed, || Ok((!unarmed.is_empty()).then_some(warning)))
    }

    /// All that `finish` would say, with its refusal as a warning.
    pub(super) fn warn_at_a_hold(&self, own: &Place) -> Rule {
        if !self.has_legacy_members() {
            return Ok(());
        }
        self.warn_of_unarmed_nodes()?;
        self.warn_of_the_cluster()?;
        self.warn_of_the_trial(own)
    }

    pub(super) fn warn_before_retiring(&self) -> Rule {
        // Otherwise `every_node_is_armed` has judged them.
        if !self.policy.requires_arming() {
            self.warn_of_unarmed_nodes()?;
        }
        self.warn_of_the_cluster()?;
        match self.agents().signed_in().next() {
            None => self.warn_of_few_snapshots(),
            // Whether the agents save a snapshot shows only once they have retired.
            Some(_) => Ok(()),
        }
    }

    pub(super) fn warn_of_few_snapshots(&self) -> Rule {
        let warning = match self.options.wants_snapshot {
            true => "the only snapshot is on this machine; copy it elsewhere",
            false => "there is no snapshot of this cluster",
        };
        let is_alone = self.keys.agents.iter().all(|agent| agent.snapshot.is_none());
        self.consider(Warning::Snapshots, || Ok(is_alone.then(|| warning.into())))
    }

    fn warn_of_the_cluster(&self) -> Rule {
        self.consider(Warning::LegacyEndpoint, || self.abandoned_endpoint())?;
        self.consider(Warning::AccessRules, || {
            let warning = |changes| {
                format!("{changes}. That stays after the handoff, since `kubeadm join` needs it; `abort` undoes it")
            };
            Ok(self.ask(Probe::AccessRulesAsFound)?.err().map(warning))
        })?;
        self.consider(Warning::NewNode, || {
            let Err(cause) = self.ask(Probe::NodeIsReady)? else { return Ok(None) };
            self.wait(Wait::NewNode, &cause)?;
            Ok(Some(format!("{cause}; until that changes, no further control plane may be able to join")))
        })
    }

    fn abandoned_endpoint(&self) -> Rule<Option<String>> {
        let Some(legacy) = &self.record.legacy.endpoint else { return Ok(None) };
        let is_required = required_endpoints(self.record).contains(&legacy) && !self.waives(Check::Endpoint);
        if is_required || Some(legacy) == self.record.new_node.endpoint.as_ref() {
            return Ok(None);
        }
        // A virtual IP moves here only once the legacy nodes have retired.
        if self.options.endpoint_kind == EndpointKind::Vip && self.ask(Probe::EndpointsAreOne)?.is_ok() {
            return Ok(None);
        }
        Ok(self.ask(Probe::LegacyEndpointLeadsHere)?.err().map(|cause| {
            format!(
                "the legacy endpoint {cause}. Old kubeconfigs, kube-proxy and the retired nodes' kubelets use it, \
                 and will lose the API"
            )
        }))
    }
}
