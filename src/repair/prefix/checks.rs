//! The reasons not to start.

use anyhow::Result;

use super::options::{Mode, Options};
use super::orphans::Orphans;
use super::prefixes::{Prefixes, show};
use super::reason::PrefixReason;
use super::survey::Survey;
use super::{api_server, receipt, verify};
use crate::etcd::{AnyMember, quota};
use crate::refusal::Refusal;
use crate::report::Report;
use crate::text;

/// Pages in etcd's database are filled to about this share, so data takes more room than its size.
const PAGE_FILL: f64 = 0.7;
/// etcd's own, for a member that does not tell its quota.
const DEFAULT_QUOTA: u64 = 2 << 30;
/// The JSON output has all.
const KEYS_SHOWN: usize = 20;

pub async fn run(
    etcd: &AnyMember,
    options: &Options,
    survey: &Survey,
    orphans: &Orphans,
    report: &Report,
) -> Result<()> {
    let mut refusals = Vec::from_iter(siblings(options, survey));
    if options.mode == Mode::DeleteOnly {
        refusals.extend(match new_prefix_empty(etcd, options).await? {
            None => copy_incomplete(etcd, options, survey).await?,
            empty => empty,
        });
    } else {
        refusals.extend(
            [conflicts(options, survey, report), bound_values(survey), overlap(options, survey)]
                .into_iter()
                .flatten(),
        );
        refusals.extend(no_room(etcd, options, survey).await);
    }
    refusals.extend(without_source(options, orphans, report));
    if !options.skips(PrefixReason::ApiServerRunning) {
        let on_new = if options.force { &orphans.heartbeats[..] } else { &[] };
        refusals.extend(api_server::renewed(etcd, &[&survey.heartbeats, on_new].concat()).await?.map(
            |key| {
                let side = if options.prefixes.is_source(key.as_bytes()) { "old" } else { "new" };
                Refusal::new(
                    PrefixReason::ApiServerRunning,
                    format!("an API server is running on the {side} prefix: it has just renewed {key}"),
                    format!("stop every API server that uses the {side} prefix"),
                )
            },
        ));
    }
    Ok(report.refuse_unless_waived(refusals, &options.skip_checks)?)
}

/// They may be another server's live data.
fn siblings(options: &Options, survey: &Survey) -> Option<Refusal> {
    if survey.siblings.is_empty() {
        return None;
    }
    let (old, new) = (&options.prefixes.old, &options.prefixes.new);
    let names = survey.siblings.iter().map(|(name, keys)| format!("{name} ({})", text::count(*keys, "key")));
    let observed = format!("the prefix {old} also matches {}", text::list(names));
    let verb = if options.mode == Mode::Copy { "copy" } else { "delete" };
    let fix = format!(
        "to leave those alone, give the prefixes as {old}/ and {new}/; to {verb} them too, add --skip-check sibling-prefix"
    );
    Some(Refusal::new(PrefixReason::SiblingPrefix, observed, fix))
}

fn without_source(options: &Options, orphans: &Orphans, report: &Report) -> Option<Refusal> {
    let (Prefixes { old, new }, keys) = (&options.prefixes, &orphans.keys);
    if keys.is_empty() {
        return None;
    }
    let more = (keys.len() > KEYS_SHOWN).then(|| format!("and {} more", keys.len() - KEYS_SHOWN));
    let observed = format!(
        "{new} holds {} with no source under {old}:\n    {}",
        text::count(keys.len(), "key"),
        text::joined(keys.iter().take(KEYS_SHOWN).map(|key| show(key)).chain(more), "\n    ")
    );
    if !orphans.to_delete(options).is_empty() {
        report.warn(format!("going on because of --force, although {observed}"));
        return None;
    }
    let keep = "add --skip-check target-without-source";
    let fix = match options.mode {
        Mode::DeleteOnly => format!(
            "their sources may have been deleted after the copy; delete these keys too, or to keep them, {keep}"
        ),
        _ if orphans.may_be_moved => format!(
            "if an earlier run was deleting the old keys, these are the only copy: {keep}; to delete them, \
             run this with --force and without --delete"
        ),
        _ => format!("to delete these keys, add --force; to keep them, {keep}"),
    };
    Some(Refusal::new(PrefixReason::TargetWithoutSource, observed, fix))
}

fn conflicts(options: &Options, survey: &Survey, report: &Report) -> Option<Refusal> {
    if survey.conflicts.is_empty() {
        return None;
    }
    let observed = format!(
        "the new prefix holds other values under {}:\n    {}",
        text::count(survey.conflicts.len(), "key"),
        text::joined(&survey.conflicts, "\n    ")
    );
    if options.force {
        report.warn(format!("going on because of --force, although {observed}"));
        return None;
    }
    let fix = "if the new prefix is already live, use --delete-only; to overwrite these keys, add --force";
    Some(Refusal::new(PrefixReason::TargetConflict, observed, fix))
}

fn bound_values(survey: &Survey) -> Option<Refusal> {
    let providers = survey
        .bound_values
        .iter()
        .map(|(provider, keys)| format!("{provider} ({})", text::count(*keys, "value")));
    (!survey.bound_values.is_empty()).then(|| {
        Refusal::new(
            PrefixReason::ValueBoundToKey,
            format!("values encrypted with {} only decrypt under their present keys", text::list(providers)),
            "put secretbox or aescbc first in the encryption config, run `etcd-handoff storage migrate` on those \
             resources, move the prefix, then change back",
        )
    })
}

fn overlap(options: &Options, survey: &Survey) -> Option<Refusal> {
    let key = survey.overlap.as_ref()?;
    let target = show(&options.prefixes.target_of(key));
    Some(Refusal::new(
        PrefixReason::PrefixOverlap,
        format!("{} would move to {target}, which is under the old prefix too", show(key)),
        "move in two steps, through a prefix that lies outside both",
    ))
}

async fn new_prefix_empty(etcd: &AnyMember, options: &Options) -> Result<Option<Refusal>> {
    let prefixes = &options.prefixes;
    let mut keys = prefixes.targets().count(etcd).await?;
    if prefixes.old.starts_with(&prefixes.new) {
        for range in prefixes.sources() {
            keys = keys.saturating_sub(range.count(etcd).await?);
        }
    }
    Ok((keys == 0).then(|| {
        Refusal::new(
            PrefixReason::NewPrefixEmpty,
            format!(
                "there is no key under {}, so the keys under {} may be the only copy",
                prefixes.new, prefixes.old
            ),
            "copy them first, or give the --new-registry-prefix to which they were copied",
        )
    }))
}

async fn copy_incomplete(etcd: &AnyMember, options: &Options, survey: &Survey) -> Result<Option<Refusal>> {
    let prefixes = &options.prefixes;
    let copied_up_to = receipt::copied_up_to(etcd, prefixes).await?;
    let uncopied = verify::uncopied(etcd, prefixes, survey, copied_up_to.unwrap_or(0)).await?;
    let cause = match copied_up_to {
        Some(_) => "the old prefix was written after the copy",
        None => "no finished copy is on record",
    };
    Ok(uncopied.first.map(|first| {
        Refusal::new(
            PrefixReason::CopyIncomplete,
            format!(
                "{cause}, and {} has no equal value for {} of the {} under {}, such as {first}",
                prefixes.new,
                uncopied.keys,
                text::count(survey.keys, "key"),
                prefixes.old
            ),
            "if the new prefix is not live yet, run the copy again; if it is live and has all that you need, \
             add --skip-check copy-incomplete",
        )
    }))
}

/// A full database refuses every client's writes, not only ours.
async fn no_room(etcd: &AnyMember, options: &Options, survey: &Survey) -> Option<Refusal> {
    let needed = (survey.bytes_to_write as f64 / PAGE_FILL) as u64;
    for (member, status) in etcd.voters().iter().filter(|_| needed > 0) {
        let endpoint = member.endpoint();
        let (quota, doubt) = match quota::of(endpoint, &options.credentials).await {
            Ok(quota) => (quota, String::new()),
            Err(error) => (Some(DEFAULT_QUOTA), format!(", if it has etcd's default ({error:#})")),
        };
        if let Some(quota) = quota.filter(|quota| status.db_bytes_in_use + needed > *quota) {
            let [needed, used, quota] = [needed, status.db_bytes_in_use, quota].map(text::bytes);
            return Some(Refusal::new(
                PrefixReason::Quota,
                format!(
                    "the copy needs about {needed}, and {endpoint} uses {used} of its quota of {quota}{doubt}"
                ),
                "raise --quota-backend-bytes on every member",
            ));
        }
    }
    None
}
