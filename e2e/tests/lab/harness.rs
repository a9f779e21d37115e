//! The lab's own fixtures do what the other tests rely on.

use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::Result;
use clients::network;
use lab::cluster::{Layout, Legacy};
use lab::loopback::{ApiServer, ApiServerSpec, Etcd, EtcdSpec};
use lab::wait;

#[tokio::test]
async fn an_api_server_on_loopback_stores_in_its_etcd() -> Result<()> {
    let etcd = Etcd::start(EtcdSpec { members: 3, ..EtcdSpec::default() }).await?;
    let server = ApiServer::start(&etcd, ApiServerSpec::default()).await?;
    server.kubectl(&["create", "configmap", "sample"], "").await?.ok()?;
    assert!(etcd.connect(2).await?.get("/registry/configmaps/default/sample").await?.is_some());
    Ok(())
}

#[tokio::test]
async fn a_dropped_cluster_stops_listening() -> Result<()> {
    let etcd = Etcd::start(EtcdSpec { tls: false, ..EtcdSpec::default() }).await?;
    etcd.etcdctl(0, &["put", "key", "value"]).await?.ok()?;
    let address = (etcd.members[0].address, 2379);
    drop(etcd);
    assert!(TcpStream::connect(address).is_err());
    Ok(())
}

#[tokio::test]
async fn a_bare_machine_keeps_its_disk_and_not_its_run_directory() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(3)).await?;
    let (writer, machine) = (legacy.etcd_writer(&[])?, &legacy.etcd[1]);
    machine.write("/run/note", "")?;
    machine.cut_off().await?;
    machine.reconnect().await?;
    machine.reboot().await?;
    assert!(!machine.exists("/run/note"));
    assert_eq!(legacy.member_names(machine).await?, ["etcd-1", "etcd-2", "etcd-3"]);
    assert_eq!(machine.processes(&["etcd"])?.len(), 1);
    assert_eq!(writer.stop()?.lost_in(&legacy.etcd_at(machine).await?).await?, [""; 0]);
    Ok(())
}

/// Which of init's threads ends last is chance, so one round proves little.
#[tokio::test]
async fn a_destroyed_machine_answers_no_more() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(1)).await?;
    let machine = &legacy.etcd[0];
    let peer = SocketAddr::from((machine.address(), 2380));
    for round in 0..20 {
        wait::until("etcd to listen", async || network::knock(peer).await).await?;
        machine.destroy().await?;
        assert!(TcpStream::connect_timeout(&peer, Duration::from_millis(20)).is_err(), "round {round}");
        machine.power_on().await?;
    }
    Ok(())
}
