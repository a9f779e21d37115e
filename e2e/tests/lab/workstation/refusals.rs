//! What stands in the way is named before anything changes.

use anyhow::Result;
use lab::cluster::Layout;
use lab::machine::Machine;
use lab::network::Lab;
use lab::workstation::{USER, Workstation};

use super::{BINARY, plain_cluster, said};
use crate::handoff::assert_says;

async fn state_of(machines: &[&Machine]) -> Result<String> {
    let mut state = String::new();
    for machine in machines {
        let all = "/etc/kubernetes /var/lib/etcd-handoff /usr/local/bin/etcd-handoff";
        state += &machine.sh(&format!("find {all} -printf '%p %T@\\n' 2>/dev/null || true")).await?;
    }
    Ok(state)
}

#[tokio::test]
async fn a_host_that_cannot_be_used_is_named_and_nothing_changes() -> Result<()> {
    let lab = Lab::bare()?;
    let (legacy, worker) = plain_cluster(&lab, Layout::Stacked(1)).await?;
    let (old, endpoint) = (&legacy.control_planes[0], &legacy.endpoint);
    let desk = Workstation::reaching([old]).await?;
    let (new, to) = desk.prepared_hosts(&legacy, USER).await?;
    std::fs::remove_file(worker.path(BINARY)?)?;
    let all = [old, &worker, &new[0], &new[1], &new[2]];
    let before = state_of(&all).await?;
    let migrate = format!("migrate prod --legacy {USER}@legacy-1 {to}");
    let refuses = async |line: &str, words: &[&str]| {
        assert_says(&said(&desk.run(line).await?.exited(3)?), words);
        anyhow::Ok(())
    };

    refuses(&format!("{migrate} --yes"), &["(no-shared-endpoint)", "add --endpoint HOST:PORT"]).await?;
    let migrate = format!("{migrate} --endpoint {endpoint}");
    let approved = format!("{migrate} --yes");
    let unreachable = format!("(host-unreachable): cannot log in to {USER}@{}", worker.address());
    refuses(&approved, &[&unreachable, "Connection refused", "reaches legacy-worker"]).await?;
    desk.admit(&worker).await?;

    worker.write_with_mode("/etc/sudoers.d/lab", format!("{USER} ALL=(ALL) ALL\n"), 0o440)?;
    refuses(&approved, &["(no-root)", "a password is required"]).await?;
    worker.write_with_mode("/etc/sudoers.d/lab", format!("{USER} ALL=(ALL) NOPASSWD: ALL\n"), 0o440)?;

    worker.write_with_mode("/usr/local/bin/uname", "#!/bin/sh\necho riscv64\n", 0o755)?;
    refuses(&approved, &["(unusable-binary)", "is riscv64", "--binary"]).await?;
    worker.sh("rm /usr/local/bin/uname").await?;

    refuses(&approved.replace("new-3", "legacy-worker"), &["(host-in-use): legacy-worker is a node"]).await?;
    refuses(&approved.replace("new-3", "legacy-1"), &["(host-in-use)", "the legacy host legacy-1"]).await?;
    refuses(&approved.replace("new-3", "new-2"), &["(member-name)"]).await?;
    let own = format!("{}:6443", old.address());
    refuses(&approved.replace(endpoint, &own), &["(endpoint)", "is the control plane legacy-1 itself"])
        .await?;
    refuses(&approved.replace(":6443", ":6444"), &["(endpoint)", "does not answer", &own]).await?;
    refuses(&approved.replacen("legacy-1", "new-1", 1), &["(not-a-control-plane)"]).await?;

    refuses(&migrate, &["(not-confirmed)", "Point the kubelet at"]).await?;
    assert_says(&desk.on_a_terminal(&migrate, "\n").await?.exited(3)?.stdout, &["Go on?", "(not-confirmed)"]);
    assert_says(&desk.run(&format!("{approved} --dry-run")).await?.ok()?.stdout, &["Nothing was changed"]);
    for name in ["-oProxyCommand=id", "a;id", "$(id)"] {
        desk.run(&format!("status --legacy={name}")).await?.exited(2)?;
    }
    desk.forget_host_keys()?;
    refuses(&approved, &["(host-unreachable)", "Host key verification failed"]).await?;

    assert_eq!(state_of(&all).await?, before);
    assert_eq!(desk.files()?, ["init.yaml 644"]);
    Ok(())
}
