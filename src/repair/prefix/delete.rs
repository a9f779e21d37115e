//! Deletes the old keys, but none that was written after the survey.

use std::cell::Cell;

use anyhow::{Result, bail, ensure};
use clients::crash_point;
use clients::etcd::AnyMember;
use clients::progress::Progress;
use etcd_client::{Compare, CompareOp, DeleteOptions, Txn, TxnOp, TxnOpResponse};

use super::chunk::{Chunk, SourceChanged};
use super::prefixes::{Prefixes, show};
use super::survey::Survey;

pub async fn run(etcd: &AnyMember, prefixes: &Prefixes, survey: &Survey) -> Result<()> {
    let progress = Progress::items("deleting the old keys");
    progress.set_total(survey.keys as u64);
    for chunk in survey.chunks.iter().filter(|chunk| chunk.keys() > 0) {
        delete(etcd, chunk).await?;
        progress.advance(chunk.keys() as u64);
        crash_point::after("delete-batch");
    }
    for range in prefixes.sources() {
        ensure!(
            range.count(etcd).await? == 0,
            SourceChanged(format!("a key under {} was created", prefixes.old))
        );
    }
    Ok(())
}

async fn delete(etcd: &AnyMember, chunk: &Chunk) -> Result<()> {
    let (start, end) = (&chunk.range.start[..], &chunk.range.end[..]);
    let tries = Cell::new(0);
    let response = etcd.retrying(async |member| {
        tries.set(tries.get() + 1);
        let untouched = Compare::mod_revision(start, CompareOp::Less, chunk.surveyed_at + 1).with_range(end);
        let delete = TxnOp::delete(start, Some(DeleteOptions::new().with_range(end)));
        member.txn(Txn::new().when([untouched]).and_then([delete])).await
    });
    let Some(TxnOpResponse::Delete(answer)) = response.await?.op_responses().pop() else {
        // Reading names the key, unless it has gone again.
        chunk.read(etcd, etcd.current_revision().await?).await?;
        bail!(SourceChanged(format!("a key after {} was written", show(start))));
    };
    // After a lost reply, the first try may have done the work.
    ensure!(tries.get() > 1 || answer.deleted() >= chunk.lasting_keys() as i64, chunk.lost_a_key());
    Ok(())
}
