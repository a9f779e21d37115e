//! The cluster's etcd, as reached from the management cluster.

use std::time::Duration;

use anyhow::{Result, ensure};
use clients::etcd::{Cluster, Connection, Credentials, Endpoint, Member, View};
use futures::future::join_all;
use planner::gate::{ClosedFor, InEtcd, Keys, Objects, RecordSummary};
use planner::handoff::model::{ClosedAdmission, RecordVersion};
use planner::refusal::Refused;
use planner::stored_format::Stored;
use planner::text;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::management::Management;
use super::retrying::with_retries;
use crate::capi::SecretPurpose;
use crate::capi::template::hooks;
use crate::handoff::cluster::{admission, store};

/// Short, because a firewall between here and etcd may drop packets silently.
const VIEW_TIMEOUT: Duration = Duration::from_secs(6);
/// From further away, the many reads of `status` take longer than a request to a machine.
const NEAR: Duration = Duration::from_millis(30);

pub struct Etcd<'a> {
    pub management: &'a Management,
    pub endpoints: Vec<Endpoint>,
}

impl<'a> Etcd<'a> {
    /// The legacy etcd, at the `given` endpoints or else at those in the prekubeadm hook.
    pub fn legacy(management: &'a Management, given: &[Endpoint], objects: &Objects) -> Self {
        let in_hook = || hooks::endpoints(&objects.control_plane.spec.kubeadm_config_spec);
        Self { management, endpoints: if given.is_empty() { in_hook() } else { given.to_vec() } }
    }

    /// At the Machines' addresses, and at the legacy endpoints while the gate is closed.
    pub fn of_both_sides(management: &'a Management, objects: &Objects) -> Self {
        let mut etcd = Self::legacy(management, &[], objects);
        etcd.endpoints.retain(|_| objects.gate().is_some());
        let addresses = objects.machines.iter().flat_map(|machine| machine.addresses());
        etcd.endpoints
            .extend(addresses.filter_map(|address| Some(Endpoint::at(address.parse().ok()?, 2379))));
        etcd
    }

    pub async fn view(&self) -> Result<(View, Cluster)> {
        let mut cluster = self.cluster().await?;
        Ok((timeout(VIEW_TIMEOUT, cluster.view()).await??, cluster))
    }

    /// Whether every endpoint takes or refuses a connection at once.
    pub async fn is_near(&self) -> bool {
        let knocks = self.endpoints.iter().map(|it| TcpStream::connect((it.host(), it.port)));
        timeout(NEAR, join_all(knocks)).await.is_ok()
    }

    /// Fails only if etcd's keys are refused, as for a newer format. Other errors become part of the observation.
    pub async fn observe(&self) -> Result<InEtcd> {
        let (members, keys) = match self.connect().await {
            Ok((voter, members)) => (members, with_retries(async || self.keys(&voter).await).await),
            Err(error) => (Vec::new(), Err(error)),
        };
        let first_line =
            |error: anyhow::Error| text::causes(error.as_ref()).lines().next().unwrap_or_default().into();
        match keys {
            Err(error) if error.is::<Refused>() => Err(error),
            keys => Ok(InEtcd { members, keys: keys.map_err(first_line) }),
        }
    }

    async fn keys(&self, voter: &Connection) -> Result<Keys> {
        // An abort also closes admission, but has no deletion to resume. The next `--retry` overwrites that key.
        let closed_admission = match admission::read(voter).await?.filter(|it| it.aborted_attempt.is_none()) {
            // The Machine is read again here, because the key may name one that the earlier list lacks.
            Some(it) => Some(ClosedFor {
                is_gone: self.management.machine(&it.machine).await?.is_none(),
                machine: it.machine,
            }),
            None => None,
        };
        let keys = store::read(voter).await?;
        let record = keys.record.zip(keys.version).map(|(record, version)| RecordSummary {
            version,
            phase: record.phase,
            started_at: record.started_at.parse().ok(),
            first_machine: record.new_node,
            participants: Some(record.group)
                .filter(|group| group.wanted.is_several())
                .map(|group| group.places.into_iter().map(|it| (it.node.name, it.node.address)).collect()),
        });
        Ok(Keys { record, closed_admission })
    }

    /// Returns `false` if the record has changed since version `seen`.
    pub async fn close_admission(&self, machine: &str, seen: Option<RecordVersion>) -> Result<bool> {
        let closed = ClosedAdmission {
            format: ClosedAdmission::FORMAT,
            machine: machine.into(),
            aborted_attempt: None,
        };
        with_retries(async || admission::close(&self.connect().await?.0, seen, &closed).await).await
    }

    pub async fn open_admission(&self, machine: &str) -> Result<()> {
        with_retries(async || admission::open(&self.connect().await?.0, machine).await).await
    }

    pub async fn open_admission_whoever_closed_it(&self) -> Result<()> {
        match with_retries(async || admission::read(&self.connect().await?.0).await).await? {
            Some(closed) => self.open_admission(&closed.machine).await,
            None => Ok(()),
        }
    }

    /// A connection to a voter, and the member list.
    async fn connect(&self) -> Result<(Connection, Vec<Member>)> {
        let mut cluster = self.cluster().await?;
        let view = cluster.view().await?;
        Ok((cluster.member(view.source)?, view.members.into_iter().map(|it| it.member).collect()))
    }

    async fn cluster(&self) -> Result<Cluster> {
        ensure!(
            !self.endpoints.is_empty(),
            "the KubeadmControlPlane has no prekubeadm hook that names etcd's endpoints"
        );
        let authority = self.management.authority(SecretPurpose::Etcd).await?;
        let roots = authority.bundle().to_vec();
        Ok(Cluster::new(self.endpoints.clone(), Credentials::temporary(authority, roots, None)?))
    }
}
