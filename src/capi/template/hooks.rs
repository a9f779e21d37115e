//! The two hooks as they appear in a KubeadmConfigSpec. Both `generate template` and the files in `capi-templates/`
//! are generated from this module.

use clients::etcd::Endpoint;
use planner::handoff::model::{Check, Size};
use planner::text;
use serde_json::{Value, json};

use super::tree::list_at;
use crate::capi::allowlist::setting::has_user_or_query;
use crate::capi::node_file::NodeFile;
use crate::handoff::commands::hook::{Hook, SCRIPT_NAME};
use crate::handoff::commands::prekubeadm;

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
    /// The file that tells the fetch script what to download.
    pub(in crate::capi) fn source_file(&self) -> NodeFile {
        let file = if has_user_or_query(&self.url) { NodeFile::private } else { NodeFile::public };
        file(FETCH_SOURCE_PATH, format!("{} {}\n", self.sha256, self.url))
    }
}

#[derive(Debug, Clone, Default)]
pub struct Hooks {
    pub etcd_endpoints: Vec<String>,
    /// What [`members_flag`] gives, or an expression that a template engine turns into that.
    pub members_flag: String,
    /// What [`hold_flag`] gives, or such an expression.
    pub hold_flag: String,
    /// The checks that `prekubeadm` skips.
    pub waived: Vec<Check>,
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
            let earlier = list.extract_if(.., |entry| entry.as_str().and_then(InstalledHook::of).is_some());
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
        let program = match (&self.download, ignition) {
            (Some(_), _) => format!("sh {FETCH_SCRIPT_PATH}"),
            // Flatcar's /usr is read-only, so its images carry the binary in /opt/bin.
            (None, true) => format!("PATH=$PATH:/opt/bin {PROGRAM}"),
            (None, false) => PROGRAM.to_string(),
        };
        let endpoints = shell_quote(&self.etcd_endpoints.join(","));
        let waived = text::joined(self.waived.iter().map(|check| format!(" --skip-check {check}")), "");
        // Without `|| exit 1`, cloud-init goes on after a failed command and runs kubeadm.
        [
            ("prekubeadm", format!("{}{waived} {endpoints}", self.members_flag)),
            ("postkubeadm", self.hold_flag.clone()),
        ]
        .map(|(command, arguments)| (field_of(command), format!("{program} {command}{arguments} || exit 1")))
    }
}

pub fn members_flag(size: Size) -> String {
    format!(" --members {size}")
}

pub fn hold_flag(holds: bool) -> String {
    if holds { " --hold".into() } else { String::new() }
}

/// The field of a KubeadmConfigSpec in which `prekubeadm` or `postkubeadm` belongs.
pub fn field_of(command: &str) -> &'static str {
    if command == "prekubeadm" { "preKubeadmCommands" } else { "postKubeadmCommands" }
}

/// A command of a template that runs a hook.
pub struct InstalledHook<'a> {
    pub text: &'a str,
    /// The hook's words, from the program's name up to the next shell operator.
    pub words: Vec<String>,
}

impl<'a> InstalledHook<'a> {
    /// `command` is `prekubeadm` or `postkubeadm`.
    pub fn find(config_spec: &'a Value, command: &str) -> Option<Self> {
        let texts = clients::kube::items(&config_spec[field_of(command)]).iter().filter_map(Value::as_str);
        texts.filter_map(Self::of).find(|hook| hook.runs(command))
    }

    fn of(text: &'a str) -> Option<Self> {
        // A script of several lines is not treated as a hook, because replacing it would drop its other commands.
        let words = shlex::split(text).filter(|_| !text.trim().contains('\n'))?;
        let is_operator =
            |word: &String| word.starts_with(['|', '&', ';', '>', '<']) || word.starts_with("2>");
        let is_program = |word: &String| {
            matches!(word.rsplit('/').next(), Some(PROGRAM | SCRIPT_NAME)) || word == FETCH_SCRIPT_PATH
        };
        let commands = words.split(is_operator);
        commands
            .filter_map(|words| {
                Some(Self { text, words: words[words.iter().position(is_program)?..].into() })
            })
            .find(|hook| hook.runs("prekubeadm") || hook.runs("postkubeadm"))
    }

    fn runs(&self, command: &str) -> bool {
        self.words.iter().any(|word| word == command)
    }
}

pub fn runs_prekubeadm(config_spec: &Value) -> bool {
    InstalledHook::find(config_spec, "prekubeadm").is_some()
}

/// `None` if the hook is missing, is hidden in a script, or cannot be read until the machine fills it in.
fn prekubeadm_options(config_spec: &Value) -> Option<prekubeadm::Options> {
    match Hook::parse(&InstalledHook::find(config_spec, "prekubeadm")?.words).ok()? {
        Hook::Prekubeadm(it) => Some(it),
        Hook::Postkubeadm(_) => None,
    }
}

/// The `--members` of the prekubeadm hook, if the hook can be read.
pub fn size_if_known(config_spec: &Value) -> Option<Size> {
    prekubeadm_options(config_spec).map(|options| options.size())
}

pub fn endpoints(config_spec: &Value) -> Vec<Endpoint> {
    prekubeadm_options(config_spec)
        .and_then(|options| Endpoint::parse_arguments(&options.endpoints).ok())
        .unwrap_or_default()
}

/// Whether the installed hook stops after verifying.
pub fn holds(config_spec: &Value) -> bool {
    let hook = InstalledHook::find(config_spec, "postkubeadm");
    matches!(hook.map(|hook| Hook::parse(&hook.words)), Some(Ok(Hook::Postkubeadm(it))) if it.hold)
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
    fn the_size_is_written_and_can_be_read_back() {
        for (size, flag) in [(Size::ONE, " --members 1"), (Size(3), " --members 3")] {
            let mut spec = json!({});
            Hooks { members_flag: members_flag(size), ..hooks(&["a"]) }.install(&mut spec);
            assert_eq!(spec["preKubeadmCommands"][0], format!("etcd-handoff prekubeadm{flag} 'a' || exit 1"));
            assert_eq!(size_if_known(&spec).unwrap_or_default(), size);
        }
        let by_hand = json!({"preKubeadmCommands": ["etcd-handoff prekubeadm a --members=5"]});
        assert_eq!(size_if_known(&by_hand).unwrap_or_default(), Size(5));
    }

    #[test]
    fn endpoints_stay_one_word() {
        let mut spec = json!({"format": "ignition"});
        hooks(&["it's; odd", "b"]).install(&mut spec);
        assert_eq!(prekubeadm_options(&spec).unwrap().endpoints, ["it's; odd,b"]);
    }

    #[test]
    fn a_hook_is_read_as_the_program_reads_it() {
        for command in [
            "etcd-handoff prekubeadm --members 3 --no-drain-or-pause 10.0.0.1 b:10.0.0.2 || exit 1",
            "etcd-handoff prekubeadm --skip-check quota 10.0.0.1 --members=3 --learner-timeout=9m 10.0.0.2",
            "/opt/bin/etcd-handoff -v -o json prekubeadm --members 3 -- 10.0.0.1,10.0.0.2 >/log 2>&1",
            "chmod +x /etcd-handoff && /etcd-handoff prekubeadm -ojson 10.0.0.1 10.0.0.2 --members 3",
        ] {
            let spec = json!({"preKubeadmCommands": ["true", command]});
            let found = (size_if_known(&spec).unwrap_or_default(), text::list(endpoints(&spec)));
            assert_eq!(found, (Size(3), "https://10.0.0.1:2379, https://10.0.0.2:2379".into()), "{command}");
        }
    }

    #[test]
    fn only_the_scripts_name_stands_for_one_member() {
        let members =
            |command: &str| prekubeadm_options(&json!({"preKubeadmCommands": [command]})).unwrap().members;
        assert_eq!(members("etcd-handoff prekubeadm a"), None);
        assert_eq!(members("/opt/etcd_migration.sh prekubeadm a"), Some(Size::ONE));
        assert_eq!(members("etcd_migration.sh prekubeadm --members 3 a"), Some(Size(3)));
    }
}
