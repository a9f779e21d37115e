//! What may stand in a template that goes into Git. These are allow-lists: a credential can have any
//! name, so whatever is not known to be harmless travels in a Secret, or is left out with a warning.

pub mod file;
pub mod setting;
