//! What `--dry-run` prints: the planner's steps, if each were to go well at once.

use super::stateful_set::{Claims, Pod};
use super::{Next, Observation, SiteState, Situation, Step, next, stateful_set, static_pod};
use crate::etcd::{Member, MemberId, MemberView, Status};
use crate::repair::member::journal::{Journal, Verdict};

/// etcd picks the real one.
const LEARNER: MemberId = MemberId(0);
const MAX_STEPS: usize = 30;

/// Ends with `Done`, or with a wait whose end cannot be foreseen.
pub fn forecast(mut journal: Journal, mut seen: Observation) -> Vec<Next> {
    let mut plan = Vec::new();
    while plan.len() < MAX_STEPS {
        plan.push(next(&journal, &seen));
        let Some(Next::Do(step)) = plan.last() else { break };
        assume(*step, &mut journal, &mut seen);
    }
    plan
}

pub(super) fn assume(step: Step, journal: &mut Journal, seen: &mut Observation) {
    let members = &mut seen.view.members;
    match step {
        Step::MoveLeader { to, .. } => {
            members.iter_mut().flat_map(|view| &mut view.status).for_each(|status| status.leader = Some(to));
            seen.view.source = to;
        }
        Step::RemoveMember(id) => members.retain(|view| view.member.id != id),
        Step::DisarmAlarm(disarmed) => seen.alarms.retain(|alarm| *alarm != disarmed),
        Step::AddLearner => members.push(learner(journal)),
        Step::Promote(_) => members
            .iter_mut()
            .for_each(|view| view.member.is_learner &= !journal.seat.is_taken_by(&view.member)),
        Step::Verify => journal.verdict = Some(Verdict::default()),
        Step::StaticPod(step) => assume_on_node(step, journal, seen),
        Step::StatefulSet(step) => assume_in_set(step, journal, seen),
    }
}

fn assume_on_node(step: static_pod::Step, journal: &Journal, seen: &mut Observation) {
    let SiteState::StaticPod(state) = &mut seen.site else { return };
    match step {
        static_pod::Step::StopPod => (state.in_service, state.is_running) = (false, false),
        static_pod::Step::SetDataAside => state.has_data = false,
        static_pod::Step::StartPod(_) => start(journal, seen),
    }
}

fn assume_in_set(step: stateful_set::Step, journal: &Journal, seen: &mut Observation) {
    use stateful_set::Step::*;
    let SiteState::StatefulSet(state) = &mut seen.site else { return };
    match step {
        PauseOwner | ResumeOwner => {
            state.owner_pause.iter_mut().for_each(|pause| pause.now = step == PauseOwner)
        }
        HoldUpdates | ResumeUpdates => state.on_delete.now = step == HoldUpdates,
        EditTemplate | RestoreTemplate => {
            (state.template_joins, state.template_is_edited) = (step == EditTemplate, step == EditTemplate);
            state.pod.iter_mut().for_each(|pod| pod.is_on_template = false);
        }
        CondemnClaims => state.claims = Claims::Old,
        DeleteClaims => state.claims = Claims::Deleting,
        DeletePod | RestartLearner => {
            let (joins, condition) = (state.template_joins, String::new());
            let pod = Pod {
                is_scheduled: true,
                is_terminating: false,
                is_ready: true,
                joins,
                is_on_template: true,
                condition,
            };
            (state.claims, state.pod, state.ready_pods) = (Claims::New, Some(pod), usize::MAX);
            if state.has_launcher {
                seen.view.members.retain(|view| Some(view.member.id) != journal.old);
                let mut voter = learner(journal);
                voter.member.is_learner = false;
                seen.view.members.push(voter);
            }
            start(journal, seen);
        }
    }
}

fn learner(journal: &Journal) -> MemberView {
    let peer_urls = journal.seat.peer_urls.clone();
    let member =
        Member { id: LEARNER, name: String::new(), peer_urls, client_urls: Vec::new(), is_learner: true };
    MemberView { member, status: Err("it has never started".into()) }
}

fn start(journal: &Journal, seen: &mut Observation) {
    let Some(leader) = Situation { journal, seen }.leader().cloned() else { return };
    for view in seen.view.members.iter_mut().filter(|view| journal.seat.is_taken_by(&view.member)) {
        view.member.name.clone_from(&journal.seat.name);
        view.status = Ok(Status { member: view.member.id, applied_index: u64::MAX, ..leader.clone() });
    }
}
