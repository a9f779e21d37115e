//! Asks etcd, or else a machine, whether a result without a signature is true.

use std::time::{Duration, Instant};

use planner::gate::Observation;
use planner::gate::plan::unsigned_result::Evidence;
use planner::handoff::model::{HandoffResult, Phase};

use super::management::Management;
use super::workload::WorkloadCluster;
use crate::capi::remote::etcd_status::{self, Depth};
use crate::handoff::cluster::published;

/// A firewall may drop every attempt to reach etcd.
const ASK_EVERY: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct EvidenceReader {
    last: Option<(HandoffResult, Instant, Evidence)>,
}

impl EvidenceReader {
    pub async fn about(
        &mut self,
        claimed: &HandoffResult,
        seen: &Observation,
        management: &Management,
        workload: &WorkloadCluster,
    ) -> Evidence {
        if seen.under_way().is_some_and(|signed| signed.phase.is_reversible()) {
            return Evidence::Refuted;
        }
        if let Some((.., evidence)) =
            self.last.as_ref().filter(|(it, at, _)| it == claimed && at.elapsed() < ASK_EVERY)
        {
            return *evidence;
        }
        let record = async {
            let (view, cluster) = etcd_status::view(management, &seen.objects).await?;
            published::record_that_confirms(claimed, &cluster.member(view.source)?).await
        };
        let evidence = match record.await {
            Ok(record) => {
                record.map_or(Evidence::Refuted, |it| Evidence::Confirmed(it.started_at.parse().ok()))
            }
            Err(_) if seen.objects.gate().is_none() => Evidence::Unknown,
            // The machines take requests only until the handoff is complete.
            Err(_) => match etcd_status::ask_a_machine(workload, Depth::Brief).await {
                Ok(status) if status.phase != Some(Phase::Complete) => Evidence::Refuted,
                _ => Evidence::Unknown,
            },
        };
        self.last = Some((claimed.clone(), Instant::now(), evidence));
        evidence
    }
}
