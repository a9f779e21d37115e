//! The commands that repair or reshape a cluster around a move.

pub mod member;
pub mod prefix;
pub mod storage;
