//! Writes the copies, in guarded transactions as large as the server takes, and reads each back.

use std::cell::Cell;

use anyhow::{Context, Result, bail};
use clients::crash_point;
use clients::etcd::scan::key_after;
use clients::etcd::{AnyMember, Error, ErrorKind, OUTAGE_TIMEOUT};
use clients::progress::{Progress, Wait};
use etcd_client::{Compare, CompareOp, KeyValue, PutOptions, Txn, TxnOp};
use futures::{StreamExt, TryStreamExt, stream};

use super::chunk::{self, CHUNKS_AT_ONCE, Chunk, Target, TargetChanged};
use super::prefixes::{Prefixes, show};
use super::survey::Survey;

const BATCHES_AT_ONCE: usize = 4;
/// etcd's defaults are 128 operations and 1.5 MiB.
const FIRST_LIMITS: Limits = Limits { keys: 128, bytes: 1 << 20 };
/// What the encoding of a put and of the comparisons adds to a key and value, at most.
const BYTES_PER_KEY: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Limits {
    keys: usize,
    bytes: usize,
}

struct Copier<'a> {
    etcd: &'a AnyMember,
    prefixes: &'a Prefixes,
    overwrite: bool,
    /// To compare a source, etcd must read it. That pays only where something else is writing;
    /// otherwise a change is left to the verification.
    guards_sources: bool,
    /// The server does not publish its limits, so these shrink whenever it refuses a batch.
    limits: Cell<Limits>,
    own_revision: Cell<Option<i64>>,
    progress: Progress,
}

/// Gives the survey's revision plus one for each write, unless a copy did not read back as written.
pub async fn run(
    etcd: &AnyMember,
    prefixes: &Prefixes,
    survey: &Survey,
    overwrite: bool,
) -> Result<Option<i64>> {
    let progress = Progress::items("copying");
    progress.set_total(survey.keys_to_write() as u64);
    let copier = Copier {
        etcd,
        prefixes,
        overwrite,
        guards_sources: etcd.current_revision().await? != survey.revision,
        limits: Cell::new(FIRST_LIMITS),
        own_revision: Cell::new(Some(survey.revision)),
        progress,
    };
    stream::iter(&survey.chunks)
        .map(Ok)
        .try_for_each_concurrent(CHUNKS_AT_ONCE, |chunk| copier.copy(chunk))
        .await?;
    Ok(copier.own_revision.get())
}

impl Copier<'_> {
    /// Whatever goes wrong with a batch, be it a lost reply, an expired lease or a limit, the answer
    /// is to read the chunk again and write what is still missing.
    async fn copy(&self, chunk: &Chunk) -> Result<()> {
        let mut wait = None;
        loop {
            let revision = self.etcd.current_revision().await?;
            let sources = match wait {
                None => chunk.read_cached(self.etcd, revision).await?,
                Some(_) => chunk.read(self.etcd, revision).await?.into(),
            };
            let missing = self.missing(&sources, revision).await?;
            let batches = batches(&missing, self.limits.get(), |entry| self.size(entry));
            let writes = stream::iter(batches).map(|batch| self.write(batch, chunk, revision));
            let retry_causes: Vec<_> = writes.buffer_unordered(BATCHES_AT_ONCE).try_collect().await?;
            let Some(retry_cause) = retry_causes.into_iter().flatten().next() else {
                return self.read_back(&sources).await;
            };

            tracing::debug!("reading again from {}: {retry_cause}", show(&chunk.range.start));
            let wait = wait.get_or_insert_with(|| Wait::up_to(OUTAGE_TIMEOUT));
            wait.pause(format_args!("etcd to take a batch ({retry_cause})")).await?;
        }
    }

    /// A difference may be a lease that has just expired, so it is left to the verification.
    async fn read_back(&self, sources: &[KeyValue]) -> Result<()> {
        let revision = self.etcd.current_revision().await?;
        let targets = chunk::targets(self.etcd, self.prefixes, sources, revision).await?;
        if targets.iter().any(|target| *target != Target::Same) {
            self.own_revision.set(None);
        }
        Ok(())
    }

    async fn missing<'a>(&self, sources: &'a [KeyValue], revision: i64) -> Result<Vec<&'a KeyValue>> {
        let mut missing = Vec::new();
        for (source, target) in
            sources.iter().zip(chunk::targets(self.etcd, self.prefixes, sources, revision).await?)
        {
            match target {
                Target::Same => {}
                Target::Different if !self.overwrite => {
                    bail!(TargetChanged(show(&self.prefixes.target_of(source.key()))))
                }
                Target::Absent | Target::Different => missing.push(source),
            }
        }
        Ok(missing)
    }

    /// Gives the reason if the batch has to be tried again.
    async fn write(&self, batch: &[&KeyValue], chunk: &Chunk, read_at: i64) -> Result<Option<String>> {
        match self.etcd.once(async |member| member.txn(self.transaction(batch, chunk, read_at)).await).await {
            Ok(response) if response.succeeded() => {
                self.own_revision.update(|revision| Some(revision? + 1));
                self.progress.advance(batch.len() as u64);
                crash_point::after("copy-batch");
                Ok(None)
            }
            Ok(_) => Ok(Some("a key in it has changed".into())),
            Err(error)
                if error.is_transient()
                    || error.kind == ErrorKind::LeaseNotFound
                    || self.shrink(batch, &error) =>
            {
                Ok(Some(error.to_string()))
            }
            Err(error) => {
                let fix = match error.kind {
                    ErrorKind::TooLarge => "; raise etcd's --max-request-bytes",
                    ErrorKind::NoSpace => {
                        "; raise etcd's --quota-backend-bytes, then run `etcdctl alarm disarm`"
                    }
                    _ => "",
                };
                Err(anyhow::anyhow!("{error}{fix}"))
                    .with_context(|| format!("cannot copy {}", show(batch[0].key())))
            }
        }
    }

    /// Writes only if no target has been written since it was read, and no guarded source since the survey.
    fn transaction(&self, batch: &[&KeyValue], chunk: &Chunk, read_at: i64) -> Txn {
        let target = |entry: &KeyValue| self.prefixes.target_of(entry.key());
        let untouched = |first: &[u8], last: &[u8], since: i64| {
            Compare::mod_revision(first, CompareOp::Less, since + 1).with_range(key_after(last))
        };
        let (first, last) = (batch[0], batch[batch.len() - 1]);
        let puts = batch.iter().map(|entry| {
            TxnOp::put(target(entry), entry.value(), Some(PutOptions::new().with_lease(entry.lease())))
        });
        let mut guards = vec![untouched(&target(first), &target(last), read_at)];
        guards.extend(self.guards_sources.then(|| untouched(first.key(), last.key(), chunk.surveyed_at)));
        Txn::new().when(guards).and_then(puts.collect::<Vec<_>>())
    }

    /// Whether a smaller batch may avoid `error`.
    fn shrink(&self, batch: &[&KeyValue], error: &Error) -> bool {
        let mut limits = self.limits.get();
        match error.kind {
            _ if batch.len() == 1 => return false,
            ErrorKind::TooManyOperations => limits.keys = limits.keys.min(batch.len() / 2),
            ErrorKind::TooLarge => {
                limits.bytes =
                    limits.bytes.min(batch.iter().map(|entry| self.size(entry)).sum::<usize>() / 2);
            }
            _ => return false,
        }
        self.limits.set(limits);
        true
    }

    fn size(&self, entry: &KeyValue) -> usize {
        2 * entry.key().len() + self.prefixes.new.len() + entry.value().len() + BYTES_PER_KEY
    }
}

/// No batch is empty, so an entry above the limit goes alone.
fn batches<T>(mut entries: &[T], limits: Limits, size: impl Fn(&T) -> usize) -> Vec<&[T]> {
    let mut batches = Vec::new();
    while !entries.is_empty() {
        let mut bytes = 0;
        let fitting = entries.iter().take(limits.keys).take_while(|entry| {
            bytes += size(entry);
            bytes <= limits.bytes
        });
        let (batch, rest) = entries.split_at(fitting.count().max(1));
        batches.push(batch);
        entries = rest;
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_keep_to_both_limits_and_lose_nothing() {
        let sizes = [1, 1, 1, 1, 9, 50, 5, 5];
        let expected: [&[usize]; 4] = [&[1, 1, 1], &[1, 9], &[50], &[5, 5]];
        assert_eq!(batches(&sizes, Limits { keys: 3, bytes: 10 }, |size| *size), expected);
    }
}
