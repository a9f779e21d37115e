//! A provider's file with a value of the wrong type, and with variables that clusterctl has yet to fill in.

use super::documents::Documents;

const CLOUD: &str = include_str!("../../../e2e/tests/lab/real/providers/cloud.yaml");
const CLASS: &str = concat!(
    include_str!("../../../e2e/tests/lab/real/providers/class.yaml"),
    "---\n",
    include_str!("../../../e2e/tests/lab/real/providers/topology.yaml")
);

fn edited(file: &str, old: &str, new: &str) -> anyhow::Result<Documents> {
    assert!(file.contains(old), "{old}");
    Documents::parse(file.replacen(old, new, 1).as_bytes(), "prod")
}

#[track_caller]
fn assert_errors(file: &str, cases: &[(&str, &str, &str)]) {
    for (old, new, expected) in cases {
        let error =
            format!("{:#}", edited(file, old, new).err().unwrap_or_else(|| panic!("{new} is accepted")));
        assert!(error.contains(expected) && !error.contains("hunter2"), "{new}: {error}");
    }
}

#[test]
fn a_value_of_the_wrong_type_is_an_error_that_names_the_object_and_the_field() {
    let (commands, region) = ("preKubeadmCommands: [", "region: somewhere");
    let with_object = |object: &str| format!("---\n{object}\n---\n");
    assert_errors(
        CLOUD,
        &[
            (
                "replicas: 3",
                "replicas: '3'",
                "in the KubeadmControlPlane prod, spec.replicas must be a whole number",
            ),
            ("replicas: 3", "replicas: -1", "spec.replicas must be a whole number"),
            ("version: v1.34.3", "version: 1.34", "spec.version must be text; put it in quotes"),
            (
                "[192.168.0.0/16]",
                "192.168.0.0/16",
                "in the Cluster prod, spec.clusterNetwork.pods.cidrBlocks must be a list",
            ),
            (
                commands,
                "postKubeadmCommands: login hunter2\n    preKubeadmCommands: [",
                "postKubeadmCommands must be a list",
            ),
            (commands, "preKubeadmCommands: [{login: hunter2}, ", "preKubeadmCommands[0] must be text"),
            (
                commands,
                "files: [{path: /a, content: 7}]\n    preKubeadmCommands: [",
                "files[0].content must be text",
            ),
            (
                "{cloud-provider: external}}",
                "{profiling: false}}",
                "controllerManager.extraArgs must be a mapping or a list",
            ),
            (
                "cluster-dns: 10.0.0.10",
                "v: 2",
                "nodeRegistration.kubeletExtraArgs must be a mapping or a list",
            ),
            ("dataDir: /var/lib/disk/etcd", "imageTag: 3.5", "etcd.local.imageTag must be text"),
            ("{name: prod}", "{name: prod, labels: {cni: true}}", "metadata.labels.cni must be text"),
            (
                region,
                "controlPlaneEndpoint: {host: a, port: '6443'}",
                "AWSCluster prod, spec.controlPlaneEndpoint.port must be a port",
            ),
            (region, "controlPlaneEndpoint: 'a:6443'", "spec.controlPlaneEndpoint must be a mapping"),
            (
                region,
                "network: {additionalControlPlaneIngressRules: [{fromPort: '22'}]}",
                "[0].fromPort must be a whole",
            ),
            (
                "---\n",
                &with_object("{kind: ClusterResourceSet, spec: {clusterSelector: all}}"),
                "clusterSelector must be a mapping",
            ),
            (
                "---\n",
                &with_object("{kind: ConfigMap, metadata: {annotations: a=b}}"),
                "annotations must be a mapping",
            ),
            (
                "---\n",
                &with_object("{kind: List, items: {kind: Secret}}"),
                "in the List, items must be a list",
            ),
        ],
    );
    let open_stack = CLOUD.replace("AWSCluster", "OpenStackCluster");
    assert_errors(&open_stack, &[(region, "disableAPIServerFloatingIP: 'true'", "must be true or false")]);
    assert_errors(
        CLASS,
        &[
            (
                "replicas: 3",
                "replicas: '3'",
                "in the Cluster prod, spec.topology.controlPlane.replicas must be",
            ),
            ("enabledIf: \"{{ .flatcar }}\"", "enabledIf: false", "spec.patches[0].enabledIf must be text"),
            (
                "{controlPlane: true}",
                "{controlPlane: 'true'}",
                "matchResources.controlPlane must be true or false",
            ),
            (
                "skipPhases: [preflight]",
                "skipPhases: preflight",
                "KubeadmControlPlaneTemplate shared, spec.template",
            ),
        ],
    );
}

#[test]
fn a_null_is_unset_and_so_is_a_variable() {
    let replicas = |value: &str| edited(CLOUD, "replicas: 3", &format!("replicas: {value}")).unwrap();
    assert_eq!(
        ["5", "", "${COUNT}"].map(|it| replicas(it).view().unwrap().control_plane.spec.replicas()),
        [5, 1, 1]
    );
    assert_eq!(replicas("${COUNT}").pair().1["spec"]["replicas"], "${COUNT}");

    let endpoint = |port| {
        let spec = format!("controlPlaneEndpoint: {{host: a, port: {port}}}");
        edited(CLOUD, "region: somewhere", &spec).unwrap().view().unwrap().endpoint().map(|it| it.to_string())
    };
    assert_eq!([endpoint("443"), endpoint("'${PORT:=6443}'")], [Some("a:443".into()), None]);
}
