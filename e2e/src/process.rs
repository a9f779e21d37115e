//! Child processes that cannot outlive their test.

use std::ffi::OsStr;
use std::fmt;
use std::fs::File;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tokio::io::AsyncWriteExt;

pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A command with a clean environment. The kernel kills it when the thread that started it ends,
/// however that happens, so do not start it from a short-lived thread.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", SYSTEM_PATH).stdin(Stdio::null());
    // SAFETY: prctl is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    command
}

/// The exit status at a crash point.
pub const KILLED: i32 = 137;

/// What a finished command did.
#[derive(Debug, Clone)]
pub struct Ran {
    pub command: String,
    /// As a shell gives it: 128 + N after signal N.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
    pub started: Instant,
    pub took: Duration,
}

impl Ran {
    /// Fails, with all the output, unless the exit status is 0.
    pub fn ok(self) -> Result<Self> {
        self.exited(0)
    }

    pub fn exited(self, status: i32) -> Result<Self> {
        ensure!(self.status == status, "expected exit status {status}: {self}");
        Ok(self)
    }

    /// Standard output as JSON, or null if it is none.
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_default()
    }

    /// The names of the refusals in the product's JSON output.
    pub fn refusals(&self) -> Vec<String> {
        let json = self.json();
        let refusals = json["refusals"].as_array().into_iter().flatten();
        refusals.filter_map(|refusal| Some(refusal["name"].as_str()?.to_owned())).collect()
    }
}

impl fmt::Display for Ran {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { command, status, stdout, stderr, took, .. } = self;
        write!(f, "`{command}` exited {status} after {took:.2?}\n{stderr}{stdout}")
    }
}

/// Runs to the end, whatever the exit status. Dropping the future kills the process.
pub async fn run(command: Command) -> Result<Ran> {
    run_with_input(command, &[]).await
}

pub async fn run_with_input(command: Command, input: &[u8]) -> Result<Ran> {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let description = words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ");
    let mut command = tokio::process::Command::from(command);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let started = Instant::now();
    let mut child = command.spawn().with_context(|| format!("cannot start `{description}`"))?;
    let mut stdin = child.stdin.take().context("no pipe to standard input")?;
    let feed = async move { stdin.write_all(input).await };
    // A command may exit without reading its input; its status tells whether that matters.
    let (_, output) = tokio::join!(feed, child.wait_with_output());
    let output = output?;
    Ok(Ran {
        command: description,
        status: output.status.code().unwrap_or_else(|| 128 + output.status.signal().unwrap_or(0)),
        stdout: String::from_utf8_lossy(&output.stdout).into(),
        stderr: String::from_utf8_lossy(&output.stderr).into(),
        started,
        took: started.elapsed(),
    })
}

/// Runs a set-up step that must succeed, blocking, and gives its standard output.
pub fn output_of(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_owned();
    let output = command.output().with_context(|| format!("cannot start {}", program.display()))?;
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let arguments: Vec<_> = command.get_args().collect();
    ensure!(
        output.status.success(),
        "{} {arguments:?}: {}\n{stderr}{stdout}",
        program.display(),
        output.status
    );
    Ok(stdout)
}

/// A server that logs to a file and is killed when dropped.
#[derive(Debug)]
pub struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    pub fn start(mut command: Command, log: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(log)?;
        let child = command.stdout(file.try_clone()?).stderr(file).spawn();
        let child = child.with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(Self { child, log: log.into() })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> &Path {
        &self.log
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.pid().try_into()?), signal)?)
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Waits for `ready`, and gives up at once, with the end of the log, if the server exits.
    pub async fn until<T>(&mut self, what: &str, mut ready: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let outcome =
            crate::wait::until(
                what,
                async || {
                    if self.is_running() { ready().await.map(Some) } else { Ok(None) }
                },
            )
            .await;
        let outcome = outcome.and_then(|value| value.with_context(|| format!("exited before {what}")));
        outcome.with_context(|| format!("{} ends:\n{}", self.log.display(), tail(&self.log, 8)))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn tail(path: &Path, lines: usize) -> String {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    let all: Vec<_> = text.lines().collect();
    all[all.len().saturating_sub(lines)..].join("\n")
}
