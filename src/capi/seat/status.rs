//! `status --cluster` and `status --all-clusters`.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::{StreamExt, stream};
use http::StatusCode;
use serde::Serialize;

use super::picture::{Painter, Picture};
use super::survey::Depth;
use super::target::Target;
use super::{markdown, next_step, tree};
use crate::capi::ClusterName;
use crate::capi::gate::management::{Management, ManagementCluster};
use crate::capi::gate::sight::Objects;
use crate::capi::gate::step::{End, GateState};
use crate::capi::template::hooks;
use crate::clock::timestamp;
use crate::handoff::model::record::Phase;
use crate::kube::ApiError;
use crate::report::{Outcome, Report};
use crate::{text, transient};

const WATCH_EVERY: Duration = Duration::from_secs(3);
const CLUSTERS_AT_ONCE: usize = 8;

pub async fn show(
    (target, name): (&Target, &ClusterName),
    as_markdown: bool,
    report: &Report,
) -> Result<Outcome> {
    let management = target.connect(name).await?;
    let picture = Painter::new(&management).paint(management.observe().await??, Depth::Full).await?;
    let next = next_step::of(&picture, &place_of(&picture, target.namespace.is_some()));
    picture.survey.warnings.iter().for_each(|warning| report.warn(warning));
    report.say(if as_markdown { markdown::of(&picture, &next) } else { in_words(&picture, &next) });

    picture.survey.fields.iter().for_each(|(field, value)| report.set(field, value));
    report.set("cluster", picture.name());
    report.set("namespace", picture.namespace());
    report.set("gate", picture.plan.gate_state(&picture.sight.objects));
    report.set("phase", picture.phase());
    report.set("machines", picture.machines());
    report.set("legacyControlPlanes", picture.legacy_control_planes());
    report.set("endpoints", &picture.endpoints);
    report.set("workers", picture.workers());
    report.set(
        "failures",
        Vec::from_iter(picture.sight.objects.machines.iter().filter_map(|it| picture.sight.failure_of(it))),
    );
    report.set("result", picture.result());
    report.set("askedNode", &picture.survey.node);
    report.set("etcdError", &picture.blind_spot);
    report.set("nextStep", next);
    ensure!(
        picture.blind_spot.is_none() || picture.sight.workers.is_some(),
        "neither the cluster's API nor its etcd answers from here\n  fix: run this where the control-plane endpoint can be reached"
    );
    Ok(Outcome::Done)
}

/// Prints the tree whenever it changes, until the control plane is at full size.
pub async fn watch((target, name): (&Target, &ClusterName), report: &Report) -> Result<Outcome> {
    let management = target.connect(name).await?;
    let (mut painter, mut shown) = (Painter::new(&management), String::new());
    loop {
        let (view, has_ended) = match management.observe().await {
            Ok(Err(missing)) => (missing.observed, false),
            observed => match async { painter.paint(observed??, Depth::Full).await }.await {
                Err(error) if transient::is_final(&error) => return Err(error),
                Err(error) => (text::causes(error.as_ref()), false),
                Ok(picture) => {
                    picture.survey.warnings.iter().for_each(|warning| report.warn(warning));
                    let next = next_step::of(&picture, &place_of(&picture, target.namespace.is_some()));
                    (in_words(&picture, &next), matches!(picture.plan.end, End::FullSize))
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

fn in_words(picture: &Picture, next_step: &str) -> String {
    format!("{}\n\nNext step: {next_step}", tree::of(picture))
}

fn place_of(picture: &Picture, with_namespace: bool) -> String {
    if with_namespace {
        format!("{} -n {}", picture.name(), picture.namespace())
    } else {
        picture.name().into()
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    namespace: String,
    cluster: String,
    gate: Option<GateState>,
    phase: Option<Phase>,
    #[serde(skip)]
    phase_in_words: String,
    machines: usize,
    next_step: Option<String>,
    error: Option<String>,
}

pub async fn show_all(target: &Target, report: &Report) -> Result<Outcome> {
    let management = ManagementCluster::connect(&target.kubeconfig).await?;
    let all = management.all(target.namespace.as_deref()).await.inspect_err(|error| {
        if ApiError::status_of(error) == Some(StatusCode::FORBIDDEN) && target.namespace.is_none() {
            report.advise("add --namespace to look in one namespace only");
        }
    })?;
    let lines: Vec<_> = stream::iter(&all).map(line_of).buffered(CLUSTERS_AT_ONCE).collect().await;
    let lines: Vec<_> = lines.into_iter().flatten().collect();
    let mut rows =
        vec![["NAMESPACE", "CLUSTER", "GATE", "PHASE", "MACHINES", "NEXT STEP"].map(String::from).to_vec()];
    for line in &lines {
        let words = line.next_step.as_ref().or(line.error.as_ref()).and_then(|it| it.lines().next());
        rows.push(vec![
            line.namespace.clone(),
            line.cluster.clone(),
            line.gate.map_or("unknown".into(), |gate| gate.to_string()),
            line.phase_in_words.clone(),
            line.machines.to_string(),
            words.unwrap_or_default().into(),
        ]);
    }
    report.say(if lines.is_empty() {
        "No Cluster has a gate or the hooks.".into()
    } else {
        text::table(&rows)
    });
    report.set("clusters", lines);
    Ok(Outcome::Done)
}

fn is_a_move(objects: &Objects) -> bool {
    objects.gate().is_some() || objects.is_marked_as_opened() || hooks::runs_prekubeadm(objects.config_spec())
}

/// One Cluster that cannot be read must not hide the others.
async fn line_of(management: &Management) -> Option<Line> {
    let objects = match management.observe().await {
        Ok(objects) => Ok(objects.ok().filter(is_a_move)?),
        Err(error) => Err(error),
    };
    let machines = objects.as_ref().map_or(0, |objects| objects.machines.len());
    let painted = async { Painter::new(management).paint(objects?, Depth::Brief).await }.await;
    let picture = painted.as_ref().ok();
    Some(Line {
        namespace: management.namespace().into(),
        cluster: management.name().to_string(),
        gate: picture.map(|it| it.plan.gate_state(&it.sight.objects)),
        phase: picture.and_then(Picture::phase),
        phase_in_words: picture.map_or("unknown".into(), Picture::phase_in_words),
        machines,
        next_step: picture.map(|it| next_step::of(it, &place_of(it, true))),
        error: painted.as_ref().err().map(|error| text::causes(error.as_ref())),
    })
}
