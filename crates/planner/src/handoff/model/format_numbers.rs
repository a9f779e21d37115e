//! The format of everything that a handoff stores. A release refuses a number above its own.

use super::history::Entry;
use super::request::{Answer, Request};
use super::{
    AgentStatus, Baseline, ClosedAdmission, Driver, FailedMachine, HandoffResult, LocalState,
    ProgressConfigMap, Record, Roster,
};
use crate::stored_format::Stored;

macro_rules! formats {
    ($number:literal: $($stored:ty),+) => {
        $(impl Stored for $stored { const FORMAT: u32 = $number; })+
    };
}

formats!(1: AgentStatus, Answer, Baseline, ClosedAdmission, Entry, LocalState, Request, Roster);
formats!(2: Driver, FailedMachine, HandoffResult);
// These two have format 2 until a switch needs more: see `Record::needed_format`.
formats!(3: ProgressConfigMap, Record);
