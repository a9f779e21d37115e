//! Behind the closed gate: one twin for each open place, one at a time.

use std::time::Duration;

use serde_json::Value;

use super::draft::{Draft, Rule, require};
use super::seating::{Seating, holders_in};
use crate::capi::gate::machine::{Machine, PLACE_LABEL};
use crate::capi::gate::refusals::{self, GateReason};
use crate::capi::gate::sight::{Materials, Probe, created};
use crate::capi::gate::step::{End, Part, Step};
use crate::capi::gate::twin::blueprint::{Blueprint, Vacancy};
use crate::capi::gate::twin::placement;
use crate::capi::gate::twin_refusals;
use crate::capi::twin_rules;
use crate::handoff::model::group::PlaceState;
use crate::handoff::model::progress::ProgressConfigMap;
use crate::handoff::model::record::Phase;
use crate::handoff::model::size::Size;
use crate::kube::{is_deleting, items, name_of};
use crate::refusal::Refusal;
use crate::rule::answer;

/// Ample for a cloud. Bare metal can take longer, so this only names the Machine.
const REPORTS_WITHIN: Duration = Duration::from_secs(15 * 60);

impl<'a> Draft<'a> {
    pub fn can_have_twins(&self, size: Size) -> Rule {
        twin_rules::refusals(&self.sight.objects.control_plane, size)
            .into_iter()
            .next()
            .map_or(Ok(()), answer)
    }

    /// Holds only if no handoff to several machines is under way. Else it says what is awaited.
    pub fn grow(&mut self, may_create: bool) -> Rule {
        let machines = &self.sight.objects.machines;
        let Some(bulletin) = self.bulletin() else {
            let is_aborted = machines.len() > 1 && !self.may_have_completed();
            return require(!is_aborted, End::Await(twin_refusals::no_handoff(machines)));
        };
        let under_way = || End::Await(twin_refusals::under_way(bulletin));
        require(bulletin.phase == Phase::Verified, under_way())?;
        let seating = self.seating(&holders_in(bulletin))?;
        self.nothing_is_amiss(bulletin, &seating)?;
        if let Some(booting) = seating.placeless.first() {
            return Err(End::Await(twin_refusals::booting(booting)));
        }
        let all_are_verified = bulletin.machines.iter().all(|it| it.state == PlaceState::Verified);
        require(all_are_verified && bulletin.machines.len() < bulletin.places_open, under_way())?;

        self.can_have_twins(bulletin.places_wanted)?;
        let model = &machines[0];
        require(
            model.is_up_to_date(&self.sight.objects.control_plane),
            End::Await(twin_refusals::outdated(model)),
        )?;
        if may_create {
            let is_free = |place: &usize| bulletin.machines.iter().all(|it| it.place != *place);
            let place = (1..).find(is_free).unwrap_or_default();
            self.make_twin(model, Vacancy { attempt: bulletin.attempt, place })?;
        }
        Err(under_way())
    }

    /// These need the operator.
    fn nothing_is_amiss(&mut self, bulletin: &ProgressConfigMap, seating: &Seating<'_>) -> Rule {
        if let Some(setback) = &bulletin.setback {
            self.warnings.push(format!("the handoff was {}", Refusal::from(setback.clone())));
        }
        let of_placed = bulletin.machines.iter().zip(&seating.placed).filter_map(|(occupant, machine)| {
            // A guardian signs in some time after its machine has claimed a place.
            let is_down = occupant.is_silent && occupant.state != PlaceState::Joining;
            let deleting = machine.is_deleting().then(|| twin_refusals::deleting(machine, Some(occupant)));
            deleting.or(is_down.then(|| twin_refusals::silent(occupant)))
        });
        let of_placeless = seating.placeless.iter().filter_map(|machine| self.trouble_of(machine));
        let troubles: Vec<_> = of_placed.chain(of_placeless).collect();
        troubles.iter().for_each(|trouble| self.call_attention_to(trouble));
        if let Some(leaving) = seating.placeless.iter().find(|machine| machine.is_deleting()) {
            return Err(End::Await(twin_refusals::deleting(leaving, None)));
        }
        troubles.into_iter().next().map_or(Ok(()), |trouble| Err(End::Await(trouble)))
    }

    fn trouble_of(&self, placeless: &Machine) -> Option<Refusal> {
        if placeless.is_deleting() {
            return None;
        }
        if let Some(failure) = self.sight.failure_of(placeless) {
            return Some(refusals::machine_failed(GateReason::MachineFailed, placeless, failure));
        }
        let is_overdue =
            created(&placeless.0).is_some_and(|created| self.sight.now > created + REPORTS_WITHIN);
        is_overdue.then(|| twin_refusals::never_reported(placeless, REPORTS_WITHIN))
    }

    /// The KubeadmConfig is a round of its own. It gives the twin its name, and two runs that each
    /// made one then agree on the older. The Machine is last, so nothing boots from half a twin.
    fn make_twin(&mut self, model: &Machine, vacancy: Vacancy) -> Rule {
        let objects = &self.sight.objects;
        let materials = self.sight.materials.as_ref().ok_or(Probe::Materials)?;
        let Materials { configs, template, infrastructure, random } = materials;
        let bootstrap = &model.0["spec"]["bootstrap"];
        let models_config = configs.iter().find(|config| bootstrap["configRef"]["name"] == name_of(config));
        let (Some(models_config), Some(models_data)) = (models_config, bootstrap["dataSecretName"].as_str())
        else {
            return Err(End::Await(twin_refusals::outdated(model)));
        };

        let (fitting, stale): (Vec<_>, Vec<_>) = configs
            .iter()
            .filter(|it| self.is_half_made(it))
            .partition(|config| vacancy.is_filled_by(config));
        let discard = |config: &Value| Step::DiscardTwin {
            config: config.clone(),
            infrastructure: infrastructure.clone(),
        };
        self.steps.extend(stale.into_iter().map(discard));

        let begun = fitting.into_iter().min_by_key(|config| (created(config), name_of(config)));
        let name = begun.map_or_else(|| placement::name(objects, random), |config| name_of(config).into());
        let twin = Blueprint { name: &name, vacancy, model, objects };
        let mut create = |part, object| self.steps.push(Step::Create { part, object });
        match begun {
            None => create(Part::Config, twin.config(models_config)),
            Some(config) => {
                create(Part::BootstrapData { copied_from: models_data.into() }, twin.secret(config));
                create(Part::Infrastructure(infrastructure.clone()), twin.infrastructure(template));
                create(Part::Machine, twin.machine(placement::failure_domain(objects)));
            }
        }
        Ok(())
    }

    /// Whether this KubeadmConfig is that of a twin whose Machine was never created.
    fn is_half_made(&self, config: &Value) -> bool {
        let metadata = &config["metadata"];
        metadata["labels"][PLACE_LABEL].is_string()
            && !is_deleting(config)
            && items(&metadata["ownerReferences"]).iter().all(|owner| owner["kind"] != "Machine")
            && self.sight.objects.machines.iter().all(|machine| machine.name() != name_of(config))
    }
}
