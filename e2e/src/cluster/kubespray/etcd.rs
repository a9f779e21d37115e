//! Two etcd clusters of one member, one of them for Events: host services that only variables configure.

use anyhow::Result;
use clients::etcd::{Connection, Endpoint};
use serde_json::{Value, json};

use super::EVENTS_PORT;
use crate::cluster::{Legacy, etcd_endpoint};
use crate::machine::Machine;
use crate::{tools, wait};

const CERTIFICATES: &str = "/etc/ssl/etcd/ssl";
const PROGRAM: &str = "/usr/local/bin/etcd";

pub async fn start(legacy: &mut Legacy, machine: &Machine) -> Result<()> {
    make_certificates(machine).await?;
    for (secret, file) in [("etcd/ca.crt", "ca.pem"), ("etcd/ca.key", "ca-key.pem")] {
        legacy.secrets.push((secret, machine.read(&format!("{CERTIFICATES}/{file}"))?));
    }
    std::fs::copy(tools::etcd(legacy.settings.etcd)?, machine.path(PROGRAM)?)?;
    for (suffix, client_port, peer_port) in [("", 2379, 2380), ("-events", EVENTS_PORT, 2382)] {
        let service = format!("etcd{suffix}");
        let variables = variables(machine, suffix, client_port, peer_port);
        machine.write_with_mode(&format!("/etc/{service}.env"), variables, 0o640)?;
        start_service(machine, &service).await?;
        let endpoint = Endpoint::at(machine.address().into(), client_port);
        let connection = Connection::new(&endpoint, &legacy.etcd_credentials()?).await?;
        wait::until(&format!("{service} to serve"), async || Ok(connection.current_revision().await?))
            .await?;
    }
    legacy.etcd.push(machine.clone());
    Ok(())
}

/// `etcd.external` in the ClusterConfiguration.
pub fn external(machine: &Machine) -> Value {
    let client = format!("{CERTIFICATES}/node-{}", machine.name());
    json!({
        "endpoints": [etcd_endpoint(machine)],
        "caFile": format!("{CERTIFICATES}/ca.pem"),
        "certFile": format!("{client}.pem"),
        "keyFile": format!("{client}-key.pem"),
    })
}

/// With openssl, since its keys and its CA differ in form from kubeadm's.
async fn make_certificates(machine: &Machine) -> Result<()> {
    let (host, address) = (machine.name(), machine.address());
    let script = format!(
        "mkdir -p {CERTIFICATES}; cd {CERTIFICATES}
        openssl req -x509 -newkey rsa:2048 -noenc -days 36500 -subj /CN=etcd-ca -keyout ca-key.pem -out ca.pem
        for role in member admin node; do
          openssl req -x509 -newkey rsa:2048 -noenc -days 36500 -subj /CN=etcd-$role-{host} \
            -CA ca.pem -CAkey ca-key.pem -keyout $role-{host}-key.pem -out $role-{host}.pem \
            -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=clientAuth,serverAuth \
            -addext subjectAltName=DNS:localhost,DNS:{host},IP:{address},IP:127.0.0.1
        done"
    );
    machine.sh(&script).await.map(drop)
}

fn variables(machine: &Machine, suffix: &str, client_port: u16, peer_port: u16) -> String {
    let (host, address) = (machine.name(), machine.address());
    let [client, peer] = [client_port, peer_port].map(|port| format!("https://{address}:{port}"));
    let local = format!("https://127.0.0.1:{client_port}");
    let tls = ["ETCD", "ETCD_PEER"].map(|side| {
        format!(
            "\
{side}_CLIENT_CERT_AUTH=true
{side}_TRUSTED_CA_FILE={CERTIFICATES}/ca.pem
{side}_CERT_FILE={CERTIFICATES}/member-{host}.pem
{side}_KEY_FILE={CERTIFICATES}/member-{host}-key.pem
"
        )
    });
    let tls = tls.concat();
    format!(
        "\
ETCD_NAME=etcd1{suffix}
ETCD_DATA_DIR=/var/lib/etcd{suffix}
ETCD_LISTEN_CLIENT_URLS={client},{local}
ETCD_ADVERTISE_CLIENT_URLS={client}
ETCD_LISTEN_PEER_URLS={peer}
ETCD_INITIAL_ADVERTISE_PEER_URLS={peer}
ETCD_INITIAL_CLUSTER=etcd1{suffix}={peer}
ETCD_INITIAL_CLUSTER_STATE=new
ETCD_INITIAL_CLUSTER_TOKEN=k8s_etcd{suffix}

ETCD_HEARTBEAT_INTERVAL=250
ETCD_ELECTION_TIMEOUT=5000
ETCD_PROXY=off
ETCD_METRICS=basic
ETCD_LOG_LEVEL=info
ETCD_AUTO_COMPACTION_RETENTION=8
ETCD_SNAPSHOT_COUNT=100000
ETCD_MAX_SNAPSHOTS=5
ETCD_MAX_WALS=5
ETCD_QUOTA_BACKEND_BYTES=2147483648
ETCD_MAX_REQUEST_BYTES=1572864
ETCD_EXPERIMENTAL_INITIAL_CORRUPT_CHECK=True
ETCD_EXPERIMENTAL_WATCH_PROGRESS_NOTIFY_INTERVAL=5s

{tls}
# For etcdctl
ETCDCTL_ENDPOINTS={local}
ETCDCTL_CACERT={CERTIFICATES}/ca.pem
ETCDCTL_CERT={CERTIFICATES}/admin-{host}.pem
ETCDCTL_KEY={CERTIFICATES}/admin-{host}-key.pem
"
    )
}

/// It starts again ten seconds after it ends, also once its member has been removed.
async fn start_service(machine: &Machine, service: &str) -> Result<()> {
    if machine.is_bare() {
        let forever = format!("while :; do (set -a; . /etc/{service}.env; exec {PROGRAM}); sleep 10; done");
        return machine
            .sh(&format!("setsid sh -c '{forever}' >>/var/log/{service}.log 2>&1 &"))
            .await
            .map(drop);
    }
    let unit = format!(
        "[Service]\nType=notify\nEnvironmentFile=/etc/{service}.env\nExecStart={PROGRAM}\nRestart=always\nRestartSec=10\n\
         [Install]\nWantedBy=multi-user.target\n"
    );
    machine.write_with_mode(&format!("/etc/systemd/system/{service}.service"), unit, 0o644)?;
    machine.sh(&format!("systemctl enable --now {service}")).await.map(drop)
}
