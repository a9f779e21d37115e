//! The edited kubeadm config, its original, and the etcd patch, on disk.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clients::etcd::{self, View};
use clients::kubeadm::block;
use clients::kubeadm::init_config::InitConfig;
use clients::{files, random, yaml};
use planner::handoff::model::{LocalState, Record};

use super::config_edit;
use crate::node::STATE_DIRECTORY;

/// The first line of an edited config.
const MARK: &str = "# Edited by etcd-handoff, which keeps the original in /var/lib/etcd-handoff.\n";

/// The kubeadm config and the etcd patch as they should be for the current members.
pub struct KubeadmFiles {
    config: String,
    patch: String,
}

impl KubeadmFiles {
    pub fn wanted(state: &LocalState, record: &Record, view: &View) -> Result<Self> {
        let transfer = config_edit::transfer_time(state.database_bytes);
        let mut config = InitConfig::load(&state.kubeadm.config)?;
        let record = &Record { new_node: state.node.clone(), ..record.clone() };
        config_edit::edit(&mut config, record, &state.kubeadm.patch_directory, transfer);
        config_edit::name_the_token(&mut config, &hex::encode(random::bytes::<8>()?));
        let members = view.members.iter().map(|view| &view.member);
        let initial_cluster = etcd::initial_cluster(members, &state.node.name, &state.node.peer_urls);
        let config = yaml::join(&config.documents);
        Ok(Self {
            config: format!("{MARK}{}", config.strip_prefix(MARK).unwrap_or(&config)),
            patch: config_edit::patch(&initial_cluster, transfer),
        })
    }

    pub fn are_in_place(&self, state: &LocalState) -> Result<bool> {
        Ok(block::read(&state.kubeadm.config)?.is_some_and(|config| config == self.config.as_bytes())
            && files::read_if_present(&state.kubeadm.patch_file())?
                .is_some_and(|patch| patch == self.patch.as_bytes()))
    }

    pub fn put_in_place(&self, state: &LocalState) -> Result<()> {
        let current = block::read(&state.kubeadm.config)?.context("the kubeadm config is gone")?;
        if !current.starts_with(MARK.as_bytes()) {
            files::write_atomically(&original(), current, 0o600)?;
        }
        files::create_private_dir(Path::new(&state.kubeadm.patch_directory))?;
        files::write_atomically(&state.kubeadm.patch_file(), &self.patch, 0o600)?;
        block::replace_contents(&state.kubeadm.config, self.config.as_bytes())
    }
}

/// The config at `path` as it was before any edit of ours.
pub fn original_of(path: &Path) -> Result<InitConfig> {
    let edited = block::read(path)?.is_some_and(|config| config.starts_with(MARK.as_bytes()));
    InitConfig::load(&if edited && original().exists() { original() } else { path.to_owned() })
}

fn original() -> PathBuf {
    Path::new(STATE_DIRECTORY).join("kubeadm.original.yaml")
}
