//! Does `open-gate`'s work while a command runs on a machine, so that a move needs no Job.

use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use clients::kube::Resource;
use futures::future::maybe_done;
use serde_json::Value;

use super::health_checks;
use super::management::Management;
use crate::capi::job;
use crate::output::report::Report;

/// From the end of a handoff, Machines take a minute to become healthy. More means that they need the operator.
const FULL_SIZE_TIMEOUT: Duration = Duration::from_secs(600);
const NO_TIMEOUT: Duration = Duration::from_hours(24 * 365);

/// If `work` gives `true`, this also waits for the control plane's full size. Returns whether that was reached.
/// The command does not depend on the gate, whose failure is only a warning: its user may have few rights.
pub async fn run(
    management: &Management,
    work: impl Future<Output = Result<bool>>,
    report: &Report,
) -> Result<bool> {
    let jobs = Resource::new("batch/v1", "jobs").within(&management.namespace);
    let job = management.client.get::<Value>(&jobs.named(&job::job_name(management.name.as_str()))).await;
    if job.ok().flatten().is_some_and(|job| job["status"]["ready"].as_u64() > Some(0)) {
        tracing::info!("the Job does the work of open-gate");
        health_checks::resume(management).await.unwrap_or_else(|error| tracing::debug!("{error:#}"));
        return work.await.map(|_| false);
    }
    let warn =
        |error| report.warn(format!("`open-gate --wait` must run elsewhere, since it fails here: {error:#}"));
    let gate = async { super::wait(management, NO_TIMEOUT, report).await.map_err(warn).is_ok() };
    let mut gate = pin!(maybe_done(gate));
    let forever = async {
        gate.as_mut().await;
        std::future::pending().await
    };
    if !tokio::select! { is_complete = work => is_complete?, never = forever => never } {
        return Ok(false);
    }
    if tokio::time::timeout(FULL_SIZE_TIMEOUT, gate.as_mut()).await.is_err() {
        report.warn("the control plane is not at full size yet; see `clusterctl describe cluster`, and run this again");
    }
    Ok(gate.take_output() == Some(true))
}
