//! Runs a program that has no network, and that ends with this process.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

#[derive(Debug, clap::Args)]
pub struct Options {
    program: PathBuf,
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    arguments: Vec<OsString>,
}

/// The program inherits no variable, since etcd's programs take their flags from those too.
pub fn command(program: &Path) -> tokio::process::Command {
    let mut command = tokio::process::Command::new("/proc/self/exe");
    command.arg0("etcd-handoff").args(["isolated", "--"]).arg(program).env_clear().kill_on_drop(true);
    command
}

impl Options {
    /// The body of the child process. It returns only if it fails.
    pub fn run(self) -> Result<()> {
        set_pdeathsig(Signal::SIGKILL)?;
        unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace; this needs root")?;
        let error = std::process::Command::new(&self.program).args(self.arguments).exec();
        Err(error).with_context(|| format!("cannot run {}", self.program.display()))
    }
}
