//! The planners in a model of a cluster: in written `examples`, and in the seeded runs of the `simulation`.

mod actor;
mod commands;
mod conditions;
mod corners;
mod event;
mod examples;
mod invariants;
mod node_actor;
mod sabotage;
mod scheduler;
mod seeded_one;
mod seeded_several;
mod simulation;
mod steps;
mod world;
