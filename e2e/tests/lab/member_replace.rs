//! `member replace` for kubeadm's static pod, on bare machines.

mod kind;
mod stateful_set;

use anyhow::{Context, Result, ensure};
use clients::etcd::{MemberId, hash};
use etcd_client::{AlarmAction, AlarmOptions, AlarmType};
use lab::cluster::{Layout, Legacy, Settings};
use lab::machine::Machine;
use lab::network::Lab;
use lab::process::{KILLED, Ran};
use lab::repair::keys;
use lab::{tools, wait};
use nix::sys::signal::Signal;
use serde_json::json;

const MANIFEST: &str = "/etc/kubernetes/manifests/etcd.yaml";

async fn replace(machine: &Machine, arguments: &[&str]) -> Result<Ran> {
    machine.handoff(&[&["member", "replace"], arguments].concat()).await
}

async fn id_of(legacy: &Legacy, machine: &Machine) -> Result<MemberId> {
    let view = legacy.etcd_cluster(&[])?.view().await?;
    Ok(view
        .members
        .iter()
        .find(|view| view.member.name == machine.name())
        .context("no such member")?
        .member
        .id)
}

/// Ruins the member's log, so that it exits at every start, and waits out the election.
async fn ruin(legacy: &Legacy, machine: &Machine) -> Result<()> {
    machine.signal(&["etcd"], Signal::SIGSTOP).await?;
    machine.sh("for log in /var/lib/etcd/member/wal/*.wal; do echo ruined >$log; done").await?;
    machine.signal(&["etcd"], Signal::SIGKILL).await?;
    wait::until("a leader among the others", async || {
        let view = legacy.etcd_cluster(&[])?.view().await?;
        ensure!(view.has_quorum && view.leader().is_some());
        Ok(())
    })
    .await
}

/// Every machine's member is a voter with the same data, and nothing of the replacement is left.
async fn assert_whole(legacy: &Legacy, replaced: &Machine, old: MemberId) -> Result<()> {
    let members = legacy.members(replaced).await?;
    assert_eq!(members.len(), legacy.etcd.len());
    assert!(members.iter().all(|member| !member.is_learner && member.id != old), "{members:?}");
    let voters =
        futures::future::try_join_all(legacy.etcd.iter().map(|machine| legacy.etcd_at(machine))).await?;
    assert!(hash::compare(&voters).await?.are_equal());
    assert!(!replaced.exists("/var/lib/etcd-handoff/replace.json"));
    assert!(!replaced.exists("/etc/kubernetes/manifests-replaced"));
    Ok(())
}

#[tokio::test]
async fn replaces_a_failed_member_under_writes_on_every_etcd_release() -> Result<()> {
    for etcd in [tools::ETCD_3_4, tools::ETCD, tools::ETCD_3_6, tools::ETCD_3_7] {
        let legacy =
            Legacy::start(&Lab::bare()?, Layout::EtcdOnly(3), Settings { etcd, ..Settings::default() })
                .await?;
        let machine = &legacy.etcd[1];
        keys::fill(&legacy.etcd_at(machine).await?, "/data", 2000, 1000).await?;
        let old = id_of(&legacy, machine).await?;
        ruin(&legacy, machine).await?;
        let others = [0, 2].map(|index| lab::cluster::etcd_endpoint(&legacy.etcd[index]));
        let writer = lab::writer::Writer::to_etcd(others.into(), legacy.etcd_credentials()?)?;

        let ran = replace(machine, &["etcd-2"]).await?.ok()?.json();
        let writes = writer.stop()?;
        assert_eq!(writes.failures(), [""; 0], "{etcd}");
        assert_eq!(writes.lost_in(&legacy.etcd_at(machine).await?).await?, [""; 0]);
        assert_whole(&legacy, machine, old).await?;
        assert_eq!(ran["newId"], json!(id_of(&legacy, machine).await?));
        let [aside, snapshot] =
            [&ran["dataSetAside"][0], &ran["snapshot"]["path"]].map(|path| path.as_str().unwrap_or("?"));
        assert!(machine.exists(&format!("{aside}/member/snap/db")));
        clients::etcd::snapshot::verify(&machine.path(snapshot)?)?;
    }
    Ok(())
}

#[tokio::test]
async fn a_rerun_goes_on_after_a_kill_at_each_crash_point() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(3)).await?;
    let view = legacy.etcd_cluster(&[])?.view().await?;
    let old = view.leader().context("no leader")?.member;
    let machine =
        &legacy.etcd[view.members.iter().position(|view| view.member.id == old).context("no leader")?];
    let points = "snapshot begin move-leader remove-member stop-pod set-data-aside add-learner start-pod promote verify";
    for point in points.split(' ') {
        let crash = format!("ETCD_HANDOFF_CRASH_AFTER={point}");
        machine
            .run(&["env", &crash, "etcd-handoff", "member", "replace", &old.to_string(), "--force"])
            .await?
            .exited(KILLED)?;
        if point == "set-data-aside" {
            machine.reboot().await?;
            assert_eq!(replace(machine, &["etcd-9"]).await?.exited(3)?.refusals(), ["other-replacement"]);
        }
    }
    replace(machine, &[machine.name()]).await?.ok()?;
    assert_whole(&legacy, machine, old).await
}

#[tokio::test]
async fn refuses_and_plans_without_changing_anything() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(3)).await?;
    let [first, second, third] = &legacy.etcd[..] else { unreachable!() };
    let (members, manifest) = (legacy.members(first).await?, first.read(MANIFEST)?);
    let refusals =
        async |arguments: &[&str]| anyhow::Ok(replace(first, arguments).await?.exited(3)?.refusals());

    assert_eq!(refusals(&["etcd-1"]).await?, ["member-healthy"]);
    assert_eq!(refusals(&["etcd-2", "--force"]).await?, ["wrong-place"]);
    assert_eq!(refusals(&["etcd"]).await?, ["unknown-member"]);
    let plan = replace(first, &["etcd-1", "--force", "--dry-run"]).await?.ok()?.json();
    assert!(plan["plan"].to_string().ends_with(r#""add-learner","start-pod","promote","verify"]"#), "{plan}");

    second.write(MANIFEST, second.read(MANIFEST)?.replace("--name=etcd-2", "--name=etcd-1"))?;
    wait::until("the twin", async || {
        ensure!(legacy.member_names(first).await?[1] == "etcd-1");
        Ok(())
    })
    .await?;
    assert_eq!(refusals(&["etcd-1", "--force"]).await?, ["ambiguous-member"]);

    let id = members[0].id.to_string();
    third.destroy().await?;
    assert_eq!(refusals(&[&id, "--force"]).await?, ["no-quorum"]);
    assert_eq!(legacy.members(first).await?.len(), 3);
    second.destroy().await?;
    assert_eq!(refusals(&[&id]).await?, ["no-quorum"]);
    assert_eq!(first.read(MANIFEST)?, manifest);
    assert!(!first.exists("/var/lib/etcd-handoff"));
    Ok(())
}

#[tokio::test]
async fn finishes_what_was_begun_by_hand_and_resumes_after_a_timeout() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(3)).await?;
    let (machine, helper) = (&legacy.etcd[2], legacy.etcd_at(&legacy.etcd[0]).await?);
    let old = id_of(&legacy, machine).await?;
    ruin(&legacy, machine).await?;
    wait::until("the removal", async || Ok(helper.remove(old).await?)).await?;

    machine.withhold("etcd")?;
    let stuck = replace(machine, &["etcd-3", "--timeout", "10s"]).await?.exited(1)?;
    assert!(
        stuck.stderr.contains("waiting for etcd-3 to start") && stuck.stderr.contains("again to resume"),
        "{stuck}"
    );
    keys::put(&helper, "written", "beside the learner").await?;

    // Someone tidies the learner away, so the rerun needs another.
    let learner =
        helper.members().await?.into_iter().find(|member| member.is_learner).context("no learner")?;
    helper.remove(learner.id).await?;
    machine.release("etcd")?;
    replace(machine, &["etcd-3"]).await?.ok()?;
    assert_whole(&legacy, machine, learner.id).await
}

#[tokio::test]
async fn a_member_with_silently_damaged_data_is_not_healthy() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(3)).await?;
    let machine = &legacy.etcd[0];
    let (old, etcd) = (id_of(&legacy, machine).await?, legacy.etcd_at(machine).await?);
    keys::put(&etcd, "key", "original").await?;
    machine.withhold("etcd")?;
    machine.signal(&["etcd"], Signal::SIGTERM).await?;
    wait::until("etcd to stop", async || {
        ensure!(machine.processes(&["etcd"])?.is_empty());
        Ok(())
    })
    .await?;
    machine.sh("sed -i s/original/damaged!/g /var/lib/etcd/member/snap/db").await?;
    // kubeadm's check at start would otherwise catch it.
    machine.write(
        MANIFEST,
        machine
            .read(MANIFEST)?
            .replace("orruptCheck=true", "orruptCheck=false")
            .replace("check=true", "check=false"),
    )?;
    machine.release("etcd")?;
    let entry = wait::until("etcd to serve", async || etcd.get("key").await?.context("no key")).await?;
    assert_eq!(entry.value(), b"damaged!");

    // Replacing the wrong member shows the damage, and does not block the right replacement.
    let refused = replace(&legacy.etcd[1], &["etcd-2", "--force"]).await?.exited(3)?;
    assert_eq!(refused.refusals(), ["survivors-differ"]);
    let wrong =
        replace(&legacy.etcd[1], &["etcd-2", "--force", "--skip-check=survivors-differ"]).await?.exited(1)?;
    assert_eq!(wrong.refusals(), ["data-mismatch"]);
    let ran = replace(machine, &["etcd-1"]).await?.ok()?;
    assert!(ran.stderr.contains("holds other data than the rest"), "{ran}");
    assert_whole(&legacy, machine, old).await
}

#[tokio::test]
async fn replacing_a_corrupt_member_lets_writes_in_again() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(3)).await?;
    let (machine, helper) = (&legacy.etcd[0], legacy.etcd_at(&legacy.etcd[1]).await?);
    let old = id_of(&legacy, machine).await?;
    let mut options = AlarmOptions::new();
    options.with_member(old.0);
    helper.client().alarm(AlarmAction::Activate, AlarmType::Corrupt, Some(options)).await?;
    assert!(keys::put(&helper, "key", "value").await.is_err());
    assert_eq!(replace(&legacy.etcd[1], &["etcd-2", "--force"]).await?.exited(3)?.refusals(), ["alarm"]);

    replace(machine, &["etcd-1"]).await?.ok()?;
    keys::put(&helper, "key", "value").await?;
    assert_whole(&legacy, machine, old).await
}

#[tokio::test]
async fn refuses_during_a_handoff() -> Result<()> {
    let legacy = Legacy::bare(Layout::External(3)).await?;
    let first = legacy.first_machine().await?;
    first.prekubeadm(&[]).await?.ok()?;
    let refused = replace(&legacy.etcd[0], &["etcd-1", "--force"]).await?.exited(3)?;
    assert_eq!(refused.refusals(), ["other-learner", "handoff-in-progress"]);
    Ok(())
}

#[tokio::test]
async fn the_first_node_that_founded_a_second_cluster_on_empty_data_rejoins() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(3)).await?;
    let (machine, helper) = (&legacy.etcd[0], &legacy.etcd[1]);
    let old = id_of(&legacy, machine).await?;
    machine.withhold("kube-apiserver")?;
    machine.signal(&["kube-apiserver"], Signal::SIGKILL).await?;
    // Once the leader reaches it, what happens is a matter of timing.
    let peers = "INPUT -p tcp --dport 2380 -j REJECT";
    machine.sh(&format!("iptables -I {peers}")).await?;
    machine.signal(&["etcd"], Signal::SIGSTOP).await?;
    machine.sh("rm -r /var/lib/etcd/member").await?;
    machine.signal(&["etcd"], Signal::SIGKILL).await?;
    wait::until("the second cluster", async || {
        ensure!(legacy.members(machine).await?.len() == 1);
        Ok(())
    })
    .await?;
    let api = legacy.api()?;
    wait::until("the endpoint", async || lab::loopback::is_ready(&api).await).await?;

    // Its manifest names no other member, and its own etcd claims to be healthy.
    let until_stopped =
        ["env", "ETCD_HANDOFF_CRASH_AFTER=stop-pod", "etcd-handoff", "member", "replace", machine.name()];
    machine.run(&until_stopped).await?.exited(KILLED)?;
    let aside = machine.read("/etc/kubernetes/manifests-replaced/etcd.yaml")?;
    assert!(
        aside.contains("--initial-cluster-state=existing"),
        "put back, it would found a cluster: {aside}"
    );
    machine.sh(&format!("iptables -D {peers}")).await?;
    replace(machine, &[machine.name()]).await?.ok()?;
    assert_eq!(legacy.members(machine).await?, legacy.members(helper).await?);
    assert_whole(&legacy, machine, old).await
}

#[tokio::test]
async fn on_a_control_plane_the_repair_commands_find_the_node_unless_told_otherwise() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let node = &legacy.control_planes[0];
    let run = async |line: &str| node.run(&format!("{line} -o json").split(' ').collect::<Vec<_>>()).await;
    let fails_with = async |line: &str, status, message: &str| {
        let ran = run(line).await?.exited(status)?;
        ensure!(ran.stderr.contains(message), "{ran}");
        Ok(())
    };
    keys::put(&legacy.etcd_at(node).await?, "/old/a", "1").await?;

    let prefix =
        "etcd-handoff prefix migrate --dry-run --old-registry-prefix /old --new-registry-prefix /new";
    for endpoints in
        [String::new(), " --endpoints localhost".into(), format!(" --endpoints {}", node.address())]
    {
        assert_eq!(run(&format!("{prefix}{endpoints}")).await?.ok()?.json()["keys"]["found"], 1);
    }
    fails_with(&format!("{prefix} --endpoints 127.0.0.1:9"), 1, "cannot reach etcd").await?;
    fails_with(&format!("{prefix} --endpoints http://localhost:2379"), 1, "cannot reach etcd").await?;
    fails_with(&format!("env ETCDCTL_ENDPOINTS=127.0.0.1:9 {prefix}"), 1, "cannot reach etcd").await?;

    let storage = "etcd-handoff storage migrate configmaps";
    let admin = "--kubeconfig /etc/kubernetes/admin.conf";
    let is_proven = async |flags: &str| {
        let ran = run(format!("{storage} {flags}").trim_end()).await?.ok()?;
        anyhow::Ok(ran.json()["resources"][0]["after"].is_object())
    };
    assert!(is_proven("").await? && is_proven("--etcd-endpoints 127.0.0.1").await?);
    assert!(is_proven(admin).await? && !is_proven("--no-etcd").await?);
    fails_with(&format!("{storage} --etcd-endpoints 127.0.0.1:9"), 1, "found no kubeconfig").await?;
    fails_with(&format!("env KUBECONFIG=/missing {storage}"), 1, "found no kubeconfig").await?;
    let elsewhere = node.read("/etc/kubernetes/admin.conf")?.replace(&legacy.endpoint, "127.0.0.1:9");
    node.write("/var/lib/elsewhere.conf", elsewhere)?;
    fails_with(
        &format!("{storage} --kubeconfig /var/lib/elsewhere.conf --expect-key a"),
        2,
        "--etcd-endpoints",
    )
    .await?;

    let member = "etcd-handoff member replace etcd-1 --statefulset default/etcd";
    fails_with(member, 3, "there is no StatefulSet default/etcd").await?;
    fails_with(&format!("{member} --endpoints 127.0.0.1:9"), 1, "found no kubeconfig").await
}
