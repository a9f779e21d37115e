//! What the tests and the benchmark of the three repair commands share.

pub mod keys;
pub mod objects;
pub mod paused;
