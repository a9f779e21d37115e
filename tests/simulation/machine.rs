//! A model of the first machine.

use etcd_handoff::etcd::MemberId;
use etcd_handoff::handoff::observation::Intent;
use etcd_handoff::handoff::record::{AttemptId, NewNode};

pub const PEER_URL: &str = "https://new:2380";

/// What goes wrong when kubeadm runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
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

/// `state.json`.
#[derive(Debug, Clone, Copy)]
pub struct State {
    pub attempt: AttemptId,
    pub intent: Intent,
    pub was_recorded: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Machine {
    pub destroyed: bool,
    pub partitioned: bool,
    pub defect: Defect,
    pub state: Option<State>,
    pub rebooted: bool,
    pub blocked: bool,
    pub config_edited: bool,
    pub guardian_installed: bool,
    /// How many ticks a running kubeadm has left before it gives up.
    pub kubeadm: Option<u32>,
    pub kubeadm_has_run: bool,
    pub etcd_manifest: bool,
    /// The member whose data is in the data directory.
    pub data_of: Option<MemberId>,
    pub api_manifest: bool,
    pub api_set_aside: bool,
    pub api_listens: bool,
    pub has_fresh_snapshot: bool,
}

pub fn new_node() -> NewNode {
    NewNode {
        name: "new".into(),
        address: [10, 0, 0, 9].into(),
        peer_urls: vec![PEER_URL.into()],
        client_url: etcd_handoff::etcd::Endpoint::at([10, 0, 0, 9].into(), 2379),
        api_port: 6443,
        endpoint: None,
    }
}
