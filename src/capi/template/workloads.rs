//! The edits of `generate template` that keep the cluster's workloads and add-ons as they run.

use anyhow::Result;
use planner::gate::stranded::registration::Registration;
use planner::handoff::model::Check;

use super::documents::Documents;
use super::{Options, add_ons, built_in_add_ons, new_nodes};
use crate::capi::legacy::Baseline;
use crate::capi::legacy::placement::Placement;
use crate::capi::review;
use crate::handoff::checks::Findings;

/// Call this after the settings are merged, since those decide what KubeadmControlPlane does to CoreDNS.
pub async fn provide_for(
    documents: &mut Documents,
    options: &Options,
    baseline: &Baseline<'_>,
    warnings: &mut Vec<String>,
    findings: &mut Findings,
) -> Result<()> {
    // Which labels are selected is known only afterwards. The others change no verdict, so all count as carried.
    let mut planned = documents.new_nodes()?;
    let with_what_is_carried = |shared: &Registration| {
        planned.control_planes.labels.extend(shared.labels.clone());
        planned.control_planes.taints.clone_from(&shared.taints);
        planned
    };
    let offered = add_ons::components(&documents.add_ons()?);
    let placement = Placement::read(&baseline.cluster.objects, with_what_is_carried, &offered).await?;

    new_nodes::carry_over(documents, &placement.outcome, warnings)?;
    let mut about_add_ons = Vec::new();
    built_in_add_ons::leave_alone(documents, baseline.workloads, &mut about_add_ons)?;
    warnings.extend(about_add_ons.into_iter().filter(|_| !options.is_for_own_hosts));
    if !options.choices.skip.waivers().has(Check::SecondAddOn) {
        add_ons::leave_out_doubles(documents, &placement.running, warnings)?;
    }
    review::workloads::of_a_template(documents, &placement, findings).map(drop)
}
