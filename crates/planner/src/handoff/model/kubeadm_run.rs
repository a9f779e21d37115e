//! What one machine's `kubeadm init` changed in the cluster's objects, and how to undo that and nothing else.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::yaml;

/// The objects that kubeadm may write, by `PLURAL/[NAMESPACE/]NAME`.
pub type Contents = BTreeMap<String, Value>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KubeadmRun {
    pub before: Contents,
    /// `None` until kubeadm is known to have ended. Until then, every change counts as kubeadm's.
    pub after: Option<Contents>,
}

/// A value that an undo overwrites, and that kubeadm is not known to have written.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Replaced {
    /// The object, and the way to the field in it.
    pub field: Vec<String>,
    pub value: Value,
    /// If not, kubeadm may have written it.
    pub is_an_edit: bool,
}

impl KubeadmRun {
    /// Keeps only the objects that have changed.
    pub fn end(&mut self, mut after: Contents) {
        let before = self.before.clone();
        self.before.retain(|path, object| after.get(path) != Some(object));
        after.retain(|path, object| before.get(path) != Some(object));
        self.after = Some(after);
    }

    /// An object that someone has deleted stays deleted: kubeadm deletes none.
    pub fn undo(&self, now: &Contents, replaced: &mut Vec<Replaced>) -> Contents {
        let undone = now.iter().map(|(path, now)| {
            let before = self.before.get(path).unwrap_or(&Value::Null);
            let after = self.after.as_ref().map(|after| after.get(path).unwrap_or(&Value::Null));
            let undone =
                Field { before, after, now, is_converted: false }.undo(std::slice::from_ref(path), replaced);
            // Part of an object that kubeadm created would be no object.
            let is_created = before.is_null() && after.is_none_or(|after| !after.is_null());
            (path.clone(), if is_created { Value::Null } else { undone })
        });
        undone.filter(|(_, object)| !object.is_null()).collect()
    }
}

/// One field's values. A missing one is null.
#[derive(Clone, Copy)]
struct Field<'a> {
    before: &'a Value,
    after: Option<&'a Value>,
    now: &'a Value,
    /// kubeadm has rewritten its document in another version, so an added field may not fit the old one.
    is_converted: bool,
}

impl Field<'_> {
    fn undo(self, field: &[String], replaced: &mut Vec<Replaced>) -> Value {
        let is_scalar = !(self.before.is_null() || self.before.is_object() || self.before.is_array());
        if self.now == self.before || (self.after == Some(self.before) && (is_scalar || !self.is_converted)) {
            return self.now.clone();
        }
        if self.after == Some(self.now) {
            return self.before.clone();
        }
        self.undo_in_yaml(field, replaced).or_else(|| self.undo_each_entry(field, replaced)).unwrap_or_else(
            || {
                replaced.push(Replaced {
                    field: field.to_vec(),
                    value: self.now.clone(),
                    is_an_edit: self.after.is_some(),
                });
                self.before.clone()
            },
        )
    }

    /// `None` unless each of the three can be read by `read`.
    fn read<T>(self, read: impl Fn(&Value) -> Option<T>) -> Option<(T, Option<T>, T)> {
        let after = self.after.map_or(Some(None), |after| read(after).map(Some))?;
        Some((read(self.before)?, after, read(self.now)?))
    }

    /// A ConfigMap keeps a whole document under one key.
    fn undo_in_yaml(self, field: &[String], replaced: &mut Vec<Replaced>) -> Option<Value> {
        let (before, after, mut now) =
            self.read(|text| yaml::parse_mapping(text.as_str()?.as_bytes()).ok())?;
        let (after, is_converted) =
            (after.as_ref().map(|after| &after.value), before.value["apiVersion"] != now.value["apiVersion"]);
        let undone =
            Field { before: &before.value, after, now: &now.value, is_converted }.undo(field, replaced);
        Some(match undone {
            undone if undone == before.value => self.before.clone(),
            undone if undone == now.value => self.now.clone(),
            undone => {
                now.value = undone;
                now.text().into()
            }
        })
    }

    /// `None` if a mixture of the old and the new entries could be invalid.
    fn undo_each_entry(self, field: &[String], replaced: &mut Vec<Replaced>) -> Option<Value> {
        let can_mix = match (self.before, self.now) {
            (Value::Object(_), Value::Object(_)) | (Value::Array(_), Value::Array(_)) => true,
            // One side has added or deleted all of it. Part of a named entry is no entry.
            (Value::Null, other) | (other, Value::Null) => other["name"].is_null(),
            _ => false,
        };
        let (before, after, now) = self.read(entries).filter(|_| can_mix)?;
        let mut undone = Map::new();
        for key in now.keys().chain(before.keys().filter(|key| !now.contains_key(*key))) {
            let [before, now] = [&before, &now].map(|entries| entries.get(key).unwrap_or(&Value::Null));
            let after = after.as_ref().map(|entries| entries.get(key).unwrap_or(&Value::Null));
            let value = Field { before, after, now, ..self }
                .undo(&[field, std::slice::from_ref(key)].concat(), replaced);
            undone.extend((!value.is_null()).then(|| (key.clone(), value)));
        }
        Some(match undone {
            undone if undone == before => self.before.clone(),
            undone if undone == now => self.now.clone(),
            undone if self.before.is_array() || self.now.is_array() => undone.into_values().collect(),
            undone => undone.into(),
        })
    }
}

/// A list's entries go by their names, as kubeadm's flags and volumes do, or else by their values.
fn entries(value: &Value) -> Option<Map<String, Value>> {
    let key = |entry: &Value| entry["name"].as_str().or(entry.as_str()).map_or(entry.to_string(), Into::into);
    match value {
        Value::Null => Some(Map::new()),
        Value::Object(entries) => Some(entries.clone()),
        Value::Array(list) => {
            let entries: Map<_, _> = list.iter().map(|entry| (key(entry), entry.clone())).collect();
            (entries.len() == list.len()).then_some(entries)
        }
        _ => None,
    }
}

impl fmt::Display for Replaced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (object, field) = self.field.split_first().ok_or(fmt::Error)?;
        let value = if self.value.is_null() { "unset".into() } else { self.value.to_string() };
        write!(f, "In {object}, {} was {value}, and is as before the handoff again.", field.join("."))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn config(text: &str) -> Contents {
        [("configmaps/c".into(), json!({"data": {"config": text}}))].into()
    }

    /// The document afterwards, and what was replaced. A second undo must change nothing.
    fn undone(before: &str, after: Option<&str>, now: &str) -> (Value, Vec<String>) {
        let mut run = KubeadmRun { before: config(before), after: None };
        after.into_iter().for_each(|after| run.end(config(after)));
        let mut replaced = Vec::new();
        let undone = run.undo(&config(now), &mut replaced);
        assert_eq!(run.undo(&undone, &mut replaced), undone);
        let text = undone["configmaps/c"]["data"]["config"].as_str().unwrap();
        (
            yaml::parse_mapping(text.as_bytes()).unwrap().value,
            replaced.iter().map(ToString::to_string).collect(),
        )
    }

    #[test]
    fn an_edit_beside_kubeadms_change_stays() {
        let before = "{version: 1, flags: [{name: a, value: x}], sans: [old]}";
        let after = "{version: 2, flags: [{name: b, value: y}], sans: [old, new], etcd: {local: 1}}";
        let now = "{version: 2, flags: [{name: b, value: y}, {name: c, value: z}], sans: [new, mine], etcd: {local: 1}, more: 1}";
        let flags = json!([{"name": "c", "value": "z"}, {"name": "a", "value": "x"}]);
        let wanted = json!({"version": 1, "flags": flags, "sans": ["mine"], "more": 1});
        assert_eq!(undone(before, Some(after), now), (wanted, vec![]));
    }

    #[test]
    fn a_field_that_both_have_changed_is_put_back_and_named() {
        let flag = |value| format!("{{flags: [{{name: ttl, value: {value}}}]}}");
        let (document, replaced) = undone(&flag("1h"), Some(&flag("2h")), &flag("3h"));
        assert_eq!(document["flags"][0]["value"], "1h");
        assert_eq!(
            replaced,
            [r#"In configmaps/c, data.config.flags.ttl.value was "3h", and is as before the handoff again."#]
        );
    }

    #[test]
    fn a_named_entry_comes_back_or_goes_whole() {
        let before = "{flags: [{name: ttl, value: 1h}]}";
        let after = "{flags: [{name: ttl, value: 2h}], volumes: [{name: v, path: /v}]}";
        let now = "{flags: [{name: mine, value: x}], volumes: [{name: v, path: /v, readOnly: true}]}";
        let (document, replaced) = undone(before, Some(after), now);
        assert_eq!(
            document,
            json!({"flags": [{"name": "mine", "value": "x"}, {"name": "ttl", "value": "1h"}]})
        );
        assert!(
            replaced[0].contains("flags.ttl was unset") && replaced[1].contains("readOnly"),
            "{replaced:?}"
        );
    }

    #[test]
    fn an_edit_in_a_newer_versions_form_does_not_get_into_the_older() {
        let before = "{apiVersion: v3, cluster: a, api: {flags: {ttl: 1h}}, scheduler: {}}";
        let after = "{apiVersion: v4, cluster: a, api: {flags: [{name: ttl, value: 1h}]}, scheduler: {}}";
        let mine = "{name: mine, value: x}";
        let now = format!(
            "{{apiVersion: v4, cluster: b, api: {{flags: [{{name: ttl, value: 1h}}, {mine}]}}, scheduler: {{flags: [{mine}]}}}}"
        );
        let (document, replaced) = undone(before, Some(after), &now);
        assert_eq!(
            document,
            json!({"apiVersion": "v3", "cluster": "b", "api": {"flags": {"ttl": "1h"}}, "scheduler": {}})
        );
        assert_eq!(replaced.iter().filter(|it| it.contains("mine")).count(), 2);
    }

    #[test]
    fn a_document_that_kubeadm_left_alone_keeps_every_edit() {
        assert_eq!(undone("a: 1", Some("a: 1"), "a: 2"), (json!({"a": 2}), vec![]));
    }

    #[test]
    fn without_the_end_of_the_run_every_change_is_undone_and_named() {
        let named = "In configmaps/c, data.config.b was 2, and is as before the handoff again.";
        assert_eq!(undone("a: 1", None, "{a: 1, b: 2}"), (json!({"a": 1}), vec![named.into()]));
    }

    #[test]
    fn only_the_objects_that_kubeadm_created_are_deleted_and_none_is_brought_back() {
        let objects = |names: &[&str]| names.iter().map(|name| (name.to_string(), json!({"a": 1}))).collect();
        let mut run = KubeadmRun { before: objects(&["kept", "deleted"]), after: None };
        run.end(objects(&["kept", "deleted", "kubeadms"]));
        assert_eq!(
            run.undo(&objects(&["kept", "kubeadms", "mine"]), &mut Vec::new()),
            objects(&["kept", "mine"])
        );
    }
}
