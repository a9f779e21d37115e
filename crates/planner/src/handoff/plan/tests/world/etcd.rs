//! A model of etcd's membership rules.

use crate::etcd::{Alarm, ClusterId, Member, MemberId, MemberView, Status, View, quorum};
use crate::version::Version;

pub const CLUSTER: ClusterId = ClusterId(0xc1);
/// etcd's five seconds. A tick is a second.
const SETTLING: u64 = 6;

#[derive(Debug, Clone)]
pub struct Server {
    pub member: Member,
    /// The last byte of its address.
    pub host: u8,
    /// It runs, serves clients and reaches the others.
    pub up: bool,
    pub up_since: u64,
    pub applied: u64,
    /// It applies nothing.
    pub stalled: bool,
    /// Its data differs from the others'.
    pub diverged: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Etcd {
    pub servers: Vec<Server>,
    pub leader: Option<MemberId>,
    pub term: u64,
    pub committed: u64,
    pub alarms: Vec<Alarm>,
    pub now: u64,
    pub db_bytes: u64,
    next_id: u64,
}

pub type Answer = Result<(), &'static str>;

pub fn require(holds: bool, error: &'static str) -> Answer {
    if holds { Ok(()) } else { Err(error) }
}

pub fn url(host: u8, port: u16) -> String {
    format!("https://10.0.0.{host}:{port}")
}

impl Etcd {
    pub fn with_voters(count: usize) -> Self {
        // A high index, at which etcd's 90% rule admits a learner that is far behind.
        let mut etcd = Self { committed: 1000, now: SETTLING, ..Self::default() };
        (1..=count).for_each(|host| _ = etcd.add_voter(&format!("legacy-{host}"), host as u8));
        etcd.elect(0);
        etcd
    }

    /// As a whole `kubeadm join` does.
    pub fn add_voter(&mut self, name: &str, host: u8) -> MemberId {
        let applied = self.committed;
        let server = self.enrol(host);
        (server.member.name, server.member.client_urls) = (name.into(), vec![url(host, 2379)]);
        (server.member.is_learner, server.up, server.applied) = (false, true, applied);
        server.member.id
    }

    fn enrol(&mut self, host: u8) -> &mut Server {
        self.next_id += 1;
        let (id, peer_urls) = (MemberId(self.next_id), vec![url(host, 2380)]);
        let member = Member { id, name: String::new(), peer_urls, client_urls: vec![], is_learner: true };
        self.servers.push_mut(Server {
            member,
            host,
            up: false,
            up_since: 0,
            applied: 0,
            stalled: false,
            diverged: false,
        })
    }

    pub fn server(&self, id: MemberId) -> Option<&Server> {
        self.servers.iter().find(|server| server.member.id == id)
    }

    pub fn server_mut(&mut self, id: MemberId) -> Option<&mut Server> {
        self.servers.iter_mut().find(|server| server.member.id == id)
    }

    pub fn takes_writes(&self) -> Answer {
        self.answers().and(require(self.alarms.is_empty(), "database space exceeded"))
    }

    pub fn voters(&self) -> impl Iterator<Item = &Server> + Clone {
        self.servers.iter().filter(|server| !server.member.is_learner)
    }

    pub fn has_quorum(&self) -> bool {
        self.voters().filter(|voter| voter.up).count() >= quorum(self.voters().count())
    }

    /// How many more voters may fail.
    pub fn tolerance(&self) -> usize {
        self.voters().filter(|voter| voter.up).count().saturating_sub(quorum(self.voters().count()))
    }

    pub fn answers(&self) -> Answer {
        require(self.has_quorum() && self.leader.is_some(), "no leader")
    }

    pub fn set_up(&mut self, id: MemberId, up: bool) {
        for server in self.servers.iter_mut().filter(|server| server.member.id == id && server.up != up) {
            (server.up, server.up_since) = (up, self.now);
        }
        self.depose_if_needed();
    }

    fn depose_if_needed(&mut self) {
        self.leader =
            self.leader.filter(|id| self.has_quorum() && self.server(*id).is_some_and(|leader| leader.up));
    }

    pub fn elect(&mut self, choice: usize) {
        let candidates: Vec<_> =
            self.voters().filter(|voter| voter.up).map(|voter| voter.member.id).collect();
        if self.has_quorum() {
            self.lead(candidates[choice % candidates.len()]);
        }
    }

    fn lead(&mut self, id: MemberId) {
        (self.leader, self.term) = (Some(id), self.term + 1);
        self.servers
            .iter_mut()
            .filter(|server| server.member.id == id)
            .for_each(|server| server.applied = self.committed);
    }

    /// A client writes, and the members apply what they have not yet.
    pub fn tick(&mut self, random: &mut fastrand::Rng) {
        self.now += 1;
        if self.leader.is_none() {
            return self.elect(random.usize(..));
        }
        self.committed += u64::from(random.bool());
        for server in self.servers.iter_mut().filter(|server| server.up && !server.stalled) {
            let behind = self.committed - server.applied;
            server.applied += if behind > 20 { behind / 2 } else { behind };
        }
    }

    fn connected(&self) -> usize {
        self.voters().filter(|voter| voter.up && self.now.saturating_sub(voter.up_since) >= SETTLING).count()
    }

    pub fn add_learner(&mut self, host: u8) -> Answer {
        self.answers()?;
        require(self.servers.iter().all(|server| server.host != host), "Peer URLs already exists")?;
        require(self.voters().count() == self.servers.len(), "too many learner members in cluster")?;
        require(self.connected() == self.voters().count(), "unhealthy cluster")?;
        self.enrol(host);
        Ok(())
    }

    /// etcd asks only for 90% of the leader's index, and not whether the learner still runs.
    pub fn promote(&mut self, id: MemberId) -> Answer {
        self.answers()?;
        let server =
            self.servers.iter_mut().find(|server| server.member.id == id).ok_or("member not found")?;
        require(server.member.is_learner, "can only promote a learner member")?;
        require(server.applied * 10 >= self.committed * 9, "not in sync with leader")?;
        server.member.is_learner = false;
        self.depose_if_needed();
        Ok(())
    }

    /// `strict` is etcd's `--strict-reconfig-check`, which an operator may have turned off.
    pub fn remove(&mut self, id: MemberId, strict: bool) -> Answer {
        self.answers()?;
        let target = self.server(id).ok_or("member not found")?;
        let remaining = self.voters().count() - usize::from(!target.member.is_learner);
        require(remaining > 0, "not enough started members")?;
        let exempt = !strict || target.member.is_learner || !target.up;
        require(exempt || self.connected() > quorum(remaining), "unhealthy cluster")?;
        self.servers.retain(|server| server.member.id != id);
        self.depose_if_needed();
        Ok(())
    }

    pub fn move_leader(&mut self, from: MemberId, to: MemberId) -> Answer {
        require(self.leader == Some(from), "not leader")?;
        require(self.voters().any(|voter| voter.member.id == to && voter.up), "bad leader transferee")?;
        self.lead(to);
        Ok(())
    }

    pub fn view(&self) -> Result<View, String> {
        let source = self.leader.filter(|_| self.has_quorum()).ok_or("no leader")?;
        let look = |server: &Server| MemberView {
            member: server.member.clone(),
            status: server.up.then(|| self.status(server)).ok_or_else(|| "down".into()),
        };
        Ok(View {
            cluster: CLUSTER,
            has_quorum: true,
            source,
            members: self.servers.iter().map(look).collect(),
        })
    }

    pub fn status(&self, server: &Server) -> Status {
        Status {
            cluster: CLUSTER,
            member: server.member.id,
            version: Version::new(3, 5, 30),
            leader: self.leader,
            term: self.term,
            committed_index: self.committed,
            applied_index: server.applied,
            revision: self.now as i64,
            db_bytes: self.db_bytes,
            db_bytes_in_use: 0,
            is_learner: server.member.is_learner,
            errors: vec![],
        }
    }
}
