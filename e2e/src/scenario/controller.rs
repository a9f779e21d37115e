//! What a controller sees of a handoff: the client-go program in `e2e/go/client`.

use std::fs::{self, File};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout};

use crate::cluster::Legacy;
use crate::{process, scratch, tools};

const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Controller {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    _kubeconfig: TempDir,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Felt {
    pub writes: usize,
    pub write_errors: Vec<String>,
    pub watch_errors: Vec<String>,
    pub missed_events: usize,
    pub lease_errors: Vec<String>,
    pub lease_lost: bool,
    /// Those in which its informer differs from the store at the end.
    pub stale_objects: usize,
}

impl Controller {
    /// Returns once it holds its lease, and its informer has synced.
    pub async fn start(legacy: &Legacy) -> Result<Self> {
        let directory = scratch::directory()?;
        let kubeconfig = directory.path().join("kubeconfig");
        fs::write(&kubeconfig, legacy.control_planes[0].read("/etc/kubernetes/admin.conf")?)?;
        let mut command = tokio::process::Command::from(process::command(tools::client_go()?));
        command.arg(kubeconfig).stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut child = command.stderr(File::create(scratch::logs()?.join("client-go.log"))?).spawn()?;
        let lines = BufReader::new(child.stdout.take().context("no pipe from the client")?).lines();
        let mut controller = Self { child, lines, _kubeconfig: directory };
        controller.next_line().await?;
        Ok(controller)
    }

    pub async fn stop(mut self) -> Result<Felt> {
        self.child.stdin.take();
        Ok(serde_json::from_str(&self.next_line().await?)?)
    }

    async fn next_line(&mut self) -> Result<String> {
        let line = tokio::time::timeout(TIMEOUT, self.lines.next_line()).await;
        line.ok().transpose()?.flatten().context("the client-go program does not answer; see client-go.log")
    }
}

impl Felt {
    pub fn errors(&self) -> usize {
        self.write_errors.len() + self.watch_errors.len() + self.lease_errors.len() + self.missed_events
    }

    pub fn ensure_nothing(&self) -> Result<()> {
        ensure!(
            self.writes > 0 && self.errors() + self.stale_objects == 0 && !self.lease_lost,
            "client-go saw {self:#?}"
        );
        Ok(())
    }
}
