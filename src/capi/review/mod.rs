//! What applying a template would do to the legacy cluster, for `generate template` and `check --template`.

mod add_ons;
mod bootstrap;
mod change;
mod files;
mod flags;
mod holder;
mod infrastructure;
mod settings;

use anyhow::Result;
pub use bootstrap::{Bootstrap, KUBEADM_V1BETA4};
pub use change::{Area, Change};
pub use files::Files;
pub use holder::describe as describe_holder;

use planner::handoff::model::size::tolerance;
use planner::handoff::model::{Check, Size, WarningName};
use planner::text;

use super::legacy::{Baseline, volumes};
use super::template::documents::Documents;
use crate::handoff::checks::Findings;

/// Returns the changes. Each also becomes a warning, unless every move makes it.
pub async fn of(
    documents: &Documents,
    bootstrap: &Bootstrap,
    baseline: &Baseline<'_>,
    findings: &mut Findings,
) -> Result<Vec<Change>> {
    let mut changes = settings::changes(bootstrap, baseline)?;
    changes.extend(holder::judge(bootstrap, baseline, findings).await);
    changes.extend(flags::changes(&bootstrap.config, baseline));
    changes.extend(add_ons::installed(&bootstrap.view).chain(add_ons::kube_proxy(&bootstrap.view, baseline)));
    changes.sort_by_key(|change| change.area);
    findings.judges([WarningName::Changes, WarningName::AddOns]);
    for change in changes.iter().filter(|change| !change.comes_with_every_move) {
        let topic = if change.area == Area::AddOn { WarningName::AddOns } else { WarningName::Changes };
        findings.warn(topic, change.to_string());
    }
    bootstrap.caveats.iter().for_each(|caveat| findings.warn(WarningName::Changes, caveat));

    let mut left_behind = Vec::new();
    baseline.node.files(&mut left_behind)?;
    for (component, _, pod) in baseline.node.components() {
        volumes::extra(component, pod, &[], &mut left_behind);
    }
    left_behind.into_iter().for_each(|warning| findings.warn(WarningName::RunningSettings, warning));

    infrastructure::judge(documents, bootstrap, findings);
    let caveats = documents.class.iter().flat_map(|class| class.caveats());
    caveats.for_each(|caveat| findings.warn(super::Reason::ClassNotUnderstood, caveat));
    baseline
        .etcd
        .warning()
        .into_iter()
        .for_each(|warning| findings.warn(WarningName::RunningSettings, warning));
    let (replicas, voters) = (bootstrap.view.control_plane.spec.replicas(), baseline.etcd.voters);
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
