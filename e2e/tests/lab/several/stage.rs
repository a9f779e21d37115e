//! A legacy cluster in use, and the ways to bring a handoff to three machines to each of its sizes.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clients::kube::Resource;
use lab::cluster::{FirstMachine, Layout, Legacy, Settings, flags};
use lab::machine::Machine;
use lab::network::Lab;
use lab::process::{KILLED, Ran};
use lab::scenario::{AsFound, Evidence, Observed, Traffic, arm_retirement};
use lab::{product, wait};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::handoff::{IN_A_SHELL, api_serves, await_phase, kill_guardian, refused};

pub const RECORD: &str = "/etcd-handoff/record";
pub const THREE: &[&str] = &["--members", "3"];

pub struct Stage {
    pub legacy: Legacy,
    pub found: AsFound,
    evidence: Evidence,
    traffic: Traffic,
    booted: Cell<usize>,
}

impl Stage {
    /// With every legacy control plane armed, and crash points on every machine.
    pub async fn set(layout: Layout) -> Result<Self> {
        let lab = Lab::bare_running(product::with_crash_points()?)?;
        Self::around(Legacy::start(&lab, layout, Settings::default()).await?).await
    }

    /// The same for a cluster in any lab.
    pub async fn around(legacy: Legacy) -> Result<Self> {
        arm_retirement(&legacy).await?;
        let (evidence, found) = (Evidence::plant(&legacy).await?, AsFound::note(&legacy).await?);
        let traffic = Traffic::start(&legacy, Duration::ZERO).await?;
        Ok(Self { legacy, found, evidence, traffic, booted: Cell::new(0) })
    }

    /// The first legacy control plane.
    pub fn old(&self) -> &Machine {
        &self.legacy.control_planes[0]
    }

    /// The next `capi-N`. Its settings show in `kubeadm-config`, so that an abort has something to put back.
    pub async fn boot(&self) -> Result<FirstMachine> {
        let (api_server_flags, etcd) = (flags([("event-ttl", "2h")]), self.legacy.settings.etcd);
        self.boot_with(Settings { api_server_flags, etcd, ..Settings::default() }).await
    }

    pub async fn boot_with(&self, settings: Settings) -> Result<FirstMachine> {
        self.booted.update(|booted| booted + 1);
        self.legacy.first_machine_with(&format!("capi-{}", self.booted.get()), settings).await
    }

    /// One more machine, verified and holding.
    pub async fn join(&self) -> Result<FirstMachine> {
        self.join_with(&[]).await
    }

    /// Its guardian inherits `variables` from `prekubeadm`.
    pub async fn join_with(&self, variables: &[&str]) -> Result<FirstMachine> {
        let machine = self.boot().await?;
        let endpoints: Vec<_> = machine.endpoints.iter().map(String::as_str).collect();
        machine
            .run(&[&["env"], variables, &["etcd-handoff", "prekubeadm"], THREE, &endpoints].concat())
            .await?
            .ok()?;
        machine.kubeadm_init().await?.ok()?;
        let post = machine.postkubeadm(&["--hold"]).await?.ok()?;
        ensure!(post.json()["outcome"] == "holding", "{post}");
        self.legacy.balancer.wait_until_it_uses(&machine).await?;
        Ok(machine)
    }

    /// One more machine, up to the end of its `kubeadm init`.
    pub async fn init(&self) -> Result<FirstMachine> {
        let machine = self.boot().await?;
        machine.prekubeadm(THREE).await?.ok()?;
        machine.kubeadm_init().await?.ok()?;
        Ok(machine)
    }

    /// From the hold to 3+3, where the handoff stays until the next `finish`, since the balancer lacked the last machine.
    pub async fn reach_the_tie(&self, verified: &Machine) -> Result<FirstMachine> {
        open_the_last_place(verified, &["--endpoint-timeout", "5s"]).await?;
        let last = self.boot().await?;
        self.legacy.balancer.remove(&last).await?;
        last.prekubeadm(THREE).await?.ok()?;
        last.kubeadm_init().await?.ok()?;
        refused(last.postkubeadm(&[]).await?, &["endpoint"])?;
        self.legacy.balancer.add(&last).await?;
        self.legacy.balancer.wait_until_it_uses(&last).await?;
        Ok(last)
    }

    /// Destroys it, and sees that the API serves before anything is mended.
    pub async fn lose(&self, machine: &Machine) -> Result<()> {
        machine.destroy_silently().await?;
        self.serves_without(machine).await
    }

    pub async fn serves_without(&self, machine: &Machine) -> Result<()> {
        if self.legacy.control_planes.iter().any(|it| it.name() == machine.name()) || !self.is_legacy(machine)
        {
            self.legacy.balancer.give_up_on(machine).await?;
        }
        self.serves().await
    }

    /// Enough writes in a row, each on a new connection, to pass through every API server in the balancer.
    pub async fn serves(&self) -> Result<()> {
        let (config_maps, probe) =
            (lab::writer::config_maps(), json!({"metadata": {"generateName": "probe-"}}));
        wait::until("the API to take writes", async || {
            for _ in 0..6 {
                self.legacy.api()?.with_timeout(Duration::from_secs(5)).create(&config_maps, &probe).await?;
            }
            Ok(())
        })
        .await
    }

    pub async fn legacy_api_servers_have_stopped(&self) -> Result<()> {
        wait::until("the legacy API servers to stop", async || {
            for machine in &self.legacy.control_planes {
                ensure!(
                    machine.processes(&["kube-apiserver"])?.is_empty(),
                    "{} still has one",
                    machine.name()
                );
            }
            Ok(())
        })
        .await
    }

    /// Powers a legacy machine on. Without systemd, its agent must be started again.
    pub async fn revive(&self, machine: &Machine) -> Result<()> {
        machine.power_on().await?;
        self.legacy.members(machine).await?;
        if self.legacy.control_planes.iter().any(|it| it.name() == machine.name()) {
            machine.handoff(&["retire", "--on-handoff"]).await?.ok()?;
            api_serves(&self.legacy, machine).await?;
        }
        Ok(())
    }

    /// `etcdctl member remove`, and `kubectl delete node` if it has one.
    pub async fn write_off(&self, machine: &Machine, witness: &Machine) -> Result<()> {
        let (members, etcd) = (self.legacy.members(witness).await?, self.legacy.etcd_at(witness).await?);
        let member =
            members.iter().find(|member| member.name == machine.name()).context("it is no member")?;
        wait::until("etcd to accept the removal", async || Ok(etcd.remove(member.id).await?)).await?;
        self.legacy.api()?.delete(&Resource::new("v1", "nodes").named(machine.name()), None).await.map(drop)
    }

    fn is_legacy(&self, machine: &Machine) -> bool {
        self.legacy.etcd.iter().any(|it| it.name() == machine.name())
    }

    /// The progress ConfigMap, or null.
    pub async fn progress(&self) -> Result<Value> {
        let address = Resource::new("v1", "configmaps").within("kube-system").named("etcd-handoff-progress");
        let config_map = self.legacy.api()?.get(&address).await?.unwrap_or_default();
        Ok(serde_json::from_str(config_map["data"]["progress.json"].as_str().unwrap_or("null"))?)
    }

    pub async fn abort_from(&self, machine: &Machine) -> Result<()> {
        machine.handoff(&["abort"]).await?.ok()?;
        self.found.verify(&self.legacy).await
    }

    /// Fails if an acknowledged write, a watch event or anything in [`Evidence`] is lost.
    pub async fn end(self) -> Result<Observed> {
        let observed = self.traffic.stop(&self.legacy).await?;
        println!("{observed}");
        observed.ensure_nothing_lost()?;
        self.evidence.verify(&self.legacy).await.map(|()| observed)
    }

    /// For a test in which writes are meant to be lost. [`Evidence`] must still hold.
    pub async fn end_with_losses(self) -> Result<Vec<String>> {
        let lost = self.traffic.lost(&self.legacy).await?;
        self.evidence.verify(&self.legacy).await.map(|()| lost)
    }

    /// The same as [`Self::end`], once the handoff is complete with just these members. The first of them must be alive.
    pub async fn end_handed_to(self, machines: [&Machine; 3]) -> Result<Observed> {
        await_phase(machines[0], "complete").await?;
        let mut names = machines.map(Machine::name);
        names.sort_unstable();
        assert_eq!(self.legacy.member_names(machines[0]).await?, names);
        self.end().await
    }
}

/// A `finish` that makes its proofs, and does not wait for the last machine.
pub async fn open_the_last_place(verified: &Machine, flags: &[&str]) -> Result<()> {
    let finish = verified.handoff(&[&["finish", "--timeout", "1s"], flags].concat()).await?;
    ensure!(places(&finish).contains(&"open".into()), "no place is open: {finish}");
    refused(finish, &["places-unfilled"]).map(drop)
}

/// Each place in a command's output: `NAME STATE`, or only its state if it is empty.
pub fn places(ran: &Ran) -> Vec<String> {
    let describe = |place: &Value| {
        planner::text::joined(["name", "state"].iter().filter_map(|field| place[field].as_str()), " ")
    };
    clients::kube::items(&ran.json()["places"]).iter().map(describe).collect()
}

pub async fn status(machine: &Machine) -> Result<Ran> {
    machine.handoff(&["status"]).await?.ok()
}

/// Kills a command after the step `point`, and the machine's guardian too, which would go on in its place.
pub async fn kill_after(machine: &Machine, command: &str, point: &str) -> Result<()> {
    let kill = async || {
        if !machine.processes(&["etcd-handoff", "guardian"])?.is_empty() {
            kill_guardian(machine).await?;
        }
        machine.signal(&["etcd-handoff", command.split(' ').next().unwrap_or(command)], Signal::SIGKILL).await
    };
    interrupt(machine, command, point, kill).await?.0.exited(KILLED).map(drop)
}

/// Runs a command that stands still after the step `point` for as long as `meanwhile` takes.
pub async fn interrupt<T>(
    machine: &Machine,
    command: &str,
    point: &str,
    meanwhile: impl AsyncFnOnce() -> Result<T>,
) -> Result<(Ran, T)> {
    const FILE: &str = "/run/standing-still";
    let variables = [format!("ETCD_HANDOFF_CRASH_AFTER={point}"), format!("ETCD_HANDOFF_PAUSE_FILE={FILE}")];
    let mut words = [IN_A_SHELL, &["env", &variables[0], &variables[1], "etcd-handoff"]].concat();
    words.extend(command.split(' ').chain(["--output", "json"]));
    let mut run = std::pin::pin!(machine.run(&words));
    tokio::select! {
        ran = &mut run => bail!("it never came to {point}: {}", ran?),
        reached = wait::until_true(point, async || Ok(machine.exists(FILE))) => reached?,
    }
    let outcome = meanwhile().await?;
    std::fs::remove_file(machine.path(FILE)?)?;
    Ok((run.await?, outcome))
}
