//! The two hooks as they appear in a KubeadmConfigSpec. `generate template` and the files in
//! `capi-templates/` both get them from here.

use serde_json::{Value, json};

use super::tree::list_at;
use crate::capi::harmless::setting::has_user_or_query;
use crate::capi::node_file::{NodeFile, Privacy};
use crate::handoff::model::size::Size;

const PROGRAM: &str = "etcd-handoff";
const FETCH_SCRIPT: &str = include_str!("../../../capi-templates/source/fetch-and-run");
const FETCH_SCRIPT_PATH: &str = "/etc/etcd-handoff/fetch-and-run";
pub const FETCH_SOURCE_PATH: &str = "/etc/etcd-handoff/source";

/// Where a machine whose image lacks the binary gets it.
#[derive(Debug, Clone)]
pub struct Download {
    pub url: String,
    pub sha256: String,
}

impl Download {
    /// Tells the fetch script what to download.
    pub(in crate::capi) fn source_file(&self) -> NodeFile {
        let file = NodeFile::public(FETCH_SOURCE_PATH, format!("{} {}\n", self.sha256, self.url));
        if has_user_or_query(&self.url) {
            NodeFile { privacy: Privacy::Private, mode: 0o600, ..file }
        } else {
            file
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Hooks {
    pub etcd_endpoints: Vec<String>,
    /// What [`members_flag`] gives, or an expression that a template engine turns into that.
    pub members_flag: String,
    pub hold: bool,
    pub download: Option<Download>,
    /// The Secret that carries a private URL.
    pub files_secret: String,
}

impl Hooks {
    /// Puts the hooks after the spec's other commands, which may set the host name or prepare
    /// kube-vip. Returns the earlier hooks that these replace.
    pub fn install(&self, config_spec: &mut Value) -> Vec<String> {
        let commands = self.commands(config_spec["format"] == "ignition");
        let mut replaced = Vec::new();
        for (field, command) in commands {
            let list = list_at(config_spec, &[field]);
            let earlier = list.extract_if(.., |entry| entry.as_str().is_some_and(is_hook));
            replaced.extend(
                earlier.filter_map(|entry| entry.as_str().filter(|old| *old != command).map(String::from)),
            );
            list.push(json!(command));
        }
        if let Some(download) = &self.download {
            let files = list_at(config_spec, &["files"]);
            files.retain(|file| file["path"] != FETCH_SCRIPT_PATH && file["path"] != FETCH_SOURCE_PATH);
            files.push(download.source_file().entry(&self.files_secret));
            files.push(NodeFile::public(FETCH_SCRIPT_PATH, FETCH_SCRIPT).inline_entry());
        }
        replaced
    }

    /// Each hook, with the field that it belongs in.
    pub fn commands(&self, ignition: bool) -> [(&'static str, String); 2] {
        let program = self.program(ignition);
        let endpoints = shell_quote(&self.etcd_endpoints.join(","));
        let hold = if self.hold { " --hold" } else { "" };
        // cloud-init goes on after a failed command, and would run kubeadm.
        [
            (
                "preKubeadmCommands",
                format!("{program} prekubeadm{} {endpoints} || exit 1", self.members_flag),
            ),
            ("postKubeadmCommands", format!("{program} postkubeadm{hold} || exit 1")),
        ]
    }

    fn program(&self, ignition: bool) -> String {
        match (&self.download, ignition) {
            (Some(_), _) => format!("sh {FETCH_SCRIPT_PATH}"),
            // Flatcar's /usr is read-only, so its images carry the binary in /opt/bin.
            (None, true) => format!("PATH=$PATH:/opt/bin {PROGRAM}"),
            (None, false) => PROGRAM.to_string(),
        }
    }
}

/// Nothing for one machine, since a hook that differs from the installed one replaces every control plane.
pub fn members_flag(size: Size) -> String {
    if size.is_several() { format!(" --members {size}") } else { String::new() }
}

/// What the installed hook asks for. A hook that is hidden in a script counts as asking for one machine.
pub fn size_asked_for(config_spec: &Value) -> Size {
    let arguments = prekubeadm_arguments(config_spec);
    let mut words = arguments.iter().flat_map(|word| word.split('=')).skip_while(|word| *word != "--members");
    words.nth(1).and_then(|number| number.parse().ok()).unwrap_or_default()
}

/// Whether the installed hook stops after verifying.
pub fn holds(config_spec: &Value) -> bool {
    installed(config_spec, "postKubeadmCommands")
        .flat_map(|hook| arguments_of(hook, "postkubeadm"))
        .any(|word| word == "--hold")
}

/// The words after `prekubeadm` in an installed hook, flags and their values included.
pub fn prekubeadm_arguments(config_spec: &Value) -> Vec<String> {
    installed(config_spec, "preKubeadmCommands").flat_map(|hook| arguments_of(hook, "prekubeadm")).collect()
}

pub fn installed<'a>(config_spec: &'a Value, field: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    crate::kube::items(&config_spec[field])
        .iter()
        .filter_map(Value::as_str)
        .filter(|command| is_hook(command))
}

pub fn arguments_of(hook: &str, command: &str) -> Vec<String> {
    let words = shlex::split(hook).unwrap_or_default().into_iter().skip_while(|word| word != command).skip(1);
    let ends_it = |word: &String| word.starts_with(['|', '&', ';', '>', '<']) || word.starts_with("2>");
    words.take_while(|word| !ends_it(word)).collect()
}

fn is_hook(command: &str) -> bool {
    let is_program = |word: &str| {
        matches!(word.rsplit('/').next(), Some(PROGRAM | "etcd_migration.sh")) || word == FETCH_SCRIPT_PATH
    };
    // A script of several lines does other things too, and is its author's to change.
    let words: Vec<_> = command.split_whitespace().collect();
    !command.trim().contains('\n')
        && words.windows(2).any(|pair| is_program(pair[0]) && matches!(pair[1], "prekubeadm" | "postkubeadm"))
}

/// Always quotes, since a clusterctl variable may stand here for a value that needs it.
fn shell_quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hooks(endpoints: &[&str]) -> Hooks {
        Hooks { etcd_endpoints: endpoints.iter().map(|url| url.to_string()).collect(), ..Hooks::default() }
    }

    #[test]
    fn replaces_the_old_script_and_keeps_other_commands_first() {
        let old = "/opt/etcd_migration.sh prekubeadm a:10.0.0.1";
        let mut spec = json!({"preKubeadmCommands": [old, "hostnamectl set-hostname x"]});
        let replaced = hooks(&["https://[fd00::1]:2379"]).install(&mut spec);
        assert_eq!(replaced, [old]);
        assert_eq!(
            spec["preKubeadmCommands"],
            json!([
                "hostnamectl set-hostname x",
                "etcd-handoff prekubeadm 'https://[fd00::1]:2379' || exit 1"
            ])
        );
    }

    #[test]
    fn installing_twice_changes_nothing() {
        let download = Download { url: "https://files.example/e?a=1&b=2".into(), sha256: "0".repeat(64) };
        let hooks = Hooks { download: Some(download), ..hooks(&["a"]) };
        let mut spec = json!({});
        hooks.install(&mut spec);
        let once = spec.clone();
        assert!(hooks.install(&mut spec).is_empty());
        assert_eq!(spec, once);
    }

    #[test]
    fn only_a_size_above_one_is_written_and_it_can_be_read_back() {
        for (size, flag) in [(Size::ONE, ""), (Size(3), " --members 3")] {
            let mut spec = json!({});
            Hooks { members_flag: members_flag(size), ..hooks(&["a"]) }.install(&mut spec);
            assert_eq!(spec["preKubeadmCommands"][0], format!("etcd-handoff prekubeadm{flag} 'a' || exit 1"));
            assert_eq!(size_asked_for(&spec), size);
        }
        let by_hand = json!({"preKubeadmCommands": ["etcd-handoff prekubeadm a --members=5"]});
        assert_eq!(size_asked_for(&by_hand), Size(5));
    }

    #[test]
    fn endpoints_stay_one_word() {
        let mut spec = json!({"format": "ignition"});
        hooks(&["it's; odd", "b"]).install(&mut spec);
        assert_eq!(prekubeadm_arguments(&spec), ["it's; odd,b"]);
    }
}
