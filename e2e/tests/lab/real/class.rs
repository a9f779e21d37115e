//! A Cluster that comes from a ClusterClass.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clients::kube::name_of;
use clients::yaml;
use lab::capi::{LabProvider, Management};
use lab::cluster::{Layout, Legacy};
use lab::network::Lab;
use lab::scenario::{Evidence, arm_retirement};
use lab::wait;
use serde_json::json;

use super::*;
use crate::capi::generate::customised;
use crate::capi::operator::{CONTROL_PLANES, LONG, NAME, Operator, patched};
use crate::handoff::assert_says;

pub const CLASS: &str = include_str!("providers/class.yaml");
pub const TOPOLOGY: &str = include_str!("providers/topology.yaml");

async fn generate_with(node: &Machine, cluster: &str, class: &str) -> Result<Ran> {
    node.write("/run/class.yaml", class)?;
    generate(node, cluster, &["--class=/run/class.yaml"]).await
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
        assert_eq!(generate(node, &same, &[]).await?.ok()?.stdout, copy);
    }

    let elsewhere = CLASS
        .replace("metadata: {name: shared}", "metadata: {name: shared, namespace: classes}")
        .replace("\n  variables:\n", "\n  kubernetesVersions: [v1.35.0]\n  variables:\n");
    let from_afar = TOPOLOGY.replace("{name: shared}", "{name: shared, namespace: classes}");
    assert_eq!(generate_with(node, &from_afar, &elsewhere).await?.ok()?.stdout, copy);
    let two = format!("{TOPOLOGY}---\n{}", TOPOLOGY.replace("name: prod", "name: other"));
    assert_says(
        &generate_with(node, &two, CLASS).await?.exited(1)?.stderr,
        &["another Cluster of the class"],
    );
    assert_says(&generate(node, "{kind: List, items: [7]}", &[]).await?.exited(1)?.stderr, &["no `kind`"]);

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

/// The KubeadmControlPlane that the topology controller has made for a Cluster.
async fn control_plane_of(management: &Management, cluster: &str) -> Result<Value> {
    wait::until("a KubeadmControlPlane from the class", async || {
        let all = management.list(CONTROL_PLANES).await?;
        all.into_iter()
            .find(|it| it["metadata"]["labels"]["cluster.x-k8s.io/cluster-name"] == cluster)
            .context("none yet")
    })
    .await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn its_copy_moves_one_cluster_and_leaves_the_others_alone() -> Result<()> {
    let lab = Lab::bare()?;
    let legacy = Legacy::start(&lab, Layout::Stacked(1), customised()).await?;
    let management = Management::with_controllers(&lab).await?;
    let (node, operator) = (&legacy.control_planes[0], Operator { legacy: &legacy, management: &management });
    operator.apply(&format!("{CLASS}---\n{}", TOPOLOGY.replace("name: prod", "name: other"))).await?;
    let other = control_plane_of(&management, "other").await?;
    let exported = [
        "get",
        "clusterclasses,kubeadmcontrolplanetemplates,devclustertemplates,devmachinetemplates",
        "-o=yaml",
    ];
    let exported = management.kubectl(&exported, "").await?.ok()?.stdout;

    node.write("/run/class.yaml", &exported)?;
    node.write(
        "/run/flatcar.yaml",
        TOPOLOGY.replace("name: prod", "name: flatcar").replace("value: false", "value: true"),
    )?;
    operator
        .apply(
            &node
                .sh("etcd-handoff generate template flatcar --from /run/flatcar.yaml --class /run/class.yaml")
                .await?,
        )
        .await?;
    let flatcar = control_plane_of(&management, "flatcar").await?["spec"]["kubeadmConfigSpec"].take();
    let hook = format!(
        "PATH=$PATH:/opt/bin etcd-handoff prekubeadm --members 3 'https://{}:2379' || exit 1",
        node.address()
    );
    assert_eq!(
        (&flatcar["format"], &flatcar["preKubeadmCommands"]),
        (&json!("ignition"), &json!(["echo 1.34", hook]))
    );
    assert_eq!(control_plane_of(&management, "other").await?["spec"], other["spec"]);
    management.kubectl(&["delete", "cluster", "other", "flatcar"], "").await?.ok()?;

    let template = operator.generate_template(TOPOLOGY, &["--class=/run/class.yaml", "--no-hold"]).await?;
    check(node, &template).await?.ok()?;
    let provider = LabProvider::new(&lab, &management, &legacy.balancer);
    let scenario = async {
        let (evidence, writer) = (Evidence::plant(&legacy).await?, legacy.api_writer()?);
        operator.create_secrets(true).await?;
        arm_retirement(&legacy).await?;
        let _open_gate = operator.start_open_gate(&[])?;
        operator.apply(&template).await?;
        wait::within(LONG, "KubeadmControlPlane to adopt the cluster", async || {
            tokio::time::sleep(Duration::from_secs(2)).await;
            let status = control_plane_of(&management, NAME).await?["status"].take();
            ensure!(status["initialization"]["controlPlaneInitialized"] == true, "it has not");
            Ok(())
        })
        .await?;
        operator.ensure_none_lost(writer).await?;
        evidence.verify(&legacy).await?;
        let names = Vec::from_iter(operator.uids().await?.into_keys());
        let new = provider.machine(&names[0])?;
        assert_eq!(
            (legacy.member_names(&new).await?, new.read("/etc/lab/banner")?.trim()),
            (names, "site: prod")
        );
        the_shared_class_is_judged_before_the_cluster_goes_to_it(&management, &new, &exported).await
    };
    provider.serve(operator.keeping_evidence(scenario)).await
}

/// The commands of docs/templates.md.
async fn the_shared_class_is_judged_before_the_cluster_goes_to_it(
    management: &Management,
    new: &Machine,
    class: &str,
) -> Result<()> {
    let cluster = management.kubectl(&["get", "cluster", NAME, "-o=yaml"], "").await?.ok()?.stdout;
    new.write("/run/class.yaml", class)?;
    new.write(TEMPLATE, cluster.replace("name: prod-shared", "name: shared"))?;
    let flags = ["--class=/run/class.yaml", "--skip-check=hooks,handoff-complete"];
    let judged = new.handoff(&[&["check", "--template", TEMPLATE], &flags[..]].concat()).await?;
    assert_says(
        &judged.json()["changes"].to_string(),
        &["--audit-policy-file", "kube-scheduler --profiling"],
    );
    assert!(judged.exited(3)?.refusals().contains(&"encryption".into()));

    management
        .patch("clusters", NAME, &json!({"spec": {"topology": {"classRef": {"name": "shared"}}}}))
        .await?;
    wait::until_true("the hooks to go", async || {
        Ok(!control_plane_of(management, NAME).await?["spec"].to_string().contains("prekubeadm"))
    })
    .await
}
