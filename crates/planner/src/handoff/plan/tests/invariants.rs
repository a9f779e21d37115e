//! The invariants, judged on the world and not on what an actor believes.

use std::collections::BTreeSet;

use super::world::control_plane::LegacyNode;
use super::world::etcd::{Etcd, Server};
use super::world::machine::Flaw;
use super::world::traffic::Ailment;
use super::world::{PROOF_LIFETIME, World};
use crate::etcd::Member;
use crate::handoff::model::size::tolerance;
use crate::handoff::model::{
    Change, Check, NodeStep, Phase, Place, PlaceState, RunOptions, Standby, Step, Subject,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Invariant {
    /// No step costs quorum, and no voter is added that is not serving and caught up.
    Quorum,
    /// Members go by ID, never while leader: recorded legacy ones going forward, our own going back.
    Removal,
    /// No legacy member goes under an alarm, or without a fresh snapshot and a fresh proof of equal data.
    Proof,
    /// `removing` begins only once the new API server has passed its trial, and every armed node has retired.
    Retirement,
    /// No legacy member is removed unless the vital signs held after the last legacy API server stopped. The
    /// exception is a legacy side that nothing can stop.
    VitalSigns,
    /// No step stops the last API server that serves.
    Service,
    /// Before `removing`, an abort restores the cluster; `aborting` and `removing` exclude each other.
    WayBack,
    /// With several machines, and while nothing has failed, as many members may fail and API servers serve as at the start.
    Strength,
    /// The legacy members lose their quorum only after the proofs, and regain it if the handoff does not go on.
    Tie,
    /// No voter is unaccounted for when the legacy API servers stop.
    Membership,
    /// Once an abort has been asked for, the legacy members stay.
    FinalAbort,
    /// An abort on a machine that has no place ends nobody else's handoff.
    AbortScope,
    /// Once the faults stop, the handoff ends, or waits for a cause that is real.
    Ends,
}

#[derive(Debug)]
pub struct Violation {
    pub invariant: Invariant,
    pub detail: String,
}

pub type Verdict = Result<(), Violation>;

pub fn demand(holds: bool, invariant: Invariant, detail: &str) -> Verdict {
    if holds { Ok(()) } else { Err(Violation { invariant, detail: detail.into() }) }
}

/// When an observation began.
#[derive(Debug, Clone, Copy, Default)]
pub struct Moment {
    tick: u64,
    committed: u64,
    faults: u64,
    an_armed_node_was_stopping: bool,
}

impl Moment {
    pub fn of(world: &World) -> Self {
        let an_armed_node_was_stopping =
            world.nodes.iter().any(|node| node.agent_installed && node.set_aside && node.listens);
        Self {
            tick: world.etcd.now,
            committed: world.etcd.committed,
            faults: world.faults,
            an_armed_node_was_stopping,
        }
    }
}

/// The truth just before a step.
pub struct Before {
    etcd: Etcd,
    phase: Option<Phase>,
    /// The hosts of the machines that have a place, and whether each is leaving.
    places: Vec<(u8, bool)>,
    some_api_served: bool,
    observed: Moment,
    /// A fault came between the observation and the step, which no planner could have known.
    surprised: bool,
}

impl Before {
    pub fn of(world: &World, observed: Moment) -> Self {
        let (etcd, surprised) = (world.etcd.clone(), world.faults != observed.faults);
        let is_leaving = |place: &Place| place.leaving.is_some() || world.phase() == Some(Phase::Aborting);
        let places =
            world.machines().filter_map(|it| Some((it.host, is_leaving(world.place_of(it)?)))).collect();
        Self {
            etcd,
            places,
            phase: world.phase(),
            some_api_served: world.some_api_serves(),
            observed,
            surprised,
        }
    }

    fn foresee(&self, holds: bool, invariant: Invariant, detail: &str) -> Verdict {
        demand(holds || self.surprised, invariant, detail)
    }

    /// For every step of every actor. With `may_stop_the_last`, that is waived or cannot be known.
    fn judge_any(&self, world: &World, may_stop_the_last: bool) -> Verdict {
        self.foresee(
            world.etcd.has_quorum() || !self.etcd.has_quorum(),
            Invariant::Quorum,
            "the step cost quorum",
        )?;
        let serves = world.some_api_serves() || !self.some_api_served || may_stop_the_last;
        self.foresee(serves, Invariant::Service, "the step stopped the last API server")?;
        is_no_weaker(world)
    }

    /// Judges a legacy node's action that has taken effect.
    pub fn judge_node(&self, action: NodeStep, index: usize, world: &World, is_waived: bool) -> Verdict {
        let is_member = world.nodes[index].member.is_some_and(|id| world.etcd.server(id).is_some());
        demand(
            action != NodeStep::Leave || !is_member,
            Invariant::Quorum,
            "a current member's etcd was stopped",
        )?;
        if action == NodeStep::CallOff {
            let was_stopping = matches!(self.phase, Some(Phase::Retiring | Phase::Switched));
            demand(was_stopping, Invariant::WayBack, "a call-off outside `retiring` and `switched`")?;
        }
        self.judge_any(world, is_waived)
    }

    /// Judges an action of the handoff's loop that has taken effect.
    pub fn judge(&self, action: &Step, options: &RunOptions, world: &World) -> Verdict {
        use Invariant::*;
        // Under an alarm an armed node cannot say that it is stopping, and to wait would prolong the alarm.
        let stops_unheard = !self.etcd.alarms.is_empty() && self.observed.an_armed_node_was_stopping;
        self.judge_any(world, stops_unheard || options.waived.has(Check::LegacyApiServer))?;
        let votes = |server: &Server| !server.member.is_learner;
        match action {
            Step::Promote(member) => {
                let learner = self.etcd.server(member.id).expect("etcd promoted it");
                self.foresee(learner.up, Quorum, "the new voter does not serve")?;
                let voters = world.new_members().filter(|it| votes(it)).count();
                let is_open = world.has_opened || world.old_voters() < 2 || voters < world.old_voters();
                self.foresee(is_open, Tie, "the legacy members lost their quorum before the proofs")?;
                demand(learner.applied >= self.observed.committed, Quorum, "the new voter has not caught up")
            }
            Step::RemoveMember(member) => self.judge_removal(member, options, world),
            Step::Enter(phase) => self.judge_entry(*phase, options, world),
            Step::Amend(Change::OpenPlaces, _) => self.judge_opening(options, world),
            Step::Amend(Change::FreePlace(place), _) => {
                let has_voter = world.etcd.voters().any(|voter| place.node.owns(&voter.member));
                demand(!has_voter, WayBack, "a voter outlived its place")
            }
            Step::Amend(Change::EndReturn(None), _) => self.judge_return(options, world),
            Step::Amend(..) if world.phase() != self.phase => {
                self.judge_entry(world.phase().expect("it was written"), options, world)
            }
            Step::StopEtcd => demand(!world.own().is_some_and(votes), Quorum, "a voter's etcd was stopped"),
            Step::DeleteRecord => {
                demand(
                    self.phase == Some(Phase::Aborting),
                    WayBack,
                    "the record was deleted outside `aborting`",
                )?;
                demand(!world.new_members().any(votes), WayBack, "our voter outlived the record")
            }
            _ => Ok(()),
        }
    }

    /// For an `abort` that was run on the new machine at `host`.
    pub fn judge_scope(&self, host: u8, world: &World) -> Verdict {
        let has_ended_it = world.phase() == Some(Phase::Aborting) && self.phase != world.phase();
        let had_a_place = self.places.iter().any(|(placed, _)| *placed == host);
        demand(
            had_a_place || !has_ended_it,
            Invariant::AbortScope,
            "a machine without a place aborted the handoff",
        )
    }

    fn is_fresh(&self, tick: u64) -> bool {
        tick + PROOF_LIFETIME >= self.observed.tick
    }

    fn has_snapshot(&self, options: &RunOptions, world: &World) -> bool {
        !options.wants_snapshot || world.machine.snapshot_written.is_some_and(|tick| self.is_fresh(tick))
    }

    /// A member that differed, and has been removed since, does not count. Nor does a dead one among several.
    fn is_proven(&self, world: &World) -> bool {
        let mut new = world.new_members().filter(|it| it.up || !world.size.is_several()).peekable();
        new.peek().is_some() && new.all(|own| self.is_proven_equal(own, world))
    }

    fn is_proven_equal(&self, own: &Server, world: &World) -> bool {
        !own.diverged
            && world.comparisons.iter().filter(|(_, tick)| self.is_fresh(*tick)).any(|(hashes, _)| {
                let ours = hashes.by_member.iter().find(|(id, _)| *id == own.member.id);
                let mut remaining = hashes.by_member.iter().filter(|(id, _)| self.etcd.server(*id).is_some());
                ours.is_some_and(|(_, ours)| remaining.all(|(_, hash)| hash == ours))
            })
    }

    fn judge_opening(&self, options: &RunOptions, world: &World) -> Verdict {
        self.foresee(
            self.is_proven(world),
            Invariant::Tie,
            "the last places opened without proof of equal data",
        )?;
        demand(
            are_all_fit(options, world),
            Invariant::Tie,
            "the last places opened beside an unfit machine",
        )?;
        let is_armed = |node: &LegacyNode| node.status.is_some() || node.is_deleted || node.agent_installed;
        let are_armed = world.nodes.iter().all(is_armed) || options.waived.has(Check::Retirement);
        demand(
            are_armed || world.has_suffered,
            Invariant::Tie,
            "the last places opened before every node had armed",
        )
    }

    fn judge_withdrawal(&self, member: &Member, world: &World) -> Verdict {
        use Invariant::Removal;
        let gone = self.etcd.server(member.id).expect("it was a member");
        demand(world.hosts().contains(&gone.host), Removal, "a foreign member was removed")?;
        let is_due = !self.places.contains(&(gone.host, false));
        demand(is_due, Removal, "our member went, though it was not to leave")?;
        let is_dead_leaver = |it: &Server| !it.up && self.places.contains(&(it.host, true));
        let is_in_order = !gone.up || member.is_learner || !self.etcd.voters().any(is_dead_leaver);
        self.foresee(is_in_order, Removal, "a live member went before a dead one")
    }

    fn judge_removal(&self, member: &Member, options: &RunOptions, world: &World) -> Verdict {
        use Invariant::*;
        self.foresee(self.etcd.leader != Some(member.id), Removal, "the leader was removed")?;
        if !world.legacy.contains(&member.id) {
            return self.judge_withdrawal(member, world);
        }
        demand(self.phase == Some(Phase::Removing), Removal, "a legacy member went outside `removing`")?;
        self.foresee(self.is_proven(world), Proof, "a legacy member went without proof of equal data")?;
        demand(self.has_snapshot(options, world), Proof, "a legacy member went without a fresh snapshot")?;
        let is_calm = self.etcd.alarms.is_empty() || options.waived.has(Check::Alarm);
        self.foresee(is_calm, Proof, "a legacy member went under an alarm")
    }

    fn judge_entry(&self, to: Phase, options: &RunOptions, world: &World) -> Verdict {
        use Phase::*;
        let allowed = match (self.phase, to) {
            (Some(Joining | Retiring | Returning), Verified)
            | (Some(Verified), Retiring)
            | (Some(Retiring), Switched)
            | (Some(Retiring | Switched), Returning | Removing) => true,
            (Some(Joining | Verified | Retiring | Switched | Returning), Aborting) => true,
            (Some(Removing), Complete) | (Some(Aborting | Switched), Verified) => !world.has_legacy_members(),
            (Some(Removing), Aborting) => world.new_members().count() == 0,
            _ => false,
        };
        demand(allowed, Invariant::WayBack, &format!("the phase went from {:?} to {to:?}", self.phase))?;
        let has_stranger = world.added_by_hand.iter().any(|id| world.etcd.server(*id).is_some());
        let is_excused = options.waived.has(Check::UnknownMember);
        self.foresee(
            !matches!(to, Retiring | Removing) || !has_stranger || is_excused,
            Invariant::Membership,
            "the handoff went on beside a voter that it does not know",
        )?;
        if to != Removing || !world.has_legacy_members() {
            return Ok(());
        }
        self.foresee(
            !world.must_abort(),
            Invariant::FinalAbort,
            "`removing` began after an abort was asked for",
        )?;
        demand(
            self.has_snapshot(options, world),
            Invariant::Proof,
            "`removing` began without a fresh snapshot",
        )?;
        demand(
            are_all_fit(options, world),
            Invariant::Retirement,
            "`removing` began beside an unfit machine",
        )?;
        let is_several = world.size.is_several();
        let is_full = world.places().iter().filter(|it| it.state() == PlaceState::Verified).count()
            == world.size.count();
        demand(is_full, Invariant::Retirement, "`removing` began before every place was verified")?;
        let mut bound = world.nodes.iter().filter(|node| {
            (node.promised || is_several && !node.is_deleted)
                && node.member.is_none_or(|id| world.legacy.contains(&id))
        });
        let have_retired =
            bound.all(|node| node.set_aside && node.has_snapshot) || options.waived.has(Check::Retirement);
        demand(have_retired, Invariant::Retirement, "`removing` began before an armed node had retired")?;
        self.judge_signs(options, world)
    }

    fn judge_signs(&self, options: &RunOptions, world: &World) -> Verdict {
        let has_unarmed = !world.size.is_several() && world.nodes.iter().any(|node| !node.promised);
        // A control plane that the operator keeps on purpose serves on.
        if has_unarmed || options.waived.has(Check::Retirement) || options.waived.has(Check::UnknownMember) {
            return Ok(());
        }
        let (traffic, record) = (&world.traffic, world.keys.record.as_ref().expect("it was written"));
        let (excused, skipped) = (record.switch.as_ref().map(|it| &it.excused), record.group.skipped());
        let counts = |it: Subject| !excused.is_some_and(|all| all.contains(&it)) && !skipped.contains(&it);
        let is_there = !traffic.has(Ailment::WorkerDeleted);
        let is_broken =
            |it: Standby| traffic.leaders.get(&it).is_none_or(|leader| traffic.is_broken(it, leader));
        let is_idle = is_broken(Standby::KubeScheduler) && !traffic.has(Ailment::ProbesRejected);
        for (fails, what) in [
            (
                counts(Subject::Node("worker".into()))
                    && is_there
                    && traffic.worker_renewed <= traffic.legacy_served,
                "the worker",
            ),
            (
                counts(Subject::Lease("apps/operator".into()))
                    && traffic.operator_renewed <= traffic.legacy_served,
                "the operator",
            ),
            (
                counts(Subject::ApiService("v1.metrics".into())) && traffic.has(Ailment::TiedApiService),
                "the APIService",
            ),
            (
                counts(Subject::Machine("new-1".into())) && traffic.has(Ailment::TiedMirrorPods),
                "the mirror pods",
            ),
            (traffic.has(Ailment::TiedWebhook) && !options.waived.has(Check::NewApiServer), "the webhook"),
            (is_broken(Standby::KubeControllerManager) || is_idle, "the controllers"),
        ] {
            self.foresee(
                !fails,
                Invariant::VitalSigns,
                &format!("`removing` began without proof from {what}"),
            )?;
        }
        Ok(())
    }

    /// For a way back that ends without a word of anything that still fails.
    fn judge_return(&self, options: &RunOptions, world: &World) -> Verdict {
        self.judge_entry(Phase::Verified, options, world)?;
        let has_address = !world.traffic.has_new_address_holder || options.waived.has(Check::Endpoint);
        let is_back = world.legacy_api_answers() && has_address;
        let is_excused = !world.has_legacy_members() || options.waived.has(Check::LegacyApiServer);
        self.foresee(
            is_back || is_excused,
            Invariant::WayBack,
            "the way back ended before the legacy side served",
        )
    }
}

fn are_all_fit(options: &RunOptions, world: &World) -> bool {
    let needs_a_backend = !world.has_vip && !options.waived.has(Check::Endpoint);
    world.placed_machines().all(|machine| {
        (!machine.lacks_a_webhook() || options.waived.has(Check::NewApiServer))
            && !(needs_a_backend && machine.has(Flaw::NotInTheBalancer))
    })
}

/// Judged after every step, and every tick.
pub fn is_no_weaker(world: &World) -> Verdict {
    if world.has_suffered || !world.size.is_several() {
        return Ok(());
    }
    let (members, api_servers) = (tolerance(world.legacy.len()), world.nodes.len().min(world.size.count()));
    // A switch leaves the API servers of a hold, less those that the operator takes out.
    let staying = world.places().iter().filter(|it| it.state() == PlaceState::Verified).count();
    let has_switched =
        world.keys.record.as_ref().is_some_and(|it| it.switch.is_some()) || world.places().is_empty();
    let api_servers = if has_switched { api_servers.min(staying) } else { api_servers };
    demand(
        world.etcd.tolerance() >= members,
        Invariant::Strength,
        "etcd tolerates fewer failures than at the start",
    )?;
    demand(world.serving_api_servers() >= api_servers, Invariant::Strength, "too few API servers serve")
}

pub fn as_found(world: &World) -> Verdict {
    use Invariant::WayBack;
    let members: BTreeSet<_> = world.etcd.voters().map(|voter| &voter.member.id).collect();
    demand(
        members == world.legacy.iter().chain(&world.added_by_hand).collect(),
        WayBack,
        "the voters are not the legacy members",
    )?;
    // An add that lands after an abort from elsewhere, just before its machine dies, leaves a learner
    // that only `check` can point out.
    demand(
        world.machines().all(|it| world.member_of(it).is_none() || it.destroyed),
        WayBack,
        "our learner is left",
    )?;
    let has_node = world.machines().any(|machine| machine.node_registered);
    demand(!has_node || world.beyond_reach, WayBack, "a new machine's Node is left")?;
    demand(!world.objects_changed || world.beyond_reach, WayBack, "the objects are not restored")?;
    demand(world.etcd.alarms.is_empty(), WayBack, "our alarm stands")?;
    demand(
        world.keys.record.as_ref().map(|record| record.attempt) == world.earlier,
        WayBack,
        "the earlier record is lost",
    )?;
    let is_broken = |(controller, leader): (&Standby, _)| world.traffic.is_broken(*controller, leader);
    demand(!world.traffic.leaders.iter().any(is_broken), WayBack, "a broken controller still leads")?;
    let mut with_etcd = world.nodes.iter().filter(|node| node.reaches(&world.etcd));
    demand(with_etcd.all(|node| node.serves(&world.etcd)), WayBack, "a legacy API server has not come back")
}

pub fn handed_over(world: &World) -> Verdict {
    demand(
        !world.has_legacy_members() && world.has_published(),
        Invariant::Ends,
        "complete, with work left",
    )?;
    // A member that someone else removed before this handoff began is none of its business.
    let was_legacy = |id| world.keys.record.as_ref().is_some_and(|record| record.legacy.has_member(id));
    let mut taking_part = world.nodes.iter().filter(|node| node.member.is_none_or(was_legacy));
    let has_left = taking_part.all(|node| !node.agent_installed || node.log_unreadable);
    demand(has_left, Invariant::Ends, "an armed node has not left")
}
