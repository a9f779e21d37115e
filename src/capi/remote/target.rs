//! The flags that send a command through the management cluster.

use anyhow::Result;
use clients::kube::KubeconfigFlags;

use crate::capi::gate::management::Management;
use crate::capi::{ClusterName, parse_namespace};

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "From the management cluster")]
pub struct Target {
    /// The Cluster whose move is meant. No access to a node is needed
    #[arg(long, value_name = "NAME", conflicts_with = "endpoints")]
    pub cluster: Option<ClusterName>,
    /// The Cluster's namespace [default: the context's]
    #[arg(short, long, value_parser = parse_namespace)]
    pub namespace: Option<String>,
    #[command(flatten)]
    pub kubeconfig: KubeconfigFlags,
}

impl Target {
    pub(super) async fn connect(&self, name: &ClusterName) -> Result<Management> {
        Management::of(&self.kubeconfig, name, self.namespace.as_deref()).await
    }
}
