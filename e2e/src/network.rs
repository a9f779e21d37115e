//! A private network with no route out, and the machines on it.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};

use crate::kind::{Engine, Node};
use crate::machine::{Machine, WeakMachine};
use crate::process::{self, output_of};
use crate::product;

pub const BRIDGE: &str = "lab0";
/// The test's own address, and every machine's default route.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);

/// Creating one moves the calling thread, for good, into a new network namespace. So use a
/// single-threaded runtime, as plain `#[tokio::test]` does. Labs on other threads are independent.
#[derive(Clone)]
pub struct Lab(Arc<Shared>);

struct Shared {
    engine: Option<Arc<Engine>>,
    /// The product that bare machines get.
    product: PathBuf,
    logs: PathBuf,
    next_host: AtomicU8,
    machines: Mutex<Vec<WeakMachine>>,
}

impl Lab {
    /// A lab whose machines are sets of namespaces with a stand-in for the kubelet.
    pub fn bare() -> Result<Self> {
        Self::bare_running(product::binary()?)
    }

    /// The same with another build of the product on its machines.
    pub fn bare_running(product: PathBuf) -> Result<Self> {
        enter_new_network()?;
        ip(&format!("link add {BRIDGE} address 02:00:0a:4d:00:01 type bridge"))?;
        ip(&format!("address add {GATEWAY}/24 dev {BRIDGE}"))?;
        ip(&format!("address add fd77::1/64 dev {BRIDGE} nodad"))?;
        ip(&format!("link set {BRIDGE} up"))?;
        Self::with(None, product)
    }

    /// A lab whose machines are kind nodes. It waits until no other such lab runs.
    pub async fn kind() -> Result<Self> {
        Self::kind_with(crate::tools::ETCD).await
    }

    /// The same with this version of etcd in the node image.
    pub async fn kind_with(etcd: &str) -> Result<Self> {
        enter_new_network()?;
        let engine = Engine::start(&crate::scratch::logs()?).await?;
        engine.prepare_images(etcd)?;
        Self::with(Some(Arc::new(engine)), product::binary()?)
    }

    fn with(engine: Option<Arc<Engine>>, product: PathBuf) -> Result<Self> {
        Ok(Self(Arc::new(Shared {
            engine,
            product,
            logs: crate::scratch::logs()?,
            next_host: AtomicU8::new(2),
            machines: Mutex::default(),
        })))
    }

    pub fn engine(&self) -> Result<&Arc<Engine>> {
        self.0.engine.as_ref().context("a bare lab has no Docker engine")
    }

    /// A container that kind or Cluster API made. Dropping the machine deletes it.
    pub async fn adopt(&self, container: &str) -> Result<Machine> {
        let (node, host) = Node::existing(self.engine()?.clone(), container).await?;
        Machine::node(self, container, host, node).await
    }

    /// A running machine with this version of kubeadm, at the next free address.
    pub async fn machine(&self, name: &str, kubernetes: &str) -> Result<Machine> {
        self.machine_at(name, kubernetes, self.next_host()).await
    }

    /// The same at 10.77.0.HOST. The lab gives out 2, 3 and so on by itself.
    pub async fn machine_at(&self, name: &str, kubernetes: &str, host: u8) -> Result<Machine> {
        let Some(engine) = &self.0.engine else { return Machine::bare(self, name, kubernetes, host).await };
        anyhow::ensure!(
            kubernetes == crate::tools::KUBERNETES,
            "the node image has no Kubernetes {kubernetes}"
        );
        Machine::node(self, name, host, Node::create(engine.clone(), name, host).await?).await
    }

    /// A bare machine in either kind of lab, for a server that needs no kubelet.
    pub async fn host(&self, name: &str, kubernetes: &str) -> Result<Machine> {
        Machine::bare(self, name, kubernetes, self.next_host()).await
    }

    /// Those that have booted and are not dropped, oldest first.
    pub fn machines(&self) -> Vec<Machine> {
        self.0
            .machines
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .iter()
            .filter_map(WeakMachine::upgrade)
            .collect()
    }

    pub(crate) fn remember(&self, machine: WeakMachine) {
        self.0.machines.lock().unwrap_or_else(PoisonError::into_inner).push(machine);
    }

    pub(crate) fn product(&self) -> &Path {
        &self.0.product
    }

    pub fn logs(&self) -> PathBuf {
        self.0.logs.clone()
    }

    /// The last byte of an address that no machine will be given.
    pub fn next_host(&self) -> u8 {
        self.0.next_host.fetch_add(1, Ordering::Relaxed)
    }
}

pub fn address(host: u8) -> Ipv4Addr {
    let [a, b, c, _] = GATEWAY.octets();
    Ipv4Addr::new(a, b, c, host)
}

pub(crate) fn enter_new_network() -> Result<()> {
    // Downloads borrow the main thread's network.
    anyhow::ensure!(nix::unistd::gettid() != nix::unistd::getpid(), "a lab cannot run on the main thread");
    unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace; the lab needs root")?;
    ip("link set lo up")
}

pub(crate) fn ip(arguments: &str) -> Result<()> {
    output_of(process::command("ip").args(arguments.split(' '))).map(drop)
}

/// Runs `work` on a thread of its own, on which it may make a lab. Logs go to `target/lab/NAME`.
pub fn isolated<T: Send>(name: &str, work: impl AsyncFnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread =
            std::thread::Builder::new().name(name.into()).stack_size(16 << 20).spawn_scoped(scope, || {
                tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work())
            })?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
