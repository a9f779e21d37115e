//! What Cluster API will install in the cluster, or change there, once the gate opens.

use anyhow::Result;
use planner::add_on::Component;
use planner::handoff::model::Check;
use planner::text;

use crate::capi::legacy::Baseline;
use crate::capi::template::add_ons::AddOn;
use crate::capi::template::built_in_add_ons::{self, Update};
use crate::capi::template::documents::Documents;
use crate::comparison::change::{Area, Change};
use crate::handoff::checks::Findings;

pub fn changes(documents: &Documents, baseline: &Baseline) -> Result<Vec<Change>> {
    let installed = |add_on: AddOn| {
        let contents = format!("installing {}", text::list(add_on.parts.iter().map(|part| &part.name)));
        Some(Change::between(Area::AddOn, &add_on.title(), None::<&str>, Some(contents))?.noting(
            "that happens when the gate opens; if the cluster has such a network plugin, cloud controller or \
             storage driver already, remove this from the template",
        ))
    };
    let updated = |Update { name, annotation, from, to, effect }| {
        let effect =
            if to.is_some() { effect } else { "cannot read its version, and reports an error at every pass" };
        let change = Change::between(Area::AddOn, name, Some(from), Some(to.unwrap_or("an error".into())))?;
        Some(
            change.noting(format!("KubeadmControlPlane {effect}, unless it has the annotation {annotation}")),
        )
    };
    let updates = built_in_add_ons::updates(documents, baseline.workloads)?.into_iter().filter_map(updated);
    Ok(documents.add_ons()?.into_iter().filter_map(installed).chain(updates).collect())
}

pub fn refuse_doubles(add_ons: &[AddOn], running: &[Component], findings: &mut Findings) {
    findings.judges([Check::SecondAddOn]);
    for add_on in add_ons {
        if let Some(double) = add_on.doubles(running) {
            let fix = "remove it from the template and from the management cluster; `generate template` leaves it out";
            findings.refuse(Check::SecondAddOn, format!("{} would install {double}", add_on.title()), fix);
        }
    }
}
