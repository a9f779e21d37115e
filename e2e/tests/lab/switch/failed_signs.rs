//! Two faults that no check of a hold shows: a worker that is tied to a legacy control plane, and a
//! controller manager that crashes once it leads.

use anyhow::{Result, ensure};
use lab::cluster::{FirstMachine, Layout, Legacy, Settings};
use lab::machine::Machine;
use lab::network::Lab;
use lab::scenario::{
    Route, a_deployment_works, arm_retirement, hold_alone, leader_of, route_kubelet, stays_ready,
};
use lab::wait;

use super::states::{MANIFESTS, STOPPED, fail_to_switch, finish};
use crate::handoff::{assert_says, refused};

const MANAGER: &str = "kube-controller-manager";
const SIGNER: &str = "--cluster-signing-cert-file=/etc/kubernetes/pki/ca.crt";
const NO_SIGNER: &str = "--cluster-signing-cert-file=/etc/kubernetes/pki/missing.crt";

/// A hold at 1+1, with a worker.
struct Hold {
    legacy: Legacy,
    worker: Machine,
    new: FirstMachine,
}

impl Hold {
    async fn reach(lab: Lab) -> Result<Self> {
        let legacy = Legacy::start(&lab, Layout::Stacked(1), Settings::default()).await?;
        let worker = legacy.join_worker("worker").await?;
        arm_retirement(&legacy).await?;
        Ok(Self { new: hold_alone(&legacy).await?, legacy, worker })
    }

    async fn fails_harmlessly(&self, cause: &str) -> Result<()> {
        let worker_stayed_ready = stays_ready(self.legacy.api()?, self.worker.name()).await?;
        fail_to_switch(&self.legacy, &self.new, &[cause]).await?;
        a_deployment_works(&self.legacy.api()?).await?;
        worker_stayed_ready.await
    }

    async fn fails_for_a_hidden_tie(&self) -> Result<()> {
        route_kubelet(&self.legacy, &self.worker, Route::HiddenTie).await?;
        self.fails_harmlessly("the Node worker").await?;
        route_kubelet(&self.legacy, &self.worker, Route::Endpoint).await
    }

    async fn fails_for_a_crashing_controller_manager(&self) -> Result<()> {
        let (new, path) = (&self.new, format!("{MANIFESTS}/{MANAGER}.yaml"));
        let manifest = new.read(&path)?;
        assert_says(&manifest, &[SIGNER]);
        // In its first second, a kubelet misses that a manifest has gone.
        stays_ready(self.legacy.api()?, new.name()).await?.await?;
        // After an earlier switch it may lead. The broken one must start as a standby.
        std::fs::remove_file(new.path(&path)?)?;
        wait::until("the legacy controller manager to lead", async || {
            ensure!(new.processes(&[MANAGER])?.is_empty(), "the new one still runs");
            let holder = leader_of(&self.legacy.api()?, MANAGER).await?;
            ensure!(holder.starts_with("legacy-"), "{holder:?} leads");
            Ok(())
        })
        .await?;
        new.write(&path, manifest.replace(SIGNER, NO_SIGNER))?;
        wait::until_true("the standby to start", async || Ok(!new.processes(&[MANAGER])?.is_empty())).await?;

        self.fails_harmlessly(MANAGER).await?;
        assert!(new.exists(&format!("{STOPPED}/{MANAGER}.yaml")) && !new.exists(&path), "it was not stopped");
        Ok(())
    }
}

#[tokio::test]
async fn a_tied_worker_and_then_a_crashing_controller_manager() -> Result<()> {
    let hold = Hold::reach(Lab::bare()?).await?;
    hold.fails_for_a_hidden_tie().await?;
    hold.fails_for_a_crashing_controller_manager().await
}

mod kind {
    use super::*;

    #[tokio::test]
    #[ignore = "slow: e2e/run scenarios switch::"]
    async fn a_visible_tie_is_refused_at_once_and_a_hidden_one_by_the_switch() -> Result<()> {
        let hold = Hold::reach(Lab::kind().await?).await?;
        let (Hold { legacy, worker, new }, old) = (&hold, &hold.legacy.control_planes[0]);
        route_kubelet(legacy, worker, Route::VisibleTie).await?;
        let (api_server, cause) =
            (old.processes(&["kube-apiserver"])?, ["worker", &old.address().to_string()]);
        fail_to_switch(legacy, new, &cause).await?;
        assert_says(&refused(new.handoff(&["finish"]).await?, &["vital-signs"])?, &cause);
        assert_eq!(old.processes(&["kube-apiserver"])?, api_server, "the legacy API server was stopped");

        hold.fails_for_a_hidden_tie().await?;
        let worker_stayed_ready = stays_ready(legacy.api()?, worker.name()).await?;
        finish(legacy, new, &[]).await?;
        worker_stayed_ready.await
    }

    #[tokio::test]
    #[ignore = "slow: e2e/run scenarios switch::"]
    async fn a_crashing_controller_manager_stays_stopped_until_the_next_switch() -> Result<()> {
        let hold = Hold::reach(Lab::kind().await?).await?;
        hold.fails_for_a_crashing_controller_manager().await?;
        let (Hold { legacy, new, .. }, path) = (&hold, format!("{STOPPED}/{MANAGER}.yaml"));
        new.write(&path, new.read(&path)?.replace(NO_SIGNER, SIGNER))?;
        finish(legacy, new, &[]).await?;
        a_deployment_works(&legacy.api()?).await
    }
}
