//! The rights of the Job from `generate job`, on a real API server, with a second Cluster in its namespace.

use anyhow::{Result, ensure};
use clients::kube::name_of;
use clients::yaml;
use lab::capi::ApiVersion;
use lab::capi::{Management, start_pod};
use lab::process::{Daemon, Ran};
use lab::wait;
use serde_json::{Value, json};

use super::clusters::healthy;
use super::operator::{CONTROL_PLANES, JOB, NAME};
use super::twins::Stage;
use crate::handoff::assert_says;

const FIRST: &str = "prod-control-plane-x7x7x";
/// The second Cluster's name begins like the first's. Each object of its Machine has this name.
const THEIRS: &str = "prod-eu-control-plane-b2b2b";
const THEIR_KINDS: [&str; 5] =
    ["secrets", "machines", "kubeadmconfigs.bootstrap", "devmachines.infrastructure", CONTROL_PLANES];

async fn as_the_job(management: &Management, arguments: &[&str], input: &str) -> Result<Ran> {
    let account = format!("--as=system:serviceaccount:default:{JOB}");
    management.kubectl(&[&[account.as_str()], arguments].concat(), input).await
}

async fn is_forbidden(management: &Management, arguments: &[&str], input: &Value) -> Result<()> {
    let ran = as_the_job(management, arguments, &input.to_string()).await?;
    ensure!(
        ran.status != 0 && ran.stderr.contains("Forbidden") && !ran.stderr.contains("resulted in error"),
        "{ran}"
    );
    Ok(())
}

/// Applies what `generate job` prints, but for the kinds that begin with `without`.
async fn start(management: &Management, flags: &[&str], without: &str) -> Result<Daemon> {
    management.kubectl(&["delete", "job", JOB, "--ignore-not-found"], "").await?.ok()?;
    let generate = [&["generate", "job", NAME, "--image=registry.example/job:1"], flags].concat();
    let mut objects = yaml::parse(management.handoff_in_words(&generate).await?.ok()?.stdout.as_bytes())?;
    objects.retain(|it| without.is_empty() || !it.kind().starts_with(without));
    management.kubectl(&["apply", "-f", "-"], &yaml::join(&objects)).await?.ok()?;
    start_pod(management, JOB).await
}

/// Gives its log.
async fn ends_with_its_rights(management: &Management, mut pod: Daemon) -> Result<String> {
    wait::until_true("the pod to end", async || Ok(!pod.is_running())).await?;
    for secret in ["prod-ca", FIRST] {
        is_forbidden(management, &["get", "secret", secret], &Value::Null).await?;
    }
    Ok(std::fs::read_to_string(pod.log())?)
}

/// An object of the first Cluster, as one that can be created under another name.
async fn copy(management: &Management, kind: &str, from: &str, name: &str, cluster: &str) -> Result<Value> {
    let mut object = management.get(kind, from).await?;
    let labels = json!({"cluster.x-k8s.io/cluster-name": cluster, "etcd-handoff/place": "2"});
    (object["metadata"], object["status"]) = (json!({"name": name, "labels": labels}), Value::Null);
    object.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    Ok(object)
}

async fn next_twin(stage: &Stage, placed: &[&str]) -> Result<String> {
    stage.report(placed, json!([])).await?;
    let twin = wait::until("a twin", async || {
        let machines = stage.clusters.management.list("machines").await?;
        let is_new = |name: &&str| *name != THEIRS && !placed.contains(name);
        machines
            .iter()
            .map(name_of)
            .find(is_new)
            .map(String::from)
            .ok_or_else(|| anyhow::anyhow!("there is none"))
    })
    .await?;
    stage.adopt(&twin).await.and(Ok(twin))
}

async fn it_waits_on_watches(management: &Management) -> Result<()> {
    let metrics = management.kubectl(&["get", "--raw=/metrics"], "").await?.ok()?.stdout;
    let open =
        metrics.lines().filter(|it| it.starts_with("apiserver_longrunning_requests") && it.ends_with(" 1"));
    assert_says(&open.collect::<String>(), &[r#"resource="clusters""#, r#"resource="machines""#]);
    Ok(())
}

async fn the_other_cluster_is_out_of_reach(management: &Management, twin: &str) -> Result<()> {
    let forbidden = async |arguments: &[&str]| is_forbidden(management, arguments, &Value::Null).await;
    for kind in THEIR_KINDS {
        let own = if kind == CONTROL_PLANES { "prod-control-plane" } else { twin };
        let theirs = copy(management, kind, own, THEIRS, "prod-eu").await?;
        management.client.create(&management.resource(kind), &theirs).await?;
        let (plural, group) = kind.split_once('.').unwrap_or((kind, ""));
        if kind != "machines" {
            forbidden(&["get", plural, THEIRS]).await?;
            forbidden(&["get", plural]).await?;
        }
        forbidden(&["delete", plural, THEIRS]).await?;
        forbidden(&["annotate", plural, THEIRS, "a=b"]).await?;
        for (name, cluster) in [("prod-eu-ca", NAME), ("prod-control-plane-c4c4c", "prod-eu")] {
            is_forbidden(management, &["create", "-f-"], &copy(management, kind, own, name, cluster).await?)
                .await?;
        }
        let group = if kind == "secrets" { String::new() } else { format!("{group}.cluster.x-k8s.io") };
        let rule = json!({"apiGroups": [group.trim_start_matches('.')], "resources": [plural], "verbs": ["get"], "resourceNames": [THEIRS]});
        forbidden(&["patch", "role", "prod-open-gate-grants", "-p", &json!({"rules": [rule]}).to_string()])
            .await?;
    }

    // Each of these would hand it another Cluster's Secret by way of its own objects.
    let mut machine = copy(management, "machines", twin, "prod-control-plane-c4c4c", NAME).await?;
    machine["spec"]["bootstrap"]["dataSecretName"] = json!(THEIRS);
    is_forbidden(management, &["create", "-f-"], &machine).await?;
    let file = json!({"path": "/tmp/key", "contentFrom": {"secret": {"name": THEIRS, "key": "value"}}});
    let with_file = json!({"spec": {"kubeadmConfigSpec": {"files": [file]}}}).to_string();
    forbidden(&["patch", "kubeadmcontrolplane", "prod-control-plane", "--type=merge", "-p", &with_file]).await
}

#[tokio::test]
async fn the_job_makes_twins_but_reaches_no_other_cluster_and_its_rights_end_with_it() -> Result<()> {
    let stage = Stage::new(ApiVersion::V1beta2).await?;
    let (clusters, management) = (&stage.clusters, &stage.clusters.management);
    let hook = format!("etcd-handoff prekubeadm --members 3 {}", stage.etcd.members[0].client_url);
    let spec = json!({"spec": {"replicas": 3, "kubeadmConfigSpec": {"preKubeadmCommands": [hook]}}});
    management.patch(CONTROL_PLANES, "prod-control-plane", &spec).await?;
    stage.create_first(FIRST).await?;
    let pod = start(management, &[], "").await?;
    let failed = next_twin(&stage, &[FIRST]).await?;
    assert_eq!(management.secret(&failed, "value").await?, management.secret(FIRST, "value").await?);
    assert!(clusters.is_protected(FIRST).await?);
    it_waits_on_watches(management).await?;
    the_other_cluster_is_out_of_reach(management, &failed).await?;
    let owners = ["get", "rolebindings", "--output=jsonpath={.items[*].metadata.ownerReferences[0].kind}"];
    assert_eq!(management.kubectl(&owners, "").await?.ok()?.stdout, "Job Job");

    let retry = json!({"metadata": {"annotations": {"etcd-handoff/request": format!("retry:{failed}")}}});
    management.patch("clusters", NAME, &retry).await?;
    // Without its Machine, it is a half-made twin of an earlier attempt.
    let earlier = json!({"metadata": {"labels": {"etcd-handoff/attempt": "0"}}});
    management.patch("kubeadmconfigs.bootstrap", &failed, &earlier).await?;
    clusters.tear_down(&failed).await?;
    let second = next_twin(&stage, &[FIRST]).await?;
    for kind in ["kubeadmconfigs.bootstrap", "devmachines.infrastructure"] {
        assert!(management.get(kind, &failed).await.is_err(), "{kind} was not discarded");
    }
    let third = next_twin(&stage, &[FIRST, &second]).await?;
    stage.complete([FIRST, &second, &third]).await?;
    for name in [FIRST, &second, &third] {
        clusters.set_machine_status(name, healthy()).await?;
    }
    assert_says(&ends_with_its_rights(management, pod).await?, &["The control plane is at full size"]);
    Ok(())
}

#[tokio::test]
async fn a_job_without_its_policy_gives_up_its_rights_unless_the_whole_namespace_was_asked_for() -> Result<()>
{
    let stage = Stage::new(ApiVersion::V1beta2).await?;
    let management = &stage.clusters.management;
    let hook = json!({"preKubeadmCommands": ["etcd-handoff prekubeadm --members 1 127.0.0.1:1"]});
    management
        .patch(CONTROL_PLANES, "prod-control-plane", &json!({"spec": {"kubeadmConfigSpec": hook}}))
        .await?;
    stage.create_first(FIRST).await?;
    let pod = start(management, &[], "ValidatingAdmissionPolicy").await?;
    assert_says(
        &ends_with_its_rights(management, pod).await?,
        &["refused (policy-missing)", "--whole-namespace"],
    );
    assert!(!stage.clusters.is_protected(FIRST).await?);

    let _pod = start(management, &["--whole-namespace"], "").await?;
    wait::until_true("the Machine to be protected", async || stage.clusters.is_protected(FIRST).await).await
}
