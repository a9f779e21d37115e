//! haproxy in front of the API servers.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::machine::Machine;
use crate::network::Lab;
use crate::wait;

const SOCKET: &str = "/run/haproxy.sock";

/// Round robin, with `/readyz` asked every second. A refused connection goes to the next server.
const CONFIG: &str = "\
global
  maxconn 1000
  stats socket /run/haproxy.sock level admin
  log stdout format timed daemon notice
defaults
  mode tcp
  log global
  option tcplog
  option log-separate-errors
  timeout connect 1s
  timeout check 5s
  timeout client 1h
  timeout server 1h
  retries 3
  option redispatch 1
listen api
  bind :6443
  balance roundrobin
  option httpchk GET /readyz
  server-template host 2-254 127.0.0.1:6443 disabled check check-ssl verify none inter 1s fall 2 rise 2 downinter 250ms fastinter 250ms
";

/// Withholds the answer if the chosen server is the client itself, and that is listed in the file.
const NO_WAY_BACK: &str = "
  tcp-request content set-var(txn.client) src
  tcp-response inspect-delay 2m
  tcp-response content reject if { src -f /etc/lab/no-way-back } { bc_dst,strcmp(txn.client) eq 0 } WAIT_END
";

pub struct Balancer {
    pub machine: Machine,
}

impl Balancer {
    pub async fn start(lab: &Lab, name: &str, kubernetes: &str) -> Result<Self> {
        let machine = lab.host(name, kubernetes).await?;
        machine.write("/etc/lab/haproxy.cfg", [CONFIG, NO_WAY_BACK].concat())?;
        machine.write("/etc/lab/no-way-back", "")?;
        let container = json!({"command": ["haproxy", "-db", "-f", "/etc/lab/haproxy.cfg"]});
        let pod = json!({"metadata": {"name": "haproxy"}, "spec": {"containers": [container]}});
        machine.write("/etc/kubernetes/manifests/haproxy.yaml", pod.to_string())?;
        let balancer = Self { machine };
        wait::until("haproxy", async || balancer.tell("show info").await).await?;
        Ok(balancer)
    }

    /// Restarts haproxy, so that it closes the connections to a server once its health check has failed.
    pub async fn close_connections_when_down(
        &self,
        backends: impl IntoIterator<Item = &Machine>,
    ) -> Result<()> {
        let config = CONFIG.replace(" check-ssl ", " on-marked-down shutdown-sessions check-ssl ");
        self.machine.write("/etc/lab/haproxy.cfg", [&config, NO_WAY_BACK].concat())?;
        self.machine.signal(&["haproxy"], Signal::SIGKILL).await?;
        for backend in backends {
            wait::until("haproxy", async || self.add(backend).await).await?;
            self.wait_until_it_uses(backend).await?;
        }
        Ok(())
    }

    /// `HOST:PORT`
    pub fn endpoint(&self) -> String {
        format!("{}:6443", self.machine.address())
    }

    /// The machine gets traffic once its API server is ready.
    pub async fn add(&self, backend: &Machine) -> Result<()> {
        self.add_address(backend.address()).await
    }

    pub async fn add_address(&self, address: Ipv4Addr) -> Result<()> {
        let set = format!("set server api/{}", slot(address));
        self.tell(&format!("{set} addr {address}; {set} state ready; {set} health down")).await.map(drop)
    }

    /// As a balancer that keeps its clients' addresses: a connection from this machine to itself gets no answer.
    pub async fn never_route_back_to(&self, backend: &Machine) -> Result<()> {
        let answer = self.tell(&format!("add acl /etc/lab/no-way-back {}", backend.address())).await?;
        ensure!(answer.trim().is_empty(), "haproxy said: {answer}");
        Ok(())
    }

    pub async fn remove(&self, backend: &Machine) -> Result<()> {
        self.tell(&format!("set server api/{} state maint", slot(backend.address()))).await.map(drop)
    }

    pub async fn wait_until_it_uses(&self, backend: &Machine) -> Result<()> {
        self.wait_until_it_is("UP", backend).await
    }

    /// Once the health check has failed, closes the connections that lead there. A Kubernetes client gives up on
    /// a silent one after 45 s, and the lab's clients never would.
    pub async fn give_up_on(&self, backend: &Machine) -> Result<()> {
        self.wait_until_it_is("DOWN", backend).await?;
        self.tell(&format!("shutdown sessions server api/{}", slot(backend.address()))).await.map(drop)
    }

    async fn wait_until_it_is(&self, wanted: &str, backend: &Machine) -> Result<()> {
        let prefix = format!("api,{},", slot(backend.address()));
        wait::until(&format!("haproxy to find {} {wanted}", backend.name()), async || {
            let table = self.tell("show stat").await?;
            let status =
                table.lines().find(|line| line.starts_with(&prefix)).and_then(|line| line.split(',').nth(17));
            ensure!(status == Some(wanted), "its status is {status:?}");
            Ok(())
        })
        .await
    }

    async fn tell(&self, commands: &str) -> Result<String> {
        let mut stream = tokio::net::UnixStream::connect(self.machine.path(SOCKET)?).await?;
        stream.write_all(format!("{commands}\n").as_bytes()).await?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await?;
        Ok(answer)
    }
}

fn slot(address: Ipv4Addr) -> String {
    format!("host{}", address.octets()[3])
}
