//! The files that a template puts on a new control plane.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use clients::yaml::typed;
use planner::gate::cluster_api::Reference;

use crate::capi::SecretPurpose;
use crate::capi::legacy::{Carried, ControlPlane};
use crate::capi::template::documents::Documents;
use crate::capi::template::hooks::FETCH_SOURCE_PATH;
use crate::capi::template::schema::{File, Secret, SecretKey};
use crate::capi::template::view::View;
use crate::virtual_ip::{self, Holder};

pub struct Files {
    /// Each file's content by its path. `None` if the content is not known.
    pub contents: BTreeMap<PathBuf, Option<Vec<u8>>>,
    /// The files that the template takes from the Secret of `generate secrets`, but that it would not contain.
    pub missing_from_the_secret: Vec<String>,
    /// Warnings about this node's files that no template can carry.
    pub left_behind: Vec<String>,
}

impl Files {
    pub fn of(documents: &Documents, view: &View, node: &ControlPlane, carried: &Carried) -> Result<Self> {
        let (left_behind, carried) = (carried.warnings.clone(), carried.all_files(node)?);
        let own_secret = format!("{}-{}", view.cluster.name(), SecretPurpose::Files);
        let (mut contents, mut missing_from_the_secret) = (BTreeMap::new(), Vec::new());
        for File { path, encoding, content, content_from } in &view.config_spec.files {
            let payload = match &content_from.secret {
                None => Some(content.clone().into_bytes()),
                Some(SecretKey { name, key }) if *name == own_secret => {
                    let file =
                        carried.iter().find(|file| file.travels_in_secret() && file.secret_key() == *key);
                    missing_from_the_secret
                        .extend((file.is_none() && path != FETCH_SOURCE_PATH).then(|| path.clone()));
                    file.map(|file| file.payload().into_bytes())
                }
                Some(source) => in_a_secret(documents, source)?,
            };
            let content = match encoding.as_str() {
                "" => payload,
                "base64" => payload.and_then(decoded),
                _ => None,
            };
            contents.insert(path.into(), content);
        }
        Ok(Self { contents, missing_from_the_secret, left_behind })
    }

    /// For each file that sets up a virtual IP, its holders.
    pub fn holders(&self) -> Vec<Vec<Holder>> {
        let known =
            self.contents.iter().filter_map(|(path, content)| Some((path.to_str()?, content.as_ref()?)));
        let holders = known.map(|(path, content)| virtual_ip::holders_in(path, content));
        holders.filter(|all| all.iter().any(|holder| !holder.addresses.is_empty())).collect()
    }
}

fn in_a_secret(documents: &Documents, SecretKey { name, key }: &SecretKey) -> Result<Option<Vec<u8>>> {
    let reference = Reference { kind: "Secret".into(), name: name.clone(), ..Reference::default() };
    let Some(secret) = documents.find(&reference) else { return Ok(None) };
    let Secret { mut data, mut string_data } = typed(secret)?;
    Ok(string_data.remove(key).map(Into::into).or_else(|| decoded(data.remove(key)?.into())))
}

fn decoded(mut encoded: Vec<u8>) -> Option<Vec<u8>> {
    encoded.retain(|byte| !byte.is_ascii_whitespace());
    BASE64_STANDARD.decode(encoded).ok()
}
