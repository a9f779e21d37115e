//! The time of day.

use std::time::SystemTime;

/// The current time in RFC 3339, to the second.
pub fn timestamp() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}
