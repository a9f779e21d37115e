//! A member that runs on this node.

mod access;

use std::path::Path;

use anyhow::{Result, bail};
use clients::etcd::{Cluster, CredentialFlags, Endpoint, View};
use clients::files;
use clients::kubeadm::data_directory;
use planner::member::observation::NodeState;
use planner::member::{
    HostState, Journal, NodeStep, Observation, Replacement, Step, selection, wanted_initial_cluster,
};
use planner::text;

use super::host::Host;
use crate::handoff::machine::state_file;
use crate::node::etcd::{Joining, LocalMember, Service};
use crate::node::manifests::{REPLACED, RETIRED};
use crate::output::report::Report;

const JOURNAL: &str = "/var/lib/etcd-handoff/replace.json";

pub struct Node(pub LocalMember);

impl Node {
    pub async fn find() -> Result<Self> {
        let fix = "run this on the member's node, or give --statefulset NAMESPACE/NAME";
        let is_retired = |it: &LocalMember| matches!(&it.service, Service::Pod(pod) if pod.path.starts_with(RETIRED.path()));
        let member = LocalMember::find(None).await?.filter(|it| !is_retired(it));
        Ok(Self(member.ok_or(LocalMember::not_here(fix))?))
    }
}

/// That of an unfinished replacement on this node.
pub fn journal() -> Result<Option<Journal>> {
    state_file::read(Path::new(JOURNAL))
}

pub fn delete_journal() -> Result<()> {
    files::remove_if_present(Path::new(JOURNAL))
}

impl Host for Node {
    fn journal(&self) -> Result<Option<Journal>> {
        journal()
    }

    async fn connect(
        &self,
        given: Vec<Endpoint>,
        credentials: &CredentialFlags,
        journal: Option<&Journal>,
    ) -> Result<Cluster> {
        access::connect(&self.0, given, credentials, journal).await
    }

    async fn new_journal(&self, member: &str, view: &View) -> Result<Journal> {
        Ok(selection::on_node(view, member, &self.0.identity)?)
    }

    async fn observe(&self, _: &Journal, cluster: &mut Cluster) -> Result<HostState> {
        let Self(member) = self;
        let joining = member.joining()?;
        let answers = if joining.is_some() { cluster.ask(&member.client_urls).await } else { Vec::new() };
        let mut has_data = false;
        for directory in self.0.directories() {
            has_data |= !data_directory::contents(directory)?.is_empty();
        }
        Ok(HostState::StaticPod(NodeState {
            in_service: !member.is_stopped_for_joining()?,
            written_for: joining.as_ref().map(|it| it.member),
            initial_cluster: joining.map(|it| it.initial_cluster).unwrap_or_default(),
            is_running: member.is_running(),
            answers_as: answers.into_iter().flatten().next().map(|status| status.member),
            has_data,
        }))
    }

    async fn save(&self, journal: Option<&Journal>) -> Result<()> {
        let Some(journal) = journal else {
            return self.0.tidy().await.and_then(|()| delete_journal());
        };
        state_file::write(Path::new(JOURNAL), journal)
    }

    async fn left_behind(&self, _: &Journal) -> Vec<String> {
        let how = match &self.0.service {
            Service::Pod(_) => format!("Its manifest is in {}", REPLACED.path().display()),
            Service::Unit(unit) => format!("A drop-in keeps {} from starting", unit.name),
        };
        let is_stopped = self.0.is_stopped_for_joining().unwrap_or(false);
        Vec::from_iter(is_stopped.then(|| format!("etcd is stopped here until then. {how}.")))
    }

    async fn execute(
        &self,
        step: Step,
        journal: &mut Journal,
        seen: &Observation,
        report: &Report,
    ) -> Result<()> {
        let Step::StaticPod(step) = step else { bail!("{} is no step for a static pod", step.name()) };
        let initial_cluster = wanted_initial_cluster(Replacement { journal, seen });
        match step {
            NodeStep::StopPod => self.0.stop_for_joining(&initial_cluster).await?,
            NodeStep::SetDataAside => {
                let mut places = Vec::new();
                for directory in self.0.directories() {
                    places.extend(data_directory::set_aside(directory)?);
                }
                report.say(format_args!(
                    "The old data is in {}.",
                    text::list(places.iter().map(|place| place.display()))
                ));
                report.set("dataSetAside", places);
            }
            NodeStep::StartPod(member) => self.0.start_joining(&Joining { member, initial_cluster }).await?,
        }
        Ok(())
    }
}
