//! Does this machine keep the settings of the legacy control planes, as their mirror pods show them?

use anyhow::Result;

use super::{Findings, Planned};
use crate::comparison::{self, ExternalEtcd, LegacyPods};
use crate::handoff::cluster::legacy::LegacyCluster;
use crate::handoff::cluster::workloads::Workloads;
use planner::handoff::model::Check;

/// The control planes may differ, and the template was made from one of them. So the most alike counts.
pub async fn judge(
    planned: &Planned<'_>,
    (legacy, workloads): (&LegacyCluster, &Workloads),
    external_etcd: Option<ExternalEtcd>,
    findings: &mut Findings,
) -> Result<()> {
    let compared = LegacyPods::mirrored(legacy, workloads).await?.into_iter().map(|pods| {
        let (pods, mut found) =
            (LegacyPods { external_etcd: external_etcd.clone(), ..pods }, Findings::default());
        (comparison::changes(&pods, planned, &mut found), found)
    });
    let harmful =
        |changes: &[comparison::change::Change]| changes.iter().filter(|it| it.refused_by.is_some()).count();
    match compared.min_by_key(|(changes, _)| (harmful(changes), changes.len())) {
        Some((changes, found)) => {
            findings.absorb(found);
            comparison::report(&changes, findings);
        }
        None => findings.warn(
            Check::HarmfulChange,
            "no control plane has mirror pods, so their settings were not compared",
        ),
    }
    Ok(())
}
