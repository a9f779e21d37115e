//! `migrate --to`, and the commands that follow it with `--legacy`.

use anyhow::Result;
use lab::cluster::{Layout, Legacy};
use lab::network::Lab;
use lab::process::{self, Daemon};
use lab::scenario::Evidence;
use lab::workstation::{USER, Workstation};
use lab::{scratch, wait};

use super::{BINARY, node_names, plain_cluster, reboots_have_no_effect, said, server_of};
use crate::handoff::assert_says;
use crate::layouts::users_of;

#[tokio::test]
async fn external_etcd_goes_to_three_stacked_hosts_and_every_command_resumes() -> Result<()> {
    let lab = Lab::bare()?;
    let (legacy, worker) = plain_cluster(&lab, Layout::External(3)).await?;
    let old = [&legacy.control_planes[..], &legacy.etcd].concat();
    let desk = Workstation::reaching(old.iter().chain([&worker])).await?;
    let (new, to) = desk.prepared_hosts(&legacy, USER).await?;
    std::fs::remove_file(old[0].path("/etc/kubernetes/pki/etcd/ca.key")?)?;
    std::fs::remove_file(new[1].path(BINARY)?)?;
    legacy.balancer.add(&new[0]).await?;
    let users_noticed_nothing = users_of(&legacy).await?;
    let (at, mut printed) = (format!("--legacy {USER}@legacy-1"), String::new());

    let migrate = format!("migrate prod {at} {to} --endpoint {} --yes", legacy.endpoint);
    for point in ["endpoint-settings", "store-hosts"] {
        printed += &said(&desk.kill_after(point, &migrate).await?);
    }
    let evidence = Evidence::plant(&legacy).await?;
    printed += &said(&desk.kill_after("boot", &migrate).await?);
    assert_eq!(server_of(&worker, "kubelet.conf")?, format!("https://{}", legacy.endpoint));
    let log = scratch::logs()?.join("migrate.log");
    let mut running = Daemon::start(desk.command(&migrate)?, &log)?;
    let task = format!("add {}:6443 (new-2) as a backend of {}", new[1].address(), legacy.endpoint);
    let has_asked = async || {
        anyhow::ensure!(std::fs::read_to_string(&log)?.contains(&task), "not yet");
        Ok(())
    };
    running.until("it asks for a backend", has_asked).await?;
    assert!(running.is_running() && new[1].exists(BINARY));
    for host in &new[1..] {
        legacy.balancer.add(host).await?;
    }
    wait::until_true("migrate to end", async || Ok(!running.is_running())).await?;
    assert_says(&process::tail(&log, 1), &[&format!("Next step: `etcd-handoff switch {at}")]);
    printed += &std::fs::read_to_string(&log)?;

    assert_eq!(
        desk.run(&format!("decommission {at} --yes -o json")).await?.refusals(),
        ["handoff-incomplete"]
    );
    printed += &said(&desk.run(&format!("switch {at}")).await?.ok()?);
    printed += &said(&desk.kill_after("boot", &format!("finish {at}")).await?);
    printed += &said(&desk.run(&format!("finish {at}")).await?.ok()?);
    assert_eq!(legacy.member_names(&new[0]).await?, ["new-1", "new-2", "new-3"]);
    let next_step = async || {
        Ok::<_, anyhow::Error>(
            desk.run(&format!("status {at} -o json")).await?.ok()?.json()["nextStep"].to_string(),
        )
    };
    assert_says(&next_step().await?, &[&format!("`etcd-handoff decommission {at}")]);

    let decommission = format!("decommission {at} --yes");
    let too_early = desk.run(&format!("{decommission} --wipe -o json")).await?;
    assert!(too_early.refusals() == ["not-decommissioned"; 4], "{too_early}");
    for point in ["copy-snapshot", "switch-off"] {
        printed += &said(&desk.kill_after(point, &decommission).await?);
    }
    assert_says(&next_step().await?, &["decommission"]);
    printed += &said(&desk.run(&decommission).await?.ok()?);
    assert_says(&next_step().await?, &["none; the move is complete"]);
    assert_eq!(node_names(&legacy).await?, ["legacy-worker", "new-1", "new-2", "new-3"]);
    let files = desk.files()?;
    assert!(
        matches!(&files[..], [snapshot, _init] if snapshot.contains("/prod-snapshot-") && snapshot.ends_with(" 600")),
        "{files:?}"
    );
    clients::etcd::snapshot::verify(&desk.home().join(files[0].trim_end_matches(" 600")))?;

    reboots_have_no_effect(&legacy, &old).await?;
    for host in &old {
        desk.admit(host).await?;
    }
    printed += &said(&desk.run(&format!("{decommission} --wipe")).await?.ok()?);
    for host in &old {
        let left = host.sh("grep -rlE 'PRIVATE KEY|LS0tLS1CRUdJTiB(SU0E|FQyB)' /etc/kubernetes /var/lib/etcd-handoff || true; find /var/lib -name '*.db' -o -name '*.wal'").await?;
        assert_eq!(left, "", "on {}", host.name());
    }
    assert_eq!(desk.run(&format!("{decommission} --wipe -o json")).await?.json()["outcome"], "nothing-to-do");
    for word in ["Cluster API", "KubeadmControlPlane", "open-gate", "--cluster", "Machine", "generate"] {
        assert!(!printed.contains(word), "{word} is in:\n{printed}");
    }
    evidence.verify(&legacy).await?;
    users_noticed_nothing.await
}

async fn aborts_and_moves(lab: Lab) -> Result<()> {
    let legacy = Legacy::start(&lab, Layout::Stacked(1), Default::default()).await?;
    let desk = Workstation::reaching(&legacy.control_planes).await?;
    let (new, to) = desk.prepared_hosts(&legacy, "root").await?;
    for host in &new {
        legacy.balancer.add(host).await?;
    }
    let (old, writer) = (&legacy.control_planes[0], legacy.api_writer()?);
    let at = format!("--legacy root@{}", old.name());
    let migrate = format!("migrate prod {at} {to}");

    let on_a_terminal = desk.on_a_terminal(&migrate, "y\n").await?.ok()?;
    assert_says(&said(&on_a_terminal), &["Go on? [y/N]", "Ctrl-C does no harm", "The handoff holds"]);

    // Another cluster's `migrate` has set these hosts up, as far as they can tell.
    let journal = "/var/lib/etcd-handoff/boot.json";
    let own = new[0].read(journal)?;
    new[0].write(journal, own.replacen(r#""ca": ""#, r#""ca": "0"#, 1))?;
    assert_eq!(desk.run(&format!("{migrate} --yes -o json")).await?.refusals(), ["host-in-use"]);
    new[0].write(journal, own)?;

    let aborted = desk.run(&format!("abort {at}")).await?.ok()?;
    assert_says(&said(&aborted), &["Aborted", "Reset new-1, new-2, new-3"]);
    assert_eq!(legacy.member_names(old).await?, [old.name()]);
    for host in &new {
        assert!(!host.exists("/etc/kubernetes/pki/ca.key") && !host.exists("/etc/kubernetes/admin.conf"));
    }

    // The connection ends while kubeadm runs, and the host goes on by itself.
    let cut_off =
        Daemon::start(desk.command(&format!("{migrate} --yes"))?, &scratch::logs()?.join("cut-off.log"))?;
    wait::until_true("kubeadm to run", async || {
        Ok(!new[0].processes(&["kubeadm", "init", "--skip-token-print"])?.is_empty())
    })
    .await?;
    new[0].sh("pkill -f '^sshd: root'").await?;
    drop(cut_off);
    desk.run(&format!("{migrate} --yes")).await?.ok()?;

    let declined = desk.on_a_terminal(&format!("finish {at}"), "n\n").await?.exited(3)?;
    assert_says(&declined.stdout, &["no way back", "not-confirmed"]);
    desk.on_a_terminal(&format!("finish {at}"), "yes\n").await?.ok()?;

    // The host's part alone, which is the one command that is meant for a node.
    let refused = old.handoff(&["decommission", "--yes"]).await?;
    assert_eq!(refused.refusals(), ["host-needed"], "{refused}");
    legacy.api()?.delete(&clients::kube::Resource::new("v1", "nodes").named(old.name()), None).await?;
    old.handoff(&["decommission", "--yes"]).await?.ok()?;
    reboots_have_no_effect(&legacy, &legacy.control_planes).await?;
    desk.run(&format!("decommission --legacy root@new-1 --skip-host {} --yes", old.name())).await?.ok()?;
    assert_says(&desk.run("status --legacy root@new-2").await?.ok()?.stdout, &["none; the move is complete"]);
    assert_eq!(writer.stop()?.lost_at(&legacy.api()?).await?, [""; 0]);
    Ok(())
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn an_abort_resets_the_hosts_and_a_dropped_connection_harms_nothing() -> Result<()> {
    aborts_and_moves(Lab::bare()?).await
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn so_it_is_with_real_kubelets_and_systemd() -> Result<()> {
    aborts_and_moves(Lab::kind().await?).await
}
