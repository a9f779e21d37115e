//! The annotation by which a Cluster asks `open-gate --wait` to finish, abort or retry.
//!
//! Git keeps an annotation for ever, so each value names the attempt or the Machine that it is meant for.

use std::fmt;

use serde_json::Value;

use super::sight::Objects;
use crate::handoff::model::record::AttemptId;

pub const ANNOTATION: &str = "etcd-handoff/request";
/// On the KubeadmControlPlane: the last value that was answered.
pub const ANSWERED_ANNOTATION: &str = "etcd-handoff/answered";
/// And that of a retry which has begun.
pub const RETRYING_ANNOTATION: &str = "etcd-handoff/retrying";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Wish {
    Finish(AttemptId),
    Abort(AttemptId),
    Retry { machine: String },
}

impl Wish {
    /// Anything may follow a second colon, so that the same can be asked again.
    pub fn parse(value: &str) -> Option<Self> {
        let mut parts = value.split(':').map(str::trim);
        let (verb, subject) = (parts.next()?, parts.next().filter(|it| !it.is_empty())?);
        match verb {
            "finish" => subject.parse().ok().map(AttemptId).map(Self::Finish),
            "abort" => subject.parse().ok().map(AttemptId).map(Self::Abort),
            "retry" => Some(Self::Retry { machine: subject.into() }),
            _ => None,
        }
    }
}

impl fmt::Display for Wish {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Finish(attempt) => write!(f, "{ANNOTATION}=finish:{}", attempt.0),
            Self::Abort(attempt) => write!(f, "{ANNOTATION}=abort:{}", attempt.0),
            Self::Retry { machine } => write!(f, "{ANNOTATION}=retry:{machine}"),
        }
    }
}

pub fn on(cluster: &Value) -> Option<&str> {
    cluster["metadata"]["annotations"][ANNOTATION].as_str().filter(|it| !it.is_empty())
}

pub fn mark<'a>(objects: &'a Objects, key: &str) -> Option<&'a str> {
    objects.control_plane["metadata"]["annotations"][key].as_str()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_counts_only_if_it_says_what_it_is_meant_for() {
        for value in ["finish:7", "finish:7:again", " finish: 7\n"] {
            assert_eq!(Wish::parse(value), Some(Wish::Finish(AttemptId(7))), "{value}");
        }
        assert_eq!(Wish::parse("retry:prod-x:2"), Some(Wish::Retry { machine: "prod-x".into() }));
        for value in ["finish", "abort:", "abort:now", "retry", "retry:", "Finish:7", "give-up:7"] {
            assert_eq!(Wish::parse(value), None, "{value}");
        }
    }
}
