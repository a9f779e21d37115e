//! The flags that send a command through the management cluster.

use anyhow::Result;
use clients::kube::KubeconfigFlags;

use crate::capi::gate::management::Management;
use crate::capi::{ClusterName, parse_namespace};
use crate::ssh::SshFlags;

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "From the management cluster")]
#[command(mut_arg("legacy", |it| it.conflicts_with_all(["cluster", "endpoints"]).help(LEGACY_HELP)))]
pub struct Target {
    /// The Cluster whose move is meant. No access to a node is needed
    #[arg(long, value_name = "NAME", conflicts_with = "endpoints")]
    pub cluster: Option<ClusterName>,
    /// The Cluster's namespace [default: the context's]
    #[arg(short, long, value_parser = parse_namespace)]
    pub namespace: Option<String>,
    #[command(flatten)]
    pub kubeconfig: KubeconfigFlags,
    #[command(flatten)]
    pub ssh: SshFlags,
}

const LEGACY_HELP: &str =
    "In place of --cluster, after `migrate --to`: a legacy control plane, as ssh takes it";

impl Target {
    /// The flags with which a later command finds the same Cluster.
    pub fn flags_for(
        management: &Management,
        KubeconfigFlags { kubeconfig, context }: &KubeconfigFlags,
    ) -> String {
        let is_elsewhere = management.namespace != management.client.0.access().namespace;
        let flags = [
            ("--cluster", Some(management.name.to_string())),
            ("-n", is_elsewhere.then(|| management.namespace.clone())),
            ("--kubeconfig", kubeconfig.as_ref().map(|path| path.display().to_string())),
            ("--context", context.clone()),
        ];
        let given = flags.iter().filter_map(|(flag, value)| Some([*flag, value.as_deref()?]));
        shlex::try_join(given.flatten()).unwrap_or_default()
    }

    pub fn is_remote(&self) -> bool {
        self.cluster.is_some() || !self.ssh.legacy.is_empty()
    }

    pub(super) async fn connect(&self, name: &ClusterName) -> Result<Management> {
        Management::of(&self.kubeconfig, name, self.namespace.as_deref()).await
    }
}
