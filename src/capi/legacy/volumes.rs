//! A component's own volumes, and the files that it reads through them.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clients::files;
use clients::kube::items;
use clients::kubeadm::{Component, PKI, StaticPod, standard};
use clients::pki::Certificate;
use serde_json::{Value, json};

use super::flags::Flag;
use crate::capi::allowlist::file::allows_configuration;
use crate::capi::allowlist::setting::is_listed;
use crate::capi::node_file::{NodeFile, is_plain_path};

const KUBEADM_VOLUMES: &str = "ca-certs etc-ca-certificates etc-pki etc-pki-ca-trust etc-pki-tls-certs etcd-certs \
    etcd-certs-* etcd-data flexvolume-dir k8s-certs kubeconfig usr-local-share-ca-certificates usr-share-ca-certificates";
const OUTPUT_FLAGS: [&str; 3] = ["audit-log-path", "log-dir", "log-file"];
/// Bootstrap data has to fit into a Secret, and on most clouds into much less.
const MAX_FILE_BYTES: u64 = 256 << 10;
const MAX_FILES_IN_VOLUME: usize = 20;
/// A bundle with more certificates is taken for a copy of the system's trust store.
const MAX_CERTIFICATES: usize = 20;

struct Mount<'a> {
    name: &'a str,
    host_path: PathBuf,
    mount_path: &'a str,
    path_type: &'a Value,
    read_only: bool,
}

impl Mount<'_> {
    fn is_kubeadms(&self) -> bool {
        is_listed(KUBEADM_VOLUMES, self.name)
    }

    /// Whether a flag needs this kubeadm mount, which a new machine will lack, as with a custom `certificatesDir`.
    fn is_still_needed(&self, component: Component, pod: &StaticPod, flags: &[Flag]) -> bool {
        let is_unseen = |path: &str| standard::host_path(&Value::Null, component, path).is_none();
        let is_through_this = |path: &&str| {
            let holders = mounts(pod).filter(|mount| Path::new(path).starts_with(mount.mount_path));
            holders
                .max_by_key(|mount| mount.mount_path.len())
                .is_some_and(|it| it.mount_path == self.mount_path)
        };
        let mut paths =
            flags.iter().filter(|it| it.name != "flex-volume-plugin-dir").flat_map(|it| paths_in(&it.value));
        paths.any(|path| is_through_this(&path) && is_unseen(path))
    }
}

fn mounts(pod: &StaticPod) -> impl Iterator<Item = Mount<'_>> {
    items(&pod.container()["volumeMounts"]).iter().filter_map(|mount| {
        let volume =
            items(&pod.manifest.value["spec"]["volumes"]).iter().find(|it| it["name"] == mount["name"])?;
        let mount_path = mount["mountPath"].as_str().filter(|_| volume["hostPath"].is_object())?;
        Some(Mount {
            name: mount["name"].as_str()?,
            host_path: pod.host_path(mount_path),
            mount_path,
            path_type: if mount["subPath"].is_null() { &volume["hostPath"]["type"] } else { &Value::Null },
            read_only: mount["readOnly"] == true,
        })
    })
}

/// The volumes that kubeadm does not add by itself, as `extraVolumes`.
pub fn extra(
    component: Component,
    pod: &StaticPod,
    flags: &[Flag],
    warnings: &mut Vec<String>,
) -> Vec<Value> {
    let spec = &pod.manifest.value["spec"];
    for volume in items(&spec["volumes"]).iter().filter(|volume| volume["hostPath"].is_null()) {
        warnings.push(format!(
            "{component}'s volume {} is no hostPath; carry it with a kubeadm patch",
            volume["name"]
        ));
    }
    for container in items(&spec["containers"]).iter().skip(1).chain(items(&spec["initContainers"])) {
        warnings.push(format!(
            "{component}'s container {} is not carried over; add it with a kubeadm patch",
            container["name"]
        ));
    }
    let mut names = BTreeSet::new();
    let wanted =
        mounts(pod).filter(|mount| !mount.is_kubeadms() || mount.is_still_needed(component, pod, flags));
    let volumes = wanted.enumerate().map(|(index, mount)| {
        // Names must be unique: kubeadm mounts each volume once, and an extra volume replaces its own of that name.
        let name = match names.insert(mount.name) {
            _ if mount.is_kubeadms() => format!("legacy-{}", mount.name),
            true => mount.name.into(),
            false => format!("{}-{index}", mount.name),
        };
        // A log directory or file does not exist yet on a new machine.
        let path_type = match mount.path_type.as_str() {
            Some("Directory") => json!("DirectoryOrCreate"),
            Some("File") if mount.host_path.starts_with("/var/log") => json!("FileOrCreate"),
            Some("") => Value::Null,
            _ => mount.path_type.clone(),
        };
        json!({
            "name": name, "hostPath": mount.host_path, "mountPath": mount.mount_path,
            "pathType": path_type, "readOnly": mount.read_only,
        })
    });
    volumes.collect()
}

/// The files that `flags` name, those in the component's own volumes, and those that these name in turn.
pub fn files(
    component: Component,
    pod: &StaticPod,
    flags: &[Flag],
    warnings: &mut Vec<String>,
) -> Result<Vec<NodeFile>> {
    let (outputs, inputs): (Vec<_>, Vec<_>) =
        flags.iter().partition(|flag| OUTPUT_FLAGS.contains(&flag.name.as_str()));
    let outputs: Vec<_> = outputs.iter().map(|flag| pod.host_path(&flag.value)).collect();
    let mut wanted: Vec<_> = inputs.iter().flat_map(|flag| mounted_paths(pod, &flag.value)).collect();
    for mount in mounts(pod).filter(|mount| !mount.is_kubeadms()) {
        let path = &mount.host_path;
        if path.starts_with("/var/log")
            || standard::is_trust_store(path)
            || outputs.iter().any(|output| output.starts_with(path))
        {
            continue;
        }
        let mut inside = Vec::new();
        if walk(path, 0, &mut inside)? {
            wanted.extend(inside);
        } else {
            warnings.push(format!(
                "{component}'s volume {} is too large to carry whole; only the files that its flags name are carried",
                path.display()
            ));
        }
    }

    let (mut seen, mut found) = (BTreeSet::new(), Vec::new());
    while let Some(path) = wanted.pop() {
        if comes_with_the_machine(&path) || outputs.contains(&path) || !seen.insert(path.clone()) {
            continue;
        }
        let Some(metadata) = path.metadata().ok().filter(|metadata| !metadata.is_dir()) else { continue };
        let name = path.to_string_lossy().into_owned();
        if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES || !is_plain_path(&name) {
            warnings.push(format!(
                "{component} uses {name:?}, which is not carried over, being a socket, over 256 KiB or oddly named; \
                 provide it in the machine image"
            ));
            continue;
        }
        let content = files::read(&path)?;
        if Certificate::bundle_from_pem(&content).is_ok_and(|bundle| bundle.len() > MAX_CERTIFICATES) {
            warnings.push(format!("{component} uses the trust store {name}, which is not carried over; the machine image needs one there"));
            continue;
        }
        wanted.extend(mounted_paths(pod, &String::from_utf8_lossy(&content)));
        let mode = metadata.permissions().mode() & 0o777;
        found.push(NodeFile { path: name, is_public: allows_configuration(&content), content, mode });
    }
    Ok(found)
}

fn paths_in(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c.is_whitespace() || ",:=\"'[]{}".contains(c)).filter(|word| word.starts_with('/'))
}

/// Where on the node the paths in `text` lie, for those that the container sees through a volume.
fn mounted_paths(pod: &StaticPod, text: &str) -> Vec<PathBuf> {
    let paths = paths_in(text).map(|word| Path::new(word).components().collect::<PathBuf>());
    let mounted = paths.filter(|path| mounts(pod).any(|mount| path.starts_with(mount.mount_path)));
    mounted.map(|path| pod.host_path(&path.to_string_lossy())).collect()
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
    let system =
        ["/etc/kubernetes/manifests", "/etc/localtime", "/etc/ssl/certs/ca-certificates.crt", "/etc/hosts"];
    standard::is_made_by_kubeadm(path, PKI.as_ref()) || system.iter().any(|it| path.starts_with(it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_flags_and_references_but_leaves_logs() {
        let root = tempfile::tempdir().unwrap();
        for (path, content) in [
            ("pki/hook.conf", "client-key: /certs/hook.key\n"),
            ("pki/hook.key", "key\n"),
            ("pki/unused.key", "key\n"),
            ("policy/audit.yaml", "kind: Policy\n"),
            ("log/audit.log", "{}\n"),
        ] {
            let path = root.path().join(path);
            std::fs::create_dir_all(files::parent(&path)).unwrap();
            std::fs::write(path, content).unwrap();
        }
        let layout =
            [("k8s-certs", "pki", "/certs"), ("policy", "policy", "/policy"), ("log", "log", "/log")];
        let manifest = clients::yaml::Document::new(json!({"spec": {
            "containers": [{"volumeMounts": layout.map(|(name, _, at)| json!({"name": name, "mountPath": at}))}],
            "volumes": layout.map(|(name, at, _)| json!({"name": name, "hostPath": {"path": root.path().join(at)}})),
        }}));
        let pod = StaticPod::new("".into(), manifest).unwrap();
        let flags = [("audit-log-path", "/log/audit.log"), ("audit-webhook-config-file", "/certs/hook.conf")];
        let flags = flags.map(|(name, value)| Flag { name: name.into(), value: value.into() });

        let found = files(Component::KubeApiserver, &pod, &flags, &mut Vec::new()).unwrap();
        let found: BTreeSet<_> = found
            .iter()
            .map(|file| (file.path.rsplit('/').next().unwrap(), file.travels_in_secret()))
            .collect();
        assert_eq!(found, [("audit.yaml", false), ("hook.conf", true), ("hook.key", true)].into());
        let names = |flags| {
            let volumes = extra(Component::KubeApiserver, &pod, flags, &mut Vec::new());
            Vec::from_iter(volumes.iter().map(|volume| volume["name"].clone()))
        };
        assert_eq!(names(&flags[..1]), ["policy", "log"]);
        assert_eq!(names(&flags), ["legacy-k8s-certs", "policy", "log"]);
    }
}
