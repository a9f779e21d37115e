//! `status`, `finish` and `abort` with `--cluster`, against real machines. The test is in the controllers' place.

use anyhow::{Result, ensure};
use clients::kube::{Resource, items, name_of};
use lab::capi::Management;
use lab::cluster::{Balancer, FirstMachine, Layout, Legacy, Settings, flags};
use lab::machine::Machine;
use lab::network::GATEWAY;
use lab::process::Daemon;
use lab::scenario::{AsFound, arm_retirement};
use lab::{scratch, wait};
use serde_json::{Value, json};

use super::operator::{NAME, Operator};
use super::signing::{request, store};
use crate::handoff::{assert_says, kill_guardian, refused, steps};

fn config_maps() -> Resource {
    Resource::new("v1", "configmaps").within("kube-system")
}

pub async fn apply_cluster(operator: &Operator<'_>, flags: &[&str]) -> Result<String> {
    let generate = [&["etcd-handoff", "generate", "template", NAME], flags].concat();
    let template = operator.legacy.control_planes[0].run(&generate).await?.ok()?.stdout;
    operator.create_secrets(true).await?;
    operator.apply(&template).await.map(|_| template)
}

/// It takes the place of any earlier Machine.
pub async fn boot(operator: &Operator<'_>, name: &str, settings: Settings) -> Result<FirstMachine> {
    let management = operator.management;
    for earlier in management.list("machines").await? {
        management.patch("machines", name_of(&earlier), &json!({"metadata": {"finalizers": null}})).await?;
        management.client.delete(&management.resource("machines").named(name_of(&earlier)), None).await?;
    }
    let machine = operator.legacy.first_machine_with(name, settings).await?;
    management.create_machine(name, &machine.address().to_string()).await.map(|()| machine)
}

pub async fn hold(machine: &FirstMachine, flags: &[&str]) -> Result<()> {
    machine.prekubeadm(flags).await?.ok()?;
    machine.kubeadm_init().await?.ok()?;
    machine.postkubeadm(&["--hold"]).await?.ok().map(drop)
}

/// As most firewalls do.
async fn keep_the_operator_from_etcd(machine: &Machine) -> Result<()> {
    machine.sh(&format!("iptables -I INPUT -s {GATEWAY} -p tcp --dport 2379 -j REJECT")).await.map(drop)
}

async fn no_request_is_left(legacy: &Legacy) -> Result<()> {
    let left = legacy.api()?.list(&config_maps(), &[("labelSelector", "etcd-handoff/request")]).await?;
    ensure!(left.is_empty(), "{left:#?}");
    Ok(())
}

#[tokio::test]
async fn one_machine_is_followed_aborted_and_finished_without_a_login() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let management = Management::with_schemas().await?;
    let (operator, old) = (Operator { legacy: &legacy, management: &management }, &legacy.control_planes[0]);
    assert_eq!(operator.ask(&["status"]).await?.exited(3)?.refusals(), ["cluster-missing"]);
    let template = apply_cluster(&operator, &["--members=1"]).await?;

    let before = operator.status().await?;
    assert_eq!(before["legacyControlPlanes"], json!([{"name": "legacy-1", "armed": false}]), "{before}");
    assert_says(&before["nextStep"].to_string(), &["retire --on-handoff` on legacy-1"]);
    let too_early = refused(operator.ask(&["finish"]).await?, &["no-handoff"])?;
    assert_says(&too_early, &[&format!("`etcd-handoff status --cluster {NAME} -n default`")]);
    assert_eq!(operator.ask(&["abort"]).await?.ok()?.json()["outcome"], "nothing-to-do");
    arm_retirement(&legacy).await?;

    a_refusal_reaches_the_view(&operator).await?;
    let found = AsFound::note(&legacy).await?;
    let second = boot(&operator, "capi-2", Settings::default()).await?;
    hold(&second, &[]).await?;
    let aborted = the_view_is_the_same_through_a_machine(&operator, &second).await?;

    // The new machine is as good as dead, so only the legacy node can act.
    kill_guardian(&second).await?;
    let unheard = refused(operator.ask(&["finish", "--skip-check=endpoint"]).await?, &["not-picked-up"])?;
    assert_says(&unheard, &["on a new machine, run `etcd-handoff finish '--skip-check=endpoint'`"]);
    let abort = management.handoff_in_words(&["abort", "--cluster", NAME]).await?.ok()?;
    assert_says(&abort.stderr, &["legacy-1 has picked the request up"]);
    assert_says(&abort.stdout, &["Aborted: the legacy cluster is as it was found. capi-2 can be deleted."]);
    second.destroy().await?;
    legacy.balancer.remove(&second).await?;
    assert_eq!(old.handoff(&["status"]).await?.json()["phase"], Value::Null);
    found.verify(&legacy).await?;

    old.handoff(&["abort", "--reopen"]).await?.ok()?;
    let third = boot(&operator, "capi-3", Settings::default()).await?;
    hold(&third, &["--skip-check=quota"]).await?;
    an_old_request_never_acts(&operator, &aborted).await?;
    the_job_finishes_although_it_is_evicted(&operator, &template).await?;
    assert_eq!(legacy.member_names(&third).await?, ["capi-3"]);
    the_result_tells_the_story(&operator).await
}

async fn a_refusal_reaches_the_view(operator: &Operator<'_>) -> Result<()> {
    let wrong = flags([("service-account-issuer", "https://mistake.example/<b>")]);
    let first = boot(operator, "capi-1", Settings { api_server_flags: wrong, ..Settings::default() }).await?;
    refused(first.prekubeadm(&[]).await?, &["service-account-issuer"])?;
    let status = operator.status().await?;
    assert_eq!(status["machines"][0]["state"], "failed", "{status}");
    assert_eq!(status["failures"][0]["refusals"][0]["name"], "service-account-issuer");
    assert_says(
        &status["nextStep"].to_string(),
        &["mistake.example", "`etcd-handoff open-gate prod --retry`"],
    );
    let report =
        operator.management.handoff_in_words(&["status", "--cluster", NAME, "-o", "markdown"]).await?.ok()?;
    assert!(report.stdout.contains("mistake.example") && !report.stdout.contains("<b>"), "{report}");

    first.sh("iptables -I OUTPUT -p tcp --dport 2379 -j REJECT").await?;
    first.prekubeadm(&[]).await?.exited(1)?;
    let gate = refused(operator.management.open_gate(&[NAME]).await?, &["handoff-incomplete"])?;
    assert_says(&gate, &["the Machine capi-1 has failed", "cannot reach etcd"]);
    operator.legacy.balancer.remove(&first).await?;
    first.destroy_silently().await?;
    // Its address is silent now, so a machine is asked too. Whichever way is quicker, that request goes.
    assert_eq!(operator.status().await?["members"][0]["name"], "legacy-1");
    no_request_is_left(operator.legacy).await
}

/// Gives the attempt.
async fn the_view_is_the_same_through_a_machine(
    operator: &Operator<'_>,
    machine: &FirstMachine,
) -> Result<String> {
    let (on_the_node, direct) = (machine.handoff(&["status"]).await?.ok()?.json(), operator.status().await?);
    keep_the_operator_from_etcd(machine).await?;
    let asked = operator.status().await?;
    assert_eq!((&direct["askedNode"], &asked["askedNode"]), (&Value::Null, &json!(machine.name())));
    for view in [&direct, &asked] {
        for (field, _) in on_the_node.as_object().into_iter().flatten() {
            assert!(view.get(field).is_some(), "{field} is missing from {view:#}");
        }
        for field in ["attempt", "phase", "topology", "retirers", "endpoints"] {
            assert_eq!(view[field], on_the_node[field], "{field}");
        }
        assert_eq!((&view["machines"][0]["state"], &view["failures"]), (&json!("verified"), &json!([])));
    }
    let tree = operator.management.handoff_in_words(&["status", "--cluster", NAME]).await?.ok()?.stdout;
    assert_says(&tree, &["Gate", "closed", "armed", "Next step: `etcd-handoff switch --cluster prod`"]);
    let all = operator.management.handoff(&["status", "--all-clusters"]).await?.ok()?.json();
    assert_eq!((items(&all["clusters"]).len(), &all["clusters"][0]["phase"]), (1, &json!("verified")));

    for command in ["finish", "abort"] {
        let there = machine.run(&["etcd-handoff", command, "--dry-run"]).await?.ok()?;
        let here =
            operator.management.handoff_in_words(&[command, "--dry-run", "--cluster", NAME]).await?.ok()?;
        assert_eq!(here.stdout, there.stdout);
    }
    refused(operator.ask(&["abort", "--machine=--dry-run"]).await?, &["no-such-machine"])?;
    let kept = refused(operator.management.open_gate(&[NAME, "--give-up"]).await?, &["still-a-member"])?;
    assert_says(&kept, &[&format!("`etcd-handoff abort --cluster {NAME} -n default`")]);
    no_request_is_left(operator.legacy).await?;
    Ok(asked["attempt"].to_string())
}

async fn an_old_request_never_acts(operator: &Operator<'_>, attempt: &str) -> Result<()> {
    refused(operator.ask(&["abort", "--attempt", attempt]).await?, &["other-attempt"])?;
    let api = operator.legacy.api()?;
    for command in ["finish", "abort"] {
        let name = format!("etcd-handoff-request-{command}");
        let request = request(command, &attempt.parse()?, false);
        store(&api, &name, "request", &request, Some(operator.legacy.secret("ca.key")?)).await?;
        wait::until("the machine to refuse", async || {
            let answer = api.get(&config_maps().named(&name)).await?.unwrap_or_default()["data"].to_string();
            ensure!(answer.contains("refused (other-attempt)"), "{answer}");
            Ok(())
        })
        .await?;
        api.delete(&config_maps().named(&name), None).await?;
    }
    assert_eq!(operator.status().await?["phase"], "verified");
    Ok(())
}

async fn the_job_finishes_although_it_is_evicted(operator: &Operator<'_>, template: &str) -> Result<()> {
    let attempt = operator.status().await?["attempt"].to_string();
    operator.request("finish").await?;
    // These Machines do not have the names that Cluster API would give them.
    let evicted = operator.start_job(template, &["--whole-namespace"]).await?;
    assert_says(
        &operator.event("RequestFailed").await?,
        &[&format!("etcd-handoff/request=finish:{attempt}")],
    );
    operator.request(&format!("finish:{attempt}")).await?;
    wait::until_true("the request to be picked up", async || {
        Ok(std::fs::read_to_string(evicted.log())?.contains("has picked the request up"))
    })
    .await?;
    drop(evicted);
    let _pod = lab::capi::start_pod(operator.management, super::operator::JOB).await?;
    operator.event("GateOpened").await?;
    assert_says(&operator.event("RequestDone").await?, &["done on capi-3"]);
    let events = operator.management.events().await?;
    for phase in ["Joining", "Verified", "Retiring", "Switched", "Removing", "Complete"] {
        let told =
            events.iter().filter(|event| event.starts_with(&format!("Handoff{phase}: Attempt {attempt} ")));
        assert_eq!(told.count(), 1, "{phase} in {events:#?}");
    }
    wait::until("the request to be deleted", async || no_request_is_left(operator.legacy).await).await
}

async fn the_result_tells_the_story(operator: &Operator<'_>) -> Result<()> {
    assert_eq!(operator.ask(&["finish", "--leave-gate"]).await?.ok()?.json()["outcome"], "nothing-to-do");
    refused(operator.ask(&["abort"]).await?, &["too-late-to-abort"])?;
    refused(operator.management.open_gate(&[NAME, "--give-up"]).await?, &["gate-open"])?;
    let result = operator.status().await?["result"].take();
    let phases: Vec<_> = items(&result["phases"]).iter().filter_map(|it| it["phase"].as_str()).collect();
    assert_eq!(phases, ["joining", "verified", "retiring", "switched", "removing", "complete"], "{result:#}");
    assert_eq!((&result["waivedChecks"], &result["legacyWorkers"]), (&json!(["quota"]), &json!([])));
    assert_says(&result["warnings"].to_string(), &["the legacy etcd has one voter"]);
    let proof = items(&result["hashes"]).last().cloned().unwrap_or_default();
    assert_eq!((&proof["revision"], items(&proof["members"]).len()), (&result["verifiedRevision"], 2));
    let report =
        operator.management.handoff_in_words(&["status", "--cluster", NAME, "-o", "markdown"]).await?.ok()?;
    let sha256 = result["snapshots"][0]["sha256"].as_str().expect("a snapshot");
    assert_says(&report.stdout, &["## Phases", "- quota", "| equal |", sha256]);
    assert!(operator.legacy.api()?.get(&config_maps().named("etcd-handoff-failure")).await?.is_none());

    operator
        .management
        .client
        .create(&operator.management.resource("secrets"), &super::clusters::gate())
        .await?;
    assert_says(
        &operator.status().await?["nextStep"].to_string(),
        &["kubectl delete secret prod-kubeconfig"],
    );
    refused(operator.management.open_gate(&[NAME, "--retry"]).await?, &["gate-returned"]).map(drop)
}

/// The new endpoint dies with the abort, and the machine that picks the request up takes itself out.
#[tokio::test]
async fn several_machines_behind_a_new_endpoint_are_aborted_through_the_legacy_one() -> Result<()> {
    let mut legacy = Legacy::bare(Layout::Stacked(3)).await?;
    let management = Management::with_schemas().await?;
    let balancer = Balancer::start(&legacy.lab, "new-balancer", legacy.settings.kubernetes).await?;
    let endpoint = format!("{}:6443", balancer.machine.address());
    arm_retirement(&legacy).await?;
    let found = AsFound::note(&legacy).await?;
    let legacy_endpoint = std::mem::replace(&mut legacy.endpoint, endpoint.clone());
    let sans = json!({"apiServer": {"certSANs": [legacy.balancer.machine.address()]}});
    let mut machines = Vec::new();
    for name in ["capi-1", "capi-2"] {
        machines.push(
            legacy
                .first_machine_with(name, Settings { cluster_patch: sans.clone(), ..Settings::default() })
                .await?,
        );
    }
    legacy.endpoint = legacy_endpoint;
    let operator = Operator { legacy: &legacy, management: &management };
    apply_cluster(&operator, &["--endpoint", &endpoint]).await?;
    let watch = management.command(&["status", "--cluster", NAME, "--watch"])?;
    let watch = Daemon::start(watch, &scratch::logs()?.join("watch.log"))?;
    for machine in &machines {
        balancer.add(machine).await?;
        management.create_machine(machine.name(), &machine.address().to_string()).await?;
        hold(machine, &["--members=3"]).await?;
    }
    wait::until_true("--watch to show the hold", async || {
        Ok(std::fs::read_to_string(watch.log())?.contains("Next step: `etcd-handoff switch --cluster prod`"))
    })
    .await?;
    drop(watch);
    let status = operator.status().await?;
    let sides: Vec<_> = items(&status["endpoints"])
        .iter()
        .map(|it| (it["side"].clone(), items(&it["leadsTo"]).len()))
        .collect();
    assert_eq!(sides, [(json!("legacy"), 5), (json!("new"), 2)], "{status:#}");

    let one = operator.ask(&["abort", "--machine", "capi-2"]).await?.ok()?;
    assert_eq!(one.json()["places"][1]["state"], "open", "{one}");
    let all = operator.ask(&["abort"]).await?.ok()?;
    assert!(all.stderr.contains("capi-1 has picked") && steps(&all).contains(&"stop-etcd".into()), "{all}");
    assert_says(&operator.status().await?["nextStep"].to_string(), &["the handoff was aborted", "--give-up"]);
    found.verify(&legacy).await
}
