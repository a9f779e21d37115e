//! The flags of `generate template`.

use std::path::PathBuf;

use clap::Args;
use clients::etcd::CredentialFlags;
use planner::handoff::model::Size;
use serde::{Deserialize, Serialize};

use super::endpoint::EndpointChoice;
use super::hooks::Download;
use crate::capi::{ApiVersion, ClusterName, parse_kind_prefix, parse_namespace};
use crate::handoff::commands::flags::SkipChecks;

#[derive(Debug, Args)]
pub struct Options {
    /// The Cluster's name
    pub name: ClusterName,
    /// The Cluster's namespace [default: as in --from, else none is written]
    #[arg(short, long, value_parser = parse_namespace)]
    pub namespace: Option<String>,
    /// Output of `clusterctl generate cluster` to merge into; - reads standard input
    #[arg(long, value_name = "FILE")]
    pub from: Option<PathBuf>,
    /// If the Cluster in --from has a topology: its ClusterClass and that class's templates. A copy is printed, for this cluster alone
    #[arg(long, value_name = "FILE", requires = "from")]
    pub class: Option<PathBuf>,
    /// Write the Secrets in --from, which the template never holds, to this new file
    #[arg(long, value_name = "FILE", requires = "from")]
    pub provider_secrets: Option<PathBuf>,
    /// Without --from: how the provider's kinds begin, such as VSphere or Metal3
    #[arg(long, value_name = "PREFIX", conflicts_with = "from", value_parser = parse_kind_prefix)]
    pub infrastructure: Option<String>,
    /// Cluster API's version [default: as in --from, else v1beta2]
    #[arg(long, value_enum, value_name = "VERSION")]
    pub api_version: Option<ApiVersion>,
    #[command(flatten)]
    pub choices: Choices,
    /// Stop the handoff after verifying, until `finish` or `abort`. This is the default
    #[arg(long, overrides_with = "no_hold")]
    hold: bool,
    /// Remove the legacy members without waiting for `finish`
    #[arg(long)]
    pub no_hold: bool,
    #[command(flatten)]
    pub credentials: CredentialFlags,
    /// Only the settings are wanted, for hosts that `migrate --to` sets up.
    #[arg(skip)]
    pub is_for_own_hosts: bool,
}

impl Options {
    /// For `migrate`, which always holds. Its provider's file comes with the call.
    pub fn of(
        name: ClusterName,
        namespace: Option<String>,
        choices: Choices,
        is_for_own_hosts: bool,
    ) -> Self {
        Self {
            name,
            namespace,
            from: (!is_for_own_hosts).then(|| "-".into()),
            class: None,
            provider_secrets: None,
            infrastructure: None,
            api_version: None,
            choices,
            hold: true,
            no_hold: false,
            credentials: CredentialFlags::default(),
            is_for_own_hosts,
        }
    }
}

/// The flags that `migrate` has too.
#[derive(Debug, Clone, Args, Serialize, Deserialize)]
pub struct Choices {
    /// The control-plane endpoint [default: the one in --from, else legacy; needed if the provider would create one]
    #[arg(long, value_name = "legacy|provider|HOST:PORT")]
    pub endpoint: Option<EndpointChoice>,
    /// etcd's image tag [default: that of the running version]
    #[arg(long, value_name = "TAG", value_parser = image_tag)]
    pub etcd_image_tag: Option<String>,
    /// How many new control planes vote before any legacy member goes: an odd number [default: the control plane's
    /// replicas, raised to keep etcd's fault tolerance]
    #[arg(long, value_name = "N")]
    pub members: Option<Size>,
    #[command(flatten)]
    pub skip: SkipChecks,
    #[command(flatten)]
    pub download: DownloadFlags,
}

#[derive(Debug, Clone, Args, Serialize, Deserialize)]
pub struct DownloadFlags {
    /// For an image without etcd-handoff: where the machines of the handoff download the binary. A URL with user info or a
    /// query travels in a Secret, so give it to both `generate template` and `generate secrets`
    #[arg(long, value_name = "URL", requires = "binary_sha256", value_parser = binary_url)]
    binary_url: Option<String>,
    /// That binary's SHA-256
    #[arg(long, value_name = "HEX", requires = "binary_url", value_parser = sha256)]
    binary_sha256: Option<String>,
}

impl DownloadFlags {
    pub fn given(&self) -> Option<Download> {
        Some(Download { url: self.binary_url.clone()?, sha256: self.binary_sha256.clone()? })
    }
}

fn image_tag(text: &str) -> Result<String, &'static str> {
    let is_tag = text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    let is_version = text.parse::<planner::version::Version>().is_ok();
    (is_tag && is_version).then(|| text.into()).ok_or("write a tag such as 3.5.21-0")
}

fn sha256(text: &str) -> Result<String, &'static str> {
    let is_valid = text.len() == 64 && text.chars().all(|c| c.is_ascii_hexdigit());
    is_valid.then(|| text.to_lowercase()).ok_or("write the 64 hex digits that sha256sum prints")
}

fn binary_url(text: &str) -> Result<String, &'static str> {
    let url = url::Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.map(String::from).ok_or("write an http or https URL")
}
