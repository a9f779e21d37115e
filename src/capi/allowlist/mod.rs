//! What a template may contain, given that it is stored in Git. A credential can have any name, so anything not on
//! these lists goes into a Secret, or is left out with a warning.

pub mod file;
pub mod setting;
