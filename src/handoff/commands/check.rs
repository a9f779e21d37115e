//! `check`: the checks that can run on a legacy control plane. It changes nothing.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Reach, Waivers, members};
use crate::handoff::checks::{self, Planned, Subject};
use crate::handoff::cluster::store;
use crate::handoff::cluster::topology::Topology;
use crate::handoff::model::size::Size;
use crate::handoff::plan::group::entry;
use crate::kubeadm::init_config::InitConfig;
use crate::kubeadm::this_node::normal_prefix;
use crate::kubeadm::{Component, PKI};
use crate::node::shelf;
use crate::report::{Outcome, Report};

const KEEPALIVED_CONFIG: &str = "/etc/keepalived/keepalived.conf";

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Also judge this kubeadm config, planned for the first Cluster API machine
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub waivers: Waivers,
    #[command(flatten)]
    pub reach: Reach,
}

pub async fn run(options: Options, report: &Report) -> Result<Outcome> {
    run_with(options, Size::ONE, report).await
}

pub(crate) async fn run_with(options: Options, size: Size, report: &Report) -> Result<Outcome> {
    let config = options.config.as_deref().map(InitConfig::load).transpose()?;
    let (mut cluster, access) = options.reach.find()?;
    let view = cluster.view().await?;
    let (stored, annex) = match view.has_quorum {
        true => store::read_with_annex(&cluster.member(view.source)?).await?,
        false => Default::default(),
    };
    let record = stored.record.as_ref().map(|(record, _)| record);
    let planned = match &config {
        Some(config) => Some(Planned { config, etcd_version: checks::joiner_etcd_version(config).await }),
        None => None,
    };
    let prefix = config
        .as_ref()
        .map_or(access.prefix.clone(), |config| normal_prefix(config.api_server_arg("etcd-prefix")));
    let subject = Subject {
        endpoints: &access.endpoints,
        view: &view,
        record,
        group: annex.group.as_ref(),
        size,
        etcd_prefix: &prefix,
        pki: Path::new(PKI),
        planned,
        machine: None,
    };
    let (mut findings, legacy) = checks::run(&subject, &mut cluster).await?;
    size.warning(view.voters().count()).into_iter().for_each(|warning| findings.warn(warning));
    if size.is_several() {
        findings.add(entry::require_current_agents(&annex).err());
    }
    if Path::new(KEEPALIVED_CONFIG).exists() || shelf::in_service(Component::Keepalived)? {
        findings.warn(
            "keepalived runs here, and `retire` cannot move its address; before the handoff, make that address lead \
             to a load balancer that can reach the new machine, or move it yourself when postkubeadm waits for it",
        );
    }

    members::show(&view, record, report);
    if let Some(legacy) = legacy.as_ref().filter(|legacy| legacy.exists) {
        Topology::of(&view, legacy, record, annex.group.as_ref()).await.planning(size).show(report);
    }
    findings.conclude(&options.waivers.checks, report)?;
    report.say(match config {
        Some(_) => {
            "\nThis cluster can be adopted with this config. prekubeadm will also check the new machine."
        }
        None => "\nThis cluster can be adopted. prekubeadm will also check the new machine and its config.",
    });
    Ok(Outcome::Done)
}
