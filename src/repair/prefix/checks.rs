//! The refusals of `prefix migrate`.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::Result;
use clients::etcd::quota;
use planner::refusal::{Reason, Refusal};
use planner::text;

use super::orphans::Orphans;
use super::prefixes::{Prefixes, show};
use super::survey::Survey;
use super::{Migration, Mode, api_server};

/// Pages in etcd's database are filled to about this share, so data takes more room than its size.
const PAGE_FILL: f64 = 0.7;
/// The JSON output has all the keys.
const KEYS_SHOWN: usize = 20;

/// The names of the refusals. Those that `--skip-check` does not offer would lose data whatever the operator
/// knows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, strum::VariantNames, clap::ValueEnum)]
#[strum(serialize_all = "kebab-case")]
pub enum PrefixReason {
    ApiServerRunning,
    CopyIncomplete,
    NewPrefixEmpty,
    Quota,
    SiblingPrefix,
    TargetWithoutSource,
    ValueBoundToKey,
    #[value(skip)]
    PrefixOverlap,
    #[value(skip)]
    TargetConflict,
}

impl Reason for PrefixReason {}

impl Migration<'_> {
    pub(super) async fn check(&self, survey: &Survey, orphans: &Orphans) -> Result<()> {
        let mut refusals = vec![self.siblings(survey)];
        if self.mode != Mode::DeleteOnly {
            refusals.extend([
                self.conflicts(survey),
                bound_values(survey),
                self.overlap(survey),
                self.no_room(survey).await,
            ]);
        } else if let Some(empty) = self.new_prefix_empty().await? {
            refusals.push(Some(empty));
        } else {
            refusals.push(self.copy_incomplete(survey).await?);
        }
        refusals.extend([self.without_source(orphans), self.api_server_running(survey, orphans).await?]);
        Ok(self
            .report
            .refuse_unless_waived(refusals.into_iter().flatten().collect(), &self.options.skip_check)?)
    }

    async fn api_server_running(&self, survey: &Survey, orphans: &Orphans) -> Result<Option<Refusal>> {
        // Watching for a heartbeat takes seconds, so a skipped check does not run.
        if self.skips(PrefixReason::ApiServerRunning) {
            return Ok(None);
        }
        let on_new = if self.options.force { &orphans.heartbeats[..] } else { &[] };
        Ok(api_server::renewed(&self.etcd, &[&survey.heartbeats, on_new].concat()).await?.map(|key| {
            let side = if self.prefixes.is_source(key.as_bytes()) { "old" } else { "new" };
            let observed =
                format!("an API server is running on the {side} prefix: it has just renewed {key}");
            let fix = format!("stop every API server that uses the {side} prefix");
            Refusal::new(PrefixReason::ApiServerRunning, observed, fix)
        }))
    }

    /// A sibling prefix may be another server's live data.
    fn siblings(&self, survey: &Survey) -> Option<Refusal> {
        let Prefixes { old, new } = &self.prefixes;
        let observed = format!("the prefix {old} also matches {}", counted(&survey.siblings, "key")?);
        let verb = if self.mode == Mode::Copy { "copy" } else { "delete" };
        let fix = format!(
            "to leave those alone, give the prefixes as {old}/ and {new}/; to {verb} them too, add --skip-check sibling-prefix"
        );
        Some(Refusal::new(PrefixReason::SiblingPrefix, observed, fix))
    }

    fn without_source(&self, orphans: &Orphans) -> Option<Refusal> {
        let (Prefixes { old, new }, keys) =
            (&self.prefixes, Some(&orphans.keys).filter(|it| !it.is_empty())?);
        let more = (keys.len() > KEYS_SHOWN).then(|| format!("and {} more", keys.len() - KEYS_SHOWN));
        let observed = format!(
            "{new} holds {} with no source under {old}:\n    {}",
            text::count(keys.len(), "key"),
            text::joined(keys.iter().take(KEYS_SHOWN).map(|key| show(key)).chain(more), "\n    ")
        );
        let keep = "add --skip-check target-without-source";
        let fix = match self.mode {
            Mode::DeleteOnly => format!(
                "their sources may have been deleted after the copy; delete these keys too, or to keep them, {keep}"
            ),
            _ if orphans.may_be_moved => format!(
                "if an earlier run was deleting the old keys, these are the only copy: {keep}; to delete them, \
                 run this with --force and without --delete"
            ),
            _ => format!("to delete these keys, add --force; to keep them, {keep}"),
        };
        let is_forced = !self.orphans_to_delete(orphans).is_empty();
        self.unless_forced(is_forced, Refusal::new(PrefixReason::TargetWithoutSource, observed, fix))
    }

    fn conflicts(&self, survey: &Survey) -> Option<Refusal> {
        let keys = Some(&survey.conflicts).filter(|it| !it.is_empty())?;
        let count = text::count(keys.len(), "key");
        let observed =
            format!("the new prefix holds other values under {count}:\n    {}", keys.join("\n    "));
        let fix =
            "if the new prefix is already live, use --delete-only; to overwrite these keys, add --force";
        self.unless_forced(self.options.force, Refusal::new(PrefixReason::TargetConflict, observed, fix))
    }

    fn unless_forced(&self, is_forced: bool, refusal: Refusal) -> Option<Refusal> {
        if is_forced {
            self.report.warn(format!("going on because of --force, although {}", refusal.observed));
        }
        (!is_forced).then_some(refusal)
    }

    fn overlap(&self, survey: &Survey) -> Option<Refusal> {
        let key = survey.overlap.as_ref()?;
        let target = show(&self.prefixes.target_of(key));
        let observed = format!("{} would move to {target}, which is under the old prefix too", show(key));
        let fix = "move in two steps, through a prefix that lies outside both";
        Some(Refusal::new(PrefixReason::PrefixOverlap, observed, fix))
    }

    async fn new_prefix_empty(&self) -> Result<Option<Refusal>> {
        let Prefixes { old, new } = &self.prefixes;
        let mut keys = self.prefixes.targets().count(&self.etcd).await?;
        for range in self.prefixes.sources().iter().filter(|_| old.starts_with(new)) {
            keys = keys.saturating_sub(range.count(&self.etcd).await?);
        }
        let observed = format!("there is no key under {new}, so the keys under {old} may be the only copy");
        let fix = "copy them first, or give the --new-registry-prefix to which they were copied";
        Ok((keys == 0).then(|| Refusal::new(PrefixReason::NewPrefixEmpty, observed, fix)))
    }

    async fn copy_incomplete(&self, survey: &Survey) -> Result<Option<Refusal>> {
        let (cause, copied_up_to) = match self.recorded_copy().await? {
            Some(copy) => ("the old prefix was written after the copy", copy.up_to),
            None => ("no finished copy is on record", 0),
        };
        let Some((keys, first)) = self.uncopied(survey, copied_up_to).await? else { return Ok(None) };
        let (new, sources) = (&self.prefixes.new, self.sources(survey));
        let observed =
            format!("{cause}, and {new} has no equal value for {keys} of the {sources}, such as {first}");
        let fix = "if the new prefix is not live yet, run the copy again; if it is live and has all that you need, \
                   add --skip-check copy-incomplete";
        Ok(Some(Refusal::new(PrefixReason::CopyIncomplete, observed, fix)))
    }

    /// A full database refuses every client's writes, not only ours.
    async fn no_room(&self, survey: &Survey) -> Option<Refusal> {
        let needed = (survey.bytes_to_write as f64 / PAGE_FILL) as u64;
        for (member, status) in self.etcd.voters().iter().filter(|_| needed > 0) {
            let endpoint = member.endpoint();
            let (quota, caveat) = match quota::of(endpoint, &self.credentials).await {
                Ok(quota) => (quota, String::new()),
                Err(error) => (Some(quota::DEFAULT_BYTES), format!(", if it has etcd's default ({error:#})")),
            };
            if let Some(quota) = quota.filter(|quota| status.db_bytes_in_use + needed > *quota) {
                let [needed, used, quota] = [needed, status.db_bytes_in_use, quota].map(text::bytes);
                let observed = format!(
                    "the copy needs about {needed}, and {endpoint} uses {used} of its quota of {quota}{caveat}"
                );
                return Some(Refusal::new(
                    PrefixReason::Quota,
                    observed,
                    "raise --quota-backend-bytes on every member",
                ));
            }
        }
        None
    }
}

fn bound_values(survey: &Survey) -> Option<Refusal> {
    let providers = counted(&survey.bound_values, "value")?;
    Some(Refusal::new(
        PrefixReason::ValueBoundToKey,
        format!("values encrypted with {providers} only decrypt under their present keys"),
        "put secretbox or aescbc first in the encryption config, run `etcd-handoff storage migrate` on those \
         resources, move the prefix, then change back",
    ))
}

/// Such as "a (1 key), b (2 keys)". `None` if there are none.
fn counted(counts: &BTreeMap<impl Display, usize>, noun: &str) -> Option<String> {
    let entries = counts.iter().map(|(name, count)| format!("{name} ({})", text::count(*count, noun)));
    (!counts.is_empty()).then(|| text::list(entries))
}
