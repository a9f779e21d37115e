//! `migrate --to`: the new side is hosts that the operator has prepared.

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clients::crash_point;
use planner::handoff::model::{Check, Phase, Size};
use planner::hosts::HostReason;
use planner::refusal::UsageError;
use planner::stored_format::Stored;
use planner::text;
use serde_json::{Value, json};

use super::boot::Demands;
use super::hold::{self, Follower, Progress};
use super::legacy::{Legacy, installation};
use super::new_hosts::NewHosts;
use super::plan::NewSide;
use super::{Options, cluster_api, init_fields, steer};
use crate::capi::remote::etcd_status::{EtcdStatus, PlaceEntry, PlaceState};
use crate::capi::template::{Choices, EndpointChoice};
use crate::host::Call;
use crate::output::report::{Outcome, Report};
use crate::ssh::{Host, Hosts, on_each};

const LOOK_EVERY: Duration = Duration::from_secs(1);

pub async fn run(options: &Options, report: &Report) -> Result<Outcome> {
    let size = Size(options.to.len().try_into().unwrap_or(0));
    ensure!(size.require_odd().is_ok(), UsageError("give --to an odd number of hosts, such as three".into()));
    ensure!(
        options.choices.endpoint != Some(EndpointChoice::Provider),
        UsageError("with --to, --endpoint is `legacy` or HOST:PORT".into())
    );
    let init_config = options.init_config.as_deref().map(init_fields::load).transpose()?.unwrap_or(json!({}));
    let work = async |hosts: &Hosts<'_>| {
        let legacy = Legacy::find(hosts, options, report).await?;
        if legacy.survey.phase.is_some_and(cluster_api::is_past_the_hold) {
            report.say(format_args!(
                "The move is past its hold. `etcd-handoff status {}` shows the next step.",
                hosts.later()
            ));
            return Ok(Outcome::NothingToDo);
        }
        move_to(&hosts.reach_all(&options.to).await?, &legacy, init_config).await
    };
    options.ssh.with_hosts(options.ssh.repeated(), report, work).await
}

async fn move_to(new: &[Rc<Host<'_>>], legacy: &Legacy<'_, '_>, init_config: Value) -> Result<Outcome> {
    let Legacy { options, report, survey, .. } = legacy;
    require_distinct_and_new(new, legacy)?;
    on_each(new, async |host| host.ask::<()>(&Call::RequireUnused(survey.ca.clone())).await).await?;
    let bootstrap = match survey.phase {
        Some(_) => under_way(legacy).await?.bootstrap,
        None => {
            let choices = Choices { members: Some(Size(new.len().try_into()?)), ..options.choices.clone() };
            legacy.plan(choices, NewSide::OwnHosts { init_config }).await?
        }
    };
    let Some(bootstrap) = bootstrap else { return Ok(Outcome::Done) };
    let inspect = Call::Inspect(Demands::of(&bootstrap)?);
    let addresses = on_each(new, async |host| host.ask::<IpAddr>(&inspect).await).await?;

    let named =
        text::list(new.iter().zip(&addresses).map(|(host, address)| format!("{} ({address})", host.name())));
    let mut steps = legacy.arming_steps();
    steps.extend(installation(new));
    steps.push(format!(
        "Give the cluster's keys and settings to {named}, and run `kubeadm init` on one after the other."
    ));
    steps.push(steer::TO_THE_HOLD.into());
    if !options.consent.approve("The move", &steps, report)? {
        return Ok(Outcome::Done);
    }

    let plan = NewHosts {
        format: NewHosts::FORMAT,
        name: options.name.to_string(),
        ca: survey.ca.clone(),
        legacy: legacy.destinations(),
        to: options.to.clone(),
        bootstrap: Some(bootstrap),
    };
    let remember = Call::WriteNewHosts(Some(plan.clone()));
    on_each(&legacy.control_planes, async |host| host.ask::<()>(&remember).await).await?;
    crash_point::after("store-hosts");
    legacy.arm().await?;
    if survey.phase.is_none() {
        legacy.first.ask::<bool>(&Call::Reopen).await?;
    }
    on_each(new, async |host| host.install().await).await?;

    let (needs_backends, has_workers) = (legacy.needs_backends(), !survey.workers.is_empty());
    let look = async || {
        let status = read_status(&legacy.first, false).await?;
        Ok(status.map(|status| Progress { view: view(&status, new), status }))
    };
    let follower = Follower { needs_backends, has_workers, timeout: options.timeout };
    let (view, ()) = tokio::try_join!(
        follower.follow(look),
        fill_places(&legacy.first, new, &plan, |it| it.is_some_and(hold::is_full))
    )
    .inspect_err(|_| report.advise("once the cause is mended, the same command goes on"))?;
    steer::announce_the_hold(&view, legacy.hosts, report);
    Ok(Outcome::Holding)
}

fn require_distinct_and_new(new: &[Rc<Host<'_>>], legacy: &Legacy<'_, '_>) -> Result<()> {
    let survey = &legacy.survey;
    for (index, host) in new.iter().enumerate() {
        if let Some(twin) = new[..index].iter().find(|it| it.name() == host.name()) {
            let observed =
                format!("{} and {} are both called {}", twin.destination(), host.destination(), host.name());
            return Err(Check::MemberName
                .refuse(observed, "name each host once, and give each its own host name")
                .into());
        }
        if let Some(old) =
            survey.control_planes.iter().chain(&survey.etcd_hosts).find(|it| host.identity.is(it))
        {
            let observed = format!("{} is the legacy host {}", host.destination(), old.name);
            return Err(HostReason::HostInUse
                .refuse(observed, "give --to hosts that run nothing of this cluster")
                .into());
        }
    }
    Ok(())
}

/// What the handoff that is under way began with.
async fn under_way(legacy: &Legacy<'_, '_>) -> Result<NewHosts> {
    let stored: Option<NewHosts> = legacy.first.ask(&Call::ReadNewHosts).await?;
    let fits = |it: &NewHosts| it.bootstrap.is_some() && it.to.len() == legacy.options.to.len();
    let refusal = || {
        let observed = "a handoff is under way that did not begin with this number of hosts for --to";
        let fix = format!("go on as it began, or run `etcd-handoff abort {}`", legacy.hosts.later());
        Check::HandoffInProgress.refuse(observed, fix)
    };
    Ok(stored.filter(fits).ok_or_else(refusal)?)
}

/// `None` if etcd cannot be read just now.
pub async fn read_status(host: &Host<'_>, is_brief: bool) -> Result<Option<EtcdStatus>> {
    let answer =
        host.answer(&Call::command(["status"].into_iter().chain(is_brief.then_some("--brief")))).await?;
    answer.has_succeeded().then(|| EtcdStatus::of(answer.fields, None)).transpose()
}

/// Boots one host after the other while a place is open, until the handoff `has_enough`.
pub async fn fill_places(
    observer: &Host<'_>,
    new: &[Rc<Host<'_>>],
    plan: &NewHosts,
    has_enough: impl Fn(Option<&EtcdStatus>) -> bool,
) -> Result<()> {
    loop {
        let status = read_status(observer, true).await?;
        if has_enough(status.as_ref()) {
            return Ok(());
        }
        match status.and_then(|status| next_to_boot(&status, new)) {
            Some(host) => {
                host.install().await?;
                let answer = host.answer(&Call::Boot(plan.clone())).await?;
                answer
                    .value::<()>(host.report())
                    .with_context(|| format!("{} has not joined", host.name()))?;
                crash_point::after("boot");
            }
            None => tokio::time::sleep(LOOK_EVERY).await,
        }
    }
}

fn place_of<'a>(host: &Host<'_>, status: &'a EtcdStatus) -> Option<&'a PlaceEntry> {
    status.places.iter().find(|place| place.address.is_some_and(|it| host.identity.addresses.contains(&it)))
}

/// A host that is joining comes first, since an earlier run may have been cut off from it.
fn next_to_boot<'a, 'h>(status: &EtcdStatus, new: &'a [Rc<Host<'h>>]) -> Option<&'a Rc<Host<'h>>> {
    let with_state = |state| new.iter().find(|host| place_of(host, status).map(|it| it.state) == state);
    let has = |state| status.places.iter().any(|place| place.state == state);
    match status.phase {
        None => new.first(),
        Some(Phase::Aborting) => None,
        _ if has(PlaceState::Joining) => with_state(Some(PlaceState::Joining)),
        _ if has(PlaceState::Open) && !has(PlaceState::Leaving) => with_state(None),
        _ => None,
    }
}

fn view(status: &EtcdStatus, new: &[Rc<Host<'_>>]) -> String {
    let mut rows = vec![["HOST", "STATE", "ETCD"].map(String::from).to_vec()];
    let role = |name: &str| status.members.iter().find(|it| it.name == name).map(|it| it.role.clone());
    let is_new = |name: &String| status.places.iter().any(|it| it.name.as_ref() == Some(name));
    for member in status.members.iter().filter(|it| !is_new(&it.name) && !it.name.is_empty()) {
        let state = if member.healthy { "legacy" } else { "legacy, not healthy" };
        rows.push(vec![member.name.clone(), state.into(), member.role.clone()]);
    }
    for host in new {
        let idle = if hold::is_full(status) { "joins with `finish`" } else { "waiting" };
        let state = place_of(host, status).map_or(idle.into(), |place| place.state.to_string());
        rows.push(vec![host.name().into(), state, role(host.name()).unwrap_or_default()]);
    }
    text::table(&rows)
}
