//! What the facts would be after an action, so that `--dry-run` can ask the planner for the next.

use crate::handoff::model::change::Change;
use crate::handoff::model::facts::{Facts, Orders, Progress};
use crate::handoff::model::group::{Driver, FORMAT, Group};
use crate::handoff::model::next::{Action, Delay, Question};
use crate::handoff::model::record::{Phase, Record};
use crate::handoff::model::step::Step;
use crate::handoff::model::trial::Trial;
use crate::handoff::plan::cluster;

/// `draft` is the record that [`Step::WriteRecord`] would write.
pub fn assume_done(
    action: &Action,
    draft: Option<&Record>,
    facts: &mut Facts,
    progress: &mut Progress,
    orders: &Orders,
) {
    let mut satisfy = |question| drop(facts.answers.insert(question, Ok(())));
    match action {
        Action::TakeLead => {
            facts.annex.driver = Some((Driver { format: FORMAT, run: orders.run, node: String::new() }, 0))
        }
        Action::Resign => facts.annex.driver = None,
        Action::TryApiServers(_) => {
            progress.did(action, facts.now);
            progress.trial = Some((facts.now, Trial::default()));
        }
        Action::ClearAway(name) => {
            let places = facts.annex.group.iter().flat_map(|group| &group.places);
            places.filter(|it| it.node.name == *name).for_each(|it| satisfy(Question::NodeIsGone(it.claim)));
            satisfy(Question::OwnNodeIsGone);
        }
        Action::Amend(change, _) => {
            progress.did(action, facts.now);
            assume_changed(change, facts, progress)
        }
        _ => {
            if *action == Action::Machine(Step::Enter(Phase::Retiring)) {
                // A virtual IP follows the armed nodes.
                satisfy(Question::EndpointLeadsToAny);
            }
            if *action == Action::Machine(Step::WriteRecord) {
                facts.annex.group = orders.seat.zip(draft).map(|(seat, draft)| Group::begin(seat, draft));
            }
            cluster::forecast::assume_done(action, draft, facts, progress)
        }
    }
}

fn assume_changed(change: &Change, facts: &mut Facts, progress: &mut Progress) {
    let Some((mut record, group)) = facts.record().cloned().zip(facts.annex.group.as_mut()) else { return };
    change.apply(&mut record, group);
    if matches!(change, Change::Abort(_) | Change::LeavePlace(..)) {
        let as_for_one = Action::Machine(Step::Enter(Phase::Aborting));
        cluster::forecast::assume_done(&as_for_one, None, facts, progress);
        facts.answers.insert(Question::ArmedNodesServe, Ok(()));
        // What the other machines would do themselves is shown as done from here.
        facts.annex.guardians.clear();
        progress.expired.insert(Delay::SilentMachine, String::new());
    }
    if let Ok(shared) = &mut facts.observation.etcd {
        shared.alarms.clear();
        shared.record.iter_mut().for_each(|(stored, _)| *stored = record.clone());
    }
}
