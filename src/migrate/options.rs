//! The flags of `migrate`.

use std::path::PathBuf;
use std::time::Duration;

use clients::kube::KubeconfigFlags;

use crate::capi::template::Choices;
use crate::capi::{ClusterName, parse_namespace};
use crate::output::consent::ConsentFlags;
use crate::ssh::{Destination, SshFlags};

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("new_side").args(["from", "to"]).required(true))]
#[command(mut_arg("legacy", |it| it.required(true)))]
#[command(mut_arg("endpoint", |it| it.help(ENDPOINT_HELP)))]
pub struct Options {
    /// The cluster's name
    pub name: ClusterName,
    /// Output of `clusterctl generate cluster`; - reads standard input
    #[arg(long, value_name = "FILE")]
    pub from: Option<PathBuf>,
    /// If the Cluster in --from has a topology: its ClusterClass and that class's templates
    #[arg(long, value_name = "FILE", requires = "from")]
    pub class: Option<PathBuf>,
    /// The Cluster's namespace [default: as in --from, else the context's]
    #[arg(short, long, value_parser = parse_namespace)]
    pub namespace: Option<String>,
    /// Stop once the Secrets exist and the nodes are armed, so that Argo CD or Flux can apply NAME.yaml
    #[arg(long)]
    pub no_apply: bool,
    /// In place of --from: the new control planes, each with kubeadm, a kubelet and a container runtime
    #[arg(long, value_name = "[USER@]HOST", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["namespace", "no_apply", "members", "binary_url", "kubeconfig", "context"])]
    pub to: Vec<Destination>,
    /// With --to: fields for each host's InitConfiguration, such as nodeRegistration.criSocket
    #[arg(long, value_name = "FILE", conflicts_with = "from")]
    pub init_config: Option<PathBuf>,
    /// The etcd CA's key, as a file here [default: the one on a control plane or an etcd host]
    #[arg(long, value_name = "FILE")]
    pub etcd_ca_key: Option<PathBuf>,
    #[command(flatten)]
    pub choices: Choices,
    /// How long to wait for the hold
    #[arg(long, value_name = "DURATION", default_value = "2h", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    #[command(flatten)]
    pub consent: ConsentFlags,
    #[command(flatten)]
    pub ssh: SshFlags,
    #[command(flatten)]
    pub kubeconfig: KubeconfigFlags,
}

const ENDPOINT_HELP: &str = "The control-plane endpoint. A cluster that has no shared one gets this HOST:PORT \
    [default: the one in --from, else legacy; needed if the provider would create one]";
