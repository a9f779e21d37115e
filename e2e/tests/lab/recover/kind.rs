//! With a real kubelet, containerd and systemd.

use lab::cluster::etcd_endpoint;
use serde_json::json;

use super::*;

/// The node has no etcdutl but that in etcd's image, which is read both while etcd runs and once it has stopped.
#[tokio::test]
#[ignore = "slow: e2e/run scenarios recover::"]
async fn a_static_pod_is_recovered_with_the_programs_of_its_image() -> Result<()> {
    let legacy = Legacy::start(&Lab::kind().await?, Layout::Stacked(2), Settings::default()).await?;
    let (controller, kept, lost) = (Controller::start(&legacy).await?, &legacy.etcd[0], &legacy.etcd[1]);
    kept.sh("rm /usr/bin/etcdctl").await?;
    lost.destroy().await?;
    until_leaderless(&legacy, kept).await?;
    recover(kept, "--lost legacy-2 --dry-run").await?.ok()?;
    recover(kept, "--stop").await?.ok()?;
    recover(kept, "--lost legacy-2").await?.ok()?;
    lost.power_on().await?;
    rejoin_all(&legacy, kept).await?;
    assert_eq!(informer_ends_equal(controller).await?, 0);
    Ok(())
}

/// Each unit runs etcd as a user of its own, and gives it the settings in another way.
#[tokio::test]
#[ignore = "slow: e2e/run scenarios recover::"]
async fn services_are_recovered_and_rejoin() -> Result<()> {
    let mut legacy = Legacy::start(&Lab::kind().await?, Layout::EtcdOnly(1), Settings::default()).await?;
    legacy.etcd.clear();
    for number in 1..=3 {
        legacy.etcd.push(legacy.lab.machine(&format!("service-{number}"), tools::KUBERNETES).await?);
    }
    let peer = |host: &Machine| format!("https://{}:2380", host.address());
    let peers =
        planner::text::joined(legacy.etcd.iter().map(|host| format!("{}={}", host.name(), peer(host))), ",");
    for (number, host) in legacy.etcd.iter().enumerate() {
        legacy.provision(host, &legacy.settings)?;
        std::fs::copy(tools::etcd(tools::ETCD)?, host.path("/usr/local/bin/etcd")?)?;
        std::fs::copy(tools::etcdutl(tools::ETCD)?, host.path("/usr/local/bin/etcdutl")?)?;
        let client = etcd_endpoint(host).to_string();
        let plain = [
            ("name", host.name()),
            ("data-dir", "/var/lib/etcd"),
            ("listen-client-urls", &client),
            ("advertise-client-urls", &client),
            ("listen-peer-urls", &peer(host)),
            ("initial-advertise-peer-urls", &peer(host)),
            ("initial-cluster", &peers),
            ("initial-cluster-state", "new"),
        ];
        let tls = [
            ("trusted-ca-file", "/etc/etcd/ca.crt"),
            ("cert-file", "/etc/etcd/peer.crt"),
            ("key-file", "/etc/etcd/peer.key"),
        ];
        let all = [("", &plain[..]), ("", &tls), ("peer-", &tls)].into_iter().flat_map(|(prefix, flags)| {
            flags.iter().map(move |(name, value)| (format!("{prefix}{name}"), value))
        });
        let object = |flags: &[(&str, &str)]| serde_json::Value::from_iter(flags.iter().copied());
        let (arguments, file) = match number {
            0 => (
                String::new(),
                all.map(|(name, value)| {
                    format!("{}={value}\n", clients::kubeadm::flags::etcd_variable(&name))
                })
                .collect(),
            ),
            1 => (all.map(|(name, value)| format!(" --{name} {value}")).collect(), String::new()),
            _ => {
                let mut config = object(&plain);
                (config["client-transport-security"], config["peer-transport-security"]) =
                    (object(&tls), object(&tls));
                host.write_with_mode("/etc/etcd.yaml", clients::yaml::to_string(&json!(config)), 0o644)?;
                (" --config-file /etc/etcd.yaml".into(), String::new())
            }
        };
        host.write("/etc/etcd.env", file)?;
        let unit = format!(
            "[Service]\nType=notify\nUser=etcd\nEnvironmentFile=/etc/etcd.env\nExecStart=/usr/local/bin/etcd{arguments}\n\
             Restart=always\n[Install]\nWantedBy=multi-user.target\n"
        );
        host.write_with_mode("/etc/systemd/system/etcd.service", unit, 0o644)?;
        host.sh("kubeadm init phase certs etcd-peer --kubernetes-version 1.34.3; useradd --system etcd
                 cp -r /etc/kubernetes/pki/etcd /etc/etcd; rm -r /etc/kubernetes/pki /etc/etcd/ca.key
                 mkdir -p /var/lib/etcd; chown -R etcd: /etc/etcd /var/lib/etcd; systemctl enable --now --no-block etcd")
            .await?;
    }
    let (kept, lost) = (&legacy.etcd[0], &legacy.etcd[1..]);
    legacy.members(kept).await?;
    legacy.etcd_at(kept).await?.client().put("key", "", None).await?;
    try_join_all(lost.iter().map(Machine::destroy)).await?;
    until_leaderless(&legacy, kept).await?;
    recover(kept, "--stop").await?.ok()?;
    kept.reboot().await?;
    assert!(kept.processes(&["etcd"])?.is_empty());
    recover(kept, "--lost service-2 service-3 --confirm-powered-off").await?.ok()?;
    for host in lost {
        host.power_on().await?;
        recover(host, "--rejoin").await?.ok()?;
        host.reboot().await?;
        legacy.members(host).await?;
    }
    lost[0].handoff(&["member", "replace", "service-2", "--force"]).await?.ok()?;
    assert!(legacy.etcd_at(&lost[1]).await?.get("key").await?.is_some());
    assert_whole(&legacy).await
}
