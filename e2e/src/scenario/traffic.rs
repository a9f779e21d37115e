//! The clients that use a cluster, through its endpoint, while something is done to it.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::watcher::{Watched, Watcher};
use crate::cluster::Legacy;
use crate::process::Ran;
use crate::writer::{Connections, Writer, Writes};

pub struct Traffic {
    fresh: Writer,
    kept: Writer,
    watcher: Watcher,
    rest: (Instant, Instant),
}

pub struct Observed {
    /// By the client that connects anew for each write.
    pub fresh: Writes,
    /// By the client that keeps its connection.
    pub kept: Writes,
    pub watched: Watched,
    /// Acknowledged writes that the cluster no longer has.
    pub lost: Vec<String>,
    rest: (Instant, Instant),
}

impl Traffic {
    /// Returns after `rest`, which gives the noise floor.
    pub async fn start(legacy: &Legacy, rest: Duration) -> Result<Self> {
        if !rest.is_zero() {
            // Otherwise etcd's writes queue behind the files of a machine that has just started.
            nix::unistd::sync();
        }
        let watcher = Watcher::start(legacy.api()?).await?;
        let fresh = Writer::to_api(legacy.admin()?, Connections::Fresh)?;
        let kept = Writer::to_api(legacy.admin()?, Connections::Kept)?;
        let started = Instant::now();
        tokio::time::sleep(rest).await;
        Ok(Self { fresh, kept, watcher, rest: (started, Instant::now()) })
    }

    /// Stops, and gives only the acknowledged writes that are lost. The watch is not awaited.
    pub async fn lost(self, legacy: &Legacy) -> Result<Vec<String>> {
        self.fresh.stop()?.lost_at(&legacy.api()?).await
    }

    pub async fn stop(self, legacy: &Legacy) -> Result<Observed> {
        let (fresh, kept, api) = (self.fresh.stop()?, self.kept.stop()?, legacy.api()?);
        let lost = [fresh.lost_at(&api).await?, kept.lost_at(&api).await?].concat();
        let watched = self.watcher.stop(&[&fresh, &kept]).await?;
        Ok(Observed { fresh, kept, watched, lost, rest: self.rest })
    }
}

impl Observed {
    pub fn ensure_nothing_lost(&self) -> Result<()> {
        ensure!(self.lost.is_empty(), "acknowledged writes were lost: {:?}", self.lost);
        ensure!(self.watched.missed.is_empty(), "the watch missed {:?}", self.watched.missed);
        Ok(())
    }

    pub fn acknowledged(&self) -> usize {
        self.fresh.acknowledged() + self.kept.acknowledged()
    }

    pub fn timeouts(&self) -> Vec<&str> {
        [self.fresh.timeouts(), self.kept.timeouts()].concat()
    }

    /// By count, since times vary with the machine. A kept connection may be closed, but must not hang.
    pub fn ensure_no_outage(&self) -> Result<()> {
        ensure!(self.fresh.failures().is_empty(), "a write failed on a new connection: {self}");
        ensure!(self.timeouts().is_empty(), "a write timed out: {self}");
        self.ensure_no_relist()
    }

    pub fn ensure_no_relist(&self) -> Result<()> {
        ensure!(self.watched.relists == 0, "the watch had to list again: {self}");
        Ok(())
    }

    /// For the worse of the two writers.
    pub fn longest_stall_between(&self, from: Instant, to: Instant) -> Duration {
        self.fresh.longest_stall_between(from, to).max(self.kept.longest_stall_between(from, to))
    }

    pub fn longest_stall_during(&self, ran: &Ran) -> Duration {
        self.longest_stall_between(ran.started, ran.started + ran.took)
    }

    pub fn longest_stall_at_rest(&self) -> Duration {
        self.longest_stall_between(self.rest.0, self.rest.1)
    }

    pub fn longest_stall_after_rest(&self) -> Duration {
        self.longest_stall_between(self.rest.1, Instant::now())
    }
}

impl std::fmt::Display for Observed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // As the machines' logs have it.
        let stalls = [&self.fresh, &self.kept].into_iter().flat_map(Writes::stalls);
        let longest =
            stalls.filter(|(start, wait)| *start + *wait > self.rest.1).max_by_key(|(_, wait)| *wait);
        let began = (time::OffsetDateTime::now_utc()
            - longest.map(|(start, _)| start.elapsed()).unwrap_or_default())
        .time();
        write!(
            f,
            "{} writes acknowledged, {} lost; failed on new connections {:?}, on a kept one {:?}; longest stall {:.2?} (from {began}), longest watch delay {:.2?}; {} relists",
            self.acknowledged(),
            self.lost.len(),
            self.fresh.failures(),
            self.kept.failures(),
            self.longest_stall_after_rest(),
            self.watched.longest_delay,
            self.watched.relists,
        )
    }
}
