//! What needs another kernel than the host's: `e2e/run guest`.

use anyhow::Result;
use lab::cluster::{Layout, Legacy, Settings, flags};
use lab::network::{Lab, isolated};
use lab::scenario::Evidence;
use lab::{guest, wait};
use serde_json::json;

#[tokio::test]
#[ignore = "slow: e2e/run guest"]
async fn a_debian_13_guest_runs_a_handoff() -> Result<()> {
    // The guest would take an hour to build the images.
    isolated("guest-images", async || Lab::kind().await.map(drop))?;
    guest::run_test("guest::with_cgroup_v2_a_cluster_is_handed_over").await
}

#[tokio::test]
#[ignore = "needs cgroup v2: e2e/run guest"]
async fn with_cgroup_v2_a_cluster_is_handed_over() -> Result<()> {
    let timeouts = ["controlPlaneComponentHealthCheck", "kubeletHealthCheck", "kubernetesAPICall"];
    let init_patch = json!({"timeouts": serde_json::Value::from_iter(timeouts.map(|name| (name, "20m")))});
    // Under emulation, a controller that waits for the processor would lose its Lease.
    let patient = [("leader-elect-lease-duration", "120s"), ("leader-elect-renew-deadline", "100s")];
    let extra = |flags: &[(&str, &str)]| json!({"extraArgs": Vec::from_iter(flags.iter().map(|(name, value)| json!({"name": name, "value": value})))});
    // These two watch every resource.
    let frugal = [("controllers", "*,bootstrapsigner,tokencleaner,-garbagecollector,-resourcequota")];
    let cluster_patch = json!({
        "encryptionAlgorithm": "ECDSA-P256",
        "controllerManager": extra(&[&patient[..], &frugal].concat()),
        "scheduler": extra(&patient),
    });
    let etcd_flags = flags([("heartbeat-interval", "1000"), ("election-timeout", "10000")]);
    let settings = Settings { init_patch, cluster_patch, etcd_flags, ..Settings::default() };
    let legacy = Legacy::start(&Lab::kind().await?, Layout::Stacked(1), settings.clone()).await?;
    let (old, new) = (&legacy.control_planes[0], legacy.first_machine_with("capi-1", settings).await?);
    assert_eq!(new.sh("stat --file-system --format=%T /sys/fs/cgroup").await?, "cgroup2fs\n");
    let evidence = wait::until("the API server to settle", async || Evidence::plant(&legacy).await).await?;
    // This starts a unit, which must stay alive in its cgroup.
    old.handoff(&["retire", "--on-handoff"]).await?.ok()?;
    assert_eq!(old.sh("systemctl is-active etcd-handoff-retire").await?, "active\n");

    // Emulation may be too slow for a deadline, and each of these is safe to run again.
    let again = async |command: &str, flags: &[&str]| {
        let run = async || {
            // kubeadm gives etcd the smallest share of the processor, too small for a quorum here.
            for machine in [old, &new.machine] {
                machine.sh("for pid in $(pidof etcd); do chrt --all-tasks --rr --pid 1 $pid; done").await?;
            }
            let ran = if command == "prekubeadm" {
                new.prekubeadm(flags).await?
            } else {
                new.handoff(&[&[command], flags].concat()).await?
            };
            println!("{ran}");
            ran.ok()
        };
        wait::until(command, run).await
    };
    again("prekubeadm", &["--learner-timeout=20m"]).await?;
    new.kubeadm_init().await?.ok()?;
    again("postkubeadm", &["--hold"]).await?;
    assert_eq!(again("finish", &[]).await?.json()["phase"], "complete");

    assert_eq!(legacy.member_names(&new).await?, [new.name()]);
    assert_eq!(old.processes(&["kube-apiserver"])?, [0; 0]);
    evidence.verify(&legacy).await
}
