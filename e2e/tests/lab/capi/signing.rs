//! An add-on that may write ConfigMaps in `kube-system`, against the owner of the cluster CA's key.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clients::kube::{Client, Resource, name_of, uid_of};
use lab::capi::Management;
use lab::cluster::{FirstMachine, Layout, Legacy, Settings};
use lab::loopback::{Etcd, EtcdSpec};
use lab::network::Lab;
use lab::scenario::arm_retirement;
use lab::{process, scratch, wait};
use serde_json::{Value, json};

use super::clusters::{Clusters, gate};
use super::operator::{NAME, Operator};
use super::remote::{apply_cluster, boot, hold};
use crate::handoff::{assert_says, kill_guardian, phase, refused};

const RESULT: &str = "etcd-handoff";
const PROGRESS: &str = "etcd-handoff-progress";
const FAILURE: &str = "etcd-handoff-failure";
/// In every text that the add-on makes up.
const LIE: &str = "made-up";

fn config_maps() -> Resource {
    Resource::new("v1", "configmaps").within("kube-system")
}

/// Without a key it is not signed. With one, OpenSSL signs it as docs/reference.md says.
pub async fn store(api: &Client, name: &str, kind: &str, value: &Value, key: Option<&str>) -> Result<Value> {
    let address = config_maps().named(name);
    let mut object = match api.get(&address).await? {
        Some(object) => object,
        None => api.create(&config_maps(), &json!({"metadata": {"name": name}})).await?,
    };
    object["data"] = json!({format!("{kind}.json"): value.to_string()});
    if let Some(key) = key {
        let attempt = value["attempt"].as_u64().map_or("none".into(), |it| it.to_string());
        let message = format!("etcd-handoff signature 1\n{kind}\n{attempt}\n{}\n{value}", uid_of(&object));
        let directory = scratch::directory()?;
        let [key_file, signature] = ["key", "signature"].map(|name| directory.path().join(name));
        std::fs::write(&key_file, key)?;
        let described = process::output_of(
            process::command("openssl").args(["pkey", "-noout", "-text_pub", "-in"]).arg(&key_file),
        )?;
        let digest = if described.contains("P-384") { "-sha384" } else { "-sha256" };
        let mut openssl = process::command("openssl");
        openssl.args(["dgst", digest, "-sign"]).arg(key_file).arg("-out").arg(&signature);
        process::run_with_input(openssl, message.as_bytes()).await?.ok()?;
        let signature = BASE64_STANDARD.encode(std::fs::read(signature)?);
        object["data"][format!("{kind}.signature")] =
            json!({"attempt": value["attempt"], "signature": signature}).to_string().into();
    }
    api.replace(&address, &object).await
}

/// A service account that may create, read and update ConfigMaps in `kube-system`, and nothing else.
async fn add_on(admin: &Client) -> Result<Client> {
    let metadata = json!({"name": "add-on"});
    let accounts = Resource::new("v1", "serviceaccounts").within("kube-system");
    admin.create(&accounts, &json!({"metadata": metadata})).await?;
    let rbac = |plural| Resource::new("rbac.authorization.k8s.io/v1", plural).within("kube-system");
    let rule =
        json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": ["create", "get", "list", "update"]});
    admin.create(&rbac("roles"), &json!({"metadata": metadata, "rules": [rule]})).await?;
    let binding = json!({
        "metadata": metadata, "roleRef": {"kind": "Role", "name": "add-on"},
        "subjects": [{"kind": "ServiceAccount", "name": "add-on", "namespace": "kube-system"}],
    });
    admin.create(&rbac("rolebindings"), &binding).await?;
    let issued = admin.create(&accounts.named("add-on").named("token"), &json!({"spec": {}})).await?;
    let token = issued["status"]["token"].as_str().unwrap_or_default();
    let api = Client::new(admin.access().clone().with_token(token));
    wait::until("the add-on's rights", async || api.list(&config_maps(), &[]).await).await?;
    ensure!(api.list(&Resource::new("v1", "secrets"), &[]).await.is_err(), "the add-on may read Secrets");
    Ok(api)
}

/// It can be neither overwritten nor simply deleted.
async fn squat(api: &Client, name: &str, key: &str) -> Result<()> {
    let metadata = json!({"name": name, "finalizers": ["example.com/stay"]});
    api.create(&config_maps(), &json!({"metadata": metadata, "immutable": true, "data": {key: LIE}}))
        .await
        .map(drop)
}

/// Under `name`, with all that a client can set.
async fn copy(api: &Client, original: &Value, name: &str) -> Result<()> {
    let mut copy = original.clone();
    (copy["metadata"]["name"], copy["metadata"]["resourceVersion"]) = (json!(name), Value::Null);
    api.create(&config_maps(), &copy).await.map(drop)
}

async fn read(api: &Client, name: &str) -> Result<Value> {
    api.get(&config_maps().named(name)).await?.with_context(|| format!("{name} is missing"))
}

/// A Machine behind the gate, with the record and the result that its handoff would leave.
struct Gated {
    etcd: Etcd,
    clusters: Clusters,
    add_on: Client,
    record: Value,
    result: Value,
}

impl Gated {
    async fn new() -> Result<Self> {
        let etcd = Etcd::start(EtcdSpec::default()).await?;
        let clusters = Clusters::new(&etcd, &etcd.members[0].client_url).await?;
        let address = clusters.workload.client.access().server.host_str().unwrap_or_default().to_owned();
        clusters.create_authorities(&etcd).await?;
        clusters.create_secret(&gate()).await?;
        clusters.management.create_machine("first", &address).await?;
        let mut record: Value =
            serde_json::from_str(include_str!("../../../../tests/fixtures/format-1/record.json"))?;
        (record["phase"], record["startedAt"]) = (json!("complete"), json!("2999-01-01T00:00:00Z"));
        record["newNode"]["address"] = json!(address);
        let result = json!({
            "format": 1, "clusterId": record["clusterId"], "completedAt": record["startedAt"],
            "nodeName": record["newNode"]["name"], "nodeAddress": address, "memberId": "2", "snapshots": [],
            "removedMembers": record["legacy"]["members"], "legacyNodes": record["legacy"]["nodes"],
            "legacyEndpoint": record["legacy"]["endpoint"],
        });
        let add_on = add_on(&clusters.workload.client).await?;
        Ok(Self { etcd, clusters, add_on, record, result })
    }

    async fn write_record(&self, field: &str, value: &str) -> Result<()> {
        let mut record = self.record.clone();
        record[field] = json!(value);
        self.etcd.etcdctl(0, &["put", "/etcd-handoff/record", &record.to_string()]).await?.ok().map(drop)
    }

    async fn stays_closed(&self, flags: &[&str], refusal: &str) -> Result<String> {
        let said =
            refused(self.clusters.management.open_gate(&[&[NAME], flags].concat()).await?, &[refusal])?;
        ensure!(self.clusters.is_closed().await? && !said.contains(LIE), "{said}");
        Ok(said)
    }

    async fn lose_the_way_to_etcd(&self) -> Result<()> {
        let management = &self.clusters.management;
        management.client.delete(&management.resource("secrets").named("prod-etcd"), None).await.map(drop)
    }
}

#[tokio::test]
async fn only_the_cas_own_key_opens_the_gate() -> Result<()> {
    let gated = Gated::new().await?;
    let Gated { clusters, add_on, result, .. } = &gated;
    let (ca, admin) = (&clusters.workload.authority, &clusters.workload.client);
    let kubelet = ca.issue("system:node:worker", Some("system:nodes"), &[])?;
    let failure = json!({"format": 2, "name": "first", "cause": LIE, "at": "2999-01-01T00:00:00Z"});
    let progress = json!({
        "format": 2, "attempt": 7, "startedAt": LIE, "phase": "removing", "placesWanted": 3, "placesOpen": 3,
        "machines": [{"place": 1, "name": LIE, "address": "127.0.0.9", "state": "verified", "isSilent": false}],
        "failures": [failure],
    });
    for key in [None, Some(kubelet.key.as_str())] {
        store(add_on, RESULT, "result", result, key).await?;
        store(add_on, FAILURE, "failure", &failure, key).await?;
        store(add_on, PROGRESS, "progress", &progress, key).await?;
        let said = gated.stays_closed(&[], "handoff-incomplete").await?;
        assert_says(&said, &["ignoring the ConfigMap kube-system/etcd-handoff, which"]);
    }
    gated.stays_closed(&["--skip-check=unsigned-result"], "handoff-incomplete").await?;
    clusters.management.open_gate(&[NAME, "--retry", "--dry-run"]).await?.ok()?;
    for junk in [json!(LIE), json!({"format": 99})] {
        store(add_on, RESULT, "result", &junk, None).await?;
        store(add_on, PROGRESS, "progress", &junk, None).await?;
        gated.stays_closed(&[], "handoff-incomplete").await?;
        let finish = clusters.management.handoff(&["finish", "--cluster", NAME]).await?;
        refused(finish, &["no-handoff"])?;
    }

    let signed = store(add_on, RESULT, "result", result, Some(&ca.key)).await?;
    let opens = clusters.management.open_gate(&[NAME, "--dry-run"]).await?.ok()?;
    assert_eq!(opens.json()["outcome"], "done", "{opens}");
    admin.delete(&config_maps().named(RESULT), None).await?;
    copy(add_on, &signed, RESULT).await?;
    gated.stays_closed(&[], "handoff-incomplete").await.map(drop)
}

#[tokio::test]
async fn a_releases_result_counts_once_the_record_or_the_operator_confirms_it() -> Result<()> {
    let gated = Gated::new().await?;
    let Gated { clusters, add_on, result, .. } = &gated;
    store(&clusters.workload.client, RESULT, "result", result, None).await?;
    for (field, value) in [("phase", "verified"), ("clusterId", "1"), ("startedAt", "2020-01-01T00:00:00Z")] {
        gated.write_record(field, value).await?;
        gated.stays_closed(&[], "handoff-incomplete").await?;
    }
    gated.write_record("phase", "complete").await?;
    let confirmed = clusters.management.open_gate(&[NAME, "--dry-run"]).await?.ok()?;
    assert_says(&confirmed.stderr, &["etcd's record confirms"]);
    assert_eq!(confirmed.json()["result"]["removedMembers"], result["removedMembers"]);

    // No machine listens, and the add-on answers in the place of one.
    gated.lose_the_way_to_etcd().await?;
    let impersonate = wait::until("a request", async || {
        let mut request =
            add_on.list(&config_maps(), &[("labelSelector", "etcd-handoff/request")]).await?.pop();
        let request = request.as_mut().filter(|it| it["data"].is_object()).context("there is none")?;
        let end = json!({"status": 0, "output": r#"{"attempt": 7, "phase": "verified"}"#});
        let answer =
            json!({"format": 1, "node": LIE, "beat": 1, "log": [LIE], "linesDropped": 0, "end": end});
        request["data"]["answer.json"] = answer.to_string().into();
        add_on.replace(&config_maps().named(name_of(request)), request).await
    });
    let said = tokio::try_join!(gated.stays_closed(&[], "unsigned-result"), impersonate)?.0;
    assert_says(&said, &["--skip-check unsigned-result"]);
    gated.stays_closed(&["--retry", "--skip-check=membership-unknown"], "membership-unknown").await?;
    clusters.management.open_gate(&[NAME, "--skip-check=unsigned-result"]).await?.ok()?;
    assert!(!clusters.is_closed().await?);
    Ok(())
}

pub fn request(command: &str, attempt: &Value, dry_run: bool) -> Value {
    let flags = json!({"waived": [], "alsoWaived": [], "noDrainOrPause": false});
    json!({
        "format": 1, "command": command, "attempt": attempt, "wishes": flags, "dryRun": dry_run,
        "asJson": false, "verbose": false,
    })
}

/// A machine that has answered the owner has also had its turn at every older request.
async fn none_is_answered(operator: &Operator<'_>, add_on: &Client, by: &str) -> Result<()> {
    let asked = operator.ask(&["abort", "--dry-run"]).await?.ok()?;
    assert_says(&asked.stderr, &[&format!("{by} has picked the request up")]);
    for it in add_on.list(&config_maps(), &[]).await? {
        ensure!(it["data"]["answer.json"].is_null(), "{} was picked up: {}", name_of(&it), it["data"]);
    }
    Ok(())
}

#[tokio::test]
async fn an_add_on_can_neither_command_a_hold_nor_replay_a_request_nor_keep_the_result_out() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let management = Management::with_schemas().await?;
    let (operator, old) = (Operator { legacy: &legacy, management: &management }, &legacy.control_planes[0]);
    apply_cluster(&operator, &["--members=1"]).await?;
    arm_retirement(&legacy).await?;
    let add_on = add_on(&legacy.api()?).await?;
    squat(&add_on, RESULT, "result.json").await?;
    squat(&add_on, FAILURE, "failure.json").await?;
    let machine = boot(&operator, "capi-1", Settings::default()).await?;
    hold(&machine, &[]).await?;
    let attempt = machine.handoff(&["status"]).await?.ok()?.json()["attempt"].take();

    let kubelet =
        old.sh("kubectl --kubeconfig /etc/kubernetes/kubelet.conf config view --flatten -o json").await?;
    let kubelet: Value = serde_json::from_str(&kubelet)?;
    let key = kubelet["users"][0]["user"]["client-key-data"].as_str().context("the kubelet has no key")?;
    let key = String::from_utf8(BASE64_STANDARD.decode(key)?)?;
    for (name, key) in [("unsigned", None), ("kubelets", Some(key.as_str()))] {
        let name = format!("etcd-handoff-request-{name}");
        store(&add_on, &name, "request", &request("finish", &attempt, false), key).await?;
    }
    for number in 0..30 {
        squat(&add_on, &format!("etcd-handoff-request-{number}"), "request.json").await?;
    }
    none_is_answered(&operator, &add_on, "capi-1").await?;
    assert_eq!(phase(old).await?, "verified");

    a_request_runs_once(&operator, &add_on, &machine, &attempt).await?;
    operator.ask(&["finish", "--leave-gate"]).await?.ok()?;
    let opens = management.open_gate(&[NAME, "--dry-run"]).await?.ok()?;
    assert!(opens.json()["result"].is_object() && !opens.stderr.contains("signed"), "{opens}");

    // As a release would have left it.
    wait::until("the legacy node to leave", async || old.read("/etc/kubernetes/manifests-retired/etcd.yaml"))
        .await?;
    let admin = legacy.api_at(&machine)?;
    admin.patch(&config_maps().named(RESULT), &json!({"data": {"result.signature": null}})).await?;
    assert_eq!(phase(old).await?, "complete");
    assert_says(&management.open_gate(&[NAME, "--dry-run"]).await?.ok()?.stderr, &["etcd's record confirms"]);
    machine.sh(&format!("iptables -I INPUT -s {} -p tcp --dport 2379 -j REJECT", old.address())).await?;
    assert_says(&old.handoff(&["retire"]).await?.exited(1)?.stderr, &["--skip-check unsigned-result"]);
    old.handoff(&["retire", "--skip-check=unsigned-result"]).await?.ok().map(drop)
}

async fn a_request_runs_once(
    operator: &Operator<'_>,
    add_on: &Client,
    machine: &FirstMachine,
    attempt: &Value,
) -> Result<()> {
    const OWNERS: &str = "etcd-handoff-request-owners";
    let (admin, key) = (operator.legacy.api()?, operator.legacy.secret("ca.key")?);
    let sent = store(&admin, OWNERS, "request", &request("abort", attempt, true), Some(key)).await?;
    wait::until_true("the answer", async || {
        let answer = read(add_on, OWNERS).await?["data"]["answer.json"].take();
        Ok(serde_json::from_str::<Value>(answer.as_str().unwrap_or_default())?["end"].is_object())
    })
    .await?;
    let mut as_sent = read(add_on, OWNERS).await?;
    as_sent["data"] = sent["data"].clone();
    add_on.replace(&config_maps().named(OWNERS), &as_sent).await?;
    copy(add_on, &sent, "etcd-handoff-request-copy").await?;

    kill_guardian(machine).await?;
    none_is_answered(operator, add_on, "legacy-1").await?;
    machine.postkubeadm(&["--hold"]).await?.ok()?;
    none_is_answered(operator, add_on, "capi-1").await?;
    admin.delete(&config_maps().named(OWNERS), None).await?;
    copy(add_on, &sent, OWNERS).await?;
    none_is_answered(operator, add_on, "capi-1").await
}

#[tokio::test]
async fn an_add_on_can_neither_spoil_the_progress_nor_hold_an_abort_up() -> Result<()> {
    let legacy =
        Legacy::start(&Lab::bare()?, Layout::Stacked(1), Settings { rsa: true, ..Settings::default() })
            .await?;
    let management = Management::with_schemas().await?;
    let operator = Operator { legacy: &legacy, management: &management };
    apply_cluster(&operator, &["--members=3"]).await?;
    arm_retirement(&legacy).await?;
    let add_on = add_on(&legacy.api()?).await?;
    squat(&add_on, PROGRESS, "progress.json").await?;
    let machine = boot(&operator, "capi-1", Settings::default()).await?;
    hold(&machine, &["--members=3"]).await?;
    let shows_the_hold = async || {
        let (progress, status) = (read(&add_on, PROGRESS).await?, operator.status().await?);
        let is_ignored = status["warnings"].to_string().contains("ignoring");
        Ok(progress["data"].to_string().contains("verified") && !is_ignored)
    };
    wait::until_true("the progress", shows_the_hold).await?;
    store(&add_on, PROGRESS, "progress", &json!(LIE), None).await?;
    wait::until_true("the progress to be repaired", shows_the_hold).await?;

    let mut kept = read(&add_on, PROGRESS).await?;
    kept["metadata"]["finalizers"] = json!(["example.com/stay"]);
    add_on.replace(&config_maps().named(PROGRESS), &kept).await?;
    let create_again = async {
        loop {
            let _ = squat(&add_on, PROGRESS, "progress.json").await;
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    };
    tokio::select! {
        () = create_again => {}
        abort = operator.ask(&["abort"]) => drop(abort?.ok()?),
    }
    assert_eq!(phase(&legacy.control_planes[0]).await?, Value::Null);
    assert!(read(&add_on, PROGRESS).await.unwrap_or_default()["data"]["progress.signature"].is_null());
    Ok(())
}
