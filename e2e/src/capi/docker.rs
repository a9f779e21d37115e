//! Cluster API's stock Docker provider, on the lab's engine.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use clients::kube::name_of;

use super::{Management, Provider, Release};
use crate::cluster::Balancer;
use crate::kind::{BASE_IMAGE, NODE_IMAGE};
use crate::machine::Machine;
use crate::network::Lab;
use crate::process::output_of;
use crate::{scratch, tools};

/// The provider would pull this, so the lab makes an image of that name from the host's haproxy.
const BALANCER_IMAGE: &str = "kindest/haproxy:v20230606-42a2262b";
const BALANCER_IMAGE_RECIPE: &str = r#"
mkdir -p usr/local/bin usr/local/etc/haproxy
# The provider's configuration asks for more open files than a host may allow.
printf '#!%s\nexec %s -n 1000 "$@"\n' $(which sh haproxy) >usr/local/bin/haproxy
chmod +x usr/local/bin/haproxy
printf 'listen idle\n  bind :8404\n' >usr/local/etc/haproxy/haproxy.cfg
programs=$(which sh haproxy cp mkdir)
cp --dereference --parents $programs $(ldd $programs | grep -o '/lib[^ ]*' | sort -u) .
tar -c . | docker import --change "ENV PATH=/usr/local/bin:/usr/bin:/bin" - "$1"
"#;

pub async fn start_docker_provider(lab: &Lab, management: &mut Management) -> Result<()> {
    let (engine, root) = (lab.engine()?, scratch::directory()?);
    output_of(
        engine
            .command("sh")
            .args(["-ec", BALANCER_IMAGE_RECIPE, "recipe", BALANCER_IMAGE])
            .current_dir(&root),
    )?;
    // The provider runs it to see that a node's containerd is up.
    for image in [BASE_IMAGE, NODE_IMAGE] {
        engine.add_program(image, &tools::crictl()?, "crictl", image)?;
    }
    let mut command = engine.command(Release::NEWEST.manager(Provider::Docker)?);
    command.env("POD_IP", "127.0.0.1");
    management.start_manager(Provider::Docker, command).await
}

/// Keeps the provider's control planes behind another balancer too, as an operator does with the
/// legacy endpoint, and collects every container's logs. It returns only on an error.
pub async fn keep_behind(balancer: &Balancer, lab: &Lab, management: &Management) -> Result<()> {
    let mut known: BTreeMap<String, Machine> = BTreeMap::new();
    loop {
        let machines = management.list("machines").await?;
        for (_, gone) in known.extract_if(.., |name, _| machines.iter().all(|it| name_of(it) != name)) {
            balancer.remove(&gone).await?;
        }
        for machine in machines.iter().filter(|machine| machine["spec"]["providerID"].is_string()) {
            if !known.contains_key(name_of(machine)) {
                let container = lab.adopt(name_of(machine)).await?;
                if machine["metadata"]["labels"]["cluster.x-k8s.io/control-plane"].is_string() {
                    balancer.add(&container).await?;
                }
                known.insert(name_of(machine).into(), container);
            }
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
