//! A child process that drains or pauses the API server briefly, and undoes that whatever happens to its parent.
//!
//! It undoes the action when its input closes, as when the parent is killed, or when its time is up, as when the
//! parent is suspended.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};

use super::api_server;

#[derive(Debug, Clone, Copy, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Action {
    RefuseClients,
    HoldAnswers,
    Pause,
}

#[derive(Debug, Clone, Copy, clap::Args)]
pub struct Options {
    pub action: Action,
    pub api_server: SocketAddr,
    #[arg(value_parser = humantime::parse_duration)]
    pub limit: Duration,
}

/// The action lasts until this is dropped.
pub struct Failsafe {
    options: Options,
    child: Child,
}

impl Options {
    /// Starts the child process. `None` if the action did not take effect.
    pub fn begin(self) -> Option<Failsafe> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("etcd-handoff-failsafe").arg("failsafe").arg(self.action.to_string());
        command.arg(self.api_server.to_string()).arg(humantime::format_duration(self.limit).to_string());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
        let mut failsafe = Failsafe { options: self, child: command.spawn().ok()? };
        failsafe.child.stdout.take()?.read_exact(&mut [0]).ok().map(|()| failsafe)
    }

    /// The body of the child process.
    pub fn run(self) -> Result<()> {
        // systemd signals every process of a unit that it stops.
        SigSet::all().thread_block()?;
        let (input_closed, end) = std::sync::mpsc::channel::<()>();
        std::thread::Builder::new().spawn(move || {
            let _ = std::io::stdin().read(&mut [0]);
            drop(input_closed);
        })?;
        let has_acted = match self.action {
            Action::RefuseClients => api_server::refuse_clients(self.api_server),
            Action::HoldAnswers => api_server::hold_answers(self.api_server, true),
            Action::Pause => api_server::signal(self.api_server, Signal::SIGSTOP),
        };
        if has_acted && writeln!(std::io::stdout()).is_ok() {
            let _ = end.recv_timeout(self.limit);
        }
        self.undo();
        Ok(())
    }

    fn undo(self) {
        match self.action {
            Action::RefuseClients => api_server::admit_clients(self.api_server),
            Action::HoldAnswers => _ = api_server::hold_answers(self.api_server, false),
            Action::Pause => _ = api_server::signal(self.api_server, Signal::SIGCONT),
        }
    }
}

impl Drop for Failsafe {
    fn drop(&mut self) {
        // `wait` closes the child's input first, which tells it to undo the action.
        if !self.child.wait().is_ok_and(|status| status.success()) {
            self.options.undo();
        }
    }
}
