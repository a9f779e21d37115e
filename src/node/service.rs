//! Runs this program in the background: as a systemd unit, or without systemd as a detached process.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clients::files;
use clients::progress::Wait;

use super::lock::Lock;
use super::{STATE_DIRECTORY, systemd};

const START_TIMEOUT: Duration = Duration::from_secs(60);
/// A start is lost if it meets an earlier instance that is just ending.
const START_AGAIN_AFTER: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Service {
    Guardian,
    Retire,
    Abort,
}

impl Service {
    /// Takes the lock that the service holds while it runs. `None` if another instance has it.
    pub async fn claim(self) -> Option<Lock> {
        Lock::take(&self.to_string(), Duration::from_millis(400)).await.ok()
    }

    pub fn is_running(self) -> bool {
        Lock::is_held(&self.to_string()) && self.is_installed()
    }

    pub fn is_installed(self) -> bool {
        self.definition().exists()
    }

    pub async fn start(self, arguments: &[OsString]) -> Result<()> {
        let program = self.lasting_program()?;
        files::write_atomically(&self.definition(), self.unit(&program, arguments), 0o644)?;
        if systemd::is_init() {
            // What `systemctl enable` does, without its slow reload.
            std::fs::create_dir_all(files::parent(&self.boot_link()))?;
            files::remove_if_present(&self.boot_link())?;
            std::os::unix::fs::symlink(self.definition(), self.boot_link())?;
            files::sync_parent(&self.boot_link())?;
        }

        let mut wait = Wait::up_to(START_TIMEOUT).polling_at_least_every(Duration::from_millis(50));
        let mut launched: Option<Instant> = None;
        // A service with little to do may have ended and uninstalled itself already.
        while !self.is_running() && self.is_installed() {
            if launched.is_none_or(|at| at.elapsed() > START_AGAIN_AFTER) {
                launched = Some(Instant::now());
                self.launch(&program, arguments).await?;
            }
            wait.pause(format_args!("{} to start", self.unit_name())).await?;
        }
        Ok(())
    }

    /// Removes the service's files. A running instance notices that, and ends.
    pub fn uninstall(self) -> Result<()> {
        [self.boot_link(), self.definition(), self.program_copy()]
            .iter()
            .try_for_each(|path| files::remove_if_present(path))
    }

    /// Lets systemd forget the unit. The service calls it last, so that no hook waits for the reload.
    pub async fn reload_systemd(self) {
        if systemd::is_init() {
            let _ = systemd::systemctl(&["daemon-reload"]).await;
        }
    }

    async fn launch(self, program: &Path, arguments: &[OsString]) -> Result<()> {
        if systemd::is_init() {
            let start = ["start", "--no-block", &self.unit_name()];
            if systemd::systemctl(&start).await.is_err() {
                systemd::systemctl(&["daemon-reload"]).await?;
                systemd::systemctl(&start).await?;
            }
            return Ok(());
        }
        let log = Path::new(STATE_DIRECTORY).join(format!("{self}.log"));
        let log = File::options()
            .create(true)
            .append(true)
            .open(&log)
            .with_context(|| format!("cannot write {}", log.display()))?;
        let mut command = std::process::Command::new(program);
        command.arg0("etcd-handoff").args(arguments).current_dir("/").process_group(0);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        command.spawn().map(drop).with_context(|| format!("cannot start {}", program.display()))
    }

    /// This program, copied if a reboot would wipe it, or if a unit could not name it plainly.
    fn lasting_program(self) -> Result<PathBuf> {
        files::create_private_dir(Path::new(STATE_DIRECTORY))?;
        let program = std::env::current_exe().context("cannot find this program's own file")?;
        let plain = program
            .to_str()
            .is_some_and(|path| path.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)));
        if plain && program.exists() && !["/tmp", "/run", "/dev"].iter().any(|root| program.starts_with(root))
        {
            return Ok(program);
        }
        files::write_atomically(&self.program_copy(), std::fs::read("/proc/self/exe")?, 0o700)?;
        Ok(self.program_copy())
    }

    fn unit(self, program: &Path, arguments: &[OsString]) -> String {
        let arguments =
            planner::text::joined(arguments.iter().map(|argument| systemd::quote(argument.as_bytes())), " ");
        format!(
            "# Written by etcd-handoff, which removes it when the handoff ends.\n\
             [Unit]\nDescription=etcd-handoff {self}\nAfter=network.target\nStartLimitIntervalSec=0\n\n\
             [Service]\nExecStart={} {arguments}\nRestart=on-failure\nRestartSec=2\n\n\
             [Install]\nWantedBy=multi-user.target\n",
            program.display()
        )
    }

    pub fn unit_name(self) -> String {
        format!("etcd-handoff-{self}.service")
    }

    /// The unit file. Without systemd, it only marks the service as installed.
    fn definition(self) -> PathBuf {
        Path::new(if systemd::is_init() { systemd::UNITS } else { STATE_DIRECTORY }).join(self.unit_name())
    }

    fn boot_link(self) -> PathBuf {
        self.definition().with_file_name("multi-user.target.wants").join(self.unit_name())
    }

    fn program_copy(self) -> PathBuf {
        Path::new(STATE_DIRECTORY).join(format!("etcd-handoff-{self}"))
    }
}
