//! The files in `capi-templates/`, on a real API server.

use anyhow::{Context, Result, ensure};
use clients::yaml;
use lab::capi::Management;
use lab::kind::NODE_IMAGE;
use lab::network::Lab;
use lab::{scratch, wait};
use serde_json::{Value, json};

use crate::handoff::assert_says;

const COUNT: &str = "CONTROL_PLANE_MACHINE_COUNT";
const MEMBERS: &str = "ETCD_HANDOFF_MEMBERS";
const VARIABLES: [(&str, &str); 11] = [
    ("CLUSTER_NAME", "prod"),
    ("KUBERNETES_VERSION", "v1.34.3"),
    ("INFRASTRUCTURE", "Dev"),
    ("CONTROL_PLANE_HOST", "api.example"),
    ("LEGACY_ENDPOINT_HOST", "10.0.0.2"),
    ("POD_CIDR", "10.244.0.0/16"),
    ("SERVICE_CIDR", "10.96.0.0/12"),
    ("ETCD_ENDPOINTS", "10.0.0.3,[fd00::4]:2379"),
    ("ETCD_HANDOFF_URL", "https://files.example/etcd-handoff"),
    ("ETCD_HANDOFF_SHA256", "0000000000000000000000000000000000000000000000000000000000000000"),
    ("NODE_IMAGE", "node:v1.34.3"),
];

fn cluster_templates() -> Result<Vec<String>> {
    let paths = clients::files::entries(&scratch::repository().join("capi-templates"))?;
    let names = paths.iter().filter_map(|path| path.file_name()?.to_str().map(String::from));
    let names: Vec<_> = names.filter(|name| name.starts_with("cluster-template")).collect();
    ensure!(names.len() >= 5, "found only {names:?}");
    Ok(names)
}

/// Fills in `${NAME}` and `${NAME:=default}` for one machine, which spares the quick tests a build of clusterctl.
pub fn filled_in(template: &str) -> Result<String> {
    let text = std::fs::read_to_string(scratch::repository().join("capi-templates").join(template))?;
    let text = text
        .replace("${CONTROL_PLANE_MACHINE_COUNT/1/${ETCD_HANDOFF_MEMBERS:=3}}", "3")
        .replace("${ETCD_HANDOFF_MEMBERS:=${CONTROL_PLANE_MACHINE_COUNT/1/3}}", "1");
    let mut parts = text.split("${");
    let mut filled = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (variable, rest) = part.split_once('}').expect("a variable is closed");
        let (name, default) =
            variable.split_once(":=").map_or((variable, None), |(name, it)| (name, Some(it)));
        let given = VARIABLES.iter().find(|(known, _)| *known == name).map(|(_, value)| *value);
        filled.extend([given.or(default).unwrap_or_else(|| panic!("{template} needs {name}")), rest]);
    }
    Ok(filled)
}

pub async fn assert_valid(management: &Management, objects: &str) -> Result<()> {
    management
        .kubectl(&["create", "--dry-run=server", "--validate=strict", "-f", "-"], objects)
        .await?
        .ok()
        .map(drop)
}

pub fn assert_never_pruned(objects: &str) -> Result<()> {
    for document in yaml::parse(objects.as_bytes())? {
        let annotations = &document.value["metadata"]["annotations"];
        assert_eq!(annotations["argocd.argoproj.io/sync-options"], "Prune=false,Delete=false", "{objects}");
        assert_eq!(annotations["kustomize.toolkit.fluxcd.io/prune"], "disabled", "{objects}");
    }
    Ok(())
}

/// A ClusterClass with nothing but the shipped patch, applied as docs/templates.md says.
pub async fn create_patched_class(management: &Management) -> Result<()> {
    let reference = |group: &str, kind: &str| json!({"templateRef": {"apiVersion": format!("{group}.cluster.x-k8s.io/v1beta2"), "kind": kind, "name": "base"}});
    let mut control_plane = reference("controlplane", "KubeadmControlPlaneTemplate");
    control_plane["machineInfrastructure"] = reference("infrastructure", "DevMachineTemplate");
    let other_variable =
        json!({"name": "other", "required": false, "schema": {"openAPIV3Schema": {"type": "string"}}});
    let other_patch = json!({"name": "other", "enabledIf": "false", "definitions": [{
        "selector": {"apiVersion": "controlplane.cluster.x-k8s.io/v1beta2", "kind": "KubeadmControlPlaneTemplate", "matchResources": {"controlPlane": true}},
        "jsonPatches": [{"op": "remove", "path": "/spec/template/spec/rollout"}],
    }]});
    let docker = json!({"template": {"spec": {"backend": {"docker": {}}}}});
    let machine = json!({"template": {"spec": {"backend": {"docker": {"customImage": NODE_IMAGE}}}}});
    let config = json!({
        "clusterConfiguration": {"etcd": {"local": {"imageTag": format!("{}-0", lab::tools::ETCD)}}},
        "preKubeadmCommands": ["true"], "postKubeadmCommands": ["true"],
    });
    for (group, kind, spec) in [
        ("infrastructure.", "DevClusterTemplate", docker),
        ("infrastructure.", "DevMachineTemplate", machine),
        (
            "controlplane.",
            "KubeadmControlPlaneTemplate",
            json!({"template": {"spec": {"kubeadmConfigSpec": config}}}),
        ),
        (
            "",
            "ClusterClass",
            json!({
                "infrastructure": reference("infrastructure", "DevClusterTemplate"),
                "controlPlane": control_plane,
                "variables": [other_variable],
                "patches": [other_patch],
            }),
        ),
    ] {
        let object = json!({"apiVersion": format!("{group}cluster.x-k8s.io/v1beta2"), "kind": kind, "metadata": {"name": "base"}, "spec": spec});
        management.kubectl(&["create", "-f", "-"], &object.to_string()).await?.ok()?;
    }
    let patch = scratch::repository().join("capi-templates/clusterclass-patch.yaml");
    let arguments =
        ["patch", "clusterclass", "base", "--type=json", "--patch-file", &patch.to_string_lossy()];
    let patched = management.kubectl(&arguments, "").await?.ok()?;
    ensure!(!patched.stderr.contains("unknown field"), "{patched}");
    Ok(())
}

#[tokio::test]
async fn every_template_fits_cluster_apis_schemas() -> Result<()> {
    let management = Management::with_schemas().await?;
    for template in cluster_templates()? {
        let objects = filled_in(&template)?;
        assert_valid(&management, &objects).await?;
        assert_says(&objects, &["prekubeadm --members", "postkubeadm --hold"]);
        assert_never_pruned(&objects)?;
    }
    let misspelt = filled_in("cluster-template.yaml")?.replace("preKubeadmCommands", "preKubeadmCommand");
    assert!(assert_valid(&management, &misspelt).await.is_err(), "the validation is not strict");
    create_patched_class(&management).await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn clusterctl_the_webhooks_and_the_topology_controller_take_every_template() -> Result<()> {
    let management = Management::with_controllers(&Lab::bare()?).await?;
    for template in cluster_templates()? {
        let objects =
            management.generate_cluster("prod", &format!("capi-templates/{template}"), &VARIABLES).await?;
        assert_valid(&management, &objects).await?;
        if template.contains("download") {
            assert!(objects.contains(r#"exec $binary "$@""#), "clusterctl changed the script:\n{objects}");
        }
        assert_eq!(objects.contains("bootstrapTimeout: 1h20m0s"), template.contains("capd"), "{objects}");

        for (given, replicas, members) in [
            (&[][..], 3, 3),
            (&[(COUNT, "5")], 5, 5),
            (&[(COUNT, "3"), (MEMBERS, "1")], 3, 1),
            (&[(MEMBERS, "1")], 1, 1),
        ] {
            let variables = [&VARIABLES[..], given].concat();
            let objects = management
                .generate_cluster("prod", &format!("capi-templates/{template}"), &variables)
                .await?;
            let all = yaml::parse(objects.as_bytes())?;
            let spec =
                &all.iter().find(|it| it.kind() == "KubeadmControlPlane").context("none")?.value["spec"];
            assert_eq!(spec["replicas"], replicas, "{given:?}");
            let before = format!("prekubeadm --members {members} '10.0.0.3,[fd00::4]:2379' || exit 1");
            assert_says(&spec.to_string(), &[&before, "postkubeadm --hold || exit 1"]);
        }
    }

    create_patched_class(&management).await?;
    for (name, replicas, members, flag) in
        [("single", 1, None, ""), ("three", 3, None, " --members 3"), ("chosen", 3, Some(1), " --members 1")]
    {
        let spec = config_from_the_class(&management, name, replicas, members).await?;
        let hook = format!("etcd-handoff prekubeadm{flag} '10.0.0.3,[fd00::4]:2379' || exit 1");
        assert_eq!(spec["preKubeadmCommands"], json!(["true", hook]));
        assert_eq!(spec["postKubeadmCommands"], json!(["true", "etcd-handoff postkubeadm --hold || exit 1"]));
    }
    Ok(())
}

/// The KubeadmConfigSpec that the topology controller gives a new Cluster.
async fn config_from_the_class(
    management: &Management,
    name: &str,
    replicas: u8,
    members: Option<u8>,
) -> Result<Value> {
    let mut variables = vec![json!({"name": "etcdHandoffEndpoints", "value": "10.0.0.3,[fd00::4]:2379"})];
    variables.extend(members.map(|members| json!({"name": "etcdHandoffMembers", "value": members})));
    let cluster = json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "metadata": {"name": name},
        "spec": {"topology": {
            "classRef": {"name": "base"}, "version": "v1.34.3", "variables": variables,
            "controlPlane": {"replicas": replicas},
        }},
    });
    management.kubectl(&["create", "-f", "-"], &cluster.to_string()).await?.ok()?;
    wait::until("a KubeadmControlPlane from the class", async || {
        let all = management.list("kubeadmcontrolplanes.controlplane").await?;
        let own = all.iter().find(|it| it["metadata"]["labels"]["cluster.x-k8s.io/cluster-name"] == name);
        Ok(own.context("none yet")?["spec"]["kubeadmConfigSpec"].clone())
    })
    .await
}
