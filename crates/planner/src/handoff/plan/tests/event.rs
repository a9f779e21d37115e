//! What the operator does and what goes wrong, in the words that the examples and the seeded runs both use.

use std::str::FromStr;

use super::actor::Actor;
use super::node_actor::NodeActor;
use super::scheduler::Scheduler;
use super::world::control_plane::LegacyNode;
use super::world::machine::{Flaw, Machine};
use crate::etcd::{Alarm, AlarmKind, MemberId};
use crate::handoff::model::{Check, ClosedAdmission, Command, NodeCommand};
use crate::stored_format::Stored;

fn parse<T: FromStr>(word: &str) -> T {
    word.parse().unwrap_or_else(|_| panic!("{word:?} means nothing here"))
}

/// The events after which still nothing has failed.
const HARMLESS: [&str; 21] = [
    "on",
    "prekubeadm",
    "kubeadm",
    "postkubeadm",
    "bootstrap",
    "switch",
    "switch-undo",
    "ail",
    "cure",
    "finish",
    "abort",
    "abort-machine",
    "abort-from-legacy",
    "arm",
    "kill",
    "elect",
    "heal",
    "fix",
    "disarm",
    "start-guardian",
    "close-admission",
];

impl Scheduler {
    /// Commands take the names of skipped checks, `no-snapshot` and `dry-run`. Nodes, members and
    /// machines count from 1. After `on MACHINE`, events are about that new machine.
    pub fn apply(&mut self, words: &[&str]) {
        let postkubeadm = Command::Postkubeadm { hold: words.contains(&"hold") };
        let is_waiver = |word: &&str| word.parse::<Check>().is_ok();
        self.world.has_suffered |=
            !words.first().is_some_and(|it| HARMLESS.contains(it)) || words[1..].iter().any(is_waiver);
        match words {
            ["on", machine, event @ ..] => {
                self.world.turn_to(self.world.hosts().start() + parse::<u8>(machine) - 1);
                self.apply(event)
            }
            ["prekubeadm", flags @ ..] => self.start(Command::Prekubeadm, flags),
            ["kubeadm"] => self.kubeadm_init(),
            ["postkubeadm", flags @ ..] => self.start(postkubeadm, flags),
            ["bootstrap", ..] => {
                self.start(Command::Prekubeadm, &[]);
                self.here().bootstrap = Some(postkubeadm);
            }
            ["switch", flags @ ..] => self.start(Command::Switch, flags),
            ["switch-undo", flags @ ..] => {
                let actor = Actor::new(Command::Undo, false, flags, &self.world, &mut self.numbered);
                match flags.contains(&"dry-run") {
                    true => actor.rehearse(&self.world, &mut self.conditions),
                    false => self.remote = Some(actor),
                }
            }
            ["finish", flags @ ..] => self.start(Command::Finish, flags),
            ["abort", ..] if self.here().command.is_some() || words.contains(&"busy") => {
                let messenger = self.remote.insert(Actor::new(
                    Command::AskToAbort,
                    false,
                    &[],
                    &self.world,
                    &mut self.numbered,
                ));
                messenger.progress.attempt = self.world.machine.state.map(|state| state.attempt);
            }
            ["abort", flags @ ..] => self.start(Command::Abort, flags),
            ["abort-from-legacy", flags @ ..] => self.abort_from_elsewhere(None, flags),
            ["abort-machine", flags @ ..] => {
                self.abort_from_elsewhere(Some(&self.world.machine.node().name), flags)
            }
            ["arm", "all", flags @ ..] => {
                (0..self.nodes.len()).for_each(|it| self.start_on(it, NodeCommand::Arm, flags))
            }
            ["arm", node, flags @ ..] => self.start_on(parse::<usize>(node) - 1, NodeCommand::Arm, flags),
            ["retire", "all"] => {
                (0..self.nodes.len()).for_each(|it| self.start_on(it, NodeCommand::Retire, &[]))
            }
            ["retire", node, flags @ ..] => {
                self.start_on(parse::<usize>(node) - 1, NodeCommand::Retire, flags)
            }
            ["undo", node, flags @ ..] => self.start_on(parse::<usize>(node) - 1, NodeCommand::Undo, flags),
            ["grow", joiners] => self.grow(parse(joiners)),
            ["defect", defect] => self.world.machine.defect = parse(defect),
            ["flaw", flaw] if !matches!(parse(flaw), Flaw::ApiServerDown | Flaw::OverQuota) => {
                self.world.machine.flaws.insert(parse(flaw));
            }
            fault => {
                self.befall(fault);
                self.world.faults += 1;
                let acting = self.world.machine.host;
                for host in self.world.hosts().chain([acting]) {
                    self.world.turn_to(host);
                    self.world.run_kubelet();
                }
            }
        }
    }

    fn start_on(&mut self, index: usize, command: NodeCommand, flags: &[&str]) {
        let actor = NodeActor::new(command, index, flags, &self.world);
        if flags.contains(&"dry-run") {
            return actor.rehearse(&self.world, &mut self.conditions);
        }
        self.nodes[index].saves_no_snapshot |= flags.contains(&"no-snapshot");
        self.world.nodes[index].has_snapshot |= flags.contains(&"no-snapshot");
        self.nodes[index].command = Some(actor);
    }

    fn member(&self, word: &str) -> MemberId {
        match word {
            "nobody" => MemberId(0),
            "new" => self.world.own().map_or(MemberId(0), |own| own.member.id),
            number => self.world.legacy[parse::<usize>(number) - 1],
        }
    }

    fn befall(&mut self, words: &[&str]) {
        match *words {
            ["kill"] => (self.here().command, self.here().guardian, self.remote) = (None, None, None),
            ["start-guardian", ref anyway @ ..] => {
                let (has_place, machine) =
                    (self.world.place_of(&self.world.machine).is_some(), &mut self.world.machine);
                let is_under_way = machine.state.is_some_and(|state| !state.intent.has_ended());
                machine.guardian_installed |= is_under_way && (has_place || !anyway.is_empty());
            }
            ["reimage"] => {
                let Machine { host, node_registered, .. } = self.world.machine;
                (self.world.machine, *self.here()) =
                    (Machine { node_registered, ..Machine::at(host) }, Default::default())
            }
            ["outdated-agent", node] => {
                self.world.nodes.iter_mut().filter(|it| it.name == node).for_each(|it| it.is_outdated = true)
            }
            ["stop-guardian"] => {
                self.here().guardian = None;
                (self.world.machine.guardian_installed, self.world.machine.guardian_signed_in_until) =
                    (false, 0)
            }
            ["reboot" | "destroy"] => self.cut_power(words == ["destroy"]),
            ["sleep", time] => {
                let seconds = parse::<humantime::Duration>(time).as_secs();
                self.world.etcd.now += seconds;
                // Only the new machine sleeps. A legacy node goes on renewing its turn.
                self.world.turn.iter_mut().for_each(|(_, until)| *until += seconds);
            }
            ["flaw", flaw] => _ = self.world.machine.flaws.insert(parse(flaw)),
            ["fix", flaw] => _ = self.world.machine.flaws.remove(&parse(flaw)),
            ["ail", ailment] => _ = self.world.traffic.ailments.insert(parse(ailment)),
            ["cure"] => self.world.traffic.ailments.clear(),
            ["cut", "new"] => self.world.machine.partitioned = true,
            ["heal"] => {
                self.world.legacy.clone().into_iter().for_each(|id| self.world.etcd.set_up(id, true));
                self.world.machines_mut().for_each(|machine| machine.partitioned = false);
                self.world
                    .nodes
                    .iter_mut()
                    .for_each(|node| (node.lease_cut, node.disk_full) = (false, false));
            }
            ["elect", choice] => self.world.etcd.elect(parse::<usize>(choice) - 1),
            ["disarm"] => self.world.etcd.alarms.clear(),
            ["close-admission"] => {
                let closed = ClosedAdmission {
                    format: ClosedAdmission::FORMAT,
                    machine: "doomed".into(),
                    aborted_attempt: None,
                };
                self.world.keys.closed_admission = Some((closed, self.world.etcd.committed as i64))
            }
            ["open-admission"] => self.world.keys.closed_admission = None,
            ["reset"] => self.world.machine.etcd_manifest = false,
            ["delete-record"] => (self.world.keys.record, self.world.keys.version) = (None, None),
            ["join", host] => {
                let name = format!("late-{host}");
                let member = self.world.etcd.add_voter(&name, parse(host));
                self.world.nodes.push(LegacyNode::new(name, parse(host), Some(member), vec![]));
                self.nodes.push(Default::default());
                self.world.added_by_hand.push(member);
            }
            ["replace", member] => self.replace_by_hand(self.member(member)),
            ["node", node, fault] => self.befall_node(parse::<usize>(node) - 1, fault),
            [fault, member] => self.befall_member(self.member(member), fault),
            _ => panic!("{words:?} means nothing"),
        }
    }

    /// `etcdctl member remove`, a reset, and a join at the same address.
    fn replace_by_hand(&mut self, id: MemberId) {
        let world = &mut self.world;
        let Some(old) = world.etcd.server(id).cloned().filter(|_| world.etcd.remove(id, true).is_ok()) else {
            return;
        };
        world.legacy.retain(|legacy| *legacy != id);
        let member = world.etcd.add_voter(&old.member.name, old.host);
        world.added_by_hand.push(member);
        if let Some(index) = world.nodes.iter().position(|node| node.member == Some(id)) {
            world.nodes[index] = LegacyNode::new(old.member.name, old.host, Some(member), vec![]);
            self.nodes[index] = Default::default();
        }
    }

    fn befall_member(&mut self, id: MemberId, fault: &str) {
        let world = &mut self.world;
        match fault {
            "cut" => world.etcd.set_up(id, false),
            "alarm" => world.raise_alarm(id),
            "corrupt" => world.etcd.alarms.push(Alarm { member: id, kind: AlarmKind::Corrupt }),
            "diverge" => world.etcd.server_mut(id).into_iter().for_each(|server| server.diverged = true),
            "stall" => {
                world.etcd.committed += 1;
                world.etcd.server_mut(id).into_iter().for_each(|server| server.stalled = true)
            }
            // A KubeadmControlPlane without the gate removes legacy members; an operator may remove ours.
            "remove" if world.etcd.remove(id, true).is_ok() => {
                world.legacy.retain(|legacy| *legacy != id);
                // With its members, the legacy side loses its hold on a virtual IP.
                world.has_vip &= world.has_legacy_members();
            }
            "remove" => {}
            _ => panic!("{fault:?} means nothing"),
        }
    }

    fn befall_node(&mut self, index: usize, fault: &str) {
        let (node, actors) = (&mut self.world.nodes[index], &mut self.nodes[index]);
        match fault {
            "crashes" => (actors.agent, actors.command) = (None, None),
            "agent-dies" => (actors.agent, actors.agent_is_dead) = (None, true),
            "loses-its-lease" => (node.lease_cut, node.status) = (true, None),
            "fills-its-disk" => node.disk_full = true,
            "is-deleted" => node.is_deleted = true,
            "is-emptied" => node.emptied = true,
            "is-firewalled" => node.firewalled = true,
            "has-an-unreadable-log" => node.log_unreadable = true,
            "uses-the-new-member" => node.etcd_hosts.push(self.world.machine.host),
            "was-retired-by-mistake" => (node.set_aside, node.etcd_set_aside) = (true, true),
            _ => panic!("{fault:?} means nothing"),
        }
    }

    fn cut_power(&mut self, for_good: bool) {
        *self.here() = Default::default();
        self.world.beyond_reach |= for_good && self.world.changed_after_abort && self.world.objects_changed;
        let machine = &mut self.world.machine;
        (machine.kubeadm, machine.rebooted, machine.blocked) = (None, true, false);
        machine.destroyed |= for_good;
    }
}
