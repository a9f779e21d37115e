//! The handoff on bare machines: real etcd, kubeadm and API servers, without containers.

mod alarms;
mod cancel;
mod checks;
mod config_files;
mod crash_points;
mod edits;
mod equality;
mod failure_cases;
mod final_abort;
mod going_back;
mod hooks;
mod large_stores;
mod live_members;
mod messages;
mod new_api_server;
mod odd_clusters;
mod retire;
mod second_handoff;
mod sign_in;
mod upgrade;

use anyhow::{Result, ensure};
use clients::etcd::{Connection, Member, MemberId};
use etcd_client::{AlarmAction, AlarmOptions, AlarmType};
use lab::cluster::{CONFIG, FirstMachine, Legacy};
use lab::machine::Machine;
use lab::process::{KILLED, Ran};
use lab::wait;
use nix::sys::signal::Signal;

/// For `Layout::EtcdOnly`, whose etcd holds no Kubernetes cluster.
pub(crate) const NO_KUBERNETES: &[&str] = &["--skip-check", "no-cluster"];

/// Goes before a command that a test suspends. nsenter would suspend itself along with a child of its own.
pub(crate) const IN_A_SHELL: &[&str] = &["sh", "-c", r#""$@"; exit $?"#, "sh"];

/// Runs the product with one variable set, such as a crash point.
pub(crate) async fn handoff_with(machine: &Machine, variable: &str, arguments: &[&str]) -> Result<Ran> {
    machine.run(&[&["env", variable, "etcd-handoff"], arguments, &["--output", "json"]].concat()).await
}

/// Runs `postkubeadm` as a template does, below a process of cloud-init's name.
pub(crate) async fn postkubeadm_as_in_cloud_init(machine: &Machine, flags: &str) -> Result<Ran> {
    let script =
        format!("#!/bin/sh\nsh -c 'etcd-handoff postkubeadm {flags} --output json || exit 1'\nexit $?\n");
    machine.write_with_mode("/var/lib/cloud-init", script, 0o755)?;
    machine.run(&["/var/lib/cloud-init"]).await
}

/// Runs a command that must die at this crash point.
pub(crate) async fn crash_after(machine: &Machine, point: &str, arguments: &[&str]) -> Result<()> {
    handoff_with(machine, &format!("ETCD_HANDOFF_CRASH_AFTER={point}"), arguments)
        .await?
        .exited(KILLED)
        .map(drop)
}

pub(crate) async fn api_serves(legacy: &Legacy, machine: &Machine) -> Result<()> {
    wait::until("the API server to serve", async || lab::loopback::is_ready(&legacy.api_at(machine)?).await)
        .await
}

pub(crate) async fn await_phase(machine: &Machine, wanted: &str) -> Result<()> {
    wait::until_true(wanted, async || Ok(phase(machine).await? == wanted)).await
}

pub(crate) async fn raise_alarm(etcd: &Connection, member: MemberId, kind: AlarmType) -> Result<()> {
    let mut raiser = AlarmOptions::new();
    raiser.with_member(member.0);
    Ok(etcd.client().alarm(AlarmAction::Activate, kind, Some(raiser)).await.map(drop)?)
}

/// Leaves no free block on the file system of `directory`, which must be a small one.
async fn fill(machine: &Machine, directory: &str) -> Result<()> {
    let filled = machine
        .run(&["dd", "if=/dev/zero", &format!("of={directory}/filler"), "bs=4k", "count=100000"])
        .await?;
    assert_says(&filled.stderr, &["No space left"]);
    Ok(())
}

async fn join_tokens(machine: &Machine) -> Result<Vec<String>> {
    let listed = machine.sh("kubeadm token list | tail -n +2 | cut -d . -f 1").await?;
    Ok(listed.lines().map(Into::into).collect())
}

/// The names of the steps that a run took.
pub(crate) fn steps(ran: &Ran) -> Vec<String> {
    clients::kube::items(&ran.json()["steps"])
        .iter()
        .filter_map(|step| step["step"].as_str().map(Into::into))
        .collect()
}

/// Fails unless the run refused with exactly these names, and gives all that it said.
pub(crate) fn refused(ran: Ran, names: &[&str]) -> Result<String> {
    let ran = ran.exited(3)?;
    let (mut found, mut expected) = (ran.refusals(), names.to_vec());
    found.sort();
    found.dedup();
    expected.sort();
    ensure!(found == expected, "expected the refusals {expected:?}: {ran}");
    Ok(ran.stderr)
}

#[track_caller]
pub(crate) fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is missing from:\n{text}");
    }
}

/// Real kubeadm must stop before it does anything, and say why.
pub(crate) async fn assert_blocked(first: &FirstMachine, because: &str) -> Result<()> {
    let init = first.run(&["kubeadm", "init", "--config", CONFIG, "--ignore-preflight-errors=all"]).await?;
    assert_says(&init.exited(1)?.stderr, &["etcd-handoff blocks kubeadm init", because]);
    Ok(())
}

async fn new_member(legacy: &Legacy, first: &FirstMachine) -> Result<Option<Member>> {
    let members = legacy.members(&legacy.etcd[0]).await?;
    Ok(members.into_iter().find(|member| member.peer_urls[0].contains(&format!("//{}:", first.address()))))
}

pub(crate) async fn promoted(legacy: &Legacy, first: &FirstMachine) -> Result<Member> {
    wait::until("the guardian to promote the learner", async || {
        new_member(legacy, first).await?.filter(|member| !member.is_learner).ok_or(anyhow::anyhow!("not yet"))
    })
    .await
}

/// Waits until the guardian has ended the attempt, and gives its reason.
pub(crate) async fn aborted(first: &FirstMachine) -> Result<String> {
    wait::until("the guardian to abort", async || {
        let state: serde_json::Value =
            serde_json::from_str(&first.read("/var/lib/etcd-handoff/state.json")?)?;
        ensure!(state["intent"] == "aborted", "the intent is {}", state["intent"]);
        Ok(state["abortReason"].to_string())
    })
    .await
}

/// Without systemd nothing starts it again, so a test alone decides what happens next.
pub(crate) async fn kill_guardian(machine: &Machine) -> Result<()> {
    machine.signal(&["etcd-handoff", "guardian"], Signal::SIGKILL).await
}

pub(crate) async fn start_guardian(machine: &Machine) -> Result<()> {
    machine.sh("setsid -f etcd-handoff guardian >>/var/lib/etcd-handoff/guardian.log 2>&1").await.map(drop)
}

/// The phase, as a node that takes no part sees it.
pub(crate) async fn phase(machine: &Machine) -> Result<serde_json::Value> {
    Ok(machine.handoff(&["status"]).await?.ok()?.json()["phase"].clone())
}
