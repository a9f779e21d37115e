//! The closing messages of `postkubeadm` and `finish`.

use clients::etcd::MemberView;
use planner::handoff::model::reason::SINGLE_VOTER_WARNING;
use planner::handoff::model::remedy::OPEN_GATE;
use planner::handoff::model::{Command, Goal, Phase, ProgressConfigMap, Side, Sides};
use planner::refusal::Refused;
use planner::text;

use super::places;
use crate::handoff::cluster::join_token;
use crate::handoff::engine::Run;
use crate::migrate::new_hosts;
use crate::output::report::{Outcome, Report};

pub fn set_places(run: &Run, report: &Report) {
    if let Some((record, etcd)) = run.record().zip(run.etcd()) {
        places::set(&ProgressConfigMap::of(record, &etcd.keys), report);
    }
}

pub fn already_complete(report: &Report) -> Outcome {
    tracing::info!("nothing to do: the handoff to this machine is complete");
    report.set("phase", Phase::Complete);
    Outcome::NothingToDo
}

pub fn aborted(reason: &str, is_one_of_several: bool) -> String {
    let (what, state) = match is_one_of_several {
        true => (
            "this machine has left the handoff",
            "It is no etcd member. `etcd-handoff status` on another node shows the rest",
        ),
        false => (
            "the handoff was aborted",
            "What it did to the legacy cluster is undone, and this machine is no member of it",
        ),
    };
    format!(
        "{what}, because {reason}\n  {state}.\n  fix: fix the cause, then start again with prekubeadm, or with a new machine"
    )
}

/// Says where an error has left the handoff.
pub fn advise_after(error: &anyhow::Error, run: &Run, report: &Report) {
    let Some((record, view)) = run.record().zip(run.view()) else { return };
    let group = &record.group;
    // Without a quorum, or under an alarm, no setback can be recorded.
    if group.policy().shares_the_goal() && group.goal() == Some(Goal::Finish) && group.setback.is_none() {
        return report.advise(match record.phase {
            Phase::Removing => "the guardians go on with the removals by themselves, once this is mended",
            Phase::Aborting | Phase::Complete => return,
            _ => "`etcd-handoff status` shows whether the handoff holds; `etcd-handoff finish` goes on, and `etcd-handoff abort` goes back",
        });
    }
    let command = if run.options.command == Command::Switch { "switch" } else { "finish" };
    match record.phase {
        Phase::Joining | Phase::Verified if error.is::<Refused>() => report.advise(format!(
            "the handoff holds; `etcd-handoff {command}` goes on, and `etcd-handoff abort` goes back"
        )),
        Phase::Switched => {
            report.advise("the handoff stays switched; `etcd-handoff switch --undo` goes back")
        }
        Phase::Returning => {
            report.advise("the legacy control planes are coming back; see `etcd-handoff status`")
        }
        _ => {}
    }
    places::outlook(record, view).into_iter().for_each(|it| report.advise(it));
}

pub fn holding(run: &Run, report: &Report) {
    let Some((record, view)) = run.record().zip(run.view()) else { return };
    let legacy = Sides { record, view }.members(Side::Legacy).count();
    if legacy == 1 && view.voters().count() == 2 {
        report.warn(SINGLE_VOTER_WARNING);
    }
    let others = if legacy == 0 { "no legacy member is left" } else { "the legacy members keep replicating" };
    report.say(format_args!("Holding: this node is a voter with proven data, and {others}."));
    let group = &record.group;
    match run.etcd().zip(run.host.state.as_ref()).filter(|_| group.wanted.is_several()) {
        Some((etcd, state)) => report.say(format_args!(
            "{} of {} new machines are verified. Next step: {}.\nBefore you delete this machine, run `etcd-handoff abort --machine {}`.",
            group.verified().count(),
            group.wanted,
            places::next_step(record, etcd),
            state.node.name
        )),
        None => report.say(
            "Run `etcd-handoff switch` here to go on, and then `etcd-handoff finish`. To go back, and before you delete this machine, run `etcd-handoff abort`.",
        ),
    }
}

pub fn complete(sides: Sides, report: &Report) {
    let Sides { record, view } = sides;
    let is_managed = !new_hosts::are_named();
    let gate = format!("`finish --cluster` or `{OPEN_GATE} --wait`, if neither is running");
    let mut remains = Vec::from_iter(is_managed.then(|| match record.group.wanted.is_several() {
        true => format!("Let Cluster API in, with {gate}."),
        false => format!(
            "Let more control planes join now, with {gate}: until then this machine holds the only live copy."
        ),
    }));
    remains.extend(
        view.members.iter().filter_map(MemberView::ailment).map(|ailment| format!("Mend etcd: {ailment}.")),
    );
    for MemberView { member, .. } in sides.members(Side::Unknown) {
        remains.push(format!(
            "{member} is on a legacy host, and still a member. Run `etcdctl member remove {}` before you switch that off.",
            member.id
        ));
    }
    if !record.legacy.nodes.is_empty() {
        let nodes = text::list(record.legacy.nodes.iter().map(|node| &node.name));
        remains.push(format!(
            "Take {nodes} out of the load balancer, and switch the legacy hosts off with `etcd-handoff decommission`. \
             Never empty a legacy etcd's data directory while it can still start."
        ));
    }
    if !record.snapshots.is_empty() {
        let copies =
            record.snapshots.iter().map(|copy| format!("{}:{}", copy.node, copy.snapshot.path.display()));
        remains.push(format!(
            "Keep a snapshot until the new control plane has backups: {}.",
            text::list(copies)
        ));
    }
    let requested =
        record.saved.requested_tokens.iter().filter(|name| **name != join_token::secret_name(join_token::ID));
    if let Some(tokens) = Some(Vec::from_iter(requested)).filter(|tokens| !tokens.is_empty()) {
        remains.push(format!("The join tokens that your kubeadm config names stay: {}.", text::list(tokens)));
    }
    report.say(format_args!(
        "The handoff is complete: etcd runs on {}.\nWhat remains:",
        text::list(view.voters().map(|voter| &voter.member.name))
    ));
    remains.iter().for_each(|task| report.say(format_args!("  - {task}")));
    report.set("remains", remains);
    report.set("vitalSignsProven", record.switch.as_ref().is_some_and(|switch| switch.proven_at.is_some()));
}
