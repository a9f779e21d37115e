//! YAML files.

use std::path::Path;

use anyhow::{Context, Result};
pub use planner::yaml::*;

use crate::files;

pub fn load(path: &Path) -> Result<Vec<Document>> {
    parse(&files::read(path)?).with_context(|| format!("cannot parse {}", path.display()))
}

pub fn load_mapping(path: &Path) -> Result<Document> {
    parse_mapping(&files::read(path)?).with_context(|| format!("cannot parse {}", path.display()))
}
