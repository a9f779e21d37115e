//! `open-gate --retry`. cloud-init runs once, so a second attempt needs a new Machine.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::machine::Machine;
use super::management::{Management, Objects};
use crate::capi::template::hooks;
use crate::capi::{Reason, SecretPurpose};
use crate::etcd::{Cluster, Credentials, Endpoint, Member};
use crate::handoff::cluster::store;
use crate::refusal::Refusal;
use crate::report::{Report, UsageError};
use crate::{crash_point, text};

#[derive(Debug, Clone)]
pub struct Retry {
    /// If empty, those in the prekubeadm hook.
    pub etcd_endpoints: Vec<String>,
    /// The operator vouches for an etcd that cannot be reached from here.
    pub without_etcd: bool,
}

pub async fn replace_first_machine(
    management: &Management,
    retry: &Retry,
    dry_run: bool,
    report: &Report,
) -> Result<()> {
    let objects = management.observe().await?;
    if objects.gate.is_none() {
        let fix = "if no handoff has completed, delete the Cluster and its Secrets, and start again from `generate secrets`";
        return Err(Refusal::new(
            Reason::GateOpen,
            "the gate is open, so a new Machine would join instead",
            fix,
        )
        .into());
    }
    let machine = match objects.machines.as_slice() {
        // Its deletion was begun by someone else, and waits for our hook.
        [only] => only,
        _ => super::first_machine(&objects)?,
    };
    if let Ok(workload) = management.workload(&objects).await
        && let Ok(result) = super::published_result(&workload).await
    {
        let observed =
            format!("the handoff to {} is complete, and the data is nowhere else", result.node_name);
        return Err(Refusal::new(Reason::HandoffComplete, observed, "run open-gate without --retry").into());
    }

    let endpoints = etcd_endpoints(&objects, retry)?;
    match involvement(management, endpoints, machine).await {
        Ok(None) => tracing::info!("{} is no etcd member, and no handoff is in progress", machine.name()),
        Ok(Some(observed)) => {
            let fix = "run `etcd-handoff abort` on that machine, or on a legacy control plane if it is dead";
            return Err(Refusal::new(Reason::StillAMember, observed, fix).into());
        }
        Err(error) if retry.without_etcd => {
            report.warn(format!("skipped the check of etcd's members: {error:#}"))
        }
        Err(error) => {
            let observed = text::causes(error.as_ref()).lines().next().unwrap_or_default().to_owned();
            let fix = "run this where etcd can be reached, or pass --etcd-endpoints; or see that `etcd-handoff status` \
                       on a legacy control plane shows no handoff, and add --skip-check membership-unknown";
            return Err(Refusal::new(Reason::MembershipUnknown, observed, fix).into());
        }
    }

    report.set("deletedMachine", machine.name());
    if dry_run {
        report.say(format!("Would release and delete the Machine {}.", machine.name()));
        return Ok(());
    }
    // In this order, a `--wait` that still runs elsewhere cannot protect the Machine again.
    management.delete(machine).await?;
    crash_point::after("delete-machine");
    if machine.has_our_hook() {
        management.set_protection(machine, false).await?;
    }
    report.say(format!(
        "Deleted the Machine {}. The gate stays closed, and a new Machine will try again.",
        machine.name()
    ));
    Ok(())
}

fn etcd_endpoints(objects: &Objects, retry: &Retry) -> Result<Vec<Endpoint>> {
    if !retry.etcd_endpoints.is_empty() {
        return Endpoint::parse_arguments(&retry.etcd_endpoints)
            .map_err(|error| UsageError(error.to_string()).into());
    }
    Ok(endpoints_in_hook(&objects.control_plane["spec"]["kubeadmConfigSpec"]))
}

/// Skips each flag, with its value unless it is known to have none.
fn endpoints_in_hook(config_spec: &Value) -> Vec<Endpoint> {
    let (mut words, mut positional) = (hooks::prekubeadm_arguments(config_spec).into_iter(), Vec::new());
    while let Some(word) = words.next() {
        match word.as_str() {
            "--no-snapshot" | "--dry-run" | "--verbose" | "-v" => {}
            flag if flag.starts_with('-') && !flag.contains('=') => _ = words.next(),
            flag if flag.starts_with('-') => {}
            _ => positional.push(word),
        }
    }
    Endpoint::parse_arguments(&positional).unwrap_or_default()
}

/// What ties the Machine to etcd, if anything does.
async fn involvement(
    management: &Management,
    endpoints: Vec<Endpoint>,
    machine: &Machine,
) -> Result<Option<String>> {
    ensure!(
        !endpoints.is_empty(),
        "the KubeadmControlPlane has no prekubeadm hook that names etcd's endpoints"
    );
    let authority = management.authority(SecretPurpose::Etcd).await?;
    let roots = authority.bundle().to_vec();
    let mut cluster = Cluster::new(endpoints, Credentials::temporary(authority, roots, None)?);
    let view = cluster.view().await?;
    let is_machine = |member: &&Member| {
        let peers = Endpoint::parse_arguments(&member.peer_urls).unwrap_or_default();
        peers.iter().any(|peer| machine.is_at(&member.name, peer.address()))
    };
    if let Some(member) = view.members.iter().map(|it| &it.member).find(is_machine) {
        return Ok(Some(format!(
            "{} is etcd member {} ({})",
            machine.name(),
            member.id,
            text::list(&member.peer_urls)
        )));
    }
    // The record exists from before the learner is added, whatever addresses the Machine shows.
    let record = store::read(&cluster.member(view.source)?).await?.record;
    Ok(record.map(|_| {
        format!("etcd holds the record of a handoff, so {} may be or become a member", machine.name())
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_endpoints_among_the_hooks_flags() {
        let hook = "etcd-handoff prekubeadm --skip-check quota --no-snapshot a:10.0.0.1 --learner-timeout=9m 10.0.0.2 || exit 1";
        let found = endpoints_in_hook(&serde_json::json!({"preKubeadmCommands": ["true", hook]}));
        assert_eq!(text::list(found), "https://10.0.0.1:2379, https://10.0.0.2:2379");
    }
}
