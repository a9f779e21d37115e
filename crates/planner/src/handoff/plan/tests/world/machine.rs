//! A model of a new machine.

use std::collections::BTreeSet;

use super::etcd::url;
use crate::etcd::{Endpoint, MemberId};
use crate::handoff::model::{AttemptId, Intent, NewNode, PlaceClaim, Standby};

/// What goes wrong when kubeadm runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, strum::EnumString, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Defect {
    #[default]
    None,
    PreflightFails,
    ImageMissing,
    FoundsItsOwnCluster,
    QuotaTooSmall,
    CopiesBadData,
    /// Older kubeadm goes on through the load balancer, though the local API server never works.
    ApiServerBroken,
}

/// What is wrong around a machine that works.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::EnumString, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Flaw {
    ApiServerDown,
    OverQuota,
    PeerPortClosed,
    KubeadmHangs,
    LeadershipStays,
    UnreachableWebhook,
    ManyUnreachableWebhooks,
    UnreachableOptionalWebhook,
    WebhookDownForAll,
    ResultRejected,
    NodeNotReady,
    NotInTheBalancer,
    NotInTheLegacyBalancer,
    AccessRulesReset,
    DiskFull,
}

/// `state.json`.
#[derive(Debug, Clone, Copy)]
pub struct State {
    pub attempt: AttemptId,
    pub intent: Intent,
    pub was_recorded: bool,
    pub claim: PlaceClaim,
    pub retries: Option<AttemptId>,
}

#[derive(Debug, Clone, Default)]
pub struct Machine {
    /// The last byte of its address.
    pub host: u8,
    pub destroyed: bool,
    pub partitioned: bool,
    pub defect: Defect,
    pub flaws: BTreeSet<Flaw>,
    pub state: Option<State>,
    pub abort_reason: Option<String>,
    pub node_registered: bool,
    pub rebooted: bool,
    pub blocked: bool,
    pub config_edited: bool,
    pub guardian_installed: bool,
    /// When the guardian's lease runs out.
    pub guardian_signed_in_until: u64,
    pub guardian_rests_until: u64,
    /// How many ticks a running kubeadm has left before it gives up.
    pub kubeadm: Option<u32>,
    pub kubeadm_has_run: bool,
    pub etcd_manifest: bool,
    /// The member whose data is in the data directory.
    pub data_of: Option<MemberId>,
    pub api_manifest: bool,
    pub api_set_aside: bool,
    pub api_listens: bool,
    pub stopped: BTreeSet<Standby>,
    pub snapshot_written: Option<u64>,
}

impl Machine {
    pub fn at(host: u8) -> Self {
        Self { host, ..Self::default() }
    }

    pub fn address(&self) -> std::net::IpAddr {
        [10, 0, 0, self.host].into()
    }

    pub fn has(&self, flaw: Flaw) -> bool {
        self.flaws.contains(&flaw)
    }

    pub fn is_reachable(&self) -> bool {
        !self.destroyed && !self.partitioned
    }

    pub fn lacks_a_webhook(&self) -> bool {
        [Flaw::UnreachableWebhook, Flaw::ManyUnreachableWebhooks, Flaw::ResultRejected]
            .iter()
            .any(|it| self.has(*it))
    }

    pub fn node(&self) -> NewNode {
        let (address, twin) = (self.address(), self.host % 10);
        NewNode {
            name: if twin == 0 { format!("new-{}", self.host / 10) } else { format!("twin-{}", twin + 1) },
            address,
            peer_urls: vec![url(self.host, 2380)],
            client_url: Endpoint::at(address, 2379),
            api_port: 6443,
            endpoint: Some("api:6443".into()),
        }
    }
}
