//! `generate secrets`, `generate template`, `generate job` and `open-gate`.

use anyhow::Result;
use clap::Subcommand;

use crate::capi::{gate, job, secrets, template};
use crate::output::report::{Outcome, Report};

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
    Secrets(secrets::Options),
    /// On a legacy control plane: print a Cluster and a KubeadmControlPlane that keep this cluster's settings and run the hooks
    #[command(after_help = "Example:\n  etcd-handoff generate template prod --from provider.yaml >prod.yaml")]
    Template(Box<template::Options>),
    /// Anywhere: print a Job, and the least rights for it, that runs `open-gate --wait` in the management cluster
    #[command(
        after_help = "Example:\n  etcd-handoff generate job prod --from prod.yaml --image IMAGE --delete-legacy-nodes"
    )]
    Job(job::Options),
}

impl Command {
    pub async fn run(self, report: &Report) -> Result<Outcome> {
        match self {
            Self::Generate(Generate::Secrets(options)) => secrets::run(&options, report).await,
            Self::Generate(Generate::Template(options)) => template::run(&options, report).await,
            Self::Generate(Generate::Job(options)) => job::run(&options, report),
            Self::OpenGate(options) => gate::run(&options, report).await,
        }
    }
}
