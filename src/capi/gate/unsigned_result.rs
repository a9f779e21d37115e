//! Asks etcd, or else a machine, whether a result without a signature is true.

use std::time::{Duration, Instant};

use anyhow::Result;
use time::OffsetDateTime;

use super::adopted::Adopted;
use super::management::Management;
use super::sight::{Sight, moment};
use crate::capi::seat::survey::{Depth, Surveyor};
use crate::handoff::cluster::store;
use crate::handoff::cluster::unsigned_result::is_confirmed;
use crate::handoff::model::record::Phase;
use crate::handoff::model::result::HandoffResult;

/// A firewall may drop every attempt to reach etcd.
const ASK_EVERY: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// By the record of the handoff that began then.
    Confirmed(Option<OffsetDateTime>),
    Refuted,
    Unknown,
}

pub struct Inquiry<'a> {
    surveyor: Surveyor<'a>,
    last: Option<(HandoffResult, Instant, Verdict)>,
}

impl<'a> Inquiry<'a> {
    pub fn new(management: &'a Management) -> Self {
        Self { surveyor: Surveyor::new(management), last: None }
    }

    pub async fn verdict(&mut self, claimed: &HandoffResult, sight: &Sight, adopted: &Adopted) -> Verdict {
        if sight.bulletin().is_some_and(|signed| signed.phase.is_reversible()) {
            return Verdict::Refuted;
        }
        if let Some((result, at, verdict)) = &self.last
            && result == claimed
            && at.elapsed() < ASK_EVERY
        {
            return *verdict;
        }
        let verdict = match self.by_the_record(claimed, sight).await {
            Ok(verdict) => verdict,
            Err(_) if sight.objects.gate().is_none() => Verdict::Unknown,
            // The machines take requests only until the handoff is complete.
            Err(_) => match self.surveyor.ask(adopted, Depth::Brief).await {
                Ok(survey) if survey.phase != Some(Phase::Complete) => Verdict::Refuted,
                _ => Verdict::Unknown,
            },
        };
        self.last = Some((claimed.clone(), Instant::now(), verdict));
        verdict
    }

    async fn by_the_record(&self, claimed: &HandoffResult, sight: &Sight) -> Result<Verdict> {
        let (view, cluster) = self.surveyor.view(&sight.objects).await?;
        let (stored, annex) = store::read_with_annex(&cluster.member(view.source)?).await?;
        Ok(match stored.record {
            Some((record, _)) if is_confirmed(claimed, &record, annex.group.as_ref()) => {
                Verdict::Confirmed(moment(&record.started_at))
            }
            _ => Verdict::Refuted,
        })
    }
}
