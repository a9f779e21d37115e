//! `generate template`: a Cluster and a KubeadmControlPlane that keep the legacy cluster's settings.

pub(crate) mod add_ons;
pub(crate) mod built_in_add_ons;
mod class;
mod docker_timeout;
pub(crate) mod documents;
mod endpoint;
pub(crate) mod hooks;
mod kube_vip;
pub(crate) mod metadata;
pub(crate) mod new_nodes;
mod options;
mod precedence;
pub(crate) mod provider_secrets;
mod pruning;
pub(crate) mod schema;
mod settings;
#[cfg(test)]
mod shipped;
pub(crate) mod source;
#[cfg(test)]
mod tests;
pub(crate) mod tree;
mod v1beta1;
pub(crate) mod view;
mod workloads;

use anyhow::{Result, ensure};
use planner::gate::twin;
use serde_json::json;

use clients::yaml::Document;

use self::documents::Documents;
pub use self::endpoint::EndpointChoice;
use self::hooks::Hooks;
pub use self::options::{Choices, DownloadFlags, Options};
use clients::etcd::Cluster;
use clients::kubeadm::PKI;
use clients::kubeadm::this_node::EtcdAccess;
use planner::handoff::model::{Size, WarningName};
use planner::refusal::Refused;

use self::settings::Settings;
use super::SecretPurpose;
use super::legacy::{Baseline, Carried, ControlPlane, retired};
use super::review::{self, Bootstrap, Files};
use crate::handoff::checks::{Findings, member_names, other_stores};
use crate::handoff::cluster::api::ApiAccess;
use crate::handoff::cluster::legacy::LegacyCluster;
use crate::handoff::cluster::workloads::Workloads;
use crate::output::report::{Outcome, Report, UsageError};
use crate::virtual_ip::Program;

pub async fn run(options: &Options, report: &Report) -> Result<Outcome> {
    let mut warnings = Vec::new();
    let documents = load_documents(options, &mut warnings)?;
    let (documents, mut findings) = build(documents, options, &mut warnings).await?;
    let (all, secrets) = without_secrets(documents, &mut warnings)?;

    findings.warnings.retain(|(check, _)| *check != <&str>::from(WarningName::ProviderSecrets));
    warnings.iter().for_each(|warning| report.warn(warning));
    findings.conclude(report)?;
    match (&options.provider_secrets, &options.from) {
        (Some(path), _) => provider_secrets::write(&secrets, path)?,
        (None, Some(from)) if !secrets.is_empty() => {
            let source = if from == "-" { "the provider's file".into() } else { source::shown(from) };
            report.warn(provider_secrets::where_to_get(&secrets, &source))
        }
        _ => {}
    }
    Ok(super::print(&all, report))
}

/// The template, and the provider's Secrets that were in it.
pub fn without_secrets(
    documents: Documents,
    warnings: &mut Vec<String>,
) -> Result<(Vec<Document>, Vec<Document>)> {
    let mut all = documents.finish(warnings)?;
    let secrets = all.extract_if(.., |it| provider_secrets::holds_a_secret(&it.value)).collect();
    all.iter_mut().for_each(|document| pruning::prevent(&mut document.value));
    Ok((all, secrets))
}

/// Merges this control plane's settings into `documents`, and reviews the result.
pub async fn build(
    documents: Documents,
    options: &Options,
    warnings: &mut Vec<String>,
) -> Result<(Documents, Findings)> {
    let (node, access) = (ControlPlane::on_this_node()?, EtcdAccess::find()?);
    let credentials = access.credentials(&options.credentials)?;
    let mut etcd = Cluster::new(access.endpoints.clone(), credentials.clone());
    let view = etcd.view().await.map_err(retired::explain)?;
    let api = ApiAccess::find(PKI.as_ref()).ok();
    let legacy = LegacyCluster::read(etcd.member(view.source)?, &access.prefix, api.as_ref()).await?;
    ensure!(
        !legacy.config.is_null(),
        "kube-system/kubeadm-config is missing; run `kubeadm init phase upload-config kubeadm`"
    );
    let workloads = Workloads::read(&legacy).await?;
    let read = (legacy, workloads);
    let baseline = Baseline::read(&node, &read, (&view, &access.endpoints, &credentials)).await?;
    warnings.extend(baseline.drift.clone());
    let (documents, size) = choose_size(documents, options, baseline.etcd.voters, warnings)?;

    let carried = Carried::of(&node).await?;
    let mut documents = merge_settings(documents, options, size, (&baseline, &carried), warnings)?;
    kube_vip::adapt(&mut documents, &options.name, &baseline, warnings)?;
    let mut findings = Findings::default();
    workloads::provide_for(&mut documents, options, &baseline, warnings, &mut findings).await?;
    other_stores::second_etcd(None, baseline.cluster, &mut findings);
    let bootstrap = Bootstrap::of(&documents, &node, &carried)?;
    let planned = bootstrap.planned().await;
    member_names::judge(&baseline.etcd.flags, Some(&planned), &mut findings);
    review::of(&documents, (&bootstrap, &planned), &baseline, &mut findings).await?;
    findings.waive(&Vec::from_iter(options.choices.skip.waivers().names()));
    Ok((documents, findings))
}

/// Decides the number of new members, and raises the control plane's replicas to match.
fn choose_size(
    mut documents: Documents,
    options: &Options,
    legacy_voters: usize,
    warnings: &mut Vec<String>,
) -> Result<(Documents, Size)> {
    let given = documents.view()?.control_plane.spec.replicas();
    let enough = Size::at_least(given, legacy_voters);
    let size = options.choices.members.unwrap_or(enough);
    if options.from.is_none() {
        documents = documents.with_replicas(enough.count().max(size.count()))?;
    } else if options.choices.members.is_none() && enough.count() != given {
        warnings.push(format!(
            "the control plane's replicas are raised from {given} to {enough}, an odd number that tolerates \
             as many failures as the legacy etcd"
        ));
        documents = documents.with_replicas(enough.count())?;
    }
    Refused::unless_empty(twin::rules::refusals(&documents.view()?.control_plane.spec, size))?;
    size.judge(legacy_voters)?;
    warnings.extend(size.warning(legacy_voters));
    Ok((documents, size))
}

fn load_documents(options: &Options, warnings: &mut Vec<String>) -> Result<Documents> {
    let Some(path) = &options.from else {
        let infrastructure = options.infrastructure.as_deref().unwrap_or_else(|| {
            warnings.push(
                "the template refers to a DevCluster and a DevMachineTemplate that it does not hold; \
                 merge it into your provider's with --from, or name its kinds with --infrastructure"
                    .into(),
            );
            "Dev"
        });
        return Documents::skeleton(&options.name, infrastructure, options.api_version.unwrap_or_default());
    };
    let documents = source::to_merge_into(path, options.class.as_deref(), options.name.as_str(), warnings)?;
    let found = documents.api_version;
    ensure!(
        options.api_version.is_none_or(|wanted| wanted == found),
        UsageError(format!(
            "{} is {found}, and a provider's template is not converted; drop --api-version",
            source::shown(path)
        ))
    );
    Ok(documents)
}

fn merge_settings(
    mut documents: Documents,
    options: &Options,
    size: Size,
    (baseline, carried): (&Baseline, &Carried),
    warnings: &mut Vec<String>,
) -> Result<Documents> {
    if let Some(namespace) = &options.namespace {
        documents.move_to(namespace)?;
    }
    let etcd = baseline.etcd.local(baseline, carried, options.choices.etcd_image_tag.as_deref(), warnings);
    let mut settings = Settings::gather(&options.name, (baseline, carried), etcd, warnings)?;
    let mut documents = precedence::merge_cluster(documents, &settings, warnings)?;

    let mut files = carried.files.clone();
    if endpoint::apply(&mut documents, baseline.endpoint.as_ref(), options.choices.endpoint.clone())? {
        let holders = Files::of(&documents, &documents.view()?, baseline.node, carried)?.holders();
        let has_its_own_keepalived =
            holders.iter().flatten().any(|holder| holder.program == Program::Keepalived);
        let [kube_vip, keepalived] = baseline.node.holder_setups(warnings)?;
        for setup in [kube_vip].into_iter().chain(Some(keepalived).filter(|_| !has_its_own_keepalived)) {
            files.extend(setup.files);
            if let Some(command) = setup.command {
                settings.config_spec["preKubeadmCommands"] = json!([command]);
            }
        }
    }
    files.sort_by(|one, other| one.path.cmp(&other.path));
    let secret = options.name.secret(SecretPurpose::Files);
    settings.config_spec["files"] = files.iter().map(|file| file.entry(&secret)).collect();
    settings.add_patches(&carried.patches, documents.config_spec(), &secret);
    precedence::merge_control_plane(&mut documents, settings, baseline, warnings);
    if size.is_several() && !options.is_for_own_hosts {
        docker_timeout::raise(&mut documents, warnings);
    }

    let download = options.choices.download.given();
    if download.as_ref().is_some_and(|download| download.source_file().travels_in_secret()) {
        warnings.push(format!(
            "--binary-url may hold a credential, so the template expects it in the Secret {secret}; \
             give `generate secrets` the same --binary-url and --binary-sha256"
        ));
    }
    let hooks = Hooks {
        etcd_endpoints: baseline.etcd.endpoints()?,
        members_flag: hooks::members_flag(size),
        hold_flag: hooks::hold_flag(!options.no_hold),
        waived: options
            .choices
            .skip
            .waivers()
            .0
            .into_iter()
            .filter(|check| check.is_waived_in_the_hook())
            .collect(),
        download,
        files_secret: secret,
    };
    for replaced in hooks.install(documents.config_spec()) {
        warnings.push(format!("replaced the earlier hook `{replaced}`"));
    }
    Ok(documents)
}
