//! Files as people save them: real kubeadm must read every value that we do not own as before.

use anyhow::Result;
use lab::cluster::{CONFIG, Layout, Legacy};
use serde_json::Value;

use super::*;

const CLUSTER: &str = r#"# Saved by hand.
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
controlPlaneEndpoint: 10.77.0.2:6443  # the balancer
clusterName: "0600"
unknownField: {kept: yes}
apiServer:
  certSANs: &names [api.example.com]
  extraArgs: &shared
  - {name: profiling, value: "off"}
  - {name: audit-log-path, value: '-'}
  - name: note
    value: >
      folded: text # no comment
      é "quoted" \n
  extraVolumes: [{name: a, hostPath: /a, mountPath: /a, readOnly: yes}]
scheduler: {extraArgs: *shared}
etcd:
  local:
    <<: {imageTag: 3.5.30-0}
    serverCertSANs: *names
    extraArgs: [{name: initial-cluster-state, value: existing}, {name: log-level, value: !!str info}]
"#;
const INIT: &str = r#"apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens: [{token: abcdef.0123456789abcdef, ttl: 1h}]
nodeRegistration:
  criSocket: unix:///run/containerd/containerd.sock
  taints: []
  kubeletExtraArgs: [{name: v, value: "1e3"}, {name: node-labels, value: "y"}, {name: empty, value: ""}]
localAPIEndpoint: {bindPort: 014453}
patches: {directory: /run/user patches}
"#;

/// The config as kubeadm understands it, without the values that prekubeadm owns.
async fn understood(first: &FirstMachine, path: &str) -> Result<Vec<Value>> {
    // `config migrate` would stop at the unknown field, which `init` only warns of.
    let migrate = format!(
        "sed '/^unknownField/d; /^  kept/d' {path} >/run/known.yaml; kubeadm config migrate --old-config /run/known.yaml"
    );
    let documents = clients::yaml::parse(first.sh(&migrate).await?.as_bytes())?;
    let mut values: Vec<_> = documents.into_iter().map(|document| document.value).collect();
    for value in &mut values {
        for owned in ["/skipPhases", "/dns/disabled", "/proxy/disabled"] {
            let (parent, field) = owned.rsplit_once('/').unwrap_or_default();
            value.pointer_mut(parent).and_then(Value::as_object_mut).and_then(|map| map.remove(field));
        }
        if let Some(etcd) = value.pointer_mut("/etcd/local") {
            clients::kubeadm::cluster_config::remove_extra_args(etcd, |name| name == "initial-cluster-state");
        }
    }
    Ok(values)
}

#[tokio::test]
async fn kubeadm_reads_an_edited_config_as_before() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(1)).await?;
    let first = legacy.first_machine().await?;
    let plain = format!("{CLUSTER}---\n{INIT}");
    first.write("/run/plain.yaml", &plain)?;
    let expected = understood(&first, "/run/plain.yaml").await?;
    assert_eq!(expected[0]["localAPIEndpoint"]["bindPort"], 6443);

    let as_json = |text: &str| {
        let mut value = clients::yaml::parse_mapping(text.as_bytes())?.value;
        value.as_object_mut().and_then(|map| map.remove("unknownField"));
        anyhow::Ok(format!("{value:#}\n").replace("  ", "\t"))
    };
    first.write("/run/user patches/kube-scheduler+merge.yaml", "metadata: {labels: {ours: 'yes'}}")?;
    for (name, config) in [
        ("plain", plain.clone()),
        ("Windows", format!("\u{feff}---\n{plain}").replace('\n', "\r\n")),
        (
            "reordered, with empty documents",
            format!("---\n# none\n---\n{INIT}--- # next\n\n---\n{}", CLUSTER.trim_end()),
        ),
        ("JSON", format!("{}---\n{}", as_json(CLUSTER)?, as_json(INIT)?)),
    ] {
        first.write(CONFIG, &config)?;
        first.prekubeadm(&["--skip-check=no-cluster,kubeadm-preflight"]).await?.ok()?;
        assert_eq!(understood(&first, CONFIG).await?, expected, "{name}");
        assert_eq!(first.read(CONFIG)?.contains("unknownField"), config.contains("unknownField"), "{name}");
        assert_eq!(first.read("/var/lib/etcd-handoff/kubeadm.original.yaml")?, config, "{name}");
    }

    first.sh(&format!("kubeadm init phase etcd local --config {CONFIG} --dry-run >/run/manifest")).await?;
    assert_says(&first.read("/run/manifest")?, &["--initial-cluster-state=existing", "etcd-1=https://"]);
    first.handoff(&["abort"]).await?.ok()?;
    assert_eq!(first.sh("ls '/run/user patches'").await?, "kube-scheduler+merge.yaml\n");
    Ok(())
}
