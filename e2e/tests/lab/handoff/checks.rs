//! Each check refuses what it should, before anything changes.

use anyhow::Result;
use etcd_client::{AlarmAction, AlarmOptions, AlarmType};
use lab::cluster::config::{Author, render};
use lab::cluster::{CONFIG, Layout, Legacy, Settings, flags};
use lab::network::Lab;
use lab::pki::Pair;
use serde_json::json;

use super::*;

fn reconfigure(legacy: &Legacy, first: &FirstMachine, settings: &Settings) -> Result<String> {
    let author = Author { settings, machine: first, endpoint: &legacy.endpoint };
    let config = render(&[author.cluster(), author.init()]);
    first.write(CONFIG, &config)?;
    Ok(config)
}

#[tokio::test]
async fn a_config_for_another_cluster_gets_all_its_refusals_together() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, first) = (&legacy.control_planes[0], legacy.first_machine().await?);
    let good = old.handoff(&["check"]).await?.ok()?.json();
    assert_eq!(good["topology"]["layout"], "stacked");
    assert_says(&good["warnings"].to_string(), &["one voter"]);

    let wrong = Settings {
        etcd: "3.7.0",
        etcd_flags: flags([("quota-backend-bytes", "1000"), ("force-new-cluster", "true")]),
        cluster_patch: json!({
            "kubernetesVersion": "v1.31.0",
            "controlPlaneEndpoint": null,
            "networking": {"serviceSubnet": "10.200.0.0/16", "dnsDomain": "other.local"},
        }),
        ..Settings::default()
    };
    let of_the_config = [
        "etcd-version-skew",
        "quota",
        "etcd-config",
        "kubernetes-version-skew",
        "shared-endpoint",
        "service-cidr",
        "dns-domain",
        "service-account-issuer",
    ];
    old.write("/run/planned.yaml", reconfigure(&legacy, &first, &wrong)?)?;
    let said = refused(old.handoff(&["check", "--config", "/run/planned.yaml"]).await?, &of_the_config)?;
    assert_says(&said, &["10.96.0.0/12", "10.200.0.0/16", "cluster.local", "other.local", "3.7.0", "3.5.30"]);
    refused(first.prekubeadm(&[]).await?, &of_the_config)?;
    assert_blocked(&first, "service-cidr").await?;

    let args = ["--anonymous-auth=false", "--encryption-provider-config=/unmounted.yaml"];
    let patch = json!([{"op": "add", "path": "/spec/containers/0/args", "value": args}]);
    old.write("/run/patches/kube-apiserver+json.json", patch.to_string())?;
    let patched =
        Settings { init_patch: json!({"patches": {"directory": "/run/patches"}}), ..Settings::default() };
    old.write("/run/planned.yaml", reconfigure(&legacy, &first, &patched)?)?;
    let said = old.handoff(&["check", "--config", "/run/planned.yaml"]).await?.exited(3)?.stderr;
    assert_says(&said, &["anonymous health probes", "no volume holds that file"]);

    let moved = Settings { api_server_flags: flags([("etcd-prefix", "/elsewhere")]), ..Settings::default() };
    reconfigure(&legacy, &first, &moved)?;
    assert_says(&refused(first.prekubeadm(&[]).await?, &["no-cluster"])?, &["set etcd-prefix to /registry"]);

    // What Cluster API does when the Secrets are missing, on a machine that is not fresh.
    let namesake =
        Settings { init_patch: json!({"nodeRegistration": {"name": "Legacy-1"}}), ..Settings::default() };
    reconfigure(&legacy, &first, &namesake)?;
    first.sh(&format!("cd /etc/kubernetes/pki; rm ca.* sa.*; kubeadm init phase certs ca --config {CONFIG}; kubeadm init phase certs sa")).await?;
    first.write("/var/lib/etcd/member/snap/db", "")?;
    for file in ["server.crt", "server.key"] {
        let path = format!("/etc/kubernetes/pki/etcd/{file}");
        first.write(&path, old.read(&path)?)?;
    }
    refused(
        first.prekubeadm(&[]).await?,
        &["member-name", "cluster-ca", "data-directory", "stale-certificate"],
    )?;
    first.write("/etc/kubernetes/pki/ca.crt", legacy.secret("ca.crt")?)?;
    first.write("/etc/kubernetes/pki/ca.key", legacy.secret("ca.key")?)?;
    refused(
        first.prekubeadm(&["--skip-check", "member-name,data-directory,stale-certificate"]).await?,
        &["service-account-key"],
    )?;

    assert_eq!(legacy.member_names(old).await?, ["legacy-1"]);
    assert!(phase(old).await?.is_null());
    Ok(())
}

#[tokio::test]
async fn workers_that_use_one_nodes_own_address_are_refused_with_the_way_out() -> Result<()> {
    let lab = Lab::bare()?;
    // The balancer takes the next address, and the control plane the one after.
    let own = format!("{}:6443", lab::network::address(lab.next_host() + 2));
    let settings = Settings { cluster_patch: json!({"controlPlaneEndpoint": own}), ..Settings::default() };
    let legacy = Legacy::start(&lab, Layout::Stacked(1), settings).await?;
    let old = &legacy.control_planes[0];
    assert_says(&old.handoff(&["check"]).await?.ok()?.stderr, &["warning", &own]);

    let _worker = legacy.join_worker("worker").await?;
    assert_says(
        &refused(old.handoff(&["check"]).await?, &["shared-endpoint"])?,
        &[&own, "load balancer or virtual IP", "etcd-handoff endpoint set"],
    );
    Ok(())
}

#[tokio::test]
async fn addresses_and_certificates_that_peers_would_reject_are_refused() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(1)).await?;
    let first = legacy.first_machine().await?;
    let advertising = |address: &str| Settings {
        init_patch: json!({"localAPIEndpoint": {"advertiseAddress": address}}),
        ..Settings::default()
    };
    reconfigure(&legacy, &first, &advertising("10.77.0.250"))?;
    refused(first.prekubeadm(NO_KUBERNETES).await?, &["advertise-address", "source-address"])?;
    first.sh("ip address add 10.77.0.250/24 dev eth0").await?;
    let said = refused(first.prekubeadm(NO_KUBERNETES).await?, &["source-address"])?;
    assert_says(&said, &[&format!("add {} to etcd.local.peerCertSANs", first.address())]);
    first.write(CONFIG, &first.config)?;

    first.sh("iptables -I OUTPUT -p tcp --dport 2380 -j REJECT").await?;
    assert_says(
        &refused(first.prekubeadm(NO_KUBERNETES).await?, &["peer-url"])?,
        &[":2380", "cannot be reached"],
    );
    first.sh("iptables -F OUTPUT").await?;

    first.sh("mkdir /var/lib/etcd; mount -t tmpfs -o size=8m small /var/lib/etcd").await?;
    refused(first.prekubeadm(NO_KUBERNETES).await?, &["disk-space"])?;
    first.sh("umount /var/lib/etcd").await?;

    // With a CA of its own, the machine gets in only by the operator's credentials, and its peers would not.
    let foreign = Pair::authority("another etcd CA")?;
    first.write("/etc/kubernetes/pki/etcd/ca.crt", &foreign.certificate)?;
    first.write("/etc/kubernetes/pki/etcd/ca.key", &foreign.key)?;
    assert_says(&first.prekubeadm(NO_KUBERNETES).await?.exited(1)?.stderr, &["certificate", "--etcd-cacert"]);
    for file in ["ca.crt", "healthcheck-client.crt", "healthcheck-client.key"] {
        first.write(
            &format!("/run/{file}"),
            legacy.etcd[0].read(&format!("/etc/kubernetes/pki/etcd/{file}"))?,
        )?;
    }
    let given = ["--etcd-cert", "/run/healthcheck-client.crt", "--etcd-key", "/run/healthcheck-client.key"];
    let arguments = [&["prekubeadm", &first.endpoints[0]], NO_KUBERNETES, &given].concat();
    refused(handoff_with(&first, "ETCDCTL_CACERT=/run/ca.crt", &arguments).await?, &["etcd-ca"])?;
    assert_eq!(legacy.members(&legacy.etcd[0]).await?.len(), 1);
    Ok(())
}

#[tokio::test]
async fn a_second_cluster_an_alarm_or_another_handoff_is_refused() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(1)).await?;
    let (first, etcd) = (legacy.first_machine().await?, legacy.etcd_at(&legacy.etcd[0]).await?);
    let stranger = legacy.first_machine_with("stranger", Settings::default()).await?;
    stranger.start_etcd_only().await?;
    legacy.members(&stranger).await?;
    let both = [NO_KUBERNETES, &[&stranger.address().to_string()]]
        .concat()
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>();
    refused(first.prekubeadm(&both.iter().map(String::as_str).collect::<Vec<_>>()).await?, &["cluster-id"])?;
    first.prekubeadm(&["--skip-check", "cluster-id"]).await?.exited(2)?;

    let mut raiser = AlarmOptions::new();
    raiser.with_member(etcd.status().await?.member.0);
    etcd.client().alarm(AlarmAction::Activate, AlarmType::Nospace, Some(raiser)).await?;
    assert_says(&refused(first.prekubeadm(NO_KUBERNETES).await?, &["alarm"])?, &["NOSPACE", "alarm disarm"]);
    etcd.disarm(etcd.alarms().await?[0]).await?;

    first.prekubeadm(NO_KUBERNETES).await?.ok()?;
    let second = legacy.first_machine_with("capi-2", Settings::default()).await?;
    assert_says(
        &refused(second.prekubeadm(NO_KUBERNETES).await?, &["handoff-in-progress"])?,
        &["capi-1", "joining"],
    );

    etcd.client().put("/etcd-handoff/record", r#"{"format": 99}"#, None).await?;
    refused(second.prekubeadm(NO_KUBERNETES).await?, &["newer-format"]).map(drop)
}
