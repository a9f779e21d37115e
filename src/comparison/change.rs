//! One thing that will be different after the move.

use std::collections::{BTreeMap, BTreeSet};

use planner::handoff::model::Check;
use serde::Serialize;
use serde_json::Value;

/// Values by their names.
pub type Settings = BTreeMap<String, String>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Area {
    Endpoint,
    Network,
    ControlPlane,
    Etcd,
    Kubelet,
    AddOn,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Change {
    pub area: Area,
    pub setting: String,
    /// The present value. `None` if it is unset.
    pub from: Option<String>,
    pub to: Option<String>,
    /// The consequence or the cause of the change, if one is known.
    pub note: Option<String>,
    #[serde(skip)]
    pub comes_with_every_move: bool,
    /// Set if the change does harm.
    #[serde(skip)]
    pub refused_by: Option<Check>,
}

impl Change {
    /// For values that are known to differ. They may look the same, if neither can be shown.
    pub fn of(area: Area, setting: String, from: Option<String>, to: Option<String>) -> Self {
        Self { area, setting, from, to, note: None, comes_with_every_move: false, refused_by: None }
    }

    /// `None` if there is no difference.
    pub fn between(
        area: Area,
        setting: &str,
        from: Option<impl ToString>,
        to: Option<impl ToString>,
    ) -> Option<Self> {
        let (from, to) = (from.map(|it| it.to_string()), to.map(|it| it.to_string()));
        (from != to).then(|| Self::of(area, setting.into(), from, to))
    }

    /// The settings that differ, each with its name. `label` goes before the name.
    pub fn among(area: Area, label: &str, old: &Settings, new: &Settings) -> Vec<(String, Self)> {
        let names = BTreeSet::from_iter(old.keys().chain(new.keys())).into_iter();
        let change =
            |name: &String| Self::between(area, &format!("{label}{name}"), old.get(name), new.get(name));
        names.filter_map(|name| Some((name.clone(), change(name)?))).collect()
    }

    /// Passes both values through `shown`, which hides credentials.
    pub fn showing(self, shown: impl Fn(&str) -> String) -> Self {
        Self { from: self.from.as_deref().map(&shown), to: self.to.as_deref().map(&shown), ..self }
    }

    pub fn noting(self, note: impl Into<String>) -> Self {
        Self { note: Some(note.into()), ..self }
    }

    pub fn of_every_move(self) -> Self {
        Self { comes_with_every_move: true, ..self }
    }
}

/// The values within `value`, by their dotted names. kubeadm writes a zero for what is unset.
pub fn leaves(name: &str, value: &Value) -> Settings {
    let below = |field: &String| if name.is_empty() { field.clone() } else { format!("{name}.{field}") };
    let text = match value {
        Value::Object(fields) => {
            return fields.iter().flat_map(|(field, it)| leaves(&below(field), it)).collect();
        }
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    Settings::from_iter(
        (!["", "0", "0s", "[]", "null"].contains(&text.as_str())).then(|| (name.into(), text)),
    )
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [from, to] = [&self.from, &self.to].map(|value| value.as_deref().unwrap_or("none"));
        let dropped = if self.to.is_none() { " is not carried over, and" } else { "" };
        write!(f, "{}{dropped} changes from {from} to {to}", self.setting)?;
        self.note.iter().try_for_each(|note| write!(f, ": {note}"))
    }
}
