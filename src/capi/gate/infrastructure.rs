//! Reads the provider's machines, for the Machines that Cluster API has no address of yet.

use anyhow::Result;
use planner::gate::Objects;
use planner::gate::cluster_api::ProviderMachine;

use super::management::Management;

impl Management {
    /// Cluster API copies a machine's addresses only once it is provisioned. Metal3 says so only after the gate has
    /// opened, and Proxmox only after cloud-init has ended. An error leaves the Machines as Cluster API shows them.
    pub(super) async fn add_what_the_provider_knows(&self, objects: &mut Objects) {
        // The Job of a handoff to one machine has no right to them, and its only Machine needs no telling apart.
        let may_read = self.job.is_none() || objects.members.is_several();
        let is_needed = objects.gate().is_some() && objects.machines.iter().any(|it| it.lacks_addresses());
        if may_read
            && is_needed
            && let Err(error) = self.read_provider_machines(objects).await
        {
            tracing::debug!("cannot read the provider's machines: {error:#}");
        }
    }

    async fn read_provider_machines(&self, objects: &mut Objects) -> Result<()> {
        let (_, collection) = self.provider_collections(objects).await?;
        for machine in objects.machines.iter_mut().filter(|it| it.lacks_addresses()) {
            let name = &machine.spec.infrastructure_ref.name;
            if !name.is_empty()
                && let Some(own) = self.get_own::<ProviderMachine>(&collection.named(name)).await?
            {
                machine.learn_from(own);
            }
        }
        Ok(())
    }
}
