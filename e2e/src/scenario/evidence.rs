//! What must be the same after a handoff, or after an abort, as before it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use clients::kube::{Client, Resource, has_condition, items, name_of};
use planner::text::is_listed;
use serde_json::{Value, json};

use crate::cluster::Legacy;
use crate::{kubelet, wait};

const MEMBERS: &str = "etcd's members";
const PASSWORD: &str = "ZnJvbSBiZWZvcmUgdGhlIGhhbmRvZmY=";

/// A Secret, a service-account token, and the objects that a plain `kubeadm init` would reset.
pub struct Evidence {
    token: String,
    objects: Vec<(Resource, Value)>,
}

impl Evidence {
    pub async fn plant(legacy: &Legacy) -> Result<Self> {
        let (api, name) = (legacy.api()?, format!("evidence-{:x}", fastrand::u32(..)));
        let (secrets, accounts) = (in_default("secrets"), in_default("serviceaccounts"));
        api.create(&secrets, &json!({"metadata": {"name": name}, "data": {"password": PASSWORD}})).await?;
        api.create(&accounts, &json!({"metadata": {"name": name}})).await?;
        let request = json!({"spec": {"expirationSeconds": 7200}});
        let issued = api.create(&accounts.named(&name).named("token"), &request).await?;
        let token = issued["status"]["token"].as_str().context("no token was issued")?.into();

        // kubeadm's defaults could be reset unnoticed, so change each first.
        let system = |version, plural, name| Resource::new(version, plural).within("kube-system").named(name);
        let (data, spec) = (json!({"data": {"note": "ours"}}), json!({"spec": {"minReadySeconds": 7}}));
        let mut addresses = vec![secrets.named(&name), system("v1", "configmaps", "kubelet-config")];
        for (address, change) in [
            (system("v1", "configmaps", "coredns"), &data),
            (system("v1", "configmaps", "kube-proxy"), &data),
            (system("apps/v1", "deployments", "coredns"), &spec),
            (system("apps/v1", "daemonsets", "kube-proxy"), &spec),
            (system("v1", "services", "kube-dns"), &json!({"spec": {"sessionAffinity": "ClientIP"}})),
        ] {
            api.patch(&address, change).await?;
            addresses.push(address);
        }
        let mut objects = Vec::new();
        for address in addresses {
            let object = api.get(&address).await?.with_context(|| format!("{address} is missing"))?;
            objects.push((address, substance(&object)));
        }
        Ok(Self { token, objects })
    }

    pub async fn verify(&self, legacy: &Legacy) -> Result<()> {
        let api = legacy.api()?;
        for (address, before) in &self.objects {
            let after = substance(&api.get(address).await?.unwrap_or_default());
            ensure!(after == *before, "{address} has changed from\n{before:#}\nto\n{after:#}");
        }
        let access = legacy.admin()?.with_token(&self.token);
        let reviews = Resource::new("authentication.k8s.io/v1", "selfsubjectreviews");
        let review =
            Client::new(access).create(&reviews, &json!({})).await.context("the old token is refused")?;
        let user = review["status"]["userInfo"]["username"].as_str().unwrap_or_default();
        ensure!(
            user.starts_with("system:serviceaccount:default:evidence-"),
            "the old token is taken for {user:?}"
        );
        Ok(())
    }
}

fn in_default(plural: &str) -> Resource {
    Resource::new("v1", plural).within("default")
}

/// An object without what controllers keep changing.
fn substance(object: &Value) -> Value {
    let (metadata, mut spec) = (&object["metadata"], object["spec"].clone());
    // API servers before 1.34 show a null here, and later ones leave it out.
    if let Some(template) = spec.pointer_mut("/template/metadata").and_then(Value::as_object_mut) {
        template.shift_remove("creationTimestamp");
    }
    json!({"uid": metadata["uid"], "labels": metadata["labels"], "data": object["data"], "spec": spec})
}

/// The members, the Nodes, the system's ConfigMaps and Secrets, and kubeadm's roles and bindings, to compare after an abort.
#[derive(Default)]
pub struct AsFound(BTreeMap<String, Value>);

impl AsFound {
    pub async fn note(legacy: &Legacy) -> Result<Self> {
        let (api, config_maps) = (legacy.api()?, Resource::new("v1", "configmaps"));
        let mut found = BTreeMap::from([(MEMBERS.into(), json!(legacy.members(&legacy.etcd[0]).await?))]);
        for collection in [
            Resource::new("v1", "nodes"),
            config_maps.within("kube-system"),
            config_maps.within("kube-public"),
            Resource::new("v1", "secrets").within("kube-system"),
        ] {
            for object in api.list(&collection, &[]).await? {
                let mut substance = substance(&object);
                // Controllers set these by themselves, some time after a Node or a namespace appears.
                substance["spec"] = object["spec"]["unschedulable"].clone();
                if let Some(labels) = substance["labels"].as_object_mut() {
                    labels.retain(|label, _| !label.starts_with("beta.kubernetes.io/"));
                }
                if let Some(data) = substance["data"].as_object_mut() {
                    data.retain(|key, _| !key.starts_with("jws-kubeconfig-"));
                }
                // A machine that fails says why, for the operator's view from the management cluster.
                if !is_listed("kube-root-ca.crt etcd-handoff-failure client-go-*", name_of(&object)) {
                    found.insert(collection.named(name_of(&object)).to_string(), substance);
                }
            }
        }
        for plural in ["roles", "rolebindings", "clusterroles", "clusterrolebindings"] {
            let all = api.list(&Resource::new("rbac.authorization.k8s.io/v1", plural), &[]).await?;
            for rule in all.iter().filter(|rule| name_of(rule).starts_with("kubeadm:")) {
                found.insert(
                    format!("{plural}/{}", name_of(rule)),
                    json!([rule["rules"], rule["subjects"], rule["roleRef"]]),
                );
            }
        }
        Ok(Self(found))
    }

    /// After a restore, which gives the members new IDs.
    pub async fn with_members_of(mut self, legacy: &Legacy) -> Result<Self> {
        self.0.insert(MEMBERS.into(), json!(legacy.members(&legacy.etcd[0]).await?));
        Ok(self)
    }

    pub async fn verify(&self, legacy: &Legacy) -> Result<()> {
        let now = wait::until("the legacy cluster to answer", async || Self::note(legacy).await).await?;
        for name in self.0.keys().chain(now.0.keys()) {
            let [before, after] = [self, &now].map(|found| found.0.get(name).unwrap_or(&Value::Null));
            ensure!(before == after, "{name} has changed from\n{before:#}\nto\n{after:#}");
        }
        Ok(())
    }
}

/// Waits until the Node is Ready. The check that it returns fails if the Node has been anything else
/// since, or if its kubelet no longer renews its lease, which the Node would show only much later.
pub async fn stays_ready(api: Client, node: &str) -> Result<impl Future<Output = Result<()>> + use<>> {
    let address = Resource::new("v1", "nodes").named(node);
    let node = node.to_owned();
    let since = wait::until("the Node to be Ready", async || ready_since(&api, &address).await).await?;
    Ok(async move {
        next_renewal(&api, &node).await?;
        ensure!(ready_since(&api, &address).await? == since, "{address} was not Ready for a time");
        Ok(())
    })
}

pub(super) async fn next_renewal(api: &Client, node: &str) -> Result<()> {
    let lease = kubelet::node_leases().named(node);
    let renewed =
        async || anyhow::Ok(api.get(&lease).await?.unwrap_or_default()["spec"]["renewTime"].clone());
    let last = renewed().await?;
    let again = async || (renewed().await? != last).then_some(()).context("it is not renewed");
    wait::until(&format!("a renewal of {lease}"), again).await
}

/// Waits until a controller manager has made a new Deployment's pod, and a scheduler has judged it.
/// No Node suits the pod, so this needs no image and no real kubelet.
pub async fn a_deployment_works(api: &Client) -> Result<()> {
    let name = format!("trial-{:x}", fastrand::u32(..));
    let (deployments, labels) =
        (Resource::new("apps/v1", "deployments").within("default"), json!({"run": name}));
    let pod = json!({"nodeSelector": labels, "containers": [{"name": "none", "image": "lab/none"}]});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    api.create(&deployments, &json!({"metadata": {"name": name}, "spec": spec})).await?;
    wait::until_true("a Deployment's pod to be made and judged", async || {
        let pods = api.list(&in_default("pods"), &[("labelSelector", &format!("run={name}"))]).await?;
        Ok(pods.iter().any(|pod| pod["status"]["conditions"][0]["reason"] == "Unschedulable"))
    })
    .await?;
    api.delete(&deployments.named(&name), None).await.map(drop)
}

async fn ready_since(api: &Client, node: &Resource) -> Result<Value> {
    let object = api.get(node).await?.unwrap_or_default();
    ensure!(has_condition(&object, "Ready"), "{node} is not Ready");
    let ready = items(&object["status"]["conditions"]).iter().find(|condition| condition["type"] == "Ready");
    Ok(ready.map(|condition| condition["lastTransitionTime"].clone()).unwrap_or_default())
}
