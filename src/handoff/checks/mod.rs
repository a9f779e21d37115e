//! The checks before a handoff. They change nothing, and report together.

mod config;
mod credentials;
mod encryption;
mod etcd;
mod findings;
mod kubernetes;
mod node;
mod peers;
mod secrets;
mod subject;

use anyhow::Result;
pub use config::joiner_etcd_version;
pub use findings::Findings;
pub use subject::{Machine, Planned, Subject};

use super::cluster::api::ApiAccess;
use super::cluster::legacy::LegacyCluster;
use super::model::reason;
use crate::etcd::Cluster;
use crate::refusal::Refused;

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
        node::judge(planned.config, machine, subject, &mut findings)?;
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
    let secrets = secrets::sample(&legacy).await?;
    encryption::judge(subject, &legacy, &secrets, &mut findings);
    credentials::judge(subject, &legacy, &secrets, &mut findings).await;
    Ok((findings, Some(legacy)))
}
