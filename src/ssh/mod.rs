//! The workstation's way to a cluster's hosts: the user's own `ssh`, and this program at the other end.

mod answer;
mod binary;
mod destination;
mod host;
mod shell;
mod wording;

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result};
pub use destination::Destination;
use futures::{StreamExt, stream};
pub use host::Host;
use planner::hosts::HostReason;
use planner::refusal::{Refused, UsageError};
use planner::text;
use serde::{Deserialize, Serialize};
use shell::Shell;
pub use wording::Wording;

use crate::output::consent;
use crate::output::report::Report;

/// Below the number of logins under way at which a jump host's sshd begins to drop them.
const AT_ONCE: usize = 8;
const CONFIG_VARIABLE: &str = "ETCD_HANDOFF_SSH_CONFIG";

#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Over ssh")]
pub struct SshFlags {
    /// A legacy control plane, as ssh takes it. Repeat it for any other host that ssh does not reach at its address
    #[arg(long, value_name = "[USER@]HOST", value_delimiter = ',')]
    pub legacy: Vec<Destination>,
    /// A file for `ssh -F`
    #[arg(long, value_name = "FILE", env = CONFIG_VARIABLE)]
    pub ssh_config: Option<PathBuf>,
    /// A static binary for hosts that lack one; once for each architecture [default: this program]
    #[arg(long, value_name = "FILE")]
    pub binary: Vec<PathBuf>,
}

/// A host as the cluster knows it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    pub name: String,
    /// Addresses or host names, the preferred one first.
    pub addresses: Vec<String>,
}

impl Listed {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.name == other.name || self.addresses.iter().any(|it| other.addresses.contains(it))
    }
}

pub struct Hosts<'a> {
    flags: &'a SshFlags,
    sockets: tempfile::TempDir,
    /// In the order in which they were reached.
    reached: RefCell<Vec<Rc<Host<'a>>>>,
    wording: &'a Wording,
    report: &'a Report,
}

impl SshFlags {
    /// The flags with which a later command finds the same hosts.
    pub fn repeated(&self) -> String {
        let hosts = (!self.legacy.is_empty()).then(|| ["--legacy".into(), text::joined(&self.legacy, ",")]);
        let binaries = self.binary.iter().map(|it| ["--binary".into(), it.display().to_string()]);
        let by_default = std::env::var_os(CONFIG_VARIABLE).map(PathBuf::from);
        let config = self
            .ssh_config
            .as_ref()
            .filter(|_| self.ssh_config != by_default)
            .map(|it| ["--ssh-config".into(), it.display().to_string()]);
        let words = hosts.into_iter().chain(config).chain(binaries).flatten();
        text::joined(words.map(|word| shlex::try_quote(&word).unwrap_or_default().into_owned()), " ")
    }

    /// Runs `work`, and then removes the copies of the binary. `later` are the flags for commands in advice.
    pub async fn with_hosts<T>(
        &self,
        later: String,
        report: &Report,
        work: impl AsyncFnOnce(&Hosts<'_>) -> Result<T>,
    ) -> Result<T> {
        // A socket's path must be short, which $TMPDIR may not be.
        let sockets = tempfile::Builder::new().prefix("etcd-handoff-").tempdir_in("/tmp")?;
        let wording = &Wording::new(later);
        let hosts = Hosts { flags: self, sockets, reached: RefCell::default(), wording, report };
        let outcome = work(&hosts).await;
        stream::iter(hosts.reached.take())
            .for_each_concurrent(AT_ONCE, async |host| host.remove_the_copy().await)
            .await;
        outcome
    }
}

impl<'a> Hosts<'a> {
    /// The flags that make a later command act on this move.
    pub fn later(&self) -> &str {
        &self.wording.flags
    }

    /// Reaches every `--legacy`, and gives the first.
    pub async fn first(&self) -> Result<Rc<Host<'a>>> {
        let first = self.reach_all(&self.flags.legacy).await?.into_iter().next();
        first.context(UsageError("name a legacy control plane with --legacy".into()))
    }

    /// Fails with every host's refusal at once.
    pub async fn reach_all(&self, destinations: &[Destination]) -> Result<Vec<Rc<Host<'a>>>> {
        Refused::all_or(self.reach_each(destinations).await)
    }

    pub async fn reach_each(&self, destinations: &[Destination]) -> Vec<Result<Rc<Host<'a>>>> {
        // A host that is listed twice is reached once, so that two copies of the binary do not meet.
        let is_first = |(at, it): &(usize, &Destination)| !destinations[..*at].contains(it);
        let distinct = stream::iter(destinations.iter().enumerate().filter(is_first));
        let mut quietly: Vec<_> =
            distinct.map(async |(_, it)| (it, self.reach(it, false).await)).buffered(AT_ONCE).collect().await;
        let mut all = Vec::new();
        for destination in destinations {
            all.push(match quietly.iter().position(|(it, _)| *it == destination) {
                Some(at) => quietly.swap_remove(at).1,
                None => self.reach(destination, false).await,
            });
        }
        // One at a time, so that their questions do not mix.
        for (outcome, destination) in all.iter_mut().zip(destinations) {
            if outcome.as_ref().is_err_and(|it| Refused::is_only(it, HostReason::HostUnreachable))
                && consent::terminal().is_some()
            {
                *outcome = self.reach(destination, true).await;
            }
        }
        all
    }

    async fn reach(&self, destination: &Destination, may_prompt: bool) -> Result<Rc<Host<'a>>> {
        if let Some(known) = self.reached.borrow().iter().find(|it| it.destination() == destination) {
            return Ok(known.clone());
        }
        let paths = (self.flags.ssh_config.as_deref(), self.sockets.path());
        let shell = Shell::open(destination, paths, may_prompt).await?;
        let host = Rc::new(Host::of(shell, &self.flags.binary, self.wording, self.report).await?);
        self.reached.borrow_mut().push(host.clone());
        Ok(host)
    }

    /// Each is a host that was reached already, or is reached at its address, as the first host's user.
    pub async fn find_each(&self, listed: &[Listed]) -> Result<Vec<Result<Rc<Host<'a>>>>> {
        let user =
            self.reached.borrow().first().map(|first| format!("{}@", first.user())).unwrap_or_default();
        let destination = |listed: &Listed| {
            if let Some(known) = self.reached.borrow().iter().find(|it| it.identity.is(listed)) {
                return Ok(known.destination().clone());
            }
            let guess = format!("{user}{}", listed.addresses.first().unwrap_or(&listed.name));
            guess.parse().map_err(|_| UsageError(format!("give {} to --legacy", listed.name)))
        };
        let destinations = listed.iter().map(destination).collect::<Result<Vec<_>, _>>()?;
        let mut all = self.reach_each(&destinations).await;
        for (outcome, Listed { name, .. }) in all.iter_mut().zip(listed) {
            let refused = outcome.as_mut().err().and_then(|error| error.downcast_mut::<Refused>());
            for refusal in
                refused.into_iter().flat_map(|it| &mut it.0).filter(|it| it.is(HostReason::HostUnreachable))
            {
                refusal.fix += &format!("; or add --legacy with the name under which ssh reaches {name}");
            }
        }
        Ok(all)
    }

    /// These Nodes, each of which must be of the cluster with the CA `ca`. An address may lead elsewhere from here.
    pub async fn find_nodes(&self, nodes: &[Listed], ca: &str) -> Result<Vec<Rc<Host<'a>>>> {
        let verify = |(found, node): (Result<Rc<Host<'a>>>, &Listed)| {
            let host = found?;
            if host.identity.is(node) && host.identity.cas.iter().any(|it| it == ca) {
                return Ok(host);
            }
            let observed =
                format!("{} is {}, and not this cluster's {}", host.destination(), host.name(), node.name);
            let fix = format!("add --legacy with the name under which ssh reaches {}", node.name);
            Err(HostReason::WrongHost.refuse(observed, fix).into())
        };
        Refused::all_or(self.find_each(nodes).await?.into_iter().zip(nodes).map(verify))
    }
}

/// Takes the hosts with these names out of `listed`, and returns them. A host may be there under two names.
pub fn skip(listed: &mut Vec<Listed>, names: &[String]) -> Result<Vec<Listed>> {
    let named = |name: &String| {
        let known = text::first(listed.iter().map(|it| &it.name), 20, ", ");
        let found = listed.iter().find(|it| it.name == *name || it.addresses.contains(name));
        found.cloned().ok_or(UsageError(format!("--skip-host {name} is none of {known}")))
    };
    let skipped = names.iter().map(named).collect::<Result<Vec<_>, _>>()?;
    listed.retain(|it| !skipped.iter().any(|other| it.overlaps(other)));
    Ok(skipped)
}

/// Runs `work` on several hosts at a time, and on all of them whatever fails.
pub async fn on_each<H, T>(
    hosts: impl IntoIterator<Item = H>,
    work: impl AsyncFn(H) -> Result<T>,
) -> Result<Vec<T>> {
    Refused::all_or(stream::iter(hosts).map(|host| work(host)).buffered(AT_ONCE).collect::<Vec<_>>().await)
}
