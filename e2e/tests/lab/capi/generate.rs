//! `generate secrets` and `generate template` on a control plane that real kubeadm built.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use clients::kube::{items, name_of};
use clients::yaml;
use lab::capi::Management;
use lab::cluster::{Layout, Legacy, Settings, flags};
use lab::machine::Machine;
use lab::network::Lab;
use lab::process::{self, Ran};
use lab::tools;
use serde_json::{Value, json};

use super::operator::patched;
use super::templates::{assert_valid, filled_in};

const ENCRYPTION_KEY: &str = "c2l4dGVlbi1ieXRlLWtleQ==";
pub const ENCRYPTION_CONFIG: &str = "/etc/kubernetes/settings/encryption.yaml";

/// A cluster with encrypted Secrets, an audit log and other settings that a move must keep.
pub fn customised() -> Settings {
    let encryption = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["secrets"], "providers": [{"aescbc": {"keys": [{"name": "k1", "secret": ENCRYPTION_KEY}]}}]}],
    });
    let policy = "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules:\n- level: None\n";
    let volume = json!({"name": "settings", "hostPath": "/etc/kubernetes/settings", "mountPath": "/etc/kubernetes/settings", "readOnly": true});
    Settings {
        etcd_flags: flags([("quota-backend-bytes", "4294967296")]),
        api_server_flags: flags([
            ("encryption-provider-config", ENCRYPTION_CONFIG),
            ("audit-policy-file", "/etc/kubernetes/settings/audit.yaml"),
            ("audit-log-path", "-"),
            ("service-account-issuer", "https://issuer.example"),
        ]),
        cluster_patch: json!({"apiServer": {"certSANs": ["api.example"], "extraVolumes": [volume]}}),
        files: vec![
            (ENCRYPTION_CONFIG.into(), encryption.to_string()),
            ("/etc/kubernetes/settings/audit.yaml".into(), policy.into()),
        ],
        ..Settings::default()
    }
}

fn object(printed: &Ran, kind: &str, name: &str) -> Value {
    let all = printed.json();
    let found = items(&all["items"]).iter().find(|it| it["kind"] == kind && name_of(it) == name);
    found.unwrap_or_else(|| panic!("no {kind} {name} in {printed}")).clone()
}

fn decoded(secret: &Value, key: &str) -> Result<String> {
    Ok(String::from_utf8(BASE64_STANDARD.decode(secret["data"][key].as_str().unwrap_or_default())?)?)
}

fn has_argument(arguments: &Value, name: &str, value: &str) -> bool {
    items(arguments).contains(&json!({"name": name, "value": value}))
}

#[tokio::test]
async fn a_stacked_clusters_settings_are_kept_and_its_keys_stay_out_of_the_template() -> Result<()> {
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), customised()).await?;
    let node = &legacy.control_planes[0];
    node.sh("sed -i 's/^    - kube-scheduler$/&\\n    - --profiling=false/' /etc/kubernetes/manifests/kube-scheduler.yaml").await?;
    node.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--cloud-provider=external --node-ip=10.77.0.3\n")?;
    // Retired, so that the lab does not try to run it.
    let kube_vip = "kind: Pod\nmetadata: {name: kube-vip}\nspec: {volumes: [{hostPath: {path: /etc/kubernetes/super-admin.conf}}]}\n";
    node.write("/etc/kubernetes/manifests-retired/kube-vip.yaml", kube_vip)?;

    let template = node.handoff(&["generate", "template", "prod"]).await?.ok()?;
    let cluster = object(&template, "Cluster", "prod");
    assert_eq!(
        cluster["spec"]["controlPlaneEndpoint"]["host"],
        legacy.balancer.machine.address().to_string()
    );
    assert_eq!(cluster["spec"]["clusterNetwork"]["services"]["cidrBlocks"], json!(["10.96.0.0/12"]));
    let control_plane = object(&template, "KubeadmControlPlane", "prod-control-plane");
    assert_eq!(control_plane["spec"]["version"], format!("v{}", legacy.settings.kubernetes));
    let spec = &control_plane["spec"]["kubeadmConfigSpec"];
    let configuration = &spec["clusterConfiguration"];
    assert_eq!(
        items(&configuration["apiServer"]["extraArgs"]).len(),
        legacy.settings.api_server_flags.len(),
        "{template}"
    );
    assert_eq!(
        configuration["apiServer"]["certSANs"],
        json!([legacy.balancer.machine.address(), "api.example"])
    );
    assert_eq!(configuration["scheduler"], json!({"extraArgs": [{"name": "profiling", "value": "false"}]}));
    assert!(has_argument(&configuration["controllerManager"]["extraArgs"], "cluster-name", "lab"));
    assert_eq!(
        configuration["etcd"]["local"]["extraArgs"],
        json!([{"name": "quota-backend-bytes", "value": "4294967296"}])
    );
    assert!(has_argument(
        &spec["joinConfiguration"]["nodeRegistration"]["kubeletExtraArgs"],
        "cloud-provider",
        "external"
    ));
    assert!(template.stderr.contains("kubelet --node-ip is not carried over"), "{template}");
    assert!(!template.stderr.contains("credential"), "{template}");
    assert!(spec["files"][0]["content"].as_str().is_some_and(|manifest| manifest.contains("/admin.conf")));
    assert!(!template.stdout.contains(ENCRYPTION_KEY) && !template.stdout.contains("PRIVATE KEY"));

    let to_a_file =
        "umask 022; etcd-handoff generate secrets prod >/run/secrets.yaml; stat -c %a /run/secrets.yaml";
    assert_eq!(node.sh(to_a_file).await?, "600\n");
    let secrets = node.handoff(&["generate", "secrets", "prod"]).await?.ok()?;
    for (name, public, key) in
        [("ca", "ca.crt", "ca.key"), ("etcd", "etcd/ca.crt", "etcd/ca.key"), ("sa", "sa.pub", "sa.key")]
    {
        let secret = object(&secrets, "Secret", &format!("prod-{name}"));
        assert!(
            decoded(&secret, "tls.crt")? == legacy.secret(public)?
                && decoded(&secret, "tls.key")? == legacy.secret(key)?
        );
    }
    let entry =
        items(&spec["files"]).iter().find(|file| file["path"] == ENCRYPTION_CONFIG).expect("it is carried");
    let carried = decoded(
        &object(&secrets, "Secret", "prod-files"),
        entry["contentFrom"]["secret"]["key"].as_str().unwrap(),
    )?;
    assert_eq!(BASE64_STANDARD.decode(carried)?, node.read(ENCRYPTION_CONFIG)?.as_bytes());

    let management = Management::with_schemas().await?;
    node.write("/run/provider.yaml", filled_in("source/capd.yaml")?)?;
    let sha256 = "0".repeat(64);
    for arguments in [
        &["secrets", "prod", "--namespace", "default"][..],
        &["template", "prod"],
        &["template", "prod", "--api-version", "v1beta1", "--infrastructure", "VSphere", "--hold"],
        &["template", "prod", "--from", "/run/provider.yaml", "--endpoint", "provider"],
        &["template", "prod", "--binary-url", "https://files.example/e?a=1&b", "--binary-sha256", &sha256],
    ] {
        let printed = node.run(&[&["etcd-handoff", "generate"], arguments].concat()).await?.ok()?;
        assert_valid(&management, &printed.stdout).await?;
    }

    node.sh("etcd-handoff generate template prod --from - </run/provider.yaml >/run/once.yaml").await?;
    let twice = node.sh("etcd-handoff generate template prod --from /run/once.yaml").await?;
    assert_eq!(twice, node.read("/run/once.yaml")?, "merging is not repeatable");
    let misnamed =
        node.handoff(&["generate", "template", "other", "--from", "/run/provider.yaml"]).await?.exited(1)?;
    assert!(misnamed.stderr.contains("no Cluster named \"other\""), "{misnamed}");
    let empty = node.handoff(&["generate", "template", "prod", "--from", "-"]).await?.exited(1)?;
    assert!(empty.stderr.contains("cannot use standard input"), "{empty}");

    several_members_are_asked_for_or_refused(node, &management).await?;
    a_full_disk_fails_what_only_prints(node).await?;
    every_real_flag_but_those_for_credentials_is_carried(node).await?;
    credentials_stay_out_of_the_template(node).await
}

async fn several_members_are_asked_for_or_refused(node: &Machine, management: &Management) -> Result<()> {
    let generate = async |flags: &[&str]| {
        node.run(&[&["etcd-handoff", "generate", "template", "prod"], flags].concat()).await
    };
    let three = generate(&["--from=/run/provider.yaml"]).await?.ok()?;
    assert!(!three.stderr.contains("one member"), "{three}");
    for wanted in ["etcd-handoff prekubeadm --members 3 'https://", "bootstrapTimeout: 1h0m0s"] {
        assert!(three.stdout.replace('"', "").contains(wanted), "no {wanted} in {three}");
    }
    assert_valid(management, &three.stdout).await?;
    assert!(generate(&["--members=5"]).await?.ok()?.stdout.contains("replicas: 5"));

    let named =
        json!({"spec": {"kubeadmConfigSpec": {"initConfiguration": {"nodeRegistration": {"name": "cp-1"}}}}});
    node.write("/run/named.yaml", patched(&three.stdout, "KubeadmControlPlane", &named)?)?;
    for (flags, name) in [
        (["--members=2", "--hold"], "member-count"),
        (["--members=5", "--from=/run/provider.yaml"], "too-few-replicas"),
        (["--members=3", "--from=/run/named.yaml"], "literal-identity"),
    ] {
        let refused = generate(&flags).await?.exited(3)?;
        assert!(
            refused.stdout.is_empty() && refused.stderr.contains(&format!("refused ({name})")),
            "{refused}"
        );
    }
    Ok(())
}

async fn a_full_disk_fails_what_only_prints(node: &Machine) -> Result<()> {
    for command in ["generate secrets prod", "generate template prod --output=json", "status", "check"] {
        let ran = node.run(&["sh", "-c", &format!("etcd-handoff {command} >/dev/full")]).await?.exited(1)?;
        assert!(ran.stderr.contains("cannot write to standard output"), "{ran}");
    }
    Ok(())
}

/// One list serves every program, so all their flags can be tried as the kubelet's.
async fn every_real_flag_but_those_for_credentials_is_carried(node: &Machine) -> Result<()> {
    let mut arguments = Vec::new();
    for program in ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet"] {
        let mut command = process::command(tools::kubernetes(tools::KUBERNETES)?.join(program));
        command.arg("--help");
        let help = process::run(command).await?.ok()?.stdout;
        arguments.extend(help.lines().filter_map(flag_with_example));
    }
    assert!(arguments.len() > 300, "{arguments:?}");
    node.write("/etc/default/kubelet", format!("KUBELET_EXTRA_ARGS={}\n", arguments.join(" ")))?;
    let printed = node.handoff(&["generate", "template", "prod"]).await?.ok()?.json();
    let warnings = items(&printed["warnings"]).iter().filter_map(Value::as_str);
    let left_out: Vec<_> = warnings
        .filter(|it| it.contains("may hold a credential"))
        .filter_map(|it| it.split(' ').nth(1))
        .collect();
    let expected = "--manifest-url --manifest-url-header --storage-driver-db --storage-driver-host \
                    --storage-driver-password --storage-driver-table --storage-driver-user";
    assert_eq!(left_out.join(" "), expected);
    Ok(())
}

/// From a line of help such as `      --event-ttl duration      Amount of time...`.
fn flag_with_example(line: &str) -> Option<String> {
    let (name, rest) = line.strip_prefix("      --")?.split_once(' ')?;
    // These follow from the node and the Cluster.
    if ["etcd-servers", "service-cluster-ip-range"].contains(&name) {
        return None;
    }
    let takes_path =
        ["file", "dir", "path", "config", "certificate", "authority", "key", "manifest", "conf", "nfs"]
            .iter()
            .any(|ending| name.ends_with(ending))
            || ["container-hints", "containerd", "write-config-to"].contains(&name);
    let example = match rest.split(' ').next()? {
        "" => "true",
        _ if ["seccomp-default", "version"].contains(&name) => "true",
        "duration" => "5s",
        kind if ["int", "uint", "float"].iter().any(|number| kind.starts_with(number)) => "3",
        _ if takes_path => "/etc/example",
        _ if name.ends_with("port") => "6443",
        _ => "example",
    };
    Some(format!("--{name}={example}"))
}

async fn credentials_stay_out_of_the_template(node: &Machine) -> Result<()> {
    const SECRET: &str = "hunter2";
    node.write("/etc/default/kubelet", format!("KUBELET_EXTRA_ARGS=--manifest-url-header=X-Key:{SECRET}\n"))?;
    let kube_vip = json!({
        "kind": "Pod", "metadata": {"name": "kube-vip"},
        "spec": {"containers": [{"args": ["manager", "--peerPass", SECRET]}]},
    });
    node.write("/etc/kubernetes/manifests-retired/kube-vip.yaml", yaml::to_string(&kube_vip))?;
    let scheduler = "/etc/kubernetes/manifests/kube-scheduler.yaml";
    let mut manifest = yaml::parse_mapping(node.read(scheduler)?.as_bytes())?;
    let known = json!({"name": "HTTP_PROXY", "value": "http://proxy.example:3128"});
    manifest.value["spec"]["containers"][0]["env"] = json!([
        {"name": "HTTPS_PROXY", "value": format!("user:{SECRET}@proxy.example")},
        {"name": "DB_PASSWD", "value": SECRET},
        known,
    ]);
    node.write(scheduler, manifest.text())?;

    let (url, sha256) = (format!("https://{SECRET}@files.example/e"), "0".repeat(64));
    let generate = async |what| {
        node.handoff(&["generate", what, "prod", "--binary-url", &url, "--binary-sha256", &sha256])
            .await?
            .ok()
    };
    let template = generate("template").await?;
    assert!(!template.stdout.contains(SECRET) && !template.stderr.contains(SECRET), "{template}");
    for name in ["--manifest-url-header", "--binary-url"] {
        assert!(template.stderr.contains(name), "no warning names {name}: {template}");
    }
    let spec = &object(&template, "KubeadmControlPlane", "prod-control-plane")["spec"]["kubeadmConfigSpec"];
    assert_eq!(spec["clusterConfiguration"]["scheduler"]["extraEnvs"], json!([known]));

    let carrier = object(&generate("secrets").await?, "Secret", "prod-files");
    let patch = "/etc/kubernetes/patches/kube-scheduler-legacy.yaml";
    for path in ["/etc/kubernetes/manifests/kube-vip.yaml", "/etc/etcd-handoff/source", patch] {
        let entry = items(&spec["files"]).iter().find(|file| file["path"] == path).expect("it is carried");
        let key = entry["contentFrom"]["secret"]["key"].as_str().expect("it is in the Secret");
        assert!(decoded(&carrier, key)?.contains(SECRET), "{path}");
    }
    Ok(())
}

#[tokio::test]
async fn external_etcd_needs_its_ca_key_and_gives_its_version_and_quota() -> Result<()> {
    let legacy = Legacy::start(&Lab::bare()?, Layout::External(5), customised()).await?;
    let node = &legacy.control_planes[0];
    node.sh("mv /etc/kubernetes/pki/etcd/ca.key /run/etcd-ca.key").await?;

    let without = node.handoff(&["generate", "secrets", "prod"]).await?.exited(3)?;
    assert_eq!(without.refusals(), ["key-missing"]);
    let with_key = async |path| node.handoff(&["generate", "secrets", "prod", "--etcd-ca-key", path]).await;
    assert_eq!(with_key("/etc/kubernetes/pki/ca.key").await?.exited(3)?.refusals(), ["key-mismatch"]);
    with_key("/run/etcd-ca.key").await?.ok()?;

    let template = node.handoff(&["generate", "template", "prod"]).await?.ok()?;
    let spec = &object(&template, "KubeadmControlPlane", "prod-control-plane")["spec"]["kubeadmConfigSpec"];
    let quota = json!([{"name": "quota-backend-bytes", "value": "4294967296"}]);
    let etcd = json!({"local": {"imageTag": format!("{}-0", legacy.settings.etcd), "extraArgs": quota}});
    assert_eq!(spec["clusterConfiguration"]["etcd"], etcd);
    let endpoints: Vec<_> = legacy.etcd.iter().map(|it| format!("https://{}:2379", it.address())).collect();
    let hook = format!("etcd-handoff prekubeadm --members 5 '{}' || exit 1", endpoints.join(","));
    assert_eq!(spec["preKubeadmCommands"], json!([hook]));
    let weaker = node.handoff(&["generate", "template", "prod", "--members=3"]).await?.exited(3)?;
    assert_eq!(weaker.refusals(), ["member-count"]);

    let elsewhere = legacy.etcd[0].handoff(&["generate", "secrets", "prod"]).await?.exited(3)?;
    assert_eq!(elsewhere.refusals(), ["not-a-control-plane"]);
    Ok(())
}
