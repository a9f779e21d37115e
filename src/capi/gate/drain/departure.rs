//! A legacy Node that is to go, and the refusal that keeps it. Plain data.

use std::collections::BTreeSet;
use std::rc::Rc;

use serde_json::Value;

use super::pods::Pod;
use crate::capi::stranded::Cause;
use crate::refusal::Refusal;
use crate::text;

#[derive(Debug, Clone, Copy, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum DrainCheck {
    StrandedPod,
}

impl crate::refusal::Reason for DrainCheck {}

#[derive(Clone)]
pub struct Departure {
    pub node: Value,
    /// The UIDs of the Nodes that no pod may count on, this one among them.
    pub going: Rc<BTreeSet<String>>,
    pub may_strand: bool,
}

/// "default/db-0 on legacy-1 (no remaining Node has its volume data)", for each.
pub fn described(stranded: &[(&Pod, Cause)]) -> String {
    let line = |(pod, cause): &(&Pod, Cause)| {
        let place = pod.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
        format!("{}{place} ({cause})", pod.path())
    };
    text::joined(stranded.iter().map(line), "; ")
}

pub fn remedies(stranded: &[(&Pod, Cause)]) -> String {
    text::joined(stranded.iter().map(|(_, cause)| cause.remedy()).collect::<BTreeSet<_>>(), "; ")
}

pub fn refusal(stranded: &[(&Pod, Cause)]) -> Refusal {
    let observed =
        format!("a drain would strand {}: {}", text::count(stranded.len(), "pod"), described(stranded));
    let fix = format!(
        "{}. With --wait the drain then goes on by itself. To give these pods up instead, add --skip-check stranded-pod",
        remedies(stranded)
    );
    Refusal::new(DrainCheck::StrandedPod, observed, fix)
}
