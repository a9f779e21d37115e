//! What a command prints and logs.

pub mod consent;
pub mod flags;
pub mod logging;
pub mod markdown;
pub mod report;
pub mod screen;
