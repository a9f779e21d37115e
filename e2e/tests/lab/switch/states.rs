//! The commands that lead from a hold to a switched handoff and back, and what must be so in each.

use anyhow::{Context, Result, ensure};
use clients::kube::Resource;
use lab::cluster::Legacy;
use lab::machine::Machine;
use lab::process::Ran;
use lab::{loopback, wait};

use crate::handoff::{assert_says, phase, refused};

pub const MANIFESTS: &str = "/etc/kubernetes/manifests";
pub const STOPPED: &str = "/etc/kubernetes/manifests-stopped";
const COMPONENTS: [&str; 3] = ["kube-apiserver", "kube-controller-manager", "kube-scheduler"];

pub async fn switch(legacy: &Legacy, on: &Machine) -> Result<Ran> {
    let ran = ended(on.handoff(&["switch"]).await?, "done", "switched")?;
    await_switched(legacy, on).await.map(|()| ran)
}

pub async fn undo(legacy: &Legacy, on: &Machine) -> Result<()> {
    ended(on.handoff(&["switch", "--undo"]).await?, "done", "verified")?;
    ensure_held(legacy, on).await
}

/// A switch that must fail, name `cause`, and leave the hold as it was.
pub async fn fail_to_switch(legacy: &Legacy, on: &Machine, cause: &[&str]) -> Result<()> {
    let (members, ran) = (legacy.member_names(on).await?, on.handoff(&["switch"]).await?);
    ensure!(ran.json()["phase"] == "verified", "{ran}");
    assert_says(&refused(ran, &["vital-signs"])?, cause);
    assert_eq!(legacy.member_names(on).await?, members);
    ensure_held(legacy, on).await?;
    ensure_no_probes(legacy).await
}

pub fn ended(ran: Ran, outcome: &str, phase: &str) -> Result<Ran> {
    let (json, due) = (ran.json(), format!("{outcome} in {phase}"));
    ensure!(json["outcome"] == outcome && json["phase"] == phase, "expected {due}: {ran}");
    ran.ok()
}

/// Processes take a moment to end, and leadership to come back.
pub async fn await_switched(legacy: &Legacy, witness: &Machine) -> Result<()> {
    wait::until("the handoff to be switched", async || ensure_switched(legacy, witness).await).await
}

pub async fn ensure_switched(legacy: &Legacy, witness: &Machine) -> Result<()> {
    ensure_phase(legacy, witness, "switched").await?;
    for machine in legacy.control_planes.iter().filter(|machine| machine.exists("/")) {
        for component in COMPONENTS {
            ensure!(machine.processes(&[component])?.is_empty(), "{component} runs on {}", machine.name());
        }
    }
    let leader = legacy.etcd_at(witness).await?.status().await?.leader;
    let members = legacy.members(witness).await?;
    let leader = &members.iter().find(|member| Some(member.id) == leader).context("there is no leader")?.name;
    ensure!(legacy.etcd.iter().any(|machine| machine.name() == leader), "{leader} leads");
    loopback::is_ready(&legacy.api()?).await
}

pub async fn ensure_held(legacy: &Legacy, witness: &Machine) -> Result<()> {
    ensure_phase(legacy, witness, "verified").await?;
    for machine in &legacy.control_planes {
        for component in COMPONENTS {
            let manifest = format!("{MANIFESTS}/{component}.yaml");
            ensure!(machine.exists(&manifest), "{} lacks {manifest}", machine.name());
        }
        loopback::is_ready(&legacy.api_at(machine)?).await?;
    }
    Ok(())
}

/// Waits for a hold or a switched handoff, where either is right. Tells whether it is switched.
pub async fn await_either(legacy: &Legacy, witness: &Machine) -> Result<bool> {
    wait::until("a hold or a switched handoff", async || {
        if phase(witness).await? == "switched" {
            ensure_switched(legacy, witness).await.map(|()| true)
        } else {
            ensure_held(legacy, witness).await.map(|()| false)
        }
    })
    .await
}

/// In both phases, every legacy member votes.
async fn ensure_phase(legacy: &Legacy, witness: &Machine, due: &str) -> Result<()> {
    let found = phase(witness).await?;
    ensure!(found == due, "the phase is {found}");
    let members = legacy.members(witness).await?;
    let votes = |machine: &Machine| members.iter().any(|it| it.name == machine.name() && !it.is_learner);
    ensure!(legacy.etcd.iter().all(votes), "a legacy member is missing from {members:?}");
    Ok(())
}

pub async fn ensure_no_probes(legacy: &Legacy) -> Result<()> {
    for (version, plural) in [("apps/v1", "replicasets"), ("v1", "pods"), ("v1", "events")] {
        for object in legacy.api()?.list(&Resource::new(version, plural).within("kube-system"), &[]).await? {
            ensure!(!object.to_string().contains("etcd-handoff-probe"), "among the {plural} is {object:#}");
        }
    }
    Ok(())
}

/// For a handoff to one machine.
pub async fn finish(legacy: &Legacy, only: &Machine, flags: &[&str]) -> Result<Ran> {
    let ran = ended(only.handoff(&[&["finish"], flags].concat()).await?, "done", "complete")?;
    assert_eq!(legacy.member_names(only).await?, [only.name()]);
    ensure_no_probes(legacy).await.map(|()| ran)
}
