//! The manifests of a node's control plane.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use super::{PodFields, flags};
use crate::{files, yaml};

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Component {
    Etcd,
    KubeApiserver,
    KubeControllerManager,
    KubeScheduler,
    KubeVip,
    Keepalived,
}

#[derive(Clone)]
pub struct StaticPod {
    pub path: PathBuf,
    /// The whole document, for writing an edited copy. The methods do not see edits to it.
    pub manifest: yaml::Document,
    pub fields: PodFields,
}

impl StaticPod {
    pub fn new(path: PathBuf, manifest: yaml::Document) -> Result<Self> {
        let fields =
            PodFields::read(&manifest.value).with_context(|| format!("cannot use {}", path.display()))?;
        Ok(Self { path, manifest, fields })
    }

    pub fn load(path: &Path) -> Result<Self> {
        Self::new(path.to_owned(), yaml::load_mapping(path)?)
    }

    /// Every manifest in `directory` that runs `component`. The kubelet takes any file that is not
    /// hidden, so a forgotten `kube-apiserver.yaml.bak` counts. The one that kubeadm wrote is first.
    pub fn all(directory: &Path, component: Component) -> Result<Vec<Self>> {
        let usual = directory.join(format!("{component}.yaml"));
        let mut pods = Vec::new();
        for path in files::entries(directory)? {
            if path == usual {
                pods.insert(0, Self::load(&path)?);
            } else if !is_hidden(&path) {
                pods.extend(Self::load(&path).ok().filter(|pod| pod.name() == component.to_string()));
            }
        }
        Ok(pods)
    }

    pub fn find(directory: &Path, component: Component) -> Result<Option<Self>> {
        Ok(Self::all(directory, component)?.into_iter().next())
    }

    pub fn name(&self) -> &str {
        self.fields.name()
    }

    pub fn container(&self) -> &Value {
        &self.manifest.value["spec"]["containers"][0]
    }

    pub fn image(&self) -> &str {
        self.fields.image()
    }

    pub fn flags(&self) -> Vec<(&str, &str)> {
        self.fields.flags()
    }

    /// The flag's last value, which is the one that counts. etcd also takes each flag as a variable.
    pub fn flag(&self, name: &str) -> Option<&str> {
        flags::last(&self.flags(), name).or_else(|| {
            let mut variables = self.fields.variables().iter();
            variables
                .rfind(|it| flags::of_etcd_variable(&it.name).is_some_and(|flag| flag == name))?
                .value
                .as_deref()
        })
    }

    /// Where on the node the file lies that the container sees at `path`.
    pub fn host_path(&self, path: &str) -> PathBuf {
        through_mounts(path, self.fields.host_mounts())
    }

    /// The same, if a volume of the node holds `path`.
    pub fn mounted(&self, path: &Path) -> Option<PathBuf> {
        let is_mounted = self.fields.host_mounts().any(|(mount_point, _)| path.starts_with(mount_point));
        is_mounted.then(|| self.host_path(&path.to_string_lossy()))
    }

    /// Where on the node the file lies that a flag names.
    pub fn file(&self, flag: &str) -> Option<PathBuf> {
        self.flag(flag).filter(|path| !path.is_empty()).map(|path| self.host_path(path))
    }
}

/// The kubelet skips such a file.
pub fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// Follows the deepest of `mounts`, each a mount point and its source, that holds `path`.
pub(crate) fn through_mounts<'a>(path: &str, mounts: impl Iterator<Item = (&'a str, PathBuf)>) -> PathBuf {
    let translations = mounts.filter_map(|(mount_point, source)| {
        let rest = Path::new(path).strip_prefix(mount_point).ok()?;
        Some((rest.components().count(), source.components().chain(rest.components()).collect()))
    });
    translations.min_by_key(|(depth, _)| *depth).map_or_else(|| path.into(), |(_, host_path)| host_path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_flags_and_files_from_a_manifest_edited_by_hand() {
        let manifest = yaml::parse_mapping(
            b"spec:
  containers:
  - command: [etcd, --name=a, --debug, --name, b, --ca=/certs/etcd/ca.crt, --config=/c.yaml]
    volumeMounts: [{name: all, mountPath: /certs}, {name: etcd, mountPath: /certs/etcd/}, {name: c, mountPath: /c.yaml}]
  volumes:
  - {name: all, hostPath: {path: /pki}}
  - {name: etcd, hostPath: {path: /srv/etcd}}
  - {name: c, hostPath: {path: /etc/c.yaml}}",
        );
        let pod = StaticPod::new(PathBuf::new(), manifest.unwrap()).unwrap();
        assert_eq!(pod.flag("name"), Some("b"));
        assert_eq!(pod.flag("debug"), Some("true"));
        assert_eq!(pod.file("ca").unwrap().to_str(), Some("/srv/etcd/ca.crt"));
        assert_eq!(pod.file("config").unwrap().to_str(), Some("/etc/c.yaml"));
    }

    #[test]
    fn a_wrong_type_is_named_only_in_a_field_that_is_read() {
        let load = |container: &str| {
            let manifest = yaml::parse_mapping(format!("spec: {{containers: [{container}]}}").as_bytes());
            StaticPod::new("etcd.yaml".into(), manifest.unwrap()).map_err(|error| format!("{error:#}"))
        };
        assert_eq!(load("{args: [--a=b], env: null, ports: 5}").unwrap().flag("a"), Some("b"));
        let error = load("{env: [{name: PIN, value: 1234}]}").err().unwrap();
        assert!(
            error.contains("etcd.yaml: spec.containers[0].env[0].value") && !error.contains("1234"),
            "{error}"
        );
    }
}
