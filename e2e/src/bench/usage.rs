//! The memory and the processor time of the product's processes.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::machine::Machine;
use crate::process::Ran;

pub const MB: u64 = 1_000_000;
/// The unit of the times in `/proc`, on every Linux.
const TICK: Duration = Duration::from_millis(10);

/// What a background process has used so far.
pub struct Usage {
    pub processor: Duration,
    pub megabytes: f64,
}

impl Usage {
    pub fn of(machine: &Machine, command: &str) -> Result<Self> {
        let ids = machine.processes(&["etcd-handoff", command])?;
        let id = ids.first().with_context(|| format!("{command} does not run on {}", machine.name()))?;
        Ok(Self {
            processor: processor_time_in(&machine.path(&format!("/proc/{id}/stat"))?)?,
            megabytes: memory(machine, *id, "VmRSS:").context("it has ended")?,
        })
    }
}

/// What a process of this host has used so far.
pub fn processor_time(id: u32) -> Result<Duration> {
    processor_time_in(format!("/proc/{id}/stat").as_ref())
}

fn processor_time_in(stat: &Path) -> Result<Duration> {
    let stat = std::fs::read_to_string(stat)?;
    // In user and kernel mode, its own and then its children's.
    let times = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(4);
    Ok(TICK * times.map(str::parse::<u32>).sum::<Result<u32, _>>()?)
}

/// How long this host's cores have had nothing to do, on average.
pub fn idle_time() -> Result<Duration> {
    let uptime = std::fs::read_to_string("/proc/uptime")?;
    let seconds: f64 = uptime.split_whitespace().nth(1).context("no idle time")?.parse()?;
    Ok(Duration::from_secs_f64(seconds / cores()))
}

pub fn cores() -> f64 {
    std::thread::available_parallelism().map_or(1.0, |cores| cores.get() as f64)
}

pub fn percent(part: Duration, whole: Duration) -> f64 {
    100.0 * part.div_duration_f64(whole)
}

fn memory(machine: &Machine, id: u32, field: &str) -> Option<f64> {
    let status = machine.read(&format!("/proc/{id}/status")).ok()?;
    megabytes(status.lines().find_map(|line| line.strip_prefix(field))?).ok()
}

fn megabytes(kibibytes: &str) -> Result<f64> {
    Ok(kibibytes.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0 / MB as f64)
}

/// Runs the product on a bare machine, where it must succeed, and also gives its peak memory.
pub async fn with_peak(machine: &Machine, arguments: &[&str]) -> Result<(Ran, f64)> {
    let timed = ["time", "--format=%M", "--output=/run/peak", "etcd-handoff"];
    let ran = machine.run(&[&timed, arguments, &["--output=json"]].concat()).await?.ok()?;
    Ok((ran, megabytes(&machine.read("/run/peak")?)?))
}

/// Also gives the high-water mark of the product's background process on `machine` during `work`.
pub async fn watching<T>(machine: &Machine, work: impl Future<Output = Result<T>>) -> Result<(T, f64)> {
    let (mut work, mut peak) = (std::pin::pin!(work), None::<f64>);
    loop {
        let marks =
            machine.processes(&["etcd-handoff"])?.into_iter().filter_map(|id| memory(machine, id, "VmHWM:"));
        peak = marks.chain(peak).reduce(f64::max);
        if let Ok(result) = tokio::time::timeout(Duration::from_millis(100), &mut work).await {
            return Ok((result?, peak.context("the product had no background process")?));
        }
    }
}
