//! Other programs on this machine: finds those that run, and runs one to its end.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Output;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use tokio::process::Command;

/// Where installers put programs, and where `sudo` may not look.
pub const OFF_THE_PATH: [&str; 2] = ["/usr/local/bin", "/opt/bin"];

/// The directories of `PATH`.
pub fn path() -> Vec<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect()
}

pub struct Process {
    pub id: Pid,
    /// The command line.
    pub words: Vec<String>,
    directory: PathBuf,
}

#[derive(Debug, Clone, Copy, strum::Display)]
pub enum Namespace {
    #[strum(serialize = "ns/mnt")]
    Mounts,
    #[strum(serialize = "ns/net")]
    Network,
}

impl Process {
    /// The processes that the kernel calls `name`, also in containers.
    pub fn all_named(name: &str) -> impl Iterator<Item = Self> {
        const KEPT_BY_THE_KERNEL: usize = 15;
        let name = name.get(..KEPT_BY_THE_KERNEL).unwrap_or(name);
        fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
            let (id, directory) = (Pid::from_raw(entry.file_name().to_str()?.parse().ok()?), entry.path());
            (fs::read_to_string(directory.join("comm")).ok()?.trim_end() == name).then_some(())?;
            let line = fs::read(directory.join("cmdline")).ok()?;
            let words = String::from_utf8_lossy(&line).split('\0').map(Into::into).collect();
            Some(Self { id, words, directory })
        })
    }

    /// The processes called `name` in this node's network namespace, where static pods and host services run.
    pub fn on_host_network(name: &str) -> impl Iterator<Item = Self> {
        Self::all_named(name).filter(|process| process.shares_our(Namespace::Network))
    }

    pub fn has_word(&self, word: &str) -> bool {
        self.words.iter().any(|own| own == word)
    }

    pub fn variables(&self) -> Vec<(String, String)> {
        let all = fs::read(self.directory.join("environ")).unwrap_or_default();
        let all = String::from_utf8_lossy(&all);
        all.split('\0')
            .filter_map(|entry| entry.split_once('='))
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    /// The file that it sees at `path`, also from within a container.
    pub fn file(&self, path: &str) -> PathBuf {
        self.directory.join("root").join(path.trim_start_matches('/'))
    }

    /// The file of its program, also from within a container.
    pub fn program(&self) -> Option<PathBuf> {
        Some(self.file(fs::read_link(self.directory.join("exe")).ok()?.to_str()?))
    }

    pub fn is_of_unit(&self, service: &str) -> bool {
        let groups = fs::read_to_string(self.directory.join("cgroup")).unwrap_or_default();
        groups.lines().any(|group| group.ends_with(&format!("/{service}.service")))
    }

    pub(crate) fn shares_our(&self, namespace: Namespace) -> bool {
        let of = |directory: &Path| fs::read_link(directory.join(namespace.to_string())).ok();
        of(&self.directory) == of(Path::new("/proc/self"))
    }

    /// Duplicates of its sockets, where the kernel allows that. Each keeps its socket open while it is held.
    pub fn sockets(&self) -> impl Iterator<Item = OwnedFd> + use<> {
        let id = rustix::process::Pid::from_raw(self.id.as_raw());
        let handle = id.and_then(|id| pidfd_open(id, PidfdFlags::empty()).ok());
        fs::read_dir(self.directory.join("fd")).into_iter().flatten().flatten().filter_map(move |entry| {
            fs::read_link(entry.path()).ok()?.to_str()?.starts_with("socket:").then_some(())?;
            let number = entry.file_name().to_str()?.parse().ok()?;
            pidfd_getfd(handle.as_ref()?, number, PidfdGetfdFlags::empty()).ok()
        })
    }
}

/// Whether a process that the kernel calls `name` started this one, directly or not.
pub fn descends_from(name: &str) -> bool {
    let field = |id: &str, field: &str| {
        let status = fs::read_to_string(format!("/proc/{id}/status")).ok()?;
        Some(status.lines().find_map(|line| line.strip_prefix(field))?.trim().to_owned())
    };
    std::iter::successors(field("self", "PPid:"), |id| field(id, "PPid:"))
        .any(|id| field(&id, "Name:").as_deref() == Some(name))
}

pub fn is_suspended(id: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{id}/status")).unwrap_or_default();
    status.contains("\nState:\tT") || status.contains("\nState:\tt")
}

/// Runs a program that must end within `timeout`, with whatever status.
pub async fn run(program: &str, arguments: &[&str], timeout: Duration) -> Result<Output> {
    let mut command = Command::new(program);
    command.args(arguments);
    finish(command, timeout).await
}

/// The same for a command with settings of its own.
pub async fn finish(mut command: Command, timeout: Duration) -> Result<Output> {
    let words = std::iter::once(command.as_std().get_program()).chain(command.as_std().get_args());
    let shown = format!("`{}`", planner::text::joined(words.map(OsStr::display), " "));
    let output = tokio::time::timeout(timeout, command.kill_on_drop(true).output()).await;
    output.with_context(|| format!("{shown} does not end"))?.with_context(|| format!("cannot run {shown}"))
}

/// Gives the standard output of a program that must succeed within `timeout`.
pub async fn output_of(program: &str, arguments: &[&str], timeout: Duration) -> Result<String> {
    let (command, output) =
        (format!("`{program} {}`", arguments.join(" ")), run(program, arguments, timeout).await?);
    let errors = String::from_utf8_lossy(&output.stderr);
    // The later lines are a hint or a stack trace.
    ensure!(output.status.success(), "{command} failed: {}", errors.lines().next().unwrap_or_default());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_failure_names_the_command_and_its_cause() {
        let run = async |script, milliseconds| {
            let result = output_of("sh", &["-c", script], Duration::from_millis(milliseconds)).await;
            result.unwrap_or_else(|error| error.to_string())
        };
        assert_eq!(run("echo fine", 60_000).await, "fine\n");
        assert!(run("echo cause >&2; echo trace >&2; false", 60_000).await.ends_with("false` failed: cause"));
        assert_eq!(run("exec sleep 60", 10).await, "`sh -c exec sleep 60` does not end");
    }
}
