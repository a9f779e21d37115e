//! Stops and starts this node's static pods, by moving their manifests.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::kubeadm::this_node::RETIRED_MANIFESTS;
use crate::kubeadm::{Component, MANIFESTS, StaticPod};
use crate::progress::Wait;
use crate::{files, network};

/// The API server is last: its manifest marks whether the work is done, also after a crash.
pub const SERVING: [Component; 4] = [
    Component::KubeVip,
    Component::KubeControllerManager,
    Component::KubeScheduler,
    Component::KubeApiserver,
];
/// The kubelet looks at its manifests at least every 20 s, and gives a pod 30 s to stop.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(90);

/// A directory for manifests that are out of service.
#[derive(Debug, Clone, Copy)]
pub struct Shelf(&'static str);

pub const RETIRED: Shelf = Shelf(RETIRED_MANIFESTS);
pub const ABORTED: Shelf = Shelf("/etc/kubernetes/manifests-aborted");

pub fn in_service(component: Component) -> Result<bool> {
    Ok(StaticPod::find(Path::new(MANIFESTS), component)?.is_some())
}

impl Shelf {
    pub fn path(self) -> &'static Path {
        Path::new(self.0)
    }

    pub fn holds(self, component: Component) -> Result<bool> {
        Ok(StaticPod::find(self.path(), component)?.is_some())
    }

    pub fn take(self, components: &[Component]) -> Result<()> {
        files::create_private_dir(self.path())?;
        move_all(components, Path::new(MANIFESTS), self.path())
    }

    pub fn put_back(self, components: &[Component]) -> Result<()> {
        move_all(components, self.path(), Path::new(MANIFESTS))
    }
}

fn move_all(components: &[Component], from: &Path, to: &Path) -> Result<()> {
    for component in components {
        for pod in StaticPod::all(from, *component)?.iter().rev() {
            let target = to.join(pod.path.file_name().unwrap_or_default());
            // A rename fails if either directory is a mount point.
            files::rename(&pod.path, &target).or_else(|_| {
                files::write_atomically(&target, files::read(&pod.path)?, 0o600)?;
                files::remove_if_present(&pod.path)
            })?;
        }
    }
    Ok(())
}

pub async fn wait_until_closed(address: SocketAddr, what: &str) -> Result<()> {
    let mut wait = Wait::up_to(STOP_TIMEOUT).polling_at_least_every(Duration::from_millis(100));
    while network::knock(address).await.is_ok() {
        wait.pause(format_args!("the kubelet to stop {what}, which still listens at {address}")).await?;
    }
    Ok(())
}

/// An API server that has stopped listening keeps its watches open until the kubelet kills it, 30 s
/// later. Once its etcd is gone they deliver nothing, and their clients cannot tell. A second SIGTERM
/// makes it exit, so that they resume elsewhere.
pub fn end_watches_of(api_server: SocketAddr) {
    let flag = format!("--advertise-address={}", api_server.ip());
    let network = |process: &Path| fs::read_link(process.join("ns/net")).ok();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let process = entry.path();
        let is_it = fs::read(process.join("comm")).is_ok_and(|name| name == b"kube-apiserver\n")
            && network(&process) == network(Path::new("/proc/self"))
            && fs::read_to_string(process.join("cmdline"))
                .is_ok_and(|line| line.split('\0').any(|word| word == flag));
        if is_it && let Ok(id) = entry.file_name().to_string_lossy().parse() {
            // If this fails, the kubelet still ends it.
            let _ = kill(Pid::from_raw(id), Signal::SIGTERM);
        }
    }
}
