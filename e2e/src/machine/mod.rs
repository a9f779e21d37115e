//! One interface to a machine, whatever it is made of.

mod bare;

use std::fs;
use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use anyhow::{Context, Result, ensure};
use clients::files;
use nix::sys::signal::Signal;

use crate::kind::Node;
use crate::network::{self, Lab};
use crate::process::{self, Daemon, Ran};
use crate::{kubelet, wait};

/// The machine is destroyed when its last clone is dropped.
#[derive(Clone)]
pub struct Machine(Arc<Shared>);

pub(crate) struct WeakMachine(Weak<Shared>);

impl WeakMachine {
    pub fn upgrade(&self) -> Option<Machine> {
        self.0.upgrade().map(Machine)
    }
}

struct Shared {
    name: String,
    host: u8,
    logs: PathBuf,
    running: Mutex<Option<Running>>,
    body: Body,
    _lab: Lab,
}

enum Body {
    Bare(bare::Disk),
    Kind(Node),
}

struct Running {
    /// The machine's first process, as this host numbers it.
    init: u32,
    _power: Option<Daemon>,
}

impl Machine {
    pub(crate) async fn bare(lab: &Lab, name: &str, kubernetes: &str, host: u8) -> Result<Self> {
        Self::new(lab, name, host, Body::Bare(bare::Disk::new(name, kubernetes, lab.product())?)).await
    }

    pub(crate) async fn node(lab: &Lab, name: &str, host: u8, node: Node) -> Result<Self> {
        Self::new(lab, name, host, Body::Kind(node)).await
    }

    async fn new(lab: &Lab, name: &str, host: u8, body: Body) -> Result<Self> {
        let logs = lab.logs().join(name);
        fs::create_dir_all(&logs)?;
        let shared =
            Shared { name: name.into(), host, logs, running: Mutex::default(), body, _lab: lab.clone() };
        let machine = Self(Arc::new(shared));
        machine.power_on().await?;
        lab.remember(WeakMachine(Arc::downgrade(&machine.0)));
        Ok(machine)
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn is_bare(&self) -> bool {
        matches!(self.0.body, Body::Bare(_))
    }

    pub fn address(&self) -> Ipv4Addr {
        network::address(self.0.host)
    }

    /// On bare machines only.
    pub fn ipv6_address(&self) -> Ipv6Addr {
        let digits = self.0.host.to_string().bytes().fold(0, |all, digit| all << 4 | u16::from(digit - b'0'));
        Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, digits)
    }

    /// This machine's log directory, which outlives the test.
    pub fn logs(&self) -> &Path {
        &self.0.logs
    }

    /// A command on this machine, as root, for a test that needs to set variables or to start a [`Daemon`].
    pub fn command(&self, words: &[&str]) -> Result<Command> {
        let mut command = process::command("nsenter");
        command
            .args(["-t", &self.init()?.to_string(), "-m", "-n", "-p", "-u"])
            .args(words)
            .env("HOME", "/var/lib/root");
        Ok(command)
    }

    /// Runs a command to its end, whatever its exit status, and notes it in `commands.log`.
    pub async fn run(&self, words: &[&str]) -> Result<Ran> {
        let mut ran = process::run(self.command(words)?).await?;
        ran.command = format!("{}# {}", self.name(), words.join(" "));
        let mut log = fs::File::options().create(true).append(true).open(self.logs().join("commands.log"))?;
        writeln!(log, "{} {ran}", time::OffsetDateTime::now_utc().time())?;
        Ok(ran)
    }

    /// Runs a shell script that must succeed, and gives its output.
    pub async fn sh(&self, script: &str) -> Result<String> {
        Ok(self.run(&["sh", "-ec", script]).await?.ok()?.stdout)
    }

    /// Runs the product with `--output json`.
    pub async fn handoff(&self, arguments: &[&str]) -> Result<Ran> {
        self.run(&[&["etcd-handoff"], arguments, &["--output", "json"]].concat()).await
    }

    /// Where this host sees the machine's `path`, while it runs.
    pub fn path(&self, path: &str) -> Result<PathBuf> {
        Ok(format!("/proc/{}/root/{}", self.init()?, path.trim_start_matches('/')).into())
    }

    pub fn exists(&self, path: &str) -> bool {
        self.path(path).is_ok_and(|path| path.exists())
    }

    pub fn read(&self, path: &str) -> Result<String> {
        fs::read_to_string(self.path(path)?).with_context(|| format!("cannot read {path} on {}", self.name()))
    }

    /// Replaces the file at once, with mode 0600, and creates its directory.
    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        self.write_with_mode(path, contents, 0o600)
    }

    pub fn write_with_mode(&self, path: &str, contents: impl AsRef<[u8]>, mode: u32) -> Result<()> {
        let path = self.path(path)?;
        fs::create_dir_all(files::parent(&path))?;
        files::write_atomically(&path, contents, mode)
    }

    /// The IDs, as the machine numbers them, of its live processes whose command line starts with
    /// `words`. The program's directory is ignored.
    pub fn processes(&self, words: &[&str]) -> Result<Vec<u32>> {
        let matching = fs::read_dir(self.path("/proc")?)?.flatten().filter_map(|entry| {
            let line = fs::read_to_string(entry.path().join("cmdline")).ok()?;
            let mut actual: Vec<&str> = line.split('\0').collect();
            actual[0] = actual[0].rsplit('/').next()?;
            actual.starts_with(words).then(|| entry.file_name().to_str()?.parse().ok())?
        });
        Ok(matching.collect())
    }

    /// Signals this machine's [`Self::processes`], of which there must be one at least.
    pub async fn signal(&self, words: &[&str], signal: Signal) -> Result<()> {
        let ids = self.processes(words)?;
        ensure!(!ids.is_empty(), "{words:?} does not run on {}", self.name());
        self.sh(&format!("kill -{} {}", signal as i32, planner::text::joined(ids, " "))).await.map(drop)
    }

    /// On a bare machine, keeps the static pod from starting, as if its image were missing.
    pub fn withhold(&self, pod: &str) -> Result<()> {
        self.write(&format!("{}/{pod}", kubelet::WITHHELD), "")
    }

    pub fn release(&self, pod: &str) -> Result<()> {
        Ok(fs::remove_file(self.path(&format!("{}/{pod}", kubelet::WITHHELD))?)?)
    }

    /// On a bare machine, leaves the static pods as they are, as if the kubelet were down.
    pub fn freeze_kubelet(&self) -> Result<()> {
        self.write(kubelet::FROZEN, "")
    }

    pub fn thaw_kubelet(&self) -> Result<()> {
        Ok(fs::remove_file(self.path(kubelet::FROZEN)?)?)
    }

    /// Silently drops all traffic with other machines, until [`Self::reconnect`].
    pub async fn cut_off(&self) -> Result<()> {
        self.sh("iptables -I INPUT -i eth0 -j DROP; iptables -I OUTPUT -o eth0 -j DROP").await.map(drop)
    }

    pub async fn reconnect(&self) -> Result<()> {
        self.sh("iptables -D INPUT -i eth0 -j DROP; iptables -D OUTPUT -o eth0 -j DROP").await.map(drop)
    }

    /// Silently drops the traffic with just these machines, until [`Self::rejoin`].
    pub async fn part_from(&self, others: &[Machine]) -> Result<()> {
        self.drop_traffic("-I", others).await
    }

    pub async fn rejoin(&self, others: &[Machine]) -> Result<()> {
        self.drop_traffic("-D", others).await
    }

    async fn drop_traffic(&self, change: &str, others: &[Machine]) -> Result<()> {
        let them = planner::text::joined(others.iter().map(Machine::address), ",");
        let rules =
            format!("iptables {change} INPUT -s {them} -j DROP; iptables {change} OUTPUT -d {them} -j DROP");
        self.sh(&rules).await.map(drop)
    }

    /// As [`Self::destroy`], but no peer hears of it: their connections stay open, and get no answer.
    pub async fn destroy_silently(&self) -> Result<()> {
        self.sh("ip link set eth0 down").await?;
        self.destroy().await
    }

    /// A power cut and a new boot: `/run` is empty again.
    pub async fn reboot(&self) -> Result<()> {
        self.destroy().await?;
        self.power_on().await
    }

    /// Kills every process without warning. The disk stays, for [`Self::power_on`].
    pub async fn destroy(&self) -> Result<()> {
        let Some(init) = self.0.power_off() else { return Ok(()) };
        wait::until("the machine's processes to end", async || {
            // The last thread of the first process ends the others. Its main thread may be a zombie before that.
            let status = fs::read_to_string(format!("/proc/{init}/status")).unwrap_or_default();
            let has_ended = status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n");
            ensure!(status.is_empty() || has_ended, "process {init} is still there");
            Ok(())
        })
        .await
    }

    pub async fn power_on(&self) -> Result<()> {
        let running = match &self.0.body {
            Body::Bare(disk) => {
                let (power, init) = disk.boot(self.name(), self.0.host, self.logs()).await?;
                Running { init, _power: Some(power) }
            }
            Body::Kind(node) => Running { init: node.boot().await?, _power: None },
        };
        *self.0.running() = Some(running);
        Ok(())
    }

    fn init(&self) -> Result<u32> {
        self.0
            .running()
            .as_ref()
            .map(|running| running.init)
            .with_context(|| format!("{} is off", self.name()))
    }
}

impl Shared {
    fn running(&self) -> MutexGuard<'_, Option<Running>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn power_off(&self) -> Option<u32> {
        let running = self.running().take()?;
        match &self.body {
            Body::Bare(disk) => {
                for log in ["guardian.log", "retire.log"] {
                    let _ = fs::copy(disk.var_lib().join("etcd-handoff").join(log), self.logs.join(log));
                }
            }
            Body::Kind(node) => node.kill(running.init, &self.logs),
        }
        Some(running.init)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.power_off();
    }
}

/// The child of a process that has one, such as `unshare --fork`.
pub(crate) fn first_child(parent: u32) -> Result<u32> {
    let line = format!("\nPPid:\t{parent}\n");
    find_process(|_, status| status.contains(&line)).with_context(|| format!("process {parent} has no child"))
}

/// A process of this host, by its ID and the text of its `status` file.
pub(crate) fn find_process(matches: impl Fn(u32, &str) -> bool) -> Option<u32> {
    fs::read_dir("/proc").ok()?.flatten().find_map(|entry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        matches(id, &fs::read_to_string(entry.path().join("status")).ok()?).then_some(id)
    })
}
