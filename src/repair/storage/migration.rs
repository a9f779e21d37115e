//! One resource, from the first count to the proof.

use std::cell::Cell;

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use super::census::{Census, Store};
use super::controller::{MigrationApi, NoController};
use super::definition::Definition;
use super::key::{Evidence, Expectations, ExpectedKey};
use super::options::{Method, Options};
use super::reason::StorageReason;
use super::rewrite::{Rewriter, Tally};
use super::{controller, metrics};
use crate::etcd::scan::KeyRange;
use crate::kube::discovery::ApiResource;
use crate::refusal::Refusal;
use crate::report::Report;
use crate::{crash_point, text};

const MAX_PASSES: u32 = 5;

pub struct Migrator<'a> {
    pub options: &'a Options,
    pub report: &'a Report,
    pub rewriter: Rewriter<'a>,
    pub store: Option<Store>,
    /// Cleared once it turns out that no controller is behind it.
    pub api: Cell<Option<MigrationApi>>,
}

/// What is known about one resource; an entry of `resources` in the JSON output.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Account {
    pub resource: String,
    pub objects: u64,
    pub method: Option<Method>,
    pub passes: u32,
    #[serde(flatten)]
    pub tally: Option<Tally>,
    pub stored_versions: Option<Vec<String>>,
    pub before: Option<Census>,
    pub after: Option<Census>,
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
    pub async fn migrate(&self, known: &ApiResource, account: &mut Account) -> Result<()> {
        let client = self.rewriter.client;
        while account.passes < MAX_PASSES {
            let definition = Definition::of(client, known).await?;
            let resource = match &definition {
                Some(definition) => definition.served_resource(client, known).await?,
                None => known.clone(),
            };
            let proof = self.inspect(&resource, definition.as_ref(), account).await?;
            if self.options.dry_run {
                return Ok(());
            }
            account.passes += 1;
            let pass = self.pass(&resource, proof.as_ref(), account).await;
            let Some(definition) = definition else { return pass };
            match pass {
                Ok(()) if definition.drop_old_versions(client).await? => {
                    crash_point::after("drop-old-versions");
                    account.stored_versions = Some(vec![definition.storage_version().into()]);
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
        account: &mut Account,
    ) -> Result<Option<Proof<'a>>> {
        account.objects = self.rewriter.count(resource).await?;
        account.needs.clear();
        if let Some(definition) = definition {
            let stored = definition.stored_versions();
            let old: Vec<_> =
                stored.iter().filter(|version| **version != definition.storage_version()).collect();
            account.needs.extend((!old.is_empty()).then(|| format!("{} in storedVersions", text::list(old))));
            account.stored_versions = Some(stored.into_iter().map(Into::into).collect());
        }
        let Some(store) = &self.store else {
            return self.without_etcd(resource, account).await.map(|()| None);
        };
        let range = store.range_of(resource, definition.is_some()).await?;
        let mut census = store.census(resource, &range, None).await?;
        if census.objects == 0 && account.objects > 0 {
            let observed = format!(
                "the API server lists {} of {resource}, but etcd has no key under {}",
                text::count(account.objects as usize, "object"),
                range.start.escape_ascii()
            );
            if !self.options.resources.is_empty() {
                let fix = "give the API server's --etcd-prefix and the etcd that holds this resource, or add --no-etcd";
                bail!(anyhow::Error::from(Refusal::new(StorageReason::NotInEtcd, observed, fix)));
            }
            tracing::info!("{observed}; going by the API server's answers");
            return self.without_etcd(resource, account).await.map(|()| None);
        }
        let (key, refusal) =
            match Expectations::of(self.options).in_etcd(&resource.to_string(), &census.encryption()) {
                Ok(key) => (key, None),
                Err(refusal) => (None, Some(refusal).filter(|_| census.objects > 0)),
            };
        // Which key is expected depends on the first count. Plain values need no second.
        let is_plain =
            matches!(key, Some(ExpectedKey::Unencrypted)) && census.encryption() == Evidence::Unencrypted;
        if key.is_some() && !is_plain {
            census = store.census(resource, &range, key.as_ref()).await?;
        }
        account.needs.extend(census.leftovers(key.as_ref()));
        if self.options.dry_run && census.unreadable() > 0 {
            self.report.warn(format!("{resource}: {}", unreadable(&census)));
        }
        account.before.get_or_insert(census);
        self.refuse(refusal)?;
        Ok(Some(Proof { range, key }))
    }

    async fn without_etcd(&self, resource: &ApiResource, account: &Account) -> Result<()> {
        if account.objects == 0 {
            return Ok(());
        }
        let (Rewriter { client, pace }, name) = (&self.rewriter, resource.to_string());
        let served = metrics::encryption_of(client, pace, &name).await;
        self.refuse(Expectations::of(self.options).without_etcd(&name, &served).err())
    }

    fn refuse(&self, refusal: Option<Refusal>) -> Result<()> {
        Ok(self.report.refuse_unless_waived(Vec::from_iter(refusal), &self.options.skip_checks)?)
    }

    async fn pass(
        &self,
        resource: &ApiResource,
        proof: Option<&Proof<'_>>,
        account: &mut Account,
    ) -> Result<()> {
        if account.objects > 0 && !self.through_controller(resource, account).await? {
            account.method = Some(Method::Rewrite);
            account.tally = Some(self.rewriter.rewrite_all(resource).await?);
        }
        crash_point::after("pass");
        if let Some((store, Proof { range, key })) = self.store.as_ref().zip(proof) {
            let census = account.after.insert(store.census(resource, range, key.as_ref()).await?);
            ensure!(
                census.unreadable() == 0,
                "{}; to rely on the API server's answers alone, add --no-etcd",
                unreadable(census)
            );
            let leftovers = census.leftovers(key.as_ref());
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
    async fn through_controller(&self, resource: &ApiResource, account: &mut Account) -> Result<bool> {
        let is_optional = self.options.method == Method::Auto;
        let Some(api) = self.api.get().filter(|_| !is_optional || controller::can_migrate(resource)) else {
            return Ok(false);
        };
        // The controller takes such an object for a deleted one, and may itself trim storedVersions.
        let orphans = self.rewriter.orphans(resource).await?;
        if is_optional && !orphans.is_empty() {
            return Ok(false);
        }
        account.method = Some(Method::Controller);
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

fn unreadable(census: &Census) -> String {
    format!(
        "etcd holds {} in an encoding other than JSON and protobuf, such as CBOR, so the result is not proven",
        text::count(census.unreadable() as usize, "value")
    )
}

impl std::fmt::Display for Account {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.resource, text::count(self.objects as usize, "object"))?;
        match (&self.tally, self.method) {
            _ if self.error.is_some() => write!(f, "; failed")?,
            (Some(tally), _) => write!(f, "; {tally}")?,
            (None, Some(_)) => write!(f, "; migrated by the built-in controller")?,
            (None, None) => {}
        }
        if self.passes == 0 && !self.needs.is_empty() {
            write!(f, "\n  needs migrating: {}", text::joined(&self.needs, "; "))?;
        }
        let before = if self.after.is_some() { "before" } else { "in etcd" };
        for (label, census) in [(before, &self.before), ("after ", &self.after)] {
            if let Some(census) = census.as_ref().filter(|census| census.objects > 0) {
                write!(f, "\n  {label}  {census}")?;
            }
        }
        match &self.stored_versions {
            Some(versions) => write!(f, "\n  storedVersions: {}", text::list(versions)),
            None => Ok(()),
        }
    }
}
