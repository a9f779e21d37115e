//! The handoff's decisions in `plan`, over the plain data of `model`.

pub mod model;
pub mod plan;
