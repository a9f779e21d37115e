//! `check`: the checks that can run on a legacy control plane, and with a template the plan of the move.
//! It changes nothing.

mod checklist;
mod hooks;
mod markdown;
mod plain;
mod plan;
mod tasks;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use self::hooks::Hooks;
use self::plan::Plan;
use crate::capi::Warnings;
use crate::capi::legacy::{Baseline, ControlPlane, retired};
use crate::capi::review::{self, Machines};
use crate::capi::template::documents::Documents;
use crate::capi::template::source;
use crate::etcd::{Cluster, Endpoint, View};
use crate::handoff::checks::{self, Findings, NewDisk, Planned, Subject, preflight};
use crate::handoff::cluster::store;
use crate::handoff::cluster::topology::Topology;
use crate::handoff::commands::{Reach, members};
use crate::handoff::model::keys::StoredKeys;
use crate::handoff::model::reason::{Check, Topic};
use crate::handoff::model::size::Size;
use crate::handoff::plan::entry;
use crate::kubeadm::PKI;
use crate::kubeadm::init_config::InitConfig;
use crate::kubeadm::this_node::normal_prefix;
use crate::refusal::Refused;
use crate::report::{Outcome, Report, UsageError};
use crate::virtual_ip::Program;
use crate::yaml;

#[derive(Default)]
pub struct Request {
    pub config: Option<PathBuf>,
    pub template: Option<PathBuf>,
    pub class: Option<PathBuf>,
    pub members: Option<Size>,
    pub waived: Vec<&'static str>,
    pub reach: Reach,
    pub as_markdown: bool,
}

/// What the operator is about to apply.
struct Template {
    documents: Documents,
    machines: Machines,
    hooks: Hooks,
}

pub async fn run(request: Request, report: &Report) -> Result<Outcome> {
    let config = request.config.as_deref().map(load_config).transpose()?;
    let documents = request
        .template
        .as_deref()
        .map(|path| source::to_judge(path, request.class.as_deref()))
        .transpose()?;
    let node = match ControlPlane::on_this_node() {
        Err(error) if error.is::<Refused>() && documents.is_none() => None,
        found => Some(found?),
    };
    let mut findings = Findings::default();
    let template = match documents.zip(node.as_ref()) {
        Some((documents, node)) => Some(Template::of(documents, node, request.members, &mut findings)?),
        None => None,
    };
    let planned = match (&template, &config) {
        (Some(Template { machines, .. }), _) => Some(planned(&machines.config, machines.disk()).await),
        (_, Some(config)) => Some(planned(config, NewDisk::Unknown).await),
        _ => None,
    };

    let (mut cluster, access) = request.reach.find()?;
    let view = match cluster.view().await {
        Err(error) if request.reach.endpoints.is_empty() => return Err(retired::explain(error)),
        view => view?,
    };
    let members = match &template {
        Some(template) => template.hooks.members,
        None => request.members.or(Some(Size::fit_for(view.voters().count()))),
    };
    let size = members.unwrap_or(Size::ONE);
    let keys = match view.has_quorum {
        true => store::read(&cluster.member(view.source)?).await?,
        false => Default::default(),
    };
    let record = keys.record.as_ref();
    let of_the_hook = template.iter().flat_map(|template| template.hooks.endpoints.clone());
    let endpoints: Vec<_> = access
        .endpoints
        .iter()
        .cloned()
        .chain(of_the_hook.filter(|it| !access.endpoints.contains(it)))
        .collect();
    let prefix = planned
        .as_ref()
        .map_or(access.prefix.clone(), |it| normal_prefix(it.config.api_server_arg("etcd-prefix")));
    let subject = Subject {
        endpoints: &endpoints,
        view: &view,
        record,
        members,
        etcd_prefix: &prefix,
        pki: Path::new(PKI),
        planned,
        machine: None,
    };
    let (found, read) = checks::run(&subject, &mut cluster).await?;
    findings.absorb(found);
    judge_the_size(members, &view, &keys, &mut findings);
    if let Some(planned) =
        subject.planned.as_ref().filter(|_| template.is_some() || findings.refusals.is_empty())
    {
        preflight::of_the_config(planned.config, &mut findings).await;
    }

    let read = read.filter(|(legacy, _)| legacy.exists);
    let baseline = match node.as_ref().zip(read.as_ref()) {
        Some((node, read)) => {
            let (mut surprises, credentials) =
                (Warnings::default(), access.credentials(&request.reach.credentials)?);
            let baseline =
                Baseline::read(node, read, (&view, &access.endpoints, &credentials), &mut surprises).await?;
            findings.judges([Topic::RunningSettings]);
            surprises.0.into_iter().for_each(|warning| findings.warn(Topic::RunningSettings, warning));
            Some(baseline)
        }
        None => None,
    };
    let mut changes = None;
    match (&template, &baseline) {
        (Some(template), Some(baseline)) => {
            changes =
                Some(review::of(&template.documents, &template.machines, baseline, &mut findings).await?)
        }
        (None, Some(baseline)) => warn_of_keepalived(baseline, &mut findings),
        _ => {}
    }
    if let Some(template) = &template {
        require_a_way_to_etcd(&template.hooks.endpoints, &mut cluster, &mut findings).await;
        findings.waive(&template.hooks.waived);
    }
    findings.waive(&request.waived);

    let legacy = read.as_ref().map(|(legacy, _)| legacy);
    let mut plan = Plan::new(
        &view,
        legacy,
        baseline.as_ref(),
        size,
        checklist::of(&findings, subject.planned.is_some(), template.is_some()),
    );
    if let Some((template, baseline)) = template.as_ref().zip(baseline.as_ref()) {
        let tasks =
            tasks::of(&template.documents, &template.hooks, baseline, &view, &template.machines, &findings);
        plan.add_the_move(&template.documents, &template.machines, changes.unwrap_or_default(), tasks);
    }
    plan.conclude(&findings, subject.planned.is_some(), template.is_some());

    if request.as_markdown {
        report.say(markdown::of(&plan));
    } else {
        report.say(format_args!("{}\n", plain::heading(&plan)));
        members::show(&view, &keys, report);
        if let Some(legacy) = legacy {
            Topology::of(&view, legacy, record).await.planning(size).show(report);
        }
        report.say(plain::body(&plan));
        plan.set_fields(report);
    }
    findings.conclude(report)?;
    Ok(Outcome::Done)
}

impl Template {
    fn of(
        documents: Documents,
        node: &ControlPlane,
        asked_for: Option<Size>,
        findings: &mut Findings,
    ) -> Result<Self> {
        let machines = Machines::of(&documents, node)?;
        let hooks =
            Hooks::read(&documents.pair().1["spec"]["kubeadmConfigSpec"], &machines, asked_for, findings);
        ensure!(
            asked_for.is_none_or(|size| size == hooks.size()),
            UsageError(format!(
                "the template's hook is for --members {}, and that counts; drop the flag here",
                hooks.size()
            ))
        );
        let is_new = |refusal: &crate::refusal::Refusal| !refusal.is(Check::MemberCount);
        findings.refusals.extend(
            planner::gate::twin::rules::refusals(&documents.control_plane_spec()?, hooks.size())
                .into_iter()
                .filter(is_new),
        );
        findings.judges([planner::gate::Reason::TooFewReplicas, planner::gate::Reason::LiteralIdentity]);
        for path in &machines.files.missing_from_the_secret {
            let observed = format!(
                "the template takes {path} from a Secret of `generate secrets`, which has no such file on this node"
            );
            findings.refuse(
                Check::MissingFile,
                observed,
                "run `generate template` again, on the node that will run `generate secrets`",
            );
        }
        Ok(Self { documents, machines, hooks })
    }
}

fn load_config(path: &Path) -> Result<InitConfig> {
    InitConfig::load(path).map_err(|error| {
        let kinds = ["Cluster", "ClusterClass", "KubeadmControlPlane", "List"];
        match yaml::load(path).unwrap_or_default().iter().any(|document| kinds.contains(&document.kind())) {
            true => UsageError(format!(
                "{} is a Cluster API template, and no kubeadm config; give it to --template",
                path.display()
            ))
            .into(),
            false => error,
        }
    })
}

async fn planned(config: &InitConfig, disk: NewDisk) -> Planned<'_> {
    Planned { config, etcd_version: checks::joiner_etcd_version(config).await, disk }
}

fn judge_the_size(members: Option<Size>, view: &View, keys: &StoredKeys, findings: &mut Findings) {
    members
        .and_then(|size| size.warning(view.voters().count()))
        .into_iter()
        .for_each(|warning| findings.warn(Check::MemberCount, warning));
    if view.has_quorum {
        findings.judges([Check::OutdatedAgent]);
    }
    findings.add(entry::require_current_agents(keys).err());
}

fn warn_of_keepalived(baseline: &Baseline, findings: &mut Findings) {
    if let Some(holder) = baseline.holder.as_ref().filter(|holder| holder.program == Program::Keepalived) {
        let warning = format!(
            "{holder} runs on this control plane, and the address must outlive it; `generate template` sets keepalived \
             up on the new machines, and `check --template` tells whether that will work"
        );
        findings.warn(Check::EndpointHolder, warning);
    }
}

async fn require_a_way_to_etcd(endpoints: &[Endpoint], cluster: &mut Cluster, findings: &mut Findings) {
    let remote: Vec<_> = endpoints.iter().filter(|endpoint| !endpoint.is_loopback()).cloned().collect();
    if !endpoints.is_empty() && cluster.ask(&remote).await.iter().all(Result::is_err) {
        let observed = format!(
            "none of the hook's endpoints ({}) leads to etcd from another machine",
            crate::text::list(endpoints)
        );
        findings.refuse(Check::Hooks, observed, "give prekubeadm the members' client URLs");
    }
}
