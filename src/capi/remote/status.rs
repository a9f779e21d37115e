//! `status --cluster` and `status --all-clusters`.

use std::time::Duration;

use anyhow::{Result, ensure};
use clients::clock::timestamp;
use clients::transient;
use futures::{StreamExt, stream};
use planner::gate::{End, GateState, Objects};
use planner::handoff::model::Phase;
use planner::text;
use serde::Serialize;

use super::etcd_status::Depth;
use super::move_status::{MoveStatus, StatusReader};
use super::target::Target;
use super::{markdown, tree};
use crate::capi::ClusterName;
use crate::capi::gate::management::Management;
use crate::capi::gate::retrying::is_forbidden;
use crate::capi::template::hooks;
use crate::handoff::commands::switch_status::SwitchStatus;
use crate::output::report::{Outcome, Report};

const WATCH_EVERY: Duration = Duration::from_secs(3);
const CLUSTERS_AT_ONCE: usize = 8;

pub async fn show(
    (target, name): (&Target, &ClusterName),
    as_markdown: bool,
    report: &Report,
) -> Result<Outcome> {
    let management = target.connect(name).await?;
    let status = StatusReader::new(&management).read(management.observe().await??, Depth::Full).await?;
    let next = status.next_step(target.namespace.is_some());
    status.etcd.warnings.iter().for_each(|warning| report.warn(warning));
    report.say(if as_markdown { markdown::of(&status, &next) } else { as_text(&status, &next) });

    status.etcd.fields.iter().for_each(|(field, value)| report.set(field, value));
    report.set("cluster", status.name());
    report.set("namespace", status.namespace());
    report.set("gate", status.gate);
    report.set("phase", status.phase());
    report.set("machines", status.machines());
    report.set("legacyControlPlanes", status.legacy_control_planes());
    report.set("endpoints", &status.etcd.endpoints);
    report.set("workers", status.workers());
    let failures = status.seen.objects.machines.iter().filter_map(|it| status.seen.failure_of(it));
    report.set("failures", Vec::from_iter(failures));
    report.set("result", status.result());
    report.set("askedNode", &status.etcd.node);
    report.set("etcdError", &status.etcd_error);
    report.set("nextStep", next);
    ensure!(
        status.etcd_error.is_none() || status.seen.nodes.is_some(),
        "neither the cluster's API nor its etcd answers from here\n  fix: run this where the control-plane endpoint can be reached"
    );
    Ok(Outcome::Done)
}

/// Prints the tree whenever it changes, until the control plane is at full size.
pub async fn watch((target, name): (&Target, &ClusterName), report: &Report) -> Result<Outcome> {
    let management = target.connect(name).await?;
    let (mut reader, mut shown) = (StatusReader::new(&management), String::new());
    loop {
        let (view, has_ended) = match management.observe().await {
            Ok(Err(missing)) => (missing.observed, false),
            observed => match async { reader.read(observed??, Depth::Full).await }.await {
                Err(error) if transient::is_final(&error) => return Err(error),
                Err(error) => (text::causes(error.as_ref()), false),
                Ok(mut status) => {
                    status.etcd.warnings.iter().for_each(|warning| report.warn(warning));
                    let next = status.next_step(target.namespace.is_some());
                    // The counts change at every reading.
                    status.etcd.switch.iter_mut().for_each(SwitchStatus::drop_the_requests);
                    (as_text(&status, &next), matches!(status.plan.end, End::FullSize))
                }
            },
        };
        if view != shown {
            report.say(format_args!("{}\n{view}\n", timestamp()));
            shown = view;
        }
        if has_ended {
            return Ok(Outcome::Done);
        }
        tokio::time::sleep(WATCH_EVERY).await;
    }
}

fn as_text(status: &MoveStatus, next_step: &str) -> String {
    let notes = Some(status.etcd.about_the_legacy_hosts().join("\n")).filter(|notes| !notes.is_empty());
    text::joined(
        [tree::of(status)].into_iter().chain(notes).chain([format!("Next step: {next_step}")]),
        "\n\n",
    )
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ClusterRow {
    namespace: String,
    cluster: String,
    gate: Option<GateState>,
    phase: Option<Phase>,
    #[serde(skip)]
    phase_text: String,
    machines: usize,
    next_step: Option<String>,
    error: Option<String>,
}

pub async fn show_all(target: &Target, report: &Report) -> Result<Outcome> {
    let all =
        Management::all(&target.kubeconfig, target.namespace.as_deref()).await.inspect_err(|error| {
            if is_forbidden(error) && target.namespace.is_none() {
                report.advise("add --namespace to look in one namespace only");
            }
        })?;
    let lines: Vec<_> = stream::iter(&all).map(row_of).buffered(CLUSTERS_AT_ONCE).collect().await;
    let lines: Vec<_> = lines.into_iter().flatten().collect();
    let mut rows =
        vec![["NAMESPACE", "CLUSTER", "GATE", "PHASE", "MACHINES", "NEXT STEP"].map(String::from).to_vec()];
    for line in &lines {
        let words = line.next_step.as_ref().or(line.error.as_ref()).and_then(|it| it.lines().next());
        rows.push(vec![
            line.namespace.clone(),
            line.cluster.clone(),
            line.gate.map_or("unknown".into(), |gate| gate.to_string()),
            line.phase_text.clone(),
            line.machines.to_string(),
            words.unwrap_or_default().into(),
        ]);
    }
    let table = text::table(&rows);
    report.say(if lines.is_empty() { "No Cluster has a gate or the hooks." } else { &table });
    report.set("clusters", lines);
    Ok(Outcome::Done)
}

fn is_a_move(objects: &Objects) -> bool {
    objects.gate().is_some()
        || objects.is_marked_as_opened()
        || hooks::runs_prekubeadm(&objects.control_plane.spec.kubeadm_config_spec)
}

/// `None` for a Cluster that is not being moved. An error goes into the row, so that it hides no other Cluster.
async fn row_of(management: &Management) -> Option<ClusterRow> {
    let objects = match management.observe().await {
        Ok(objects) => Ok(objects.ok().filter(is_a_move)?),
        Err(error) => Err(error),
    };
    let machines = objects.as_ref().map_or(0, |objects| objects.machines.len());
    let read = async { StatusReader::new(management).read(objects?, Depth::Brief).await }.await;
    let status = read.as_ref().ok();
    Some(ClusterRow {
        namespace: management.namespace.clone(),
        cluster: management.name.to_string(),
        gate: status.map(|it| it.gate),
        phase: status.and_then(MoveStatus::phase),
        phase_text: status.map_or("unknown".into(), MoveStatus::phase_text),
        machines,
        next_step: status.map(|it| it.next_step(true)),
        error: read.as_ref().err().map(|error| text::causes(error.as_ref())),
    })
}
