//! Is the legacy etcd one healthy cluster that can take a learner?

use anyhow::Result;
use clients::etcd::{CALL_TIMEOUT, Cluster, Connection, ErrorKind, MemberView, proof};
use planner::handoff::model::{Check, Size, reason};
use planner::text;

use super::{Findings, Subject};

/// The common names with which kubeadm's API server and Cluster API sign in to etcd.
const CLIENT_NAMES: [&str; 2] = ["kube-apiserver-etcd-client", "cluster-api.x-k8s.io"];

pub fn membership(subject: &Subject, findings: &mut Findings) {
    let view = subject.view;
    findings.judges([Check::Quorum, Check::MemberUnhealthy, Check::UnstartedMember, Check::ForeignLearner]);
    if !view.has_quorum {
        let healthy = view.voters().filter(|voter| voter.status.is_ok()).count();
        findings.refuse(
            Check::Quorum,
            format!(
                "etcd has no quorum: {healthy} of {} answer; {}",
                text::count(view.voters().count(), "voter"),
                view.why_no_quorum()
            ),
            "start the missing members; if they are gone for good, `etcd-handoff status` shows how to recover",
        );
    }
    for MemberView { member, status } in &view.members {
        let remove = format!("`etcdctl member remove {}`", member.id);
        let left_by_us = subject.machine.as_ref().is_some_and(|machine| machine.node.owns(member));
        let recorded = subject.record.is_some_and(|record| record.new_node.owns(member));
        if member.is_learner && (recorded || (left_by_us && !member.has_started())) {
            continue;
        }
        let is_under_way = subject.record.is_some_and(|record| record.phase.is_reversible());
        let place = subject.record.and_then(|record| record.group.place_of(member)).filter(|_| is_under_way);
        if let (Some(place), Err(cause)) = (place, status) {
            let fix = format!(
                "bring it back, or take it out with `etcd-handoff abort --machine {}`",
                place.node.name
            );
            findings.refuse(
                Check::MemberUnhealthy,
                format!("the new member {member} does not answer: {cause}"),
                fix,
            );
        } else if !member.has_started() {
            let role = if member.is_learner { "learner" } else { "voter" };
            let observed = format!("the {role} {member} was added, but has never started");
            findings.refuse(
                Check::UnstartedMember,
                observed,
                format!("start it, or remove it with {remove}"),
            );
        } else if member.is_learner {
            let fix =
                format!("promote it with `etcdctl member promote {}`, or remove it with {remove}", member.id);
            findings.refuse(
                Check::ForeignLearner,
                format!("{member} is a learner, and etcd allows only one"),
                fix,
            );
        } else if let Err(cause) = status {
            // `member replace` refuses during a handoff.
            let repair = format!("repair it with `etcd-handoff member replace {}` on its node; ", member.id);
            let repair = if is_under_way { "" } else { &repair };
            let fix = format!(
                "start it, or open its client port to this machine; {repair}or, if it is gone for good, run {remove}"
            );
            findings.refuse(Check::MemberUnhealthy, format!("{member} does not answer: {cause}"), fix);
        } else if view.has_quorum && status.as_ref().is_ok_and(|status| status.leader.is_none()) {
            let observed = format!("{member} has no leader, though the others have");
            findings.refuse(
                Check::MemberUnhealthy,
                observed,
                "open the peer port between it and the other members",
            );
        }
    }
    // During a handoff, the number of voters includes the new members.
    if !subject.is_under_way() {
        findings.judges([Check::MemberCount]);
        findings.add(Size::judge_hook(subject.members, view.voters().count()).err());
    }
    if view.voters().count() == 1 {
        findings.warn(Check::Quorum, reason::SINGLE_VOTER_WARNING);
    }
}

/// The checks that ask the members for more than their status.
pub async fn stores(subject: &Subject<'_>, cluster: &mut Cluster) -> Result<Findings> {
    let (view, mut findings) = (subject.view, Findings::default());
    for (endpoint, answer) in subject.endpoints.iter().zip(cluster.ask(subject.endpoints).await) {
        match answer {
            Ok(status) if status.cluster != view.cluster => findings.refuse(
                Check::ClusterId,
                format!(
                    "{endpoint} is in the etcd cluster {}, and member {} in {}",
                    status.cluster, view.source, view.cluster
                ),
                "give only the endpoints of the cluster that is to move",
            ),
            Ok(status) if status.leader.is_some() && view.member(status.member).is_none() => findings.refuse(
                Check::ClusterId,
                format!(
                    "{endpoint} is member {}, which member {} does not list: there are two clusters with the ID {}",
                    status.member, view.source, view.cluster
                ),
                "one of them was founded on an emptied data directory; repair that member with \
                 `etcd-handoff member replace` on its node",
            ),
            Ok(_) => {}
            Err(error) => findings.warn(Check::ClusterId, format!("an endpoint does not answer: {error}")),
        }
    }
    findings.judges([Check::ClusterId]);
    if !view.has_quorum {
        return Ok(findings);
    }
    findings.judges([Check::Alarm, Check::EtcdAuth, Check::DataEquality]);

    let source = cluster.member(view.source)?;
    findings.refusals.extend(source.alarms().await?.iter().map(reason::alarm));
    authentication(&source, &mut findings).await?;

    let voters = cluster.healthy_voters(view)?;
    if voters.len() > 1 {
        equality(&voters, view.is_large(), &mut findings).await?;
    }
    Ok(findings)
}

async fn equality(voters: &[Connection], is_large: bool, findings: &mut Findings) -> Result<()> {
    if is_large && let Some(revision) = proof::agree_at_an_earlier_compaction(voters).await? {
        tracing::info!(
            "the members' data is equal at a recent compaction, revision {revision}; postkubeadm also compares the writes since"
        );
        findings.verified_revision = Some(revision);
        return Ok(());
    }
    let hashes = proof::compare(voters).await?;
    if hashes.are_equal() {
        findings.verified_revision = Some(hashes.revision);
    } else {
        let fix = "abort any handoff, and replace the member that differs from the others with `etcd-handoff member replace`";
        findings.refuse(Check::DataEquality, format!("the members' data differs. {hashes}"), fix);
    }
    Ok(())
}

/// etcd's users replicate to the new member, where the new clients must be among them.
async fn authentication(etcd: &Connection, findings: &mut Findings) -> Result<()> {
    let users = match etcd.within(CALL_TIMEOUT, etcd.client().user_list()).await {
        Err(error) if error.kind == ErrorKind::Denied => {
            let fix = "give --etcd-cert and --etcd-key with the common name of a user who has the root role";
            findings.refuse(Check::EtcdAuth, format!("etcd's authentication is on: {error}"), fix);
            return Ok(());
        }
        answer => answer?.users().to_vec(),
    };
    if users.is_empty() || !etcd.authentication_is_on().await {
        return Ok(());
    }
    for name in CLIENT_NAMES {
        let exists = users.iter().any(|user| user == name);
        if !exists
            || !etcd
                .within(CALL_TIMEOUT, etcd.client().user_get(name))
                .await?
                .roles()
                .iter()
                .any(|role| role == "root")
        {
            let add =
                if exists { String::new() } else { format!("`etcdctl user add {name} --no-password` and ") };
            findings.refuse(
                Check::EtcdAuth,
                format!("etcd's authentication is on, and has no user {name} with the root role"),
                format!("run {add}`etcdctl user grant-role {name} root`, or `etcdctl auth disable`"),
            );
        }
    }
    Ok(())
}
