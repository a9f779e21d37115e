//! What a move means for the cluster's workloads: which lose their only host, and how the control planes' Nodes change.

use anyhow::Result;
use clients::kubeadm::init_config::InitConfig;
use clients::yaml::typed;
use planner::gate::Workload;
use planner::gate::stranded::difference::Difference;
use planner::gate::stranded::registration::Registration;
use planner::gate::stranded::survey::{MOST_HOSTS, NewNodes, Outcome, Stage, Tie};
use planner::handoff::model::WarningName;
use planner::text;
use serde::Serialize;

use super::add_ons::refuse_doubles;
use crate::capi::legacy::placement::Placement;
use crate::capi::template::add_ons;
use crate::capi::template::documents::Documents;
use crate::capi::template::new_nodes::{NODE_LABELS, NodeRegistration, labels_in};
use crate::comparison::change::{Area, Change, Settings};
use crate::handoff::checks::Findings;
use crate::handoff::cluster::objects::Objects;

/// An entry of `workloads` in the JSON output.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TiedWorkload {
    #[serde(flatten)]
    workload: Workload,
    goes_with: Stage,
    hosts: Vec<String>,
    cause: String,
    fix: &'static str,
}

#[derive(Default)]
pub struct Review {
    pub tied: Vec<TiedWorkload>,
    pub changes: Vec<Change>,
}

/// Without a template or a config, the new control planes are taken to be those of `generate template`.
pub async fn check(
    objects: &Objects,
    (documents, config): (Option<&Documents>, Option<&InitConfig>),
    findings: &mut Findings,
) -> Result<Review> {
    if let Some(documents) = documents {
        let (planned, add_ons) = (documents.new_nodes()?, documents.add_ons()?);
        let placement = Placement::read(objects, |_| planned, &add_ons::components(&add_ons)).await?;
        return of_a_template(documents, &placement, findings);
    }
    let given = config.map(|config| typed::<NodeRegistration>(&config.init()["nodeRegistration"]));
    let given = given.transpose()?.map(|it| it.of_a_control_plane());
    let planned = |shared: &Registration| NewNodes {
        control_planes: given.as_ref().unwrap_or(shared).clone(),
        pools: Vec::new(),
    };
    let placement = Placement::read(objects, planned, &[]).await?;
    match &given {
        Some(given) => _ = warn_of(changes(&placement.outcome, given), findings),
        None => {
            findings.warnings.extend(needs(&placement.outcome).map(|it| (WarningName::Workloads.into(), it)))
        }
    }
    Ok(Review { tied: ties(&placement, findings), changes: Vec::new() })
}

pub fn of_a_template(
    documents: &Documents,
    placement: &Placement,
    findings: &mut Findings,
) -> Result<Review> {
    refuse_doubles(&documents.add_ons()?, &placement.running, findings);
    let [first, later] = documents.control_plane_registrations()?.map(|it| changes(&placement.outcome, &it));
    // The provider's own labels often differ between the two, and only a loss matters.
    let is_lost_later =
        |change: &Change| change.from.is_some() && first.iter().all(|it| it.setting != change.setting);
    let later = later.into_iter().filter(is_lost_later);
    let later = Vec::from_iter(
        later.map(|it| Change { setting: format!("on machines that join later, {}", it.setting), ..it }),
    );
    Ok(Review { changes: warn_of([first, later].concat(), findings), tied: ties(placement, findings) })
}

/// Drops `--node-labels` from both sides if no label is lost, since the labels are compared on the Nodes.
pub fn drop_unchanged_labels(old: &mut Settings, new: &mut Settings) {
    let of = |flags: &Settings| labels_in(flags.get(NODE_LABELS).map_or("", String::as_str));
    let kept = of(new);
    if of(old).iter().all(|(key, value)| kept.get(key) == Some(value)) {
        old.remove(NODE_LABELS);
        new.remove(NODE_LABELS);
    }
}

fn changes(legacy: &Outcome, planned: &Registration) -> Vec<Change> {
    let change = |Difference { setting, from, to, note }| {
        Some(Change::between(Area::Kubelet, &setting, from, to)?.noting(note))
    };
    legacy.differences(planned).into_iter().filter_map(change).collect()
}

fn warn_of(changes: Vec<Change>, findings: &mut Findings) -> Vec<Change> {
    changes.iter().for_each(|change| findings.warn(WarningName::Changes, change.to_string()));
    changes
}

/// What the new control planes need beyond kubeadm's defaults.
fn needs(legacy: &Outcome) -> Option<String> {
    let carried = legacy.carried();
    let taints =
        Some(carried.lasting_taints()).filter(|it| *it != Registration::kubeadms_default().lasting_taints());
    let taints = taints
        .map(|it| if it.is_empty() { "no taint".into() } else { format!("the taints {}", text::list(it)) });
    let label =
        |(key, value)| Some(format!("the label {key}={value}, which {} selects", legacy.selected.get(key)?));
    let all = text::joined(taints.into_iter().chain(carried.labels.iter().filter_map(label)), ", and ");
    (!all.is_empty()).then(|| {
        format!(
            "the control planes have {all}; the new ones need the same, and `generate template` sees to that"
        )
    })
}

fn ties(placement: &Placement, findings: &mut Findings) -> Vec<TiedWorkload> {
    findings.judges([WarningName::Workloads, WarningName::WorkerWorkloads]);
    for gap in &placement.gaps {
        findings.warn(WarningName::Workloads, format!("some workloads and volumes were not judged: {gap}"));
    }
    let mut all = Vec::new();
    for (stage, ties) in &placement.outcome.ties {
        // A control plane has at most 110 pods by default, while thousands may be tied to workers.
        let (name, most) = match stage {
            Stage::ControlPlanes => (WarningName::Workloads, 100),
            Stage::Workers => (WarningName::WorkerWorkloads, 20),
        };
        ties.kept
            .iter()
            .take(most)
            .for_each(|(workload, tie)| findings.warn(name, described(*stage, workload, tie)));
        if ties.kept.len() > most {
            let (over, listed) = if ties.is_cut_short { ("over ", "that many") } else { ("", "them") };
            let (more, hosts) = (ties.kept.len() - most, hosts_of(*stage));
            let warning = format!(
                "{over}{more} more workloads and volumes are tied to {hosts}; `check --output json` lists {listed} under `workloads`"
            );
            findings.warn(name, warning);
        }
        all.extend(ties.kept.iter().map(|(workload, tie)| TiedWorkload {
            workload: workload.clone(),
            goes_with: *stage,
            hosts: tie.hosts.iter().take(MOST_HOSTS).cloned().collect(),
            cause: cause_of(workload, tie),
            fix: fix_for(workload, tie),
        }));
    }
    all
}

fn hosts_of(stage: Stage) -> &'static str {
    match stage {
        Stage::ControlPlanes => "the legacy control planes",
        Stage::Workers => "the legacy workers",
    }
}

fn described(stage: Stage, workload: &Workload, tie: &Tie) -> String {
    let hosts = match tie.hosts.len() {
        0 => hosts_of(stage).into(),
        1..=MOST_HOSTS => text::list(&tie.hosts),
        _ => format!("{} and others", text::list(tie.hosts.iter().take(MOST_HOSTS))),
    };
    let when = if stage == Stage::Workers { "before you replace the workers, " } else { "" };
    format!("{workload} is tied to {hosts}: {}; {when}{}", cause_of(workload, tie), fix_for(workload, tie))
}

fn cause_of(workload: &Workload, tie: &Tie) -> String {
    match &tie.claim {
        Some(claim) => format!("it has the data of the claim {claim}"),
        None if workload.is_a_volume() => "no claim uses it, and no remaining Node can reach it".into(),
        None => tie.cause.to_string(),
    }
}

fn fix_for(workload: &Workload, tie: &Tie) -> &'static str {
    match tie.claim {
        None if workload.is_a_volume() => {
            "save any data that it has, and delete it, so that no claim binds to it"
        }
        _ => tie.cause.remedy(),
    }
}
