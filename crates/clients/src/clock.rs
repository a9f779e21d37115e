//! The time of day.

use std::time::SystemTime;

/// In RFC 3339, to the second.
pub fn timestamp() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}
