//! From a legacy cluster into Cluster API. The ignored tests run its real controllers: `e2e/run capi`.

mod clusters;
mod default_move;
pub mod drain;
mod gate;
pub mod generate;
mod gitops;
mod give_up;
mod golden;
mod habits;
mod job;
mod migrate;
pub mod mishaps;
mod open_gate;
pub mod operator;
mod releases;
mod remote;
mod retry;
mod shipped;
mod signing;
pub mod templates;
mod twins;
mod workers;
