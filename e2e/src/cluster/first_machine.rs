//! The first Cluster API machine, as its bootstrap data leaves it just before `preKubeadmCommands`.

use std::ops::Deref;

use anyhow::Result;

use super::config::{Author, render};
use super::{Legacy, Settings};
use crate::machine::Machine;
use crate::process::Ran;
use crate::tools;

pub const CONFIG: &str = "/run/kubeadm/kubeadm.yaml";

#[derive(Clone)]
pub struct FirstMachine {
    pub machine: Machine,
    pub settings: Settings,
    /// What the hooks get as arguments: the legacy members' addresses.
    pub endpoints: Vec<String>,
    /// What [`CONFIG`] held at first.
    pub config: String,
}

impl Legacy {
    /// `capi-1`, with the legacy cluster's settings except for its etcd flags.
    pub async fn first_machine(&self) -> Result<FirstMachine> {
        self.first_machine_with("capi-1", Settings { etcd_flags: Vec::new(), ..self.settings.clone() }).await
    }

    /// `capi-1` and its twins, which have the same config.
    pub async fn new_machines(&self, count: usize) -> Result<Vec<FirstMachine>> {
        let mut machines = vec![self.first_machine().await?];
        for number in 2..=count {
            machines.push(
                self.first_machine_with(&format!("capi-{number}"), machines[0].settings.clone()).await?,
            );
        }
        Ok(machines)
    }

    pub async fn first_machine_with(&self, name: &str, settings: Settings) -> Result<FirstMachine> {
        self.make_first(self.lab.machine(name, settings.kubernetes).await?, settings).await
    }

    /// Gives `machine` the secrets and a kubeadm config, and adds it to the balancer.
    pub async fn make_first(&self, machine: Machine, settings: Settings) -> Result<FirstMachine> {
        if tools::ETCD_VERSIONS.contains(&settings.etcd) {
            tools::etcd(settings.etcd)?;
        }
        self.provision(&machine, &settings)?;
        let author = Author { settings: &settings, machine: &machine, endpoint: &self.endpoint };
        let config = render(&[author.cluster(), author.init()]);
        machine.write_with_mode(CONFIG, &config, 0o640)?;
        self.balancer.add(&machine).await?;
        let endpoints = self.etcd.iter().map(|member| member.address().to_string()).collect();
        Ok(FirstMachine { machine, settings, endpoints, config })
    }
}

impl FirstMachine {
    /// For a handoff to this machine alone, unless `flags` have `--members`.
    pub async fn prekubeadm(&self, flags: &[&str]) -> Result<Ran> {
        let has_members = flags.iter().any(|flag| flag.starts_with("--members"));
        let members: &[&str] = if has_members { &[] } else { &["--members=1"] };
        self.hook("prekubeadm", &[members, flags].concat()).await
    }

    pub async fn kubeadm_init(&self) -> Result<Ran> {
        self.run(&["kubeadm", "init", "--config", CONFIG]).await
    }

    /// Only the phases of `kubeadm init` that start etcd. It does not wait for etcd.
    pub async fn start_etcd_only(&self) -> Result<()> {
        for [phase, part] in [["certs", "all"], ["etcd", "local"]] {
            self.run(&["kubeadm", "init", "phase", phase, part, "--config", CONFIG]).await?.ok()?;
        }
        Ok(())
    }

    pub async fn postkubeadm(&self, flags: &[&str]) -> Result<Ran> {
        self.hook("postkubeadm", flags).await
    }

    async fn hook(&self, name: &str, flags: &[&str]) -> Result<Ran> {
        let endpoints: Vec<&str> = self.endpoints.iter().map(String::as_str).collect();
        self.handoff(&[&[name], flags, &endpoints].concat()).await
    }
}

impl Deref for FirstMachine {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}
