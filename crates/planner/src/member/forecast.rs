//! What `--dry-run` prints: the planner's steps, if each were to go well at once.

use super::next;
use super::observation::{Claims, HostState, Observation, Pod};
use super::step::{Next, NodeStep, SetStep, Step};
use crate::etcd::{Member, MemberId, MemberView, Status};
use crate::member::journal::{Comparison, Journal};

/// Stands for the ID that etcd will give the learner.
const LEARNER: MemberId = MemberId(0);
const MAX_STEPS: usize = 30;

/// Ends with `Done`, or with a wait whose end cannot be foreseen.
pub fn forecast(mut journal: Journal, mut seen: Observation) -> Vec<Next> {
    // A member that serves will catch up.
    seen.catch_up_index = seen.catch_up_index.and(Some(0));
    let mut plan = Vec::new();
    for _ in 0..MAX_STEPS {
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
        }
        Step::RemoveMember(id) => members.retain(|view| view.member.id != id),
        Step::DisarmAlarm(disarmed) => seen.alarms.retain(|alarm| *alarm != disarmed),
        Step::AddLearner => members.push(learner(journal)),
        Step::Promote(_) => members
            .iter_mut()
            .for_each(|view| view.member.is_learner &= !journal.identity.matches(&view.member)),
        Step::Verify => journal.comparison = Some(Comparison::default()),
        Step::StaticPod(step) => assume_on_node(step, journal, seen),
        Step::StatefulSet(step) => assume_in_set(step, journal, seen),
    }
}

fn assume_on_node(step: NodeStep, journal: &Journal, seen: &mut Observation) {
    let HostState::StaticPod(state) = &mut seen.host else { return };
    match step {
        NodeStep::StopPod => (state.in_service, state.is_running) = (false, false),
        NodeStep::SetDataAside => state.has_data = false,
        NodeStep::StartPod(_) => start(journal, seen),
    }
}

fn assume_in_set(step: SetStep, journal: &Journal, seen: &mut Observation) {
    use SetStep::*;
    let HostState::StatefulSet(state) = &mut seen.host else { return };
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
    let peer_urls = journal.identity.peer_urls.clone();
    let member =
        Member { id: LEARNER, name: String::new(), peer_urls, client_urls: Vec::new(), is_learner: true };
    MemberView { member, status: Err("it has never started".into()) }
}

fn start(journal: &Journal, seen: &mut Observation) {
    let Some(leader) = seen.membership().leader().cloned() else { return };
    for view in seen.view.members.iter_mut().filter(|view| journal.identity.matches(&view.member)) {
        view.member.name.clone_from(&journal.identity.name);
        view.status = Ok(Status { member: view.member.id, ..leader.clone() });
    }
}
