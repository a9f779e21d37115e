//! Where the member runs.

use anyhow::{Result, bail};

use super::Options;
use super::journal::Journal;
use super::plan::{Observation, SiteState, Situation, Step};
use super::stateful_set::StatefulSet;
use super::static_pod::Node;
use crate::etcd::{Cluster, View};
use crate::refusal::Refusal;
use crate::report::Report;

pub enum Site {
    StaticPod(Box<Node>),
    StatefulSet(Box<StatefulSet>),
}

impl Site {
    /// With the journal of an unfinished replacement, if there is one.
    pub async fn open(options: &Options) -> Result<(Self, Option<Journal>)> {
        Ok(match &options.stateful_set {
            None => {
                let node = Node::open(options.dry_run).await?;
                let journal = node.journal()?;
                (Self::StaticPod(node.into()), journal)
            }
            Some(options) => {
                let set = StatefulSet::open(options).await?;
                let journal = set.journal()?;
                (Self::StatefulSet(set.into()), journal)
            }
        })
    }

    pub async fn cluster(&self, options: &Options, journal: Option<&Journal>) -> Result<Cluster> {
        let cluster = match self {
            Self::StaticPod(node) => node.cluster(options, journal).await?,
            Self::StatefulSet(set) => set.cluster(options).await?,
        };
        Ok(match journal {
            Some(journal) => cluster.expecting(journal.cluster),
            None => cluster,
        })
    }

    /// The journal of a new replacement, not yet saved.
    pub async fn draft(&self, options: &Options, view: &View) -> Result<Journal> {
        match self {
            Self::StaticPod(node) => Ok(node.draft(&options.member, view)?),
            Self::StatefulSet(set) => set.draft(&options.member, view).await,
        }
    }

    /// A reason not to start that `--skip-check` may waive.
    pub fn refusal(&self, journal: &Journal) -> Option<Refusal> {
        match self {
            Self::StaticPod(_) => None,
            Self::StatefulSet(set) => set.unknown_owner(journal),
        }
    }

    pub async fn observe(&self, journal: &Journal, cluster: &mut Cluster) -> Result<SiteState> {
        Ok(match self {
            Self::StaticPod(node) => SiteState::StaticPod(node.observe(cluster).await?),
            Self::StatefulSet(set) => SiteState::StatefulSet(set.observe(journal).await?),
        })
    }

    pub async fn execute(
        &self,
        step: Step,
        journal: &mut Journal,
        seen: &Observation,
        report: &Report,
    ) -> Result<()> {
        match (self, step) {
            (Self::StaticPod(node), Step::StaticPod(step)) => {
                node.execute(step, Situation { journal, seen }, report).await
            }
            (Self::StatefulSet(set), Step::StatefulSet(step)) => set.execute(step, journal).await,
            _ => bail!("{} is no step for this site", step.name()),
        }
    }

    pub async fn begin(&self, journal: &Journal) -> Result<()> {
        match self {
            Self::StaticPod(node) => node.save(journal),
            Self::StatefulSet(set) => set.begin(journal).await,
        }
    }

    pub async fn save(&self, journal: &Journal) -> Result<()> {
        match self {
            Self::StaticPod(node) => node.save(journal),
            Self::StatefulSet(set) => set.save(Some(journal)).await,
        }
    }

    pub async fn end(&self) -> Result<()> {
        match self {
            Self::StaticPod(node) => node.end(),
            Self::StatefulSet(set) => set.save(None).await,
        }
    }

    /// What a run that stopped has not put back, and why.
    pub async fn left_behind(&self, journal: &Journal) -> Vec<String> {
        match self {
            Self::StaticPod(node) => Vec::from_iter(node.left_behind()),
            Self::StatefulSet(set) => set.left_behind(journal).await,
        }
    }
}
