//! The files that a template puts on a new control plane.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::capi::legacy::ControlPlane;
use crate::capi::template::documents::Documents;
use crate::capi::template::hooks::FETCH_SOURCE_PATH;
use crate::capi::{SecretPurpose, Warnings};
use crate::kube::{items, name_of};
use crate::virtual_ip::{self, Holder};

pub struct Files {
    /// `None` where it is not known.
    pub contents: BTreeMap<PathBuf, Option<Vec<u8>>>,
    /// Those that the template expects in the Secret of `generate secrets`, which would not have them.
    pub missing_from_the_secret: Vec<String>,
}

impl Files {
    pub fn of(documents: &Documents, node: &ControlPlane) -> Result<Self> {
        let (cluster, control_plane) = documents.pair();
        let spec = &control_plane["spec"]["kubeadmConfigSpec"];
        let mut carried = node.files(&mut Warnings::default())?;
        carried.extend(node.takeovers(&mut Warnings::default())?.into_iter().flat_map(|it| it.files));
        let own_secret = format!("{}-{}", name_of(cluster), SecretPurpose::Files);
        let (mut contents, mut missing_from_the_secret) = (BTreeMap::new(), Vec::new());
        for entry in items(&spec["files"]) {
            let (path, source) =
                (entry["path"].as_str().unwrap_or_default(), &entry["contentFrom"]["secret"]);
            let payload = match source["name"].as_str() {
                None => Some(entry["content"].as_str().unwrap_or_default().into()),
                Some(name) if name == own_secret => {
                    let file = carried
                        .iter()
                        .find(|file| file.travels_in_secret() && source["key"] == file.secret_key());
                    missing_from_the_secret
                        .extend((file.is_none() && path != FETCH_SOURCE_PATH).then(|| path.to_owned()));
                    file.map(|file| file.payload().into_bytes())
                }
                Some(name) => in_a_secret(documents, name, source["key"].as_str().unwrap_or_default()),
            };
            let content = match entry["encoding"].as_str() {
                None | Some("") => payload,
                Some("base64") => payload.and_then(|it| decoded(&it)),
                Some(_) => None,
            };
            contents.insert(path.into(), content);
        }
        Ok(Self { contents, missing_from_the_secret })
    }

    /// For each file that sets up a virtual IP, its holders.
    pub fn holders(&self) -> Vec<Vec<Holder>> {
        let known =
            self.contents.iter().filter_map(|(path, content)| Some((path.to_str()?, content.as_ref()?)));
        let holders = known.map(|(path, content)| virtual_ip::holders_in(path, content));
        holders.filter(|all| all.iter().any(|holder| !holder.addresses.is_empty())).collect()
    }
}

fn in_a_secret(documents: &Documents, name: &str, key: &str) -> Option<Vec<u8>> {
    let secret = documents.objects().find(|it| it["kind"] == "Secret" && name_of(it) == name)?;
    secret["stringData"][key]
        .as_str()
        .map(Into::into)
        .or_else(|| decoded(secret["data"][key].as_str()?.as_bytes()))
}

fn decoded(encoded: &[u8]) -> Option<Vec<u8>> {
    BASE64_STANDARD
        .decode(Vec::from_iter(encoded.iter().copied().filter(|byte| !byte.is_ascii_whitespace())))
        .ok()
}
