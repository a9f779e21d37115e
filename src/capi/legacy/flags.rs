//! Which flags and variables can stand in a template as they are.

use clients::kubeadm::flags::Flags;
use planner::text::is_listed;

use crate::capi::allowlist::setting::Setting;
use crate::capi::node_file::has_jinja_syntax;
use crate::comparison::manifest::flags_by_name;
use crate::comparison::settings::PER_NODE;

/// Cluster API's limit on an argument's value.
const MAX_VALUE_BYTES: usize = 1024;

#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Flag {
    pub name: String,
    pub value: String,
}

/// Whether a flag is different on each control plane by nature.
pub fn is_per_node(name: &str) -> bool {
    is_listed(PER_NODE, name)
}

/// All values of a flag that may be repeated.
pub fn value_of(flags: &Flags, name: &str) -> Option<String> {
    let given =
        flags.iter().filter(|flag| flag.0 == name).map(|(name, value)| (name.as_str(), value.as_str()));
    Some(flags_by_name(given).remove(name)?.join(","))
}

pub fn fits_a_template(setting: Setting, name: &str, value: &str) -> bool {
    obstacle(setting, name, value).is_none()
}

/// Why a flag or variable cannot stand in a template. `None` if it can.
pub fn obstacle(setting: Setting, name: &str, value: &str) -> Option<&'static str> {
    if !setting.is_allowed(name, value) {
        Some("it may hold a credential, and the template is meant for Git; add it yourself if it holds none")
    } else if has_jinja_syntax(value) {
        Some("cloud-init would read its value as a Jinja template")
    } else if value.len() > MAX_VALUE_BYTES {
        Some("its value is over a template's limit of 1024 bytes")
    } else {
        None
    }
}
