//! Stops and starts this node's static pods, by moving their manifests.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use clients::files;
use clients::kubeadm::this_node::{RECOVERING_MANIFESTS, REPLACED_MANIFESTS, RETIRED_MANIFESTS};
use clients::kubeadm::{Component, MANIFESTS, StaticPod};
use clients::process::Process;
use clients::progress::Wait;

use super::{api_server, drain, systemd};

/// The API server is last: its manifest marks whether the work is done, also after a crash.
pub const SERVING: [Component; 4] = [
    Component::KubeControllerManager,
    Component::KubeScheduler,
    Component::KubeVip,
    Component::KubeApiserver,
];
/// The kubelet rereads its manifests at least every 20 s, and gives a pod 30 s to stop.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(90);

/// A directory for manifests that are out of service.
#[derive(Debug, Clone, Copy)]
pub struct ManifestStash(&'static str);

pub const RETIRED: ManifestStash = ManifestStash(RETIRED_MANIFESTS);
pub const RECOVERING: ManifestStash = ManifestStash(RECOVERING_MANIFESTS);
/// Holds etcd's old manifest until its member is replaced.
pub const REPLACED: ManifestStash = ManifestStash(REPLACED_MANIFESTS);
pub const ABORTED: ManifestStash = ManifestStash("/etc/kubernetes/manifests-aborted");
/// A new machine's standbys, between the way back from a switch and the next switch.
pub const STOPPED: ManifestStash = ManifestStash("/etc/kubernetes/manifests-stopped");

pub fn in_service(component: Component) -> Result<bool> {
    Ok(StaticPod::find(Path::new(MANIFESTS), component)?.is_some())
}

impl ManifestStash {
    pub fn path(self) -> &'static Path {
        Path::new(self.0)
    }

    pub fn holds(self, component: Component) -> Result<bool> {
        Ok(StaticPod::find(self.path(), component)?.is_some())
    }

    /// Creates the directory in advance, since that takes a disk block, which an abort may not get.
    pub fn prepare(self) -> Result<()> {
        files::create_private_dir(self.path())
    }

    /// Removes the directory, unless the operator keeps anything in it.
    pub fn remove_if_empty(self) {
        let _ = std::fs::remove_dir(self.path());
    }

    pub fn take(self, components: &[Component]) -> Result<()> {
        self.prepare()?;
        move_all(components, Path::new(MANIFESTS), self.path())
    }

    pub fn move_to(self, other: Self, components: &[Component]) -> Result<()> {
        move_all(components, self.path(), other.path())
    }

    /// Calls `first`, then moves the manifests. [`api_server::is_listening`] tells when the kubelet acts on that.
    ///
    /// Nothing moves during the drain: a run that is stopped then leaves the node as it was, and a request
    /// that is under way when its virtual IP leaves would hang.
    pub async fn take_serving(
        self,
        api_server: SocketAddr,
        drains: bool,
        first: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (controllers, servers) = SERVING.split_at(2);
        let (first, stop) = (|| first().and_then(|()| self.take(controllers)), || self.take(servers));
        if drains {
            drain::before(api_server, first, stop).await?
        } else {
            first().and_then(|()| stop())?
        }
        if systemd::is_init() && drain::is_left_running(api_server).await {
            // Just after it starts, as at the end of `kubeadm init`, a kubelet can miss a manifest's removal for
            // good.
            tracing::warn!("the kubelet has not stopped the API server; restarting the kubelet");
            if let Err(error) = systemd::systemctl(&["try-restart", "kubelet"]).await {
                tracing::warn!("{error:#}");
            } else if drains {
                // Clients were admitted again meanwhile, and the new kubelet takes a moment to act.
                drain::before(api_server, || Ok(()), || Ok(())).await?;
            }
        }
        Ok(())
    }

    /// Waits for the stashed pods to end. If the kubelet were stopped first, they would keep running.
    pub(crate) async fn wait_until_stopped(self) -> Result<()> {
        let runs = |component: Component| Process::on_host_network(component.into()).next().is_some();
        let mut wait = Wait::up_to(STOP_TIMEOUT).polling_at_least_every(Duration::from_millis(100));
        for component in SERVING {
            while self.holds(component)? && runs(component) {
                wait.pause(format_args!("the kubelet to stop {component}")).await?;
            }
        }
        Ok(())
    }

    /// Whether any of [`SERVING`] is stashed, which is also true half-way through [`Self::take_serving`].
    pub fn holds_any_serving(self) -> Result<bool> {
        SERVING.into_iter().try_fold(false, |any, component| Ok(any || self.holds(component)?))
    }

    pub fn put_back_serving(self, api_server: SocketAddr) -> Result<()> {
        api_server::admit_clients(api_server);
        self.put_back(&SERVING)
    }

    /// Moves the manifests back. One that kubeadm has written since, as after a reset and a join, is newer and is
    /// kept.
    pub fn put_back(self, components: &[Component]) -> Result<()> {
        for component in components {
            for pod in StaticPod::all(self.path(), *component)? {
                if Path::new(MANIFESTS).join(pod.path.file_name().unwrap_or_default()).exists() {
                    files::remove_if_present(&pod.path)?;
                }
            }
        }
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

pub async fn wait_until_closed(
    address: SocketAddr,
    what: &str,
    is_open: impl AsyncFn(SocketAddr) -> bool,
) -> Result<()> {
    let mut wait = Wait::up_to(STOP_TIMEOUT).polling_at_least_every(Duration::from_millis(100));
    while is_open(address).await {
        wait.pause(format_args!("the kubelet to stop {what}, which still listens at {address}")).await?;
    }
    Ok(())
}
