//! An operator's workstation: the test's own address, with an `ssh` that real OpenSSH servers on the machines admit.

use std::fs;
use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use nix::sched::{CloneFlags, setns};
use tempfile::TempDir;

use crate::delay::Delay;
use crate::machine::Machine;
use crate::network::Lab;
use crate::process::{self, Ran, output_of};
use crate::tools::{self, cache, debian};
use crate::{product, scratch, wait};

/// May use sudo on every machine, without a password.
pub const USER: &str = "ops";
const SERVER: &str = "/var/lib/lab-sshd";
/// A kind node's release, whose libraries a newer host has too.
const PACKAGES: [&str; 4] = ["openssh-server", "libwrap0", "libnsl2", "libtirpc3"];

pub struct Workstation {
    /// Also the current directory of its commands.
    home: TempDir,
    /// The keys and the config, apart from what the product may write.
    ssh: TempDir,
    pub kubeconfig: Option<PathBuf>,
    /// The machine whose network its commands use, if it is far away.
    far_away: Option<(Machine, fs::File, Delay)>,
}

impl Workstation {
    /// With a server on each of `machines`.
    pub async fn reaching(machines: impl IntoIterator<Item = &Machine>) -> Result<Self> {
        let this = Self {
            home: scratch::directory()?,
            ssh: scratch::directory()?,
            kubeconfig: None,
            far_away: None,
        };
        for key in ["user", "host"] {
            output_of(
                process::command("ssh-keygen").args(["-q", "-ted25519", "-N", "", "-f"]).arg(this.file(key)),
            )?;
        }
        let (key, known) = (this.file("user"), this.file("known_hosts"));
        let config = format!(
            "IdentityFile {}\nIdentitiesOnly yes\nUserKnownHostsFile {}\nGlobalKnownHostsFile none\n\
             StrictHostKeyChecking yes\nKexAlgorithms curve25519-sha256\n",
            key.display(),
            known.display()
        );
        fs::write(this.config(), config)?;
        for machine in machines {
            this.admit(machine).await?;
        }
        Ok(this)
    }

    /// Puts it at this round trip from everything else in `lab`. Gives the machine that counts its traffic.
    pub async fn move_away(&mut self, lab: &Lab, round_trip: Duration) -> Result<Machine> {
        let machine = lab.host("workstation", tools::KUBERNETES).await?;
        let network = fs::File::open(machine.path("/proc/1/ns/net")?)?;
        let delay = Delay::insert(&machine, round_trip / 2).await?;
        Ok(self.far_away.insert((machine, network, delay)).0.clone())
    }

    fn file(&self, name: &str) -> PathBuf {
        self.ssh.path().join(name)
    }

    pub fn config(&self) -> PathBuf {
        self.file("config")
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    fn append(&self, name: &str, text: &str) -> Result<()> {
        Ok(fs::File::options().create(true).append(true).open(self.file(name))?.write_all(text.as_bytes())?)
    }

    /// Starts the machine's server, and makes it known by its name and its address. Call it again after a reboot.
    pub async fn admit(&self, machine: &Machine) -> Result<()> {
        let (name, address) = (machine.name(), machine.address());
        self.append("config", &format!("Host {name}\n  HostName {address}\n"))?;
        self.append("known_hosts", &format!("{address} {}", fs::read_to_string(self.file("host.pub"))?))?;
        let unpacked = cache::once("openssh", |directory| debian::unpack("bookworm", &PACKAGES, directory))?;
        let mut copy = process::command("sh");
        let script = r#"mkdir -p "$2"; cp -L "$1"/usr/sbin/sshd $(find "$1" -name 'lib*.so.[0-9]') "$2""#;
        output_of(copy.args(["-ec", script, "copy"]).arg(unpacked).arg(machine.path(SERVER)?))?;
        machine.write(&format!("{SERVER}/host"), fs::read(self.file("host"))?)?;
        machine.write_with_mode(&format!("{SERVER}/authorized"), fs::read(self.file("user.pub"))?, 0o644)?;
        let config = format!(
            "HostKey {SERVER}/host\nAuthorizedKeysFile {SERVER}/authorized\nStrictModes no\nPidFile none\n\
             PasswordAuthentication no\nPermitUserRC no\nUsePAM no\n"
        );
        machine.write(&format!("{SERVER}/config"), config)?;
        machine.write_with_mode("/etc/sudoers.d/lab", format!("{USER} ALL=(ALL) NOPASSWD: ALL\n"), 0o440)?;
        // A bare machine shares this host's /root, whose files must not take part.
        let start = format!(
            "mkdir -p /run/sshd; id sshd || useradd -r sshd; id {USER} || useradd -d / -s /bin/sh -p '*' {USER}
             sed -i 's|^root:.*|root:*:0:0:root:/var/lib:/bin/sh|' /etc/passwd; sed -i 's|^root:[^:]*|root:*|' /etc/shadow
             LD_LIBRARY_PATH={SERVER} {SERVER}/sshd -f {SERVER}/config -E /var/log/sshd.log"
        );
        machine.sh(&start).await?;
        wait::until("sshd", async || clients::network::knock((address, 22).into()).await).await
    }

    /// Only through `jump` does `machine` let the workstation in.
    pub fn jump_over(&self, jump: &Machine, machine: &Machine) -> Result<()> {
        let key = format!("from=\"{}\" {}", jump.address(), fs::read_to_string(self.file("user.pub"))?);
        machine.write_with_mode(&format!("{SERVER}/authorized"), key, 0o644)?;
        self.append("config", &format!("Host {}\n  ProxyJump root@{}\n", machine.address(), jump.name()))
    }

    pub fn forget_host_keys(&self) -> Result<()> {
        Ok(fs::remove_file(self.file("known_hosts"))?)
    }

    /// `line` is split at spaces.
    pub fn command(&self, line: &str) -> Result<Command> {
        Ok(self.with_surroundings(product::command(line.split(' '))?))
    }

    fn with_surroundings(&self, mut command: Command) -> Command {
        command
            .current_dir(self.home())
            .env("HOME", self.home())
            .env("ETCD_HANDOFF_SSH_CONFIG", self.config());
        command.envs(self.kubeconfig.iter().map(|path| ("KUBECONFIG", path)));
        if let Some(network) = self.far_away.as_ref().map(|(_, network, _)| network.as_raw_fd()) {
            // SAFETY: setns is a plain system call, and the file stays open for as long as the workstation.
            unsafe {
                command
                    .pre_exec(move || Ok(setns(BorrowedFd::borrow_raw(network), CloneFlags::CLONE_NEWNET)?))
            };
        }
        command
    }

    /// Runs the product, whatever its exit status, and notes it in `workstation.log`.
    pub async fn run(&self, line: &str) -> Result<Ran> {
        self.noted(line, process::run(self.command(line)?).await?)
    }

    /// The same, with the log in the standard output, as an operator reads them.
    pub async fn transcribe(&self, line: &str) -> Result<Ran> {
        let mut shell = self.with_surroundings(process::command("sh"));
        shell.args(["-c", r#"exec "$0" "$@" 2>&1"#]).arg(product::binary()?).args(line.split(' '));
        self.noted(line, process::run(shell).await?)
    }

    /// Runs it up to a crash point.
    pub async fn kill_after(&self, point: &str, line: &str) -> Result<Ran> {
        let mut command = self.with_surroundings(process::command(product::with_crash_points()?));
        command.args(line.split(' ')).env("ETCD_HANDOFF_CRASH_AFTER", point);
        self.noted(line, process::run(command).await?)?.exited(process::KILLED)
    }

    /// Runs it on a terminal, at which `typed` is typed. All that it prints is the standard output.
    pub async fn on_a_terminal(&self, line: &str, typed: &str) -> Result<Ran> {
        let mut script = self.with_surroundings(process::command("script"));
        let inner = format!("stty cols 160 rows 50; exec {} {line}", product::binary()?.display());
        script.env("TERM", "xterm").args(["--quiet", "--return", "--command", &inner, "/dev/null"]);
        self.noted(line, process::run_with_input(script, typed.as_bytes()).await?)
    }

    fn noted(&self, line: &str, mut ran: Ran) -> Result<Ran> {
        ran.command = format!("etcd-handoff {line}");
        let mut log =
            fs::File::options().create(true).append(true).open(scratch::logs()?.join("workstation.log"))?;
        writeln!(log, "{} {ran}", time::OffsetDateTime::now_utc().time())?;
        Ok(ran)
    }

    /// The files in the home directory, with their modes.
    pub fn files(&self) -> Result<Vec<String>> {
        let found =
            output_of(process::command("find").arg(self.home()).args(["-type", "f", "-printf", "%P %m\n"]))?;
        let mut files = Vec::from_iter(found.lines().map(String::from));
        files.sort();
        Ok(files)
    }

    /// Hosts for `--to`, and the flags that name them.
    pub async fn prepared_hosts(
        &self,
        legacy: &crate::cluster::Legacy,
        user: &str,
    ) -> Result<(Vec<Machine>, String)> {
        let mut hosts = Vec::new();
        for number in 1..=3 {
            hosts.push(legacy.lab.machine(&format!("new-{number}"), legacy.settings.kubernetes).await?);
            self.admit(&hosts[number - 1]).await?;
        }
        let author =
            crate::cluster::config::Author { settings: &legacy.settings, machine: &hosts[0], endpoint: "" };
        fs::write(self.home().join("init.yaml"), clients::yaml::to_string(&author.node()))?;
        let to = planner::text::joined(hosts.iter().map(|it| format!("{user}@{}", it.name())), ",");
        Ok((hosts, format!("--to {to} --init-config init.yaml")))
    }
}
