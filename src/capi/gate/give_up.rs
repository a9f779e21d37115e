//! `open-gate --give-up`: the plan that deletes the Cluster, and then the deletion of its Secrets.

use anyhow::{Result, bail};
use clients::crash_point;
use clients::etcd::Endpoint;
use clients::progress::Wait;
use planner::gate::cluster_api::CONTROL_PLANE_LABEL;
use planner::gate::plan::Goal;
use planner::gate::plan::leftovers::{ClusterState, Leftovers, cluster_state};
use planner::gate::{End, Reason};

use super::etcd::Etcd;
use super::run::Run;
use crate::capi::SecretPurpose;
use crate::capi::SecretPurpose::{Ca, Files, Kubeconfig, Proxy, Sa};
use crate::output::report::Outcome;

const LAST_STEP: &str = "Run `etcd-handoff retire --undo` on each legacy control plane.";

impl Run<'_> {
    pub async fn give_up(&mut self, goal: Goal) -> Result<Outcome> {
        let Self { management, options, report, .. } = *self;
        match self.advance(goal).await? {
            // An earlier run may have deleted the Cluster, and left its Secrets.
            End::Await(missing) if missing.is(Reason::ClusterMissing) => {
                let (cluster, machines) =
                    (management.cluster().await?, management.machines_with(CONTROL_PLANE_LABEL).await?);
                self.leftovers().await?.require_deletable(cluster.as_ref(), &machines, missing)?
            }
            end => _ = self.conclude(end)?,
        }
        if !options.dry_run {
            self.await_cluster_deletion().await?;
            crash_point::after("cluster-gone");
            self.reopen_admission(&self.leftovers().await?, goal).await?;
        }
        let leftovers = self.leftovers().await?;
        let secrets = leftovers.in_order_of_deletion();
        for secret in &secrets {
            if options.dry_run {
                report.say(format!("Would delete the Secret {}.", secret.name()));
                continue;
            }
            self.await_cluster_deletion().await?;
            tracing::info!("going to delete the Secret {}", secret.name());
            management.client.delete(&management.secrets().named(secret.name()), secret.uid()).await?;
            crash_point::after("delete-secret");
        }
        report.set("deletedSecrets", Vec::from_iter(secrets.iter().map(|secret| secret.name())));
        report.set("remains", [LAST_STEP]);
        if !options.dry_run {
            report.set("gate", "missing");
            let name = &options.name;
            report.say(format!(
                "Gave up: the Cluster {name} and its Secrets are gone. What remains:\n  - {LAST_STEP}"
            ));
        }
        Ok(Outcome::Done)
    }

    async fn leftovers(&self) -> Result<Leftovers> {
        let mut others = Vec::new();
        for purpose in [Files, Sa, Proxy, Ca] {
            others.extend(self.management.secret(purpose).await?);
        }
        let etcd_ca = self.management.secret(SecretPurpose::Etcd).await?;
        Ok(Leftovers { others, etcd_ca, kubeconfig: self.management.secret(Kubeconfig).await? })
    }

    async fn await_cluster_deletion(&self) -> Result<()> {
        let (name, mut wait) = (&self.options.name, Wait::up_to(self.options.timeout));
        loop {
            match cluster_state(self.management.cluster().await?.as_ref()) {
                ClusterState::Gone => return Ok(()),
                ClusterState::Deleting => wait.pause(format_args!("the Cluster {name} to be gone")).await?,
                ClusterState::Recreated => bail!(
                    "the Cluster {name} has been created again, so its gate stays\n  fix: take it out of Git or \
                     whatever applies it, then run this again"
                ),
            }
        }
    }

    async fn reopen_admission(&self, leftovers: &Leftovers, goal: Goal) -> Result<()> {
        let Some(noted) = leftovers.admission_to_reopen() else { return Ok(()) };
        let endpoints = match self.observer.etcd_endpoints.as_slice() {
            [] => Endpoint::parse_arguments(&[noted.to_owned()]).unwrap_or_default(),
            given => given.to_vec(),
        };
        match (Etcd { management: self.management, endpoints }).open_admission_whoever_closed_it().await {
            Err(error) if goal.without_etcd => self.report.warn(format!(
                "if admission was closed, it stays so until the next `open-gate` that reaches etcd: {}",
                error.to_string().lines().next().unwrap_or_default()
            )),
            outcome => outcome?,
        }
        Ok(())
    }
}
