//! `generate template`: a Cluster and a KubeadmControlPlane that keep the legacy cluster's settings.

mod docker_timeout;
mod documents;
mod endpoint;
pub(super) mod hooks;
mod settings;
#[cfg(test)]
mod shipped;
mod tree;
mod v1beta1;

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use self::documents::Documents;
pub use self::endpoint::{ApiEndpoint, EndpointChoice};
pub use self::hooks::Download;
use self::hooks::Hooks;
use self::settings::Settings;
use self::tree::{merge, value_at};
use super::legacy::{self, ControlPlane, KUBE_VIP_PATH};
use super::{ApiVersion, ClusterName, SecretPurpose, Warnings, twin_rules};
use crate::etcd::CredentialFlags;
use crate::files;
use crate::handoff::model::size::Size;
use crate::refusal::Refused;
use crate::report::{Outcome, Report, UsageError};

#[derive(Debug, Clone)]
pub struct Options {
    pub name: ClusterName,
    pub namespace: Option<String>,
    pub from: Option<PathBuf>,
    pub infrastructure: Option<String>,
    pub api_version: Option<ApiVersion>,
    pub endpoint: Option<EndpointChoice>,
    pub etcd_image_tag: Option<String>,
    pub hold: bool,
    pub download: Option<Download>,
    pub credentials: CredentialFlags,
}

pub async fn run(options: &Options, report: &Report) -> Result<Outcome> {
    run_with_size(options, Size::ONE, report).await
}

pub(crate) async fn run_with_size(options: &Options, size: Size, report: &Report) -> Result<Outcome> {
    let mut warnings = Warnings::default();
    let mut documents = starting_point(options, size, &mut warnings)?;
    Refused::unless_empty(twin_rules::refusals(documents.control_plane(), size))?;
    let node = ControlPlane::on_this_node()?;
    let configuration = node.cluster_configuration().await?;
    let tag = options.etcd_image_tag.as_deref();
    let etcd = legacy::etcd::survey(&node, &options.credentials, tag, &mut warnings).await?;
    size.judge(etcd.voters)?;
    warnings.0.extend(size.warning(etcd.voters));
    let mut settings = Settings::gather(&options.name, &node, &configuration, etcd.local, &mut warnings)?;

    let legacy_endpoint = endpoint::of_legacy_cluster(&configuration)?;
    let is_same_endpoint =
        endpoint::apply(&mut documents, legacy_endpoint, options.endpoint.clone(), &mut warnings)?;
    let mut files = node.files(&mut warnings)?;
    if !is_same_endpoint && files.extract_if(.., |file| file.path == KUBE_VIP_PATH).count() > 0 {
        warnings.add(
            "kube-vip is not carried over, since the endpoint changes; the old address must be moved by hand",
        );
    }
    let secret = options.name.secret(SecretPurpose::Files);
    settings.config_spec["files"] = files.iter().map(|file| file.entry(&secret)).collect();
    node.warn_of_other_pods(&mut warnings)?;

    apply(&mut documents, settings, &mut warnings);
    if size.is_several() {
        docker_timeout::raise(&mut documents, &mut warnings);
    }
    let download = options.download.clone();
    if download.as_ref().is_some_and(|download| download.source_file().travels_in_secret()) {
        warnings.add(format!(
            "--binary-url may hold a credential, so the template expects it in the Secret {secret}; \
             give `generate secrets` the same --binary-url and --binary-sha256"
        ));
    }
    let hooks = Hooks {
        etcd_endpoints: etcd.endpoints,
        members_flag: hooks::members_flag(size),
        hold: options.hold,
        download,
        files_secret: secret,
    };
    for replaced in hooks.install(documents.config_spec()) {
        warnings.add(format!("replaced the earlier hook `{replaced}`"));
    }
    if let Some(namespace) = &options.namespace {
        documents.move_to(namespace)?;
    }
    for secret in documents.values().filter(|object| object["kind"] == "Secret") {
        warnings.add(format!(
            "the provider's Secret {} is passed through; take it out before the template goes into Git",
            crate::kube::name_of(secret)
        ));
    }
    warnings.raise(report);
    Ok(super::print(&documents.finish(), report))
}

fn starting_point(options: &Options, size: Size, warnings: &mut Warnings) -> Result<Documents> {
    let Some(path) = &options.from else {
        let infrastructure = options.infrastructure.as_deref().unwrap_or_else(|| {
            warnings.add(
                "the template refers to a DevCluster and a DevMachineTemplate that it does not hold; \
                 merge it into your provider's with --from, or name its kinds with --infrastructure",
            );
            "Dev"
        });
        let mut skeleton =
            Documents::skeleton(&options.name, infrastructure, options.api_version.unwrap_or_default());
        let replicas = twin_rules::replicas(skeleton.control_plane()).max(size.count());
        skeleton.control_plane()["spec"]["replicas"] = json!(replicas);
        return Ok(skeleton);
    };
    let source = if path == "-" { "standard input".into() } else { path.display().to_string() };
    let documents = Documents::parse(&read(path)?, options.name.as_str())
        .with_context(|| format!("cannot use {source}"))?;
    let found = documents.api_version;
    ensure!(
        options.api_version.is_none_or(|wanted| wanted == found),
        UsageError(format!(
            "{source} is {found}, and a provider's template is not converted; drop --api-version"
        ))
    );
    Ok(documents)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    if path != "-" {
        return files::read(path);
    }
    let mut bytes = Vec::new();
    std::io::stdin()
        .take(files::MAX_INPUT_BYTES + 1)
        .read_to_end(&mut bytes)
        .context("cannot read standard input")?;
    ensure!(bytes.len() as u64 <= files::MAX_INPUT_BYTES, "standard input is too large to be a template");
    Ok(bytes)
}

fn apply(documents: &mut Documents, settings: Settings, warnings: &mut Warnings) {
    let Settings { version, network, config_spec } = settings;
    let mut control_plane = json!({"version": version, "kubeadmConfigSpec": config_spec});
    let mut cluster = json!({"clusterNetwork": network});
    tree::prune(&mut control_plane);
    tree::prune(&mut cluster);
    if documents.api_version == ApiVersion::V1beta1 {
        v1beta1::convert(&mut control_plane);
    }
    if tree::take(documents.config_spec(), "/clusterConfiguration/etcd/external").is_some() {
        warnings.add("dropped the provider's etcd.external: the new control plane has stacked etcd");
    }
    merge(value_at(documents.cluster(), &["spec"]), cluster, "Cluster spec", warnings);
    merge(
        value_at(documents.control_plane(), &["spec"]),
        control_plane,
        "KubeadmControlPlane spec",
        warnings,
    );
    if twin_rules::replicas(documents.control_plane()) == 1 {
        warnings.add(
            "the KubeadmControlPlane has one replica, so etcd would stay at one member; \
             give clusterctl --control-plane-machine-count 3",
        );
    }
    for workers in documents.workers() {
        let place = format!(
            "{} {} version",
            workers["kind"].as_str().unwrap_or_default(),
            crate::kube::name_of(workers)
        );
        merge(value_at(workers, &["spec", "template", "spec", "version"]), json!(version), &place, warnings);
    }
}
