//! A machine that is a container.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::{Engine, NETWORK, NODE_IMAGE};
use crate::process::{self, output_of};
use crate::{network, wait};

pub struct Node {
    engine: Arc<Engine>,
    container: String,
}

impl Node {
    /// A stopped container with the options that kind gives its nodes.
    pub async fn create(engine: Arc<Engine>, name: &str, host: u8) -> Result<Self> {
        let address = network::address(host).to_string();
        let identity = ["create", "--name", name, "--hostname", name, "--network", NETWORK, "--ip", &address];
        let options =
            ["--tty", "--privileged", "--cgroupns=private", "--tmpfs=/tmp", "--tmpfs=/run", "--volume=/var"];
        engine.docker(&[&identity[..], &options, &[NODE_IMAGE]].concat()).await?.ok()?;
        Ok(Self { engine, container: name.into() })
    }

    /// A container that something else made, with the last byte of its address.
    pub async fn existing(engine: Arc<Engine>, container: &str) -> Result<(Self, u8)> {
        let address =
            engine.inspect(container, "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}").await?;
        let host = address.parse::<std::net::Ipv4Addr>()?.octets()[3];
        Ok((Self { engine, container: container.into() }, host))
    }

    /// Gives the ID of its first process, once systemd has started everything.
    pub async fn boot(&self) -> Result<u32> {
        self.engine.docker(&["start", &self.container]).await?.ok()?;
        let init = self.engine.init_of(&self.container).await?;
        wait::until(&format!("{} to boot", self.container), async || {
            let target = ["exec", &self.container, "systemctl", "is-active", "multi-user.target"];
            let state = self.engine.docker(&target).await?;
            ensure!(state.status == 0, "{state}");
            Ok(init)
        })
        .await
    }

    /// Copies the journal and the pods' logs into `logs`, and cuts the power.
    pub fn kill(&self, init: u32, logs: &Path) {
        let journal = ["exec", &self.container, "journalctl", "--no-pager", "--output=short-precise"];
        if let Ok(journal) = output_of(&mut self.engine.docker_command(&journal)) {
            let _ = fs::write(logs.join("journal.log"), journal);
        }
        let _ = output_of(
            process::command("cp").args(["-R", &format!("/proc/{init}/root/var/log/pods")]).arg(logs),
        );
        let _ = output_of(&mut self.engine.docker_command(&["kill", &self.container]));
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = output_of(&mut self.engine.docker_command(&["rm", "--force", "--volumes", &self.container]));
    }
}
