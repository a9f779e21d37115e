//! Things that happen in the cluster while objects are rewritten.

use anyhow::{Context, Result};
use lab::repair::paused;
use lab::wait;
use serde_json::json;

use super::Cluster;

#[tokio::test]
async fn edits_deletions_an_expired_list_and_429s_lose_nothing() -> Result<()> {
    // Without the cache, a compaction expires the list at once.
    let flags =
        ["--watch-cache=false", "--enable-priority-and-fairness=false", "--max-mutating-requests-inflight=3"];
    let cluster = Cluster::start(&flags).await?;
    let widgets = cluster.old_widgets("widgets", 1100).await?;
    let (client, etcd) = (&cluster.server.client, cluster.etcd.connect(0).await?);
    let widget = |name| widgets.collection("v1").named(name);

    // Both names sort late in the first page.
    let command = cluster.command("widgets --concurrency 4 --output json")?;
    let ran = paused::at("rewrite", command, async || {
        client.patch(&widget("widget-401"), &json!({"spec": {"text": "edited"}})).await?;
        client.delete(&widget("widget-402"), None).await?;
        etcd.kv().compact(etcd.current_revision().await?, None).await?;
        Ok(())
    });
    let ran = ran.await?.ok()?;

    assert!(ran.stderr.contains("has expired"), "{ran}");
    let account = &ran.json()["resources"][0];
    assert_eq!((&account["rewritten"], &account["deletedMeanwhile"]), (&json!(1099), &json!(1)));
    assert_eq!(cluster.stored_as("widgets", "v1").await?, (1099, 1099));
    assert_eq!(client.get(&widget("widget-401")).await?.context("it is gone")?["spec"]["text"], "edited");
    let metrics = cluster.server.kubectl(&["get", "--raw", "/metrics"], "").await?.ok()?.stdout;
    assert!(metrics.lines().any(|line| line.contains(r#"code="429""#) && line.contains("widgets")));
    Ok(())
}

#[tokio::test]
async fn a_crd_that_changes_meanwhile_gets_another_pass() -> Result<()> {
    let cluster = Cluster::start(&[]).await?;
    for (plural, point, flags) in [("apples", "rewrite:40", "PROOF"), ("pears", "pass", "")] {
        let widgets = cluster.old_widgets(plural, 100).await?;
        let command = cluster.command(&format!("{plural} {flags} --output json"))?;
        let ran =
            paused::at(point, command, async || widgets.store_as("v2", &["v1alpha1", "v1", "v2"]).await)
                .await?
                .ok()?;
        assert_eq!(ran.json()["resources"][0]["passes"], 2, "{ran}");
        assert_eq!(cluster.stored_as(plural, "v2").await?, (100, 100));
        assert_eq!(widgets.stored_versions().await?, json!(["v2"]));
    }
    Ok(())
}

#[tokio::test]
async fn an_object_that_admission_rejects_is_named_and_keeps_its_version_listed() -> Result<()> {
    let cluster = Cluster::start(&[]).await?;
    let (apples, pears) = (cluster.old_widgets("apples", 30).await?, cluster.old_widgets("pears", 30).await?);
    let policy = "
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: frozen}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [example.com], apiVersions: ['*'], operations: [UPDATE], resources: [apples]}]
  validations: [{expression: object.spec.number != 7, message: seven is frozen}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: frozen}
spec: {policyName: frozen, validationActions: [Deny]}";
    cluster.server.kubectl(&["create", "-f", "-"], policy).await?.ok()?;
    let trial = ["label", "apples", "widget-7", "a=b", "--dry-run=server"];
    wait::until("the policy applies", async || cluster.server.kubectl(&trial, "").await?.exited(1)).await?;

    let ran = cluster.migrate("apples pears").await?.exited(1)?;
    assert!(ran.stderr.contains("apples/widget-7") && ran.stderr.contains("seven is frozen"), "{ran}");
    assert_eq!(cluster.stored_as("apples", "v1").await?, (29, 30));
    assert_eq!(apples.stored_versions().await?, json!(["v1alpha1", "v1"]));
    assert_eq!(pears.stored_versions().await?, json!(["v1"]));
    Ok(())
}

#[tokio::test]
async fn the_rate_limit_holds_and_an_api_server_restart_is_waited_out() -> Result<()> {
    let mut cluster = Cluster::start(&[]).await?;
    cluster.old_widgets("widgets", 60).await?;
    assert!(cluster.migrate("widgets --qps 30").await?.ok()?.took.as_secs() >= 2);

    cluster.old_widgets("pears", 100).await?;
    let command = cluster.command("pears")?;
    paused::at("rewrite:10", command, async || cluster.server.restart().await).await?.ok()?;
    assert_eq!(cluster.stored_as("pears", "v1").await?, (100, 100));
    Ok(())
}
