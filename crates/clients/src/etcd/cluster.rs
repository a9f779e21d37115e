//! Finds a cluster's members from a few endpoints, and reads the status of each.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use planner::text;

use super::transport::{self, Dial};
use super::{
    ClusterId, Connection, Credentials, Endpoint, Error, ErrorKind, Member, MemberId, MemberView, Status,
    View, endpoints_in,
};

/// How long one member has to give the member list before the next is asked too.
const HEAD_START: Duration = Duration::from_millis(300);

#[derive(Clone)]
pub struct Cluster {
    credentials: Credentials,
    dial: Dial,
    /// The endpoints to ask, best first: those given, and those that member lists have named since.
    endpoints: Vec<Endpoint>,
    connections: HashMap<Endpoint, Connection>,
    /// Where each member last answered.
    routes: HashMap<MemberId, Endpoint>,
    id: Option<ClusterId>,
}

/// No voter answered.
#[derive(Debug, thiserror::Error)]
#[error("cannot reach etcd: {}\n  fix: {}", text::joined(.0, "; "), self.fix())]
pub struct Unreachable(pub Vec<Error>);

impl Unreachable {
    fn fix(&self) -> &'static str {
        let any = |kind| self.0.iter().any(|error| error.kind == kind);
        if any(ErrorKind::Tls) {
            "use the etcd CA that these members trust, and an address that their certificates name; \
             --etcd-cacert, --etcd-cert and --etcd-key name other credentials"
        } else if any(ErrorKind::Denied) {
            "etcd's authentication is on; use a client certificate whose common name is a user with the root role"
        } else if any(ErrorKind::Learner) {
            "give the address of a voting member"
        } else {
            "check the addresses, that etcd runs there, and that its client port is open to this machine"
        }
    }
}

struct Listing {
    status: Status,
    members: Vec<Member>,
    has_quorum: bool,
}

impl Cluster {
    pub fn new(endpoints: Vec<Endpoint>, credentials: Credentials) -> Self {
        Self::through(transport::direct(), endpoints, credentials)
    }

    pub fn through(dial: Dial, endpoints: Vec<Endpoint>, credentials: Credentials) -> Self {
        Self { credentials, dial, endpoints, connections: HashMap::new(), routes: HashMap::new(), id: None }
    }

    /// Ignores members of any other cluster. Otherwise the first cluster that answers is the one.
    #[must_use]
    pub fn expecting(self, id: ClusterId) -> Self {
        Self { id: Some(id), ..self }
    }

    /// `None` until one is expected, or has answered.
    pub fn id(&self) -> Option<ClusterId> {
        self.id
    }

    pub fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    pub async fn connect(&mut self, endpoint: &Endpoint) -> Result<Connection, Error> {
        if let Some(connection) = self.connections.get(endpoint) {
            return Ok(connection.clone());
        }
        let connection = Connection::through(&self.dial, endpoint, &self.credentials).await?;
        self.connections.insert(endpoint.clone(), connection.clone());
        Ok(connection)
    }

    /// A connection to any member that answers now, with or without a quorum.
    pub async fn any_member(&mut self) -> anyhow::Result<Connection> {
        let source = self.view().await?.source;
        self.member(source)
    }

    /// The members, as any voter that answers lists them. None of them is asked in turn.
    pub async fn any_list(&mut self) -> Result<Vec<Member>> {
        Ok(self.list().await?.1.members)
    }

    /// One connection for each distinct endpoint, in order.
    async fn connect_all(&mut self, endpoints: Vec<Endpoint>) -> Result<Vec<Connection>, Error> {
        let mut connections: Vec<Connection> = Vec::new();
        for endpoint in endpoints {
            if connections.iter().all(|known| *known.endpoint() != endpoint) {
                connections.push(self.connect(&endpoint).await?);
            }
        }
        Ok(connections)
    }

    /// The connection on which this member answered in the last view.
    pub fn member(&self, id: MemberId) -> Result<Connection> {
        let connection = self.routes.get(&id).and_then(|endpoint| self.connections.get(endpoint));
        connection.cloned().with_context(|| format!("member {id} does not answer"))
    }

    pub fn members(&self, ids: impl IntoIterator<Item = MemberId>) -> Result<Vec<Connection>> {
        ids.into_iter().map(|id| self.member(id)).collect()
    }

    pub fn healthy_voters(&self, view: &View) -> Result<Vec<Connection>> {
        self.members(view.healthy_voters().map(|voter| voter.member.id))
    }

    /// Also asks `endpoint` in future views, after the others.
    pub fn add_endpoint(&mut self, endpoint: &Endpoint) {
        if !self.endpoints.contains(endpoint) {
            self.endpoints.push(endpoint.clone());
        }
    }

    /// Asks `endpoint` first for the member list.
    pub fn prefer(&mut self, endpoint: &Endpoint) {
        self.endpoints.retain(|known| known != endpoint);
        self.endpoints.insert(0, endpoint.clone());
    }

    /// What each of `endpoints` says of itself, whichever cluster it is in.
    pub async fn ask(&mut self, endpoints: &[Endpoint]) -> Vec<Result<Status, Error>> {
        let mut connections = Vec::new();
        for endpoint in endpoints {
            connections.push(self.connect(endpoint).await);
        }
        join_all(connections.into_iter().map(async |connection| connection?.status().await)).await
    }

    /// Reads the member list from a voter, then asks every member for its status.
    pub async fn view(&mut self) -> Result<View> {
        let (source, listing) = self.list().await?;
        self.prefer(&source);
        self.id = Some(listing.status.cluster);
        // A removed member's address may pass to its successor.
        self.routes.retain(|id, _| listing.members.iter().any(|member| member.id == *id));
        self.routes.insert(listing.status.member, source);

        let mut candidates = Vec::new();
        for member in &listing.members {
            candidates.push(self.connect_all(self.endpoints_of(member)).await?);
        }
        let cluster = listing.status.cluster;
        let asking = listing.members.iter().zip(candidates).map(|(member, all)| find(cluster, member, all));
        let answers = join_all(asking).await;

        let mut members = Vec::new();
        for (member, answer) in listing.members.into_iter().zip(answers) {
            if let Ok((endpoint, _)) = &answer {
                self.add_endpoint(endpoint);
                self.routes.insert(member.id, endpoint.clone());
            }
            members.push(MemberView { member, status: answer.map(|(_, status)| status) });
        }
        members.sort_by(|a, b| (&a.member.name, a.member.id).cmp(&(&b.member.name, b.member.id)));
        Ok(View { cluster, has_quorum: listing.has_quorum, source: listing.status.member, members })
    }

    /// Where a member may answer: where it did before, where it says, and any endpoint whose member is unknown.
    fn endpoints_of(&self, member: &Member) -> Vec<Endpoint> {
        if let Some(known) = self.routes.get(&member.id)
            && member.client_urls.contains(&known.to_string())
        {
            return vec![known.clone()];
        }
        let advertised = endpoints_in(&member.client_urls);
        let peer_hosts: Vec<_> = endpoints_in(&member.peer_urls).map(|peer| peer.host()).collect();
        let unclaimed = self.endpoints.iter().filter(|endpoint| {
            !self.routes.values().any(|route| route == *endpoint)
                && (member.has_started() || peer_hosts.contains(&endpoint.host()))
        });
        self.routes.get(&member.id).cloned().into_iter().chain(advertised).chain(unclaimed.cloned()).collect()
    }

    /// The first member list that a quorum confirms; failing that, any.
    async fn list(&mut self) -> Result<(Endpoint, Listing)> {
        ensure!(!self.endpoints.is_empty(), "no etcd endpoint is known");
        let mut waiting = self.connect_all(self.endpoints.clone()).await?;
        waiting.reverse();
        let expected = self.id;
        let (mut asking, mut errors, mut without_quorum) = (FuturesUnordered::new(), Vec::new(), None);
        while !(waiting.is_empty() && asking.is_empty()) {
            if let Some(connection) = waiting.pop() {
                asking.push(async move {
                    (connection.endpoint().clone(), list_from(&connection, expected).await)
                });
            }
            match tokio::time::timeout(HEAD_START, asking.next()).await {
                Ok(Some((endpoint, Ok(listing)))) if listing.has_quorum => return Ok((endpoint, listing)),
                Ok(Some((endpoint, Ok(listing)))) => without_quorum = Some((endpoint, listing)),
                Ok(Some((_, Err(error)))) => errors.push(error),
                Ok(None) | Err(_) => {}
            }
        }
        match without_quorum {
            Some(found) => Ok(found),
            None => bail!(Unreachable(errors)),
        }
    }
}

async fn list_from(connection: &Connection, expected: Option<ClusterId>) -> Result<Listing, Error> {
    let status = connection.status().await?;
    if let Some(expected) = expected.filter(|id| *id != status.cluster) {
        let message = format!("it is in cluster {}, not {expected}", status.cluster);
        return Err(Error::new(connection.endpoint(), ErrorKind::Other, message));
    }
    if status.is_learner {
        return Err(Error::new(
            connection.endpoint(),
            ErrorKind::Learner,
            "it is a learner, which lists no members",
        ));
    }
    let has_quorum = status.leader.is_some()
        && match connection.current_revision().await {
            Err(error) if !error.is_transient() => return Err(error),
            answer => answer.is_ok(),
        };
    Ok(Listing { status, members: connection.members().await?, has_quorum })
}

/// The first of `candidates` on which this very member answers.
async fn find(
    cluster: ClusterId,
    member: &Member,
    candidates: Vec<Connection>,
) -> Result<(Endpoint, Status), String> {
    let mut asking: FuturesUnordered<_> =
        candidates.iter().map(async |it| (it.endpoint(), it.status().await)).collect();
    let mut causes = Vec::new();
    while let Some((endpoint, answer)) = asking.next().await {
        let cause = match answer {
            Ok(status) if (status.cluster, status.member) == (cluster, member.id) => {
                return Ok((endpoint.clone(), status));
            }
            Ok(status) if status.cluster != cluster => format!("{endpoint} is in cluster {}", status.cluster),
            Ok(status) => format!("{endpoint} is member {}", status.member),
            Err(error) => error.to_string(),
        };
        if endpoints_in(&member.client_urls).any(|advertised| advertised == *endpoint) {
            causes.push(cause);
        }
    }
    Err(match (causes.is_empty(), member.has_started()) {
        (false, _) => causes.join("; "),
        (true, true) => "it advertises no usable client URL".into(),
        (true, false) => "it has never started".into(),
    })
}
