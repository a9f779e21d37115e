//! The result of `check`, which is also its JSON output.

use std::collections::BTreeSet;

use clients::clock::timestamp;
use clients::etcd::{View, quorum};
use clients::kubeadm::init_config::text;
use clients::network;
use planner::handoff::model::Size;
use planner::handoff::model::size::tolerance;
use planner::text;
use planner::version::Version;
use serde::Serialize;

use super::checklist::CheckResult;
use crate::capi::legacy::Baseline;
use crate::capi::review::{Bootstrap, Change, describe_holder};
use crate::handoff::checks::Findings;
use crate::handoff::cluster::legacy::LegacyCluster;
use crate::output::report::Report;

#[derive(Serialize)]
pub struct Plan {
    #[serde(flatten)]
    pub facts: Facts,
    pub checks: Vec<CheckResult>,
    /// `None` without a template.
    pub changes: Option<Vec<Change>>,
    pub tasks: Option<Vec<String>>,
    pub conclusion: String,
}

#[derive(Serialize)]
pub struct Facts {
    date: String,
    /// The name of the template's Cluster.
    pub cluster: Option<String>,
    versions: Versions,
    endpoint: Endpoint,
    nodes: Nodes,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Versions {
    etcd_handoff: &'static str,
    kubernetes: Vec<String>,
    etcd: Vec<String>,
    planned_kubernetes: Option<String>,
    planned_etcd: Option<String>,
}

#[derive(Serialize)]
struct Endpoint {
    address: Option<String>,
    holder: Option<String>,
    planned: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Nodes {
    control_planes: Option<usize>,
    workers: Option<usize>,
    etcd_members: usize,
    healthy_etcd_members: usize,
    new_members: usize,
}

impl Facts {
    pub fn of(
        view: &View,
        legacy: Option<&LegacyCluster>,
        baseline: Option<&Baseline>,
        bootstrap: Option<&Bootstrap>,
        size: Size,
    ) -> Self {
        let distinct = |all: BTreeSet<Version>| Vec::from_iter(all.iter().map(ToString::to_string));
        let running =
            legacy.iter().flat_map(|legacy| &legacy.api_servers).filter_map(|server| server.version);
        let own = baseline.and_then(|baseline| baseline.version().ok()?.parse().ok());
        let version = |value| text(value).map(|version| version.trim_start_matches('v').to_owned());
        Self {
            date: timestamp(),
            cluster: bootstrap.map(|it| it.view.cluster.name().into()),
            versions: Versions {
                etcd_handoff: env!("CARGO_PKG_VERSION"),
                kubernetes: distinct(running.chain(own).collect()),
                etcd: distinct(view.statuses().map(|status| status.version).collect()),
                planned_kubernetes: bootstrap
                    .and_then(|it| version(&it.config.cluster()["kubernetesVersion"])),
                planned_etcd: bootstrap.and_then(|it| version(&it.config.etcd()["imageTag"])),
            },
            endpoint: Endpoint {
                address: legacy.and_then(LegacyCluster::endpoint).as_ref().map(network::authority),
                holder: baseline.and_then(|it| Some(describe_holder(Some(it.holder.as_ref()?), "legacy"))),
                planned: bootstrap.and_then(|it| Some(it.view.endpoint()?.to_string())),
            },
            nodes: Nodes {
                control_planes: legacy.map(|legacy| legacy.control_planes.len()),
                workers: legacy.map(|legacy| legacy.workers.len()),
                etcd_members: view.voters().count(),
                healthy_etcd_members: view.healthy_voters().count(),
                new_members: size.count(),
            },
        }
    }

    /// Labels and values, for the top of the page.
    pub fn labelled(&self) -> Vec<(&'static str, String)> {
        let Self { versions, endpoint, nodes, .. } = self;
        let then = |now: String, planned: &Option<String>| {
            planned.as_ref().map_or(now.clone(), |it| format!("{now}; planned: {it}"))
        };
        let mut address = endpoint.address.clone().unwrap_or("unknown".into());
        address.extend(endpoint.holder.iter().map(|holder| format!(", held by {holder}")));
        let counts = [
            (nodes.control_planes, "control plane"),
            (nodes.workers, "worker"),
            (Some(nodes.etcd_members), "etcd member"),
        ];
        let counts =
            text::list(counts.into_iter().filter_map(|(number, noun)| Some(text::count(number?, noun))));
        let now = nodes.healthy_etcd_members.saturating_sub(quorum(nodes.etcd_members));
        let after = tolerance(nodes.new_members);
        vec![
            ("Date", format!("{}, by etcd-handoff {}", self.date, versions.etcd_handoff)),
            ("Kubernetes", then(text::list(&versions.kubernetes), &versions.planned_kubernetes)),
            ("etcd", then(text::list(&versions.etcd), &versions.planned_etcd)),
            ("Endpoint", then(address, &endpoint.planned)),
            (
                "Nodes",
                format!("{counts}; the handoff goes to {}", text::count(nodes.new_members, "new machine")),
            ),
            (
                "Margin",
                format!(
                    "etcd tolerates {} now, and at least {} during the handoff",
                    text::count(now, "failure"),
                    now.min(after)
                ),
            ),
        ]
    }
}

impl Plan {
    /// A check's warnings, without those that only repeat a line of `changes`.
    pub fn warnings_beyond_changes<'a>(&self, line: &'a CheckResult) -> Vec<&'a String> {
        let changes = Vec::from_iter(self.changes.iter().flatten().map(ToString::to_string));
        line.warnings.iter().filter(|warning| !changes.contains(warning)).collect()
    }

    pub fn set_fields(&self, report: &Report) {
        if let Ok(serde_json::Value::Object(fields)) = serde_json::to_value(self) {
            fields.into_iter().for_each(|(name, value)| report.set(&name, value));
        }
    }
}

pub fn conclusion(findings: &Findings, has_config: bool, has_template: bool) -> String {
    let refused = BTreeSet::from_iter(findings.refusals.iter().map(|refusal| refusal.name()));
    match (has_config, has_template) {
        _ if !refused.is_empty() => format!("This cluster cannot be adopted as it is. Refused: {}.", text::list(refused)),
        (_, true) => "This cluster can be adopted with this template, as far as this node can tell. \
                      prekubeadm will also check the new machine."
            .into(),
        (true, _) => "This cluster can be adopted with this config. prekubeadm will also check the new machine.".into(),
        _ => "This cluster can be adopted, as far as it can be judged alone. `check --template` judges the move, \
              and prekubeadm the new machine."
            .into(),
    }
}
