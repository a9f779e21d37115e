//! A machine made of namespaces: this host's programs, with its own network, processes and state.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::process::{self, Daemon};
use crate::tools::{self, cache};
use crate::{product, scratch};

/// What survives a reboot.
pub struct Disk(TempDir);

impl Disk {
    pub fn new(name: &str, kubernetes: &str, product: &Path) -> Result<Self> {
        let directory = scratch::directory()?;
        let disk = directory.path();
        for path in ["etc/kubernetes/manifests", "overlay", "var-lib/kubelet", "bin"] {
            fs::create_dir_all(disk.join(path))?;
        }
        fs::write(disk.join("etc/hosts"), format!("127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {name}\n"))?;
        fs::write(disk.join("etc/hostname"), name)?;
        // No resolver answers here, so a look-up fails at once and stays on the machine.
        fs::write(disk.join("etc/resolv.conf"), "nameserver 127.0.0.1\n")?;
        let kubernetes = tools::kubernetes(kubernetes)?;
        for program in ["kubeadm", "kubectl", "kubelet"] {
            symlink(kubernetes.join(program), disk.join("bin").join(program))?;
        }
        symlink(tools::etcdctl()?, disk.join("bin/etcdctl"))?;
        symlink(tools::etcdutl(tools::ETCD)?, disk.join("bin/etcdutl"))?;
        pin(product, &disk.join("bin/etcd-handoff"))?;
        pin(&product::built_with_the_lab("lab")?, &disk.join("init"))?;
        Ok(Self(directory))
    }

    /// Gives the process whose end is a power cut, and the ID of the machine's first process.
    pub async fn boot(&self, name: &str, host: u8, logs: &Path) -> Result<(Daemon, u32)> {
        let network = format!("/proc/{}/task/{}/ns/net", std::process::id(), nix::unistd::gettid());
        // The last boot's port may linger for a moment.
        let port = format!("h{host}-{:x}", fastrand::u32(..));
        let mut command = process::command("unshare");
        command.args(["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child"]);
        command.args(["sh", "-c", include_str!("boot.sh"), "boot", name, &host.to_string()]);
        command.arg(self.0.path()).arg(logs).args([network, port]).env(cache::CACHE_VARIABLE, cache::root());
        let mut power = Daemon::start(command, &logs.join("init.log"))?;
        let parent = power.pid();
        let booted = async || {
            let init = super::first_child(parent)?;
            ensure!(fs::read_to_string(format!("/proc/{init}/comm"))? == "init\n", "still booting");
            Ok(init)
        };
        let init = power.until("the machine has booted", booted).await?;
        Ok((power, init))
    }

    pub fn var_lib(&self) -> std::path::PathBuf {
        self.0.path().join("var-lib")
    }
}

/// Keeps this build of a binary, even if Cargo replaces it during the test.
fn pin(binary: &Path, at: &Path) -> Result<()> {
    fs::hard_link(binary, at)
        .or_else(|_| fs::copy(binary, at).map(drop))
        .with_context(|| format!("cannot copy {}", binary.display()))
}
