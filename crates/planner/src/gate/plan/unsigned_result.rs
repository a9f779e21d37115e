//! Whether a result without a signature counts. An earlier release may have written it, or anyone who may write
//! ConfigMaps.

use crate::gate::{Objects, Timestamp};

/// What etcd's record, the signed progress or a machine says of the result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Evidence {
    /// By the record of the handoff that began then.
    Confirmed(Option<Timestamp>),
    Refuted,
    Unknown,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The result counts as written `at` that time, and `voucher` says on whose word.
    Counts {
        at: Option<Timestamp>,
        voucher: &'static str,
    },
    Unconfirmed,
    Ignored,
}

/// `claimed` is the result's own time. With `is_waived` the operator vouches for it.
pub fn judge(evidence: Evidence, claimed: Option<Timestamp>, is_waived: bool, objects: &Objects) -> Verdict {
    match evidence {
        Evidence::Confirmed(began) => {
            // Whatever time it claims, an earlier handoff's result must stay an earlier one.
            let at = if objects.came_after(began) { began } else { claimed.max(began) };
            Verdict::Counts { at, voucher: "etcd's record" }
        }
        Evidence::Unknown if is_waived => Verdict::Counts { at: claimed, voucher: "--skip-check" },
        Evidence::Unknown if !objects.came_after(claimed) => Verdict::Unconfirmed,
        Evidence::Unknown | Evidence::Refuted => Verdict::Ignored,
    }
}
