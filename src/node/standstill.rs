//! Holds this node's API server still for the moment in which etcd's leadership moves here.
//!
//! A leader that is handing over drops the writes that followers forward, and tells nobody. Their
//! clients wait 7 s for an error. A write that is held back for a moment instead goes through.

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::control_plane;
use crate::etcd::{Connection, Error, MemberId};

/// Enough for a leader 100 ms away. After it the API server goes on, whatever etcd does.
const LIMIT: Duration = Duration::from_millis(400);
/// For the heir to take in what the API server has already sent.
const SETTLE: Duration = Duration::from_millis(10);
const POLL_EVERY: Duration = Duration::from_millis(5);
/// Its input closes when this process dies, so that not even SIGKILL leaves the API server stopped.
const FAILSAFE: &str = r#"trap '' HUP INT TERM; read -r _; kill -CONT "$@""#;

pub async fn move_leader(
    leader: &Connection,
    (heir, heir_id): (&Connection, MemberId),
    api_server: SocketAddr,
) -> Result<(), Error> {
    let term = heir.status().await?.term;
    let standstill =
        Standstill::begin(control_plane::api_servers_at(api_server).map(|process| process.id).collect());
    let transfer = async {
        tokio::time::sleep(SETTLE).await;
        // This read follows the forwarded writes to the leader.
        heir.current_revision().await?;
        leader.move_leader(heir_id).await
    };
    // Once the heir stands for election, it keeps new writes until there is a leader.
    let election = async {
        while heir.status().await.is_ok_and(|status| status.term == term) {
            tokio::time::sleep(POLL_EVERY).await;
        }
    };
    let release = async move {
        let _ = tokio::time::timeout(LIMIT, election).await;
        drop(standstill);
    };
    // The old leader answers only at its next heartbeat.
    let heir_leads = async {
        while heir.status().await?.leader != Some(heir_id) {
            tokio::time::sleep(POLL_EVERY).await;
        }
        // Until it has applied an entry of its own term, it would ignore a removal.
        heir.current_revision().await
    };
    let outcome = async {
        tokio::select! {
            answer = transfer => answer,
            Ok(_) = heir_leads => Ok(()),
        }
    };
    tokio::join!(outcome, release).0
}

struct Standstill {
    processes: Vec<Pid>,
    failsafe: Child,
}

impl Standstill {
    /// Without a failsafe, nothing is stopped.
    fn begin(processes: Vec<Pid>) -> Option<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", FAILSAFE, "etcd-handoff-failsafe"]).args(processes.iter().map(Pid::to_string));
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
        let standstill = Self { failsafe: shell.spawn().ok()?, processes };
        standstill.signal(Signal::SIGSTOP);
        Some(standstill)
    }

    fn signal(&self, signal: Signal) {
        // One that has ended needs neither signal.
        self.processes.iter().for_each(|process| _ = kill(*process, signal));
    }
}

impl Drop for Standstill {
    fn drop(&mut self) {
        self.signal(Signal::SIGCONT);
        // This closes its input first.
        let _ = self.failsafe.wait();
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};

    use super::*;

    #[test]
    fn a_stopped_process_goes_on_when_the_failsafe_loses_its_parent() {
        let mut sleeper = Command::new("sleep").arg("30").spawn().unwrap();
        let id = Pid::from_raw(sleeper.id().try_into().unwrap());
        let mut standstill = Standstill::begin(vec![id]).unwrap();
        assert_eq!(waitpid(id, Some(WaitPidFlag::WUNTRACED)), Ok(WaitStatus::Stopped(id, Signal::SIGSTOP)));

        standstill.failsafe.wait().unwrap();
        let change = waitpid(id, Some(WaitPidFlag::WCONTINUED | WaitPidFlag::WNOHANG));
        sleeper.kill().unwrap();
        sleeper.wait().unwrap();
        assert_eq!(change, Ok(WaitStatus::Continued(id)));
    }
}
