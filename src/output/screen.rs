//! A view that changes: redrawn in place on a terminal, and elsewhere logged line by line as it changes.

use std::io::IsTerminal;
use std::sync::{Mutex, PoisonError};

use indicatif::{ProgressBar, ProgressStyle};
use planner::text;

/// The view that is on the terminal now.
static DRAWN: Mutex<Option<ProgressBar>> = Mutex::new(None);

fn drawn() -> Option<ProgressBar> {
    DRAWN.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

/// Lets `print` write above the view.
pub fn above(print: impl FnOnce()) {
    match drawn() {
        Some(view) => view.suspend(print),
        None => print(),
    }
}

pub struct Screen {
    logged: Vec<String>,
}

impl Screen {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("\n{msg}").ok().filter(|_| std::io::stderr().is_terminal());
        let view = style.map(|style| ProgressBar::no_length().with_style(style));
        *DRAWN.lock().unwrap_or_else(PoisonError::into_inner) = view.filter(|it| !it.is_hidden());
        Self { logged: Vec::new() }
    }

    /// `summary` stands for the view in a log.
    pub fn show(&mut self, view: &str, summary: Vec<String>) {
        match drawn() {
            Some(drawn) => drawn.set_message(text::printable(view)),
            None => {
                summary.iter().filter(|it| !self.logged.contains(it)).for_each(|it| tracing::info!("{it}"))
            }
        }
        self.logged = summary;
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let view = DRAWN.lock().unwrap_or_else(PoisonError::into_inner).take();
        view.iter().for_each(ProgressBar::finish_and_clear);
    }
}
