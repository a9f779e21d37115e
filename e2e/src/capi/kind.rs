//! A management cluster that kind has made, on which a Job has a real pod.

use anyhow::{Result, bail};
use serde_json::json;

use super::management::Home;
use super::{Management, Release};
use crate::cluster::create_with_kind;
use crate::loopback::ApiServer;
use crate::network::Lab;
use crate::pki::Pair;
use crate::{product, scratch, tools};

const NETWORK: &str = "/etc/cni/net.d/10-node-local.conflist";
/// What `generate job` names by default.
const JOB_IMAGE: &str = "etcd-handoff/job";

impl Management {
    /// Cluster API's managers still run as processes, since their images are in a registry.
    pub async fn on_kind(lab: &Lab) -> Result<Self> {
        let etcd = json!({"etcd": {"local": {"imageTag": format!("{}-0", tools::ETCD)}}});
        let node = create_with_kind(lab, "management", etcd).await?;
        let address = node.address();

        // In place of a network plugin and kube-proxy: pods get a route out, and the Service `kubernetes`.
        let mut network: serde_json::Value = serde_json::from_str(&node.read(NETWORK)?)?;
        network["plugins"][0]["ipMasq"] = json!(true);
        network["plugins"][0]["ipam"]["routes"] = json!([{"dst": "0.0.0.0/0"}]);
        node.write(NETWORK, network.to_string())?;
        node.sh(&format!("iptables -t nat -A PREROUTING -d 10.96.0.1 -p tcp -j DNAT --to {address}:6443"))
            .await?;

        let file = |name: &str| node.read(&format!("/etc/kubernetes/{name}"));
        let authority = Pair { certificate: file("pki/ca.crt")?, key: file("pki/ca.key")? };
        let server = ApiServer::existing(&file("admin.conf")?, format!("https://{address}:6443"), authority)?;
        let release = (Release::NEWEST, Release::NEWEST.api_version());
        Self::around(server, Home::Kind(node), release).await?.start_controllers().await
    }

    /// Builds `image/job.Dockerfile` around the binary under test, and gives the node that image.
    pub async fn load_the_jobs_image(&self, lab: &Lab) -> Result<()> {
        let Home::Kind(node) = &self.home else { bail!("this management cluster has no node") };
        let (engine, context) = (lab.engine()?, scratch::directory()?);
        std::fs::copy(product::binary()?, context.path().join("etcd-handoff"))?;
        let file = format!("--file={}/image/job.Dockerfile", scratch::repository().display());
        let (context, archive) = (context.path().to_string_lossy(), context.path().join("image.tar"));
        engine.docker(&["build", "--network=none", &file, "--tag", JOB_IMAGE, &context]).await?.ok()?;
        engine.docker(&["save", "--output", &archive.to_string_lossy(), JOB_IMAGE]).await?.ok()?;
        node.write("/var/job.tar", std::fs::read(archive)?)?;
        node.sh("ctr --namespace k8s.io images import /var/job.tar").await.map(drop)
    }
}
