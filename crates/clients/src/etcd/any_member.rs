//! Key-value calls that any voter can answer, with failover between the endpoints given.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Result, bail};

use super::{Cluster, Connection, Credentials, Endpoint, Error, ErrorKind, Status, Unreachable};
use crate::progress::Wait;

/// Long enough for an election, or for a lone member to restart.
pub const OUTAGE_TIMEOUT: Duration = Duration::from_secs(60);

/// Uses only the given endpoints, unlike [`Cluster`]: they may be a Service or a tunnel, behind which the members'
/// own addresses are unreachable.
pub struct AnyMember {
    voters: Vec<(Connection, Status)>,
    current: AtomicUsize,
}

impl AnyMember {
    pub async fn connect(endpoints: &[Endpoint], credentials: Credentials) -> Result<Self> {
        let mut cluster = Cluster::new(Vec::new(), credentials);
        let (mut voters, mut errors) = (Vec::new(), Vec::new());
        for (endpoint, answer) in endpoints.iter().zip(cluster.ask(endpoints).await) {
            match answer {
                Ok(status) if status.is_learner => {
                    errors.push(Error::new(endpoint, ErrorKind::Learner, "it is a learner"));
                }
                Ok(status) => voters.push((cluster.connect(endpoint).await?, status)),
                Err(error) => errors.push(error),
            }
        }
        let Some((first, expected)) = voters.first() else { bail!(Unreachable(errors)) };
        if let Some((other, status)) = voters.iter().find(|(_, status)| status.cluster != expected.cluster) {
            bail!(
                "{} is in cluster {} and {} in cluster {}; give the endpoints of one cluster",
                first.endpoint(),
                expected.cluster,
                other.endpoint(),
                status.cluster
            );
        }
        errors.iter().for_each(|error| tracing::info!("going on without {error}"));
        // Writes are shortest through the leader.
        voters.sort_by_key(|(_, status)| (status.leader != Some(status.member), status.leader.is_none()));
        Ok(Self { voters, current: AtomicUsize::new(0) })
    }

    pub async fn only(voter: &Connection) -> Result<Self, Error> {
        Ok(Self { voters: vec![(voter.clone(), voter.status().await?)], current: AtomicUsize::new(0) })
    }

    /// The voters that answered at the start, with what they said then.
    pub fn voters(&self) -> &[(Connection, Status)] {
        &self.voters
    }

    pub fn current(&self) -> &Connection {
        &self.voters[self.current.load(Ordering::Relaxed)].0
    }

    /// Tries the call once. After a transient failure, the next call goes to another member.
    pub async fn once<T>(&self, call: impl AsyncFnOnce(&Connection) -> Result<T, Error>) -> Result<T, Error> {
        let index = self.current.load(Ordering::Relaxed);
        let result = call(&self.voters[index].0).await;
        if result.as_ref().is_err_and(Error::is_transient) {
            self.current.store((index + 1) % self.voters.len(), Ordering::Relaxed);
        }
        result
    }

    /// Retries the call through an outage. It must be safe to repeat.
    pub async fn retrying<T>(&self, call: impl AsyncFn(&Connection) -> Result<T, Error>) -> Result<T, Error> {
        let mut wait = Wait::up_to(OUTAGE_TIMEOUT);
        loop {
            match self.once(&call).await {
                Err(error) if error.is_transient() => {
                    wait.pause(format_args!("etcd ({error})")).await.map_err(|_| error)?;
                }
                result => return result,
            }
        }
    }

    pub async fn current_revision(&self) -> Result<i64, Error> {
        self.retrying(Connection::current_revision).await
    }
}
