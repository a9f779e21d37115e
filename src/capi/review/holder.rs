//! Checks that the cluster will have one endpoint, and that its address will have one holder.

use anyhow::Result;
use clients::network;
use planner::handoff::model::Check;
use planner::handoff::model::Check::EndpointHolder;
use planner::text;

use super::{Bootstrap, kube_vip, routes};
use crate::capi::api_endpoint::ApiEndpoint;
use crate::capi::legacy::Baseline;
use crate::capi::provider::Provider;
use crate::comparison::change::{Area, Change};
use crate::handoff::checks::Findings;
use crate::handoff::checks::shared_endpoint::loopback_warning;
use crate::handoff::cluster::network_add_ons::NetworkAddOns;
use crate::virtual_ip::keepalived::{self, Instance};
use crate::virtual_ip::kube_vip::{KubeVip, NAMES_ITS_LEASE};
use crate::virtual_ip::{Holder, Program};

const TAKE_IT_OUT: &str = "take the provider's holder out of its template, so that \
    `etcd-handoff generate template` carries the present one over";
const OUTSIDE: &str = "a load balancer outside the cluster";

/// Describes what holds an endpoint's address. `side` is "legacy" or "new".
pub fn describe(holder: Option<&Holder>, side: &str) -> String {
    holder.map_or(OUTSIDE.into(), |holder| format!("{} on the {side} control planes", holder.program))
}

pub async fn judge(
    bootstrap: &Bootstrap,
    baseline: &Baseline<'_>,
    findings: &mut Findings,
) -> Result<Vec<Change>> {
    findings.judges([EndpointHolder]);
    let add_ons = &baseline.workloads.network_add_ons;
    let old = baseline.holder.as_ref();
    if old.is_none() {
        warn_of_an_unknown_holder(baseline, findings);
    }
    let endpoint = bootstrap.view.endpoint();
    let host = match &endpoint {
        Some(endpoint) => network::spellings_of(&endpoint.host).await,
        None => Vec::new(),
    };
    // The address counts as kept even if the template gives it another name or port.
    let is_kept = host.iter().any(|spelling| baseline.host.contains(spelling));
    let behind = baseline.holder.iter().filter(|_| is_kept).flat_map(|holder| holder.addresses.clone());
    let host: Vec<_> = host.into_iter().chain(behind).collect();
    let new = of_the_template(bootstrap, endpoint.as_ref(), &host, findings);
    if let Some((path, holder)) = add_ons.holder_of(&baseline.host) {
        kube_vip::refuse_daemon_set(path, holder, findings);
    } else if !is_kept {
        judge_a_new_address(baseline, new.as_ref(), add_ons, findings)?;
    } else {
        judge_coexistence(old, new.as_ref(), findings);
        judge_keepalived_coexistence(bootstrap, &host, findings);
    }
    kube_vip::judge_services(bootstrap, baseline, add_ons, findings).await?;
    routes::judge_provider(bootstrap, baseline, (new.as_ref(), is_kept), findings).await;
    routes::judge_network_plugin(bootstrap, baseline, add_ons, findings).await?;
    for (place, other) in bootstrap.view.stated_endpoints().filter(|(_, it)| Some(it) != endpoint.as_ref()) {
        let used = endpoint.as_ref().map(ToString::to_string).unwrap_or_default();
        findings.warn(
            EndpointHolder,
            format!("the new machines use the endpoint {used}, but {place} has {other}"),
        );
    }
    let balancer = bootstrap.view.provider.as_ref().and_then(Provider::own_balancer);
    if let Some((balancer, endpoint)) = balancer.as_ref().zip(endpoint.as_ref()) {
        let off = balancer.off.map(|off| format!("; {off}")).unwrap_or_default();
        let warning = format!(
            "the Cluster's endpoint is {endpoint}, and the provider also creates one ({}){off}",
            balancer.field
        );
        findings.warn(EndpointHolder, warning);
    }
    if let Some(name) = mapped_to_loopback(bootstrap, endpoint.as_ref()) {
        findings.warn(Check::SharedEndpoint, loopback_warning(&name));
    }

    let to = endpoint.as_ref().map_or("the one that the provider creates".into(), ToString::to_string);
    let moved = Change::between(Area::Endpoint, "the endpoint", baseline.endpoint.as_ref(), Some(to)).map(|change| {
        let mut note = "existing workers, kube-proxy and kubeconfigs keep using the present one, so it must lead to the new machines too".to_owned();
        if let Some(holder) = old {
            note += &format!("; {} is not carried over, so its address must be moved by hand", holder.program);
        }
        change.noting(note)
    });
    let to = match &new {
        None if endpoint.is_none() => "the provider's load balancer".into(),
        new => describe(new.as_ref(), "new"),
    };
    let from = describe(old, "legacy");
    let held = Change::between(Area::Endpoint, "the endpoint's holder", Some(from), Some(to));
    Ok(moved.into_iter().chain(held.map(Change::of_every_move)).collect())
}

/// Such as keepalived in a DaemonSet, or Pacemaker. It shows only on the node that has the address now.
fn warn_of_an_unknown_holder(baseline: &Baseline<'_>, findings: &mut Findings) {
    let is_virtual = |it: &std::net::IpAddr| !it.is_loopback() && Some(*it) != baseline.node.address();
    let mut local = network::local_addresses().into_iter().filter(is_virtual).map(|it| it.to_string());
    if let Some(address) = local.find(|it| baseline.host.contains(it)) {
        let warning = format!(
            "this node has the endpoint's address {address}, and no kube-vip or keepalived that could be carried \
             over holds it; make it lead to the new machines before you switch"
        );
        findings.warn(EndpointHolder, warning);
    }
}

/// The legacy address and the Cluster's must both be up, until the legacy workers are gone.
fn judge_a_new_address(
    baseline: &Baseline<'_>,
    new: Option<&Holder>,
    add_ons: &NetworkAddOns,
    findings: &mut Findings,
) -> Result<()> {
    let workers = baseline.cluster.workers.len();
    if let Some(old) = baseline.holder.as_ref().filter(|it| it.program == Program::KubeVip && workers > 0) {
        findings.refuse(
            EndpointHolder,
            format!(
                "{old} stops with the legacy control planes, and the Cluster has another endpoint, so {} would lose the API",
                text::count(workers, "legacy worker")
            ),
            "use --endpoint legacy, which carries kube-vip over; if something else will take that address at the \
             switch, add --skip-check endpoint-holder",
        );
    }
    let Some(new) = new else { return Ok(()) };
    let daemon_sets = add_ons.kube_vips.iter().map(|(_, it)| it.clone()).filter(|it| it.is_for_the_api);
    let kube_vips = KubeVip::on_this_node()?.into_iter().chain(daemon_sets).map(|it| it.holder);
    let keepaliveds = crate::node::keepalived::instances()?;
    if let Some(old) =
        kube_vips.chain(keepaliveds.iter().map(Instance::holder)).find(|it| it.competes_with(new))
    {
        let observed = format!(
            "{old} has {}, and so has the template's {new}; only one of the two addresses would be up",
            old.election
        );
        let fix = match new.program {
            Program::KubeVip => &format!(
                "give the template's kube-vip another vip_leasename, as `etcd-handoff generate template` does; that \
                 needs kube-vip {NAMES_ITS_LEASE} or later"
            ),
            Program::Keepalived => "give the template's keepalived another virtual_router_id",
        };
        findings.refuse(EndpointHolder, observed, fix);
    }
    Ok(())
}

/// The program in the template that holds the address of the template's endpoint.
fn of_the_template(
    bootstrap: &Bootstrap,
    endpoint: Option<&ApiEndpoint>,
    host: &[String],
    findings: &mut Findings,
) -> Option<Holder> {
    let is_resolved = host.iter().any(|it| it.parse::<std::net::IpAddr>().is_ok());
    let may_hold = |holder: &&Holder| {
        !is_resolved || holder.holds(host) || holder.addresses.iter().any(|it| text::has_placeholder(it))
    };
    let mut holders = Vec::new();
    for of_one_file in bootstrap.files.holders() {
        match (of_one_file.iter().find(may_hold), endpoint) {
            (None, Some(endpoint)) => findings.refuse(
                EndpointHolder,
                format!("the Cluster's endpoint is {endpoint}, and the template runs {}", of_one_file[0]),
                "use --endpoint provider to take that address; or take that holder out of the provider's template, \
                 as its flavor for an external load balancer does",
            ),
            (holder, _) => holders.extend(holder.cloned()),
        }
    }
    if holders.len() > 1 {
        let observed = format!(
            "the template has two holders of the endpoint's address: {}",
            text::joined(&holders, ", and ")
        );
        findings.refuse(EndpointHolder, observed, "take one out of the provider's template");
    }
    let kube_vips = holders.iter().filter(|holder| holder.program == Program::KubeVip);
    for (name, value) in kube_vips.filter_map(|holder| holder.identities.first()) {
        let observed = format!(
            "the template's kube-vip has {name} {value}, so every new machine would hold the address as one node"
        );
        findings.refuse(
            EndpointHolder,
            observed,
            "set it with valueFrom.fieldRef: spec.nodeName or status.hostIP",
        );
    }
    holders.into_iter().next()
}

/// Checks that the legacy and the new holder can share the address, since both run until the handoff ends.
fn judge_coexistence(old: Option<&Holder>, new: Option<&Holder>, findings: &mut Findings) {
    match (old, new) {
        (None, None) => {}
        (None, Some(new)) => findings.refuse(
            EndpointHolder,
            format!("the template runs {new}, and something beyond this node holds that address now"),
            "take it out of the provider's template; if the present holder is a kube-vip with the same lease, \
             add --skip-check endpoint-holder",
        ),
        (Some(old), None) if old.program == Program::Keepalived => findings.warn(
            EndpointHolder,
            format!(
                "{old} runs on the legacy control planes only; add each new machine to their haproxy, \
                 and move the address to other hosts before you switch them off"
            ),
        ),
        (Some(old), None) => findings.refuse(
            EndpointHolder,
            format!("{old} stops with the legacy control planes, and the template has no holder for that address"),
            "add its manifest to `files`, as `etcd-handoff generate template` does",
        ),
        (Some(old), Some(new)) if (old.program, &old.election) == (new.program, &new.election) => {}
        (Some(old), Some(new)) => findings.refuse(
            EndpointHolder,
            format!(
                "{} holds the address now, with {}, and the template runs {} with {}; both would hold it at once",
                old.program, old.election, new.program, new.election
            ),
            TAKE_IT_OUT,
        ),
    }
}

fn judge_keepalived_coexistence(bootstrap: &Bootstrap, host: &[String], findings: &mut Findings) {
    let holds = |instance: &Instance| instance.holder().holds(host);
    let Some(old) = crate::node::keepalived::instances().unwrap_or_default().into_iter().find(holds) else {
        return;
    };
    let configs = bootstrap.files.contents.iter().filter(|(path, _)| path.ends_with("keepalived.conf"));
    let new = configs.filter_map(|(_, content)| content.as_deref()).flat_map(keepalived::instances);
    if let Some(clash) = new.filter(holds).find_map(|new| new.clash_with(&old)) {
        let observed =
            format!("the template's keepalived cannot share the address with the present one: {clash}");
        findings.refuse(EndpointHolder, observed, TAKE_IT_OUT);
    }
}

/// The endpoint's name, if a command maps it to loopback. If the provider creates it, any `api*` name counts.
fn mapped_to_loopback(bootstrap: &Bootstrap, endpoint: Option<&ApiEndpoint>) -> Option<String> {
    let commands = bootstrap.commands().filter(|command| command.contains("/etc/hosts"));
    let mut names = commands.filter_map(|command| command.split_once("127.0.0.1")).flat_map(|(_, rest)| {
        rest.split(['>', ';'])
            .next()
            .unwrap_or_default()
            .split(|c: char| c.is_whitespace() || "'\"".contains(c))
    });
    names.find(|name| endpoint.map_or(name.starts_with("api"), |it| it.host == *name)).map(Into::into)
}
