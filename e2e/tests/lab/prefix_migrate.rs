//! `prefix migrate` on real etcd.

mod delete_only;
mod interference;
mod kubernetes;
mod without_source;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use clients::etcd::Connection;
use etcd_client::{GetOptions, PutOptions};
use lab::loopback::{Etcd, EtcdSpec};
use lab::process::{self, Ran};
use lab::repair::keys;
use lab::{product, tools, wait};

const OLD_TO_NEW: &str = "--old-registry-prefix /old --new-registry-prefix /new";
const PARTIAL_SNAPSHOT: &str = ".etcd-handoff-snapshot.part";

struct Store {
    etcd: Etcd,
    client: Connection,
}

impl Store {
    async fn start(flags: &[&str]) -> Result<Self> {
        Self::of(EtcdSpec { flags: flags.iter().map(ToString::to_string).collect(), ..EtcdSpec::default() })
            .await
    }

    async fn of(spec: EtcdSpec) -> Result<Self> {
        let etcd = Etcd::start(spec).await?;
        Ok(Self { client: etcd.connect(0).await?, etcd })
    }

    fn backup(&self, name: &str) -> PathBuf {
        self.etcd.directory().join(name)
    }

    /// Those in the directory of the backups.
    fn files(&self) -> Result<BTreeSet<PathBuf>> {
        fs::read_dir(self.etcd.directory())?.map(|entry| Ok(entry?.path())).collect()
    }

    /// With registry-migrator's names for the credentials.
    fn command(&self, flags: &str) -> Result<Command> {
        let mut command = product::command(["prefix", "migrate", "--output=json", "--backup-file"])?;
        command.arg(self.backup("backup.db")).args(["--endpoints", &self.etcd.client_urls().join(",")]);
        let credentials = self.etcd.credential_flags().into_iter();
        command.args(credentials.map(|flag| flag.replace("--etcd-cacert", "--ca").replace("--etcd-", "--")));
        command.args(flags.split_whitespace());
        Ok(command)
    }

    async fn migrate(&self, flags: &str) -> Result<Ran> {
        process::run(self.command(flags)?).await
    }

    /// Fails unless the run is refused for these reasons, with nothing written anywhere.
    async fn refused(&self, flags: &str, reasons: &[&str]) -> Result<Ran> {
        let revision = self.client.current_revision().await?;
        let files = self.files()?;
        let ran = self.migrate(flags).await?.exited(3)?;
        assert_eq!(self.files()?, files);
        assert_eq!(ran.refusals(), reasons, "{ran}");
        assert_eq!(self.client.current_revision().await?, revision);
        Ok(ran)
    }
}

#[tokio::test]
async fn gardeners_two_steps() -> Result<()> {
    let store = Store::of(EtcdSpec { tls: false, ..EtcdSpec::default() }).await?;
    keys::fill(&store.client, "/registry/garden.sapcloud.io", 700, 300).await?;
    keys::fill(&store.client, "/registry/garden.sapcloud.io/garden.sapcloud.io", 300, 300).await?;
    keys::put(&store.client, "/registry/pods/default/a", "not Gardener's").await?;
    let all = keys::under(&store.client, "/registry/garden.sapcloud.io").await?;
    let inner = keys::under(&store.client, "/registry/garden.sapcloud.io/garden.sapcloud.io").await?;

    store.migrate("--force false --delete").await?.ok()?;
    assert!(keys::under(&store.client, "/registry-gardener").await? == all);
    assert_eq!(keys::count(&store.client, "/registry/").await?, 1);

    let second = "--old-registry-prefix=/registry-gardener/garden.sapcloud.io \
                  --new-registry-prefix=/registry-gardener/core.gardener.cloud --delete=true";
    store.migrate(second).await?.ok()?;
    assert!(keys::under(&store.client, "/registry-gardener/core.gardener.cloud").await? == inner);
    assert_eq!(keys::count(&store.client, "/registry-gardener").await?, 1000);

    // Both backups restore, and the store still has its history.
    for name in ["backup.db", "backup.1.db"] {
        let mut restore = process::command(tools::etcdutl(tools::ETCD)?);
        restore.args(["snapshot", "restore"]).arg(store.backup(name));
        restore.arg("--data-dir").arg(store.backup(name).with_extension("restored"));
        process::run(restore).await?.ok()?;
    }
    store.client.range("any", GetOptions::new().with_revision(2)).await?;
    Ok(())
}

#[tokio::test]
async fn keeps_leases_and_binary_keys_on_every_etcd_release() -> Result<()> {
    for version in [tools::ETCD_3_4, tools::ETCD, tools::ETCD_3_6, tools::ETCD_3_7] {
        let store = Store::of(EtcdSpec { version, ..EtcdSpec::default() }).await?;
        keys::fill(&store.client, "/old", 3000, 100).await?;
        let lease = store.client.client().lease_grant(3600, None).await?.id();
        store.client.kv().put("/old/event", "", Some(PutOptions::new().with_lease(lease))).await?;
        for key in [&b"/old"[..], b"/old/\0", b"/old/\xff\xff", b"/old/\xff\xff\0", b"/old/a\nb\x80"] {
            keys::put(&store.client, key, key).await?;
        }
        let before = keys::under(&store.client, "/old").await?;

        let ran = store.migrate(&format!("{OLD_TO_NEW} --delete")).await?.ok()?;
        assert_eq!(ran.json()["warnings"], serde_json::json!([]), "{version}");
        assert!(keys::under(&store.client, "/new").await? == before, "{version}");
        assert_eq!(keys::count(&store.client, "/old").await?, 0);
    }
    Ok(())
}

#[tokio::test]
async fn adapts_to_the_servers_limits() -> Result<()> {
    let mut store = Store::start(&[]).await?;
    keys::fill(&store.client, "/old/a-small", 600, 10).await?;
    // Met after small values, these also overflow a page.
    keys::fill(&store.client, "/old/b-large", 300, 60_000).await?;
    store.etcd.members[0].flags.extend(["--max-txn-ops=9".into(), "--max-request-bytes=100000".into()]);
    store.etcd.members[0].start()?;
    store.etcd.wait_for(0).await?;

    store.migrate(OLD_TO_NEW).await?.ok()?;
    assert!(keys::under(&store.client, "/new").await? == keys::under(&store.client, "/old").await?);
    Ok(())
}

#[tokio::test]
async fn lists_every_conflict_before_writing_and_overwrites_only_when_forced() -> Result<()> {
    let store = Store::start(&[]).await?;
    for (key, old, new) in [("a", "1", "other"), ("b", "2", "2"), ("z", "3", "other")] {
        keys::put(&store.client, format!("/old/{key}"), old).await?;
        keys::put(&store.client, format!("/new/{key}"), new).await?;
    }
    keys::fill(&store.client, "/old", 500, 10).await?;

    let ran = store.refused(&format!("{OLD_TO_NEW} --force false"), &["target-conflict"]).await?;
    assert_eq!(ran.json()["conflicts"], serde_json::json!(["/new/a", "/new/z"]));
    assert!(!store.backup("backup.db").exists());

    let ran = store.migrate(&format!("{OLD_TO_NEW} --force")).await?.ok()?;
    assert_eq!(ran.json()["keys"]["alreadyCopied"], 1);
    assert!(keys::under(&store.client, "/new").await? == keys::under(&store.client, "/old").await?);
    assert_eq!(store.migrate(OLD_TO_NEW).await?.ok()?.json()["outcome"], "nothing-to-do");
    Ok(())
}

#[tokio::test]
async fn refuses_siblings_and_never_copies_its_own_output() -> Result<()> {
    let store = Store::start(&[]).await?;
    keys::fill(&store.client, "/registry", 10, 10).await?;
    keys::put(&store.client, "/registry-other/a", "live").await?;
    let flags = "--old-registry-prefix /registry --new-registry-prefix /registry-gardener";

    let first = store.refused(flags, &["sibling-prefix"]).await?;
    assert!(first.stderr.contains("also matches /registry-other (1 key)"), "{first}");
    for _ in 0..2 {
        store.migrate(&format!("{flags} --skip-check sibling-prefix")).await?.ok()?;
    }
    assert_eq!(keys::count(&store.client, "/registry-gardener").await?, 11);

    store.refused(&format!("{flags} --delete-only"), &["sibling-prefix"]).await?;
    store.migrate(&format!("{flags} --delete-only --skip-check sibling-prefix")).await?.ok()?;
    assert_eq!(keys::count(&store.client, "/registry").await?, 11);
    assert_eq!(keys::count(&store.client, "/registry-gardener").await?, 11);

    keys::put(&store.client, "/a/b/b/c", "").await?;
    store.refused("--old-registry-prefix /a/b --new-registry-prefix /a", &["prefix-overlap"]).await?;
    Ok(())
}

#[tokio::test]
async fn refuses_a_copy_that_would_fill_the_database_or_not_decrypt() -> Result<()> {
    let store = Store::start(&["--quota-backend-bytes=16000000"]).await?;
    keys::fill(&store.client, "/old", 7000, 1000).await?;
    for provider in ["aescbc:v1", "secretbox:v1", "aesgcm:v1", "kms:v1", "kms:v2"] {
        keys::put(&store.client, format!("/old/{provider}"), format!("k8s:enc:{provider}:name:ciphertext"))
            .await?;
    }
    // etcd reports the size as of its last commit to disk.
    let is_counted = async || Ok(store.client.status().await?.db_bytes_in_use > 7_000_000);
    wait::until_true("etcd to count the keys", is_counted).await?;
    let ran = store.refused(OLD_TO_NEW, &["value-bound-to-key", "quota"]).await?;
    let bound = "with aesgcm:v1:name (1 value), kms:v1:name (1 value), kms:v2:name (1 value) only";
    assert!(ran.stderr.contains(bound), "{ran}");
    Ok(())
}

#[tokio::test]
async fn a_rerun_finishes_after_a_kill_at_each_crash_point() -> Result<()> {
    let store = Store::start(&[]).await?;
    for point in ["snapshot", "copy-batch", "copy-batch:9", "verify", "delete-batch", "delete-batch:2"] {
        keys::fill(&store.client, &format!("/old-{point}"), 2500, 50).await?;
        let before = keys::under(&store.client, "/old").await?;
        let flags = format!("--old-registry-prefix /old-{point}/ --new-registry-prefix /{point}/ --delete");
        let mut doomed = store.command(&flags)?;
        doomed.env("ETCD_HANDOFF_CRASH_AFTER", point);
        process::run(doomed).await?.exited(process::KILLED)?;

        store.migrate(&flags).await?.ok()?;
        let after = keys::under(&store.client, &format!("/{point}/")).await?;
        assert!(after.values().eq(before.values()), "{point}");
        assert_eq!(keys::count(&store.client, "/old").await?, 0);
    }
    Ok(())
}

#[tokio::test]
async fn a_snapshot_never_goes_into_a_file_that_was_there() -> Result<()> {
    let store = Store::start(&[]).await?;
    let (partial, theirs) = (store.backup(PARTIAL_SNAPSHOT), store.backup("theirs"));
    fs::write(&theirs, "theirs")?;
    fs::set_permissions(&theirs, fs::Permissions::from_mode(0o666))?;
    std::os::unix::fs::chown(&theirs, Some(65534), None)?;
    let flags = format!("{OLD_TO_NEW} --delete --force");

    for (name, is_symbolic) in [("backup.db", false), ("backup.1.db", true)] {
        keys::put(&store.client, "/old/a", "secret").await?;
        if is_symbolic {
            std::os::unix::fs::symlink(&theirs, &partial)?
        } else {
            fs::hard_link(&theirs, &partial)?
        }
        store.migrate(&flags).await?.ok()?;
        let saved = store.backup(name).symlink_metadata()?;
        assert_eq!((saved.uid(), saved.mode()), (store.etcd.directory().metadata()?.uid(), 0o100600));
        assert_eq!(fs::read_to_string(&theirs)?, "theirs");
        assert!(partial.symlink_metadata().is_err());
    }

    keys::put(&store.client, "/old/a", "secret").await?;
    let other_run = fs::File::create(&partial)?;
    other_run.lock()?;
    for flags in [&flags, &format!("{OLD_TO_NEW} --delete")] {
        let ran = store.migrate(flags).await?.exited(1)?;
        assert!(ran.stderr.contains("another run is saving") && partial.exists(), "{ran}");
    }
    Ok(())
}

/// Beside a short survey, the snapshot of a larger store is still streaming when the checks end.
#[tokio::test]
async fn a_snapshot_that_began_early_is_kept_whole_or_not_at_all() -> Result<()> {
    let store = Store::start(&[]).await?;
    keys::fill(&store.client, "/other", 4000, 10_000).await?;
    let files = store.files()?;
    assert_eq!(store.migrate(OLD_TO_NEW).await?.ok()?.json()["outcome"], "nothing-to-do");
    assert_eq!(store.files()?, files);

    keys::put(&store.client, "/old/a", "1").await?;
    keys::put(&store.client, "/new/a", "other").await?;
    store.refused(OLD_TO_NEW, &["target-conflict"]).await?;

    store.client.kv().delete("/new/a", None).await?;
    let revision = store.client.current_revision().await?;
    let ran = store.migrate(&format!("{OLD_TO_NEW} --delete")).await?.ok()?;
    let sum = process::output_of(process::command("sha256sum").arg(store.backup("backup.db")))?;
    assert_eq!(ran.json()["snapshot"]["sha256"], sum[..64]);
    assert_eq!(Vec::from_iter(store.files()?.difference(&files)), [&store.backup("backup.db")]);
    let mut status = process::command(tools::etcdutl(tools::ETCD)?);
    status.args(["snapshot", "status", "--write-out=json"]).arg(store.backup("backup.db"));
    assert_eq!(process::run(status).await?.ok()?.json()["revision"], revision);
    Ok(())
}

#[tokio::test]
async fn a_wrong_port_or_scheme_is_named() -> Result<()> {
    for version in [tools::ETCD_3_4, tools::ETCD, tools::ETCD_3_6, tools::ETCD_3_7] {
        let tls = Etcd::start(EtcdSpec { version, ..EtcdSpec::default() }).await?;
        let plain = Etcd::start(EtcdSpec { version, tls: false, ..EtcdSpec::default() }).await?;
        let (with_tls, without_tls) = (&tls.members[0], &plain.members[0]);
        for (endpoint, hint) in [
            (with_tls.peer_url.clone(), "peer port"),
            (with_tls.peer_url.replace("https", "http"), "peer port"),
            (with_tls.client_url.replace("https", "http"), "write https://"),
            (without_tls.client_url.replace("http", "https"), "write http://"),
        ] {
            let mut command = product::command(["prefix", "migrate", "--dry-run", "--endpoints", &endpoint])?;
            command.args(tls.credential_flags());
            let ran = process::run(command).await?.exited(1)?;
            assert!(ran.stderr.contains(hint), "{version}: {ran}");
        }
    }
    Ok(())
}
