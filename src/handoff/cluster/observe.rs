//! Observes etcd: its members, its alarms and the handoff's keys.

use std::time::Instant;

use anyhow::Result;
use clients::etcd::membership::{self, CommitHistory};
use clients::etcd::{self, Cluster, Unreachable, View};
use planner::handoff::model::{EtcdState, NoQuorum};

use super::store;

/// An etcd that does not answer yields `NoQuorum`, not an error, since the planner must see that.
pub async fn at_etcd(
    cluster: &mut Cluster,
    history: &mut CommitHistory,
) -> Result<Result<EtcdState, NoQuorum>> {
    let observation = async {
        let mut view = cluster.view().await?;
        if !view.has_quorum {
            return Ok(Err(NoQuorum { cause: view.why_no_quorum(), view: Some(view) }));
        }
        membership::believe_the_quorum(&mut view);
        with_view(view, cluster, history).await.map(Ok)
    };
    match observation.await {
        Err(error) if error.is::<Unreachable>() || error.is::<etcd::Error>() => {
            Ok(Err(NoQuorum { cause: error.to_string(), view: None }))
        }
        other => other,
    }
}

/// Completes an observation from a view that a quorum has confirmed.
pub async fn with_view(view: View, cluster: &Cluster, history: &mut CommitHistory) -> Result<EtcdState> {
    let source = cluster.member(view.source)?;
    let keys = store::read(&source).await?;
    // Listing the alarms goes through raft, so it is done only if a status shows one.
    let alarmed = view.statuses().flat_map(|status| &status.errors).any(|error| error.contains("alarm"));
    let alarms = if alarmed { source.alarms().await? } else { Vec::new() };
    let catch_up_index = history.catch_up_index(&view, Instant::now());
    Ok(EtcdState { view, catch_up_index, alarms, keys })
}
