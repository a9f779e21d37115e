//! What runs the member: a static pod on this node, or a StatefulSet.

use anyhow::Result;
use clients::etcd::{Cluster, CredentialFlags, Endpoint, View};
use planner::member::{HostState, Journal, Observation, Step};

use crate::output::report::Report;

pub trait Host {
    /// The journal of an unfinished replacement.
    fn journal(&self) -> Result<Option<Journal>>;

    async fn connect(
        &self,
        given: Vec<Endpoint>,
        credentials: &CredentialFlags,
        journal: Option<&Journal>,
    ) -> Result<Cluster>;

    /// Builds the journal of a new replacement, without saving it.
    async fn new_journal(&self, member: &str, view: &View) -> Result<Journal>;

    async fn observe(&self, journal: &Journal, cluster: &mut Cluster) -> Result<HostState>;

    async fn execute(
        &self,
        step: Step,
        journal: &mut Journal,
        seen: &Observation,
        report: &Report,
    ) -> Result<()>;

    /// Saves the journal for the first time.
    async fn begin(&self, journal: &Journal) -> Result<()> {
        self.save(Some(journal)).await
    }

    /// Saves the journal. `None` deletes it, which ends the replacement.
    async fn save(&self, journal: Option<&Journal>) -> Result<()>;

    /// Advice on what an unfinished replacement has not put back.
    async fn left_behind(&self, journal: &Journal) -> Vec<String>;
}
