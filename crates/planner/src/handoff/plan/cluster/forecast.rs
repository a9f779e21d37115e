//! What the facts would be after an action, so that `--dry-run` can ask the planner for the next.

use super::attendance::Attendance;
use crate::handoff::model::facts::{Facts, Progress};
use crate::handoff::model::next::{Action, Concern, Question};
use crate::handoff::model::observation::{Evidence, Probe};
use crate::handoff::model::record::{Phase, Record};
use crate::handoff::model::step::Step;
use crate::handoff::model::trial::Trial;
use crate::handoff::plan::machine;

/// `draft` is the record that [`Step::WriteRecord`] would write.
pub fn assume_done(action: &Action, draft: Option<&Record>, facts: &mut Facts, progress: &mut Progress) {
    match action {
        Action::WriteRoster(roster) => facts.annex.roster = Some(roster.clone()),
        Action::TakeAsLegacy(members) => {
            let records = facts.observation.etcd.iter_mut().flat_map(|shared| &mut shared.record);
            records.for_each(|(record, _)| record.legacy.members.extend_from_slice(members))
        }
        Action::TryApiServer => progress.trial = Some((facts.now, Trial::default())),
        Action::DisarmAndAbort(alarm) => {
            for step in [Step::DisarmAlarm(*alarm), Step::Enter(Phase::Aborting)] {
                assume_step(&step, draft, facts, progress);
            }
        }
        Action::Machine(step) => assume_step(step, draft, facts, progress),
        // The forecast of several machines takes its own actions.
        _ => {}
    }
}

fn assume_step(step: &Step, draft: Option<&Record>, facts: &mut Facts, progress: &mut Progress) {
    let retirers = facts.shared().map(|shared| shared.retirers.clone()).unwrap_or_default();
    let mut evidence = Evidence::default();
    machine::assume_done(step, draft, &mut facts.observation, &mut evidence);
    if let Some(hashes) = evidence.hashes {
        progress.hashes = Some((facts.now, hashes));
    }
    if evidence.fresh_snapshot {
        facts.snapshot_written = Some(facts.now);
        progress.snapshots.push(facts.now);
    }

    if *step == Step::Enter(Phase::Retiring) {
        // No armed node has saved its snapshot yet, which is no cause for a warning.
        progress.considered.insert(Concern::Snapshots);
    }

    // The armed nodes follow the phase, and a virtual IP follows them.
    let consequences: &[_] = match step {
        Step::Enter(Phase::Retiring) if !retirers.is_empty() => &[Probe::EndpointLeadsHere],
        Step::Enter(Phase::Aborting) if retirers.iter().any(|retirer| retirer.retired_for.is_some()) => {
            &[Probe::LegacyApiReady, Probe::EndpointLeadsElsewhere]
        }
        _ => &[],
    };
    consequences.iter().for_each(|probe| facts.note_answer(Question::Machine(*probe), Ok(())));
    if let (Step::Enter(_), Ok(shared)) = (step, &mut facts.observation.etcd) {
        let version = shared.record.as_ref().map(|(_, version)| *version);
        shared.retirers = retirers;
        shared.retirers.iter_mut().for_each(|it| (it.retired_for, it.returned_for) = (version, version));
    }
}

/// What would go.
#[derive(Debug, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Departures {
    pub members: Vec<String>,
    /// By the names of their nodes.
    pub api_servers: Vec<String>,
    /// Nothing would stop these.
    pub api_servers_without_etcd: Vec<String>,
}

/// `facts` are those before the first of `actions`.
pub fn departures(actions: &[Action], facts: &Facts) -> Departures {
    let mut departures = Departures::default();
    let Some((shared, record)) = facts.shared().zip(facts.record()) else { return departures };
    let attendance = Attendance { shared, annex: &facts.annex, record };
    for action in actions {
        let Action::Machine(Step::RemoveMember(member)) = action else { continue };
        departures.members.push(member.to_string());
        if record.legacy.has_member(member.id) {
            departures.api_servers = attendance.retirers().map(|retirer| retirer.node.clone()).collect();
            departures.api_servers_without_etcd = attendance.unarmed().into_iter().map(Into::into).collect();
        } else if !member.is_learner {
            let place = facts.annex.group.as_ref().and_then(|group| group.place_of(member));
            departures.api_servers.push(place.map_or(&record.new_node, |place| &place.node).name.clone());
        }
    }
    departures
}
