//! The refusals of `recover`.

use super::advice::{self, REJOIN, STOP};
use super::survey::newest;
use super::{Activity, Journal, Peer, Stage, Survey};
use crate::refusal::{Reason, Refusal};
use crate::text;
use crate::version::Version;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, clap::ValueEnum, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum RecoverReason {
    Alarm,
    ApiServerReady,
    DiskSpace,
    Learner,
    MemberNeeded,
    NewerData,
    #[value(skip)]
    HandedOff,
    #[value(skip)]
    HasQuorum,
    #[value(skip)]
    MemberRunning,
    #[value(skip)]
    NoData,
    #[value(skip)]
    NoEtcdutl,
    #[value(skip)]
    NoQuorum,
    #[value(skip)]
    NotConfirmed,
    #[value(skip)]
    OtherRecovery,
    #[value(skip)]
    VoterUnnamed,
}

impl Reason for RecoverReason {}

/// What the operator has asked for.
#[derive(Debug, Clone, Copy)]
pub struct Request<'a> {
    pub lost: &'a [String],
    pub from_snapshot: bool,
    pub is_confirmed: bool,
}

/// Asked by every run that has yet to start the new cluster, since a lost member may have come back.
pub fn before_founding(survey: &Survey, request: Request) -> Vec<Refusal> {
    if let Some(refusal) = has_quorum(survey) {
        return vec![refusal];
    }
    let of_own_data = [no_data(survey), learner(survey), corrupt(survey), newer_data(survey)];
    let of_own_data = of_own_data.into_iter().filter(|_| !request.from_snapshot);
    let of_others =
        [api_server_ready(survey), unnamed(survey, request), running(survey), unconfirmed(survey, request)];
    of_own_data.chain(of_others).flatten().collect()
}

/// The words of `--lost` that mean no other member. They may mean one that was removed earlier.
pub fn unknown_names<'a>(survey: &Survey, request: Request<'a>) -> Vec<&'a String> {
    request.lost.iter().filter(|word| !survey.others.iter().any(|peer| peer.member.goes_by(word))).collect()
}

/// For `--stop`. A stopped member cannot be compared with the others any more.
pub fn before_stopping(survey: &Survey) -> Vec<Refusal> {
    if matches!(survey.own, Some(Peer { activity: Activity::HasQuorum(_), .. })) {
        let observed = "this host's member has a quorum";
        let fix = format!("leave it running; if another host has been recovered, run {REJOIN}");
        return vec![Refusal::new(RecoverReason::MemberNeeded, observed, fix)];
    }
    let running: Vec<_> = survey.other_voters().filter(|peer| peer.runs()).collect();
    let Some((own, data)) = survey.own.as_ref().zip(survey.data).filter(|(own, _)| !own.member.is_learner)
    else {
        return Vec::new();
    };
    let is_newest =
        !running.is_empty() && running.iter().all(|peer| peer.last().is_some_and(|it| it < data.last));
    Vec::from_iter(is_newest.then(|| {
        Refusal::new(
            RecoverReason::NewerData,
            format!(
                "this member's log, up to {}, is newer than that of {}",
                data.last,
                survey.names(running)
            ),
            format!("stop the others instead, and run this here: {}", advice::command(survey, Some(own))),
        )
    }))
}

/// For `--undo`. The old member must not start beside a cluster that has succeeded its own.
pub fn before_undoing(survey: &Survey, journal: Option<&Journal>) -> Vec<Refusal> {
    if journal.is_some_and(|journal| journal.stage > Stage::Rebuilt) {
        let fix = format!("finish the recovery, by running it again; or join another cluster, with {REJOIN}");
        return vec![Refusal::new(RecoverReason::OtherRecovery, "the old data has been set aside", fix)];
    }
    let is_another_cluster = |peer: &&Peer| matches!(peer.activity, Activity::HasQuorum(id) if survey.data.is_none_or(|data| data.cluster != id));
    let successor =
        survey.others.iter().find(is_another_cluster).map(|peer| in_another_cluster(survey, peer));
    let removed = survey.data.is_some_and(|data| data.is_removed).then(|| {
        Refusal::new(
            RecoverReason::NoData,
            "this host's member has been removed from etcd",
            "leave it stopped",
        )
    });
    successor.or(removed).or_else(|| no_data(survey)).into_iter().collect()
}

fn has_quorum(survey: &Survey) -> Option<Refusal> {
    let (peer, cluster) = survey.peers().find_map(|peer| match peer.activity {
        Activity::HasQuorum(cluster) => Some((peer, cluster)),
        _ => None,
    })?;
    if survey.data.is_some_and(|data| data.cluster != cluster) {
        return Some(in_another_cluster(survey, peer));
    }
    Some(Refusal::new(
        RecoverReason::HasQuorum,
        format!("etcd has a quorum, as {} says", peer.member),
        "there is nothing to recover; `etcd-handoff member replace` replaces a failed member",
    ))
}

fn in_another_cluster(survey: &Survey, peer: &Peer) -> Refusal {
    let observed = format!("{} is in another cluster now, which has a quorum", survey.names([peer]));
    Refusal::new(RecoverReason::HasQuorum, observed, format!("join that, with {REJOIN}"))
}

fn no_data(survey: &Survey) -> Option<Refusal> {
    survey.data.is_none().then(|| {
        let fix = "recover on a host that has its data, or give --from-snapshot FILE";
        Refusal::new(RecoverReason::NoData, "this host has no etcd data that can be read", fix)
    })
}

fn learner(survey: &Survey) -> Option<Refusal> {
    let own = survey.own.as_ref().filter(|own| own.member.is_learner)?;
    let fix = match own.activity {
        Activity::Running { committed_index: Some(_), .. } => "recover on a voter's host",
        _ => {
            "recover on a voter's host; etcd 3.5.1 to 3.5.19 did not note a promotion in the database, so if this \
             member did vote, add --skip-check learner"
        }
    };
    Some(Refusal::new(RecoverReason::Learner, format!("{} is a learner, and may lack data", own.member), fix))
}

fn corrupt(survey: &Survey) -> Option<Refusal> {
    survey.data.is_some_and(|data| data.is_corrupt).then(|| {
        let fix = "recover on another host, or give --from-snapshot FILE";
        Refusal::new(RecoverReason::Alarm, "etcd has raised the alarm CORRUPT for this member", fix)
    })
}

fn newer_data(survey: &Survey) -> Option<Refusal> {
    let own = survey.data?.last;
    let newest = newest(survey.others.iter().filter(|peer| peer.is_ahead_of(own)))?;
    let name = survey.names([newest]);
    let theirs = newest.last().map(|last| format!(", up to {last}")).unwrap_or_default();
    Some(Refusal::new(
        RecoverReason::NewerData,
        format!("{name} has newer data{theirs}; this member's log ends at {own}"),
        format!("run {STOP} here; then run this on {name}: {}", advice::command(survey, Some(newest))),
    ))
}

fn api_server_ready(survey: &Survey) -> Option<Refusal> {
    (!survey.ready_api_servers.is_empty()).then(|| {
        Refusal::new(
            RecoverReason::ApiServerReady,
            format!("an API server is ready at {}, so its etcd works", text::list(&survey.ready_api_servers)),
            "this host is only cut off, or has been left behind; run `etcd-handoff status` on that machine",
        )
    })
}

fn unnamed(survey: &Survey, request: Request) -> Option<Refusal> {
    let is_named = |peer: &Peer| request.lost.iter().any(|word| peer.member.goes_by(word));
    let unnamed: Vec<_> = survey.other_voters().filter(|peer| !is_named(peer)).collect();
    (!unnamed.is_empty()).then(|| {
        let command = match request.from_snapshot {
            true => format!("add --lost {}", survey.labels(survey.other_voters()).join(" ")),
            false => format!("run {}", advice::command(survey, survey.own.as_ref())),
        };
        Refusal::new(
            RecoverReason::VoterUnnamed,
            format!("--lost does not name {}", survey.names(unnamed)),
            format!("if every other voter is lost or stopped, {command}"),
        )
    })
}

fn running(survey: &Survey) -> Option<Refusal> {
    let running: Vec<_> = survey.other_voters().filter(|peer| peer.runs()).collect();
    (!running.is_empty()).then(|| {
        let observed = format!("etcd still runs on {}", survey.names(running));
        Refusal::new(RecoverReason::MemberRunning, observed, format!("run {STOP} there"))
    })
}

fn unconfirmed(survey: &Survey, request: Request) -> Option<Refusal> {
    (survey.others_could_form_a_quorum() && !request.is_confirmed).then(|| {
        let others = match survey.is_list_dated {
            true => "the members, of which this host knows only from the snapshot,".into(),
            false => survey.names(survey.other_voters()),
        };
        Refusal::new(
            RecoverReason::NotConfirmed,
            format!("{others} could have a quorum without this host, which may merely be cut off from them"),
            format!("see that each is powered off, or stopped by {STOP}; then add --confirm-powered-off"),
        )
    })
}

/// Whether a program of the release `tool` restores a database that the release `etcd` can start on.
pub fn can_restore(tool: Version, etcd: Version) -> bool {
    let ahead = tool.minors_ahead_of(etcd);
    // etcd 3.4 has no etcdutl.
    ahead == 0 || (ahead == 1 && etcd < Version::new(3, 5, 0))
}
