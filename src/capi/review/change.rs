//! One thing that will be different after the move.

use serde::Serialize;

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
    /// `None` where it is unset, or absent.
    pub from: Option<String>,
    pub to: Option<String>,
    /// Its consequence or its cause, where one is known.
    pub note: Option<String>,
    #[serde(skip)]
    pub comes_with_every_move: bool,
}

impl Change {
    /// `None` if there is no difference.
    pub fn between(
        area: Area,
        setting: impl Into<String>,
        from: Option<String>,
        to: Option<String>,
    ) -> Option<Self> {
        (from != to).then(|| Self {
            area,
            setting: setting.into(),
            from,
            to,
            note: None,
            comes_with_every_move: false,
        })
    }

    /// With both values as a message may have them.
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

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let setting = &self.setting;
        match (&self.from, &self.to) {
            (Some(from), None) => write!(f, "{setting} is not carried over, and changes from {from} to none"),
            (from, to) => write!(
                f,
                "{setting} changes from {} to {}",
                from.as_deref().unwrap_or("none"),
                to.as_deref().unwrap_or("none")
            ),
        }?;
        self.note.iter().try_for_each(|note| write!(f, ": {note}"))
    }
}
