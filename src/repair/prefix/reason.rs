//! The names of the refusals.

use clap::ValueEnum;
use clap::builder::PossibleValue;

use crate::refusal::Reason;

/// Those that `--skip-check` does not offer would lose data whatever the operator knows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, clap::ValueEnum)]
#[strum(serialize_all = "kebab-case")]
pub enum PrefixReason {
    ApiServerRunning,
    NewPrefixEmpty,
    Quota,
    SiblingPrefix,
    ValueBoundToKey,
    #[value(skip)]
    PrefixOverlap,
    #[value(skip)]
    TargetConflict,
}

impl Reason for PrefixReason {}

/// Any refusal's name. [`PrefixReason`] is public, and so takes no new variant.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Check {
    Public(PrefixReason),
    CopyIncomplete,
}

impl Reason for Check {}

impl From<Check> for &'static str {
    fn from(check: Check) -> Self {
        match check {
            Check::Public(reason) => reason.into(),
            Check::CopyIncomplete => "copy-incomplete",
        }
    }
}

impl ValueEnum for Check {
    fn value_variants<'a>() -> &'a [Self] {
        static ALL: std::sync::LazyLock<Vec<Check>> = std::sync::LazyLock::new(|| {
            let public = PrefixReason::value_variants().iter().copied().map(Check::Public);
            public.chain([Check::CopyIncomplete]).collect()
        });
        &ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(<&str>::from(*self)))
    }
}
