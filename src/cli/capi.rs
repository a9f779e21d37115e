//! `generate secrets`, `generate template`, `generate job` and `open-gate`.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};

use crate::capi::template::{Download, EndpointChoice};
use crate::capi::{
    ApiVersion, ClusterName, gate, job, parse_kind_prefix, parse_namespace, secrets, template,
};
use crate::etcd::CredentialFlags;
use crate::handoff::commands::flags::SkipChecks;
use crate::handoff::model::size::Size;

use crate::report::{Outcome, Report};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Print the Cluster API objects for this cluster, or a Job that runs open-gate
    #[command(subcommand)]
    Generate(Generate),
    /// Against the management cluster: let KubeadmControlPlane in once the handoff is complete
    #[command(
        after_help = "Examples:\n  etcd-handoff open-gate prod --wait --delete-legacy-nodes\n  etcd-handoff open-gate prod --retry"
    )]
    OpenGate(gate::options::Options),
}

#[derive(Debug, Subcommand)]
pub enum Generate {
    /// On a legacy control plane: print the CAs and keys as Secrets, with the gate closed. Create them once, and keep them out of Git
    #[command(
        after_help = "Example:\n  ssh root@legacy-1 etcd-handoff generate secrets prod | kubectl create -f -"
    )]
    Secrets(Secrets),
    /// On a legacy control plane: print a Cluster and a KubeadmControlPlane that keep this cluster's settings and run the hooks
    #[command(after_help = "Example:\n  etcd-handoff generate template prod --from provider.yaml >prod.yaml")]
    Template(Box<Template>),
    /// Anywhere: print a Job, and the least rights for it, that runs `open-gate --wait` in the management cluster
    #[command(
        after_help = "Example:\n  etcd-handoff generate job prod --from prod.yaml --image IMAGE --delete-legacy-nodes"
    )]
    Job(job::Options),
}

#[derive(Debug, Args)]
pub struct Secrets {
    /// The Cluster's name
    name: ClusterName,
    /// The Cluster's namespace [default: none is written]
    #[arg(short, long, value_parser = parse_namespace)]
    namespace: Option<String>,
    /// The etcd CA's key, which with external etcd is usually on an etcd host [default: beside its certificate]
    #[arg(long, value_name = "FILE")]
    etcd_ca_key: Option<PathBuf>,
    /// The etcd CA's certificate [default: the API server's --etcd-cafile]
    #[arg(long, value_name = "FILE")]
    etcd_ca_cert: Option<PathBuf>,
    #[command(flatten)]
    download: DownloadFlags,
}

#[derive(Debug, Args)]
pub struct Template {
    /// The Cluster's name
    name: ClusterName,
    /// The Cluster's namespace [default: as in --from, else none is written]
    #[arg(short, long, value_parser = parse_namespace)]
    namespace: Option<String>,
    /// Output of `clusterctl generate cluster` to merge into; - reads standard input
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// If the Cluster in --from has a topology: its ClusterClass and that class's templates. A copy is printed, for this cluster alone
    #[arg(long, value_name = "FILE", requires = "from")]
    class: Option<PathBuf>,
    /// Write the Secrets in --from, which the template never holds, to this new file
    #[arg(long, value_name = "FILE", requires = "from")]
    provider_secrets: Option<PathBuf>,
    /// Without --from: how the provider's kinds begin, such as VSphere or Metal3
    #[arg(long, value_name = "PREFIX", conflicts_with = "from", value_parser = parse_kind_prefix)]
    infrastructure: Option<String>,
    /// Cluster API's version [default: as in --from, else v1beta2]
    #[arg(long, value_enum, value_name = "VERSION")]
    api_version: Option<ApiVersion>,
    /// The control-plane endpoint [default: the one in --from, else legacy; needed if the provider would create one]
    #[arg(long, value_name = "legacy|provider|HOST:PORT")]
    endpoint: Option<EndpointChoice>,
    /// etcd's image tag [default: that of the running version]
    #[arg(long, value_name = "TAG", value_parser = image_tag)]
    etcd_image_tag: Option<String>,
    /// How many new control planes vote before any legacy member goes: an odd number [default: the control plane's
    /// replicas, raised to keep etcd's fault tolerance]
    #[arg(long, value_name = "N")]
    members: Option<Size>,
    /// Stop the handoff after verifying, until `finish` or `abort`. This is the default
    #[arg(long, overrides_with = "no_hold")]
    hold: bool,
    /// Remove the legacy members without waiting for `finish`
    #[arg(long)]
    no_hold: bool,
    #[command(flatten)]
    skip: SkipChecks,
    #[command(flatten)]
    download: DownloadFlags,
    #[command(flatten)]
    credentials: CredentialFlags,
}

#[derive(Debug, Args)]
struct DownloadFlags {
    /// For an image without etcd-handoff: where the machines of the handoff download the binary. A URL with user info or a
    /// query travels in a Secret, so give it to both `generate template` and `generate secrets`
    #[arg(long, value_name = "URL", requires = "binary_sha256", value_parser = binary_url)]
    binary_url: Option<String>,
    /// That binary's SHA-256
    #[arg(long, value_name = "HEX", requires = "binary_url", value_parser = sha256)]
    binary_sha256: Option<String>,
}

impl Command {
    pub async fn run(self, report: &Report) -> Result<Outcome> {
        match self {
            Self::Generate(Generate::Secrets(Secrets {
                name,
                namespace,
                etcd_ca_key,
                etcd_ca_cert,
                download,
            })) => {
                let options = secrets::Options { name, namespace, etcd_ca_cert, etcd_ca_key };
                secrets::run(&options, download.into_download().as_ref(), report)
            }
            Self::Generate(Generate::Template(flags)) => template::run(&flags.into_options(), report).await,
            Self::Generate(Generate::Job(options)) => job::run(&options, report),
            Self::OpenGate(options) => gate::run(&options, report).await,
        }
    }
}

impl Template {
    fn into_options(self) -> template::Options {
        template::Options {
            name: self.name,
            namespace: self.namespace,
            from: self.from,
            infrastructure: self.infrastructure,
            api_version: self.api_version,
            endpoint: self.endpoint,
            etcd_image_tag: self.etcd_image_tag,
            members: self.members,
            hold: !self.no_hold,
            class: self.class,
            provider_secrets: self.provider_secrets,
            waived: self.skip.waivers().names().collect(),
            download: self.download.into_download(),
            credentials: self.credentials,
        }
    }
}

impl DownloadFlags {
    fn into_download(self) -> Option<Download> {
        self.binary_url.zip(self.binary_sha256).map(|(url, sha256)| Download { url, sha256 })
    }
}

fn checked(text: &str, is_valid: bool, form: &'static str) -> Result<String, &'static str> {
    if is_valid { Ok(text.into()) } else { Err(form) }
}

fn image_tag(text: &str) -> Result<String, &'static str> {
    let is_tag = text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    checked(text, is_tag && text.parse::<crate::version::Version>().is_ok(), "write a tag such as 3.5.21-0")
}

fn sha256(text: &str) -> Result<String, &'static str> {
    let is_valid = text.len() == 64 && text.chars().all(|c| c.is_ascii_hexdigit());
    checked(&text.to_lowercase(), is_valid, "write the 64 hex digits that sha256sum prints")
}

fn binary_url(text: &str) -> Result<String, &'static str> {
    let url = url::Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.map(String::from).ok_or("write an http or https URL")
}
