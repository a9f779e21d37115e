//! The files that a template carries over for a static pod, and the other static pods that it calls.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clients::files;
use clients::kubeadm::{MANIFESTS, PKI, StaticPod, standard};
use clients::pki::Certificate;
use planner::text::is_listed;

use super::ControlPlane;
use crate::capi::allowlist::file::allows_configuration;
use crate::capi::node_file::{NodeFile, is_plain_path};
use crate::comparison::identity::mentions;
use crate::comparison::manifest::{Manifest, certificates_of, is_for_certificates};
use crate::comparison::other_pods_on_this_node;
use crate::comparison::reach::{self, OUTPUTS};
use crate::comparison::settings::is_own_field;

/// Bootstrap data has to fit into a Secret, and on most clouds into much less.
const MAX_FILE_BYTES: u64 = 256 << 10;
const MAX_FILES_IN_VOLUME: usize = 20;
/// A bundle with more certificates is taken for a copy of the system's trust store.
const MAX_CERTIFICATES: usize = 20;

#[derive(Default)]
pub struct Collector {
    /// By their paths on a new machine.
    files: BTreeMap<PathBuf, NodeFile>,
    warnings: BTreeSet<String>,
}

impl Collector {
    /// Adds the files of a pod, for which kubeadm writes `usual`, and the static pods that it calls. Returns the
    /// name and path of each volume of legacy certificates that one of those files lies in.
    pub fn add(
        &mut self,
        pod: &StaticPod,
        is_carried: impl Fn(&str) -> bool,
        usual: &Manifest,
        node: &ControlPlane,
    ) -> Result<BTreeSet<(String, String)>> {
        let (pki, mut kept_volumes) = (certificates_of(pod), BTreeSet::new());
        let reached = reach::files(pod, reach::read_here);
        // A flag that names one of kubeadm's files is pointed at the new machine's.
        let is_kubeadms =
            |file: &reach::File| file.named_by.is_none() && standard::is_made_by_kubeadm(&file.path, &pki);
        for file in reached.iter().filter(|file| is_carried(&file.setting) && !is_kubeadms(file)) {
            let Some(source) = &file.on_the_node else { continue };
            let holders = pod.fields.host_volumes().filter(|(_, path)| source.starts_with(path));
            let holder = holders.max_by_key(|(_, path)| path.components().count());
            let is_in_kubeadms_volume = holder
                .is_some_and(|(name, _)| usual.volumes.values().any(|it| it.name == name))
                && usual.volumes.keys().any(|at| file.path.starts_with(at));
            self.add_file(pod, source, if is_in_kubeadms_volume { &file.path } else { source }, node)?;
            let holder = holder.filter(|(name, _)| is_for_certificates(name) && !is_in_kubeadms_volume);
            let holder = holder.filter(|_| !usual.volumes.keys().any(|at| file.path.starts_with(at)));
            kept_volumes.extend(holder.map(|(name, path)| (name.into(), path.display().to_string())));
        }
        self.add_volumes(pod, |name| usual.volumes.values().any(|it| it.name == name), node)?;

        let services = reach::services(pod, &reached, node.api_port());
        for other in other_pods_on_this_node()?
            .into_iter()
            .filter(|it| services.iter().any(|called| it.provides(called)))
        {
            // The comparison refuses a template that lacks it.
            let Some(other) = other.pod.filter(|it| !is_own_field(&it.manifest.value, &node.identity()))
            else {
                continue;
            };
            let path = format!("{MANIFESTS}/{}.yaml", other.name());
            if is_plain_path(&path) {
                self.files.insert(path.clone().into(), NodeFile::private(&path, other.manifest.text()));
            }
            for source in
                reach::files(&other, reach::read_here).into_iter().filter_map(|file| file.on_the_node)
            {
                self.add_file(&other, &source, &source, node)?;
            }
            self.add_volumes(&other, |_| false, node)?;
        }
        Ok(kept_volumes)
    }

    pub fn finish(self) -> (Vec<NodeFile>, Vec<String>) {
        (self.files.into_values().collect(), self.warnings.into_iter().collect())
    }

    /// A program may read any file in a volume of its own.
    fn add_volumes(
        &mut self,
        pod: &StaticPod,
        is_kubeadms: impl Fn(&str) -> bool,
        node: &ControlPlane,
    ) -> Result<()> {
        let outputs = pod.flags().into_iter().filter(|(name, _)| is_listed(OUTPUTS, name));
        let outputs: Vec<_> = outputs.map(|(_, path)| pod.host_path(path)).collect();
        for (name, path) in pod.fields.host_volumes() {
            let is_written =
                path.starts_with("/var/log") || outputs.iter().any(|output| output.starts_with(path));
            if is_kubeadms(name) || is_for_certificates(name) || standard::is_trust_store(path) || is_written
            {
                continue;
            }
            let mut inside = Vec::new();
            if !walk(path, 0, &mut inside)? {
                self.warnings.insert(format!(
                    "{}'s volume {} is too large to carry whole; only the files that its flags lead to are carried",
                    pod.name(),
                    path.display()
                ));
                continue;
            }
            inside.iter().try_for_each(|file| self.add_file(pod, file, file, node))?;
        }
        Ok(())
    }

    fn add_file(
        &mut self,
        user: &StaticPod,
        source: &Path,
        target: &Path,
        node: &ControlPlane,
    ) -> Result<()> {
        let metadata = source.metadata().ok().filter(|it| !it.is_dir() && !it.file_type().is_socket());
        let Some(metadata) = metadata.filter(|_| !comes_with_the_machine(target)) else { return Ok(()) };
        let (user, path) = (user.name(), target.to_string_lossy().into_owned());
        if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES || !is_plain_path(&path) {
            self.warnings.insert(format!(
                "{user} uses {path:?}, which is not carried over, being a device, over 256 KiB or oddly named; \
                 provide it in the machine image"
            ));
            return Ok(());
        }
        let content = files::read(source)?;
        if Certificate::bundle_from_pem(&content).is_ok_and(|bundle| bundle.len() > MAX_CERTIFICATES) {
            self.warnings.insert(format!(
                "{user} uses the trust store {path}, which is not carried over; the machine image needs one there"
            ));
            return Ok(());
        }
        if node.address().is_some_and(|own| mentions(&String::from_utf8_lossy(&content), own)) {
            self.warnings.insert(format!(
                "{user}'s file {path} has this node's address, so the new machines would depend on this node; \
                 name the shared endpoint or loopback there"
            ));
        }
        let mode = metadata.permissions().mode() & 0o777;
        self.files.insert(
            target.into(),
            NodeFile { path, is_public: allows_configuration(&content), content, mode },
        );
        Ok(())
    }
}

/// Collects the files under `path`. Returns `false` if there are too many, or they are nested too deeply.
fn walk(path: &Path, depth: usize, found: &mut Vec<PathBuf>) -> Result<bool> {
    if !path.is_dir() {
        found.push(path.into());
        return Ok(found.len() <= MAX_FILES_IN_VOLUME);
    }
    for entry in files::entries(path)? {
        if depth > 3 || !walk(&entry, depth + 1, found)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn comes_with_the_machine(path: &Path) -> bool {
    let system = [MANIFESTS, "/etc/localtime", "/etc/ssl/certs/ca-certificates.crt", "/etc/hosts"];
    standard::is_made_by_kubeadm(path, PKI.as_ref()) || system.iter().any(|it| path.starts_with(it))
}
