//! Spaces requests out, and repeats those that an API server could not take just then.

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use clients::kube::ApiError;
use clients::transient;
use http::StatusCode;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;

/// Long enough for an API server to restart.
const RETRY_TIMEOUT: Duration = Duration::from_secs(120);
/// A 500 is more often a broken webhook or an undecryptable value than a passing fault.
const TRIES_AFTER_INTERNAL_ERROR: u32 = 3;
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LINE_EVERY: Duration = Duration::from_secs(5);
const DEFAULT_RETRY_AFTER: Duration = Duration::from_secs(1);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(30);
/// After a 429 has lowered the concurrency by one, this many answers in a row raise it again.
const ANSWERS_PER_PERMIT: u32 = 200;

pub struct RateLimiter {
    interval: Duration,
    next_slot: Cell<Instant>,
    next_line: Cell<Instant>,
    /// One permit for each request in flight.
    permits: Semaphore,
    concurrency: usize,
    permits_lost: Cell<usize>,
    answers_in_a_row: Cell<u32>,
}

impl RateLimiter {
    /// A rate of 0 means no limit.
    pub fn new(requests_per_second: u32, concurrency: usize) -> Self {
        Self {
            interval: Duration::from_secs(1).checked_div(requests_per_second).unwrap_or_default(),
            next_slot: Cell::new(Instant::now()),
            next_line: Cell::new(Instant::now()),
            permits: Semaphore::new(concurrency),
            concurrency,
            permits_lost: Cell::new(0),
            answers_in_a_row: Cell::new(0),
        }
    }

    pub fn concurrency(&self) -> usize {
        self.concurrency
    }

    /// `request` must be safe to repeat.
    pub async fn send<T>(&self, request: impl AsyncFn() -> Result<T>) -> Result<T> {
        let (mut failing_since, mut internal_errors) = (None, 0);
        loop {
            let permit = self.permits.acquire().await?;
            self.wait_for_slot().await;
            let error = match request().await {
                Ok(answer) => {
                    self.speed_up();
                    return Ok(answer);
                }
                Err(error) => error,
            };
            if !transient::may_pass(&error) {
                return Err(error);
            }
            match error.downcast_ref::<ApiError>().map(|error| (error.status, error.retry_after)) {
                Some((StatusCode::TOO_MANY_REQUESTS, retry_after)) => {
                    self.slow_down(permit, retry_after.unwrap_or(DEFAULT_RETRY_AFTER)).await;
                }
                Some((StatusCode::INTERNAL_SERVER_ERROR, _)) => internal_errors += 1,
                _ => {}
            }
            let failing_for = failing_since.get_or_insert_with(Instant::now).elapsed();
            if internal_errors == TRIES_AFTER_INTERNAL_ERROR || failing_for > RETRY_TIMEOUT {
                return Err(error);
            }
            // One line for all the requests that wait.
            if self.next_line.get() <= Instant::now() {
                self.next_line.set(Instant::now() + LINE_EVERY);
                tracing::info!("trying again after {error:#}");
            }
            tokio::time::sleep(failing_for.clamp(SHORTEST_PAUSE, DEFAULT_RETRY_AFTER)).await;
        }
    }

    /// An API server limits requests in flight, so fewer of them help where a pause alone would not.
    async fn slow_down(&self, permit: SemaphorePermit<'_>, retry_after: Duration) {
        self.answers_in_a_row.set(0);
        if self.permits_lost.get() + 1 < self.concurrency {
            self.permits_lost.update(|lost| lost + 1);
            permit.forget();
        }
        tokio::time::sleep(retry_after.min(LONGEST_RETRY_AFTER)).await;
    }

    fn speed_up(&self) {
        self.answers_in_a_row.update(|answers| (answers + 1) % ANSWERS_PER_PERMIT);
        if self.answers_in_a_row.get() == 0 && self.permits_lost.get() > 0 {
            self.permits_lost.update(|lost| lost - 1);
            self.permits.add_permits(1);
        }
    }

    async fn wait_for_slot(&self) {
        let now = Instant::now();
        let slot = self.next_slot.get().max(now);
        self.next_slot.set(slot + self.interval);
        if slot > now {
            tokio::time::sleep_until(slot).await;
        }
    }
}
