//! What may stand in a template that goes into Git. A credential can have any name,
//! so whatever is not on these lists travels in a Secret, or is left out with a warning.

pub mod file;
pub mod setting;
