//! The legacy etcd, as seen from where `open-gate` runs.

use anyhow::{Result, ensure};

use super::management::Management;
use super::patience::patiently;
use super::sight::{Admission, InEtcd, Keys, Objects};
use crate::capi::SecretPurpose;
use crate::capi::template::hooks;
use crate::etcd::{Cluster, Connection, Credentials, Endpoint, Member};
use crate::handoff::cluster::{admission, store};
use crate::handoff::model::annex::ClosedAdmission;
use crate::handoff::model::record::{FORMAT, RecordVersion};
use crate::refusal::Refused;
use crate::text;

pub struct LegacyEtcd<'a> {
    management: &'a Management,
    endpoints: Vec<Endpoint>,
}

impl<'a> LegacyEtcd<'a> {
    /// At the `given` endpoints, else at those in the prekubeadm hook.
    pub fn new(management: &'a Management, given: &[Endpoint], objects: &Objects) -> Self {
        Self::at(
            management,
            if given.is_empty() { hooks::endpoints(objects.config_spec()) } else { given.to_vec() },
        )
    }

    pub fn at(management: &'a Management, endpoints: Vec<Endpoint>) -> Self {
        Self { management, endpoints }
    }

    pub fn endpoints(&self) -> &[Endpoint] {
        &self.endpoints
    }

    /// Fails only if etcd holds what this release must not interpret.
    pub async fn observe(&self) -> Result<InEtcd> {
        let mut members = Vec::new();
        let read = async {
            let (voter, listed) = self.connect().await?;
            members = listed;
            patiently(async || self.keys(&voter).await).await
        };
        let keys = match read.await {
            Ok(keys) => Ok(keys),
            Err(error) if error.is::<Refused>() => return Err(error),
            Err(error) => Err(text::causes(error.as_ref()).lines().next().unwrap_or_default().into()),
        };
        Ok(InEtcd { members, keys })
    }

    async fn keys(&self, voter: &Connection) -> Result<Keys> {
        let admission = match admission::read(voter).await? {
            // After an abort there is no deletion to complete. The next `--retry` takes the key over, and so reopens.
            None | Some(ClosedAdmission { aborted_attempt: Some(_), .. }) => Admission::Open,
            // Asked after the key was read, since the Machine may be newer than any earlier list.
            Some(ClosedAdmission { machine, .. }) => {
                let machine_exists = self.management.find_machine(&machine).await?.is_some();
                Admission::Closed { machine, machine_exists }
            }
        };
        let (stored, annex) = store::read_with_annex(voter).await?;
        Ok(Keys { record: stored.record, group: annex.group, admission })
    }

    /// `false` if the record is no longer at `seen`.
    pub async fn close_admission(&self, machine: &str, seen: Option<RecordVersion>) -> Result<bool> {
        let closed = ClosedAdmission { format: FORMAT, machine: machine.into(), aborted_attempt: None };
        patiently(async || admission::close(&self.connect().await?.0, seen, &closed).await).await
    }

    pub async fn open_admission(&self, machine: &str) -> Result<()> {
        patiently(async || admission::open(&self.connect().await?.0, machine).await).await
    }

    pub async fn open_admission_whoever_closed_it(&self) -> Result<()> {
        match patiently(async || admission::read(&self.connect().await?.0).await).await? {
            Some(closed) => self.open_admission(&closed.machine).await,
            None => Ok(()),
        }
    }

    /// A voter, and the members that it lists.
    async fn connect(&self) -> Result<(Connection, Vec<Member>)> {
        let mut cluster = self.cluster().await?;
        let view = cluster.view().await?;
        Ok((cluster.member(view.source)?, view.members.into_iter().map(|it| it.member).collect()))
    }

    pub async fn cluster(&self) -> Result<Cluster> {
        ensure!(
            !self.endpoints.is_empty(),
            "the KubeadmControlPlane has no prekubeadm hook that names etcd's endpoints"
        );
        let authority = self.management.authority(SecretPurpose::Etcd).await?;
        let roots = authority.bundle().to_vec();
        Ok(Cluster::new(self.endpoints.clone(), Credentials::temporary(authority, roots, None)?))
    }
}
