//! Whether the gate is closed, has been opened, or never existed.

use super::machines::{Relation, relation};
use super::{Planner, Rule, require};
use crate::gate::{AtEndpoint, End, Probe, Secret, refusals};

impl<'a> Planner<'a> {
    /// The gate while it is closed, and `None` once it has been opened.
    pub(super) fn gate(&self) -> Rule<Option<&'a Secret>> {
        let objects = self.objects;
        if let Some(gate) = objects.gate() {
            require(!objects.has_returned_gate(), End::Await(refusals::gate_returned(objects)))?;
            return Ok(Some(gate));
        }
        if let Some(secret) = objects.kubeconfig.as_ref().filter(|secret| secret.r#type == "Opaque") {
            require(objects.has_a_node(), refusals::foreign_secret(secret))?;
        }
        if !objects.is_marked_as_opened() {
            self.needs_no_gate()?;
        }
        Ok(None)
    }

    /// For a Cluster with neither the gate nor the opened annotation. The gate may have been deleted by hand or by a
    /// run that then died, or may never have existed.
    fn needs_no_gate(&self) -> Rule {
        let (objects, endpoint) = (self.objects, self.endpoint()?);
        if let AtEndpoint::Published(published) = endpoint
            && (objects.has_a_node()
                || objects.machines.iter().any(|it| relation(published, it) == Relation::Own))
        {
            return Ok(());
        }
        // KubeadmControlPlane generates a missing CA, but can also own an older one, so the age is checked too.
        let is_generated = |ca: &Secret| {
            ca.is_owned_by("KubeadmControlPlane") && ca.created() >= objects.control_plane.created()
        };
        if objects.ca.as_ref().is_none_or(is_generated) {
            let elsewhere = self.seen.gates_elsewhere.as_ref().ok_or(Probe::GatesElsewhere)?;
            return Err(refusals::secrets_missing(objects, elsewhere).into());
        }
        // An operator who creates the CA Secrets by hand can run a handoff without the gate.
        let is_past_the_handoff =
            objects.shortfall().is_none() || (objects.has_a_node() && endpoint.is_inconclusive());
        require(is_past_the_handoff, End::Await(refusals::gate_missing(objects, endpoint)))
    }
}
