//! The hooks' contract with the machine that runs them.

use std::mem::discriminant;

use anyhow::Result;
use lab::cluster::{CONFIG, Layout, Legacy};
use lab::network::Lab;
use lab::scenario::{AsFound, Evidence, arm_retirement};
use lab::tools;
use serde_json::Value;

use super::*;

/// Programs written against a sample of the JSON output must find each of its fields, with its type.
fn assert_has_the_fields_of(sample: &str, output: &Value) -> Result<()> {
    fn compare(sample: &Value, output: &Value, path: &str) {
        match sample {
            // Which waits occur depends on timing.
            Value::Object(fields) if path != ".waits" => {
                fields
                    .iter()
                    .for_each(|(name, field)| compare(field, &output[name], &format!("{path}.{name}")));
            }
            Value::Array(items) if !items.is_empty() => compare(&items[0], &output[0], path),
            Value::Null => {}
            _ => assert_eq!(discriminant(sample), discriminant(output), "{path} is {output}"),
        }
    }
    let path = format!("{}/../tests/fixtures/format-1/{sample}", env!("CARGO_MANIFEST_DIR"));
    compare(&serde_json::from_slice(&std::fs::read(path)?)?, output, "");
    Ok(())
}

#[tokio::test]
async fn both_hooks_are_inert_on_a_joining_machine() -> Result<()> {
    let machine = Lab::bare()?.machine("joiner", tools::KUBERNETES).await?;
    let join = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: JoinConfiguration\n";
    for path in ["/run/kubeadm/kubeadm-join-config.yaml", "/etc/kubeadm.yml"] {
        machine.write(path, join)?;
        for hook in ["prekubeadm", "postkubeadm"] {
            // Nothing listens there, so a hook that used the network would fail.
            assert_eq!(
                machine.handoff(&[hook, "127.0.0.1:1"]).await?.ok()?.json()["outcome"],
                "nothing-to-do"
            );
        }
        assert_eq!(machine.read(path)?, join);
    }
    assert!(!machine.exists("/var/lib/etcd-handoff") && !machine.exists("/run/etcd-handoff"));
    Ok(())
}

#[tokio::test]
async fn bad_input_names_its_cause_blocks_kubeadm_and_changes_nothing() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(1)).await?;
    let first = legacy.first_machine().await?;
    let etcd = legacy.etcd_at(&legacy.etcd[0]).await?;
    let revision = etcd.current_revision().await?;

    first.handoff(&["prekubeadm", "--no-such-flag"]).await?.exited(2)?;
    assert_blocked(&first, "bad arguments").await?;
    assert_says(
        &first.handoff(&["prekubeadm", "10.1"]).await?.exited(2)?.stderr,
        &["\"10.1\" is not an etcd endpoint"],
    );

    first.write(CONFIG, &first.config)?;
    first.prekubeadm(&["--config", "/run/kubeadm/mistyped.yaml"]).await?.exited(1)?;
    assert_blocked(&first, "bad arguments").await?;

    let dead = first.handoff(&["prekubeadm", "127.0.0.1:1"]).await?.exited(1)?;
    assert_says(&dead.stderr, &["https://127.0.0.1:1", "Connection refused", "fix:"]);
    assert_blocked(&first, "cannot reach etcd").await?;
    assert_says(&first.postkubeadm(&[]).await?.exited(1)?.stderr, &["prekubeadm did not succeed"]);

    first.sh("mv /etc/kubernetes/pki/etcd/ca.key /run/ca.key").await?;
    assert_says(
        &first.prekubeadm(&[]).await?.exited(1)?.stderr,
        &["/etc/kubernetes/pki/etcd/ca.key", "No such file", "fix:"],
    );
    first.sh("mv /run/ca.key /etc/kubernetes/pki/etcd/ca.key").await?;

    first.write(CONFIG, format!("{}\n  bad: [", first.config))?;
    assert_says(&first.prekubeadm(&[]).await?.exited(1)?.stderr, &[CONFIG, "line ", "fix:"]);
    first.sh(&format!("rm {CONFIG}")).await?;
    assert_says(&first.prekubeadm(&[]).await?.exited(1)?.stderr, &[CONFIG, "--config"]);

    first.write(CONFIG, &first.config)?;
    let rehearsal = first.prekubeadm(&[NO_KUBERNETES, &["--dry-run"]].concat()).await?.ok()?.json();
    assert_eq!(rehearsal["plan"][4]["step"], "add-learner");
    assert_eq!(first.read(CONFIG)?, first.config);
    assert_eq!((etcd.current_revision().await?, etcd.members().await?.len()), (revision, 1));
    assert!(!first.exists("/var/lib/etcd-handoff") && !first.exists("/run/etcd-handoff/client.key"));
    Ok(())
}

/// Under the script's name and with its arguments, at Ignition's path, and each hook twice.
#[tokio::test]
async fn the_hooks_stand_in_for_the_script_and_can_run_twice() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, evidence, writer) =
        (&legacy.control_planes[0], Evidence::plant(&legacy).await?, legacy.api_writer()?);
    // The legacy address is a prefix of the new one, which the script took for the same member.
    let host = old.address().octets()[3] * 10 + 5;
    let machine = legacy.lab.machine_at("capi-1", legacy.settings.kubernetes, host).await?;
    let first = legacy.make_first(machine, legacy.settings.clone()).await?;
    first
        .sh(&format!(
            "mv {CONFIG} /etc/kubeadm.yml; ln -s \"$(command -v etcd-handoff)\" /run/etcd_migration.sh"
        ))
        .await?;
    let (pair, named) =
        (format!("name:legacy-1 ip:{}", old.address()), format!("legacy-1:{}", old.address()));

    first.sh(&format!("/run/etcd_migration.sh prekubeadm {pair}")).await?;
    let (edited, learner) = (first.read("/etc/kubeadm.yml")?, new_member(&legacy, &first).await?);
    first.sh(&format!("/run/etcd_migration.sh prekubeadm {named}")).await?;
    assert_eq!((first.read("/etc/kubeadm.yml")?, new_member(&legacy, &first).await?), (edited, learner));
    assert_eq!(first.read("/var/lib/etcd-handoff/kubeadm.original.yaml")?, first.config);

    first.sh("kubeadm init --config /etc/kubeadm.yml").await?;
    assert_eq!(first.prekubeadm(&[]).await?.ok()?.json()["outcome"], "nothing-to-do");
    first.sh("mv /etc/kubeadm.yml /run/kubeadm.yml").await?;
    assert_says(
        &first.sh(&format!("/run/etcd_migration.sh postkubeadm {named}")).await?,
        &["The handoff is complete"],
    );
    for hook in ["prekubeadm", "postkubeadm"] {
        assert_eq!(first.handoff(&[hook, &named]).await?.ok()?.json()["outcome"], "nothing-to-do");
    }

    assert_eq!(legacy.member_names(&first).await?, ["capi-1"]);
    assert_eq!(
        first.sh("grep -rl 'PRIVATE KEY' /run/etcd-handoff /var/lib/etcd-handoff/*.* || true").await?,
        ""
    );
    refused(first.handoff(&["abort"]).await?, &["too-late-to-abort"])?;
    old.handoff(&["retire"]).await?.ok()?;
    assert!(old.exists("/etc/kubernetes/manifests-retired/etcd.yaml") && old.exists("/var/lib/etcd/member"));
    refused(old.handoff(&["retire", "--undo"]).await?, &["member-removed"])?;
    assert_eq!(writer.stop()?.lost_at(&legacy.api_at(&first)?).await?, [""; 0]);
    evidence.verify(&legacy).await?;

    // As after `kubeadm reset`.
    first.sh("rm /etc/kubernetes/manifests/*").await?;
    first.write(CONFIG, &first.config)?;
    refused(first.prekubeadm(&[]).await?, &["handoff-complete"])?;
    assert_blocked(&first, "handoff-complete").await
}

#[tokio::test]
async fn an_endpoint_that_leads_elsewhere_holds_and_a_legacy_node_can_abort() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, as_found) = (&legacy.control_planes[0], AsFound::note(&legacy).await?);
    let alone = old.handoff(&["retire"]).await?;
    assert_has_the_fields_of("output-refused.json", &alone.json())?;
    refused(alone, &["last-api-server"])?;
    arm_retirement(&legacy).await?;
    let first = legacy.first_machine().await?;
    legacy.balancer.remove(&first).await?;
    assert_has_the_fields_of("output-prekubeadm.json", &first.prekubeadm(&[]).await?.ok()?.json())?;
    refused(first.handoff(&["finish"]).await?, &["no-handoff"])?;
    first.kubeadm_init().await?.ok()?;

    let said = refused(first.postkubeadm(&["--endpoint-timeout", "1s"]).await?, &["endpoint"])?;
    assert_says(
        &said,
        &[&format!("add the backend {}:6443", first.address()), "before you delete this machine"],
    );
    assert_eq!(phase(old).await?, "verified");
    assert_has_the_fields_of("output-status.json", &first.handoff(&["status"]).await?.ok()?.json())?;
    let booting = postkubeadm_as_in_cloud_init(&first, "--endpoint-timeout 1s").await?.ok()?;
    assert_eq!(booting.refusals(), ["endpoint"], "a voter's refusal is told, and does not fail cloud-init");

    // A virtual IP is tested after the legacy API servers have left, so they must come back.
    refused(
        first.handoff(&["finish", "--endpoint-kind", "vip", "--endpoint-timeout", "1s"]).await?,
        &["endpoint"],
    )?;
    assert_eq!(phase(old).await?, "verified");
    assert_says(&old.read("/var/lib/etcd-handoff/retire.log")?, &["stopped this node's control plane"]);

    old.handoff(&["abort"]).await?.ok()?;
    as_found.verify(&legacy).await?;
    aborted(&first).await?;
    postkubeadm_as_in_cloud_init(&first, "").await?.exited(1)?;
    assert_eq!(old.handoff(&["abort"]).await?.ok()?.json()["outcome"], "nothing-to-do");
    Ok(())
}
