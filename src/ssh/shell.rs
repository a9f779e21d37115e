//! Runs fixed scripts as root on one host, through the user's own `ssh`.
//!
//! No script holds anything that a user or a cluster has written. All of that travels on standard input.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result};
use clients::process::OFF_THE_PATH;
use planner::hosts::HostReason;
use planner::text;
use tokio::io::{AsyncBufReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::process::Command;

use super::Destination;

/// The script's first line of output. What comes before it is from the login, and without it the script never ran.
const BEGINS: &str = "etcd-handoff-begins";
/// The exit status with which `ssh` reports its own failure.
const SSH_FAILED: i32 = 255;
const OPTIONS: [&str; 7] = [
    "ControlMaster=auto",
    "ControlPersist=60",
    "ConnectTimeout=15",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=3",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
];

pub struct Shell {
    pub destination: Destination,
    pub user: String,
    /// As `uname -m` prints it.
    pub architecture: String,
    config: Option<PathBuf>,
    /// The directory for the sockets through which later scripts share the first one's connection.
    sockets: PathBuf,
    may_prompt: bool,
    needs_sudo: bool,
}

/// How a script ended.
pub struct Ended {
    pub succeeded: bool,
    /// The last lines of standard error that the caller did not take.
    pub errors: String,
}

impl Shell {
    /// With `may_prompt`, `ssh` may ask about a host key, or for a password.
    pub async fn open(
        destination: &Destination,
        (config, sockets): (Option<&Path>, &Path),
        may_prompt: bool,
    ) -> Result<Self> {
        let mut shell = Self {
            destination: destination.clone(),
            user: String::new(),
            architecture: String::new(),
            config: config.map(Into::into),
            sockets: sockets.into(),
            may_prompt,
            needs_sudo: false,
        };
        let mut output = Vec::new();
        shell.run("id -u; id -un; uname -m", &[], &mut output, |_| false).await?;
        let output = String::from_utf8_lossy(&output);
        let [id, user, architecture] = Vec::from_iter(output.lines())[..] else {
            anyhow::bail!("`id` and `uname` do not work on {destination}")
        };
        (shell.needs_sudo, shell.user, shell.architecture) = (id != "0", user.into(), architecture.into());
        Ok(shell)
    }

    /// Copies the script's output to `output`. `takes` gets each line of standard error, and says if it is its own.
    pub async fn run(
        &self,
        script: &str,
        input: &[u8],
        output: &mut (impl AsyncWrite + Unpin),
        takes: impl Fn(&str) -> bool,
    ) -> Result<Ended> {
        let mut ssh = self.command(script)?.spawn().context("cannot run `ssh`; install OpenSSH's client")?;
        let pipes = ssh.stdin.take().zip(ssh.stdout.take()).zip(ssh.stderr.take());
        let ((mut stdin, stdout), stderr) = pipes.context("`ssh` has no pipes")?;
        // The script may end without reading its input. Its status tells whether that matters.
        let feed = async move { _ = stdin.write_all(input).await };
        let copy = async {
            let (mut stdout, mut line) = (BufReader::new(stdout), Vec::new());
            while stdout.read_until(b'\n', &mut line).await? > 0 {
                if std::mem::take(&mut line).trim_ascii_end().ends_with(BEGINS.as_bytes()) {
                    return tokio::io::copy_buf(&mut stdout, output).await.map(|_| true);
                }
            }
            Ok(false)
        };
        let errors = async {
            let (mut lines, mut others) = (BufReader::new(stderr).split(b'\n'), Vec::new());
            while let Ok(Some(line)) = lines.next_segment().await {
                let line = String::from_utf8_lossy(&line).trim().to_owned();
                others.extend((!takes(&line) && !line.is_empty()).then_some(line));
            }
            text::printable(&others[others.len().saturating_sub(3)..].join("; "))
        };
        let ((), has_begun, errors) = tokio::join!(feed, copy, errors);
        let (has_begun, status) = (has_begun?, ssh.wait().await?);
        if !has_begun {
            return Err(self.why_it_never_ran(status.code(), &errors).into());
        }
        anyhow::ensure!(
            status.code().is_some_and(|code| code != SSH_FAILED),
            "the connection to {} has ended, and what ran there may go on: {errors}\n  fix: run this again",
            self.destination
        );
        Ok(Ended { succeeded: status.success(), errors })
    }

    fn command(&self, script: &str) -> Result<Command> {
        let script =
            format!("echo {BEGINS}; PATH={}:$PATH:/usr/sbin:/sbin; {script}", OFF_THE_PATH.join(":"));
        let sudo: &[&str] = if self.needs_sudo { &["sudo", "-n"] } else { &[] };
        let mut ssh = Command::new("ssh");
        ssh.args(self.config.iter().flat_map(|path| ["-F".as_ref(), path.as_os_str()]));
        ssh.arg("-T").args(OPTIONS.map(|it| format!("-o{it}")));
        ssh.arg("-S").arg(self.sockets.join("%C")).args((!self.may_prompt).then_some("-oBatchMode=yes"));
        ssh.args(["--", self.destination.as_str()]);
        ssh.arg(shlex::try_join(sudo.iter().copied().chain(["sh", "-c", &script]))?);
        ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        Ok(ssh)
    }

    fn why_it_never_ran(&self, status: Option<i32>, errors: &str) -> planner::refusal::Refusal {
        let Self { destination, user, .. } = self;
        if self.needs_sudo && status.is_some_and(|code| code != SSH_FAILED) {
            let fix = format!("let {user} use sudo without a password there, or log in as root");
            return HostReason::NoRoot
                .refuse(format!("`sudo` does not work on {destination}: {errors}"), fix);
        }
        let errors = if errors.is_empty() { "the login runs no command" } else { errors };
        HostReason::HostUnreachable.refuse(
            format!("cannot log in to {destination}: {errors}"),
            format!("make `ssh {destination} true` work"),
        )
    }
}
