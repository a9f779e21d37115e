//! Migrates one resource: counts its objects, rewrites them, and proves the result from etcd.

use std::cell::Cell;

use anyhow::{Result, bail, ensure};
use clients::crash_point;
use clients::etcd::directory;
use clients::etcd::scan::KeyRange;
use clients::kube::discovery::ApiResource;
use planner::refusal::Refusal;
use planner::text;
use serde::Serialize;

use super::controller::{self, MigrationApi, NoController};
use super::counts::{Counts, Store};
use super::definition::Definition;
use super::key::{Evidence, Expectations, ExpectedKey};
use super::metrics;
use super::options::{Method, Options, StorageReason};
use super::rewrite::{RewriteCounts, Rewriter};
use crate::output::report::Report;

const MAX_PASSES: u32 = 5;

pub struct Migrator<'a> {
    pub options: &'a Options,
    pub expectations: Expectations<'a>,
    pub report: &'a Report,
    pub rewriter: Rewriter<'a>,
    pub store: Option<Store>,
    /// The API for StorageVersionMigrations. Cleared once it turns out that no controller is behind it.
    pub api: Cell<Option<MigrationApi>>,
}

/// What is known about one resource; an entry of `resources` in the JSON output.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ResourceReport {
    pub resource: String,
    pub objects: u64,
    pub method: Option<Method>,
    pub passes: u32,
    #[serde(flatten)]
    pub rewrites: Option<RewriteCounts>,
    pub stored_versions: Option<Vec<String>>,
    pub before: Option<Counts>,
    pub after: Option<Counts>,
    /// What is seen to need migrating. Empty does not mean that nothing does.
    pub needs: Vec<String>,
    pub error: Option<String>,
}

/// What etcd must hold after a pass.
struct Proof<'a> {
    range: KeyRange,
    key: Option<ExpectedKey<'a>>,
}

impl<'a> Migrator<'a> {
    pub async fn migrate(&self, known: &ApiResource, result: &mut ResourceReport) -> Result<()> {
        let client = self.rewriter.client;
        while result.passes < MAX_PASSES {
            let definition = Definition::of(client, known).await?;
            let resource = match &definition {
                Some(definition) => definition.served_resource(client, known).await?,
                None => known.clone(),
            };
            let proof = self.inspect(&resource, definition.as_ref(), result).await?;
            if self.options.dry_run {
                return Ok(());
            }
            result.passes += 1;
            let pass = self.pass(&resource, proof.as_ref(), result).await;
            let Some(definition) = definition else { return pass };
            match pass {
                Ok(()) if definition.drop_old_versions(client).await? => {
                    crash_point::after("drop-old-versions");
                    result.stored_versions = Some(vec![definition.storage_version().into()]);
                    return Ok(());
                }
                Err(error) if !definition.has_changed(client).await.unwrap_or(false) => return Err(error),
                _ => tracing::info!("the CRD {known} has changed meanwhile; starting again"),
            }
        }
        bail!("its CRD changed during each of {MAX_PASSES} passes; run this again once it is left alone")
    }

    /// Counts the objects, and gives what to prove afterwards, if they can be seen in etcd.
    async fn inspect(
        &self,
        resource: &ApiResource,
        definition: Option<&Definition>,
        result: &mut ResourceReport,
    ) -> Result<Option<Proof<'a>>> {
        result.objects = self.rewriter.count(resource).await?;
        result.needs.clear();
        if let Some(definition) = definition {
            let stored = definition.stored_versions();
            let old: Vec<_> =
                stored.iter().filter(|version| **version != definition.storage_version()).collect();
            result.needs.extend((!old.is_empty()).then(|| format!("{} in storedVersions", text::list(old))));
            result.stored_versions = Some(stored.to_vec());
        }
        let Some(store) = &self.store else {
            return self.without_etcd(resource, result).await.map(|()| None);
        };
        let (name, kind) = (resource.to_string(), (resource.group.as_str(), resource.plural.as_str()));
        let range = directory::range_of(&store.etcd, &store.prefix, kind, definition.is_some()).await?;
        let mut counts =
            store.count(resource, &range, self.expectations.if_encrypted(&name).as_ref()).await?;
        if counts.objects == 0 && result.objects > 0 {
            let observed = format!(
                "the API server lists {} of {resource}, but etcd has no key under {}",
                text::count(result.objects as usize, "object"),
                range.start.escape_ascii()
            );
            if !self.expectations.is_for_all {
                let fix = "give the API server's --etcd-prefix and the etcd that holds this resource, or add --no-etcd";
                return Err(Refusal::new(StorageReason::NotInEtcd, observed, fix).into());
            }
            tracing::info!("{observed}; going by the API server's answers");
            return self.without_etcd(resource, result).await.map(|()| None);
        }
        let (key, refusal) = match self.expectations.in_etcd(&name, &counts.encryption()) {
            Ok(key) => (key, None),
            Err(refusal) => (None, Some(refusal).filter(|_| counts.objects > 0)),
        };
        // The scan may have counted against --expect-key, which with --all does not apply to a plain resource.
        if matches!(key, Some(ExpectedKey::Unencrypted)) && counts.encryption() == Evidence::Unencrypted {
            counts.under_other_key = 0;
        }
        result.needs.extend(counts.leftovers(key.as_ref()));
        if self.options.dry_run && counts.unreadable() > 0 {
            self.report.warn(format!("{resource}: {}", unreadable(&counts)));
        }
        result.before.get_or_insert(counts);
        self.refuse(refusal)?;
        Ok(Some(Proof { range, key }))
    }

    async fn without_etcd(&self, resource: &ApiResource, result: &ResourceReport) -> Result<()> {
        if result.objects == 0 {
            return Ok(());
        }
        let (Rewriter { client, limiter }, name) = (&self.rewriter, resource.to_string());
        let served = metrics::encryption_of(client, limiter, &name).await;
        self.refuse(self.expectations.without_etcd(&name, &served).err())
    }

    fn refuse(&self, refusal: Option<Refusal>) -> Result<()> {
        Ok(self.report.refuse_unless_waived(Vec::from_iter(refusal), &self.options.skip_check)?)
    }

    async fn pass(
        &self,
        resource: &ApiResource,
        proof: Option<&Proof<'_>>,
        result: &mut ResourceReport,
    ) -> Result<()> {
        if result.objects > 0 && !self.through_controller(resource, result).await? {
            result.method = Some(Method::Rewrite);
            result.rewrites = Some(self.rewriter.rewrite_all(resource).await?);
        }
        crash_point::after("pass");
        if let Some((store, Proof { range, key })) = self.store.as_ref().zip(proof) {
            let counts = result.after.insert(store.count(resource, range, key.as_ref()).await?);
            ensure!(
                counts.unreadable() == 0,
                "{}; to rely on the API server's answers alone, add --no-etcd",
                unreadable(counts)
            );
            let leftovers = counts.leftovers(key.as_ref());
            ensure!(
                leftovers.is_empty(),
                "etcd still holds {}; restart every API server on the same release and encryption \
                 config, then run this again",
                text::list(leftovers)
            );
        }
        Ok(())
    }

    /// False if the rewriting is left to us.
    async fn through_controller(&self, resource: &ApiResource, result: &mut ResourceReport) -> Result<bool> {
        let is_optional = self.options.method == Method::Auto;
        let Some(api) = self.api.get().filter(|_| !is_optional || controller::can_migrate(resource)) else {
            return Ok(false);
        };
        // The controller takes such an object for a deleted one, and may itself trim storedVersions.
        let orphans = self.rewriter.orphans(resource).await?;
        if is_optional && !orphans.is_empty() {
            return Ok(false);
        }
        result.method = Some(Method::Controller);
        require_none(&orphans)?;
        match controller::migrate(self.rewriter.client, api, resource, self.options.timeout).await {
            Err(error) if is_optional && error.is::<NoController>() => {
                self.report.warn(format!("{error} Rewriting the objects from here instead."));
                self.api.set(None);
                Ok(false)
            }
            Err(error) => Err(error),
            // A Namespace may have gone while it worked.
            Ok(()) => require_none(&self.rewriter.orphans(resource).await?).map(|()| true),
        }
    }
}

fn require_none(orphans: &[String]) -> Result<()> {
    ensure!(
        orphans.is_empty(),
        "the controller skips objects that have no Namespace:\n  {}",
        text::joined(orphans, "\n  ")
    );
    Ok(())
}

fn unreadable(counts: &Counts) -> String {
    format!(
        "etcd holds {} in an encoding other than JSON and protobuf, such as CBOR, so the result is not proven",
        text::count(counts.unreadable() as usize, "value")
    )
}

impl std::fmt::Display for ResourceReport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.resource, text::count(self.objects as usize, "object"))?;
        match (&self.rewrites, self.method) {
            _ if self.error.is_some() => write!(f, "; failed")?,
            (Some(rewrites), _) => write!(f, "; {rewrites}")?,
            (None, Some(_)) => write!(f, "; migrated by the built-in controller")?,
            (None, None) => {}
        }
        if self.passes == 0 && !self.needs.is_empty() {
            write!(f, "\n  needs migrating: {}", text::joined(&self.needs, "; "))?;
        }
        let before = if self.after.is_some() { "before" } else { "in etcd" };
        for (label, counts) in [(before, &self.before), ("after ", &self.after)] {
            if let Some(counts) = counts.as_ref().filter(|counts| counts.objects > 0) {
                write!(f, "\n  {label}  {counts}")?;
            }
        }
        match &self.stored_versions {
            Some(versions) => write!(f, "\n  storedVersions: {}", text::list(versions)),
            None => Ok(()),
        }
    }
}
