//! `member replace` under a real kubelet and a real StatefulSet controller, and the three Jobs.

mod seed;

use anyhow::Result;
use clients::etcd::hash;
use clients::kube::{self, Resource};
use lab::cluster::{Layout, Legacy, Settings};
use lab::network::Lab;
use lab::process::KILLED;
use lab::repair::keys;
use lab::repair::objects::Widgets;
use lab::wait;
use lab::writer::Writer;
use seed::Seed;
use serde_json::json;

const CLUSTER_DEFINITION: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: clusters.kubermatic.k8c.io}
spec:
  group: kubermatic.k8c.io
  scope: Cluster
  names: {plural: clusters, kind: Cluster}
  versions:
    - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}";

/// As etcd-launcher does: with no data in a running cluster, it replaces its own member by a voter.
const LAUNCHER: &str = concat!(
    r#"export ETCDCTL_ENDPOINTS=https://etcd-2.etcd.cluster-xyz.svc.cluster.local:2379; "#,
    r#"if [ -e /backup/$POD_NAME ] && [ ! -d /var/run/etcd/pod_$POD_NAME ]; then INITIAL_STATE=existing; "#,
    r#"etcdctl member list | while IFS=', ' read -r id _ name _; do [ "$name" != $POD_NAME ] || etcdctl member remove $id; done; "#,
    r#"until etcdctl member add $POD_NAME --peer-urls=`peer $POD_NAME`; do :; done; fi; : >/backup/$POD_NAME"#,
);

/// Runs `replacement` of etcd-0 under writes, and checks all that must hold afterwards.
async fn replacing_etcd_0(seed: &Seed, replacement: impl AsyncFnOnce() -> Result<()>) -> Result<()> {
    let claim = async |name| {
        anyhow::Ok(kube::uid_of(&seed.get("v1", "persistentvolumeclaims", name).await?).to_owned())
    };
    let untouched = async || {
        let set = seed.stateful_set().await?;
        let pods = (seed.incarnation("etcd-1").await?, seed.incarnation("etcd-2").await?);
        anyhow::Ok((
            set["spec"].clone(),
            set["metadata"]["annotations"].clone(),
            pods,
            claim("backup-etcd-0").await?,
        ))
    };
    let helper = seed.etcd("etcd-1").await?;
    wait::until("a leader", async || Ok(helper.current_revision().await?)).await?;
    let (before, data, members) = (untouched().await?, claim("data-etcd-0").await?, helper.members().await?);
    let writer = Writer::to_etcd(vec![seed.endpoint("etcd-1").await?], seed.credentials.clone())?;

    replacement().await?;

    let (writes, new) = (writer.stop()?, seed.etcd("etcd-0").await?);
    println!("{} writes, longest stall {:.2?}", writes.acknowledged(), writes.longest_stall());
    assert_eq!(writes.failures(), [""; 0]);
    assert_eq!(writes.lost_in(&new).await?, [""; 0]);
    assert_eq!(untouched().await?, before);
    assert_ne!(claim("data-etcd-0").await?, data);
    let status = new.status().await?;
    assert!(!status.is_learner && members.iter().all(|member| member.id != status.member));
    assert_eq!(new.members().await?.len(), 3);
    assert!(hash::compare(&[helper, new]).await?.are_equal());
    // No rollout follows either.
    let pod = seed.incarnation("etcd-0").await?;
    seed.until_ready(3).await?;
    assert_eq!(seed.incarnation("etcd-0").await?, pod);
    Ok(())
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn a_stateful_set_from_a_workstation_with_a_kill_at_each_crash_point_and_then_as_a_job() -> Result<()> {
    let seed = Seed::start("").await?;
    seed.apply(CLUSTER_DEFINITION).await?;
    let clusters = Resource::new("kubermatic.k8c.io/v1", "clusters");
    let cluster = json!({"apiVersion": "kubermatic.k8c.io/v1", "kind": "Cluster", "metadata": {"name": "xyz"}, "spec": {"pause": false}});
    wait::until("the Cluster", async || seed.api.create(&clusters, &cluster).await).await?;
    let is_paused = async || {
        anyhow::Ok(seed.api.get(&clusters.named("xyz")).await?.unwrap_or_default()["spec"]["pause"] == true)
    };
    keys::fill(&seed.etcd("etcd-1").await?, "/data", 5000, 1000).await?;
    assert_eq!(seed.replace("etcd-0 -o json", "").await?.exited(3)?.refusals(), ["member-healthy"]);

    seed.ruin("etcd-0").await?;
    replacing_etcd_0(&seed, async || {
        seed.replace("etcd-0 --dry-run", "").await?.ok()?;
        let points = "snapshot begin pause-owner hold-updates edit-template remove-member add-learner delete-claims \
                      delete-pod restore-template restart-learner promote verify resume-updates resume-owner";
        for point in points.split_whitespace() {
            seed.replace("etcd-0", point).await?.exited(KILLED)?;
            assert_eq!(is_paused().await?, !["snapshot", "begin", "resume-owner"].contains(&point), "{point}");
            if point == "restart-learner" {
                let stopped = seed.replace("etcd-0 --timeout=1ms", "").await?.exited(1)?;
                assert!(stopped.stderr.contains("The Cluster xyz stays paused"), "{stopped}");
            }
        }
        seed.replace("etcd-0", "").await?.ok().map(drop)
    })
    .await?;

    seed.api.patch(&clusters.named("xyz"), &json!({"spec": {"pause": true}})).await?;
    seed.ruin("etcd-0").await?;
    seed.apply(include_str!("../../../../jobs/member-replace-kubermatic.yaml")).await?;
    replacing_etcd_0(&seed, async || {
        seed.run_job(include_str!("../../../../jobs/member-replace.yaml")).await.map(drop)
    })
    .await?;
    assert!(is_paused().await?, "it was found paused");
    Ok(())
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn a_stateful_set_with_a_launcher_and_the_other_jobs() -> Result<()> {
    let seed = Seed::start(LAUNCHER).await?;
    let etcd = seed.etcd("etcd-1").await?;
    keys::fill(&etcd, "/registry/garden.sapcloud.io", 500, 100).await?;
    seed.ruin("etcd-0").await?;
    let generation = seed.stateful_set().await?["metadata"]["generation"].clone();
    replacing_etcd_0(&seed, async || seed.replace("etcd-0", "").await?.ok().map(drop)).await?;
    assert_eq!(seed.stateful_set().await?["metadata"]["generation"], generation);

    let alias =
        format!("hostAliases: [{{ip: {}, hostnames: [etcd]}}]\n      restartPolicy", etcd.endpoint().host());
    seed.run_job(&include_str!("../../../../jobs/prefix-migrate.yaml").replace("restartPolicy", &alias))
        .await?;
    assert_eq!(keys::count(&etcd, "/registry-gardener/").await?, 500);
    let widgets = Widgets::define(&seed.api, "widgets").await?;
    widgets.create(3).await?;
    widgets.store_as("v1", &["v1alpha1", "v1"]).await?;
    seed.run_job(include_str!("../../../../jobs/storage-migrate.yaml")).await?;
    assert_eq!(widgets.stored_versions().await?, json!(["v1"]));
    Ok(())
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn a_static_pod_under_api_writes() -> Result<()> {
    let legacy = Legacy::start(&Lab::kind().await?, Layout::Stacked(3), Settings::default()).await?;
    let machine = &legacy.etcd[0];
    let old = super::id_of(&legacy, machine).await?;
    super::ruin(&legacy, machine).await?;
    let writer = Writer::to_api(
        kube::Access {
            server: format!("https://{}:6443", legacy.etcd[1].address()).parse()?,
            ..legacy.admin()?
        },
        lab::writer::Connections::Fresh,
    )?;
    println!("{}", machine.run(&["etcd-handoff", "member", "replace", machine.name()]).await?.ok()?);
    let writes = writer.stop()?;
    println!("{} writes, longest stall {:.2?}", writes.acknowledged(), writes.longest_stall());
    assert_eq!(writes.failures(), [""; 0]);
    super::assert_whole(&legacy, machine, old).await?;

    let api = legacy.api_at(machine)?;
    wait::until("this node's API server", async || lab::loopback::is_ready(&api).await).await?;
    assert_eq!(writes.lost_at(&api).await?, [""; 0]);
    Ok(())
}
