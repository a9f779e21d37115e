//! Workloads, volumes and add-ons: what the plan names, and what `generate template` provides for.

use anyhow::Result;
use clients::kube::name_of;
use clients::kubeadm::CONTROL_PLANE_LABEL;
use lab::capi::{ApiVersion, Management};
use lab::cluster::{Layout, Legacy, Settings, flags};
use lab::network::Lab;
use lab::wait;
use serde_json::json;

use super::class::{CLASS, TOPOLOGY};
use super::*;
use crate::capi::drain::local_volume;
use crate::capi::generate::{ENCRYPTION_CONFIG, customised};
use crate::capi::operator::patched;
use crate::capi::templates::assert_valid;
use crate::handoff::{assert_says, refused};

const BARE_METAL: &str = include_str!("providers/bare-metal.yaml");
const SKIP_CORE_DNS: &str = "controlplane.cluster.x-k8s.io/skip-coredns";
const SKIP_KUBE_PROXY: &str = "controlplane.cluster.x-k8s.io/skip-kube-proxy";
pub const INGRESS_ROLE: &str = "node-role.kubernetes.io/ingress";

async fn create(node: &Machine, objects: &[Value]) -> Result<()> {
    node.write(
        "/run/objects.json",
        json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
    )?;
    kubectl(node, "-n default create -f /run/objects.json").await.map(drop)
}

/// `pod` is the spec of its pods, which tolerate every taint unless it says otherwise.
pub fn workload(kind: &str, name: &str, mut pod: Value) -> Value {
    let labels = json!({"run": name});
    for (field, usual) in [
        ("containers", json!([{"name": "app", "image": "app"}])),
        ("tolerations", json!([{"operator": "Exists"}])),
    ] {
        pod.as_object_mut().unwrap().entry(field).or_insert(usual);
    }
    let mut template = json!({"metadata": {"labels": labels}, "spec": pod});
    if kind.ends_with("Job") {
        template["spec"]["restartPolicy"] = json!("Never");
    }
    let (version, spec) = match kind {
        "Pod" => ("v1", pod),
        "Job" => ("batch/v1", json!({"suspend": true, "template": template})),
        "CronJob" => {
            ("batch/v1", json!({"schedule": "0 0 29 2 *", "jobTemplate": {"spec": {"template": template}}}))
        }
        "ReplicationController" => ("v1", json!({"replicas": 0, "template": template})),
        _ => ("apps/v1", json!({"selector": {"matchLabels": labels}, "template": template})),
    };
    json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn on_host(name: &str) -> Value {
    json!({"nodeSelector": {"kubernetes.io/hostname": name}})
}

fn tied(plan: &Ran) -> Vec<String> {
    let line = |it: &Value| {
        ["goesWith", "kind", "name"].map(|field| it[field].as_str().unwrap_or_default()).join(" ")
    };
    items(&plan.json()["workloads"]).iter().map(line).collect()
}

/// Every kind of object that can be tied to a host.
async fn names_what_is_tied(settings: Settings) -> Result<Legacy> {
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), settings).await?;
    let node = &legacy.control_planes[0];
    let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    let metadata = json!({"name": "worker", "labels": {"kubernetes.io/hostname": "worker"}});
    let worker = json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": ready});
    let mut database = workload("StatefulSet", "db", json!({}));
    let [mut bound, mut claim] = local_volume("db-data", "legacy-1");
    bound["spec"]["claimRef"] = json!({"namespace": "default", "name": "data-db-0"});
    claim["metadata"]["name"] = json!("data-db-0");
    database["spec"]["replicas"] = json!(0);
    database["spec"]["volumeClaimTemplates"] = json!([{"metadata": {"name": "data"}, "spec": claim["spec"]}]);
    let ([mut spare, _], [of_the_worker, _]) =
        (local_volume("spare", "legacy-1"), local_volume("cache", "worker"));
    spare["spec"]["claimRef"] = Value::Null;
    let uploads = json!({
        "nodeSelector": {CONTROL_PLANE_LABEL: ""},
        "volumes": [{"name": "host", "hostPath": {"path": "/srv/uploads"}}],
        "containers": [{"name": "app", "image": "app", "volumeMounts": [{"name": "host", "mountPath": "/a"}]}],
    });
    let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["legacy-1"]}]});
    let by_name = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});
    let placed = || json!({"nodeName": "legacy-1"});
    let mut of_an_operator = workload("Pod", "run-1", placed());
    of_an_operator["metadata"]["ownerReferences"] = json!([{"apiVersion": "example.com/v1", "kind": "Runner", "name": "run", "uid": "run", "controller": true}]);
    let objects = [
        worker,
        database,
        bound,
        claim,
        spare,
        of_the_worker,
        of_an_operator,
        workload("CronJob", "backup", on_host("legacy-1")),
        workload("Job", "later", json!({"affinity": by_name})),
        workload("ReplicationController", "old", placed()),
        workload("DaemonSet", "agent", on_host("legacy-1")),
        workload("Deployment", "uploads", uploads),
        workload("Deployment", "free", json!({})),
        workload("Pod", "debug", placed()),
        workload("Pod", "done", placed()),
    ];
    wait::until("a service account", async || kubectl(node, "-n default get serviceaccount default").await)
        .await?;
    let room = r#"patch node legacy-1 --subresource=status -p '{"status":{"allocatable":{"pods":"110"}}}'"#;
    kubectl(node, room).await?;
    create(node, &objects).await?;
    kubectl(node, r#"-n default patch pod done --subresource=status -p '{"status":{"phase":"Succeeded"}}'"#)
        .await?;
    let has_a_pod =
        "-n default get pods -l run=uploads -o jsonpath='{.items[*].spec.nodeName}' | grep legacy-1";
    wait::until("a Deployment's pod", async || kubectl(node, has_a_pod).await).await?;

    let expected = [
        "control-planes CronJob backup",
        "control-planes DaemonSet agent",
        "control-planes Deployment uploads",
        "control-planes Job later",
        "control-planes PersistentVolume db-data",
        "control-planes PersistentVolume spare",
        "control-planes Pod debug",
        "control-planes ReplicationController old",
        "control-planes Runner run",
        "control-planes StatefulSet db",
        "workers PersistentVolume cache",
    ];
    assert_eq!(tied(&node.handoff(&["check"]).await?.ok()?), expected);
    let generated = generate(node, "", &[]).await?.ok()?;
    let plan = check(node, &generated.stdout).await?.ok()?;
    assert_eq!(tied(&plan), expected);
    for said in [&generated.stderr, &plan.stderr] {
        assert_says(
            said,
            &[
                "the CronJob default/backup is tied to legacy-1: no remaining Node fits its nodeSelector",
                "the Deployment default/uploads is tied to legacy-1: it keeps data in the host's /srv/uploads; copy the data",
                "the PersistentVolume db-data is tied to legacy-1: it has the data of the claim default/data-db-0; copy",
                "the PersistentVolume spare is tied to legacy-1: no claim uses it",
                "the Runner default/run is tied to legacy-1: its controller sets nodeName to legacy-1",
                "before you replace the workers",
            ],
        );
    }
    assert_says(
        &plan.json()["tasks"].to_string(),
        &["stays on as a worker", "Before you replace the legacy workers"],
    );
    Ok(legacy)
}

#[tokio::test]
async fn the_plan_names_what_is_tied_to_a_host() -> Result<()> {
    let legacy = names_what_is_tied(Settings::default()).await?;
    let (node, etcd) = (&legacy.control_planes[0], legacy.etcd_at(&legacy.etcd[0]).await?);
    etcd.client().put("/registry/jobs/default/damaged", "?", None).await?;
    let plan = node.handoff(&["check"]).await?.ok()?;
    assert_says(
        &plan.stderr,
        &["were not judged: cannot decode jobs default/damaged", "StatefulSet default/db"],
    );
    Ok(())
}

#[tokio::test]
#[ignore = "slow: e2e/run test --all"]
async fn it_does_so_with_objects_that_are_stored_as_json() -> Result<()> {
    let api_server_flags = flags([("storage-media-type", "application/json")]);
    names_what_is_tied(Settings { api_server_flags, ..Settings::default() }).await.map(drop)
}

#[tokio::test]
#[ignore = "slow: e2e/run test --all"]
async fn it_does_so_with_objects_that_are_encrypted() -> Result<()> {
    let mut settings = customised();
    let config = settings.files.iter_mut().find(|(path, _)| path == ENCRYPTION_CONFIG).unwrap();
    config.1 = config.1.replace(r#"["secrets"]"#, r#"["*.*"]"#);
    let legacy = names_what_is_tied(settings).await?;
    let node = &legacy.control_planes[0];
    let stored = legacy.etcd_at(node).await?.get("/registry/pods/default/debug").await?;
    assert!(stored.is_some_and(|it| it.value().starts_with(b"k8s:enc:")));

    let pods =
        (0..260).map(|number| workload("Pod", &format!("many-{number}"), json!({"nodeName": "worker"})));
    create(node, &Vec::from_iter(pods)).await?;
    let plan = node.handoff(&["check"]).await?.ok()?;
    assert_eq!(tied(&plan).len(), 271);
    assert_says(&plan.stderr, &["241 more workloads and volumes are tied to the legacy workers"]);
    Ok(())
}

#[tokio::test]
async fn the_template_keeps_taints_labels_and_add_ons_as_they_are() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let node = &legacy.control_planes[0];
    let ordinary = generate(node, "", &[]).await?.ok()?.stdout;
    assert!(
        ["taints", "skip-coredns", "skip-kube-proxy"].iter().all(|word| !ordinary.contains(word)),
        "{ordinary}"
    );
    leaves_out_a_second_add_on(node).await?;

    kubectl(node, &format!("taint node legacy-1 {CONTROL_PLANE_LABEL}-")).await?;
    kubectl(node, &format!("label node legacy-1 edge=true {INGRESS_ROLE}= rack=7")).await?;
    let selecting = json!({"nodeSelector": {"edge": "true", INGRESS_ROLE: ""}});
    let intolerant = json!({"tolerations": []});
    create(node, &[workload("Deployment", "ingress", selecting), workload("Deployment", "web", intolerant)])
        .await?;
    kubectl(node, "set image deployment/coredns coredns=mirror.example/dns/coredns:v1.12.1").await?;
    kubectl(node, "set image daemonset/kube-proxy kube-proxy=registry.k8s.io/kube-proxy:v1.33.9").await?;

    assert_says(
        &node.handoff(&["check"]).await?.ok()?.stderr,
        &[
            "the control planes have no taint, and the label edge=true, which the Deployment default/ingress selects",
        ],
    );
    let plan = check(node, &ordinary).await?.ok()?;
    assert_eq!(tied(&plan), ["control-planes Deployment ingress", "control-planes Deployment web"]);
    assert_says(
        &plan.stderr,
        &[
            &format!("list of taints changes from none to {CONTROL_PLANE_LABEL}:NoSchedule"),
            "label edge is not carried over, and changes from edge=true to none: the Deployment default/ingress selects it",
            "the Deployment default/web is tied to legacy-1: it does not tolerate",
            "CoreDNS changes from mirror.example/dns/coredns:v1.12.1 to registry.k8s.io/coredns/coredns:v1.12.1",
            "kube-proxy changes from registry.k8s.io/kube-proxy:v1.33.9 to registry.k8s.io/kube-proxy:v1.34.3",
        ],
    );
    let by_config = node.handoff(&["check", "--config=/etc/lab/kubeadm.yaml"]).await?;
    assert_says(
        &by_config.stderr,
        &["list of taints changes from none", "the Deployment default/web is tied"],
    );

    let class = format!("{CLASS}---\n{TOPOLOGY}");
    let mut templates = Vec::new();
    for (provider, flags) in
        [("", &[][..]), ("", &["--api-version=v1beta1"]), (BARE_METAL, &[]), (&class, &[])]
    {
        let generated = generate(node, provider, flags).await?.ok()?;
        assert_says(
            &generated.stderr,
            &["get the legacy ones' taints (none)", "get the label edge=true", SKIP_CORE_DNS],
        );
        let plan = check(node, &generated.stdout).await?.ok()?;
        assert!(tied(&plan).is_empty(), "{plan}");
        let changes = plan.json()["changes"].to_string();
        assert!(["taints", "edge", "ingress", "add-on"].iter().all(|it| !changes.contains(it)), "{changes}");
        assert_says(&changes, &["rack=7"]);
        assert_eq!(generate(node, &generated.stdout, &[]).await?.ok()?.stdout, generated.stdout);
        templates.push(generated.stdout);
    }
    let (annotations, role) = (json!({SKIP_CORE_DNS: "", SKIP_KUBE_PROXY: ""}), json!({INGRESS_ROLE: ""}));
    let flag = |value: &str| json!([{"name": "node-labels", "value": value}]);
    let of_metal = flag("metal3.io/uuid={{ ds.meta_data.uuid }},edge=true");
    for (template, labels) in
        templates.iter().zip([flag("edge=true"), json!({"node-labels": "edge=true"}), of_metal])
    {
        let (control_plane, spec) = (object(template, "KubeadmControlPlane"), config_spec(template));
        assert_eq!(spec["initConfiguration"]["nodeRegistration"]["kubeletExtraArgs"], labels);
        assert_eq!(spec["initConfiguration"]["nodeRegistration"]["taints"], json!([]));
        assert_eq!(spec["joinConfiguration"]["nodeRegistration"]["taints"], json!([]));
        assert_eq!(control_plane["spec"]["machineTemplate"]["metadata"]["labels"], role);
        assert_eq!(control_plane["metadata"]["annotations"][SKIP_KUBE_PROXY], "");
    }
    let topology = &object(&templates[3], "Cluster")["spec"]["topology"];
    assert_eq!(topology["controlPlane"]["metadata"], json!({"labels": role, "annotations": annotations}));
    let management = Management::with_schemas_up_to(ApiVersion::V1beta2).await?;
    assert_valid(&management, &templates[0]).await?;
    assert_valid(&management, &templates[3]).await?;

    let join = json!({"joinConfiguration": {"nodeRegistration": {"taints": null}}});
    let only_at_first =
        patched(&templates[0], "KubeadmControlPlane", &json!({"spec": {"kubeadmConfigSpec": join}}))?;
    assert_says(
        &check(node, &only_at_first).await?.ok()?.stderr,
        &["on machines that join later, the control planes' list"],
    );
    Ok(())
}

async fn leaves_out_a_second_add_on(node: &Machine) -> Result<()> {
    let running = |name: &str, image: &str| {
        workload("DaemonSet", name, json!({"containers": [{"name": "a", "image": image}]}))
    };
    let manifests = |name: &str, image: &str| {
        let data = json!({"all.yaml": running(name, image).to_string()});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data})
    };
    let add_on = |kind: &str, name: &str, mut spec: Value| {
        spec["clusterSelector"] = json!({"matchLabels": {"cluster.x-k8s.io/cluster-name": "prod"}});
        json!({"apiVersion": "addons.cluster.x-k8s.io/v1beta2", "kind": kind, "metadata": {"name": name}, "spec": spec})
    };
    let set = |name: &str, parts: &[&str]| {
        let resources = Vec::from_iter(parts.iter().map(|name| json!({"kind": "ConfigMap", "name": name})));
        add_on("ClusterResourceSet", name, json!({"resources": resources}))
    };
    let objects = [
        manifests("first", "quay.example/calico/node:v3"),
        manifests("second", "registry.example/cloud-provider-vsphere/cpi/manager:v1"),
        manifests("third", "registry.example/cloud-provider-vsphere/csi/driver:v3"),
        set("network", &["first"]),
        set("cloud", &["second", "third"]),
        set("elsewhere", &["flannel"]),
        add_on("HelmChartProxy", "charted", json!({"chartName": "cilium"})),
        add_on("HelmChartProxy", "monitor", json!({"chartName": "prometheus"})),
    ];
    let ours = generate(node, "", &[]).await?.ok()?.stdout;
    // In front, so that leaving them out moves the Cluster within the file.
    let provider = format!("{}\n---\n{ours}", planner::text::joined(&objects, "\n---\n"));
    let names = |template: &Ran| {
        let documents = clients::yaml::parse(template.stdout.as_bytes()).unwrap();
        planner::text::list(
            documents.iter().map(|it| name_of(&it.value)).filter(|it| !it.starts_with("prod")),
        )
    };

    let template = generate(node, &provider, &[]).await?.ok()?;
    assert_eq!(names(&template), "second, third, cloud, monitor");
    assert_says(
        &template.stderr,
        &[
            "left out the ClusterResourceSet network, which would install a second network plugin",
            "left out the HelmChartProxy charted",
        ],
    );
    create(node, &[running("cloud-manager", "registry.example/cloud-controller-manager:v1")]).await?;
    let refusal = refused(check(node, &template.stdout).await?, &["second-add-on"])?;
    assert_says(&refusal, &["a second cloud controller, beside the DaemonSet default/cloud-manager"]);

    let template = generate(node, &provider, &[]).await?.ok()?;
    assert_eq!(names(&template), "third, cloud, monitor");
    assert_eq!(object(&template.stdout, "ClusterResourceSet")["spec"], set("cloud", &["third"])["spec"]);
    assert_says(&template.stderr, &["left out second of the ClusterResourceSet cloud"]);
    let insisted = generate(node, &provider, &["--skip-check=second-add-on"]).await?.ok()?;
    assert_eq!(names(&insisted), "first, second, third, network, cloud, elsewhere, charted, monitor");
    kubectl(node, "-n default delete daemonset cloud-manager").await.map(drop)
}
