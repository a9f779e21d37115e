//! What to tell an operator whose etcd has no quorum, and one whose recovery has ended.

use super::{Activity, Journal, Loss, Peer, Survey};
use crate::etcd::Member;
use crate::handoff::model::Record;
use crate::text;

pub const REJOIN: &str = "`etcd-handoff recover --rejoin`";
pub const STOP: &str = "`etcd-handoff recover --stop`";

/// The command that founds a cluster from `kept`, or from this host's removed member.
pub fn command(survey: &Survey, kept: Option<&Peer>) -> String {
    let is_lost =
        |peer: &&Peer| !peer.member.is_learner && kept.is_none_or(|kept| kept.member.id != peer.member.id);
    let lost = survey.labels(survey.peers().filter(is_lost));
    let needs_confirming = lost.len() >= survey.quorum() || survey.others_could_form_a_quorum();
    let confirmation = if needs_confirming { " --confirm-powered-off" } else { "" };
    format!("`etcd-handoff recover --lost {}{confirmation}`", lost.join(" "))
}

/// For `status`. `record` is the last that a member knew.
pub fn without_a_quorum(survey: &Survey, record: Option<&Record>) -> String {
    for peer in &survey.others {
        let (name, Activity::HasQuorum(cluster)) = (survey.names([peer]), peer.activity) else { continue };
        return match survey.data.is_some_and(|data| data.cluster != cluster) {
            true => format!("etcd was recovered on {name}, without this host; run {REJOIN} here"),
            false => format!("etcd has a quorum on {name}; run `etcd-handoff status` there"),
        };
    }
    let silent: Vec<_> = survey.other_voters().filter(|peer| !peer.runs()).collect();
    if silent.is_empty() {
        return "see that this host's member runs, and that the members reach each other's peer ports".into();
    }
    let look = format!(
        "first look from the other side: run `etcd-handoff status` on {}. If etcd has a quorum there, or they can \
         be started, mend that, and nothing is lost.",
        text::joined(survey.labels(silent), " or ")
    );
    let Some(kept) = survey.newest() else {
        return format!(
            "{look}\n  If every member is lost for good, run `etcd-handoff recover --dry-run` on each host that is \
             left, and recover on the one with the highest last index. Here that is {}",
            command(survey, survey.own.as_ref())
        );
    };
    let is_new =
        |record: &Record| record.phase.is_reversible() && record.group.place_of(&kept.member).is_some();
    let unless = match record.is_some_and(is_new) {
        true => " on a legacy host that is left, `status` names the command. If none is left,",
        false => "",
    };
    let running: Vec<_> = survey.peers().filter(|it| it.runs() && it.member.id != kept.member.id).collect();
    let stop = match running.is_empty() {
        true => String::new(),
        false => format!(" run {STOP} on {}; then", survey.names(running)),
    };
    format!(
        "{look}\n  If they are lost for good, power them off;{unless}{stop} run this on {}: {}",
        survey.names([kept]),
        command(survey, Some(kept))
    )
}

fn names<'a>(members: impl IntoIterator<Item = &'a Member> + Clone) -> String {
    text::list(members.clone().into_iter().map(|member| member.label_among(members.clone())))
}

/// `end` says where the data ends, such as "revision 7".
pub fn on_loss(loss: &Loss, end: &str) -> String {
    match loss {
        Loss::None => format!("No acknowledged write is lost: this member has them all, up to {end}."),
        Loss::OnlyOn(members) => {
            format!(
                "This member has every write up to {end}. Any that reached only {} is lost.",
                names(members)
            )
        }
        Loss::AfterRemoval => format!("Every write after this member's removal, at {end}, is lost."),
        Loss::AfterSnapshot => format!("Every write after the snapshot, at {end}, is lost."),
    }
}

/// What must happen to the other hosts. `discarded` are the new machines of a handoff that was aborted.
pub fn on_the_others(journal: &Journal, discarded: &[Member]) -> Vec<String> {
    let (discarded, returning): (Vec<_>, Vec<_>) = journal.lost.iter().partition(|it| discarded.contains(it));
    let mut lines = Vec::new();
    if !discarded.is_empty() {
        lines.push(format!("{} must stay off. Delete those machines.", names(discarded)));
    }
    if !returning.is_empty() {
        lines.push(format!(
            "Run {REJOIN} on {}, one at a time. Until then, keep etcd off there.",
            names(returning)
        ));
    }
    if let Some(quorum) = journal.old_quorum {
        lines.push(format!(
            "If {quorum} of {} run with their old data, they form a second cluster that takes writes.",
            names(&journal.lost)
        ));
    }
    lines
}
