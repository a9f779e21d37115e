//! `switch`, its vital signs, and the way back. A size such as 3+2 counts the legacy and the new voters.

mod crash_points;
mod dead_machines;
mod failed_signs;
mod leases;
mod own_route;
mod races;
mod reboots;
mod round_trip;
pub(crate) mod states;
