//! `endpoint set`, and its undoing.

use anyhow::Result;
use clients::kube::Resource;
use lab::cluster::{Layout, Legacy, kubespray};
use lab::machine::Machine;
use lab::network::Lab;
use lab::scenario::stays_ready;
use lab::workstation::Workstation;
use lab::writer::{Connections, Writer};
use serde_json::{Value, json};

use super::{plain_cluster, server_of};
use crate::handoff::assert_says;
use crate::real::workloads::workload;

/// Everything that names the API's address.
async fn settings(legacy: &Legacy, worker: &Machine) -> Result<Vec<Value>> {
    let (api, mut all) = (legacy.api()?, Vec::new());
    for (namespace, name) in
        [("kube-system", "kubeadm-config"), ("kube-system", "kube-proxy"), ("kube-public", "cluster-info")]
    {
        let object = api
            .get(&Resource::new("v1", "configmaps").within(namespace).named(name))
            .await?
            .unwrap_or_default();
        for key in ["ClusterConfiguration", "kubeconfig.conf", "kubeconfig"] {
            let text = object["data"][key].as_str();
            all.extend(
                text.map(|it| clients::yaml::parse_mapping(it.as_bytes())).transpose()?.map(|it| it.value),
            );
        }
    }
    let sets = api.list(&Resource::new("apps/v1", "daemonsets"), &[]).await?;
    all.extend(sets.iter().map(|it| it["spec"]["template"].clone()));
    for machine in [&legacy.control_planes[0], worker] {
        all.push(json!(server_of(machine, "kubelet.conf")?));
    }
    all.push(json!(worker.sh("ls /etc/kubernetes/manifests").await?));
    Ok(all)
}

async fn there_and_back(legacy: &Legacy, worker: &Machine, points: &[&str]) -> Result<()> {
    let (old, api) = (&legacy.control_planes[0], legacy.api()?);
    let desk = Workstation::reaching([old, worker]).await?;
    desk.jump_over(old, worker)?;
    let (before, api_server) = (settings(legacy, worker).await?, old.processes(&["kube-apiserver"])?);
    let key = old.sh("cat /etc/kubernetes/pki/apiserver.key").await?;
    let stayed_ready = stays_ready(api.clone(), worker.name()).await?;
    let writers = [Connections::Fresh, Connections::Kept].map(|it| Writer::to_api(legacy.admin()?, it));
    let is_refused = async || {
        Ok::<_, anyhow::Error>(old.handoff(&["check"]).await?.refusals().contains(&"shared-endpoint".into()))
    };
    assert!(is_refused().await?);

    let set = format!("endpoint set {} --legacy root@legacy-1 --yes", legacy.endpoint);
    for point in points {
        desk.kill_after(point, &set).await?;
    }
    desk.run(&set).await?.ok()?;
    assert!(!is_refused().await?);
    let after = json!(settings(legacy, worker).await?).to_string();
    assert!(
        !after.contains(&format!("//{}:6443", old.address())) && !after.contains("//127.0.0.1:6443"),
        "{after}"
    );
    assert_eq!(desk.run(&format!("{set} -o json")).await?.json()["outcome"], "nothing-to-do");
    // kubeadm's own client takes the new certificate, at the new address.
    old.sh("kubectl --kubeconfig /etc/kubernetes/admin.conf get nodes").await?;
    assert_eq!(server_of(old, "admin.conf")?, format!("https://{}", legacy.endpoint));

    let (undo, proxies) =
        ("endpoint set --undo --legacy root@legacy-1 --yes", "/etc/kubernetes/manifests-before-endpoint");
    if worker.exists(proxies) {
        // As on a worker that has joined since.
        worker.sh(&format!("mv {proxies} {proxies}.aside")).await?;
        assert_says(&desk.run(undo).await?.exited(3)?.stderr, &["legacy-worker would not reach the API"]);
        worker.sh(&format!("mv {proxies}.aside {proxies}")).await?;
    }
    desk.run(undo).await?.ok()?;
    assert_eq!(settings(legacy, worker).await?, before);
    assert_eq!(
        (old.processes(&["kube-apiserver"])?, old.sh("cat /etc/kubernetes/pki/apiserver.key").await?),
        (api_server, key)
    );
    for writer in writers {
        assert_eq!(writer?.stop()?.failures(), [""; 0]);
    }
    stayed_ready.await
}

async fn of_a_plain_cluster(lab: Lab) -> Result<()> {
    let (legacy, worker) = plain_cluster(&lab, Layout::Stacked(1)).await?;
    let variables = json!([
        {"name": "KUBERNETES_SERVICE_HOST", "value": legacy.control_planes[0].address()},
        {"name": "KUBERNETES_SERVICE_PORT", "value": "6443"},
    ]);
    let mut cilium = workload("DaemonSet", "cilium", json!({}));
    cilium["spec"]["template"]["spec"]["containers"][0]["env"] = variables;
    legacy.api()?.create(&Resource::new("apps/v1", "daemonsets").within("kube-system"), &cilium).await?;
    there_and_back(&legacy, &worker, &["endpoint-certificate", "endpoint-kubelet"]).await
}

#[tokio::test]
async fn a_plain_cluster_gets_an_endpoint_and_gives_it_back_and_no_request_fails() -> Result<()> {
    of_a_plain_cluster(Lab::bare()?).await
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn so_does_kubesprays_layout_with_real_kubelets() -> Result<()> {
    let (legacy, worker) = kubespray::start(&Lab::kind().await?).await?;
    there_and_back(&legacy, &worker, &["endpoint-settings", "endpoint-proxy"]).await
}
