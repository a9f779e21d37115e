//! The kubelet's flags. Its configuration file needs no carrying: it is in the cluster, as `kubelet-config`.

use std::net::IpAddr;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::flags;
use crate::capi::Warnings;
use crate::files;

/// In the order in which the kubelet's unit passes them.
const SOURCES: [(&str, &str); 3] = [
    ("/var/lib/kubelet/kubeadm-flags.env", "KUBELET_KUBEADM_ARGS="),
    ("/etc/default/kubelet", "KUBELET_EXTRA_ARGS="),
    ("/etc/sysconfig/kubelet", "KUBELET_EXTRA_ARGS="),
];
const SET_BY_KUBEADM: [&str; 3] =
    ["container-runtime-endpoint", "hostname-override", "pod-infra-container-image"];
const PER_NODE: [&str; 4] = ["node-ip", "node-labels", "provider-id", "register-with-taints"];

/// A `nodeRegistration` for the first machine and for the later ones.
pub fn node_registration(node: Option<IpAddr>, warnings: &mut Warnings) -> Result<Value> {
    let mut words = Vec::new();
    for (path, assignment) in SOURCES {
        let text = files::read_if_present(path.as_ref())?.unwrap_or_default();
        let found = arguments(&String::from_utf8_lossy(&text), assignment);
        words.extend(found.with_context(|| format!("{path} has an unclosed quote"))?);
    }
    let mut all = as_flags(&words);
    let socket =
        all.iter().rfind(|(name, _)| *name == "container-runtime-endpoint").map(|(_, socket)| *socket);
    all.retain(|(name, value)| {
        if PER_NODE.contains(name) && !value.is_empty() {
            warnings.add(format!("kubelet --{name} is not carried over: it describes this node"));
        }
        if name.contains("config") && value.starts_with('/') {
            warnings.add(format!(
                "kubelet --{name} needs {value}; provide it in the machine image or in `files`"
            ));
        }
        !PER_NODE.contains(name) && !SET_BY_KUBEADM.contains(name)
    });
    Ok(json!({
        "criSocket": socket.filter(|socket| !socket.ends_with("/run/containerd/containerd.sock")),
        "kubeletExtraArgs": flags::portable("kubelet", &all, node, warnings),
    }))
}

/// The words of a variable in a systemd environment file.
fn arguments(text: &str, assignment: &str) -> Option<Vec<String>> {
    let text = text.replace("\\\n", "");
    let value = text.lines().rev().find_map(|line| line.trim().strip_prefix(assignment)).unwrap_or_default();
    let unquoted = ['"', '\''].iter().find_map(|quote| value.strip_prefix(*quote)?.strip_suffix(*quote));
    shlex::split(unquoted.unwrap_or(value))
}

fn as_flags(words: &[String]) -> Vec<(&str, &str)> {
    crate::kubeadm::parse_flags(words.iter().map(String::as_str))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_quoted_and_continued_lines() {
        let text =
            "# X=--old\nX=\"--cloud-provider external \\\n --eviction-hard=memory.available<1Gi --debug\"\n";
        assert_eq!(
            as_flags(&arguments(text, "X=").unwrap()),
            [("cloud-provider", "external"), ("eviction-hard", "memory.available<1Gi"), ("debug", "true")]
        );
    }
}
