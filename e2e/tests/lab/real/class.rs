//! A Cluster that comes from a ClusterClass.

use anyhow::Result;
use etcd_handoff::kube::name_of;
use etcd_handoff::yaml;
use serde_json::json;

use super::*;
use crate::capi::operator::patched;
use crate::handoff::assert_says;

const CLASS: &str = include_str!("providers/class.yaml");
const TOPOLOGY: &str = include_str!("providers/topology.yaml");

async fn generate_with(node: &Machine, cluster: &str, class: &str) -> Result<Ran> {
    node.write("/run/class.yaml", class)?;
    generate(node, cluster, &["--class=/run/class.yaml", "--hold"]).await
}

pub async fn is_copied_or_refused(node: &Machine) -> Result<()> {
    assert_says(&generate(node, TOPOLOGY, &[]).await?.exited(1)?.stderr, &["\"shared\"", "--class FILE"]);
    let only_the_class = CLASS.split("\n---\n").next().unwrap();
    assert_says(
        &generate_with(node, TOPOLOGY, only_the_class).await?.exited(1)?.stderr,
        &["KubeadmControlPlaneTemplate"],
    );

    let copy = generate_with(node, TOPOLOGY, CLASS).await?.ok()?.stdout;
    let names: Vec<_> =
        yaml::parse(copy.as_bytes())?.iter().map(|it| name_of(&it.value).to_owned()).collect();
    assert_eq!(names, ["prod-shared", "prod-shared", "prod-shared", "prod-shared", "prod"]);
    let topology = &object(&copy, "Cluster")["spec"]["topology"];
    assert_eq!(
        (&topology["classRef"]["name"], &topology["version"]),
        (&json!("prod-shared"), &json!("v1.34.3"))
    );
    assert_says(&copy, &["etcd-handoff prekubeadm --members 3", "postkubeadm --hold", "1h0m0s"]);
    assert_eq!(
        items(&check(node, &copy).await?.ok()?.json()["changes"]).len(),
        2,
        "etcd's members, and provider-id"
    );
    for same in [format!("{CLASS}---\n{TOPOLOGY}"), copy.clone()] {
        assert_eq!(generate(node, &same, &["--hold"]).await?.ok()?.stdout, copy);
    }

    let flatcar = generate_with(node, &TOPOLOGY.replace("value: false", "value: true"), CLASS).await?.ok()?;
    assert_says(&flatcar.stdout, &["preKubeadmCommands/-", "PATH=$PATH:/opt/bin etcd-handoff prekubeadm"]);
    // Its files are not in the way, as long as the cluster has none to add.
    let unknown_file =
        generate_with(node, TOPOLOGY, &CLASS.replace("regexReplaceAll", "mustRegexReplaceAll"))
            .await?
            .ok()?;
    assert_says(&unknown_file.stderr, &["is not judged", "the patch files"]);
    let extension =
        json!({"spec": {"patches": [{"name": "far", "external": {"generatePatchesExtension": "x"}}]}});
    for class in [
        CLASS.replace("{{ .flatcar }}", "{{ sha1sum .banner }}"),
        patched(CLASS, "ClusterClass", &extension)?,
    ] {
        assert_says(
            &generate_with(node, TOPOLOGY, &class).await?.exited(3)?.stderr,
            &["class-not-understood"],
        );
    }
    Ok(())
}
