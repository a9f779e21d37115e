//! Objects that are not shown to be migrated keep their version listed.

use super::controller::MigrationApi;
use anyhow::Result;
use clients::kube::Resource;
use lab::repair::objects::GROUP;
use lab::{tools, wait};
use serde_json::json;

use super::{Cluster, controller};

#[tokio::test]
async fn an_object_whose_namespace_is_gone_is_named_by_every_method() -> Result<()> {
    let cluster = controller::serving(MigrationApi::V1alpha1, tools::KUBERNETES).await?;
    let client = &cluster.server.client;
    let widgets = cluster.old_widgets("widgets", 3).await?;
    let namespaces = Resource::new("v1", "namespaces");
    let shop = json!({"metadata": {"name": "shop"}});
    let in_shop = Resource::new(&format!("{GROUP}/v1"), "widgets").within("shop");
    client.create(&namespaces, &shop).await?;
    // The API server's 404 names the Namespace, which here is also the object's name.
    for name in ["shop", "other"] {
        let widget =
            json!({"apiVersion": format!("{GROUP}/v1"), "kind": "Widget", "metadata": {"name": name}});
        client.create(&in_shop, &widget).await?;
    }
    cluster.etcd.connect(0).await?.kv().delete("/registry/namespaces/shop", None).await?;
    let is_rejected = async || Ok(client.patch(&in_shop.named("shop"), &json!({})).await.is_err());
    wait::until_true("admission to miss the Namespace", is_rejected).await?;

    for method in ["controller", "auto", "rewrite"] {
        let ran = cluster.migrate(&format!("widgets --method {method}")).await?.exited(1)?;
        for name in ["shop/shop", "shop/other"] {
            assert!(
                ran.stderr.contains(&format!("{name} is still stored, but its Namespace is gone")),
                "{ran}"
            );
        }
        assert_eq!(widgets.stored_versions().await?, json!(["v1alpha1", "v1"]));
    }

    client.create(&namespaces, &shop).await?;
    cluster.migrate("widgets --method rewrite PROOF").await?.ok()?;
    assert_eq!(widgets.stored_versions().await?, json!(["v1"]));
    Ok(())
}

#[tokio::test]
async fn a_value_in_cbor_proves_nothing() -> Result<()> {
    let cluster = Cluster::start(&["--feature-gates=CBORServingAndStorage=true"]).await?;
    let widgets = cluster.old_widgets("widgets", 3).await?;
    let plan = cluster.migrate("widgets PROOF --dry-run").await?.ok()?;
    assert!(plan.json()["warnings"][0].to_string().contains("3 values in an encoding other"), "{plan}");

    let ran = cluster.migrate("widgets PROOF").await?.exited(1)?;
    assert!(ran.stderr.contains("such as CBOR, so the result is not proven"), "{ran}");
    assert_eq!(widgets.stored_versions().await?, json!(["v1alpha1", "v1"]));
    assert_eq!(cluster.account("widgets").await?["storedVersions"], json!(["v1"]));
    Ok(())
}
