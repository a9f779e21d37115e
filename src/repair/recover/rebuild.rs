//! Builds the data of a new cluster of one member, from the old data or a snapshot. It only reads those.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use clients::etcd::database::Database;
use clients::etcd::initial_cluster;
use clients::etcd::wal::{self, Tail};
use clients::{crash_point, files, random};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use planner::recover::revision_bump;
use planner::version::Version;
use tokio::net::UnixDatagram;
use tokio::process::{Child, Command};

use super::data::Directories;
use super::programs::Programs;
use crate::node::etcd::{LocalMember, database_in};
use crate::node::{RUN_DIRECTORY, STATE_DIRECTORY, isolated};
use crate::output::report::Report;

/// etcd ignores a variable that its release does not know, and would exit on such a flag.
const REPLAY_SETTINGS: [(&str, &str); 12] = [
    ("ETCD_FORCE_NEW_CLUSTER", "true"),
    ("ETCD_LISTEN_CLIENT_URLS", "http://0.0.0.0:2379"),
    ("ETCD_ADVERTISE_CLIENT_URLS", "http://127.0.0.1:2379"),
    ("ETCD_LISTEN_PEER_URLS", "http://0.0.0.0:2380"),
    ("ETCD_ENABLE_GRPC_GATEWAY", "false"),
    ("ETCD_HEARTBEAT_INTERVAL", "20"),
    ("ETCD_ELECTION_TIMEOUT", "200"),
    ("ETCD_QUOTA_BACKEND_BYTES", "-1"),
    ("ETCD_MAX_LEARNERS", "99"),
    ("ETCD_UNSAFE_NO_FSYNC", "true"),
    ("ETCD_LOG_LEVEL", "error"),
    ("ETCD_UNSUPPORTED_ARCH", "arm64"),
];

pub struct Rebuild<'a> {
    pub member: &'a LocalMember,
    pub programs: &'a Programs,
    pub timeout: Duration,
    pub report: &'a Report,
}

/// A restore ignores the log. A member that was removed cannot start, and has applied all before its removal.
pub fn needs_a_replay(member: &LocalMember) -> Result<bool> {
    let (tail, database) = (read_log(&member.log())?, Database::read(&member.database())?);
    Ok(tail.last_write > database.applied_index && !database.removed.contains(&tail.member))
}

fn read_log(directory: &Path) -> Result<Tail> {
    Tail::read(directory)?.with_context(|| format!("{} holds no log", directory.display()))
}

impl Rebuild<'_> {
    /// Gives the last revision of the old data.
    pub async fn run(&self, snapshot: Option<&Path>) -> Result<i64> {
        // An etcd that starts after all waits for this lock, before it changes anything.
        let database = File::open(self.member.database()).ok();
        database.iter().try_for_each(File::try_lock).context("etcd has started again")?;
        let directories = Directories(self.member);
        files::remove_if_present(&directories.work())?;
        files::create_private_dir(&directories.work())?;
        let source = match snapshot {
            Some(file) => file.to_owned(),
            None if needs_a_replay(self.member)? => {
                self.part("copy", self.copy(&directories.copy())).await?;
                self.part("replay", self.replay(&directories.copy())).await?;
                database_in(&directories.copy())
            }
            None => self.member.database(),
        };
        let revision = self.part("restore", self.restore(&source, &directories.restored())).await?;
        files::remove_if_present(&directories.copy())?;
        directories.hand_over().map(|()| revision)
    }

    async fn part<T>(&self, name: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = self.report.timed(name, tokio::time::timeout(self.timeout, work)).await;
        let done =
            outcome.with_context(|| format!("the {name} has not ended; give a longer --timeout"))??;
        crash_point::after(name);
        Ok(done)
    }

    async fn copy(&self, to: &Path) -> Result<()> {
        let database = files::entries(files::parent(&self.member.database()))?;
        let log = wal::files_to_start_from(&self.member.log(), &database)?;
        let copying = [(database, "member/snap"), (log, "member/wal")].map(|(paths, place)| {
            let directory = to.join(place);
            tokio::task::spawn_blocking(move || {
                files::create_private_dir(&directory)?;
                paths.iter().filter(|path| path.is_file()).try_for_each(|path| {
                    let copied = std::fs::copy(path, directory.join(path.file_name().unwrap_or_default()));
                    copied.map(drop).with_context(|| format!("cannot copy {}", path.display()))
                })
            })
        });
        futures::future::try_join_all(copying).await?.into_iter().collect()
    }

    /// `--force-new-cluster` drops what lies past the commit index, although a lost leader may have acknowledged it.
    async fn replay(&self, copy: &Path) -> Result<()> {
        let tail = read_log(&copy.join("member/wal"))?;
        let last_index = tail.last.index;
        tail.commit_all()?;

        // etcd says that it is ready once it has applied a request of its own, which follows the whole log.
        let socket = Path::new(RUN_DIRECTORY).join("replay.socket");
        files::remove_if_present(&socket)?;
        let (notices, mut notice) = (UnixDatagram::bind(&socket)?, [0; 64]);
        let mut command = isolated::command(self.programs.etcd()?);
        command.envs(REPLAY_SETTINGS).env("ETCD_DATA_DIR", copy).env("NOTIFY_SOCKET", &socket);
        let mut etcd = start(command)?;
        tokio::select! {
            ready = notices.recv(&mut notice) => drop(ready?),
            _ = etcd.wait() => bail!("etcd cannot replay the log: {}", last_words()),
        }
        kill(Pid::from_raw(etcd.id().context("etcd has gone")?.try_into()?), Signal::SIGTERM)?;
        etcd.wait().await?;

        let applied_index = Database::read(&database_in(copy))?.applied_index;
        // etcd 3.4 stores that index only when a key changes.
        let is_whole = applied_index >= last_index || self.programs.version < Version::new(3, 5, 0);
        ensure!(is_whole, "etcd has replayed the log to {applied_index}, not {last_index}: {}", last_words());
        Ok(())
    }

    async fn restore(&self, source: &Path, to: &Path) -> Result<i64> {
        let (identity, revision) = (&self.member.identity, Database::read(source)?.revision);
        let bump = revision_bump(revision, SystemTime::now());
        let mut command = isolated::command(&self.programs.restorer);
        command.args(["snapshot", "restore"]).arg(source).arg("--data-dir").arg(to).args([
            format!("--name={}", identity.name),
            format!("--initial-advertise-peer-urls={}", identity.peer_urls.join(",")),
            format!("--initial-cluster={}", initial_cluster([], &identity.name, &identity.peer_urls)),
            // The token gives the cluster a new ID, which shuts the old members out.
            format!("--initial-cluster-token=recovered-{}", hex::encode(random::bytes::<8>()?)),
            format!("--bump-revision={bump}"),
            "--mark-compacted".into(),
            // A database has no hash, and a snapshot's was checked before anything stopped.
            "--skip-hash-check".into(),
        ]);
        ensure!(start(command)?.wait().await?.success(), "the restore has failed: {}", last_words());
        let restored = Database::read(&database_in(to))?.revision;
        ensure!(
            restored == revision.saturating_add_unsigned(bump),
            "the restored data has the revision {restored}"
        );
        Ok(revision)
    }
}

fn log() -> PathBuf {
    Path::new(STATE_DIRECTORY).join("recover.log")
}

fn start(mut command: Command) -> Result<Child> {
    files::create_private_dir(Path::new(STATE_DIRECTORY))?;
    let output = File::create(log()).with_context(|| format!("cannot write {}", log().display()))?;
    Ok(command.stdout(output.try_clone()?).stderr(output).spawn()?)
}

fn last_words() -> String {
    let said = String::from_utf8_lossy(&files::read(&log()).unwrap_or_default()).into_owned();
    let line =
        said.lines().find(|line| line.starts_with("panic")).or(said.lines().last()).unwrap_or_default();
    format!("{} (all is in {})", line.chars().take(400).collect::<String>(), log().display())
}
