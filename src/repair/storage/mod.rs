//! `storage migrate`: stores objects anew, in the current version and under the current key.
//!
//! Rewriting an object that is current changes nothing, so a rerun simply starts over.

mod controller;
mod counts;
mod definition;
mod key;
mod manifests;
mod metrics;
mod migration;
mod options;
mod rate_limit;
mod rewrite;
mod selection;
mod this_node;

use anyhow::{Result, bail};
use clients::etcd::scan::KeyRange;
use clients::etcd::{AnyMember, snapshot};
use clients::kube::discovery::Discovery;
use clients::kube::{Access, Client};
use controller::MigrationApi;
use counts::Store;
use key::Expectations;
use migration::{Migrator, ResourceReport};
use options::Method;
pub use options::{Options, StorageReason};
use planner::refusal::{Refusal, Refused};
use planner::text;
use rate_limit::RateLimiter;
use rewrite::Rewriter;
use selection::select;
use this_node::ThisNode;

use super::access::Etcd;
use crate::output::report::{Outcome, Report};

pub async fn run(mut options: Options, report: &Report) -> Result<Outcome> {
    let node = ThisNode::find(&mut options);
    if let Some(api) = options.print_manifest {
        return manifests::print(&options.resources, api, &options.kubeconfig, report).await;
    }
    let access = Access::find(&options.kubeconfig)?;
    let (etcd, encryption) = node.sources(&options, &access)?;
    let client = Client::new(access);
    let discovery = Discovery::read(&client).await?;
    let resources = select(&discovery, &options.resources)?;
    let api = MigrationApi::served(&discovery).filter(|_| options.method != Method::Rewrite);
    if options.method == Method::Controller && api.is_none() {
        return Err(controller::no_migration_api("use --method rewrite").into());
    }
    let store = match etcd {
        Some((etcd, prefix)) => Some(open_store(etcd, prefix, &options, report).await?),
        None => None,
    };
    let rewriter =
        Rewriter { client: &client, limiter: RateLimiter::new(options.qps, options.concurrency.into()) };
    let is_for_all = options.resources.is_empty();
    let expectations = Expectations { named: options.expect_key.as_deref(), node: &encryption, is_for_all };
    let migrator = Migrator { options: &options, expectations, report, rewriter, store, api: api.into() };

    // One broken webhook must not keep the other resources on an old key.
    let (mut results, mut errors) = (Vec::new(), Vec::new());
    for resource in &resources {
        let mut result = ResourceReport { resource: resource.to_string(), ..ResourceReport::default() };
        let ended = report.timed(&resource.to_string(), migrator.migrate(resource, &mut result)).await;
        if let Err(error) = ended {
            result.error = Some(text::causes(error.as_ref()));
            errors.push(error.context(format!("cannot migrate {resource}")));
        }
        let is_notable = result.objects > 0 || result.error.is_some() || !result.needs.is_empty();
        if is_notable || !is_for_all {
            report.say(&result);
        }
        results.push(result);
    }
    report.set("resources", &results);
    let unlisted = discovery.failures.iter().filter(|_| is_for_all);
    errors.extend(unlisted.map(|failure| anyhow::anyhow!("cannot list the resources of {failure}")));
    let refusals: Option<Vec<_>> =
        errors.iter().map(|error| Some(error.downcast_ref::<Refused>()?.0.clone())).collect();
    Refused::unless_empty(refusals.unwrap_or_default().concat())?;
    if errors.len() > 1 {
        bail!("{}", text::joined(errors.iter().map(|error| text::causes(error.as_ref())), "\nerror: "));
    }
    errors.pop().map_or(Ok(()), Err)?;
    if options.dry_run && migrator.store.is_none() {
        report.say("Add --etcd-endpoints to see the stored versions and encryption keys.");
    }
    Ok(Outcome::Done)
}

async fn open_store(etcd: Etcd, prefix: String, options: &Options, report: &Report) -> Result<Store> {
    let etcd = AnyMember::connect(&etcd.endpoints, etcd.credentials).await?;
    if KeyRange::under(format!("{prefix}/").as_bytes()).count(&etcd).await? == 0 {
        let observed = format!("etcd has no key under {prefix}/");
        return Err(
            Refusal::new(StorageReason::NotInEtcd, observed, "give the API server's --etcd-prefix").into()
        );
    }
    if let Some(directory) = options.snapshot_dir.as_ref().filter(|_| !options.dry_run) {
        super::save_snapshot(snapshot::save_in(etcd.current(), directory), report).await?;
    }
    Ok(Store { etcd, prefix })
}
