//! The handoff to several machines, on bare machines. A size such as 3+2 counts the legacy and the new voters.

mod dead_legacy_machine;
mod dead_new_machine;
mod stage;
