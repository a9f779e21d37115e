//! An etcd cluster on loopback.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clients::etcd::{Cluster, Connection, CredentialFlags, Credentials, Endpoint};
use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::pki::{Pair, PairFiles};
use crate::process::{self, Daemon, Ran};
use crate::{scratch, tools};

#[derive(Debug, Clone)]
pub struct EtcdSpec {
    pub members: usize,
    pub version: &'static str,
    pub tls: bool,
    /// These come last, so they override the lab's own.
    pub flags: Vec<String>,
}

impl Default for EtcdSpec {
    fn default() -> Self {
        Self { members: 1, version: tools::ETCD, tls: true, flags: Vec::new() }
    }
}

pub struct Etcd {
    pub members: Vec<EtcdMember>,
    pub authority: Pair,
    pub ca: PairFiles,
    /// Its common name is `root`.
    pub client: PairFiles,
    spec: EtcdSpec,
    directory: TempDir,
}

pub struct EtcdMember {
    pub name: String,
    pub address: Ipv4Addr,
    pub client_url: String,
    pub peer_url: String,
    pub data_dir: PathBuf,
    /// Serves both clients and peers.
    pub certificate: PairFiles,
    pub binary: PathBuf,
    /// What the next start uses. Of two equal flags, the later wins.
    pub flags: Vec<String>,
    pub log: PathBuf,
    process: Option<Daemon>,
}

impl Etcd {
    /// Returns when every member serves.
    pub async fn start(spec: EtcdSpec) -> Result<Self> {
        let directory = scratch::directory()?;
        let authority = Pair::authority("etcd-ca")?;
        let ca = authority.save(directory.path(), "ca")?;
        let client = authority.issue("root", None, &[])?.save(directory.path(), "client")?;
        let mut etcd = Self { members: Vec::new(), authority, ca, client, spec, directory };
        for number in 1..=etcd.spec.members {
            let member = etcd.new_member(&format!("etcd-{number}"))?;
            etcd.members.push(member);
        }
        let peers: Vec<_> =
            etcd.members.iter().map(|member| format!("{}={}", member.name, member.peer_url)).collect();
        for member in &mut etcd.members {
            member.flags.push(format!("--initial-cluster={}", peers.join(",")));
            member.start()?;
        }
        for index in 0..etcd.members.len() {
            etcd.wait_for(index).await?;
        }
        Ok(etcd)
    }

    /// A member with its own address and certificate. It is not started, is not in `members`,
    /// and has no `--initial-cluster` yet.
    pub fn new_member(&self, name: &str) -> Result<EtcdMember> {
        let address = super::fresh_address();
        let scheme = if self.spec.tls { "https" } else { "http" };
        let [client_url, peer_url] = [2379, 2380].map(|port| format!("{scheme}://{address}:{port}"));
        let home = self.directory().join(address.to_string());
        // Peers check the source address, which on loopback is always 127.0.0.1.
        let hosts = [&address.to_string(), "127.0.0.1", "localhost"];
        let certificate = self.authority.issue(name, None, &hosts)?.save(&home, "member")?;
        let data_dir = home.join("data");
        let mut flags = vec![
            format!("--name={name}"),
            format!("--data-dir={}", data_dir.display()),
            format!("--listen-client-urls={client_url}"),
            format!("--advertise-client-urls={client_url}"),
            format!("--listen-peer-urls={peer_url}"),
            format!("--initial-advertise-peer-urls={peer_url}"),
        ];
        for side in ["", "peer-"].into_iter().filter(|_| self.spec.tls) {
            flags.extend([
                format!("--{side}cert-file={}", certificate.certificate.display()),
                format!("--{side}key-file={}", certificate.key.display()),
                format!("--{side}trusted-ca-file={}", self.ca.certificate.display()),
                format!("--{side}client-cert-auth=true"),
            ]);
        }
        flags.extend(self.spec.flags.iter().cloned());
        let (binary, log) = (tools::etcd(self.spec.version)?, scratch::logs()?.join(format!("{name}.log")));
        let name = name.into();
        Ok(EtcdMember {
            name,
            address,
            client_url,
            peer_url,
            data_dir,
            certificate,
            binary,
            flags,
            log,
            process: None,
        })
    }

    /// Waits until the member answers a linearizable read.
    pub async fn wait_for(&mut self, index: usize) -> Result<()> {
        let connection = self.connect(index).await?;
        let process = self.members[index].process.as_mut().context("the member is not started")?;
        process.until("etcd serves", async || Ok(connection.current_revision().await.map(drop)?)).await
    }

    /// A place for the test's own files too.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn client_urls(&self) -> Vec<String> {
        self.members.iter().map(|member| member.client_url.clone()).collect()
    }

    pub fn credentials(&self) -> Result<Credentials> {
        if !self.spec.tls {
            return Ok(Credentials::plain());
        }
        Credentials::from_files(&CredentialFlags {
            cacert: Some(self.ca.certificate.clone()),
            cert: Some(self.client.certificate.clone()),
            key: Some(self.client.key.clone()),
        })
    }

    /// The product's `--etcd-cacert`, `--etcd-cert` and `--etcd-key`. None without TLS.
    pub fn credential_flags(&self) -> Vec<String> {
        self.tls_flags(["etcd-cacert", "etcd-cert", "etcd-key"])
    }

    pub(super) fn tls_flags(&self, names: [&str; 3]) -> Vec<String> {
        let files = [&self.ca.certificate, &self.client.certificate, &self.client.key];
        let flags = names.iter().zip(files).map(|(name, file)| format!("--{name}={}", file.display()));
        flags.filter(|_| self.spec.tls).collect()
    }

    pub async fn connect(&self, index: usize) -> Result<Connection> {
        Ok(Connection::new(&self.members[index].client_url.parse()?, &self.credentials()?).await?)
    }

    pub fn cluster(&self) -> Result<Cluster> {
        Ok(Cluster::new(Endpoint::parse_arguments(&self.client_urls())?, self.credentials()?))
    }

    pub async fn etcdctl(&self, index: usize, arguments: &[&str]) -> Result<Ran> {
        let mut command = process::command(tools::etcdctl()?);
        command.args(["--endpoints", &self.members[index].client_url]);
        command.args(self.tls_flags(["cacert", "cert", "key"])).args(arguments);
        process::run(command).await
    }
}

impl EtcdMember {
    /// Starts it, or kills and restarts it, without waiting for it to serve.
    pub fn start(&mut self) -> Result<()> {
        self.kill();
        let mut command = process::command(&self.binary);
        command.args(&self.flags);
        self.process = Some(Daemon::start(command, &self.log)?);
        Ok(())
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.process.as_ref().context("the member is not started")?.signal(signal)
    }

    pub fn is_running(&mut self) -> bool {
        self.process.as_mut().is_some_and(Daemon::is_running)
    }
}
