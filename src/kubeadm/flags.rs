//! Reads the command-line flags of etcd, the control plane and the kubelet.

use anyhow::{Context, Result};

use crate::files;

/// A file with the kubelet's flags, and the variable that holds them.
type Source = (&'static str, &'static str);

const FROM_KUBEADM: Source = ("/var/lib/kubelet/kubeadm-flags.env", "KUBELET_KUBEADM_ARGS");
const FROM_OPERATOR: [Source; 2] =
    [("/etc/default/kubelet", "KUBELET_EXTRA_ARGS"), ("/etc/sysconfig/kubelet", "KUBELET_EXTRA_ARGS")];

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

/// The flags that kubeadm wrote for this node's kubelet. None, if it has not yet.
pub fn of_kubelet_from_kubeadm() -> Result<Vec<(String, String)>> {
    read(FROM_KUBEADM)
}

/// kubeadm's flags and then the operator's, in the order in which the kubelet's unit passes them.
pub fn of_kubelet() -> Result<Vec<(String, String)>> {
    let mut flags = of_kubelet_from_kubeadm()?;
    for source in FROM_OPERATOR {
        flags.extend(read(source)?);
    }
    Ok(flags)
}

fn read((path, variable): Source) -> Result<Vec<(String, String)>> {
    let text = files::read_if_present(path.as_ref())?.unwrap_or_default();
    in_variable(&String::from_utf8_lossy(&text), variable)
        .with_context(|| format!("{path} has an unclosed quote"))
}

/// The flags in a variable of a systemd environment file.
fn in_variable(text: &str, variable: &str) -> Option<Vec<(String, String)>> {
    let text = text.replace("\\\n", "");
    let value = text.lines().rev().find_map(|line| line.trim().strip_prefix(variable)?.strip_prefix('='));
    let value = value.unwrap_or_default();
    let unquoted = ['"', '\''].iter().find_map(|quote| value.strip_prefix(*quote)?.strip_suffix(*quote));
    let words = shlex::split(unquoted.unwrap_or(value))?;
    let flags = parse_flags(words.iter().map(String::as_str));
    Some(flags.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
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
        let flags = in_variable(text, "X").unwrap();
        assert_eq!(
            ["old", "cloud-provider", "eviction-hard", "debug"].map(|name| last(&flags, name)),
            [None, Some("external"), Some("memory.available<1Gi"), Some("true")]
        );
        assert_eq!(in_variable("X=--a='b", "X"), None);
    }
}
