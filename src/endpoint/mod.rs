//! `endpoint set`: gives a shared endpoint to a cluster whose clients use one control plane, or a proxy on each node.
//!
//! The workstation runs each [`Part`] on the hosts that it concerns, first as a dry run, which is the plan. Each part
//! keeps what it replaces beside the change, so a rerun resumes, and `--undo` needs nothing from the workstation.

mod certificate;
mod field;
mod kubelet;
mod rollout;
pub mod settings;

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::Result;
use clients::crash_point;
use planner::handoff::model::Check;
use planner::text;
use serde::{Deserialize, Serialize};

use crate::capi::api_endpoint::ApiEndpoint;
use crate::host::Call;
use crate::host::survey::Survey;
use crate::output::consent::ConsentFlags;
use crate::output::report::{Outcome, Report};
use crate::ssh::{Host, Hosts, SshFlags, on_each};

#[derive(Debug, clap::Args)]
#[command(mut_arg("legacy", |it| it.required(true)))]
pub struct Options {
    /// A load balancer or virtual IP that already leads to the API servers
    #[arg(value_name = "HOST:PORT", required_unless_present = "undo")]
    endpoint: Option<ApiEndpoint>,
    /// Point everything back at what it used before
    #[arg(long)]
    undo: bool,
    /// Leave this worker's kubelet as it is; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    skip_host: Vec<String>,
    #[command(flatten)]
    consent: ConsentFlags,
    #[command(flatten)]
    ssh: SshFlags,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case", prefix = "endpoint-")]
pub enum Part {
    Certificate,
    Settings,
    Kubelet,
    Proxy,
    KubeadmConfig,
}

#[derive(Serialize, Deserialize)]
pub struct Change {
    /// `None` goes back.
    endpoint: Option<ApiEndpoint>,
    /// The server to which every Node's pods would go back.
    earlier_server: Option<String>,
    /// The name of the host's Node.
    node: String,
    dry_run: bool,
}

impl Part {
    /// On a host. Gives what it changes.
    pub async fn run(self, change: &Change) -> Result<Vec<String>> {
        match self {
            Self::Certificate => certificate::add_the_name(change).await,
            Self::Settings => settings::repoint(change).await,
            Self::Kubelet => kubelet::repoint(change).await,
            Self::Proxy => kubelet::move_the_proxy(change).await,
            Self::KubeadmConfig => settings::conclude(change).await,
        }
    }
}

/// A host, with its Node's name.
type Node<'h> = (Rc<Host<'h>>, String);

pub struct Plan<'h> {
    endpoint: Option<ApiEndpoint>,
    earlier_server: Option<String>,
    /// Each part, with the hosts on which it has work.
    parts: Vec<(Part, Vec<Node<'h>>)>,
    steps: Vec<String>,
}

pub async fn run(options: &Options, report: &Report) -> Result<Outcome> {
    let endpoint = options.endpoint.clone().filter(|_| !options.undo);
    let work = async |hosts: &Hosts<'_>| {
        let mut survey: Survey = hosts.first().await?.ask(&Call::Survey).await?;
        let skipped = crate::ssh::skip(&mut survey.workers, &options.skip_host)?;
        if let Some(server) = survey.earlier_server.as_ref().filter(|_| options.undo && !skipped.is_empty()) {
            let names = text::list(skipped.iter().map(|it| &it.name));
            report.warn(format!("the pods on {names} go back to {server} too; see that it answers there"));
        }
        let plan = Plan::make(hosts, &survey, endpoint.clone()).await?;
        if plan.steps.is_empty() {
            tracing::info!("nothing to do: everything is as it should be");
            return Ok(Outcome::NothingToDo);
        }
        if options.consent.approve("The plan", &plan.steps, report)? {
            plan.carry_out().await?;
            report.say(match &endpoint {
                Some(endpoint) => format!(
                    "The cluster uses {endpoint}. Put it into your own kubeconfigs, and into whatever installs the \
                     network plugin.\nNext step: `etcd-handoff migrate NAME {}`",
                    hosts.later()
                ),
                None => "The cluster reaches its API as before. The certificates keep the endpoint's name.".into(),
            });
        }
        Ok(Outcome::Done)
    };
    options.ssh.with_hosts(options.ssh.repeated(), report, work).await
}

impl<'h> Plan<'h> {
    pub async fn make(hosts: &Hosts<'h>, survey: &Survey, endpoint: Option<ApiEndpoint>) -> Result<Self> {
        if let Some(phase) = survey.phase {
            let observed =
                format!("a handoff is in the phase {phase}, and its machines rely on the present endpoint");
            return Err(Check::HandoffInProgress.refuse(observed, "abort it first").into());
        }
        let listed = [&survey.control_planes[..], &survey.workers].concat();
        let found = hosts.find_nodes(&listed, &survey.ca).await?;
        let all: Vec<Node> = found.into_iter().zip(listed).map(|(host, it)| (host, it.name)).collect();
        let (control_planes, workers) = all.split_at(survey.control_planes.len());
        let first = &[(hosts.first().await?, String::new())][..];

        use Part::*;
        // Nothing points at an address before it serves, and nothing stops serving while it is pointed at.
        let order = match endpoint {
            Some(_) => {
                vec![(Certificate, control_planes), (Settings, first), (Kubelet, &all[..]), (Proxy, workers)]
            }
            None => vec![(Proxy, workers), (Kubelet, &all[..]), (Settings, first)],
        };
        let mut plan = Self {
            endpoint,
            earlier_server: survey.earlier_server.clone(),
            parts: Vec::new(),
            steps: Vec::new(),
        };
        for (part, nodes) in order.into_iter().chain([(KubeadmConfig, first)]) {
            let changes = on_each(nodes, async |node| plan.call(part, node, true).await).await?;
            let mut by_change = BTreeMap::<&String, Vec<&String>>::new();
            for (all, (_, name)) in changes.iter().zip(nodes) {
                let name = Some(name).filter(|it| !it.is_empty());
                all.iter().for_each(|change| by_change.entry(change).or_default().extend(name));
            }
            plan.steps.extend(by_change.into_iter().map(|(change, names)| match names.is_empty() {
                true => format!("{change}."),
                false => format!("{change}, on {}.", text::first(names, 5, ", ")),
            }));
            let busy =
                nodes.iter().zip(&changes).filter(|(_, changes)| !changes.is_empty() || part == Settings);
            plan.parts.push((part, busy.map(|(node, _)| node.clone()).collect()));
        }
        Ok(plan)
    }

    pub fn steps(&self) -> Vec<String> {
        self.steps.clone()
    }

    pub async fn carry_out(&self) -> Result<()> {
        for (part, nodes) in &self.parts {
            // One host goes ahead, so that a mistake stops there. A worker is the last in the list.
            let (others, ahead) = nodes.split_at(nodes.len().saturating_sub(1));
            for some in [ahead, others] {
                on_each(some, async |node| self.call(*part, node, false).await).await?;
            }
            crash_point::after(part.into());
        }
        Ok(())
    }

    async fn call(&self, part: Part, (host, node): &Node<'h>, dry_run: bool) -> Result<Vec<String>> {
        let (endpoint, earlier_server) = (self.endpoint.clone(), self.earlier_server.clone());
        host.ask(&Call::Endpoint(part, Change { endpoint, earlier_server, node: node.clone(), dry_run }))
            .await
    }
}
