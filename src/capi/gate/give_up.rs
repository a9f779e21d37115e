//! The end of `open-gate --give-up`, once the Machines are gone. The gate goes last, since a rerun starts from it.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::legacy_etcd::LegacyEtcd;
use super::management::Management;
use super::options::Options;
use super::placeholder::{self, GIVEN_UP};
use super::plan::Retrying;
use super::refusals;
use crate::capi::SecretPurpose;
use crate::crash_point;
use crate::etcd::Endpoint;
use crate::kube::{is_deleting, name_of, uid_of};
use crate::progress::Wait;
use crate::refusal::{Refusal, Refused};
use crate::report::Report;

const SECRETS: [SecretPurpose; 6] = {
    use SecretPurpose::*;
    [Files, Sa, Proxy, Ca, Etcd, Kubeconfig]
};
const LAST_STEP: &str = "Run `etcd-handoff retire --undo` on each legacy control plane.";

/// For when the Cluster or its KubeadmControlPlane is gone. `missing` is the answer unless this is what is left of a move.
pub async fn require_only_leftovers(management: &Management, missing: Refusal) -> Result<()> {
    let cluster = management.client().get(&management.cluster()).await?;
    let is_left_over = gate_of(management).await?.is_some_and(|gate| {
        cluster.is_none_or(|cluster| is_deleting(&cluster) && placeholder::is_given_up(&gate))
    });
    ensure!(is_left_over, Refused(vec![missing]));
    let machines = management.control_plane_machines().await?;
    ensure!(machines.is_empty(), Refused(vec![refusals::machines_without_cluster(&machines)]));
    Ok(())
}

pub async fn clear_away(
    management: &Management,
    etcd_endpoints: &[Endpoint],
    options: &Options,
    retrying: Retrying,
    report: &Report,
) -> Result<()> {
    if !options.dry_run {
        await_deletion(management, options).await?;
        crash_point::after("cluster-gone");
        reopen_admission(management, etcd_endpoints, retrying, report).await?;
    }
    let mut deleted = Vec::new();
    for purpose in SECRETS {
        let Some(secret) = management.secret_without_data(purpose).await? else { continue };
        if options.dry_run {
            report.say(format!("Would delete the Secret {}.", name_of(&secret)));
        } else {
            // GitOps may create the Cluster again at any moment.
            await_deletion(management, options).await?;
            tracing::info!("going to delete the Secret {}", name_of(&secret));
            management.client().delete(&management.secret(purpose), uid_of(&secret)).await?;
            crash_point::after("delete-secret");
        }
        deleted.push(name_of(&secret).to_owned());
    }
    report.set("deletedSecrets", deleted);
    report.set("remains", [LAST_STEP]);
    if !options.dry_run {
        report.set("gate", "missing");
        report.say(format!(
            "Gave up: the Cluster {} and its Secrets are gone. What remains:\n  - {LAST_STEP}",
            options.name
        ));
    }
    Ok(())
}

async fn gate_of(management: &Management) -> Result<Option<Value>> {
    Ok(management.secret_without_data(SecretPurpose::Kubeconfig).await?.filter(placeholder::is_gate))
}

async fn await_deletion(management: &Management, options: &Options) -> Result<()> {
    let mut wait = Wait::up_to(options.timeout);
    while let Some(cluster) = management.client().get(&management.cluster()).await? {
        ensure!(
            is_deleting(&cluster),
            "the Cluster {} has been created again, so its gate stays\n  fix: take it out of Git or whatever applies it, \
             then run this again",
            options.name
        );
        wait.pause(format_args!("the Cluster {} to be gone", options.name)).await?;
    }
    Ok(())
}

async fn reopen_admission(
    management: &Management,
    given: &[Endpoint],
    retrying: Retrying,
    report: &Report,
) -> Result<()> {
    let gate = gate_of(management).await?.unwrap_or_default();
    let Some(noted) = gate["metadata"]["annotations"][GIVEN_UP].as_str() else { return Ok(()) };
    // The etcd CA goes only after this step.
    if management.secret_without_data(SecretPurpose::Etcd).await?.is_none() {
        return Ok(());
    }
    let noted = Endpoint::parse_arguments(&[noted.to_owned()]).unwrap_or_default();
    let etcd = LegacyEtcd::at(management, if given.is_empty() { noted } else { given.to_vec() });
    match etcd.open_admission_whoever_closed_it().await {
        Err(error) if retrying.without_etcd => report.warn(format!(
            "if admission was closed, it stays so until the next `open-gate` that reaches etcd: {}",
            error.to_string().lines().next().unwrap_or_default()
        )),
        outcome => outcome?,
    }
    Ok(())
}
