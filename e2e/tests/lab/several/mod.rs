//! The handoff to several machines, on bare machines. A size such as 3+2 counts the legacy and the new voters.

mod bad_input;
mod by_hand;
mod crash_points;
mod dead_legacy_machine;
mod dead_new_machine;
mod final_abort;
mod last_place;
mod second_handoff;
pub(crate) mod split;
pub(crate) mod stage;
mod takeover;
mod tie;
mod turns;
mod whole_move;
