//! The manifests of a node's control plane.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;

use super::flags;
use crate::kube::items;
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

#[derive(Debug, Clone)]
pub struct StaticPod {
    pub path: PathBuf,
    pub manifest: yaml::Document,
}

impl StaticPod {
    pub fn load(path: &Path) -> Result<Self> {
        Ok(Self { path: path.to_owned(), manifest: yaml::load_mapping(path)? })
    }

    /// Every manifest in `directory` that runs `component`. The kubelet takes any file that is not
    /// hidden, so a forgotten `kube-apiserver.yaml.bak` counts. The one that kubeadm wrote is first.
    pub fn all(directory: &Path, component: Component) -> Result<Vec<Self>> {
        let usual = directory.join(format!("{component}.yaml"));
        let mut pods = Vec::new();
        for path in files::entries(directory)? {
            if path == usual {
                pods.insert(0, Self::load(&path)?);
            } else if !path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".")) {
                pods.extend(Self::load(&path).ok().filter(|pod| pod.name() == component.to_string()));
            }
        }
        Ok(pods)
    }

    pub fn find(directory: &Path, component: Component) -> Result<Option<Self>> {
        Ok(Self::all(directory, component)?.into_iter().next())
    }

    pub fn name(&self) -> &str {
        crate::kube::name_of(&self.manifest.value)
    }

    pub fn container(&self) -> &Value {
        &self.manifest.value["spec"]["containers"][0]
    }

    pub fn image(&self) -> &str {
        self.container()["image"].as_str().unwrap_or_default()
    }

    /// The flags in order, without their dashes. One with no value is "true".
    pub fn flags(&self) -> Vec<(&str, &str)> {
        let words = items(&self.container()["command"]).iter().chain(items(&self.container()["args"]));
        flags::parse_flags(words.filter_map(Value::as_str))
    }

    /// The flag's last value, which is the one that counts. etcd also takes each flag as a variable.
    pub fn flag(&self, name: &str) -> Option<&str> {
        flags::last(&self.flags(), name).or_else(|| {
            let is_its = |variable: &&Value| {
                variable["name"].as_str().and_then(flags::of_etcd_variable).is_some_and(|it| it == name)
            };
            items(&self.container()["env"]).iter().rfind(is_its)?["value"].as_str()
        })
    }

    /// Where on the node the file lies that the container sees at `path`.
    pub fn host_path(&self, path: &str) -> PathBuf {
        let volumes = items(&self.manifest.value["spec"]["volumes"]);
        let mounts = items(&self.container()["volumeMounts"]).iter().filter_map(|mount| {
            let source = volumes.iter().find(|volume| volume["name"] == mount["name"])?["hostPath"]["path"]
                .as_str()?;
            let source = Path::new(source).join(mount["subPath"].as_str().unwrap_or_default());
            Some((mount["mountPath"].as_str()?, source))
        });
        through_mounts(path, mounts)
    }

    /// Where on the node the file lies that a flag names.
    pub fn file(&self, flag: &str) -> Option<PathBuf> {
        self.flag(flag).filter(|path| !path.is_empty()).map(|path| self.host_path(path))
    }
}

/// Follows the deepest of `mounts`, each a mount point and its source, that holds `path`.
pub fn through_mounts<'a>(path: &str, mounts: impl Iterator<Item = (&'a str, PathBuf)>) -> PathBuf {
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
        let pod = StaticPod { path: PathBuf::new(), manifest: manifest.unwrap() };
        assert_eq!(pod.flag("name"), Some("b"));
        assert_eq!(pod.flag("debug"), Some("true"));
        assert_eq!(pod.file("ca").unwrap().to_str(), Some("/srv/etcd/ca.crt"));
        assert_eq!(pod.file("config").unwrap().to_str(), Some("/etc/c.yaml"));
    }
}
