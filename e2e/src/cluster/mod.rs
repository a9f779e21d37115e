//! Kubernetes clusters on a lab's machines, built by real kubeadm.

mod balancer;
mod build;
pub mod config;
mod first_machine;
pub mod keepalived;
pub mod kubespray;
mod registration;
mod virtual_ip;

use anyhow::{Context, Result};
pub use balancer::Balancer;
pub(crate) use build::create_with_kind;
use clients::etcd::{self, Connection, Credentials, Endpoint, Member};
use clients::kube::{Access, Client};
use clients::pki::{Authority, Certificate};
pub use config::{Flags, Settings, flags};
use etcd_client::CompactionOptions;
pub use first_machine::{CONFIG, FirstMachine};
pub use virtual_ip::VirtualIp;

use crate::machine::Machine;
use crate::network::Lab;
use crate::wait;
use crate::writer::{Connections, Writer};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// This many control planes, each with an etcd member.
    Stacked(usize),
    /// This many etcd hosts, and one control plane.
    External(usize),
    /// This many etcd hosts and nothing else: no Kubernetes data, and ready in a second or two.
    EtcdOnly(usize),
}

/// The cluster to be adopted.
pub struct Legacy {
    pub lab: Lab,
    pub settings: Settings,
    /// The machines that run etcd: `etcd-N`, or the control planes.
    pub etcd: Vec<Machine>,
    /// `legacy-N`
    pub control_planes: Vec<Machine>,
    pub balancer: Balancer,
    /// The control-plane endpoint, as `HOST:PORT`.
    pub endpoint: String,
    /// The CAs and service-account keys, by their paths under `/etc/kubernetes/pki`.
    pub secrets: Vec<(&'static str, String)>,
    admin: Option<Access>,
}

impl Legacy {
    /// In a new bare lab, with the default settings.
    pub async fn bare(layout: Layout) -> Result<Self> {
        Self::start(&Lab::bare()?, layout, Settings::default()).await
    }

    /// The admin's client, through the control-plane endpoint.
    pub fn api(&self) -> Result<Client> {
        Ok(Client::new(self.admin()?))
    }

    /// The admin's client for one machine's API server.
    pub fn api_at(&self, machine: &Machine) -> Result<Client> {
        let server = format!("https://{}:6443", machine.address()).parse()?;
        Ok(Client::new(Access { server, ..self.admin()? }))
    }

    /// For a cluster without an endpoint, whose certificate lacks the balancer's address so far.
    pub fn act_through_the_balancer(&mut self) -> Result<()> {
        let (server, server_name) =
            (format!("https://{}", self.endpoint).parse()?, Some("kubernetes".into()));
        self.admin = Some(Access { server, server_name, ..self.admin()? });
        Ok(())
    }

    pub fn admin(&self) -> Result<Access> {
        self.admin.clone().context("this cluster has no API server")
    }

    pub fn secret(&self, name: &str) -> Result<&str> {
        let found = self.secrets.iter().find(|(path, _)| *path == name);
        Ok(&found.with_context(|| format!("no secret {name}"))?.1)
    }

    /// For etcd's user `root`.
    pub fn etcd_credentials(&self) -> Result<Credentials> {
        let (bundle, key) = (self.secret("etcd/ca.crt")?.as_bytes(), self.secret("etcd/ca.key")?.as_bytes());
        Credentials::temporary(Authority::from_pem(bundle, key)?, Certificate::bundle_from_pem(bundle)?, None)
    }

    pub async fn etcd_at(&self, machine: &Machine) -> Result<Connection> {
        Ok(Connection::new(&etcd_endpoint(machine), &self.etcd_credentials()?).await?)
    }

    /// All members, found through the legacy ones and `others`.
    pub fn etcd_cluster(&self, others: &[&Machine]) -> Result<etcd::Cluster> {
        let endpoints = self.etcd.iter().chain(others.iter().copied()).map(etcd_endpoint).collect();
        Ok(etcd::Cluster::new(endpoints, self.etcd_credentials()?))
    }

    /// The current members, by name, as the voter on `machine` lists them.
    pub async fn members(&self, machine: &Machine) -> Result<Vec<Member>> {
        let connection = self.etcd_at(machine).await?;
        crate::wait::until("a member list", async || Ok(connection.current_revision().await?)).await?;
        let mut members = connection.members().await?;
        members.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(members)
    }

    pub async fn member_names(&self, machine: &Machine) -> Result<Vec<String>> {
        Ok(self.members(machine).await?.into_iter().map(|member| member.name).collect())
    }

    /// The machine of etcd's leader, as `witness` sees it.
    pub async fn leader(&self, witness: &Machine) -> Result<Machine> {
        let leader = self.etcd_at(witness).await?.status().await?.leader;
        let members = self.members(witness).await?;
        let name =
            &members.iter().find(|member| Some(member.id) == leader).context("there is no leader")?.name;
        self.lab.machines().into_iter().find(|it| it.name() == name).context("the leader is gone")
    }

    /// As an API server does every five minutes. Returns once every member has finished.
    pub async fn compact(&self) -> Result<()> {
        let first = self.etcd_at(&self.etcd[0]).await?;
        let revision = first.current_revision().await?;
        first.client().put("compact_rev_key", revision.to_string(), None).await?;
        first.client().compact(revision, Some(CompactionOptions::new().with_physical())).await?;
        for machine in &self.etcd {
            let member = self.etcd_at(machine).await?;
            wait::until_true("the compaction's hash", async || {
                Ok(member.compacted_at().await? == Some(revision)
                    && member.client().hash_kv(revision).await?.compact_version() < revision)
            })
            .await?;
        }
        Ok(())
    }

    /// Writes ConfigMaps through the control-plane endpoint, with a new connection each time.
    pub fn api_writer(&self) -> Result<Writer> {
        Writer::to_api(self.admin()?, Connections::Fresh)
    }

    /// Writes keys to a legacy member or one of `others`, moving to the next after a failure.
    pub fn etcd_writer(&self, others: &[&Machine]) -> Result<Writer> {
        let endpoints = self.etcd.iter().chain(others.iter().copied()).map(etcd_endpoint).collect();
        Writer::to_etcd(endpoints, self.etcd_credentials()?)
    }
}

pub fn etcd_endpoint(machine: &Machine) -> Endpoint {
    Endpoint::at(machine.address().into(), 2379)
}
