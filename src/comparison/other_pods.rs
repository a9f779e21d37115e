//! The static pods that kubeadm did not write, and whether the control plane depends on them.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clients::kubeadm::standard::STATIC_PODS;
use clients::kubeadm::static_pod::is_hidden;
use clients::kubeadm::{Component, MANIFESTS, StaticPod};
use clients::{files, yaml};
use planner::handoff::model::WarningName;
use planner::harm::Harm;
use planner::text::is_listed;

use super::change::{Area, Change};
use super::manifest::Manifest;
use super::reach::{self, Service};
use super::{LegacyPods, NewPods, settings};
use crate::handoff::checks::{Findings, NewDisk};

/// The endpoint's holder is judged, and reported, apart.
pub const HOLDERS: &str = "haproxy keepalived kube-vip";

#[derive(Clone)]
pub struct OtherPod {
    pub name: String,
    pub path: PathBuf,
    /// `None` if the manifest is not known, or if a machine has yet to fill it in.
    pub pod: Option<StaticPod>,
}

impl OtherPod {
    /// `None` for a file that the kubelet skips, and for kubeadm's own pods.
    pub fn of(path: PathBuf, content: Option<Vec<u8>>) -> Option<Self> {
        let manifest = content.and_then(|content| yaml::parse_mapping(&content).ok());
        let pod = manifest.and_then(|manifest| StaticPod::new(path.clone(), manifest).ok());
        let name = pod.as_ref().map_or(path.file_stem()?.to_str()?, StaticPod::name).to_owned();
        let is_kubeadms = STATIC_PODS.iter().any(|component| component.to_string() == name);
        (!is_hidden(&path) && !is_kubeadms && !name.is_empty()).then_some(Self { name, path, pod })
    }

    pub fn provides(&self, service: &Service) -> bool {
        !is_listed(HOLDERS, &self.name) && self.pod.as_ref().is_some_and(|pod| service.is_provided_by(pod))
    }
}

pub fn on_this_node() -> Result<Vec<OtherPod>> {
    let load =
        |path: PathBuf| OtherPod::of(path.clone(), reach::read_here(&path)).filter(|it| it.pod.is_some());
    Ok(files::entries(Path::new(MANIFESTS))?.into_iter().filter_map(load).collect())
}

pub fn changes(legacy: &LegacyPods, new: &NewPods, disk: &NewDisk, findings: &mut Findings) -> Vec<Change> {
    let needs = needs(new, disk);
    let mut changes = Vec::new();
    for old in &legacy.others {
        let setting = format!("the static pod {}", old.path.display());
        match (&old.pod, new.others.iter().find(|it| it.name == old.name)) {
            (Some(before), Some(OtherPod { pod: Some(after), .. })) => {
                let [before, after] = [before, after].map(Manifest::of);
                changes.extend(settings::all(
                    Area::ControlPlane,
                    &old.name,
                    &before,
                    &after,
                    &legacy.identity,
                ));
            }
            (_, Some(_)) => {}
            (_, None) => {
                let change = Change::of(Area::ControlPlane, setting, Some("running".into()), None);
                let is_unmet =
                    |service| old.provides(service) && !new.others.iter().any(|it| it.provides(service));
                changes.push(match needs.iter().find(|(_, service)| is_unmet(service)) {
                    None => change.noting("add it to `files` if it is needed"),
                    Some((user, service)) => {
                        // A kubeadm config alone does not tell which static pods the machine has.
                        let harm = (!matches!(disk, NewDisk::Unknown)).then_some(Harm::Breakage);
                        change.noting(format!("{user} calls it at {service}")).harming(harm, "")
                    }
                });
            }
        }
    }
    let is_new =
        |it: &&OtherPod| !is_listed(HOLDERS, &it.name) && legacy.others.iter().all(|old| old.name != it.name);
    for added in new.others.iter().filter(is_new).filter(|_| !legacy.has_only_flags) {
        let setting = format!("the static pod {}", added.path.display());
        changes.push(Change::of(Area::ControlPlane, setting, None, Some("running".into())));
    }

    for (user, service) in &needs {
        let is_there = matches!((service, disk), (Service::Socket(path), NewDisk::Here) if path.exists());
        if !is_there && !legacy.others.iter().chain(&new.others).any(|it| it.provides(service)) {
            let warning =
                format!("{user} calls a program at {service}; the machine image or a DaemonSet must run it");
            findings.warn(WarningName::Changes, warning);
        }
    }
    changes
}

fn needs(new: &NewPods, disk: &NewDisk) -> Vec<(Component, Service)> {
    let of = |(component, pod): &(Component, StaticPod)| {
        let services = reach::services(pod, &reach::files(pod, |path| disk.read(path)), new.api_port);
        Vec::from_iter(services.into_iter().map(|service| (*component, service)))
    };
    new.all.iter().flat_map(of).collect()
}
