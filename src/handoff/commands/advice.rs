//! What a failure means for this machine.

use planner::handoff::model::{Command, NewNode, Phase};

use crate::handoff::engine::Run;

/// The command that takes only this machine out of the handoff.
pub fn abort_command(node: &NewNode, is_one_of_several: bool) -> String {
    match is_one_of_several {
        true => format!("etcd-handoff abort --machine {}", node.name),
        false => "etcd-handoff abort".into(),
    }
}

pub fn on_membership(run: &Run) {
    let Some((state, view)) = run.host.state.as_ref().zip(run.view()) else { return };
    let Some(own) = view.members.iter().find(|view| state.node.owns(&view.member)) else { return };
    let abort = abort_command(&state.node, state.is_one_of_several());
    let advice = match (run.phase(), run.options.command) {
        (Some(Phase::Removing | Phase::Complete), _) if state.is_one_of_several() => {
            ": do not delete this machine"
        }
        (Some(Phase::Removing | Phase::Complete), _) => {
            ", and may hold the only copy: do not delete this machine"
        }
        (_, Command::Abort) => {
            " still: do not delete this machine until the cause is fixed and an abort has succeeded"
        }
        _ => &format!(": run `{abort}` before you delete this machine"),
    };
    run.host.report.advise(format!("this node is the etcd member {}{advice}", own.member));
}
