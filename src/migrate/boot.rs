//! On a host of `migrate --to`: what cloud-init does on a Cluster API machine, and the way back from it.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clients::etcd::Endpoint;
use clients::kube::Resource;
use clients::kubeadm::init_config::{InitConfig, USUAL_PATHS};
use clients::kubeadm::{Component, KUBELET_KUBECONFIG, PKI};
use clients::{files, network, process, yaml};
use planner::handoff::model::Check;
use planner::hosts::{Boot, HostReason, NewHost};
use planner::refusal::Refused;
use planner::text;
use planner::version::Version;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::new_hosts::{self, Bootstrap, NewHosts};
use crate::handoff::cluster::api;
use crate::handoff::commands::abort;
use crate::handoff::commands::hook::Hook;
use crate::handoff::machine::state_file;
use crate::node::lock::Lock;
use crate::node::{STATE_DIRECTORY, manifests, systemd};
use crate::output::report::Report;

const CONFIG: &str = USUAL_PATHS[0];
const LOCK: &str = "boot";
/// For kubeadm, which may pull images, and for an earlier call that is still at work.
const LONG: Duration = Duration::from_secs(3600);
const BRIEF: Duration = Duration::from_secs(20);

/// What a host must suit.
#[derive(Serialize, Deserialize)]
pub struct Demands {
    kubernetes: Option<String>,
    etcd: Vec<Endpoint>,
}

/// `boot.json`. It marks this host as one that `migrate` has set up.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Journal {
    format: u32,
    /// The fingerprint of the cluster's CA.
    ca: String,
    cri_socket: Option<String>,
    private_files: Vec<PathBuf>,
    has_run_init: bool,
}

impl planner::stored_format::Stored for Journal {
    const FORMAT: u32 = 1;
}

impl Journal {
    fn path() -> PathBuf {
        Path::new(STATE_DIRECTORY).join("boot.json")
    }

    fn load() -> Result<Option<Self>> {
        state_file::read(&Self::path())
    }
}

impl Demands {
    pub fn of(bootstrap: &Bootstrap) -> Result<Self> {
        let config = InitConfig::parse(bootstrap.config.as_bytes())?;
        let Hook::Prekubeadm(hook) = Hook::parse(&bootstrap.hook)? else { anyhow::bail!("there is no hook") };
        let kubernetes = config.cluster()["kubernetesVersion"].as_str().map(Into::into);
        Ok(Self { kubernetes, etcd: Endpoint::parse_arguments(&hook.endpoints)? })
    }

    /// The address from which this host reaches a legacy member.
    async fn own_address(&self) -> Option<IpAddr> {
        for endpoint in &self.etcd {
            for address in network::resolve(&endpoint.host()).await.unwrap_or_default() {
                if network::knock((address, endpoint.port).into()).await.is_ok() {
                    return network::source_address(address);
                }
            }
        }
        None
    }
}

/// To the cluster with the CA `ca`, a host that was set up for another is like any node.
fn observe(ca: &str) -> Result<NewHost> {
    let journal = Journal::load()?.filter(|it| it.ca == ca && Path::new(PKI).join("ca.key").exists());
    let serves = manifests::in_service(Component::KubeApiserver)?;
    Ok(NewHost {
        name: network::host_name()?,
        intent: state_file::load()?.map(|state| state.intent),
        is_a_node: serves
            || manifests::in_service(Component::Etcd)?
            || Path::new(KUBELET_KUBECONFIG).exists(),
        serves,
        was_set_up_by_migrate: journal.is_some(),
        has_run_init: journal.is_some_and(|it| it.has_run_init),
    })
}

pub fn require_unused(ca: &str) -> Result<()> {
    Ok(observe(ca)?.boot().map(drop)?)
}

/// Refuses a host that could not boot. Gives its address.
pub async fn inspect(demands: &Demands) -> Result<IpAddr> {
    let name = network::host_name()?;
    let unprepared =
        |lack: String, fix: &str| HostReason::HostNotPrepared.refuse(format!("{name} {lack}"), fix);
    let wanted = demands.kubernetes.as_deref().unwrap_or_default();
    let install =
        format!("install kubeadm and the kubelet of Kubernetes {wanted} there, with a container runtime");
    for (program, arguments) in [("kubeadm", &["version", "--output=short"][..]), ("kubelet", &["--version"])]
    {
        let said = process::output_of(program, arguments, BRIEF).await;
        let said = said.map_err(|_| unprepared(format!("has no {program}"), &install))?;
        let [found, wanted] =
            [said.split_whitespace().last().unwrap_or_default(), wanted].map(str::parse::<Version>);
        if let (Ok(found), Ok(wanted)) = (found, wanted)
            && found.minor != wanted.minor
        {
            return Err(unprepared(format!("has {program} {found}"), &install).into());
        }
    }
    let cut_off = || {
        let fix = "open ports 2379 and 2380 in both directions between it and the etcd members";
        unprepared(format!("reaches no etcd member ({})", text::list(&demands.etcd)), fix)
    };
    Ok(demands.own_address().await.ok_or_else(cut_off)?)
}

/// Returns once this host holds its place.
pub async fn run(hosts: NewHosts, report: &Report) -> Result<()> {
    let _lock = Lock::take(LOCK, LONG).await?;
    let bootstrap = hosts.bootstrap.clone().context("the config for the new hosts is gone")?;
    let step = observe(&hosts.ca)?.boot()?;
    if step == Boot::StartOver {
        leave(report).await?;
    }
    if matches!(step, Boot::StartOver | Boot::Begin) {
        let address = inspect(&Demands::of(&bootstrap)?).await?;
        new_hosts::save(Some(&hosts.clone().without_keys()))?;
        init(&bootstrap, address, hosts.ca, report).await?;
    }
    if step != Boot::Done {
        Hook::parse(&["etcd-handoff", "postkubeadm", "--hold"].map(Into::into))?.run(report).await?;
    }
    label(&bootstrap).await
}

async fn init(bootstrap: &Bootstrap, address: IpAddr, ca: String, report: &Report) -> Result<()> {
    let private = bootstrap.files.iter().filter(|file| file.mode & 0o044 == 0);
    let config = config_at(address, &bootstrap.config)?;
    let mut journal = Journal {
        format: 1,
        ca,
        cri_socket: config.init()["nodeRegistration"]["criSocket"].as_str().map(Into::into),
        private_files: private.map(|it| it.path.clone()).collect(),
        has_run_init: false,
    };
    state_file::write(&Journal::path(), &journal)?;
    let write = |path: &Path, content: &[u8], mode| {
        std::fs::create_dir_all(files::parent(path))?;
        files::write_atomically(path, content, mode)
    };
    for file in &bootstrap.files {
        write(&file.path, &BASE64_STANDARD.decode(&file.base64)?, file.mode)?;
    }
    write(CONFIG.as_ref(), yaml::join(&config.documents).as_bytes(), 0o600)?;
    for command in &bootstrap.commands {
        process::output_of("sh", &["-c", command], LONG).await?;
    }
    Hook::parse(&bootstrap.hook)?.run(report).await?;

    // kubeadm only starts it, and RPM packages leave it disabled.
    if systemd::is_init() {
        systemd::systemctl(&["enable", "kubelet"]).await?;
    }
    tracing::info!("running kubeadm init");
    kubeadm(&["init", "--skip-token-print", "--config", CONFIG]).await?;
    journal.has_run_init = true;
    state_file::write(&Journal::path(), &journal)
}

/// kubeadm and the kubelet would take the address on the default route, which may be on another network than etcd.
fn config_at(address: IpAddr, config: &str) -> Result<InitConfig> {
    let mut config = InitConfig::parse(config.as_bytes())?;
    let mut flags = clients::kubeadm::flags::owned(config.kubelet_args());
    if network::default_route_address() != Some(address) && flags.iter().all(|(name, _)| name != "node-ip") {
        flags.push(("node-ip".into(), address.to_string()));
    }
    config.init_mut()["localAPIEndpoint"]["advertiseAddress"] = json!(address);
    super::init_fields::set_kubelet_flags(&mut config, flags);
    Ok(config)
}

async fn kubeadm(arguments: &[&str]) -> Result<()> {
    let output = process::run("kubeadm", arguments, LONG).await?;
    let errors = String::from_utf8_lossy(&output.stderr);
    let last = Vec::from_iter(errors.lines().filter(|line| !line.contains("stack trace")).rev().take(8));
    ensure!(
        output.status.success(),
        "`kubeadm {}` failed:\n  {}",
        arguments[0],
        text::joined(last.iter().rev(), "\n  ")
    );
    Ok(())
}

async fn label(bootstrap: &Bootstrap) -> Result<()> {
    let Some(state) = state_file::load()?.filter(|_| !bootstrap.labels.is_empty()) else { return Ok(()) };
    let api = api::first_ready_at(&[state.node.api_server()], &state.kubeadm.pki, BRIEF).await?;
    let patch = json!({"metadata": {"labels": bootstrap.labels}});
    api.patch(&Resource::new("v1", "nodes").named(&state.node.name), &patch).await.map(drop)
}

/// After an abort, makes this host as it was. Returns whether `migrate` had set it up.
pub async fn reset(ca: &str, report: &Report) -> Result<bool> {
    let _lock = Lock::take(LOCK, LONG).await?;
    let host = observe(ca)?;
    let is_due = host.was_set_up_by_migrate && host.boot().is_ok_and(|step| step != Boot::Done);
    if is_due {
        leave(report).await?;
        new_hosts::save(None)?;
    }
    Ok(is_due)
}

/// Leaves etcd, and removes what kubeadm and `init` have written.
async fn leave(report: &Report) -> Result<()> {
    if let Some(state) = state_file::load()?.filter(|state| !state.intent.has_ended()) {
        let machine = Some(state.node.name.clone()).filter(|_| state.is_one_of_several());
        let options = abort::Options { machine, ..abort::Options::default() };
        match abort::run(options, None, report).await {
            // It has no place to leave, so this only tidies up here.
            Err(error) if Refused::is_only(&error, Check::NoSuchMachine) => {
                abort::run(abort::Options::default(), Some(state.attempt), report).await?
            }
            outcome => outcome?,
        };
    }
    let journal = Journal::load()?.unwrap_or_default();
    let socket = journal.cri_socket.iter().flat_map(|socket| ["--cri-socket", socket]);
    // The other phases would touch etcd.
    kubeadm(&Vec::from_iter(["reset", "phase", "cleanup-node"].into_iter().chain(socket))).await?;
    for path in journal.private_files {
        files::remove_if_present(&path)?;
    }
    [CONFIG.into(), Journal::path()].iter().try_for_each(|path: &PathBuf| files::remove_if_present(path))
}
