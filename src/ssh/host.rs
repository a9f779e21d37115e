//! This program on another host.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use planner::hosts::HostReason;
use serde::de::DeserializeOwned;
use tokio::io::AsyncWrite;

use super::answer::Answer;
use super::shell::Shell;
use super::wording::Wording;
use super::{Destination, binary};
use crate::host::identity::Identity;
use crate::host::{self, Call};
use crate::node::STATE_DIRECTORY;
use crate::output::logging::RelayedLine;
use crate::output::report::Report;

/// A copy in the state directory, since /tmp and /run may forbid programs.
const STAGED: &str = "etcd-handoff-staged";

pub struct Host<'a> {
    shell: Shell,
    pub identity: Identity,
    /// Whether it runs a copy that is removed at the end, for lack of an installed binary of this release.
    is_staged: Cell<bool>,
    wording: &'a Wording,
    report: &'a Report,
}

impl<'a> Host<'a> {
    pub(super) async fn of(
        shell: Shell,
        binaries: &[PathBuf],
        wording: &'a Wording,
        report: &'a Report,
    ) -> Result<Self> {
        let mut host =
            Self { shell, identity: Identity::default(), is_staged: false.into(), wording, report };
        host.identity = match host.identify().await? {
            Ok(identity) => identity,
            Err(_) => match host.stage(binary::choose(binaries, &host.shell)?).await {
                Ok(identity) => identity,
                Err(error) => {
                    host.remove_the_copy().await;
                    return Err(error);
                }
            },
        };
        Ok(host)
    }

    pub fn destination(&self) -> &Destination {
        &self.shell.destination
    }

    pub fn user(&self) -> &str {
        &self.shell.user
    }

    pub fn name(&self) -> &str {
        &self.identity.name
    }

    pub fn report(&self) -> &Report {
        self.report
    }

    pub fn lacks_the_binary(&self) -> bool {
        self.is_staged.get()
    }

    /// The inner error says why no binary of this release answers.
    async fn identify(&self) -> Result<Result<Identity>> {
        Ok(self.exchange(&Call::Identify).await?.and_then(|answer| answer.value(self.report)))
    }

    async fn stage(&self, binary: &Path) -> Result<Identity> {
        tracing::debug!("copying the binary to {}", self.destination());
        let bytes =
            tokio::fs::read(binary).await.with_context(|| format!("cannot read {}", binary.display()))?;
        // A connection that ends looks like the end of the file, hence the count.
        let script = format!(
            "umask 077; mkdir -p {STATE_DIRECTORY} && cd {STATE_DIRECTORY} && rm -f {STAGED}.* && cat >{STAGED}.$$ && \
             [ $(wc -c <{STAGED}.$$) = {} ] && chmod 700 {STAGED}.$$ && mv {STAGED}.$$ {STAGED}",
            bytes.len()
        );
        self.is_staged.set(true);
        let ended = self.shell.run(&script, &bytes, &mut tokio::io::sink(), |_| false).await?;
        ensure!(ended.succeeded, "cannot copy the binary to {}: {}", self.destination(), ended.errors);
        self.identify().await?.map_err(|error| {
            let observed = format!("the binary from here does not work on {}: {error:#}", self.destination());
            HostReason::UnusableBinary.refuse(observed, binary::FIX).into()
        })
    }

    pub async fn install(&self) -> Result<()> {
        if self.lacks_the_binary() {
            self.ask::<()>(&Call::Install).await?;
            self.remove_the_copy().await;
        }
        Ok(())
    }

    pub(super) async fn remove_the_copy(&self) {
        let script = format!("rm -f {STATE_DIRECTORY}/{STAGED}*; rmdir {STATE_DIRECTORY}");
        if self.is_staged.take() {
            _ = self.shell.run(&script, &[], &mut tokio::io::sink(), |_| false).await;
        }
    }

    /// Fails as the call has failed there.
    pub async fn ask<T: DeserializeOwned>(&self, call: &Call) -> Result<T> {
        self.answer(call).await?.value(self.report)
    }

    /// The answer, whatever became of the call.
    pub async fn answer(&self, call: &Call) -> Result<Answer> {
        self.exchange(call).await?.with_context(|| format!("etcd-handoff has failed on {}", self.name()))
    }

    /// The inner error means that the host was reached, and the program gave no answer.
    async fn exchange(&self, call: &Call) -> Result<Result<Answer>> {
        let program = match self.is_staged.get() {
            true => format!("{STATE_DIRECTORY}/{STAGED}"),
            false => "etcd-handoff".into(),
        };
        let (script, mut output) = (format!("exec {program} {}", host::ARGUMENT), Vec::new());
        let log = |line: &str| serde_json::from_str(line).map(|line| self.log(line)).is_ok();
        let ended = self.shell.run(&script, &call.encode()?, &mut output, log).await?;
        // serde's error could quote a key.
        let answer = serde_json::from_slice::<Answer>(&output).ok().context(ended.errors);
        Ok(answer.map(|answer| answer.reworded(self.name(), self.wording)))
    }

    fn log(&self, RelayedLine { is_warning, message }: RelayedLine) {
        let message = self.wording.of(&message);
        if is_warning { self.report.warn(message) } else { tracing::info!("{}: {message}", self.name()) }
    }

    pub async fn read_file(&self, path: &Path, output: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
        let name = path.as_os_str().as_encoded_bytes();
        let ended = self.shell.run(r#"exec cat -- "$(cat)""#, name, output, |_| false).await?;
        ensure!(ended.succeeded, "cannot read {} on {}: {}", path.display(), self.name(), ended.errors);
        Ok(())
    }
}
