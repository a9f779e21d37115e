//! The kubeadm program on this node.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::memfd::{MFdFlags, memfd_create};
use planner::version::Version;
use tokio::process::Command;
use tokio::sync::OnceCell;

use crate::process::{self, Namespace, Process};

pub(super) const TIMEOUT: Duration = Duration::from_secs(20);
/// kubeadm's preflight pulls the images.
const PREFLIGHT_TIMEOUT: Duration = Duration::from_secs(1800);

/// Whether a `kubeadm init` runs on this machine. One in a container has another mount namespace.
pub fn init_is_running() -> bool {
    Process::all_named("kubeadm").any(|it| it.has_word("init") && it.shares_our(Namespace::Mounts))
}

/// The tag of the etcd image that this kubeadm uses for a Kubernetes version, by default its own.
pub async fn default_etcd_tag(kubernetes: Option<Version>) -> Result<String> {
    // Without an exact version, kubeadm would ask the internet for one.
    let kubernetes = match kubernetes {
        Some(version) => version,
        None => version().await?,
    };
    let images =
        run(&["config", "images", "list", "--kubernetes-version", &format!("v{kubernetes}")]).await?;
    let tag = images.lines().find_map(|image| image.split_once("/etcd:")).map(|(_, tag)| tag.to_owned());
    tag.context("`kubeadm config images list` names no etcd image")
}

/// How much [`preflight`] asks of kubeadm.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Validate the config.
    Config,
    /// Validate the config, and run the preflight checks of this machine.
    Machine,
    /// Do both, and pull the images, as `kubeadm init` is about to.
    Images,
}

/// An error that kubeadm has printed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PrintedError {
    /// The preflight check that failed, if the error comes from one.
    pub check: Option<String>,
    pub text: String,
}

impl std::fmt::Display for PrintedError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.check.iter().try_for_each(|check| write!(f, "{check}: "))?;
        f.write_str(&self.text)
    }
}

pub async fn version() -> Result<Version> {
    static VERSION: OnceCell<Version> = OnceCell::const_new();
    VERSION.get_or_try_init(async || Ok(run(&["version", "-o", "short"]).await?.parse()?)).await.copied()
}

/// Why `kubeadm init` would stop before it changes anything. It is an error if kubeadm cannot be asked.
pub async fn preflight(config: &str, depth: Depth) -> Result<Vec<PrintedError>> {
    // The config goes into a file in memory, since it may hold a token.
    let mut file = std::fs::File::from(memfd_create("kubeadm.yaml", MFdFlags::empty())?);
    file.write_all(config.as_bytes())?;
    let flag = format!("--config=/proc/self/fd/{}", file.as_raw_fd());
    let (arguments, timeout) = match depth {
        Depth::Config => (vec!["config", "images", "list", &flag], TIMEOUT),
        Depth::Machine => (vec!["init", "phase", "preflight", "--dry-run", &flag], PREFLIGHT_TIMEOUT),
        Depth::Images => (vec!["init", "phase", "preflight", &flag], PREFLIGHT_TIMEOUT),
    };
    let output = process::run(&program(), &arguments, timeout).await?;
    if output.status.success() {
        return Ok(Vec::new());
    }
    let said = without_tokens(&String::from_utf8_lossy(&output.stderr));
    let errors = errors_in(&said);
    let last = said.lines().rfind(|line| !line.starts_with("To see the stack")).unwrap_or("it failed");
    Ok(if errors.is_empty() { vec![PrintedError { check: None, text: last.into() }] } else { errors })
}

/// The preflight checks that failed, or else the error with which kubeadm ended.
pub fn errors_in(output: &str) -> Vec<PrintedError> {
    let failed = output.lines().filter_map(|line| line.trim().strip_prefix("[ERROR ")?.split_once("]: "));
    let failed: Vec<_> =
        failed.map(|(check, text)| PrintedError { check: Some(check.into()), text: text.into() }).collect();
    let last = output.lines().rfind(|line| line.starts_with("error")).filter(|_| failed.is_empty());
    let last = last.map(|line| PrintedError { check: None, text: line.trim_start_matches("error: ").into() });
    failed.into_iter().chain(last).collect()
}

/// kubeadm quotes a bootstrap token in some of its errors.
pub fn without_tokens(text: &str) -> String {
    let token = regex_lite::Regex::new(r"\b[a-z0-9]{6}\.[a-z0-9]{16}\b").expect("it is valid");
    token.replace_all(text, "TOKEN").into()
}

async fn run(arguments: &[&str]) -> Result<String> {
    process::output_of(&program(), arguments, TIMEOUT).await
}

pub(super) fn command() -> Command {
    Command::new(program())
}

fn program() -> String {
    let is_on_the_path = process::path().iter().any(|directory| directory.join("kubeadm").exists());
    let elsewhere = process::OFF_THE_PATH.map(|directory| format!("{directory}/kubeadm"));
    elsewhere.into_iter().find(|it| !is_on_the_path && Path::new(it).exists()).unwrap_or("kubeadm".into())
}
