//! The checks before a handoff. They change nothing, and report together.

mod config;
mod credentials;
mod encryption;
mod etcd;
mod kubernetes;
mod node;
mod peers;

use std::path::Path;

use anyhow::Result;
pub use config::joiner_etcd_version;

use super::cluster::api::ApiAccess;
use super::cluster::legacy::LegacyCluster;
use super::model::reason;
use super::model::reason::Check;
use super::model::record::{AttemptId, NewNode, Record};
use crate::etcd::{Cluster, Endpoint, View};
use crate::kubeadm::init_config::InitConfig;
use crate::refusal::{Refusal, Refused};
use crate::report::Report;
use crate::version::Version;

/// What is being judged. `check` knows less than `prekubeadm`, and runs fewer checks.
pub struct Subject<'a> {
    pub endpoints: &'a [Endpoint],
    pub view: &'a View,
    pub record: Option<&'a Record>,
    pub etcd_prefix: &'a str,
    pub pki: &'a Path,
    pub planned: Option<Planned<'a>>,
    pub machine: Option<Machine<'a>>,
}

/// The new cluster's kubeadm config.
pub struct Planned<'a> {
    pub config: &'a InitConfig,
    pub etcd_version: Result<Version, String>,
}

/// The first machine, on which the checks run.
pub struct Machine<'a> {
    pub node: &'a NewNode,
    /// An attempt of this machine's that is still under way.
    pub attempt: Option<AttemptId>,
    /// Where a snapshot is still to be saved.
    pub snapshot_directory: Option<&'a Path>,
}

#[derive(Debug, Default)]
pub struct Findings {
    refusals: Vec<Refusal>,
    warnings: Vec<String>,
}

impl Findings {
    fn refuse(&mut self, check: Check, observed: impl Into<String>, fix: impl Into<String>) {
        self.refusals.push(check.refuse(observed, fix));
    }

    pub fn warn(&mut self, warning: impl Into<String>) {
        self.warnings.push(warning.into());
    }

    fn absorb(&mut self, other: Self) {
        self.refusals.extend(other.refusals);
        self.warnings.extend(other.warnings);
    }

    /// Logs the warnings, and fails with every refusal that is not waived.
    pub fn conclude(self, waived: &[Check], report: &Report) -> Result<(), Refused> {
        self.warnings.into_iter().for_each(|warning| report.warn(warning));
        Refused::unless_waived(self.refusals, waived, report)
    }
}

/// Gives the legacy cluster too, unless a refusal says why it could not be read.
pub async fn run(subject: &Subject<'_>, cluster: &mut Cluster) -> Result<(Findings, Option<LegacyCluster>)> {
    let mut findings = Findings::default();
    let attempt = subject.machine.as_ref().and_then(|machine| machine.attempt);
    findings
        .refusals
        .extend(subject.record.filter(|record| Some(record.attempt) != attempt).map(reason::other_handoff));
    etcd::membership(subject, &mut findings);
    if let Some(planned) = &subject.planned {
        config::judge(planned, subject.view, &mut findings);
    }
    if let Some((planned, machine)) = subject.planned.as_ref().zip(subject.machine.as_ref()) {
        node::judge(planned.config, machine, subject.view, &mut findings)?;
    }

    let source = cluster.member(subject.view.source)?;
    let (stores, reach, contents) =
        futures::join!(etcd::stores(subject, cluster), peers::judge(subject), contents(subject, source));
    let (contents, legacy) = contents?;
    [stores?, reach, contents].into_iter().for_each(|more| findings.absorb(more));
    Ok((findings, legacy))
}

async fn contents(
    subject: &Subject<'_>,
    etcd: crate::etcd::Connection,
) -> Result<(Findings, Option<LegacyCluster>)> {
    let mut findings = Findings::default();
    if !subject.view.has_quorum {
        return Ok((findings, None));
    }
    let legacy = match LegacyCluster::read(
        etcd,
        subject.etcd_prefix,
        ApiAccess::find(subject.pki).ok().as_ref(),
    )
    .await
    {
        Ok(legacy) => legacy,
        Err(error) => return Ok((Findings { refusals: error.downcast::<Refused>()?.0, ..findings }, None)),
    };
    if !legacy.exists {
        kubernetes::explain_absence(&legacy, &mut findings).await?;
        return Ok((findings, Some(legacy)));
    }
    kubernetes::judge(subject, &legacy, &mut findings).await;
    let secrets = encryption::sample_secrets(&legacy).await?;
    encryption::judge(subject, &legacy, &secrets, &mut findings);
    credentials::judge(subject, &legacy, &secrets, &mut findings).await;
    Ok((findings, Some(legacy)))
}
