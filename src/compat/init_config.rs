//! The checks use `kubeadm::standard::host_path`, which also knows the files that no volume holds.

use std::path::PathBuf;

use crate::kube::items;
use crate::kubeadm::init_config::InitConfig;
use crate::kubeadm::static_pod::through_mounts;

impl InitConfig {
    /// Where on the node the file lies that the API server will see at `path`.
    pub fn api_server_file(&self, path: &str) -> PathBuf {
        let mounts = items(&self.cluster()["apiServer"]["extraVolumes"])
            .iter()
            .filter_map(|volume| Some((volume["mountPath"].as_str()?, volume["hostPath"].as_str()?.into())));
        through_mounts(path, mounts)
    }
}
