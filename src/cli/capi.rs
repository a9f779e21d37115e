//! `generate secrets`, `generate template`, `generate job` and `open-gate`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::PossibleValue;
use clap::{Args, Subcommand};

use crate::capi::template::{Download, EndpointChoice};
use crate::capi::{ApiVersion, ClusterName, gate, job, parse_namespace, secrets, template};
use crate::etcd::CredentialFlags;
use crate::handoff::commands::flags::SkipChecks;
use crate::handoff::model::size::Size;
use crate::kube::KubeconfigFlags;
use crate::report::{Outcome, Report, UsageError};

const MEMBERSHIP_UNKNOWN: &str = "membership-unknown";
const UNSIGNED_RESULT: &str = "unsigned-result";
const STRANDED_POD: &str = "stranded-pod";

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Print the Cluster API objects for this cluster, or a Job that runs open-gate
    #[command(subcommand)]
    Generate(Generate),
    /// Against the management cluster: let KubeadmControlPlane in once the handoff is complete
    #[command(
        after_help = "Examples:\n  etcd-handoff open-gate prod --wait --delete-legacy-nodes\n  etcd-handoff open-gate prod --retry"
    )]
    OpenGate(OpenGate),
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
    Job(Job),
}

#[derive(Debug, Args)]
pub struct Job {
    /// The Cluster's name
    name: ClusterName,
    /// The Cluster's namespace, where the Job runs [default: as in --from, else none is written]
    #[arg(short, long, value_parser = parse_namespace)]
    namespace: Option<String>,
    /// An image built from image/job.Dockerfile [default: etcd-handoff/job, which is never pulled]
    #[arg(long, value_parser = image)]
    image: Option<String>,
    /// The output of `generate template`, to narrow the rights to; - reads standard input
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// Without --from: how the provider's kinds begin, such as VSphere or Metal3 [default: the common providers]
    #[arg(long, value_name = "PREFIX", conflicts_with = "from", value_parser = kind_prefix)]
    infrastructure: Option<String>,
    /// Give the Job rights in the whole namespace, and no admission policy: for a Cluster that has its namespace to itself
    #[arg(long)]
    whole_namespace: bool,
    #[command(flatten)]
    legacy_nodes: LegacyNodeFlags,
    /// Passed on to open-gate: drain a Node although a pod can run nowhere else
    #[arg(long, value_name = "NAME", requires = "drains", value_parser = [STRANDED_POD])]
    skip_check: Option<String>,
}

#[derive(Debug, Args)]
#[group(id = "drains")]
struct LegacyNodeFlags {
    /// At full size: cordon, drain and delete the legacy control planes' Nodes
    #[arg(long)]
    delete_legacy_nodes: bool,
    /// At full size: drain and delete the legacy workers' Nodes, one at a time, while a new worker is Ready
    #[arg(long)]
    drain_legacy_workers: bool,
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
    #[arg(long, value_name = "PREFIX", conflicts_with = "from", value_parser = kind_prefix)]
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

#[derive(Debug, Args)]
#[command(group = clap::ArgGroup::new("deletes_machines").args(["retry", "give_up"]))]
pub struct OpenGate {
    /// The Cluster's name
    name: ClusterName,
    /// The Cluster's namespace [default: the context's]
    #[arg(short, long, value_parser = parse_namespace)]
    namespace: Option<String>,
    /// Protect the first Machine, create its twins, wait for the handoff, open the gate, and follow the control plane to full size
    #[arg(long)]
    wait: bool,
    /// How long --wait, each Node's eviction, and a deletion by --retry or --give-up may take
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// After a refusal or an abort: delete the Machines that etcd does not need, so that new ones try again
    #[arg(long)]
    retry: bool,
    /// After a refusal or an abort: delete the Cluster, its Machines and its Secrets, unless etcd needs any
    #[arg(long, conflicts_with_all = ["wait", "delete_legacy_nodes", "drain_legacy_workers"])]
    give_up: bool,
    /// With --retry or --give-up: the legacy etcd's endpoints as seen from here [default: those in the prekubeadm hook]
    #[arg(long, value_name = "ENDPOINTS", requires = "deletes_machines")]
    etcd_endpoints: Vec<String>,
    /// Go on despite this refusal. Can be repeated
    #[arg(long, value_name = "NAME", value_parser = [
        PossibleValue::new(MEMBERSHIP_UNKNOWN)
            .help("With --retry or --give-up, once `status` on a legacy node lists the members and no handoff"),
        PossibleValue::new(STRANDED_POD).help("Drain a Node although a pod can run nowhere else, or loses its data"),
        PossibleValue::new(UNSIGNED_RESULT)
            .help("Trust an earlier release's result, once `status` on a new machine shows the phase complete"),
    ])]
    skip_check: Vec<String>,
    #[command(flatten)]
    legacy_nodes: LegacyNodeFlags,
    /// In the pod of this Job from `generate job`: get rights by name, and give them all up at the end
    #[arg(long, value_name = "NAME", requires = "wait")]
    job: Option<String>,
    /// Change nothing; say what would be done, and prove that the cluster can be reached
    #[arg(long, conflicts_with = "wait")]
    dry_run: bool,
    #[command(flatten)]
    kubeconfig: KubeconfigFlags,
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
            Self::Generate(Generate::Job(Job {
                name,
                namespace,
                image,
                from,
                infrastructure,
                whole_namespace,
                legacy_nodes,
                skip_check,
            })) => {
                let flags = [
                    legacy_nodes.delete_legacy_nodes.then_some("--delete-legacy-nodes"),
                    legacy_nodes.drain_legacy_workers.then_some("--drain-legacy-workers"),
                    skip_check.map(|_| "--skip-check=stranded-pod"),
                ];
                let flags = flags.into_iter().flatten().collect();
                job::run(
                    &job::Options { name, namespace, image, from, infrastructure, whole_namespace, flags },
                    report,
                )
            }
            Self::OpenGate(flags) => gate::run(&flags.into_options()?, report).await,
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

impl OpenGate {
    fn into_options(self) -> Result<gate::Options> {
        let skips = |check: &str| self.skip_check.iter().any(|name| name == check);
        let retry =
            gate::Retry { etcd_endpoints: self.etcd_endpoints, without_etcd: skips(MEMBERSHIP_UNKNOWN) };
        let drain = gate::Draining {
            control_planes: self.legacy_nodes.delete_legacy_nodes,
            workers: self.legacy_nodes.drain_legacy_workers,
            may_strand: skips(STRANDED_POD),
        };
        for (check, applies, flags) in [
            (MEMBERSHIP_UNKNOWN, self.retry || self.give_up, "--retry or --give-up"),
            (STRANDED_POD, drain.is_asked_for(), "--delete-legacy-nodes or --drain-legacy-workers"),
        ] {
            ensure!(applies || !skips(check), UsageError(format!("--skip-check {check} needs {flags}")));
        }
        Ok(gate::Options {
            trusts_unsigned_result: skips(UNSIGNED_RESULT),
            name: self.name,
            namespace: self.namespace,
            kubeconfig: self.kubeconfig,
            wait: self.wait,
            timeout: self.timeout,
            give_up: self.give_up.then(|| retry.clone()),
            retry: self.retry.then_some(retry),
            drain,
            dry_run: self.dry_run,
            job: self.job,
        })
    }
}

fn checked(text: &str, is_valid: bool, form: &'static str) -> Result<String, &'static str> {
    if is_valid { Ok(text.into()) } else { Err(form) }
}

fn kind_prefix(text: &str) -> Result<String, &'static str> {
    let is_valid =
        text.starts_with(|c: char| c.is_ascii_uppercase()) && text.chars().all(|c| c.is_ascii_alphanumeric());
    checked(text, is_valid, "write the kind of the provider's cluster without \"Cluster\", such as VSphere")
}

fn image(text: &str) -> Result<String, &'static str> {
    let is_valid =
        !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c));
    checked(
        text,
        is_valid && !text.contains("://"),
        "write a reference such as registry.example/etcd-handoff:0.1.0",
    )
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
