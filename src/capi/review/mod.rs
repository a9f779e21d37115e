//! What applying a template would do to the legacy cluster, for `generate template` and `check --template`.

mod add_ons;
mod bootstrap;
mod files;
mod holder;
mod infrastructure;
mod kube_vip;
mod kubelet;
mod routes;
mod settings;
pub mod workloads;

pub use crate::comparison::change::Change;
use anyhow::Result;
pub use bootstrap::Bootstrap;
pub use files::Files;
pub use holder::describe as describe_holder;

use planner::handoff::model::size::tolerance;
use planner::handoff::model::{Check, Size, WarningName};
use planner::text;

use super::legacy::Baseline;
use super::template::documents::Documents;
use crate::comparison;
use crate::handoff::checks::{Findings, Planned};

/// Returns the changes. Each also becomes a warning, unless every move makes it.
pub async fn of(
    documents: &Documents,
    (bootstrap, planned): (&Bootstrap, &Planned<'_>),
    baseline: &Baseline<'_>,
    findings: &mut Findings,
) -> Result<Vec<Change>> {
    let (replicas, voters) = (bootstrap.view.control_plane.spec.replicas(), baseline.etcd.voters);
    let mut changes = changes_of(planned, replicas, baseline, findings)?;
    changes.extend(holder::judge(bootstrap, baseline, findings).await?);
    changes.extend(add_ons::changes(documents, baseline)?);
    changes.sort_by_key(|change| change.area);
    findings.judges([WarningName::AddOns]);
    comparison::report(&changes, findings);
    bootstrap.caveats.iter().for_each(|caveat| findings.warn(WarningName::Changes, caveat));
    bootstrap
        .files
        .left_behind
        .iter()
        .for_each(|warning| findings.warn(WarningName::RunningSettings, warning));

    infrastructure::judge(documents, bootstrap, findings);
    let caveats = documents.class.iter().flat_map(|class| class.caveats());
    caveats.for_each(|caveat| findings.warn(super::Reason::ClassNotUnderstood, caveat));
    if tolerance(replicas) < tolerance(voters) {
        let warning = format!(
            "the KubeadmControlPlane has {}, so etcd would stay weaker than its {voters} legacy members; \
             give clusterctl --control-plane-machine-count {}",
            text::count(replicas, "replica"),
            Size::fit_for(voters)
        );
        findings.warn(Check::MemberCount, warning);
    }
    Ok(changes)
}

/// The same for a kubeadm config alone.
pub fn of_config(
    planned: &Planned,
    size: Size,
    baseline: &Baseline,
    findings: &mut Findings,
) -> Result<Vec<Change>> {
    let mut changes = changes_of(planned, size.count(), baseline, findings)?;
    changes.sort_by_key(|change| change.area);
    comparison::report(&changes, findings);
    Ok(changes)
}

fn changes_of(
    planned: &Planned,
    replicas: usize,
    baseline: &Baseline,
    findings: &mut Findings,
) -> Result<Vec<Change>> {
    let mut changes = settings::changes(planned.config, replicas, baseline)?;
    changes.extend(comparison::changes(&baseline.pods()?, planned, findings));
    changes.extend(kubelet::changes(planned.config, baseline));
    baseline
        .etcd
        .warning()
        .into_iter()
        .for_each(|warning| findings.warn(WarningName::RunningSettings, warning));
    Ok(changes)
}
