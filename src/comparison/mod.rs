//! Compares a legacy control plane's static pods, whole, with those that kubeadm will write on a new machine.
//!
//! `generate template`, `check` and `prekubeadm` all use it. Nothing is compared by a list of settings: a field is
//! passed over only if it is the same once the new machine's name and address are the legacy node's.

pub mod change;
mod files;
pub mod identity;
mod legacy;
pub mod manifest;
mod new_pods;
mod other_pods;
pub mod reach;
pub mod settings;

use clients::kubeadm::init_config::InitConfig;
use clients::kubeadm::{Component, StaticPod};
use planner::handoff::model::{Check, WarningName};
use planner::harm::{self, Harm};
use planner::text::is_listed;

use self::change::{Area, Change};
pub use self::legacy::{ExternalEtcd, LegacyPods};
use self::manifest::Manifest;
pub use self::new_pods::{NewPods, as_if_on};
pub use self::other_pods::{OtherPod, on_this_node as other_pods_on_this_node};
use crate::handoff::checks::{Findings, NewDisk, Planned};

/// With external etcd, these flags of the API server change in every move.
const TO_EXTERNAL_ETCD: &str = "etcd-cafile etcd-certfile etcd-keyfile etcd-servers";

/// Every difference between the two sides. None, with a refusal, if the new side is not known.
pub fn changes(legacy: &LegacyPods, planned: &Planned, findings: &mut Findings) -> Vec<Change> {
    let new = match &planned.pods {
        Ok(new) => new,
        Err(cause) => {
            let observed =
                format!("kubeadm cannot write the new static pods, so they were not compared: {cause}");
            let fix = "install the cluster's release of kubeadm here; or correct the config and its patches";
            findings.refuse(Check::KubeadmPreflight, observed, fix);
            return Vec::new();
        }
    };
    new.doubts.iter().for_each(|doubt| findings.warn(WarningName::Changes, doubt));
    let mut changes = Vec::new();
    for (component, pod) in &new.all {
        if legacy.identity.address != Some(new.address) {
            listens_elsewhere(*component, pod, legacy, findings);
        }
        changes.extend(of_component(*component, (pod, new), legacy, (planned.config, &planned.disk)));
    }
    changes.extend(other_pods::changes(legacy, new, &planned.disk, findings));
    if new.has_unknown_patches {
        changes.iter_mut().for_each(|change| change.refused_by = None);
    }
    changes
}

fn of_component(
    component: Component,
    (new_pod, new_pods): (&StaticPod, &NewPods),
    legacy: &LegacyPods,
    (config, disk): (&InitConfig, &NewDisk),
) -> Vec<Change> {
    let area = if component == Component::Etcd { Area::Etcd } else { Area::ControlPlane };
    let name = component.to_string();
    let Some(old_pod) = legacy.of(component) else {
        let Some(member) = legacy.external_etcd.as_ref().filter(|_| component == Component::Etcd) else {
            return Vec::new();
        };
        let new = new_pods.as_if_on(&member.identity, new_pod);
        let [old, new] = member.comparable_with(new.flags, config);
        return settings::flags(area, &name, &old, &new, &member.identity);
    };

    let (mut old, mut new) = (Manifest::of(old_pod), new_pods.as_if_on(&legacy.identity, new_pod));
    old.align_with(&mut new, component);
    if legacy.of(Component::Etcd).is_none() {
        [&mut old, &mut new]
            .into_iter()
            .for_each(|it| it.flags.retain(|name, _| !is_listed(TO_EXTERNAL_ETCD, name)));
    }
    if legacy.has_only_flags {
        return settings::flags(area, &name, &old.flags, &new.flags, &legacy.identity);
    }
    let api_servers = legacy.of(Component::KubeApiserver).zip(new_pods.of(Component::KubeApiserver));
    if api_servers.is_some_and(|(of_old, of_new)| {
        old.has_usual_image(component, of_old) && new.has_usual_image(component, of_new)
    }) {
        // The version and the repository are changes of their own.
        new.image.clone_from(&old.image);
    }
    let mut changes = settings::all(area, &name, &old, &new, &legacy.identity);
    if legacy.is_this_node {
        changes.extend(files::changes(area, &name, old_pod, (new_pod, disk)));
    }
    changes
}

/// A flag that was copied with the legacy node's address is no difference, but no other machine can use it.
fn listens_elsewhere(component: Component, pod: &StaticPod, legacy: &LegacyPods, findings: &mut Findings) {
    for (flag, value) in pod.flags() {
        let is_the_legacy_nodes = legacy.identity.address.is_some_and(|it| identity::mentions(value, it));
        if is_listed("*bind-address listen-*", flag) && is_the_legacy_nodes {
            let observed = format!(
                "the new {component} has --{flag} with the legacy node's address, so it would not start"
            );
            findings.refuse(Check::HarmfulChange, observed, "remove that flag, or listen on 0.0.0.0 or ::");
        }
    }
}

/// Refuses each change that does harm, and warns of the others, unless every move makes them.
pub fn report(changes: &[Change], findings: &mut Findings) {
    findings.judges([Check::HarmfulChange]);
    findings.judges([WarningName::Changes]);
    // A check of that flag alone has said more about it.
    let has_refused =
        |check: &Check| *check != Check::HarmfulChange && findings.refusals.iter().any(|it| it.is(*check));
    let settled: Vec<_> = changes.iter().filter_map(|change| change.refused_by).filter(has_refused).collect();
    for change in changes.iter().filter(|change| !change.comes_with_every_move) {
        match change.refused_by.filter(|check| !settled.contains(check)) {
            Some(check) => {
                let fix = format!(
                    "keep it as it is, as `etcd-handoff generate template` does where it can; if the change is meant, \
                     give that command or prekubeadm --skip-check {check}"
                );
                findings.refuse(check, change.to_string(), fix);
            }
            None if change.area == Area::AddOn => findings.warn(WarningName::AddOns, change.to_string()),
            None => findings.warn(WarningName::Changes, change.to_string()),
        }
    }
}

impl Change {
    /// Has the change refused, if it does harm. `flag` is the flag that it comes from, or empty.
    pub fn harming(self, harm: Option<Harm>, flag: &str) -> Self {
        let Some(harm) = harm else { return self };
        let note = self.note.iter().map(|note| format!("{note}; ")).collect::<String>() + &harm.to_string();
        Self { refused_by: Some(harm::check_for(flag)), note: Some(note), ..self }
    }
}
