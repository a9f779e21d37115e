//! While the gate is closed, creates one twin for each open place, one at a time.

use std::time::Duration;

use super::machines::{Assignment, participants_in};
use super::{Planner, Rule, require};
use crate::gate::cluster_api::KubeadmConfig;
use crate::gate::twin::objects::Twin;
use crate::gate::twin::{ATTEMPT_LABEL, PLACE_LABEL, placement, rules};
use crate::gate::{End, Machine, Part, Probe, Reason, Step, TwinSources, refusals};
use crate::handoff::model::{PlaceState, ProgressConfigMap, Size};
use crate::refusal::Refusal;

/// How long a Machine may take to boot. Bare metal can take longer, so an overdue Machine is only reported.
const REPORTS_WITHIN: Duration = Duration::from_mins(15);

impl Planner<'_> {
    pub(super) fn can_have_twins(&self, size: Size) -> Rule {
        let refusals = rules::refusals(&self.objects.control_plane.spec, size);
        refusals.into_iter().next().map_or(Ok(()), |refusal| Err(refusal.into()))
    }

    /// Returns `Ok` only if no handoff to several machines is under way. Otherwise it says what to wait for.
    pub(super) fn grow(&mut self) -> Rule {
        let machines = &self.objects.machines;
        let Some(progress) = self.seen.under_way() else {
            let is_aborted = self.has_several() && !self.may_have_completed();
            return require(!is_aborted, End::Await(refusals::no_handoff(machines)));
        };
        let under_way = || End::Await(refusals::under_way(progress));
        require(progress.phase.is_a_hold(), under_way())?;
        // A Machine without an address is known only once its Node has registered.
        let has_no_node = |name: &str| self.seen.progress_nodes.iter().all(|node| node.name() != name);
        let is_registering =
            progress.machines.iter().any(|it| it.state == PlaceState::Joining && has_no_node(&it.name));
        let assignment = self.assign(&participants_in(progress)).map_err(|unmatched| {
            if is_registering && machines.iter().any(Machine::is_anonymous) { under_way() } else { unmatched }
        })?;
        if self.goal.wait {
            let note = |it: &Machine| Some((it.id(), it.status.inferred_node.clone()?));
            self.steps.extend(
                machines.iter().filter_map(note).map(|(machine, node)| Step::NoteNode { machine, node }),
            );
        }
        self.has_no_failed_machine(progress, &assignment)?;
        if let Some(booting) = assignment.unplaced.first() {
            return Err(End::Await(refusals::booting(booting)));
        }
        let all_are_verified = progress.machines.iter().all(|it| it.state == PlaceState::Verified);
        require(all_are_verified && progress.machines.len() < progress.places_open, under_way())?;

        self.can_have_twins(progress.places_wanted)?;
        let original = &machines[0];
        require(
            original.is_up_to_date(&self.objects.control_plane),
            End::Await(refusals::outdated(original)),
        )?;
        if self.goal.wait {
            self.make_twin(original, progress)?;
        }
        Err(under_way())
    }

    fn has_no_failed_machine(&mut self, progress: &ProgressConfigMap, assignment: &Assignment<'_>) -> Rule {
        if let Some(setback) = &progress.setback {
            self.warnings.push(format!("the handoff was {}", Refusal::from(setback.clone())));
        }
        let of_placed = progress.machines.iter().zip(&assignment.placed).filter_map(|(place, machine)| {
            // A joining machine is silent until its guardian has started, so it does not count as down.
            let is_down = place.is_silent && place.state != PlaceState::Joining;
            let deleting = machine.is_deleting().then(|| refusals::deleting(machine, Some(place)));
            deleting.or(is_down.then(|| refusals::silent(place)))
        });
        let (leaving, booting): (Vec<&Machine>, _) =
            assignment.unplaced.iter().partition(|it| it.is_deleting());
        let problems: Vec<_> = of_placed.chain(booting.iter().filter_map(|it| self.problem_of(it))).collect();
        problems.iter().for_each(|problem| self.warn_of(problem));
        // A `--retry` may be deleting a Machine that holds no place, so that is awaited without a warning.
        let leaving = leaving.first().map(|machine| refusals::deleting(machine, None));
        leaving.into_iter().chain(problems).next().map_or(Ok(()), |problem| Err(End::Await(problem)))
    }

    fn problem_of(&self, booting: &Machine) -> Option<Refusal> {
        if let Some(failure) = self.seen.failure_of(booting) {
            return Some(refusals::machine_failed(Reason::MachineFailed, booting, failure));
        }
        let is_overdue = booting.created()? < self.seen.now - REPORTS_WITHIN;
        is_overdue.then(|| refusals::never_reported(booting, REPORTS_WITHIN))
    }

    /// The KubeadmConfig is created in a pass of its own. It fixes the twin's name, so two concurrent runs then agree
    /// on the older one. The Machine is created last, so that nothing boots from an incomplete twin.
    fn make_twin(&mut self, original: &Machine, progress: &ProgressConfigMap) -> Rule {
        let objects = self.objects;
        let TwinSources { configs, template, random } =
            self.seen.twin_sources.as_ref().ok_or(Probe::TwinSources)?;
        let bootstrap = &original.spec.bootstrap;
        let original_config = configs.iter().find(|config| config.name() == bootstrap.config_ref.name);
        let Some((original_config, copied_from)) = original_config.zip(bootstrap.data_secret_name.clone())
        else {
            return Err(End::Await(refusals::outdated(original)));
        };

        let is_free = |place: &usize| progress.machines.iter().all(|it| it.place != *place);
        let place = (1..=progress.places_open).find(is_free).unwrap_or_default().to_string();
        let attempt = progress.attempt.0.to_string();
        let labels = [(ATTEMPT_LABEL, attempt.as_str()), (PLACE_LABEL, &place)];
        let incomplete = configs.iter().filter(|config| self.is_incomplete_twin(config));
        let (fitting, stale): (Vec<_>, Vec<_>) =
            incomplete.partition(|config| labels.iter().all(|(key, value)| config.label(key) == Some(value)));
        self.steps.extend(stale.iter().map(|config| Step::DiscardTwin(config.id())));

        let begun = fitting.into_iter().min_by_key(|config| (config.created(), config.name()));
        let name = begun.map_or_else(|| placement::name(objects, random), |config| config.name().into());
        let twin = Twin { name: &name, labels, original, objects };
        let mut create = |part, object| self.steps.push(Step::Create { part, name: name.clone(), object });
        match begun {
            None => create(Part::Config, twin.config(original_config)),
            Some(config) => {
                create(Part::BootstrapData { copied_from }, twin.secret(config));
                create(Part::Infrastructure, twin.infrastructure(template));
                create(Part::Machine, twin.machine());
            }
        }
        Ok(())
    }

    /// Whether this KubeadmConfig is that of a twin whose Machine was never created.
    fn is_incomplete_twin(&self, config: &KubeadmConfig) -> bool {
        config.label(PLACE_LABEL).is_some()
            && !config.is_deleting()
            && !config.is_owned_by("Machine")
            && self.objects.machines.iter().all(|machine| machine.name() != config.name())
    }
}
