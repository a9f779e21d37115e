//! `storage migrate`: stores objects anew, in the current version and under the current key.
//! `docs/repair.md` is the manual.
//!
//! Rewriting an object that is current changes nothing, so a rerun simply starts over.

mod census;
mod controller;
mod definition;
mod key;
pub mod manifests;
mod metrics;
mod migration;
mod options;
mod pace;
mod reason;
mod rewrite;
mod selection;

use anyhow::{Result, bail, ensure};
use census::Store;
pub use controller::MigrationApi;
use migration::{Account, Migrator};
pub use options::{EtcdOptions, Method, NodeEncryption, Options};
use pace::Pace;
pub use reason::StorageReason;
use rewrite::Rewriter;
use selection::select;

use crate::etcd::scan::KeyRange;
use crate::etcd::{AnyMember, snapshot};
use crate::kube::Client;
use crate::kube::discovery::Discovery;
use crate::refusal::{Refusal, Refused};
use crate::report::{Outcome, Report};
use crate::text;

pub async fn run(options: Options, report: &Report) -> Result<Outcome> {
    let client = Client::new(options.access.clone());
    let discovery = Discovery::read(&client).await?;
    let resources = select(&discovery, &options.resources)?;
    let api = MigrationApi::served(&discovery).filter(|_| options.method != Method::Rewrite);
    if options.method == Method::Controller && api.is_none() {
        return Err(controller::no_migration_api("use --method rewrite").into());
    }
    let store = match &options.etcd {
        Some(etcd) => Some(open_store(etcd, options.dry_run, report).await?),
        None => None,
    };
    let pace = Pace::new(options.requests_per_second, options.concurrency);
    let rewriter = Rewriter { client: &client, pace };
    let migrator = Migrator { options: &options, report, rewriter, store, api: api.into() };

    // One broken webhook must not keep the other resources on an old key.
    let (mut accounts, mut errors) = (Vec::new(), Vec::new());
    for resource in &resources {
        let mut account = Account { resource: resource.to_string(), ..Account::default() };
        let result = report.timed(&resource.to_string(), migrator.migrate(resource, &mut account)).await;
        if let Err(error) = result {
            account.error = Some(text::causes(error.as_ref()));
            errors.push(error.context(format!("cannot migrate {resource}")));
        }
        let is_notable = account.objects > 0 || account.error.is_some() || !account.needs.is_empty();
        if is_notable || !options.resources.is_empty() {
            report.say(&account);
        }
        accounts.push(account);
    }
    report.set("resources", &accounts);
    if options.resources.is_empty() {
        errors.extend(
            discovery
                .failures
                .iter()
                .map(|failure| anyhow::anyhow!("cannot list the resources of {failure}")),
        );
    }
    let refusals: Option<Vec<_>> =
        errors.iter().map(|error| Some(error.downcast_ref::<Refused>()?.0.clone())).collect();
    Refused::unless_empty(refusals.unwrap_or_default().concat())?;
    if errors.len() > 1 {
        bail!("{}", text::joined(errors.iter().map(|error| text::causes(error.as_ref())), "\nerror: "));
    }
    errors.pop().map_or(Ok(()), Err)?;
    if options.dry_run && options.etcd.is_none() {
        report.say("Add --etcd-endpoints to see the stored versions and encryption keys.");
    }
    Ok(Outcome::Done)
}

async fn open_store(options: &EtcdOptions, dry_run: bool, report: &Report) -> Result<Store> {
    let etcd = AnyMember::connect(&options.endpoints, options.credentials.clone()).await?;
    let keys = KeyRange::under(format!("{}/", options.prefix).as_bytes()).count(&etcd).await?;
    let observed = format!("etcd has no key under {}/", options.prefix);
    ensure!(
        keys > 0,
        Refused(vec![Refusal::new(
            StorageReason::NotInEtcd,
            observed,
            "give the API server's --etcd-prefix"
        )])
    );
    if let Some(directory) = options.snapshot_dir.as_ref().filter(|_| !dry_run) {
        let snapshot = report.timed("snapshot", snapshot::save_in(etcd.current(), directory)).await?;
        tracing::info!("saved the snapshot {snapshot}");
        report.set("snapshot", snapshot);
    }
    Ok(Store { etcd, prefix: options.prefix.clone() })
}
