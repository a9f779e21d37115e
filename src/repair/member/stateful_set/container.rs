//! Reads etcd's settings from a container, be they flags, variables or lines of a script. No I/O.

use std::path::Path;

use serde_json::{Value, json};

use crate::kube::items;
use crate::kubeadm::flags;
use crate::text;

const STATE_FLAG: &str = "--initial-cluster-state";
const STATE_VARIABLE: &str = "ETCD_INITIAL_CLUSTER_STATE";
/// Scripts' own names for the state end like this.
const STATE_VARIABLE_ENDINGS: [&str; 2] = ["INITIAL_STATE", "CLUSTER_STATE"];
/// What may lie between a flag and its value.
const SEPARATORS: [char; 8] = ['=', ' ', '\t', '\r', '\n', '\\', '"', '\''];
const START_FIELDS: [&str; 3] = ["command", "args", "env"];

#[derive(Clone, Copy)]
pub struct Container<'a>(pub &'a Value);

impl<'a> Container<'a> {
    /// The one of that name, else the one called etcd, else the only one.
    pub fn find(pod_spec: &'a Value, name: Option<&str>) -> Option<Self> {
        let all = items(&pod_spec["containers"]);
        let named = all.iter().find(|container| container["name"] == name.unwrap_or("etcd"));
        named.or(all.first().filter(|_| all.len() == 1 && name.is_none())).map(Self)
    }

    pub fn name(self) -> &'a str {
        self.0["name"].as_str().unwrap_or_default()
    }

    /// The fields that say how it starts; null where it has none.
    pub fn start(self) -> Value {
        START_FIELDS.into_iter().map(|field| (field, self.0[field].clone())).collect()
    }

    /// Whether something in it changes the membership by itself.
    pub fn has_launcher(self) -> bool {
        let text = self.text();
        text.contains("etcd-launcher") || text.contains("member add")
    }

    /// The value of `--FLAG`, or of its `ETCD_` variable.
    pub fn setting(self, flag: &str) -> Option<String> {
        let from_variable = || self.variable(&format!("ETCD_{}", flag.to_uppercase().replace('-', "_")));
        self.flag(flag).or_else(from_variable).map(|value| self.expand(&value))
    }

    pub fn variable(self, name: &str) -> Option<String> {
        items(&self.0["env"]).iter().rfind(|variable| variable["name"] == name)?["value"]
            .as_str()
            .map(Into::into)
    }

    /// The mount in which `path` lies, and the path within its volume.
    pub fn mount_of(self, path: &str) -> Option<(&'a str, String)> {
        let mounts = items(&self.0["volumeMounts"]).iter().filter_map(|mount| {
            let rest = Path::new(path).strip_prefix(mount["mountPath"].as_str()?).ok()?;
            let within = Path::new(mount["subPath"].as_str().unwrap_or_default()).iter().chain(rest);
            Some((
                rest.iter().count(),
                mount["name"].as_str()?,
                text::joined(within.map(|part| part.display()), "/"),
            ))
        });
        mounts.min().map(|(_, volume, within)| (volume, within))
    }

    pub fn joins(self) -> bool {
        self.joining() == self.start()
    }

    /// [`Self::start`] with the initial cluster state set to `existing`, wherever it is given.
    pub fn joining(self) -> Value {
        let mut start = self.start();
        let flag_value = self.flag(STATE_FLAG.trim_start_matches('-'));
        let referenced = flag_value.as_deref().and_then(variable_in);
        let is_state = |name: &str| {
            Some(name) == referenced || STATE_VARIABLE_ENDINGS.iter().any(|ending| name.ends_with(ending))
        };

        let mut follows_flag = false;
        for field in ["command", "args"] {
            for word in start[field].as_array_mut().into_iter().flatten() {
                let Value::String(text) = word else { continue };
                let is_value = std::mem::replace(&mut follows_flag, text == STATE_FLAG) && text == "new";
                *text = if is_value { "existing".into() } else { with_existing(text, is_state) };
            }
        }
        let existing = |name: &str| json!({"name": name, "value": "existing"});
        let mut variables = items(&start["env"]).to_vec();
        for variable in &mut variables {
            if let Some(name) = variable["name"].as_str().filter(|name| is_state(name)) {
                *variable = existing(name);
            }
        }
        // This overrides etcd's default, and a value from envFrom. Beside the flag, etcd's own variable is fatal.
        let needed = if flag_value.is_none() { Some(STATE_VARIABLE) } else { referenced };
        let is_set = |name: &&str| {
            variables.iter().any(|variable| variable["name"] == *name)
                || self.text().contains(&format!("{name}="))
        };
        variables.extend(needed.filter(|name| !is_set(name)).map(existing));
        if !variables.is_empty() {
            start["env"] = variables.into();
        }
        start
    }

    fn text(self) -> String {
        text::joined(
            items(&self.0["command"]).iter().chain(items(&self.0["args"])).filter_map(Value::as_str),
            " ",
        )
    }

    /// A script is not parsed, only cut into words: its flags may lie in a string or an array.
    fn flag(self, name: &str) -> Option<String> {
        let text = self.text().replace(['"', '\''], "").replace('\\', " ");
        let text = text.replace("=--", " --").replace("(--", " --");
        // A single dash belongs to another command, as in `find -name`.
        let words = text.split_whitespace().filter(|word| word.starts_with("--") || !word.starts_with('-'));
        flags::last(&flags::parse_flags(words), name).map(Into::into)
    }

    /// Fills in the variables that have a value in the container's `env`.
    fn expand(self, text: &str) -> String {
        let known = items(&self.0["env"])
            .iter()
            .filter_map(|variable| variable["name"].as_str().zip(variable["value"].as_str()));
        known.fold(text.into(), |text: String, (name, value)| {
            text.replace(&format!("$({name})"), value).replace(&format!("${{{name}}}"), value)
        })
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
    use super::*;

    fn container(yaml: &str) -> Value {
        crate::yaml::parse_mapping(yaml.as_bytes()).unwrap().value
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
            let [new, existing] = ["new", "existing"].map(|state| container(&form.replace('@', state)));
            assert_eq!(Container(&new).joining(), Container(&existing).start(), "{form}");
            assert!(!Container(&new).joins() && Container(&existing).joins(), "{form}");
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
            let joining = Container(&container(form)).joining();
            assert_eq!(joining["env"], json!([{"name": variable, "value": "existing"}]), "{form}");
            assert!(Container(&joining).joins(), "{form}");
        }
    }

    #[test]
    fn finds_the_volume_behind_a_setting() {
        let value = container(
            "args: ['etcd --data-dir-x=no --data-dir \"${ROOT}/pod_${POD_NAME}/\" --peer-cert-file /p --cert-file=/tls/a.crt']
env: [{name: ROOT, value: /var/run/etcd}]
volumeMounts: [{name: run, mountPath: /var/run}, {name: data, mountPath: /var/run/etcd}, {name: tls, mountPath: /tls/a.crt, subPath: tls.crt}]",
        );
        let volume = |flag| Container(&value).mount_of(&Container(&value).setting(flag)?);
        assert_eq!(volume("data-dir").unwrap().0, "data");
        assert_eq!(volume("cert-file").unwrap(), ("tls", "tls.crt".into()));
        assert_eq!(volume("wal-dir"), None);
    }
}
