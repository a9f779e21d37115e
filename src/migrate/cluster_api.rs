//! `migrate --from`: the new side is Cluster API's.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clients::kube::{Resource, name_of, namespace_of};
use clients::pki::Certificate;
use clients::{crash_point, files, transient, yaml};
use planner::gate::Reason;
use planner::handoff::model::Phase;
use planner::hosts::HostReason;
use planner::refusal::UsageError;
use planner::text;
use serde_json::{Value, json};

use super::apply::Applier;
use super::hold::{Follower, Progress};
use super::legacy::Legacy;
use super::plan::{NewSide, Objects};
use super::{Options, secrets};
use crate::capi::gate::management::Management;
use crate::capi::gate::{self};
use crate::capi::remote::etcd_status::Depth;
use crate::capi::remote::move_status::{MachineState, MoveStatus, StatusReader};
use crate::capi::remote::state::HandoffState;
use crate::capi::remote::target::Target;
use crate::capi::remote::tree;
use crate::capi::template::documents::objects_in;
use crate::capi::template::{provider_secrets, source};
use crate::capi::{ClusterName, SecretPurpose};
use crate::host::Call;
use crate::output::report::{Outcome, Report};
use crate::ssh::on_each;

pub async fn run(options: &Options, from: &Path, report: &Report) -> Result<Outcome> {
    let written = template_path(&options.name);
    let is_written =
        |path: &Path| written.canonicalize().is_ok_and(|it| path.canonicalize().ok() == Some(it));
    ensure!(
        !is_written(from) && !options.class.as_deref().is_some_and(is_written),
        UsageError(format!("migrate writes {}, so give your own file another name", written.display()))
    );
    let (all, class) = source::read_both(from, options.class.as_deref())?;
    let class = options.class.as_ref().map(|_| class);
    let mut documents =
        source::prepared(all.clone(), class.as_deref(), options.name.as_str(), &mut Vec::new())
            .with_context(|| format!("cannot use {}", source::shown(from)))?;
    let in_the_file = Some(namespace_of(documents.pair().0).to_owned()).filter(|it| !it.is_empty());
    let namespace = options.namespace.clone().or(in_the_file);
    let management = &Management::of(&options.kubeconfig, &options.name, namespace.as_deref()).await?;
    documents.move_to(&management.namespace)?;

    let status = match management.observe().await? {
        Ok(objects) => Some(StatusReader::new(management).read(objects, Depth::Brief).await?),
        Err(_) => None,
    };
    let later = Target::flags_for(management, &options.kubeconfig);
    if let Some(status) = status.as_ref().filter(|it| it.phase().is_some_and(is_past_the_hold)) {
        report.say(format_args!("The move is past its hold. Next step: {}", status.next_step(true)));
        return Ok(Outcome::NothingToDo);
    }
    let (from, class) = (yaml::join(&all), class.as_deref().map(yaml::join));
    let new_side = NewSide::ClusterApi { from, class, namespace: management.namespace.clone() };
    let work = async |hosts: &crate::ssh::Hosts<'_>| {
        let legacy = Legacy::find(hosts, options, report).await?;
        Move { management, legacy, status: status.as_ref() }.run(new_side).await
    };
    options.ssh.with_hosts(later, report, work).await
}

fn template_path(name: &ClusterName) -> PathBuf {
    format!("{name}.yaml").into()
}

pub fn is_past_the_hold(phase: Phase) -> bool {
    !matches!(phase, Phase::Joining | Phase::Verified | Phase::Aborting)
}

struct Move<'a, 'h> {
    management: &'a Management,
    legacy: Legacy<'a, 'h>,
    /// `None` until the Cluster and its control plane exist.
    status: Option<&'a MoveStatus>,
}

/// What is to be written to the management cluster.
struct Writes<'a> {
    needs_the_namespace: bool,
    secrets: Vec<Value>,
    /// `None` with `--no-apply`.
    applier: Option<Applier<'a>>,
}

impl<'a> Move<'a, '_> {
    async fn run(&self, new_side: NewSide) -> Result<Outcome> {
        let Self { management, legacy, .. } = self;
        let (options, report) = (legacy.options, legacy.report);
        self.require_the_same_cluster().await?;
        let retries = !options.no_apply && self.status.is_some_and(needs_a_retry);
        // A Machine that is booting must keep the template from which it was made.
        let is_unused =
            |it: &MoveStatus| legacy.survey.phase.is_none() && (retries || it.machines().is_empty());
        let mut writes = None;
        if self.status.is_none_or(is_unused) {
            let Some(objects) = legacy.plan(options.choices.clone(), new_side).await? else {
                return Ok(Outcome::Done);
            };
            writes = Some(self.writes(objects).await?);
        }
        if !options.consent.approve("The move", &self.steps(writes.as_ref(), retries), report)? {
            return Ok(Outcome::Done);
        }

        if let Some(writes) = &writes {
            if writes.needs_the_namespace {
                let namespace = json!({"metadata": {"name": management.namespace}});
                management
                    .client
                    .create_unless_present(&Resource::new("v1", "namespaces"), &namespace)
                    .await?;
            }
            secrets::create(management, &writes.secrets).await?;
        }
        secrets::note_hosts(management, &legacy.destinations()).await?;
        legacy.arm().await?;
        // An earlier attempt with --to would make the hosts give the wrong advice.
        on_each(&legacy.control_planes, async |it| it.ask::<()>(&Call::WriteNewHosts(None)).await).await?;
        if options.no_apply {
            report.say(format_args!(
                "Next step: commit {} with the output of `etcd-handoff generate job`, and follow the move with \
                 `etcd-handoff status {} --watch`",
                template_path(&self.management.name).display(),
                legacy.hosts.later()
            ));
            return Ok(Outcome::Done);
        }
        if let Some(applier) = writes.and_then(|it| it.applier) {
            applier.apply().await?;
            tracing::info!("applied {}", template_path(&self.management.name).display());
        }
        if retries {
            gate::retry(management, options.timeout, report).await?;
        }
        tokio::select! {
            outcome = gate::wait(management, options.timeout, report) => outcome,
            view = self.follow() => {
                super::steer::announce_the_hold(&view?, legacy.hosts, report);
                Ok(Outcome::Holding)
            }
        }
    }

    /// A Cluster of this name may be another's, and so may the handoff that the hosts are in.
    async fn require_the_same_cluster(&self) -> Result<()> {
        let (name, survey) = (&self.management.name, &self.legacy.survey);
        if self.management.cluster().await?.is_none() {
            return Ok(());
        }
        let ca = self.management.authority(SecretPurpose::Ca).await?;
        if ca.bundle().iter().map(Certificate::fingerprint).all(|it| it != survey.ca) {
            let observed =
                format!("the Cluster {name} exists, and {} is not of it", self.legacy.first.name());
            return Err(HostReason::WrongHost.refuse(observed, "choose another name or namespace").into());
        }
        let problem = self.status.and_then(|it| it.plan.refusal());
        let is_hopeless = |it: &&planner::refusal::Refusal| {
            [Reason::GateMissing, Reason::ForeignSecret, Reason::ClusterDeleting]
                .iter()
                .any(|reason| it.is(*reason))
        };
        problem.filter(is_hopeless).map_or(Ok(()), |refusal| Err(refusal.clone().into()))
    }

    /// Also writes the template's file, so that it can be read before the answer.
    async fn writes(&self, objects: Objects) -> Result<Writes<'a>> {
        let (management, Legacy { options, report, .. }) = (self.management, &self.legacy);
        let namespace = Resource::new("v1", "namespaces").named(&management.namespace);
        let needs_the_namespace = matches!(management.client.get::<Value>(&namespace).await, Ok(None));
        let has_a_cluster = management.cluster().await?.is_some();
        let secrets = secrets::missing(management, objects.secrets, has_a_cluster).await?;

        let mut applier = None;
        if !options.no_apply {
            let template = objects_in(objects.template.as_bytes())?.into_iter().map(|it| it.value);
            let all = objects.provider_secrets.into_iter().chain(template).collect();
            let applier = applier.insert(Applier::of(management, all).await?);
            if !needs_the_namespace {
                applier.try_out().await?;
            }
        } else if !objects.provider_secrets.is_empty() {
            let names = provider_secrets::names(&objects.provider_secrets);
            report.warn(format!(
                "the template leaves out the provider's credentials ({names}); apply them outside Git"
            ));
        }
        if !options.consent.dry_run {
            write_template(&template_path(&self.management.name), &objects.template, report)?;
        }
        Ok(Writes { needs_the_namespace, secrets, applier })
    }

    fn steps(&self, writes: Option<&Writes>, retries: bool) -> Vec<String> {
        let Management { client, namespace, .. } = self.management;
        let server = client.0.access().server.origin().ascii_serialization();
        let mut steps = Vec::new();
        if let Some(Writes { needs_the_namespace, secrets, .. }) = writes {
            steps.extend(
                needs_the_namespace.then(|| format!("Create the namespace {namespace} at {server}.")),
            );
            let names = text::list(secrets.iter().map(name_of));
            let step = format!("Create the Secrets {names} in the namespace {namespace} at {server}.");
            steps.extend((!secrets.is_empty()).then_some(step));
        }
        steps.extend(self.legacy.arming_steps());
        if writes.is_some_and(|it| it.applier.is_some()) {
            steps.push(format!(
                "Apply {}, and any Secret of the provider's.",
                template_path(&self.management.name).display()
            ));
        }
        steps.extend(retries.then(|| "Delete the Machines that have failed, or have left etcd.".into()));
        steps.extend((!self.legacy.options.no_apply).then(|| super::steer::TO_THE_HOLD.into()));
        steps
    }

    async fn follow(&self) -> Result<String> {
        let (mut reader, Legacy { options, report, survey, .. }) =
            (StatusReader::new(self.management), &self.legacy);
        let look = async || {
            let read = async {
                let Ok(objects) = self.management.observe().await? else { return Ok(None) };
                reader.read(objects, Depth::Full).await.map(Some)
            };
            let status = match read.await {
                Err(error) if transient::is_final(&error) => return Err(error),
                Ok(Some(status)) => status,
                _ => return Ok(None),
            };
            let machines = status.machines();
            if let Some(refusal) =
                status.plan.refusal().filter(|_| machines.iter().any(|it| it.state == MachineState::Failed))
            {
                report.advise("the same command replaces the Machine, and goes on");
                return Err(refusal.clone().into());
            }
            machines
                .iter()
                .filter(|it| it.state == MachineState::Verified)
                .for_each(|_| crash_point::after("verified"));
            let is_known = !matches!(status.state(), HandoffState::Unknown(_));
            Ok(is_known.then(|| Progress { view: tree::of(&status), status: status.into_etcd() }))
        };
        let (needs_backends, has_workers) = (self.legacy.needs_backends(), !survey.workers.is_empty());
        Follower { needs_backends, has_workers, timeout: options.timeout }.follow(look).await
    }
}

/// Whether a Machine has failed or left. cloud-init runs once, so it will not try again by itself.
fn needs_a_retry(status: &MoveStatus) -> bool {
    let machines = status.machines();
    let was_aborted = status.state() == HandoffState::NoHandoff
        && (machines.len() > 1 || (!machines.is_empty() && status.etcd.obstacle.is_some()));
    was_aborted || machines.iter().any(|machine| machine.state == MachineState::Failed)
}

/// A file with other content may have edits, so it is kept.
fn write_template(path: &Path, template: &str, report: &Report) -> Result<()> {
    match files::read_if_present(path)? {
        Some(present) if present == template.as_bytes() => return Ok(()),
        Some(_) => {
            let aside = files::unused_path(path);
            files::rename(path, &aside)?;
            report.warn(format!("{} was different, and is now {}", path.display(), aside.display()));
        }
        None => {}
    }
    files::write_atomically(path, template, 0o644)?;
    crash_point::after("write-template");
    tracing::info!("wrote {}, which holds no Secret and can go into Git", path.display());
    Ok(())
}
