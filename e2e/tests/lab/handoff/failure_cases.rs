//! Failures that people have reported about etcd membership under kubeadm and Cluster API.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use clients::kube::Resource;
use lab::cluster::{CONFIG, Layout, Legacy, Settings, flags};
use lab::network::Lab;
use lab::scenario::arm_retirement;
use lab::tools;
use serde_json::json;

use super::*;

async fn add_learner(legacy: &Legacy, machine: &Machine) -> Result<Member> {
    let (etcd, url) =
        (legacy.etcd_at(&legacy.etcd[0]).await?, [format!("https://{}:2380", machine.address())]);
    wait::until("etcd to take a learner", async || Ok(etcd.add_learner(&url).await?)).await
}

/// Starts etcd on a machine that has been added by hand.
async fn start_as_added(legacy: &Legacy, name: &str, etcd: &'static str) -> Result<(FirstMachine, Member)> {
    let members = legacy.members(&legacy.etcd[0]).await?;
    let entries = members.iter().map(|member| format!("{}={},", member.name, member.peer_urls[0]));
    let cluster = entries.collect::<String>() + "{name}=https://{address}:2380";
    let etcd_flags = flags([("initial-cluster", &cluster), ("initial-cluster-state", "existing")]);
    let machine =
        legacy.first_machine_with(name, Settings { etcd, etcd_flags, ..Settings::default() }).await?;
    let member = add_learner(legacy, &machine).await?;
    machine.start_etcd_only().await?;
    let connection = legacy.etcd_at(&machine).await?;
    wait::until("the learner to serve", async || Ok(connection.status().await?)).await?;
    Ok((machine, member))
}

/// kubeadm's first member names only itself, so on empty data it founds a cluster with the old ID.
#[tokio::test]
async fn a_founder_that_restarted_on_empty_data_is_refused_by_either_way_in() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(1)).await?;
    let (founder, etcd) = (&legacy.etcd[0], legacy.etcd_at(&legacy.etcd[0]).await?);
    let mut others = Vec::new();
    for name in ["etcd-2", "etcd-3"] {
        let (machine, member) = start_as_added(&legacy, name, tools::ETCD).await?;
        wait::until("the promotion", async || Ok(etcd.promote(member.id).await?)).await?;
        others.push(machine);
    }
    etcd.client().put("key", "value", None).await?;
    founder.withhold("etcd")?;
    founder.signal(&["etcd"], Signal::SIGKILL).await?;
    founder.sh("rm -r /var/lib/etcd/member").await?;
    // A leader that reached it first could still replay so short a log.
    for other in &others {
        founder.sh(&format!("iptables -I INPUT -s {} -j DROP", other.address())).await?;
    }
    founder.release("etcd")?;
    assert_eq!(legacy.member_names(founder).await?, ["etcd-1"]);
    assert_eq!(legacy.members(&others[0]).await?.len(), 3);

    let first = legacy.first_machine().await?;
    let (emptied, whole) = (founder.address().to_string(), others[0].address().to_string());
    for (endpoints, refusal) in
        [([&*whole, &*emptied], "data-equality"), ([&*emptied, &*whole], "cluster-id")]
    {
        let ran =
            first.handoff(&[&["prekubeadm", "--members=1"], NO_KUBERNETES, &endpoints].concat()).await?;
        assert_says(&refused(ran, &[refusal])?, &["member replace"]);
    }
    Ok(())
}

/// kubeadm#2005
#[tokio::test]
async fn case_01_an_unstarted_member_is_named_unless_it_is_ours() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(1)).await?;
    let (first, etcd) = (legacy.first_machine().await?, legacy.etcd_at(&legacy.etcd[0]).await?);
    let foreign = add_learner(&legacy, &legacy.balancer.machine).await?;
    assert_says(
        &refused(first.prekubeadm(NO_KUBERNETES).await?, &["unstarted-member"])?,
        &[&format!("member remove {}", foreign.id)],
    );
    etcd.remove(foreign.id).await?;

    let ours = add_learner(&legacy, &first).await?;
    first.prekubeadm(NO_KUBERNETES).await?.ok()?;
    assert_eq!(new_member(&legacy, &first).await?, Some(ours));
    first.handoff(&["abort"]).await?.ok()?;

    // As the script leaves it: an unstarted voter, which has cost the one member its quorum.
    // Within the second of the last add, etcd gives the URL the removed ID again, and refuses it.
    let url = [format!("https://{}:2380", first.address())];
    let voter =
        wait::until("etcd to take a voter", async || Ok(etcd.client().member_add(url.clone(), None).await?))
            .await?;
    let said = refused(first.prekubeadm(NO_KUBERNETES).await?, &["quorum", "unstarted-member"])?;
    assert_says(&said, &[&format!("{:x}", voter.member().map_or(0, |member| member.id()))]);
    Ok(())
}

/// etcd derives a member's ID from its peer URLs and the current second, and never takes a removed ID back.
#[tokio::test]
async fn prekubeadm_joins_in_the_second_in_which_its_url_was_added_and_removed() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(1)).await?;
    let (first, etcd) = (legacy.first_machine().await?, legacy.etcd_at(&legacy.etcd[0]).await?);
    let into_second = Duration::from_nanos(UNIX_EPOCH.elapsed()?.subsec_nanos().into());
    tokio::time::sleep(Duration::from_secs(1) - into_second).await;
    let removed = add_learner(&legacy, &first).await?;
    etcd.remove(removed.id).await?;

    first.prekubeadm(NO_KUBERNETES).await?.ok()?;
    assert!(new_member(&legacy, &first).await?.is_some_and(|new| new.is_learner && new.id != removed.id));
    Ok(())
}

/// website#9526
#[tokio::test]
async fn case_02_a_joiner_that_founds_its_own_cluster_is_never_promoted() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(1)).await?;
    let first = legacy.first_machine().await?;
    first.prekubeadm(NO_KUBERNETES).await?.ok()?;
    first.sh("rm /var/lib/etcd-handoff/patches/*").await?;
    first.start_etcd_only().await?;

    assert_says(&aborted(&first).await?, &["founded the cluster"]);
    assert!(!first.read("/var/lib/etcd-handoff/guardian.log")?.contains("promote"));
    assert_eq!(legacy.member_names(&legacy.etcd[0]).await?, ["etcd-1"]);
    assert_says(&first.postkubeadm(&[]).await?.exited(1)?.stderr, &["founded the cluster"]);
    Ok(())
}

async fn a_join_works_after_the_scripts_extra_args(v1beta3: bool) -> Result<()> {
    let legacy =
        Legacy::start(&Lab::bare()?, Layout::Stacked(1), Settings { v1beta3, ..Settings::default() }).await?;
    let etcd_flags =
        flags([("initial-cluster", "$ETCD_INITIAL_CLUSTER"), ("initial-cluster-state", "existing")]);
    let first =
        legacy.first_machine_with("capi-1", Settings { etcd_flags, ..legacy.settings.clone() }).await?;
    arm_retirement(&legacy).await?;
    first.prekubeadm(&[]).await?.ok()?;
    first.kubeadm_init().await?.ok()?;

    // As a rollout from an old template would, put the argument back behind our back.
    let (api, address) = (
        legacy.api_at(&first)?,
        Resource::new("v1", "configmaps").within("kube-system").named("kubeadm-config"),
    );
    let stored = async || {
        anyhow::Ok(api.get(&address).await?.unwrap_or_default()["data"]["ClusterConfiguration"].to_string())
    };
    let mut config =
        clients::yaml::parse_mapping(serde_json::from_str::<String>(&stored().await?)?.as_bytes())?;
    let stale = if config.value["apiVersion"] == "kubeadm.k8s.io/v1beta3" {
        json!({"initial-cluster": "gone=https://10.77.0.250:2380"})
    } else {
        json!([{"name": "initial-cluster", "value": "gone=https://10.77.0.250:2380"}])
    };
    config.value["etcd"]["local"]["extraArgs"] = stale;
    api.patch(&address, &json!({"data": {"ClusterConfiguration": config.text()}})).await?;

    first.postkubeadm(&[]).await?.ok()?;
    let cleaned = stored().await?;
    assert!(!cleaned.contains("initial-cluster") && !cleaned.contains("disabled"), "{cleaned}");
    let _second = legacy.join_control_plane("capi-2", &first, &legacy.settings).await?;
    assert_eq!(legacy.member_names(&first).await?, ["capi-1", "capi-2"]);
    Ok(())
}

/// kubeadm#1468
#[tokio::test]
async fn case_03_a_join_works_after_initial_cluster_in_a_list() -> Result<()> {
    a_join_works_after_the_scripts_extra_args(false).await
}

#[tokio::test]
async fn case_03_a_join_works_after_initial_cluster_in_a_map() -> Result<()> {
    a_join_works_after_the_scripts_extra_args(true).await
}

/// kubeadm#1353 and kubeadm#3269
#[tokio::test]
async fn cases_04_and_08_a_learner_that_starts_late_or_never_fails_no_write() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(1)).await?;
    let (first, writer) = (legacy.first_machine().await?, legacy.etcd_writer(&[])?);
    first.prekubeadm(&[NO_KUBERNETES, &["--learner-timeout", "3s"]].concat()).await?.ok()?;
    assert_says(&aborted(&first).await?, &["never started"]);
    assert_eq!(legacy.member_names(&legacy.etcd[0]).await?, ["etcd-1"]);
    assert_blocked(&first, "never started").await?;

    first.withhold("etcd")?;
    first.prekubeadm(NO_KUBERNETES).await?.ok()?;
    first.start_etcd_only().await?;
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    first.release("etcd")?;
    promoted(&legacy, &first).await?;
    let writes = writer.stop()?;
    assert!(writes.acknowledged() > 0);
    assert_eq!(writes.failures(), [""; 0]);
    Ok(())
}

/// etcd#10499
#[tokio::test]
async fn case_05_a_dead_member_is_named_by_id_among_namesakes() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(3)).await?;
    let dead = legacy.etcd_at(&legacy.etcd[2]).await?.status().await?.member;
    legacy.etcd[1].sh("sed -i s/--name=etcd-2/--name=etcd-1/ /etc/kubernetes/manifests/etcd.yaml").await?;
    let twins = async || Ok(legacy.member_names(&legacy.etcd[1]).await? == ["etcd-1", "etcd-1", "etcd-3"]);
    wait::until_true("two members to share a name", twins).await?;
    legacy.etcd[2].destroy().await?;
    legacy.members(&legacy.etcd[0]).await?;

    let first = legacy.first_machine().await?;
    assert_says(
        &refused(first.prekubeadm(NO_KUBERNETES).await?, &["member-unhealthy"])?,
        &[&format!("member replace {dead}")],
    );

    legacy.etcd[2].power_on().await?;
    legacy.members(&legacy.etcd[2]).await?;
    first.prekubeadm(NO_KUBERNETES).await?.ok()?;
    first.start_etcd_only().await?;
    promoted(&legacy, &first).await.map(drop)
}

/// etcd#6305, and cluster-api#10934
#[tokio::test]
async fn cases_06_and_12_removal_waits_for_etcds_five_seconds_and_for_the_legacy_api_server() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, first) = (&legacy.control_planes[0], legacy.first_machine().await?);
    arm_retirement(&legacy).await?;
    first.prekubeadm(&[]).await?.ok()?;
    first.kubeadm_init().await?.ok()?;

    let post = first.command(&["etcd-handoff", "postkubeadm", "--output", "json"])?;
    let ran = lab::repair::paused::at("move-leader", post, async || {
        assert!(
            clients::network::knock((old.address(), 6443).into()).await.is_err(),
            "the legacy API server still serves"
        );
        assert_eq!(legacy.member_names(&first).await?, ["capi-1", "legacy-1"]);
        // The member restarts at once, and its links are then too young.
        old.signal(&["etcd"], Signal::SIGKILL).await?;
        legacy.members(old).await.map(drop)
    });
    let result = ran.await?.ok()?.json();
    assert!(result["waits"]["etcd-settling"].as_f64().is_some(), "{result}");
    assert_eq!(legacy.member_names(&first).await?, ["capi-1"]);
    Ok(())
}

/// etcd#12789
#[tokio::test]
async fn case_07_membership_calls_go_to_voters_though_a_learner_is_named_first() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(1)).await?;
    let (learner, member) = start_as_added(&legacy, "learner", tools::ETCD).await?;
    let mut first = legacy.first_machine().await?;
    first.endpoints.insert(0, learner.address().to_string());
    assert_says(
        &refused(first.prekubeadm(NO_KUBERNETES).await?, &["foreign-learner"])?,
        &[&member.id.to_string()],
    );

    let alone = first.handoff(&["prekubeadm", &first.endpoints[0]]).await?.exited(1)?;
    assert_says(&alone.stderr, &["it is a learner", "voting member"]);
    Ok(())
}

/// kubeadm#3317
#[tokio::test]
async fn case_09_lost_replies_end_in_the_goal_state() -> Result<()> {
    let legacy = Legacy::bare(Layout::External(3)).await?;
    let first = legacy.first_machine().await?;
    let lossy =
        "ETCD_HANDOFF_LOSE_REPLIES=write-record,add-learner,promote,enter-removing,move-leader,remove-member";
    handoff_with(&first, lossy, &["prekubeadm", "--members=1", &first.endpoints[0]]).await?.ok()?;
    first.kubeadm_init().await?.ok()?;
    let post = handoff_with(&first, lossy, &["postkubeadm"]).await?.ok()?.json();
    assert!(post["waits"]["retry"].as_f64().is_some(), "no reply was lost: {post}");
    assert_says(&post["warnings"].to_string(), &["does not run on legacy-1", "the only snapshot"]);
    assert_eq!(legacy.member_names(&first).await?, ["capi-1"]);
    Ok(())
}

/// etcdadm#383
#[tokio::test]
async fn case_10_a_database_over_the_joiners_quota_is_refused_and_a_waiver_is_undone() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(1)).await?;
    let etcd = legacy.etcd_at(&legacy.etcd[0]).await?;
    for key in 0..8 {
        etcd.client().put(format!("filler/{key}"), vec![b'x'; 1 << 20], None).await?;
    }
    wait::until_true("the database to grow", async || Ok(etcd.status().await?.db_bytes > 8 << 20)).await?;
    let small = Settings { etcd_flags: flags([("quota-backend-bytes", "4000000")]), ..Settings::default() };
    let first = legacy.first_machine_with("capi-1", small).await?;
    assert_says(&refused(first.prekubeadm(NO_KUBERNETES).await?, &["quota"])?, &["quota-backend-bytes"]);
    assert_eq!(new_member(&legacy, &first).await?, None);

    let writer = legacy.etcd_writer(&[])?;
    first.prekubeadm(&["--skip-check", "no-cluster,quota,legacy-api-server"]).await?.ok()?;
    first.start_etcd_only().await?;
    assert_says(&aborted(&first).await?, &["NOSPACE"]);
    assert_eq!(writer.stop()?.lost_in(&etcd).await?, [""; 0]);
    assert_eq!((etcd.alarms().await?, etcd.members().await?.len()), (vec![], 1));
    Ok(etcd.client().put("after", "", None).await.map(drop)?)
}

/// etcd#20793
#[tokio::test]
async fn case_11_a_cluster_grown_on_early_3_5_is_refused_a_3_6_joiner() -> Result<()> {
    let early = Settings { etcd: tools::ETCD_3_5_EARLY, ..Settings::default() };
    let legacy = Legacy::start(&Lab::bare()?, Layout::EtcdOnly(1), early).await?;
    let (_grown, member) = start_as_added(&legacy, "etcd-2", tools::ETCD_3_5_EARLY).await?;
    let etcd = legacy.etcd_at(&legacy.etcd[0]).await?;
    wait::until("the promotion", async || Ok(etcd.promote(member.id).await?)).await?;

    // Without an image tag, the joiner is whatever this kubeadm brings.
    let default =
        Settings { cluster_patch: json!({"etcd": {"local": {"imageTag": null}}}), ..Settings::default() };
    let first = legacy.first_machine_with("capi-1", default).await?;
    assert!(!first.read(CONFIG)?.contains("imageTag"));
    assert_says(
        &refused(first.prekubeadm(NO_KUBERNETES).await?, &["etcd-patch-release"])?,
        &["3.6.5", "3.5.16", "3.5.26"],
    );
    Ok(())
}
