//! A Docker engine in the lab's network, and in a PID namespace whose end takes every container with it.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::machine::{find_process, first_child};
use crate::network::{BRIDGE, GATEWAY};
use crate::process::{self, Daemon, Ran, SYSTEM_PATH, output_of};
use crate::tools::{self, cache, debian};

/// kind and Cluster API's Docker provider both expect this name.
pub const NETWORK: &str = "kind";
pub(super) const GUARD: &str = include_str!("guard-sysctls.sh");

/// Only one runs at a time, since the images are kept in the cache.
pub struct Engine {
    daemon: Daemon,
    programs: PathBuf,
    directory: TempDir,
    _lock: File,
}

impl Engine {
    pub(crate) async fn start(logs: &Path) -> Result<Self> {
        let programs = cache::once("docker", |directory| {
            // Debian 12's engine asks for capabilities that a host may lack; Debian 13's runc needs a newer libc.
            debian::unpack("trixie", &["docker.io", "docker-cli", "containerd"], directory)?;
            debian::unpack("bookworm", &["runc"], directory)
        })?;
        let (_lock, directory) = (cache::lock("engine")?, crate::scratch::directory()?);
        fs::write(directory.path().join("daemon.json"), "{}")?;

        let mut command = process::command("unshare");
        command.env("PATH", search_path(&programs));
        command.args(["--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]);
        // The shell stays, as the first process, to reap orphans.
        command.args(["sh", "-ec", r#"mount -t tmpfs run /run; "$@" & wait"#, "engine"]);
        command.args(["sh", "-c", GUARD, "guard", "dockerd", "--bridge=none", "--dns=127.0.0.1"]);
        command.arg(format!("--cgroup-parent=/{}", cgroup())).arg("--exec-opt=native.cgroupdriver=cgroupfs");
        command
            .arg("--host")
            .arg(host_in(directory.path()))
            .arg("--data-root")
            .arg(cache::root().join("engine"));
        command.arg("--config-file").arg(directory.path().join("daemon.json"));
        let mut daemon = Daemon::start(command, &logs.join("dockerd.log"))?;
        // It listens before it knows whether it can work, and only its log says why not.
        let answers = async || {
            let mut docker = process::command(programs.join("usr/bin/docker"));
            docker.arg("--host").arg(host_in(directory.path())).arg("version");
            process::run(docker).await?.ok()
        };
        daemon.until("dockerd answers", answers).await?;

        let engine = Self { daemon, programs, directory, _lock };
        engine.remove_containers()?;
        engine.docker(&["network", "prune", "--force"]).await?.ok()?;
        let (gateway, bridge) = (GATEWAY.to_string(), format!("com.docker.network.bridge.name={BRIDGE}"));
        // The lab gives out the lower half of the addresses, and Docker the upper.
        let addresses = ["--subnet=10.77.0.0/24", "--ip-range=10.77.0.128/25", "--gateway", &gateway];
        engine
            .docker(&[&["network", "create", NETWORK, "--opt", &bridge], &addresses[..]].concat())
            .await?
            .ok()?;
        Ok(engine)
    }

    /// The containers of a killed run have died with it, but their disks and cgroups remain.
    pub async fn clean_up_after_a_kill() -> Result<()> {
        let containers = fs::read_dir(cache::root().join("engine/containers"));
        if containers.is_ok_and(|mut containers| containers.next().is_some()) && !cache::is_locked("engine") {
            crate::network::enter_new_network()?;
            Self::start(&crate::scratch::logs()?).await?;
        }
        Ok(())
    }

    pub fn socket(&self) -> PathBuf {
        self.directory.path().join("docker.sock")
    }

    /// A command that finds this engine through `DOCKER_HOST`, and `docker` on its path.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = process::command(program);
        command.env("PATH", search_path(&self.programs)).env("HOME", self.directory.path());
        command.env("DOCKER_HOST", host_in(self.directory.path()));
        command
    }

    pub fn docker_command(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(self.programs.join("usr/bin/docker"));
        command.args(arguments);
        command
    }

    pub async fn docker(&self, arguments: &[&str]) -> Result<Ran> {
        process::run(self.docker_command(arguments)).await
    }

    /// Runs kind, with `input` for `--config -`.
    pub async fn kind(&self, arguments: &[&str], input: &str) -> Result<Ran> {
        let mut command = self.command(tools::kind()?);
        command.args(arguments);
        process::run_with_input(command, input.as_bytes()).await
    }

    pub async fn inspect(&self, object: &str, template: &str) -> Result<String> {
        Ok(self.docker(&["inspect", "--format", template, object]).await?.ok()?.stdout.trim().into())
    }

    /// A container's first process, as this host numbers it.
    pub(super) async fn init_of(&self, container: &str) -> Result<u32> {
        let inner = self.inspect(container, "{{.State.Pid}}").await?;
        let engine = first_child(self.daemon.pid())?;
        let namespace = fs::read_link(format!("/proc/{engine}/root/proc/{inner}/ns/pid"))?;
        let numbers = format!("\t{inner}\t1\nNSpgid");
        find_process(|id, status| {
            status.contains(&numbers)
                && fs::read_link(format!("/proc/{id}/ns/pid")).is_ok_and(|its| its == namespace)
        })
        .with_context(|| format!("{container} is not running"))
    }

    fn remove_containers(&self) -> Result<()> {
        for container in output_of(&mut self.docker_command(&["ps", "--all", "--quiet"]))?.lines() {
            output_of(&mut self.docker_command(&["rm", "--force", "--volumes", container]))?;
        }
        output_of(&mut self.docker_command(&["volume", "prune", "--all", "--force"]))?;
        remove_cgroups();
        Ok(())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let _ = self.remove_containers();
    }
}

/// Removes the lab's empty cgroups, which outlive containers that were killed with their engine.
fn remove_cgroups() {
    fn remove(group: &Path) {
        let children = fs::read_dir(group).into_iter().flatten().flatten();
        children.filter(|child| child.path().is_dir()).for_each(|child| remove(&child.path()));
        let _ = fs::remove_dir(group);
    }
    let root = Path::new("/sys/fs/cgroup");
    let controllers = fs::read_dir(root).into_iter().flatten().flatten().map(|entry| entry.path());
    controllers.chain([root.into()]).for_each(|hierarchy| remove(&hierarchy.join(cgroup())));
}

/// Named after the cache, since engines with different caches may run at once.
fn cgroup() -> String {
    format!("etcd-handoff-lab-{}", fs::metadata(cache::root()).map_or(0, |cache| cache.ino()))
}

fn host_in(directory: &Path) -> String {
    format!("unix://{}/docker.sock", directory.display())
}

fn search_path(programs: &Path) -> String {
    format!("{0}/usr/bin:{0}/usr/sbin:{SYSTEM_PATH}", programs.display())
}
