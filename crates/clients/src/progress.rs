//! Progress bars for long work, and waits with a deadline. Both log what they are doing.

use std::fmt::Display;
use std::io::IsTerminal;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use planner::text;

/// How often long work logs a line when there is no terminal.
const LINE_EVERY: Duration = Duration::from_secs(5);

/// A bar on a terminal, a line every few seconds elsewhere.
pub struct Progress {
    bar: ProgressBar,
    label: String,
    show: fn(u64) -> String,
    /// When the last line was logged. `None` while the progress is hidden.
    last_line: Mutex<Option<Instant>>,
}

impl Progress {
    pub fn bytes(label: impl Into<String>) -> Self {
        let progress = Self::hidden_bytes(label.into());
        progress.reveal();
        progress
    }

    pub fn items(label: impl Into<String>) -> Self {
        let progress =
            Self::hidden(label.into(), "{msg} {wide_bar} {pos}/{len} {eta}", |number| number.to_string());
        progress.reveal();
        progress
    }

    /// For work in the background: it counts, but shows nothing before [`Self::reveal`].
    pub fn hidden_bytes(label: String) -> Self {
        Self::hidden(label, "{msg} {wide_bar} {binary_bytes}/{binary_total_bytes} {eta}", text::bytes)
    }

    fn hidden(label: String, template: &str, show: fn(u64) -> String) -> Self {
        let bar = ProgressBar::hidden().with_message(label.clone());
        if let Ok(style) = ProgressStyle::with_template(template) {
            bar.set_style(style);
        }
        Self { bar, label, show, last_line: Mutex::new(None) }
    }

    pub fn reveal(&self) {
        if std::io::stderr().is_terminal() {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
            self.bar.tick();
        }
        *self.last_line.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
    }

    pub fn set_total(&self, total: u64) {
        self.bar.set_length(total);
    }

    pub fn advance(&self, amount: u64) {
        self.bar.inc(amount);
        let mut last_line = self.last_line.lock().unwrap_or_else(PoisonError::into_inner);
        if self.bar.is_hidden() && last_line.is_some_and(|time| time.elapsed() >= LINE_EVERY) {
            *last_line = Some(Instant::now());
            let total =
                self.bar.length().map(|total| format!(" of {}", (self.show)(total))).unwrap_or_default();
            tracing::info!("{}: {}{total}", self.label, (self.show)(self.bar.position()));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

#[derive(Debug, thiserror::Error)]
#[error("gave up after {} waiting for {what}", text::duration(*.timeout))]
pub struct TimedOut {
    pub what: String,
    pub timeout: Duration,
}

/// Paces a polling loop: `while !ready().await { wait.pause("the pod to start").await?; }`
#[derive(Debug)]
pub struct Wait {
    timeout: Duration,
    started: Instant,
    next_line: Instant,
    longest_pause: Duration,
}

impl Wait {
    const SHORTEST_PAUSE: Duration = Duration::from_millis(15);
    /// Waits shorter than this are not worth a line.
    const FIRST_LINE_AFTER: Duration = Duration::from_millis(500);

    pub fn up_to(timeout: Duration) -> Self {
        let started = Instant::now();
        Self {
            timeout,
            started,
            next_line: started + Self::FIRST_LINE_AFTER,
            longest_pause: Duration::from_secs(1),
        }
    }

    #[must_use]
    pub fn polling_at_least_every(self, longest_pause: Duration) -> Self {
        Self { longest_pause, ..self }
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// Sleeps a little, longer as the wait grows. `what` completes "waiting for ...".
    pub async fn pause(&mut self, what: impl Display) -> Result<(), TimedOut> {
        let elapsed = self.elapsed();
        let Some(left) = self.timeout.checked_sub(elapsed) else {
            return Err(TimedOut { what: what.to_string(), timeout: self.timeout });
        };
        if Instant::now() >= self.next_line {
            self.next_line = Instant::now() + LINE_EVERY.max(elapsed / 10);
            tracing::info!("waiting for {what} ({} left)", text::duration(left.max(Duration::from_secs(1))));
        }
        tokio::time::sleep((elapsed / 10).max(Self::SHORTEST_PAUSE).min(self.longest_pause)).await;
        Ok(())
    }
}

/// Polls quietly, at a fixed `interval`, while `condition` holds. Returns whether it ended within `limit`.
pub async fn poll_while<F: Future<Output = bool>>(
    limit: Duration,
    interval: Duration,
    condition: impl Fn() -> F,
) -> bool {
    let polling = async {
        while condition().await {
            tokio::time::sleep(interval).await;
        }
    };
    tokio::time::timeout(limit, polling).await.is_ok()
}
