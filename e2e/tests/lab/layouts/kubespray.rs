//! From Kubespray's layout to three machines, without a hold.

use anyhow::{Context, Result, ensure};
use clients::etcd::{Connection, Endpoint};
use clients::kube::{Resource, items, name_of};
use clients::yaml;
use etcd_client::GetOptions;
use lab::capi::{LabProvider, Management};
use lab::cluster::Legacy;
use lab::cluster::kubespray::{self, ENCRYPTION_CONFIG, EVENTS_PORT};
use lab::machine::Machine;
use lab::network::Lab;
use lab::scenario::{Evidence, arm_retirement};
use lab::wait;
use lab::workstation::Workstation;
use serde_json::json;

use super::{adopted, provider_template, users_of};
use crate::capi::operator::{NAME, Operator, step};

/// The manual quotes this.
const CORRECT_THE_KUBELETS_CA: &str = r#"
kubectl -n kube-system get configmap kubelet-config -o yaml |
  sed 's|clientCAFile: .*|clientCAFile: /etc/kubernetes/pki/ca.crt|' | kubectl replace -f -
"#;

#[test]
fn the_manual_has_this_command() {
    assert!(include_str!("../../../../docs/steps.md").contains(CORRECT_THE_KUBELETS_CA));
}

async fn prepare(legacy: &Legacy, worker: &Machine) -> Result<()> {
    step("check refuses, and the operator follows its advice");
    let node = &legacy.control_planes[0];
    let check = async || node.handoff(&["check"]).await;
    let refused = check().await?.exited(3)?;
    let mut names = refused.refusals();
    names.sort();
    names.dedup();
    assert_eq!(names, ["missing-file", "shared-endpoint"], "{refused}");
    let said = refused.json()["refusals"].to_string();
    for culprit in ["clientCAFile", "kube-proxy", "kubernetes-services-endpoint", "legacy-worker"] {
        assert!(said.contains(culprit), "no refusal names {culprit}: {refused}");
    }

    node.sh(&format!("export KUBECONFIG=/etc/kubernetes/admin.conf{CORRECT_THE_KUBELETS_CA}")).await?;
    let set = format!("endpoint set {} --legacy root@{} --yes", legacy.endpoint, node.name());
    Workstation::reaching([node, worker]).await?.run(&set).await?.ok()?;
    let (api, proxy) = (legacy.api()?, Resource::new("v1", "pods").within("kube-system"));
    wait::until_true("the proxy's mirror pod to go", async || {
        Ok(api.get(&proxy.named("haproxy-legacy-worker")).await?.is_none())
    })
    .await?;
    check().await?.ok().map(drop)
}

async fn generate(operator: &Operator<'_>) -> Result<String> {
    step("generate template, and check it");
    let node = &operator.legacy.control_planes[0];
    node.write("/run/provider.yaml", provider_template(operator).await?)?;
    let command = ["etcd-handoff", "generate", "template", NAME, "--no-hold", "--from", "/run/provider.yaml"];
    let generated = node.run(&command).await?.ok()?;
    assert!(generated.stderr.contains("etcd-servers-overrides"), "no warning: {generated}");

    let documents = yaml::parse(generated.stdout.as_bytes())?;
    let control_plane = documents.iter().find(|it| it.kind() == "KubeadmControlPlane").context("none")?;
    let cluster = &control_plane.value["spec"]["kubeadmConfigSpec"]["clusterConfiguration"];
    assert!(!cluster.to_string().contains("etcd-servers-overrides"), "{cluster:#}");
    for (name, value) in [("heartbeat-interval", "250"), ("election-timeout", "5000")] {
        let flags = items(&cluster["etcd"]["local"]["extraArgs"]);
        assert!(flags.contains(&json!({"name": name, "value": value})), "no {name}: {cluster:#}");
    }
    // On a bare machine the API server would find the file without a volume.
    let mut mounts =
        items(&cluster["apiServer"]["extraVolumes"]).iter().filter_map(|it| it["mountPath"].as_str());
    assert!(mounts.any(|path| ENCRYPTION_CONFIG.starts_with(path)), "{cluster:#}");

    node.write("/run/prod.yaml", &generated.stdout)?;
    node.handoff(&["check", "--template", "/run/prod.yaml"]).await?.ok()?;
    Ok(generated.stdout)
}

fn in_default(plural: &str) -> Resource {
    Resource::new("v1", plural).within("default")
}

async fn create_event(legacy: &Legacy, name: &str) -> Result<()> {
    let about = json!({"kind": "Service", "namespace": "default", "name": "kubernetes"});
    let event = json!({"metadata": {"name": name}, "involvedObject": about, "reason": "Lab"});
    legacy.api()?.create(&in_default("events"), &event).await.map(drop)
}

async fn create_service(legacy: &Legacy, name: &str, address: &str) -> Result<()> {
    let service =
        json!({"metadata": {"name": name}, "spec": {"clusterIP": address, "ports": [{"port": 80}]}});
    // Each API server learns of a range through a watch.
    wait::until(&format!("the address {address}"), async || {
        legacy.api()?.create(&in_default("services"), &service).await.map(drop)
    })
    .await
}

/// The values under `prefix` in the legacy etcd at `port`.
async fn stored(legacy: &Legacy, port: u16, prefix: &str) -> Result<Vec<Vec<u8>>> {
    let endpoint = Endpoint::at(legacy.etcd[0].address().into(), port);
    let etcd = Connection::new(&endpoint, &legacy.etcd_credentials()?).await?;
    let found = etcd.range(prefix, GetOptions::new().with_prefix()).await?;
    Ok(found.kvs().iter().map(|pair| pair.value().to_vec()).collect())
}

/// Also proves that the layout is what it claims: Secrets are encrypted, and Events are in the second etcd.
async fn plant(legacy: &Legacy) -> Result<Evidence> {
    let evidence = Evidence::plant(legacy).await?;
    let secrets = stored(legacy, 2379, "/registry/secrets/default/").await?;
    assert!(matches!(&secrets[..], [only] if only.starts_with(b"k8s:enc:secretbox:")));
    create_event(legacy, "before").await?;
    assert_eq!(stored(legacy, EVENTS_PORT, "/registry/events/default/before").await?.len(), 1);

    let range = json!({"metadata": {"name": "extra"}, "spec": {"cidrs": ["10.200.0.0/24"]}});
    legacy.api()?.create(&Resource::new("networking.k8s.io/v1", "servicecidrs"), &range).await?;
    create_service(legacy, "before", "10.200.0.10").await?;
    Ok(evidence)
}

async fn works_without_the_legacy_machine(operator: &Operator<'_>, evidence: &Evidence) -> Result<()> {
    step("destroying the legacy control plane");
    let (legacy, node) = (operator.legacy, &operator.legacy.control_planes[0]);
    let kubeconfig = node.read("/etc/kubernetes/kubelet.conf")?;
    let server = kubeconfig.lines().find_map(|line| line.trim().strip_prefix("server: "));
    assert_eq!(server, Some(format!("https://{}", legacy.endpoint).as_str()));
    legacy.balancer.remove(node).await?;
    node.destroy().await?;

    evidence.verify(legacy).await?;
    create_event(legacy, "after").await?;
    let service = legacy.api()?.get(&in_default("services").named("before")).await?.unwrap_or_default();
    assert_eq!(service["spec"]["clusterIP"], "10.200.0.10");
    create_service(legacy, "after", "10.200.0.11").await?;
    let machines = legacy.lab.machines();
    for name in operator.control_plane_machines().await?.iter().map(name_of) {
        let machine = machines.iter().find(|it| it.name() == name).context("it has not booted")?;
        let health = machine.sh("curl -sk --max-time 30 https://localhost:6443/livez").await?;
        ensure!(health == "ok", "on {name}: {health}");
    }
    Ok(())
}

async fn moves(lab: Lab) -> Result<()> {
    let (legacy, worker) = kubespray::start(&lab).await?;
    let management = Management::with_controllers(&lab).await?;
    let provider = LabProvider::new(&lab, &management, &legacy.balancer);
    let operator = Operator { legacy: &legacy, management: &management };
    let scenario = async {
        let users_noticed_nothing = users_of(&legacy).await?;
        prepare(&legacy, &worker).await?;
        let evidence = plant(&legacy).await?;
        let template = generate(&operator).await?;
        operator.create_secrets(true).await?;
        arm_retirement(&legacy).await?;
        let mut open_gate = operator.start_open_gate(&["--delete-legacy-nodes"])?;
        operator.apply(&template).await?;
        adopted(&operator, &mut open_gate).await?;
        works_without_the_legacy_machine(&operator, &evidence).await?;
        users_noticed_nothing.await
    };
    provider.serve(operator.keeping_evidence(scenario)).await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn on_bare_machines() -> Result<()> {
    moves(Lab::bare()?).await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn on_kind_nodes() -> Result<()> {
    moves(Lab::kind().await?).await
}
