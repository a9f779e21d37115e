//! Spaces requests out, and repeats those that an API server could not take just then.

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use reqwest::StatusCode;
use tokio::time::Instant;

use crate::kube::ApiError;
use crate::progress::Wait;

/// Long enough for an API server to restart.
const RETRY_TIMEOUT: Duration = Duration::from_secs(120);
/// A 500 is more often a broken webhook or an undecryptable value than a passing fault.
const TRIES_AFTER_INTERNAL_ERROR: u32 = 3;
const DEFAULT_RETRY_AFTER: Duration = Duration::from_secs(1);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(30);

pub struct Pace {
    interval: Duration,
    next_turn: Cell<Instant>,
}

impl Pace {
    /// 0 means no limit.
    pub fn per_second(requests: u32) -> Self {
        let interval = Duration::from_secs(1).checked_div(requests).unwrap_or_default();
        Self { interval, next_turn: Cell::new(Instant::now()) }
    }

    /// `request` must be safe to repeat.
    pub async fn send<T>(&self, request: impl AsyncFn() -> Result<T>) -> Result<T> {
        let (mut wait, mut internal_errors) = (None, 0);
        loop {
            self.turn().await;
            let error = match request().await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            match error.downcast_ref::<ApiError>().map(|error| (error.status, error.retry_after)) {
                Some((StatusCode::TOO_MANY_REQUESTS, retry_after)) => {
                    // Every worker holds back, not only the one that was told to.
                    let pause = retry_after.unwrap_or(DEFAULT_RETRY_AFTER).min(LONGEST_RETRY_AFTER);
                    self.next_turn.set(self.next_turn.get().max(Instant::now() + pause));
                }
                Some((StatusCode::INTERNAL_SERVER_ERROR, _)) => internal_errors += 1,
                Some((status, _)) if status.is_server_error() => {}
                Some((StatusCode::CONFLICT | StatusCode::REQUEST_TIMEOUT, _)) | None => {}
                Some(_) => return Err(error),
            }
            let wait = wait.get_or_insert_with(|| Wait::up_to(RETRY_TIMEOUT));
            if internal_errors == TRIES_AFTER_INTERNAL_ERROR
                || wait.pause(format_args!("the API server ({error:#})")).await.is_err()
            {
                return Err(error);
            }
        }
    }

    async fn turn(&self) {
        let now = Instant::now();
        let turn = self.next_turn.get().max(now);
        self.next_turn.set(turn + self.interval);
        if turn > now {
            tokio::time::sleep_until(turn).await;
        }
    }
}
