//! Whether to trust an unsigned result. An earlier release may have written it, or anyone who can write ConfigMaps.

use crate::gate::{Objects, Timestamp};

/// What etcd's record, the signed progress or a machine says of the result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Evidence {
    /// etcd's record confirms the result. Holds the time at which that handoff began.
    Confirmed(Option<Timestamp>),
    Refuted,
    Unknown,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The result is trusted, as written `at` that time. `confirmed_by` names the source, for a warning.
    Counts {
        at: Option<Timestamp>,
        confirmed_by: &'static str,
    },
    Unconfirmed,
    Ignored,
}

/// `claimed` is the time that the result states. `is_waived` is `--skip-check unsigned-result`.
pub fn judge(evidence: Evidence, claimed: Option<Timestamp>, is_waived: bool, objects: &Objects) -> Verdict {
    match evidence {
        Evidence::Confirmed(began) => {
            // An earlier Cluster's result must not pass as this Cluster's by stating a later time.
            let at = if objects.came_after(began) { began } else { claimed.max(began) };
            Verdict::Counts { at, confirmed_by: "etcd's record" }
        }
        Evidence::Unknown if is_waived => Verdict::Counts { at: claimed, confirmed_by: "--skip-check" },
        Evidence::Unknown if !objects.came_after(claimed) => Verdict::Unconfirmed,
        Evidence::Unknown | Evidence::Refuted => Verdict::Ignored,
    }
}
