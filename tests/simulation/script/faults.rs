//! What goes wrong in the stormy part.

use etcd_handoff::handoff::observation::EndpointKind;
use etcd_handoff::handoff::plan::Goal;
use etcd_handoff::handoff::record::Phase;

use super::Simulation;
use crate::actor::Actor;

impl Simulation {
    pub(super) fn misbehave(&mut self) {
        if self.storm.is_none_or(|one_in| self.random.u32(..one_in) != 0) {
            return;
        }
        let some_legacy = self.world.legacy.get(self.random.usize(..self.world.legacy.len().max(1))).copied();
        let what = match self.random.u8(..40) {
            0..6 => return self.start(Goal::Finish),
            6..8 => return self.start(Goal::Abort),
            8..10 => return self.abort_from_legacy(),
            10..15 if self.lock_is_free() => return self.prekubeadm(),
            10..15 => return,
            15..19 => {
                (self.command, self.guardian, self.remote) = (None, Actor::new(Goal::Guard, true), None);
                "every etcd-handoff is killed"
            }
            19..23 => {
                self.world.etcd.elect(self.random.usize(..));
                "an election"
            }
            23..27 => {
                some_legacy.into_iter().for_each(|id| self.world.etcd.set_up(id, false));
                "a legacy member is cut off"
            }
            27..32 => {
                self.world.legacy.clone().into_iter().for_each(|id| self.world.etcd.set_up(id, true));
                self.world.machine.partitioned = false;
                "every partition heals"
            }
            32..34 => {
                self.world.machine.partitioned = true;
                "the first machine is cut off"
            }
            34..36 => self.power_cut(false),
            36 => self.power_cut(true),
            _ => self.remove_behind_our_back(),
        };
        self.world.faults += 1;
        self.world.run_kubelet();
        trace!(self, "-- {what}");
    }

    fn power_cut(&mut self, for_good: bool) -> &'static str {
        (self.command, self.guardian, self.post_pending) = (None, Actor::new(Goal::Guard, true), false);
        self.world.beyond_reach |= for_good && self.world.changed_after_abort && self.world.objects_changed;
        let machine = &mut self.world.machine;
        (machine.kubeadm, machine.rebooted, machine.blocked) = (None, true, false);
        machine.destroyed |= for_good;
        if for_good { "the first machine is destroyed" } else { "the first machine reboots" }
    }

    /// A KubeadmControlPlane without the gate removes legacy members; an operator may remove ours.
    fn remove_behind_our_back(&mut self) -> &'static str {
        let world = &mut self.world;
        let victim = match world.own().map(|own| (own.member.id, own.up && !own.member.is_learner)) {
            Some((_, true)) if world.node_registered && self.random.u8(..4) > 0 => {
                world.legacy.iter().copied().find(|id| world.etcd.server(*id).is_some())
            }
            Some((own, _)) if world.phase().is_some_and(Phase::is_reversible) && self.command.is_none() => {
                Some(own)
            }
            _ => None,
        };
        match victim.filter(|id| world.etcd.remove(*id, true).is_ok()) {
            Some(removed) => {
                world.legacy.retain(|id| *id != removed);
                // With its members, the legacy side loses its hold on a virtual IP.
                world.endpoint_kind =
                    if world.legacy.is_empty() { EndpointKind::Balancer } else { world.endpoint_kind };
                "someone else removes a member"
            }
            None => "someone else fails to remove a member",
        }
    }
}
