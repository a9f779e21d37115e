//! Reads etcd's settings from a container, be they flags, variables or lines of a script. No I/O.

use std::path::Path;

use anyhow::Result;
use clients::kube;
use clients::kubeadm::flags;
use k8s_openapi::api::core::v1::VolumeMount;
use planner::text;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use clients::kubeadm::flags::etcd_variable;

const STATE_FLAG: &str = "--initial-cluster-state";
const STATE_VARIABLE: &str = "ETCD_INITIAL_CLUSTER_STATE";
/// Scripts' own names for the state end like this.
const STATE_VARIABLE_ENDINGS: [&str; 2] = ["INITIAL_STATE", "CLUSTER_STATE"];
/// What may lie between a flag and its value.
const SEPARATORS: [char; 8] = ['=', ' ', '\t', '\r', '\n', '\\', '"', '\''];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    #[serde(default)]
    volume_mounts: Vec<VolumeMount>,
    #[serde(flatten)]
    pub start: Start,
}

/// The fields that say how a container starts. They are edited and written back, so a missing one stays null.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Start {
    command: Option<Vec<String>>,
    args: Option<Vec<String>>,
    env: Option<Vec<Variable>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Variable {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<String>,
    /// The other fields, such as `valueFrom`, and any that a later Kubernetes adds.
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Container {
    /// Finds etcd's container in a pod or a pod template: the one called `name`, else "etcd", else the only one.
    pub fn find(pod: &Value, name: Option<&str>) -> Result<Option<Self>> {
        let all: Vec<Self> = kube::read(&pod["spec"]["containers"])?;
        let is_only = all.len() == 1 && name.is_none();
        Ok(all.into_iter().find(|container| is_only || container.name == name.unwrap_or("etcd")))
    }

    /// The volume in which `path` lies, and the path within that volume.
    pub fn mount_of(&self, path: &str) -> Option<(String, String)> {
        let mounts = self.volume_mounts.iter().filter_map(|mount| {
            let rest = Path::new(path).strip_prefix(&mount.mount_path).ok()?;
            let within = Path::new(mount.sub_path.as_deref().unwrap_or_default()).iter().chain(rest);
            Some((rest.iter().count(), &mount.name, text::joined(within.map(|part| part.display()), "/")))
        });
        mounts.min().map(|(_, volume, within)| (volume.clone(), within))
    }
}

impl Start {
    /// Whether something in it changes the membership by itself.
    pub fn has_launcher(&self) -> bool {
        ["etcd-launcher", "member add"].iter().any(|sign| self.text().contains(sign))
    }

    /// The value of `--FLAG`, or of its `ETCD_` variable, with the container's own variables filled in.
    pub fn setting(&self, flag: &str) -> Option<String> {
        let value = self.flag(flag).or_else(|| self.variable(&etcd_variable(flag)))?;
        let known = self.env.iter().flatten().filter_map(|it| Some((&it.name, it.value.as_ref()?)));
        Some(known.fold(value, |text, (name, value)| {
            text.replace(&format!("$({name})"), value).replace(&format!("${{{name}}}"), value)
        }))
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        self.env.iter().flatten().rfind(|variable| variable.name == name)?.value.clone()
    }

    pub fn joins(&self) -> bool {
        self.joining() == *self
    }

    /// A copy with the initial cluster state set to `existing`, wherever it is given.
    pub fn joining(&self) -> Self {
        let mut start = self.clone();
        let flag_value = self.flag(STATE_FLAG.trim_start_matches('-'));
        let referenced = flag_value.as_deref().and_then(variable_in);
        let is_state = |name: &str| {
            Some(name) == referenced || STATE_VARIABLE_ENDINGS.iter().any(|ending| name.ends_with(ending))
        };

        let mut follows_flag = false;
        for word in start.command.iter_mut().chain(&mut start.args).flatten() {
            let is_value = std::mem::replace(&mut follows_flag, word == STATE_FLAG) && word == "new";
            *word = if is_value { "existing".into() } else { with_existing(word, is_state) };
        }
        let existing =
            |name: &str| Variable { name: name.into(), value: Some("existing".into()), rest: Map::new() };
        for variable in start.env.iter_mut().flatten().filter(|variable| is_state(&variable.name)) {
            *variable = existing(&variable.name);
        }
        // The variable overrides etcd's default, and a value from envFrom. etcd exits if it has the flag too.
        if let Some(name) = if flag_value.is_none() { Some(STATE_VARIABLE) } else { referenced }
            && self.env.iter().flatten().all(|variable| variable.name != name)
            && !self.text().contains(&format!("{name}="))
        {
            start.env.get_or_insert_default().push(existing(name));
        }
        start
    }

    fn text(&self) -> String {
        text::joined(self.command.iter().chain(&self.args).flatten(), " ")
    }

    /// A script is not parsed, only cut into words: its flags may lie in a string or an array.
    fn flag(&self, name: &str) -> Option<String> {
        let text = self.text().replace(['"', '\''], "").replace('\\', " ");
        let text = text.replace("=--", " --").replace("(--", " --");
        // A single dash belongs to another command, as in `find -name`.
        let words = text.split_whitespace().filter(|word| word.starts_with("--") || !word.starts_with('-'));
        flags::last(&flags::parse_flags(words), name).map(Into::into)
    }
}

fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// NAME, in `$NAME`, `${NAME}` or `$(NAME)`.
fn variable_in(value: &str) -> Option<&str> {
    let name = value.strip_prefix('$')?.trim_start_matches(['{', '(']);
    name.split(|c| !is_name_character(c)).next().filter(|name| !name.is_empty())
}

/// Replaces each `new` that is the flag's value, or is assigned to a state variable. A comparison stays.
fn with_existing(script: &str, is_state: impl Fn(&str) -> bool) -> String {
    let (mut edited, mut done) = (String::new(), 0);
    for (at, word) in script.match_indices("new") {
        let (before, after) = (&script[..at], &script[at + word.len()..]);
        let unquoted = before.trim_end_matches(['"', '\'']);
        let assigned = [":-", ":=", "="].iter().find_map(|operator| unquoted.strip_suffix(operator));
        let name = assigned.and_then(|left| left.rsplit(|c| !is_name_character(c)).next());
        let is_flag_value =
            before.ends_with(SEPARATORS) && before.trim_end_matches(SEPARATORS).ends_with(STATE_FLAG);
        if (is_flag_value || name.is_some_and(&is_state)) && !after.starts_with(is_name_character) {
            edited.extend([&script[done..at], "existing"]);
            done = at + word.len();
        }
    }
    edited + &script[done..]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn container(yaml: &str) -> Container {
        let mut container = clients::yaml::parse_mapping(yaml.as_bytes()).unwrap().value;
        container["name"] = "etcd".into();
        Container::find(&json!({"spec": {"containers": [container]}}), None).unwrap().unwrap()
    }

    #[test]
    fn every_way_to_say_new_becomes_existing() {
        // @ stands for the state.
        let forms = [
            "command: [etcd, --initial-cluster-state=@, --name=new]",
            "{command: [etcd], args: [--initial-cluster-state, @, --name, new]}",
            "env: [{name: ETCD_INITIAL_CLUSTER_STATE, value: @}, {name: OTHER, value: new}]",
            "{args: ['--initial-cluster-state=$(MODE)'], env: [{name: MODE, value: @}]}",
            "args:\n- |\n  exec etcd --initial-cluster-state \\\n    '@' --name new-1",
            "args:\n- |\n  export INITIAL_STATE=\"@\"\n  [ \"$INITIAL_STATE\" = \"new\" ] && echo new\n  exec etcd --initial-cluster-state ${INITIAL_STATE}",
            "args:\n- |\n  FLAGS=\"--initial-cluster-state=@ --name new\"; exec etcd $FLAGS",
            "args:\n- |\n  S=${S:-@}; renew=1; etcd --initial-cluster-state=\"$S\"",
        ];
        for form in forms {
            let [new, existing] = ["new", "existing"].map(|state| container(&form.replace('@', state)).start);
            assert_eq!(new.joining(), existing, "{form}");
            assert!(!new.joins() && existing.joins(), "{form}");
        }
    }

    #[test]
    fn a_state_that_is_not_in_sight_is_overridden() {
        let cases = [
            ("command: [etcd]", STATE_VARIABLE),
            (
                "env: [{name: ETCD_INITIAL_CLUSTER_STATE, valueFrom: {configMapKeyRef: {name: a, key: b}}}]",
                STATE_VARIABLE,
            ),
            ("{args: ['--initial-cluster-state=$(MODE)'], envFrom: [{configMapRef: {name: a}}]}", "MODE"),
        ];
        for (form, variable) in cases {
            let joining = container(form).start.joining();
            assert_eq!(json!(joining.env), json!([{"name": variable, "value": "existing"}]), "{form}");
            assert!(joining.joins(), "{form}");
        }
    }

    #[test]
    fn an_edit_keeps_unknown_fields_and_absent_ones_stay_null() {
        let start =
            container("{args: [--initial-cluster-state=new], env: [{name: A, valueFrom: {laterRef: b}}]}")
                .start;
        let env = json!([{"name": "A", "valueFrom": {"laterRef": "b"}}]);
        let expected = json!({"command": null, "args": ["--initial-cluster-state=existing"], "env": env});
        assert_eq!(json!(start.joining()), expected);
    }

    #[test]
    fn finds_the_volume_behind_a_setting() {
        let value = container(
            "args: ['etcd --data-dir-x=no --data-dir \"${ROOT}/pod_${POD_NAME}/\" --peer-cert-file /p --cert-file=/tls/a.crt']
env: [{name: ROOT, value: /var/run/etcd}]
volumeMounts: [{name: run, mountPath: /var/run}, {name: data, mountPath: /var/run/etcd}, {name: tls, mountPath: /tls/a.crt, subPath: tls.crt}]",
        );
        let volume = |flag| value.mount_of(&value.start.setting(flag)?);
        assert_eq!(volume("data-dir").unwrap().0, "data");
        assert_eq!(volume("cert-file").unwrap(), ("tls".into(), "tls.crt".into()));
        assert_eq!(volume("wal-dir"), None);
    }
}
