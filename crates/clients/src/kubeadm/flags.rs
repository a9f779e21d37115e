//! Reads the command-line flags of etcd, the control plane and the kubelet.

use std::path::Path;

use anyhow::{Context, Result};
pub use planner::text::is_on;
use serde_json::Value;

use crate::files;
use crate::process::Process;

const FROM_KUBEADM: &str = "/var/lib/kubelet/kubeadm-flags.env";
const FROM_OPERATOR: [&str; 2] = ["/etc/default/kubelet", "/etc/sysconfig/kubelet"];
/// Kubespray's kubelet unit reads this file, and none of the others.
const FROM_KUBESPRAY: &str = "/etc/kubernetes/kubelet.env";

/// Names and values, in order.
pub type Flags = Vec<(String, String)>;

/// The flags on a command line, in order and without their dashes. One with no value is "true".
pub fn parse_flags<'a>(words: impl Iterator<Item = &'a str>) -> Vec<(&'a str, &'a str)> {
    let mut words = words.peekable();
    let mut flags = Vec::new();
    while let Some(word) = words.next() {
        if let Some(flag) = word.strip_prefix("--").or_else(|| word.strip_prefix('-')) {
            let separate_value = || (flag, words.next_if(|next| !next.starts_with('-')).unwrap_or("true"));
            flags.push(flag.split_once('=').unwrap_or_else(separate_value));
        }
    }
    flags
}

/// A flag's name and value, borrowed or owned. A borrowed value outlives the list that holds it.
pub trait Flag<'list, 'text> {
    fn parts(&'list self) -> (&'text str, &'text str);
}

impl<'text> Flag<'_, 'text> for (&'text str, &'text str) {
    fn parts(&self) -> (&'text str, &'text str) {
        *self
    }
}

impl<'list> Flag<'list, 'list> for (String, String) {
    fn parts(&'list self) -> (&'list str, &'list str) {
        (&self.0, &self.1)
    }
}

/// The flag's last value, which is the one that counts.
pub fn last<'list, 'text>(flags: &'list [impl Flag<'list, 'text>], name: &str) -> Option<&'text str> {
    flags.iter().map(Flag::parts).rfind(|(flag, _)| *flag == name).map(|(_, value)| value)
}

pub fn owned<'a>(flags: impl IntoIterator<Item = (&'a str, &'a str)>) -> Flags {
    flags.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

pub fn of_process(process: &Process) -> Flags {
    owned(parse_flags(process.words.iter().map(String::as_str).filter(|word| !word.is_empty())))
}

/// The flag that a variable such as `ETCD_DATA_DIR` stands for.
pub fn of_etcd_variable(name: &str) -> Option<String> {
    Some(name.strip_prefix("ETCD_")?.to_lowercase().replace('_', "-"))
}

/// The variable that stands for one of etcd's flags.
pub fn etcd_variable(flag: &str) -> String {
    format!("ETCD_{}", flag.to_uppercase().replace('-', "_"))
}

pub fn of_etcd_variables(variables: impl IntoIterator<Item = (String, String)>) -> Flags {
    let set = variables.into_iter().filter(|(_, value)| !value.is_empty());
    set.filter_map(|(name, value)| Some((of_etcd_variable(&name)?, value))).collect()
}

/// Those of its variables, and then those of its command line.
pub fn of_etcd_process(process: &Process) -> Flags {
    [of_etcd_variables(process.variables()), of_process(process)].concat()
}

/// The flags that etcd's `--config-file` stands for. With one, etcd ignores all other flags and variables.
pub fn of_etcd_config(config: &Value) -> Flags {
    let sections = [
        ("", config),
        ("", &config["client-transport-security"]),
        ("peer-", &config["peer-transport-security"]),
    ];
    let settings = sections.into_iter().flat_map(|(prefix, section)| {
        section.as_object().into_iter().flatten().map(move |(name, value)| (format!("{prefix}{name}"), value))
    });
    let as_text = |value: &Value| match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        Value::Array(list) => Some(planner::text::joined(list.iter().filter_map(Value::as_str), ",")),
        _ => None,
    };
    settings.filter_map(|(name, value)| Some((name, as_text(value)?))).collect()
}

/// The flags that kubeadm wrote for this node's kubelet. None, if it has not yet.
pub fn of_kubelet_from_kubeadm() -> Result<Flags> {
    in_file(FROM_KUBEADM, |name| name == "KUBELET_KUBEADM_ARGS")
}

/// The kubelet's flags in `KUBELET_EXTRA_ARGS`, which a machine's image or its operator sets.
pub fn of_kubelet_from_operator() -> Result<Flags> {
    let [debian, red_hat] = FROM_OPERATOR.map(|path| in_file(path, |name| name == "KUBELET_EXTRA_ARGS"));
    Ok([debian?, red_hat?].concat())
}

/// The flags of the running kubelet, or else those that its unit would pass.
pub fn of_kubelet() -> Result<Flags> {
    if let Some(kubelet) = Process::on_host_network("kubelet").next() {
        return Ok(of_process(&kubelet));
    }
    if Path::new(FROM_KUBESPRAY).exists() {
        return in_file(FROM_KUBESPRAY, |name| name.starts_with("KUBE"));
    }
    Ok([of_kubelet_from_kubeadm()?, of_kubelet_from_operator()?].concat())
}

fn in_file(path: &str, holds_flags: impl Fn(&str) -> bool) -> Result<Flags> {
    let text = files::read_if_present(path.as_ref())?.unwrap_or_default();
    in_variables(&String::from_utf8_lossy(&text), holds_flags)
        .with_context(|| format!("{path} has an unclosed quote"))
}

/// The variables of a systemd environment file, each with its last value.
pub fn variables_in(text: &str) -> Vec<(String, String)> {
    let text = text.trim_start_matches('\u{feff}').replace("\\\r\n", "").replace("\\\n", "");
    let mut variables: Vec<(String, String)> = Vec::new();
    for (name, value) in text.lines().filter_map(|line| line.split_once('=')) {
        let (name, value) = (name.trim(), value.trim());
        let unquoted = ['"', '\''].iter().find_map(|quote| value.strip_prefix(*quote)?.strip_suffix(*quote));
        variables.retain(|(earlier, _)| earlier != name);
        variables.push((name.into(), unquoted.unwrap_or(value).into()));
    }
    variables
}

fn in_variables(text: &str, holds_flags: impl Fn(&str) -> bool) -> Option<Flags> {
    let mut words = Vec::new();
    for (_, value) in variables_in(text).iter().filter(|(name, _)| holds_flags(name)) {
        words.extend(shlex::split(value)?);
    }
    Some(owned(parse_flags(words.iter().map(String::as_str))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_value_counts() {
        let flags = parse_flags("etcd --name=a --debug -name b".split(' '));
        assert_eq!(["name", "debug", "etcd"].map(|name| last(&flags, name)), [Some("b"), Some("true"), None]);
    }

    #[test]
    fn reads_quoted_and_continued_lines() {
        let text =
            "# X=--old\nX=\"--cloud-provider external \\\n --eviction-hard=memory.available<1Gi --debug\"\n";
        let flags = in_variables(text, |name| name == "X").unwrap();
        assert_eq!(
            ["old", "cloud-provider", "eviction-hard", "debug"].map(|name| last(&flags, name)),
            [None, Some("external"), Some("memory.available<1Gi"), Some("true")]
        );
        assert_eq!(in_variables("X=--a='b", |name| name == "X"), None);
    }
}
