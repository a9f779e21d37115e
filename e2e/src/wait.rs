//! Polling with a deadline.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// Long enough for a machine that runs several labs at once.
pub const TIMEOUT: Duration = Duration::from_secs(120);
/// Multiplies that, in a guest under emulation.
pub(crate) const SLOWDOWN_VARIABLE: &str = "LAB_SLOWDOWN";

/// Retries `attempt` until it succeeds. The error names `what` and the last failure.
pub async fn until<T>(what: &str, attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let slowdown: u32 = std::env::var(SLOWDOWN_VARIABLE).map_or(Ok(1), |factor| factor.parse())?;
    within(slowdown * TIMEOUT, what, attempt).await
}

pub async fn within<T>(
    limit: Duration,
    what: &str,
    mut attempt: impl AsyncFnMut() -> Result<T>,
) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt().await {
            Ok(value) => return Ok(value),
            Err(error) if started.elapsed() > limit => {
                return Err(error).with_context(|| format!("waited {} s for {what}", limit.as_secs()));
            }
            Err(_) => {
                let pause =
                    (started.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(250));
                tokio::time::sleep(pause).await;
            }
        }
    }
}

pub async fn until_true(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    until(what, async || holds().await?.then_some(()).ok_or_else(|| anyhow::anyhow!("not yet"))).await
}
