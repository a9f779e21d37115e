//! The files that a static pod opens, also by way of other files, and the programs on its node that it calls.

use std::collections::{BTreeSet, VecDeque};
use std::path::{Component, Path, PathBuf};

use clients::kube::items;
use clients::kubeadm::{StaticPod, standard};
use clients::{files, yaml};
use planner::text::{has_placeholder, is_listed};
use regex_lite::Regex;
use serde_json::Value;

use super::manifest::certificates_of;

/// The flags that name a place to write to.
pub const OUTPUTS: &str = "audit-log-path cert-dir data-dir log-dir log-file log-outputs wal-dir";
/// The flags that name a file without which the program does not start.
const INPUTS: &str = "*authority *cafile *cert-key *certfile *config *file *keyfile *kubeconfig *client-certificate *client-key";
/// The fields by which a kubeconfig, or an admission, authorization or egress configuration, names such a file.
const REFERENCES: &str = "caBundle certificate-authority client-certificate client-key clientCert clientKey \
    kubeConfigFile path tokenFile";
const LONGEST_NAME: usize = 255;

pub struct File {
    /// The flag or variable that leads to it.
    pub setting: String,
    /// The file that names it, unless the setting itself does.
    pub named_by: Option<PathBuf>,
    /// Its path within the pod.
    pub path: PathBuf,
    /// `None` if no volume holds it.
    pub on_the_node: Option<PathBuf>,
    /// Whether the program is known to need it. Any other file is listed only if it exists.
    pub is_required: bool,
    pub content: Option<Vec<u8>>,
}

/// A program that the pod expects on its own node.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Service {
    /// By its path on the node.
    Socket(PathBuf),
    Port(u16),
}

pub fn is_input(flag: &str) -> bool {
    is_listed(INPUTS, flag) && !is_listed(OUTPUTS, flag)
}

/// Reads a regular file of this node. Opening a pipe would block.
pub fn read_here(path: &Path) -> Option<Vec<u8>> {
    path.is_file().then(|| files::read(path).ok())?
}

/// The files that the pod's flags and variables lead to. `read` takes a path on the node.
pub fn files(pod: &StaticPod, read: impl Fn(&Path) -> Option<Vec<u8>>) -> Vec<File> {
    let start = Path::new(pod.container()["workingDir"].as_str().unwrap_or("/"));
    let mut wanted = VecDeque::new();
    for (setting, value) in settings_of(pod) {
        // `--tls-sni-cert-key` has host names after a colon.
        let named = value.split(':').next().unwrap_or_default().split(',').filter(|_| is_input(setting));
        // A relative one may be no path at all, as in `--runtime-config`.
        let named = named.filter(|it| !has_placeholder(it)).map(|it| (start.join(it), it.starts_with('/')));
        let paths = named.chain(absolute_paths(value).map(|it| (it.into(), false)));
        wanted.extend(paths.map(|(path, is_required)| (setting.to_owned(), None, path, is_required)));
    }

    let (pki, mut seen, mut found) = (certificates_of(pod), BTreeSet::new(), Vec::new());
    while let Some((setting, named_by, path, is_required)) = wanted.pop_front() {
        let path = resolved(&path);
        if !seen.insert((setting.clone(), path.clone())) {
            continue;
        }
        let on_the_node = pod.mounted(&path);
        let content = on_the_node
            .as_ref()
            .filter(|it| !standard::is_each_machines_own(it, &pki))
            .and_then(|it| read(it));
        for (field, text) in content.iter().flat_map(|content| texts_in(content)) {
            let is_a_name =
                text.len() <= LONGEST_NAME && !text.is_empty() && !text.contains(char::is_whitespace);
            let is_required = is_listed(REFERENCES, &field) && !has_placeholder(&text);
            let itself = is_a_name.then(|| (files::parent(&path).join(&text), is_required));
            let further = itself.into_iter().chain(absolute_paths(&text).map(|it| (it.into(), false)));
            wanted.extend(
                further.map(|(further, is_required)| {
                    (setting.clone(), Some(path.clone()), further, is_required)
                }),
            );
        }
        if is_required || content.is_some() {
            found.push(File { setting, named_by, path, on_the_node, is_required, content });
        }
    }
    found
}

/// The sockets and loopback ports that the pod's settings and `files` name, other than the control plane's own.
pub fn services(pod: &StaticPod, files: &[File], api_port: u16) -> BTreeSet<Service> {
    let loopback = Regex::new(r"(?:localhost|127\.0\.0\.1|\[::1\]):(\d+)").expect("it is valid");
    let settings =
        settings_of(pod).filter(|(name, _)| !is_listed("*-urls etcd-servers* initial-cluster", name));
    let settings = settings.map(|(name, value)| (name.to_owned(), value.to_owned()));
    let mut found = BTreeSet::new();
    for (field, text) in
        settings.chain(files.iter().flat_map(|file| &file.content).flat_map(|it| texts_in(it)))
    {
        let socket = if field == "udsName" { Some(text.as_str()) } else { text.strip_prefix("unix://") };
        found.extend(socket.map(|path| Service::Socket(pod.host_path(path))));
        let port = loopback.captures(&text).and_then(|it| it[1].parse().ok());
        found.extend(port.filter(|port| *port != api_port).map(Service::Port));
    }
    found
}

impl Service {
    pub fn is_provided_by(&self, pod: &StaticPod) -> bool {
        let text = pod.manifest.value["spec"].to_string();
        match self {
            Self::Socket(path) => {
                pod.fields.host_volumes().any(|(_, volume)| Some(volume) == path.parent())
                    || path.file_name().is_some_and(|name| text.contains(&*name.to_string_lossy()))
            }
            Self::Port(port) => text.split(|c: char| !c.is_ascii_digit()).any(|it| it == port.to_string()),
        }
    }
}

impl std::fmt::Display for Service {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Socket(path) => write!(f, "the socket {}", path.display()),
            Self::Port(port) => write!(f, "port {port} on loopback"),
        }
    }
}

fn settings_of(pod: &StaticPod) -> impl Iterator<Item = (&str, &str)> {
    let variables =
        pod.fields.variables().iter().filter_map(|it| Some((it.name.as_str(), it.value.as_deref()?)));
    pod.flags().into_iter().filter(|(name, _)| !is_listed(OUTPUTS, name)).chain(variables)
}

/// Each text in a file, with the name of its field. A file that is not YAML is one text.
fn texts_in(content: &[u8]) -> Vec<(String, String)> {
    fn below(name: &str, value: &Value) -> Vec<(String, String)> {
        match value {
            Value::String(text) => vec![(name.into(), text.clone())],
            // Under `anonymous`, a `path` is a URL's path.
            Value::Object(_) if name == "anonymous" => Vec::new(),
            Value::Object(fields) => fields.iter().flat_map(|(name, field)| below(name, field)).collect(),
            other => items(other).iter().flat_map(|item| below(name, item)).collect(),
        }
    }
    match yaml::parse(content) {
        Ok(documents) => documents.iter().flat_map(|document| below("", &document.value)).collect(),
        Err(_) => vec![(String::new(), String::from_utf8_lossy(content).into())],
    }
}

fn absolute_paths(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c.is_whitespace() || ",:=\"'[]{}".contains(c)).filter(|word| word.starts_with('/'))
}

/// The path without `.` and `..`, so that the right volume is found for it.
fn resolved(path: &Path) -> PathBuf {
    let mut resolved = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => drop(resolved.pop()),
            _ => resolved.push(part),
        }
    }
    resolved
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn references_are_followed_through_volumes_and_relative_paths() {
        let disk = [
            (
                "/srv/admission.yaml",
                "plugins: [{name: A, path: plugins/a.yaml}, {name: B, path: /gone.yaml}]",
            ),
            ("/srv/plugins/a.yaml", "imagePolicy: {kubeConfigFile: ../hook.conf}"),
            (
                "/srv/hook.conf",
                "\u{feff}client-key: ./hook.key\r\nserver: https://localhost:8443\r\nother: extra.pem\r\n",
            ),
            ("/srv/extra.pem", ""),
            ("/srv/kms.yaml", "endpoint: unix:///config/kms/a.sock"),
            ("/srv/audit.log", "/config/unused"),
            ("/srv/unused", ""),
        ];
        let flags = [
            "--admission-control-config-file=config/admission.yaml",
            "--a-config=/config/kms.yaml",
            "--audit-log-path=/config/audit.log",
            "--runtime-config=api/all=true",
        ];
        let container = json!({"command": flags, "volumeMounts": [{"name": "a", "mountPath": "/config"}]});
        let manifest = json!({"spec": {"containers": [container], "volumes": [{"name": "a", "hostPath": {"path": "/srv"}}]}});
        let pod = StaticPod::new("".into(), yaml::Document::new(manifest)).unwrap();
        let found = files(&pod, |path| Some(disk.iter().find(|it| path == Path::new(it.0))?.1.into()));

        let paths = |exists: bool| {
            let chosen = found.iter().filter(|it| it.content.is_some() == exists);
            planner::text::list(chosen.map(|it| it.path.display()))
        };
        let present = "/config/admission.yaml, /config/kms.yaml, /config/plugins/a.yaml, /config/hook.conf, /config/extra.pem";
        assert_eq!([paths(true), paths(false)], [present, "/gone.yaml, /config/hook.key"]);
        assert_eq!(
            services(&pod, &found, 6443),
            [Service::Socket("/srv/kms/a.sock".into()), Service::Port(8443)].into()
        );
    }
}
