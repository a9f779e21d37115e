//! `decommission` from the workstation.

use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result};
use clients::etcd::Snapshot;
use clients::etcd::snapshot::{self, Unnamed};
use clients::{crash_point, files};
use planner::decommission::Completed;
use planner::gate::Reason;
use planner::refusal::Refused;
use planner::text;
use serde::de::DeserializeOwned;

use super::host::{Task, Work};
use super::nodes::{self, LegacyNodes};
use super::{Options, Waiver};
use crate::capi::ClusterName;
use crate::capi::gate::management::Management;
use crate::capi::gate::workload::WorkloadCluster;
use crate::capi::remote::target::Target;
use crate::host::Call;
use crate::host::survey::Survey;
use crate::migrate::new_hosts::NewHosts;
use crate::migrate::secrets::noted_hosts;
use crate::output::report::{Outcome, Report};
use crate::ssh::{self, Destination, Host, Hosts, Listed, on_each};

/// Where the cluster's part runs.
enum Cluster<'a, 'h> {
    Here(&'a LegacyNodes<'a>),
    On(Rc<Host<'h>>),
}

struct Run<'a, 'h> {
    name: String,
    cluster: Cluster<'a, 'h>,
    /// The legacy hosts as `migrate` reached them.
    noted: Vec<Destination>,
    hosts: &'a Hosts<'h>,
    options: &'a Options,
    report: &'a Report,
}

pub async fn under_cluster_api(name: &ClusterName, options: &Options, report: &Report) -> Result<Outcome> {
    let management = &Management::of(&options.kubeconfig, name, options.namespace.as_deref()).await?;
    let (objects, later) = (management.observe().await??, Target::flags_for(management, &options.kubeconfig));
    let fix = format!("`etcd-handoff status {later}` shows the next step");
    if objects.gate().is_some() {
        return Err(Reason::HandoffIncomplete
            .refuse("Cluster API has not taken the cluster over yet", fix)
            .into());
    }
    objects.shortfall().map_or(Ok(()), |shortfall| Err(Reason::NotFullSize.refuse(shortfall, fix)))?;
    let workload = WorkloadCluster::of(management, &objects.cluster).await?;
    let work = async |hosts: &Hosts<'_>| {
        let cluster = Cluster::Here(&LegacyNodes { workload, management: Some(management) });
        let noted = objects.ca.iter().flat_map(noted_hosts).collect();
        Run { name: name.to_string(), cluster, noted, hosts, options, report }.run().await
    };
    let later = format!("{later} {}", options.ssh.repeated());
    options.ssh.with_hosts(later.trim_end().into(), report, work).await
}

pub async fn on_own_hosts(options: &Options, report: &Report) -> Result<Outcome> {
    let work = async |hosts: &Hosts<'_>| {
        let first = hosts.first().await?;
        let (name, noted, new) = match first.ask(&Call::ReadNewHosts).await? {
            Some(NewHosts { name, legacy, to, .. }) => {
                // Both sides at once, since each login takes a dozen round trips.
                let mut both = hosts.reach_each(&[to.as_slice(), &legacy].concat()).await;
                both.truncate(to.len());
                (name, legacy, both)
            }
            None => {
                let survey: Survey = first.ask(&Call::Survey).await?;
                (first.name().into(), Vec::new(), hosts.find_each(&survey.machines).await?)
            }
        };
        let (reached, failures): (Vec<_>, Vec<_>) = new.into_iter().partition(Result::is_ok);
        let mut candidates = [first].into_iter().chain(reached.into_iter().flatten());
        let Some(new) = candidates.find(|it| it.identity.is_a_new_machine) else {
            Refused::all_or(failures)?;
            let fix = format!("`etcd-handoff status {}` shows the next step", hosts.later());
            return Err(Reason::HandoffIncomplete.refuse("no handoff is complete", fix).into());
        };
        Run { name, cluster: Cluster::On(new), noted, hosts, options, report }.run().await
    };
    options.ssh.with_hosts(options.ssh.repeated(), report, work).await
}

impl<'h> Run<'_, 'h> {
    async fn run(&self) -> Result<Outcome> {
        let Self { options, report, .. } = *self;
        let completed: Completed = self.ask(nodes::Task::Read).await?;
        let (hosts, skipped) = self.find_hosts(&completed).await?;
        let mut of = completed.nodes.clone();
        of.retain(|node| {
            !options.wipe && !skipped.iter().any(|it| it.overlaps(&Listed::at(&node.name, &node.addresses)))
        });
        let delete_nodes = async |dry_run| {
            let (of, may_strand) = (of.clone(), options.skip_check.contains(&Waiver::StrandedPod));
            self.ask::<Vec<String>>(nodes::Task::Delete { of, may_strand, timeout: options.timeout, dry_run })
                .await
        };
        let on_the_hosts = async |dry_run| {
            let is_needed_in_vain = options.skip_check.contains(&Waiver::HostNeeded);
            let call = Call::Decommission(Task {
                completed: completed.clone(),
                wipes: options.wipe,
                is_needed_in_vain,
                dry_run,
            });
            on_each(&hosts, async |host| host.ask::<Work>(&call).await).await
        };

        let (works, nodes) = match tokio::join!(on_the_hosts(true), delete_nodes(true)) {
            (Ok(works), Ok(nodes)) => (works, nodes),
            (works, nodes) => {
                return Refused::all_or([works.map(drop), nodes.map(drop)]).map(|_| Outcome::Done);
            }
        };
        let copies =
            hosts.iter().zip(&works).filter_map(|(host, work)| Some((host, work.snapshot.as_ref()?)));
        let newest = copies.max_by_key(|(_, snapshot)| snapshot.revision).filter(|_| !options.wipe);
        let path = newest.map(|(_, snapshot)| self.path_for(snapshot)).transpose()?;
        let is_due = works.iter().any(|work| work.step.is_some());
        let copy = newest.zip(path.as_ref()).filter(|(_, path)| is_due && snapshot::verify(path).is_err());

        let mut steps = Vec::from_iter(copy.map(|((host, it), path)| {
            format!("Copy the snapshot {it} from {} to {}.", host.name(), path.display())
        }));
        steps.extend(
            (!nodes.is_empty()).then(|| format!("Drain and delete the Nodes {}.", text::list(&nodes))),
        );
        steps.extend(works.iter().filter_map(|work| work.step.clone()));
        steps.extend((!options.wipe).then(|| "Note in the cluster that no legacy host is needed.".into()));
        if steps.is_empty() {
            tracing::info!("nothing to do: the legacy hosts are wiped");
            return Ok(Outcome::NothingToDo);
        }
        if newest.is_none() && is_due && !options.wipe {
            report.warn("none of these hosts has a snapshot from the handoff, so none is copied");
        }
        if !options.consent.approve("The plan", &steps, report)? {
            return Ok(Outcome::Done);
        }

        if let Some(((host, original), path)) = copy {
            files::create_private_dir(files::parent(path))?;
            // Nodes that saved in the same second have files of the same name.
            let namesakes =
                completed.snapshots.iter().map(|it| &it.snapshot).filter(|it| it.path == original.path);
            let copied =
                Unnamed::copy(namesakes, path, async |file| host.read_file(&original.path, file).await)
                    .await
                    .with_context(|| {
                        format!("cannot copy {} from {}", original.path.display(), host.name())
                    })?;
            tracing::info!("saved {}", copied.keep()?);
            crash_point::after("copy-snapshot");
        }
        delete_nodes(false).await?;
        on_the_hosts(false).await?;
        crash_point::after("switch-off");
        if !options.wipe {
            // A kubelet that restarted in between has registered its Node again.
            delete_nodes(false).await?;
            self.ask::<()>(nodes::Task::Mark).await?;
        }
        self.conclude(&hosts, path.filter(|it| it.exists()));
        Ok(Outcome::Done)
    }

    async fn ask<T: DeserializeOwned>(&self, task: nodes::Task) -> Result<T> {
        match &self.cluster {
            Cluster::Here(nodes) => Ok(serde_json::from_value(nodes.run(task).await?)?),
            Cluster::On(host) => host.ask(&Call::LegacyNodes(task)).await,
        }
    }

    /// The legacy hosts, each once, and those that are to be skipped.
    async fn find_hosts(&self, completed: &Completed) -> Result<(Vec<Rc<Host<'h>>>, Vec<Listed>)> {
        let nodes = completed.nodes.iter().map(|node| Listed::at(&node.name, &node.addresses));
        let mut listed = Vec::from_iter(nodes.chain(completed.members.iter().map(Listed::of_member)));
        let skipped = ssh::skip(&mut listed, &self.options.skip_host)?;
        self.hosts.reach_all(&self.options.ssh.legacy).await?;
        // Any of these may be gone, and skipped.
        if !listed.is_empty() {
            self.hosts.reach_each(&self.noted).await;
        }
        let mut found: Vec<Rc<Host<'h>>> = Vec::new();
        let all = Refused::all_or(self.hosts.find_each(&listed).await?);
        for host in
            all.inspect_err(|_| self.report.advise("for a host that is gone for good, add --skip-host NAME"))?
        {
            if found.iter().all(|known| known.identity != host.identity) {
                found.push(host);
            }
        }
        Ok((found, skipped))
    }

    fn path_for(&self, snapshot: &Snapshot) -> Result<PathBuf> {
        let directory = self.options.snapshot_dir.clone().map_or_else(snapshot::private_directory, Ok)?;
        Ok(directory.join(format!(
            "{}-{}",
            self.name,
            snapshot.path.file_name().unwrap_or_default().display()
        )))
    }

    fn conclude(&self, hosts: &[Rc<Host<'h>>], snapshot: Option<PathBuf>) {
        let (names, later) = (Vec::from_iter(hosts.iter().map(|host| host.name())), self.hosts.later());
        let (report, listed) = (self.report, text::list(&names));
        report.set("hosts", &names);
        if self.options.wipe {
            return report
                .say(format_args!("Wiped: {listed}. Copies that you have made of their keys stay valid."));
        }
        report.set("snapshot", &snapshot);
        report.say(format_args!(
            "Switched off: {listed}. Take them out of the load balancer, and of backups and monitoring."
        ));
        snapshot.iter().for_each(|it| {
            report.say(format_args!(
                "Keep {} until the new side has backups. It holds every Secret.",
                it.display()
            ))
        });
        let skipped = self.options.skip_host.iter().flat_map(|name| ["--skip-host", name]);
        let flags = shlex::try_join(["--wipe"].into_iter().chain(skipped)).unwrap_or_default();
        report.say(format_args!("Next step: in a week or so, `etcd-handoff decommission {flags} {later}`"));
    }
}
