//! A model of a legacy control plane.

use std::net::SocketAddr;

use super::etcd::{Etcd, url};
use crate::etcd::MemberId;
use crate::handoff::model::{AgentStatus, ControlPlane};

#[derive(Debug, Clone, Default)]
pub struct LegacyNode {
    pub name: String,
    /// The last byte of its address.
    pub host: u8,
    /// `None` with external etcd.
    pub member: Option<MemberId>,
    /// The hosts of the external members that it uses.
    pub etcd_hosts: Vec<u8>,
    /// Its Node has been deleted.
    pub is_deleted: bool,
    /// Its agent is of a release that reads only format 1.
    pub is_outdated: bool,
    pub log_unreadable: bool,
    pub disk_full: bool,
    /// It cannot reach the new API server.
    pub firewalled: bool,
    /// It cannot reach etcd to renew its lease.
    pub lease_cut: bool,
    pub set_aside: bool,
    /// An API server answers for a moment after its manifest has moved.
    pub listens: bool,
    pub by_hand: bool,
    pub was_armed: bool,
    pub etcd_set_aside: bool,
    pub emptied: bool,
    pub agent_installed: bool,
    /// Its key in etcd, with the time at which its lease runs out.
    pub status: Option<(AgentStatus, u64)>,
    /// Or it was told to save none.
    pub has_snapshot: bool,
    /// It was signed in when the first machine last decided on `retiring`.
    pub promised: bool,
}

impl LegacyNode {
    pub fn new(name: String, host: u8, member: Option<MemberId>, etcd_hosts: Vec<u8>) -> Self {
        Self { name, host, member, etcd_hosts, listens: true, ..Self::default() }
    }

    pub fn api_server(&self) -> SocketAddr {
        ([10, 0, 0, self.host], 6443).into()
    }

    fn etcd_servers(&self) -> Vec<String> {
        self.etcd_hosts.iter().map(|host| url(*host, 2379)).collect()
    }

    pub fn reaches(&self, etcd: &Etcd) -> bool {
        let uses = |id, urls: &[String]| {
            Some(id) == self.member || urls.iter().any(|it| self.etcd_servers().contains(it))
        };
        etcd.has_quorum()
            && etcd.voters().any(|voter| voter.up && uses(voter.member.id, &voter.member.client_urls))
    }

    pub fn answers(&self, etcd: &Etcd) -> bool {
        self.listens && self.reaches(etcd)
    }

    pub fn serves(&self, etcd: &Etcd) -> bool {
        !self.set_aside && self.answers(etcd)
    }

    pub fn observe(&self, agent_running: bool) -> ControlPlane {
        ControlPlane {
            api_server: self.api_server(),
            etcd_servers: self.etcd_servers(),
            peer_urls: self.member.iter().map(|_| url(self.host, 2380)).collect(),
            member: self.member.filter(|_| !self.log_unreadable),
            own_handoff: None,
            api_server_in_service: !self.set_aside,
            touched: self.set_aside,
            by_hand: self.by_hand,
            was_armed: self.was_armed,
            etcd_set_aside: self.etcd_set_aside,
            emptied: self.emptied.then(|| "/var/lib/etcd".into()),
            agent_installed: self.agent_installed,
            agent_running,
        }
    }
}
