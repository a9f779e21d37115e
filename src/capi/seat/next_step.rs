//! What the operator should do or wait for, in commands that work from the management cluster.

use super::picture::{MachineState, Picture};
use super::standing::Standing;
use super::survey::SeatState;
use crate::capi::gate::drain::departure;
use crate::capi::gate::step::End;
use crate::capi::template::hooks;
use crate::handoff::model::group::Aim;
use crate::handoff::model::record::Phase;
use crate::kube::name_of;
use crate::text;

/// `place` is the Cluster's name, and the flags that find it.
pub fn of(picture: &Picture, place: &str) -> String {
    let next = Advisor { picture }.advise();
    let next = next.replace("`open-gate ", &format!("`etcd-handoff open-gate {place} "));
    crate::capi::advice_for(place, &next)
}

const OR_BACK: &str = "or `etcd-handoff abort --cluster NAME`";
const KEEP_WAITING: &str = "keep `open-gate --wait` running";

struct Advisor<'a> {
    picture: &'a Picture,
}

impl Advisor<'_> {
    fn advise(&self) -> String {
        let Picture { plan, survey, .. } = self.picture;
        let has_failed = self.picture.machines().iter().any(|machine| machine.state == MachineState::Failed);
        if let Some(alarm) = survey.alarms.first() {
            return format!(
                "etcd takes no writes until the alarm {} is disarmed; see docs/troubleshooting.md",
                alarm.alarm
            );
        }
        if let Some(refusal) = plan.trouble().or(plan.refusal().filter(|_| has_failed)) {
            return format!("{}\n  fix: {}", refusal.observed, refusal.fix);
        }
        match (self.picture.standing(), &plan.end) {
            (_, End::FullSize) => self.afterwards(),
            (_, End::Growing(_)) if self.picture.sight.objects.gate().is_some() => {
                "`open-gate --wait` lets Cluster API in, if it is not running".into()
            }
            (_, End::Growing(shortfall)) => format!("{KEEP_WAITING}; {shortfall}"),
            (Standing::UnderWay(_, phase), _) => self.under_way(phase),
            (Standing::NoHandoff, _) => self.before(),
            (Standing::Unknown(_), _) => {
                "run `etcd-handoff retire --on-handoff` on each legacy control plane, which also answers this command; \
                 else `etcd-handoff status` there shows more"
                    .into()
            }
            (Standing::Complete, _) => plan.refusal().map_or(KEEP_WAITING.into(), |it| it.fix.clone()),
        }
    }

    fn before(&self) -> String {
        const AFTER_AN_ABORT: &str =
            "`open-gate --retry` starts over, and `open-gate --give-up` ends the move";
        match self.picture.sight.objects.machines.as_slice() {
            _ if self.picture.survey.obstacle.is_some() => {
                format!("the handoff was aborted; {AFTER_AN_ABORT}")
            }
            [] => self.arm().unwrap_or(format!("{KEEP_WAITING}, and wait for the first Machine")),
            [only] => self.arm().unwrap_or(format!(
                "wait for {} to begin the handoff; after an abort, {AFTER_AN_ABORT}",
                only.name()
            )),
            _ => format!("the handoff was aborted; {AFTER_AN_ABORT}"),
        }
    }

    fn arm(&self) -> Option<String> {
        let mut unarmed = self.picture.legacy_control_planes();
        unarmed.retain(|node| node.armed == Some(false));
        let names = text::list(unarmed.iter().map(|node| &node.name));
        (!unarmed.is_empty()).then(|| format!("run `etcd-handoff retire --on-handoff` on {names}"))
    }

    fn under_way(&self, phase: Phase) -> String {
        let (survey, places) = (&self.picture.survey, self.picture.places());
        let named = |wanted: &dyn Fn(SeatState, bool) -> bool| {
            places
                .iter()
                .find(|it| wanted(it.state, it.is_silent))
                .and_then(|it| Some((it.name.as_ref()?, it.state)))
        };
        let silent = named(&|state, is_silent| state == SeatState::Verified && is_silent);
        let in_transit = named(&|state, _| matches!(state, SeatState::Joining | SeatState::Leaving));
        let holds = survey
            .goal
            .map_or_else(|| hooks::holds(self.picture.sight.objects.config_spec()), |aim| aim == Aim::Hold);
        match (phase, silent, in_transit, &survey.setback) {
            _ if let Some(obstacle) = &survey.obstacle => obstacle.clone(),
            (Phase::Aborting, ..) => {
                "wait for the abort to end; if it has stopped, `etcd-handoff abort --cluster NAME`".into()
            }
            (Phase::Removing | Phase::Complete, ..) => {
                "wait for the legacy members to go; if that has stopped, `etcd-handoff finish --cluster NAME`"
                    .into()
            }
            (_, Some((name, _)), ..) => {
                format!(
                    "bring {name} back, or take it out with `etcd-handoff abort --machine {name} --cluster NAME`; {OR_BACK}"
                )
            }
            (_, _, Some((name, state)), _) => format!("wait for {name}, which is {state}; {OR_BACK}"),
            (.., Some(setback)) => format!(
                "the handoff holds ({}): {}\n  fix: {}\n  from here, that is `etcd-handoff finish --cluster NAME`",
                setback.name, setback.observed, setback.fix
            ),
            _ if places.iter().any(|it| it.state == SeatState::Open) => {
                format!("{KEEP_WAITING}, which adds the next machine; {OR_BACK}")
            }
            (Phase::Retiring, ..) => format!("wait, since the handoff is going on; {OR_BACK}"),
            _ if holds => self.arm().unwrap_or(format!("`etcd-handoff finish --cluster NAME`; {OR_BACK}")),
            _ => self.arm().unwrap_or(format!(
                "wait; if the handoff has stopped, `etcd-handoff finish --cluster NAME`; {OR_BACK}"
            )),
        }
    }

    fn afterwards(&self) -> String {
        let legacy_workers = self.picture.workers().map(|count| count.legacy);
        let knows_them = self.picture.result().is_some_and(|result| result.legacy_workers.is_some());
        match legacy_workers {
            _ if !self.picture.legacy_control_planes().is_empty() => {
                "`open-gate --delete-legacy-nodes` deletes the legacy control planes' Nodes".into()
            }
            Some(1..) if knows_them => {
                "`open-gate --drain-legacy-workers` replaces the legacy workers, when you are ready".into()
            }
            Some(1..) => "replace the legacy workers with `kubectl drain`, when you are ready".into(),
            Some(0) => self.without_legacy_nodes(),
            None => {
                "unknown: Cluster API runs the control plane, but its Nodes cannot be listed from here".into()
            }
        }
    }

    /// A drain that was waived, or made by hand, may have left a pod without a Node. And a deleted Node can come back.
    fn without_legacy_nodes(&self) -> String {
        let sight = &self.picture.sight;
        let Some((workers, pods)) = sight.workers.as_ref().zip(sight.pods.as_ref()) else {
            return "unknown: the legacy Nodes are gone, but the cluster's pods cannot be listed from here"
                .into();
        };
        let machines = || sight.objects.machines.iter().chain(&workers.machines);
        let named_alike = sight.own_result().into_iter().flat_map(|published| &published.legacy_nodes);
        let back: Vec<_> =
            named_alike.filter(|node| !machines().any(|it| it.runs_node(node))).map(name_of).collect();
        if !back.is_empty() {
            return format!(
                "a legacy control plane's kubelet has registered its Node again; run `systemctl disable --now kubelet` \
                 on {}, then drain and delete that Node with kubectl",
                text::list(back)
            );
        }
        let nodes: Vec<_> = workers.nodes.iter().collect();
        let pending = pods.iter().filter(|pod| !pod.belongs_to_node && !pod.is_terminating);
        let stranded: Vec<_> =
            pending.filter_map(|pod| Some((pod, pod.workload.unschedulable_on(&nodes)?))).collect();
        if stranded.is_empty() {
            return "none; the move is complete".into();
        }
        let (pods, remedies) = (departure::described(&stranded), departure::remedies(&stranded));
        format!("the legacy Nodes are gone, but no Node can run {pods}\n  fix: {remedies}")
    }
}
