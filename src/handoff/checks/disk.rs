//! The new machine's files, as far as they are known where the checks run.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clients::kubeadm::init_config::InitConfig;
use clients::kubeadm::standard;
use clients::{files, yaml};
use planner::text::has_placeholder;

use crate::comparison::reach;

pub enum NewDisk {
    /// The checks run on the new machine.
    Here,
    /// Only the kubeadm config is known. A file's contents are taken from this node's file at the same path.
    Unknown,
    /// What a template puts there: its files, with their contents where those are known, and its commands.
    FromTemplate { files: BTreeMap<PathBuf, Option<Vec<u8>>>, commands: Vec<String> },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Present,
    Absent,
    /// The machine's image or a command may provide it.
    Unknown,
}

impl NewDisk {
    pub fn presence(&self, path: &Path, config: &InitConfig) -> Presence {
        match self {
            _ if standard::is_made_by_kubeadm(path, &config.pki()) => Presence::Present,
            Self::Here if path.exists() => Presence::Present,
            Self::Here => Presence::Absent,
            Self::Unknown => Presence::Unknown,
            Self::FromTemplate { files, .. } if files.keys().any(|file| file.starts_with(path)) => {
                Presence::Present
            }
            Self::FromTemplate { commands, .. } => {
                let is_named = |path: &Path| commands.iter().any(|it| it.contains(&*path.to_string_lossy()));
                // No machine image provides files in /etc/kubernetes, so only a command that names one could.
                let mut own = path.ancestors().take_while(|it| *it != Path::new("/etc/kubernetes"));
                let is_absent = path.starts_with("/etc/kubernetes") && !own.any(is_named);
                if is_absent { Presence::Absent } else { Presence::Unknown }
            }
        }
    }

    pub fn read(&self, path: &Path) -> Option<Vec<u8>> {
        match self {
            Self::FromTemplate { files, .. } => files.get(path)?.clone(),
            _ => reach::read_here(path),
        }
    }

    /// The files in a directory, as far as they are known.
    pub fn entries(&self, directory: &Path) -> Vec<PathBuf> {
        match self {
            Self::Here => files::entries(directory).unwrap_or_default(),
            Self::Unknown => Vec::new(),
            Self::FromTemplate { files, .. } => {
                files.keys().filter(|it| it.parent() == Some(directory)).cloned().collect()
            }
        }
    }

    /// The names and contents of the kubeadm patches for `targets` such as `etcd`, and whether there may be others.
    pub fn patches(&self, targets: &[&str], config: &InitConfig) -> (Vec<(OsString, Vec<u8>)>, bool) {
        let Some(directory) = config.patch_directory().map(Path::new) else { return (Vec::new(), false) };
        let is_here = matches!(self, Self::Here);
        let paths = if matches!(self, Self::Unknown) { &Self::Here } else { self }.entries(directory);
        let (mut known, mut has_others) = (Vec::new(), paths.is_empty() && !is_here);
        for (name, path) in paths.iter().filter_map(|path| Some((path.file_name()?, path))) {
            if targets.iter().any(|target| name.to_string_lossy().starts_with(target)) {
                let is_a_template =
                    |it: &[u8]| has_placeholder(&String::from_utf8_lossy(it)) && yaml::parse(it).is_err();
                match self.read(path).filter(|content| is_here || !is_a_template(content)) {
                    Some(content) => known.push((name.into(), content)),
                    None => has_others |= !is_here,
                }
            }
        }
        (known, has_others)
    }

    /// Whether a kubeadm patch for `target` mentions `word`, or is unknown and so might.
    pub fn may_patch(&self, target: &str, word: &str, config: &InitConfig) -> bool {
        let (known, has_others) = self.patches(&[target], config);
        has_others || known.iter().any(|(_, content)| String::from_utf8_lossy(content).contains(word))
    }
}
