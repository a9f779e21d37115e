//! The flags of `open-gate`.

use std::time::Duration;

use anyhow::{Result, ensure};
use clients::kube::KubeconfigFlags;
use planner::gate::Reason;
use planner::gate::plan::{Action, Goal};

use crate::capi::{ClusterName, parse_namespace};
use crate::output::report::UsageError;

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("deletes_machines").args(["retry", "give_up"]))]
pub struct Options {
    /// The Cluster's name
    pub name: ClusterName,
    /// The Cluster's namespace [default: the context's]
    #[arg(short, long, value_parser = parse_namespace)]
    pub namespace: Option<String>,
    /// Protect the first Machine, create its twins, wait for the handoff, open the gate, and follow the control plane to full size
    #[arg(long)]
    pub wait: bool,
    /// How long --wait, each Node's eviction, and a deletion by --retry or --give-up may take
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    /// After a refusal or an abort: delete the Machines that etcd does not need, so that new ones try again
    #[arg(long)]
    retry: bool,
    /// After a refusal or an abort: delete the Cluster, its Machines and its Secrets, unless etcd needs any
    #[arg(long, conflicts_with_all = ["wait", "delete_legacy_nodes", "drain_legacy_workers"])]
    give_up: bool,
    /// With --retry or --give-up: the legacy etcd's endpoints as seen from here [default: those in the prekubeadm hook]
    #[arg(long, value_name = "ENDPOINTS", requires = "deletes_machines")]
    pub etcd_endpoints: Vec<String>,
    /// Go on despite this refusal. Can be repeated
    #[arg(long, value_name = "NAME")]
    pub skip_check: Vec<Waiver>,
    #[command(flatten)]
    drains: DrainFlags,
    /// In the pod of this Job from `generate job`: get rights by name, and give them all up at the end
    #[arg(long, value_name = "NAME", requires = "wait")]
    pub job: Option<String>,
    /// The command for which this runs tells of the handoff itself.
    #[arg(skip)]
    pub(super) is_beside_a_command: bool,
    /// Change nothing; say what would be done, and prove that the cluster can be reached
    #[arg(long, conflicts_with = "wait")]
    pub dry_run: bool,
    #[command(flatten)]
    pub kubeconfig: KubeconfigFlags,
}

#[derive(Debug, Default, clap::Args)]
#[group(id = "drains")]
pub struct DrainFlags {
    /// At full size: cordon, drain and delete the legacy control planes' Nodes
    #[arg(long)]
    pub delete_legacy_nodes: bool,
    /// At full size: drain and delete the legacy workers' Nodes, one at a time, while a new worker is Ready
    #[arg(long)]
    pub drain_legacy_workers: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Waiver {
    /// With --retry or --give-up, once `status` on a legacy node lists the members and no handoff
    MembershipUnknown,
    /// Drain a Node although a pod can run nowhere else, or loses its data
    StrandedPod,
    /// Trust an earlier release's result, once `status` on a new machine shows the phase complete
    UnsignedResult,
}

impl Options {
    /// `--wait`, or else `--retry`, and no other flag.
    pub(super) fn plain(name: ClusterName, wait: bool, timeout: Duration) -> Self {
        let (namespace, give_up, etcd_endpoints, skip_check, drains, job, dry_run, kubeconfig) =
            Default::default();
        Self {
            name,
            namespace,
            wait,
            timeout,
            retry: !wait,
            give_up,
            etcd_endpoints,
            skip_check,
            drains,
            job,
            is_beside_a_command: true,
            dry_run,
            kubeconfig,
        }
    }

    pub fn goal(&self) -> Result<Goal> {
        let goal = Goal {
            action: match (self.retry, self.give_up) {
                (true, _) => Action::Retry,
                (_, true) => Action::GiveUp,
                _ => Action::Open,
            },
            wait: self.wait,
            drain_control_planes: self.drains.delete_legacy_nodes,
            drain_workers: self.drains.drain_legacy_workers,
            may_strand: self.skip_check.contains(&Waiver::StrandedPod),
            without_etcd: self.skip_check.contains(&Waiver::MembershipUnknown),
        };
        let needs =
            |check: Reason, flags| UsageError(format!("--skip-check {} needs {flags}", <&str>::from(check)));
        ensure!(
            !goal.without_etcd || goal.action != Action::Open,
            needs(Reason::MembershipUnknown, "--retry or --give-up")
        );
        ensure!(
            !goal.may_strand || goal.drain_control_planes || goal.drain_workers,
            needs(Reason::StrandedPod, "--delete-legacy-nodes or --drain-legacy-workers")
        );
        Ok(goal)
    }
}
