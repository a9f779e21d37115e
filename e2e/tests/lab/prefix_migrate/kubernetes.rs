//! A real API server before and after the move.

use anyhow::Result;
use lab::loopback::{ApiServer, ApiServerSpec};
use lab::repair::{keys, objects};

use super::Store;

#[tokio::test]
async fn an_api_server_on_the_new_prefix_serves_every_object() -> Result<()> {
    let store = Store::start(&[]).await?;
    let encryption = objects::encryption_flag(store.etcd.directory(), &[("aescbc", "one")])?;
    let mut server =
        ApiServer::start(&store.etcd, ApiServerSpec { flags: vec![encryption], ..Default::default() })
            .await?;
    objects::create_secrets(&server.client, 50).await?;
    objects::Widgets::define(&server.client, "widgets").await?.create(200).await?;
    let flags = "--old-registry-prefix /registry/ --new-registry-prefix /moved/";
    assert_eq!(store.migrate(flags).await?.exited(3)?.refusals(), ["api-server-running"]);

    let before = objects::everything(&server).await?;
    assert!(before.len() > 400, "{}", before.len());
    server.kill();
    store.migrate(flags).await?.ok()?;
    server.flags.push("--etcd-prefix=/moved".into());
    server.restart().await?;
    assert_eq!(objects::everything(&server).await?, before);

    let deleted = store.migrate(&format!("{flags} --delete-only")).await?.ok()?;
    assert_eq!(deleted.json()["warnings"], serde_json::json!([]));
    assert_eq!(keys::count(&store.client, "/registry/").await?, 0);
    assert_eq!(objects::everything(&server).await?, before);
    Ok(())
}
