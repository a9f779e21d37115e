//! The summary that `abort` prints: what still differs from the cluster before the handoff.

use std::net::SocketAddr;
use std::time::Duration;

use clients::etcd::Member;
use clients::network;
use clients::progress::poll_while;
use futures::future::join_all;
use planner::handoff::model::{Check, EtcdState, Phase, Record, Sides};
use planner::handoff::plan::start::HOW_TO_REOPEN;
use planner::recover::advice::REJOIN;
use planner::text;

use crate::handoff::cluster::kubeadm_objects::{KubeadmChanges, Undo};
use crate::handoff::engine::Run;
use crate::migrate::new_hosts;

/// The time that a kubelet needs to start an API server whose manifest has just come back.
const API_SERVER_STARTS: Duration = Duration::from_secs(15);
const POLL_EVERY: Duration = Duration::from_millis(100);

/// What the summary needs, read beforehand because the abort deletes it, perhaps from another machine.
pub struct Before {
    pub record: Record,
    has_baseline: bool,
    undo: Option<Undo>,
}

impl Before {
    pub async fn note(run: &Run<'_>) -> Option<Self> {
        let (record, etcd) = run.record().zip(run.etcd())?;
        let baseline = etcd.keys.found_by_this_attempt();
        let kubeadm_changes =
            async { KubeadmChanges::read(&run.host.objects(etcd, record)?, record, baseline).await };
        Some(Self {
            record: record.clone(),
            has_baseline: baseline.is_some(),
            undo: kubeadm_changes.await.ok().map(KubeadmChanges::undo),
        })
    }

    async fn differences(&self, now: &EtcdState) -> Vec<String> {
        let (record, mut lines) = (&self.record, Vec::new());
        let gone: Vec<_> = Sides { record, view: &now.view }.missing().collect();
        if !gone.is_empty() {
            let names = text::list(gone.iter().map(|member| &member.name));
            lines.push(format!("etcd is without {names}: run {REJOIN} on each."));
        }
        lines.extend(stopped_api_servers(record, &gone).await);
        if let Some(Undo { replaced, edited, .. }) = &self.undo {
            // Before the first proof, the changes are kubeadm's own.
            let may_be_edits = replaced.iter().filter(|it| it.is_an_edit || record.phase != Phase::Joining);
            lines.extend(may_be_edits.map(ToString::to_string));
            lines.extend((!edited.is_empty()).then(|| format!("Your edits to {} stay.", text::list(edited))));
        }
        if !self.has_baseline {
            lines.push("An earlier release began this handoff, so any role or binding that kubeadm init created stays.".into());
        }
        lines
    }
}

/// Prints the summary, once `run` has seen the handoff end.
pub async fn show(before: Option<Before>, run: &Run<'_>, advice: &str) {
    let (report, now) = (run.host.report, run.etcd());
    let mut stays = match before.zip(now) {
        Some((before, now)) => before.differences(now).await,
        None => Vec::new(),
    };
    if run.options.waived.has(Check::LegacyApiServer) {
        let warning =
            "unless a legacy API server answered, what kubeadm init wrote to the cluster is not undone";
        report.warn(warning);
        stays.push(format!("Check the ConfigMap kubeadm-config: {warning}."));
    }
    let state = if stays.is_empty() { ": the legacy cluster is as it was found" } else { "" };
    // `abort --legacy` resets named hosts, and opens admission.
    let is_managed = !new_hosts::are_named();
    report.say(format!("Aborted{state}. {}", if is_managed { advice } else { "" }).trim_end());
    if is_managed && now.and_then(|now| now.keys.closed()).is_some_and(|it| it.aborted_attempt.is_some()) {
        stays.push(format!("No other machine may begin a handoff. To try again, {HOW_TO_REOPEN}."));
    }
    stays.push("The snapshots that were saved stay on their machines. They hold every Secret.".into());
    stays.iter().for_each(|line| report.say(format_args!("  - {line}")));
    report.set("remains", stays);
}

/// Names the legacy API servers that stay down: those retired by hand, or whose agent has died. A node whose
/// member is `gone` is left out, since it must not come back.
async fn stopped_api_servers(record: &Record, gone: &[&Member]) -> Option<String> {
    let legacy = &record.legacy;
    let may_return = |address: &&SocketAddr| {
        let mut nodes = legacy.nodes.iter().filter(|node| node.addresses.contains(&address.ip()));
        !nodes.any(|node| gone.iter().any(|member| node.hosts(member)))
    };
    let name_if_stopped = async |address: &SocketAddr| {
        let is_closed = || async { network::knock(*address).await.is_err() };
        (!poll_while(API_SERVER_STARTS, POLL_EVERY, is_closed).await).then(|| legacy.node_at(*address))
    };
    let names = join_all(legacy.api_servers.iter().filter(may_return).map(name_if_stopped)).await;
    let stopped: Vec<_> = names.into_iter().flatten().collect();
    let advice = "If it was retired, run `etcd-handoff retire --undo` there.";
    (!stopped.is_empty()).then(|| format!("No API server listens on {}. {advice}", text::list(stopped)))
}
