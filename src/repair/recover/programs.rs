//! etcd's own programs on this host: from its running member, its image, or the path.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clients::{files, process};
use planner::recover::RecoverReason;
use planner::recover::checks::can_restore;
use planner::refusal::Refusal;
use planner::text;
use planner::version::Version;

use crate::node::etcd::{LocalMember, Service};
use crate::node::{RUN_DIRECTORY, STATE_DIRECTORY, isolated};

/// Up to 3.5, etcdctl restores too, and kubeadm's image of those releases may have no etcdutl.
const RESTORERS: [&str; 2] = ["etcdutl", "etcdctl"];
const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Programs {
    /// Only a log that is not applied needs it.
    pub etcd: Option<PathBuf>,
    pub version: Version,
    pub restorer: PathBuf,
}

/// Holds the programs of etcd's container, which are out of reach once that has stopped.
pub fn kept() -> PathBuf {
    Path::new(STATE_DIRECTORY).join("recover-programs")
}

impl Programs {
    /// Those of a container are copied to `keep_in`.
    pub async fn find(member: &LocalMember, keep_in: &Path) -> Result<Self> {
        let (own_directory, tag) = match &member.service {
            Service::Unit(unit) => (files::parent(&unit.program), None),
            Service::Pod(pod) => {
                if let Err(error) = keep_those_of_the_container(member, pod.image(), keep_in).await {
                    tracing::debug!("cannot take the programs from etcd's image: {error:#}");
                }
                let tag = text::image_tag(pod.image()).and_then(|tag| tag.parse().ok());
                (keep_in, tag.filter(|tag: &Version| tag.major == 3))
            }
        };
        let directories = [vec![own_directory.to_owned(), kept()], search_path()].concat();
        let all =
            |name: &'static str| directories.iter().map(move |it| it.join(name)).filter(|it| it.is_file());

        let mut etcd = None;
        for program in all("etcd") {
            let version = version_of(&program, "--version").await?;
            if let Some(version) = version.filter(|it| tag.is_none_or(|tag| it.minors_ahead_of(tag) == 0)) {
                etcd = Some((program, version));
                break;
            }
        }
        let version = etcd.as_ref().map(|(_, version)| *version).or(tag).ok_or_else(|| no_etcd(None))?;
        let mut unfit = Vec::new();
        for program in RESTORERS.into_iter().flat_map(all) {
            let Some(release) = version_of(&program, "version").await? else { continue };
            let help = said(&program, &["snapshot", "restore", "--help"]).await?;
            if can_restore(release, version) && help.contains("--bump-revision") {
                return Ok(Self { etcd: etcd.map(|(program, _)| program), version, restorer: program });
            }
            unfit.push(format!("{} {release}", program.file_name().unwrap_or_default().display()));
        }
        unfit.dedup();
        let observed = format!(
            "neither etcd's image nor the path has an etcdutl that restores etcd {version} with a higher revision \
             (found: {})",
            text::list(unfit)
        );
        let wanted = version.max(Version::new(3, 5, 10));
        Err(Refusal::new(RecoverReason::NoEtcdutl, observed, format!("put etcdutl {wanted} on the path"))
            .into())
    }

    pub fn etcd(&self) -> Result<&Path, Refusal> {
        self.etcd.as_deref().ok_or_else(|| no_etcd(Some(self.version)))
    }
}

fn search_path() -> Vec<PathBuf> {
    process::path().into_iter().chain(process::OFF_THE_PATH.map(Into::into)).collect()
}

fn no_etcd(version: Option<Version>) -> Refusal {
    let release = version.map_or("of this member's release".into(), |version| version.to_string());
    Refusal::new(
        RecoverReason::NoEtcdutl,
        "this member does not run, and neither its image nor the path gives an etcd to read its data with",
        format!("put etcd {release} on the path"),
    )
}

async fn keep_those_of_the_container(member: &LocalMember, image: &str, keep_in: &Path) -> Result<()> {
    if let Some(program) = member.process().and_then(|process| process.program()) {
        return copy_programs(files::parent(&program), keep_in);
    }
    let mount = Path::new(RUN_DIRECTORY).join("etcd-image");
    let mount_point = mount.to_string_lossy();
    let program =
        search_path().iter().map(|it| it.join("ctr")).find(|it| it.is_file()).context("there is no ctr")?;
    let ctr = async |words: &[&str]| {
        process::output_of(
            &program.to_string_lossy(),
            &[&["--namespace=k8s.io", "images"], words].concat(),
            TIMEOUT,
        )
        .await
    };
    files::create_private_dir(&mount)?;
    // A run that was killed may have left it mounted.
    let _ = ctr(&["unmount", "--rm", &mount_point]).await;
    ctr(&["mount", "--", image, &mount_point]).await?;
    let copied = copy_programs(&mount.join("usr/local/bin"), keep_in);
    ctr(&["unmount", "--rm", &mount_point]).await.and(copied)
}

fn copy_programs(from: &Path, to: &Path) -> Result<()> {
    files::create_private_dir(to)?;
    for name in ["etcd"].into_iter().chain(RESTORERS.into_iter().find(|name| from.join(name).is_file())) {
        let program = std::fs::read(from.join(name)).with_context(|| format!("cannot read {name}"))?;
        files::write_atomically(&to.join(name), program, 0o700)?;
    }
    Ok(())
}

async fn version_of(program: &Path, word: &str) -> Result<Option<Version>> {
    let said = said(program, &[word]).await?;
    Ok(said.lines().next().and_then(|line| line.rsplit(' ').next()?.parse().ok()))
}

/// It runs as it will later, so that a host that cannot run it fails before anything stops.
async fn said(program: &Path, words: &[&str]) -> Result<String> {
    let mut command = isolated::command(program);
    command.args(words);
    let output = process::finish(command, TIMEOUT).await?;
    if !output.status.success() {
        let errors = String::from_utf8_lossy(&output.stderr);
        tracing::warn!("{} fails: {}", program.display(), errors.lines().next().unwrap_or_default());
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
