//! How the network and the clock treat the actors, and what is noted of their moves.

use std::fmt::Arguments;

use super::sabotage::Sabotage;

pub struct Conditions {
    pub random: fastrand::Rng,
    pub sabotage: Sabotage,
    /// Every actor moves in every tick, and nothing is lost.
    pub is_regular: bool,
    pub has_faults: bool,
    /// `None` where nobody will read it.
    pub log: Option<Vec<String>>,
    /// The names of the actions that have taken effect since this was last cleared.
    pub actions: Vec<String>,
}

impl Conditions {
    pub fn new(seed: u64, sabotage: Sabotage) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self {
            random,
            sabotage,
            is_regular: false,
            has_faults: false,
            log: None,
            actions: Default::default(),
        }
    }

    pub fn is_late(&mut self, one_in: u8) -> bool {
        !self.is_regular && self.random.u8(..one_in) == 0
    }

    /// Whether a request or a reply is lost.
    pub fn loses(&mut self) -> bool {
        self.has_faults && self.random.u8(..12) == 0
    }

    /// After how many turns a wait runs out.
    pub fn timeout_in_turns(&self) -> u32 {
        if self.has_faults { 12 } else { 25 }
    }

    /// A line that repeats the actor's last is left out.
    pub fn note(&mut self, actor: &str, what: Arguments) {
        let Some(log) = &mut self.log else { return };
        let (start, line) = (format!("{actor}: "), format!("{actor}: {what}"));
        if log.iter().rfind(|line| line.starts_with(&start)) != Some(&line) {
            log.push(line);
        }
    }

    /// One that has taken effect, or the ending `joined`.
    pub fn note_action(&mut self, actor: &str, name: String, described: impl FnOnce() -> String) {
        self.log
            .iter_mut()
            .zip([described])
            .for_each(|(log, described)| log.push(format!("{actor}: {}", described())));
        self.actions.push(name);
    }
}
