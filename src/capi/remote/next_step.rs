//! What the operator should do or wait for, in commands that work from the management cluster.

use planner::gate::{End, Node};
use planner::handoff::model::{Goal, Phase};
use planner::{decommission, text};

use super::etcd_status::PlaceState;
use super::move_status::{MachineState, MoveStatus};
use super::state::HandoffState;
use crate::capi::template::hooks;

const OR_ABORT: &str = "or `etcd-handoff abort --cluster NAME`";
const KEEP_WAITING: &str = "keep `open-gate --wait` or the last command running";
const DECOMMISSION: &str =
    "`etcd-handoff decommission --cluster NAME` proves the legacy hosts unused, and switches them off";

impl MoveStatus {
    /// The next step, with the Cluster's name filled in so that its commands can be pasted.
    pub fn next_step(&self, with_namespace: bool) -> String {
        let flag = if with_namespace { format!(" -n {}", self.namespace()) } else { String::new() };
        let cluster = format!("{}{flag}", self.name());
        let advice = self.advise().replace("`open-gate ", &format!("`etcd-handoff open-gate {cluster} "));
        advice.replace("--cluster NAME", &format!("--cluster {cluster}"))
    }

    fn advise(&self) -> String {
        let Self { plan, etcd, .. } = self;
        let has_failed = self.machines().iter().any(|machine| machine.state == MachineState::Failed);
        if let Some(alarm) = etcd.alarms.first() {
            let alarm = &alarm.alarm;
            return format!(
                "etcd takes no writes until the alarm {alarm} is disarmed; see docs/troubleshooting.md"
            );
        }
        if let Some(refusal) = plan.problem().or(plan.refusal().filter(|_| has_failed)) {
            return format!("{}\n  fix: {}", refusal.observed, refusal.fix);
        }
        match (self.state(), &plan.end) {
            (_, End::FullSize) => self.after_handoff(),
            (_, End::Growing(_)) if self.seen.objects.gate().is_some() => {
                "`etcd-handoff finish --cluster NAME` or `open-gate --wait` lets Cluster API in, if neither is running".into()
            }
            (_, End::Growing(shortfall)) => format!("{KEEP_WAITING}; {shortfall}"),
            (HandoffState::UnderWay(_, phase), _) => self.under_way(phase),
            (HandoffState::NoHandoff, _) => self.before_handoff(),
            (HandoffState::Unknown(_), _) => {
                "run `etcd-handoff retire --on-handoff` on each legacy control plane, which also answers this command; \
                 else `etcd-handoff status` there shows more"
                    .into()
            }
            (HandoffState::Complete, _) => plan.refusal().map_or(KEEP_WAITING.into(), |it| it.fix.clone()),
        }
    }

    fn before_handoff(&self) -> String {
        const AFTER_AN_ABORT: &str =
            "`open-gate --retry` starts over, and `open-gate --give-up` ends the move";
        match (self.seen.objects.machines.as_slice(), &self.etcd.obstacle) {
            ([], None) => {
                self.arming_advice().unwrap_or(format!("{KEEP_WAITING}, and wait for the first Machine"))
            }
            ([only], None) => self.arming_advice().unwrap_or(format!(
                "wait for {} to begin the handoff; after an abort, {AFTER_AN_ABORT}",
                only.name()
            )),
            _ => format!("the handoff was aborted; {AFTER_AN_ABORT}"),
        }
    }

    fn arming_advice(&self) -> Option<String> {
        let mut unarmed = self.legacy_control_planes();
        unarmed.retain(|node| node.armed == Some(false));
        let names = text::list(unarmed.iter().map(|node| &node.name));
        (!unarmed.is_empty()).then(|| format!("run `etcd-handoff retire --on-handoff` on {names}"))
    }

    fn under_way(&self, phase: Phase) -> String {
        let (etcd, places) = (&self.etcd, self.places());
        let taken = || places.iter().filter_map(|it| Some((it.name.as_ref()?, it.state, it.is_silent)));
        let silent = taken().find(|(_, state, is_silent)| *state == PlaceState::Verified && *is_silent);
        let in_transit =
            taken().find(|(_, state, _)| matches!(state, PlaceState::Joining | PlaceState::Leaving));
        let holds = etcd.goal.map_or_else(
            || hooks::holds(&self.seen.objects.control_plane.spec.kubeadm_config_spec),
            |goal| goal == Goal::Hold,
        );
        match (phase, silent, in_transit, &etcd.setback) {
            _ if let Some(obstacle) = &etcd.obstacle => obstacle.clone(),
            (Phase::Aborting, ..) => {
                "wait for the abort to end; if it has stopped, `etcd-handoff abort --cluster NAME`".into()
            }
            (Phase::Removing | Phase::Complete, ..) => {
                "wait for the legacy members to go; if that has stopped, `etcd-handoff finish --cluster NAME`"
                    .into()
            }
            (Phase::Returning, ..) => format!(
                "wait for the legacy control planes to come back; if that has stopped, `etcd-handoff switch --undo --cluster NAME`; {OR_ABORT}"
            ),
            (_, Some((name, ..)), ..) => {
                format!(
                    "bring {name} back, or take it out with `etcd-handoff abort --machine {name} --cluster NAME`; {OR_ABORT}"
                )
            }
            (_, _, Some((name, state, _)), _) => format!("wait for {name}, which is {state}; {OR_ABORT}"),
            (.., Some(setback)) => format!(
                "the handoff holds ({}): {}\n  fix: {}\n  from here, add --cluster NAME to that command",
                setback.name, setback.observed, setback.fix
            ),
            _ if places.iter().any(|it| it.state == PlaceState::Open) => {
                format!("{KEEP_WAITING}, which adds the next machine; {OR_ABORT}")
            }
            (Phase::Retiring, ..) => format!("wait, since the handoff is going on; {OR_ABORT}"),
            (Phase::Switched, ..) if etcd.goal != Some(Goal::Finish) => self.arming_advice().unwrap_or(format!(
                "`etcd-handoff finish --cluster NAME`; or `etcd-handoff switch --undo --cluster NAME`; {OR_ABORT}"
            )),
            _ if holds => self.arming_advice().unwrap_or(format!(
                "`etcd-handoff switch --cluster NAME`, and then `etcd-handoff finish --cluster NAME`; {OR_ABORT}"
            )),
            _ => self.arming_advice().unwrap_or(format!(
                "wait; if the handoff has stopped, `etcd-handoff finish --cluster NAME`; {OR_ABORT}"
            )),
        }
    }

    fn after_handoff(&self) -> String {
        let legacy_workers = self.workers().map(|count| count.legacy);
        let knows_them = self.result().is_some_and(|result| result.legacy_workers.is_some());
        let (left, kept) = (self.legacy_control_planes(), self.kept());
        let of_the_kept =
            text::joined(kept.iter().map(|it| format!("{}\n  fix: {}", it.described(), it.fix())), "\n");
        let is_decommissioned = self.seen.own_result().is_some_and(|it| it.is_decommissioned);
        match legacy_workers {
            _ if left.len() > kept.len() && kept.is_empty() => DECOMMISSION.into(),
            _ if left.len() > kept.len() => {
                format!(
                    "`open-gate --delete-legacy-nodes` deletes the legacy control planes' Nodes, but {of_the_kept}"
                )
            }
            _ if !kept.is_empty() => of_the_kept,
            None => {
                "unknown: Cluster API runs the control plane, but its Nodes cannot be listed from here".into()
            }
            _ if let Some(back) = self.registered_again() => {
                format!("the kubelet of {back} has registered its Node again; {DECOMMISSION}")
            }
            Some(1..) if !is_decommissioned => DECOMMISSION.into(),
            Some(1..) if knows_them => {
                "`open-gate --drain-legacy-workers` replaces the legacy workers, when you are ready".into()
            }
            Some(1..) => "replace the legacy workers with `kubectl drain`, when you are ready".into(),
            Some(0) => decommission::last_step(&self.seen, is_decommissioned, DECOMMISSION),
        }
    }

    fn registered_again(&self) -> Option<String> {
        let seen = &self.seen;
        let machines =
            || seen.objects.machines.iter().chain(seen.nodes.iter().flat_map(|it| &it.worker_machines));
        let named_alike = seen.own_result().into_iter().flat_map(|published| &published.legacy_nodes);
        let back: Vec<_> =
            named_alike.filter(|node| !machines().any(|it| it.runs_node(node))).map(Node::name).collect();
        (!back.is_empty()).then(|| text::list(back))
    }
}
