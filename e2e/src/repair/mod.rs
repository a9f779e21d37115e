//! What the tests and the benchmark of the three repair commands share.

pub mod job;
pub mod keys;
pub mod objects;
pub mod paused;
