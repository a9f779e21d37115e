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
use clients::etcd::{Cluster, Endpoint, View};
use clients::kubeadm::PKI;
use clients::kubeadm::init_config::InitConfig;
use clients::kubeadm::this_node::normal_prefix;
use clients::yaml;
use planner::gate::{Reason, twin};
use planner::handoff::model::{Check, Size, StoredKeys, WarningName};
use planner::handoff::plan::entry;
use planner::refusal::Refused;

use self::hooks::HookFlags;
use self::plan::{Facts, Plan};
pub use self::tasks::Route;
use crate::capi::legacy::{Baseline, Carried, ControlPlane, retired};
use crate::capi::review::{self, Bootstrap};
use crate::capi::template::documents::Documents;
use crate::capi::template::source;
use crate::handoff::checks::{self, Findings, NewDisk, Planned, Subject, preflight};
use crate::handoff::cluster::store;
use crate::handoff::cluster::topology::Topology;
use crate::handoff::commands::flags::SkipChecks;
use crate::handoff::commands::{EtcdFlags, members};
use crate::output::flags::{Format, OutputFlags};
use crate::output::report::{Outcome, Report, UsageError};
use crate::virtual_ip::Program;

#[derive(Debug, Default, clap::Args)]
pub struct Options {
    /// Also judge this kubeadm config, planned for the first Cluster API machine
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    skip: SkipChecks,
    #[command(flatten)]
    etcd_flags: EtcdFlags,
    /// Judge the Cluster API template that you are about to apply, and print the plan; - reads standard input
    #[arg(long, value_name = "FILE", conflicts_with = "config")]
    template: Option<PathBuf>,
    /// The Cluster's ClusterClass and its templates, if --template lacks them
    #[arg(long, value_name = "FILE", requires = "template")]
    class: Option<PathBuf>,
    /// Judge a handoff to this many new machines [default: as in the template's hook; else 3, or as many as
    /// keep etcd's fault tolerance]
    #[arg(long, value_name = "N")]
    members: Option<Size>,
}

/// The template of `--template`, with what is derived from it.
struct Template {
    documents: Documents,
    bootstrap: Bootstrap,
    hooks: HookFlags,
}

pub async fn run(options: Options, output: &OutputFlags, report: &Report) -> Result<Outcome> {
    let config = options.config.as_deref().map(load_config).transpose()?;
    let load_template = |path| source::to_judge(path, options.class.as_deref());
    let documents = options.template.as_deref().map(load_template).transpose()?;
    judge(options, (documents, config), Route::ByHand, output, report).await
}

/// For `migrate`, with the template that it has made, if any.
pub async fn run_for(
    route: Route,
    documents: Option<Documents>,
    skip: SkipChecks,
    report: &Report,
) -> Result<()> {
    let output = OutputFlags { verbose: tracing::enabled!(tracing::Level::DEBUG), ..OutputFlags::default() };
    judge(Options { skip, ..Options::default() }, (documents, None), route, &output, report).await.map(drop)
}

async fn judge(
    options: Options,
    (documents, config): (Option<Documents>, Option<InitConfig>),
    route: Route,
    output: &OutputFlags,
    report: &Report,
) -> Result<Outcome> {
    let node = match ControlPlane::on_this_node() {
        Err(error) if error.is::<Refused>() && documents.is_none() => None,
        found => Some(found?),
    };
    let mut findings = Findings::default();
    let template = match documents.zip(node.as_ref()) {
        Some((documents, node)) => Some(Template::of(documents, node, options.members, &mut findings).await?),
        None => None,
    };
    let planned = match (&template, &config) {
        (Some(Template { bootstrap, .. }), _) => Some(bootstrap.planned().await),
        (_, Some(config)) => Some(Planned::of(config, NewDisk::Unknown).await),
        _ => None,
    };

    let (mut cluster, access) = options.etcd_flags.find()?;
    let view = match cluster.view().await {
        Err(error) if options.etcd_flags.endpoints.is_empty() => return Err(retired::explain(error)),
        view => view?,
    };
    let members = match &template {
        Some(template) => template.hooks.members,
        None => options.members.or(Some(Size::fit_for(view.voters().count()))),
    };
    let size = members.unwrap_or(Size::ONE);
    let keys = match view.has_quorum {
        true => store::read(&cluster.member(view.source)?).await?,
        false => Default::default(),
    };
    let record = keys.record.as_ref();
    let of_the_hook = template.iter().flat_map(|template| template.hooks.endpoints.clone());
    let mut endpoints = access.endpoints.clone();
    endpoints.extend(of_the_hook.filter(|it| !access.endpoints.contains(it)));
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
        planned: planned.as_ref(),
        node: node.as_ref(),
        machine: None,
    };
    let (found, read) = checks::run(&subject, &mut cluster).await?;
    findings.absorb(found);
    judge_the_size(members, &view, &keys, &mut findings);
    if let Some(planned) =
        planned.as_ref().filter(|it| it.pods.is_ok() && (template.is_some() || findings.refusals.is_empty()))
    {
        preflight::of_the_config(planned.config, &mut findings).await;
    }

    let read = read.filter(|(legacy, _)| legacy.exists);
    let baseline = match node.as_ref().zip(read.as_ref()) {
        Some((node, read)) => {
            let credentials = access.credentials(&options.etcd_flags.credentials)?;
            let baseline = Baseline::read(node, read, (&view, &access.endpoints, &credentials)).await?;
            findings.judges([WarningName::RunningSettings]);
            baseline.drift.iter().for_each(|warning| findings.warn(WarningName::RunningSettings, warning));
            Some(baseline)
        }
        None => None,
    };
    let mut changes = match (&template, planned.as_ref().zip(baseline.as_ref())) {
        (Some(Template { documents, bootstrap, .. }), Some((planned, baseline))) => {
            Some(review::of(documents, (bootstrap, planned), baseline, &mut findings).await?)
        }
        (None, Some((planned, baseline))) => Some(review::of_config(planned, size, baseline, &mut findings)?),
        (_, None) => None,
    };
    baseline.iter().filter(|_| template.is_none()).for_each(|it| warn_of_keepalived(it, &mut findings));
    if let Some((legacy, _)) = &read {
        let planned = (template.as_ref().map(|it| &it.documents), config.as_ref());
        let review = review::workloads::check(&legacy.objects, planned, &mut findings).await?;
        if let Some(changes) = &mut changes {
            changes.extend(review.changes);
            changes.sort_by_key(|change| change.area);
        }
        report.set("workloads", review.tied);
    }
    if let Some(template) = &template {
        require_reachable_endpoint(&template.hooks.endpoints, &mut cluster, &mut findings).await;
        findings.waive(&template.hooks.waived);
        hooks::require_waivers(&options.skip.waivers(), &mut findings);
    }
    findings.waive(&Vec::from_iter(options.skip.waivers().names()));

    let (legacy, baseline) = (read.as_ref().map(|(legacy, _)| legacy), baseline.as_ref());
    let reviewed = template.as_ref().zip(baseline);
    let (has_config, has_template) = (subject.planned.is_some(), template.is_some());
    let plan = Plan {
        facts: Facts::of(&view, legacy, baseline, reviewed.map(|(it, _)| &it.bootstrap), size),
        checks: checklist::of(&findings, has_config, has_template),
        changes,
        tasks: reviewed
            .map(|(it, baseline)| tasks::of(route, (&it.bootstrap, &it.hooks), baseline, &view, &findings)),
        conclusion: match route {
            Route::ByHand => plan::conclusion(&findings, has_config, has_template),
            _ => "Each new machine checks the rest as it boots.".into(),
        },
    };

    if output.output == Format::Markdown {
        report.say(markdown::of(&plan));
    } else {
        report.say(plain::findings_and_facts(&plan, output.verbose));
        if output.verbose || output.output == Format::Json {
            report.say("");
            members::show(&view, &keys, report);
            if let Some(legacy) = legacy {
                Topology::of(&view, legacy, record).await.planning(size).show(report);
            }
        }
        report.say(plain::tasks_and_conclusion(&plan));
        plan.set_fields(report);
    }
    // The text output already lists the warnings, so they are not logged again.
    findings.warnings.retain(|_| output.output != Format::Text);
    findings.conclude(report)?;
    Ok(Outcome::Done)
}

impl Template {
    async fn of(
        documents: Documents,
        node: &ControlPlane,
        asked_for: Option<Size>,
        findings: &mut Findings,
    ) -> Result<Self> {
        let bootstrap = Bootstrap::of(&documents, node, &Carried::of(node).await?)?;
        let hooks = HookFlags::read(&bootstrap, asked_for, findings);
        ensure!(
            asked_for.is_none_or(|size| size == hooks.size()),
            UsageError(format!(
                "the template's hook is for --members {}, and that counts; drop the flag here",
                hooks.size()
            ))
        );
        // `checks::run` reports an invalid member count, so that refusal is left out here.
        let refusals = twin::rules::refusals(&bootstrap.view.control_plane.spec, hooks.size());
        findings.refusals.extend(refusals.into_iter().filter(|refusal| !refusal.is(Check::MemberCount)));
        findings.judges([Reason::TooFewReplicas, Reason::LiteralIdentity]);
        for path in &bootstrap.files.missing_from_the_secret {
            let observed = format!(
                "the template takes {path} from a Secret of `generate secrets`, which has no such file on this node"
            );
            let fix = "run `generate template` again, on the node that will run `generate secrets`";
            findings.refuse(Check::MissingFile, observed, fix);
        }
        Ok(Self { documents, bootstrap, hooks })
    }
}

fn load_config(path: &Path) -> Result<InitConfig> {
    let kinds = ["Cluster", "ClusterClass", "KubeadmControlPlane", "List"];
    let is_template = || yaml::load(path).is_ok_and(|all| all.iter().any(|it| kinds.contains(&it.kind())));
    let mistake =
        format!("{} is a Cluster API template, and no kubeadm config; give it to --template", path.display());
    InitConfig::load(path).map_err(|error| if is_template() { UsageError(mistake).into() } else { error })
}

fn judge_the_size(members: Option<Size>, view: &View, keys: &StoredKeys, findings: &mut Findings) {
    if let Some(warning) = members.and_then(|size| size.warning(view.voters().count())) {
        findings.warn(Check::MemberCount, warning);
    }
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

async fn require_reachable_endpoint(endpoints: &[Endpoint], cluster: &mut Cluster, findings: &mut Findings) {
    let remote: Vec<_> = endpoints.iter().filter(|endpoint| !endpoint.is_loopback()).cloned().collect();
    if !endpoints.is_empty() && cluster.ask(&remote).await.iter().all(Result::is_err) {
        let observed = format!(
            "none of the hook's endpoints ({}) leads to etcd from another machine",
            planner::text::list(endpoints)
        );
        findings.refuse(Check::Hooks, observed, "give prekubeadm the members' client URLs");
    }
}
