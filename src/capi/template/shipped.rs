//! Renders `capi-templates/*.yaml` from `capi-templates/source/` and the hooks that `generate
//! template` writes, and fails if they differ. `UPDATE_TEMPLATES=1 cargo test shipped` rewrites them.

use std::path::Path;

use clients::yaml::{self, Document};
use serde_json::json;

use super::built_in_add_ons::{SKIP_CORE_DNS, SKIP_KUBE_PROXY};
use super::class::go_template;
use super::documents::Documents;
use super::hooks::{Download, Hooks, hold_flag};
use super::metadata::Field;
use super::{pruning, v1beta1};

/// clusterctl's default count is 1, so a count of 1 is treated as unset and becomes 3.
const REPLICAS: &str = "${CONTROL_PLANE_MACHINE_COUNT/1/${ETCD_HANDOFF_MEMBERS:=3}}";
const MEMBERS_FLAG: &str = " --members ${ETCD_HANDOFF_MEMBERS:=${CONTROL_PLANE_MACHINE_COUNT/1/3}}";
/// With one replica the hook gets no `--members`, so that it refuses to lower the fault tolerance.
const MEMBERS_FLAG_OF_A_CLASS: &str = "{{ with .etcdHandoffMembers }} --members {{ . }}\
    {{ else }}{{ with .builtin.controlPlane.replicas }}{{ if ne (print .) `1` }} --members {{ . }}\
    {{ end }}{{ end }}{{ end }}";

fn hooks() -> Hooks {
    Hooks {
        etcd_endpoints: vec!["${ETCD_ENDPOINTS}".into()],
        members_flag: MEMBERS_FLAG.into(),
        hold_flag: hold_flag(true),
        ..Hooks::default()
    }
}

fn render(source: &str, hooks: &Hooks, change: impl FnOnce(&mut Documents)) -> String {
    let source: String = source.split_inclusive('\n').skip_while(|line| line.starts_with('#')).collect();
    let source = source.replace("${CONTROL_PLANE_MACHINE_COUNT:=3}", REPLICAS);
    let mut documents = Documents::parse(source.as_bytes(), "${CLUSTER_NAME}").unwrap();
    change(&mut documents);
    hooks.install(documents.config_spec());
    // These files know nothing of the images that run.
    [SKIP_CORE_DNS, SKIP_KUBE_PROXY]
        .into_iter()
        .for_each(|it| documents.set_metadata(Field::Annotations, it, ""));
    documents.values().for_each(pruning::prevent);
    yaml::join(&documents.finish(&mut Vec::new()).unwrap())
}

fn cluster_class_patch() -> String {
    let hooks = Hooks {
        etcd_endpoints: vec!["{{ .etcdHandoffEndpoints }}".into()],
        members_flag: MEMBERS_FLAG_OF_A_CLASS.into(),
        hold_flag: "{{ if not .etcdHandoffNoHold }} --hold{{ end }}".into(),
        ..Hooks::default()
    };
    let [before, after] = hooks.commands(false);
    let append = |(field, command): (&str, String)| {
        let path = format!("/spec/template/spec/kubeadmConfigSpec/{field}/-");
        json!({"op": "add", "path": path, "valueFrom": {"template": command}})
    };
    let endpoints = json!({
        "name": "etcdHandoffEndpoints",
        "required": false,
        "schema": {"openAPIV3Schema": {
            "type": "string",
            "description": "The legacy etcd's endpoints, separated by commas. Leave it unset for a new cluster.",
            "pattern": r"^[\]\[A-Za-z0-9.:/,_-]+$",
        }},
    });
    let members = json!({
        "name": "etcdHandoffMembers",
        "required": false,
        "schema": {"openAPIV3Schema": {
            "type": "integer",
            "description": "How many new control planes vote before any legacy member goes. Unset, it is the control plane's replicas.",
            "enum": [1, 3, 5, 7],
        }},
    });
    let no_hold = json!({
        "name": "etcdHandoffNoHold",
        "required": false,
        "schema": {"openAPIV3Schema": {
            "type": "boolean",
            "description": "Remove the legacy members without waiting for `finish`.",
        }},
    });
    let patch = json!({
        "name": "etcdHandoff",
        "enabledIf": "{{ if .etcdHandoffEndpoints }}true{{ end }}",
        "definitions": [{
            "selector": {
                "apiVersion": "controlplane.cluster.x-k8s.io/v1beta2",
                "kind": "KubeadmControlPlaneTemplate",
                "matchResources": {"controlPlane": true},
            },
            "jsonPatches": [append(before), append(after)],
        }],
    });
    let operations =
        [("variables", endpoints), ("variables", members), ("variables", no_hold), ("patches", patch)]
            .map(|(list, value)| json!({"op": "add", "path": format!("/spec/{list}/-"), "value": value}));
    Document::new(json!(operations)).text()
}

#[test]
fn the_class_patch_asks_for_the_replicas_and_holds_unless_told_otherwise() {
    let operations = yaml::parse(cluster_class_patch().as_bytes()).unwrap().remove(0).value;
    let patches = &operations[3]["value"]["definitions"][0]["jsonPatches"];
    for (mut variables, replicas, members, hold) in [
        (json!({}), json!(5), " --members 5", " --hold"),
        (json!({}), json!(1), "", " --hold"),
        (json!({}), json!(null), "", " --hold"),
        (json!({"etcdHandoffMembers": 1, "etcdHandoffNoHold": true}), json!(3), " --members 1", ""),
    ] {
        variables["etcdHandoffEndpoints"] = json!("a");
        variables["builtin"] = json!({"controlPlane": {"replicas": replicas}});
        let rendered = |at: usize| {
            go_template::render(patches[at]["valueFrom"]["template"].as_str().unwrap(), &variables).unwrap()
        };
        assert_eq!(rendered(0), format!("etcd-handoff prekubeadm{members} 'a' || exit 1"));
        assert_eq!(rendered(1), format!("etcd-handoff postkubeadm{hold} || exit 1"));
    }
}

#[test]
fn the_shipped_templates_match_their_source() {
    let neutral = include_str!("../../../capi-templates/source/control-plane.yaml");
    let capd = include_str!("../../../capi-templates/source/capd.yaml")
        .replace("bootstrapTimeout: ", "bootstrapTimeout: 1h");
    let download = Download { url: "${ETCD_HANDOFF_URL}".into(), sha256: "${ETCD_HANDOFF_SHA256}".into() };
    let shipped = [
        ("cluster-template", render(neutral, &hooks(), |_| {})),
        (
            "cluster-template-v1beta1",
            render(neutral, &hooks(), |all| all.values().for_each(v1beta1::convert)),
        ),
        (
            "cluster-template-ignition",
            render(neutral, &hooks(), |all| all.config_spec()["format"] = json!("ignition")),
        ),
        (
            "cluster-template-download",
            render(neutral, &Hooks { download: Some(download), ..hooks() }, |_| {}),
        ),
        ("cluster-template-capd", render(&capd, &hooks(), |_| {})),
        ("clusterclass-patch", cluster_class_patch()),
    ];
    for (name, text) in shipped {
        let text = format!(
            "# Generated by src/capi/template/shipped.rs. docs/templates.md explains its use.\n{text}"
        );
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("capi-templates/{name}.yaml"));
        if std::env::var_os("UPDATE_TEMPLATES").is_some() {
            std::fs::write(&path, &text).unwrap();
        }
        let found = std::fs::read_to_string(&path).unwrap_or_default();
        assert_eq!(found, text, "{name}.yaml is stale; run UPDATE_TEMPLATES=1 cargo test shipped");
    }
}
