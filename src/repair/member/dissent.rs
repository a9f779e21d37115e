//! Finds out whether a member that looks healthy disagrees with the rest.
//!
//! kubeadm's first node founds a cluster of its own when its data is lost, under the same IDs. It
//! can then follow the real leader and report no fault, while it serves other data.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::etcd::{Cluster, MemberId, View, proof};
use crate::text;

/// Completes "the member ...". `None` if it agrees, or if it cannot be told who is right.
pub async fn of(id: MemberId, cluster: &Cluster, view: &View) -> Result<Option<String>> {
    if !view.has_quorum
        || id == view.source
        || !view.member(id).is_some_and(|view| view.is_healthy() && !view.member.is_learner)
    {
        return Ok(None);
    }
    let (member, revision) = (cluster.member(id)?, cluster.member(view.source)?.current_revision().await?);
    let own_revision = member.current_revision().await;
    let known: BTreeSet<_> = member.members().await?.iter().map(|member| member.id).collect();
    match own_revision {
        Err(error) => return Ok(Some(format!("serves no reads ({error})"))),
        Ok(own) if own < revision => {
            return Ok(Some(format!("is at revision {own}, and the others at {revision}")));
        }
        Ok(_) if known != view.members.iter().map(|view| view.member.id).collect() => {
            return Ok(Some(format!("has another member list ({})", text::list(known))));
        }
        Ok(_) => {}
    }
    let healthy = view.voters().filter(|view| view.is_healthy());
    let hashes =
        proof::compare(&healthy.map(|view| cluster.member(view.member.id)).collect::<Result<Vec<_>>>()?)
            .await?;
    let others: Vec<_> =
        hashes.by_member.iter().filter(|(member, _)| *member != id).map(|(_, hash)| hash).collect();
    let is_outvoted =
        others.len() >= 2 && others.iter().all(|hash| *hash == others[0]) && !hashes.are_equal();
    Ok(is_outvoted.then(|| format!("holds other data than the rest ({hashes})")))
}
