//! `new-hosts.json`: the hosts of `migrate --to`, and what each boots with.
//!
//! Each legacy control plane keeps it, since the last host boots only with `finish`, and must get what the first did.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use clients::kube::items;
use clients::{files, yaml};
use planner::stored_format::Stored;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::capi::legacy::{Carried, ControlPlane};
use crate::capi::secrets::Pair;
use crate::capi::template::documents::Documents;
use crate::capi::template::hooks::InstalledHook;
use crate::capi::template::metadata::Field;
use crate::capi::{SecretPurpose, review};
use crate::handoff::machine::state_file;
use crate::node::STATE_DIRECTORY;
use crate::ssh::Destination;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewHosts {
    pub format: u32,
    pub name: String,
    /// The fingerprint of the cluster's CA.
    pub ca: String,
    pub legacy: Vec<Destination>,
    pub to: Vec<Destination>,
    /// It holds the cluster's keys, so it is kept only where and while it is needed.
    pub bootstrap: Option<Bootstrap>,
}

impl Stored for NewHosts {
    const FORMAT: u32 = 1;
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Bootstrap {
    /// kubeadm's config, without the host's address.
    pub config: String,
    pub files: Vec<File>,
    /// For `sh`, before the hook.
    pub commands: Vec<String>,
    /// The command line of `prekubeadm`.
    pub hook: Vec<String>,
    /// Those that a kubelet may not give its own Node.
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct File {
    pub path: PathBuf,
    pub mode: u32,
    pub base64: String,
}

fn path() -> PathBuf {
    Path::new(STATE_DIRECTORY).join("new-hosts.json")
}

/// Whether this host takes part in a move to named hosts, and so not in one into Cluster API.
pub fn are_named() -> bool {
    path().exists()
}

pub fn load() -> Result<Option<NewHosts>> {
    state_file::read(&path())
}

pub fn save(hosts: Option<&NewHosts>) -> Result<()> {
    hosts.map_or_else(|| files::remove_if_present(&path()), |hosts| state_file::write(&path(), hosts))
}

impl NewHosts {
    pub fn without_keys(self) -> Self {
        Self { bootstrap: None, ..self }
    }
}

impl Bootstrap {
    /// What Cluster API would make of `documents`, with the fields of `init_config` on top.
    pub fn of(
        documents: &Documents,
        (node, carried): (&ControlPlane, &Carried),
        authorities: Vec<(SecretPurpose, Pair)>,
        init_config: &Value,
    ) -> Result<Self> {
        let review::Bootstrap { view, mut config, files, .. } =
            review::Bootstrap::of(documents, node, carried)?;
        let spec = &view.control_plane.spec.kubeadm_config_spec;
        let taints = &spec["initConfiguration"]["nodeRegistration"]["taints"];
        let own = serde_json::json!({"localAPIEndpoint": {"advertiseAddress": null}, "nodeRegistration": {"taints": taints}});
        [&own, init_config].into_iter().for_each(|patch| super::init_fields::merge(&mut config, patch));

        let file = |path, mode, content: &[u8]| File { path, mode, base64: BASE64_STANDARD.encode(content) };
        let mut all = Vec::new();
        for (purpose, [public, key]) in authorities {
            let (stem, extension) = match purpose {
                SecretPurpose::Etcd => ("etcd/ca", "crt"),
                SecretPurpose::Proxy => ("front-proxy-ca", "crt"),
                SecretPurpose::Sa => ("sa", "pub"),
                _ => ("ca", "crt"),
            };
            let path = config.pki().join(stem);
            all.extend([
                file(path.with_extension(extension), 0o644, &public),
                file(path.with_extension("key"), 0o600, &key),
            ]);
        }
        for entry in items(&spec["files"]) {
            let path = Path::new(entry["path"].as_str().unwrap_or_default());
            let content = files.contents.get(path).and_then(Option::as_ref);
            let mode = entry["permissions"].as_str().and_then(|it| u32::from_str_radix(it, 8).ok());
            let content = content.with_context(|| format!("cannot carry {} over", path.display()))?;
            all.push(file(path.into(), mode.unwrap_or(0o600), content));
        }

        let hook = InstalledHook::find(spec, "prekubeadm").context("there is no hook")?;
        Ok(Self {
            config: yaml::join(&config.documents),
            files: all,
            commands: view
                .config_spec
                .pre_kubeadm_commands
                .iter()
                .filter(|it| *it != hook.text)
                .cloned()
                .collect(),
            hook: hook.words,
            labels: documents.metadata(Field::MachineLabels),
        })
    }
}
