//! Calls to one etcd member. Each has a time limit.

use std::time::Duration;

use etcd_client::{
    AlarmAction, AlarmOptions, AlarmType, Client, GetOptions, GetResponse, KeyValue, KvClient,
    MemberAddOptions, ResponseHeader, Txn, TxnResponse, WatchOptions,
};

use super::transport::{self, Dial};
use super::{Alarm, AlarmKind, ClusterId, Credentials, Endpoint, Error, ErrorKind, Member, MemberId, Status};

/// A little over etcd's own limit of 7 s, so that its reason arrives first.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(8);
/// The limit for calls that a live member answers at once.
pub(super) const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_RESPONSE_BYTES: usize = 64 << 20;

type Result<T> = std::result::Result<T, Error>;

#[derive(Clone)]
pub struct Connection {
    endpoint: Endpoint,
    client: Client,
}

impl Connection {
    /// Touches no network until the first call.
    pub async fn new(endpoint: &Endpoint, credentials: &Credentials) -> Result<Self> {
        Self::through(&transport::direct(), endpoint, credentials).await
    }

    pub async fn through(dial: &Dial, endpoint: &Endpoint, credentials: &Credentials) -> Result<Self> {
        let channel = transport::channel(endpoint, credentials, dial)
            .map_err(|error| Error::new(endpoint, ErrorKind::Other, error.to_string()))?;
        let client = Client::from_channel(etcd_client::Channel::Tonic(channel), None).await;
        Ok(Self {
            endpoint: endpoint.clone(),
            client: client.map_err(|error| Error::from_client(endpoint, &error))?,
        })
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The underlying client, for calls that have no method here. Wrap them in [`Self::within`].
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    pub fn kv(&self) -> KvClient {
        self.client.kv_client().max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub async fn within<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = std::result::Result<T, etcd_client::Error>>,
    ) -> Result<T> {
        match tokio::time::timeout(limit, call).await {
            Ok(result) => result.map_err(|error| Error::from_client(&self.endpoint, &error)),
            Err(_) => Err(Error::timed_out(&self.endpoint, limit)),
        }
    }

    pub async fn status(&self) -> Result<Status> {
        let status = self.within(PROBE_TIMEOUT, self.client().status()).await?;
        let header = self.header(status.header())?;
        Ok(Status {
            cluster: ClusterId(header.cluster_id()),
            member: MemberId(header.member_id()),
            version: status.version().parse().map_err(|error| self.malformed(error))?,
            leader: Some(MemberId(status.leader())).filter(|leader| leader.0 != 0),
            term: status.raft_term(),
            committed_index: status.raft_index(),
            applied_index: status.raft_applied_index(),
            revision: header.revision(),
            db_bytes: status.db_size().try_into().unwrap_or(0),
            db_bytes_in_use: status.raft_used_db_size().try_into().unwrap_or(0),
            is_learner: status.is_learner(),
            errors: status.errors().to_vec(),
        })
    }

    /// The store's revision, once this member has applied all that a quorum had committed.
    pub async fn current_revision(&self) -> Result<i64> {
        let options = GetOptions::new().with_count_only();
        let response = self.within(PROBE_TIMEOUT, self.kv().get("health", Some(options))).await?;
        Ok(self.header(response.header())?.revision())
    }

    /// Whether a compaction has taken this revision out of the member's history.
    pub(crate) async fn has_dropped(&self, revision: i64) -> Result<bool> {
        match self.range("health", GetOptions::new().with_revision(revision).with_count_only()).await {
            Err(error) if error.kind == ErrorKind::Compacted => Ok(true),
            other => other.map(|_| false),
        }
    }

    /// The revision before which this member has dropped its history, if it has dropped any.
    pub async fn compacted_at(&self) -> Result<Option<i64>> {
        if !self.has_dropped(1).await? {
            return Ok(None);
        }
        // Only a watch reports the compacted revision. Without a compaction, that watch would read the whole
        // history.
        let refusal = async {
            let from_the_start = WatchOptions::new().with_start_revision(1);
            let mut watch = self.client().watch("health", Some(from_the_start)).await?;
            while let Some(answer) = watch.message().await? {
                if answer.canceled() {
                    return Ok(Some(answer.compact_revision()).filter(|revision| *revision > 0));
                }
            }
            Ok(None)
        };
        self.within(CALL_TIMEOUT, refusal).await
    }

    /// The members as this one knows them. Call [`Self::current_revision`] first to make it current.
    pub async fn members(&self) -> Result<Vec<Member>> {
        Ok(self
            .within(PROBE_TIMEOUT, self.client().member_list())
            .await?
            .members()
            .iter()
            .map(member)
            .collect())
    }

    pub async fn add_learner(&self, peer_urls: &[String]) -> Result<Member> {
        let options = MemberAddOptions::new().with_is_learner();
        let response = self.within(CALL_TIMEOUT, self.client().member_add(peer_urls, Some(options))).await?;
        response.member().map(member).ok_or_else(|| self.malformed("it names no member"))
    }

    pub async fn promote(&self, id: MemberId) -> Result<()> {
        self.within(CALL_TIMEOUT, self.client().member_promote(id.0)).await.map(drop)
    }

    pub async fn remove(&self, id: MemberId) -> Result<()> {
        self.within(CALL_TIMEOUT, self.client().member_remove(id.0)).await.map(drop)
    }

    /// Works only on the leader.
    pub async fn move_leader(&self, to: MemberId) -> Result<()> {
        self.within(CALL_TIMEOUT, self.client().move_leader(to.0)).await.map(drop)
    }

    pub async fn alarms(&self) -> Result<Vec<Alarm>> {
        let response =
            self.within(CALL_TIMEOUT, self.client().alarm(AlarmAction::Get, AlarmType::None, None)).await?;
        let alarms = response.alarms().iter().filter_map(|alarm| {
            let kind = match alarm.alarm() {
                AlarmType::None => return None,
                AlarmType::Nospace => AlarmKind::NoSpace,
                AlarmType::Corrupt => AlarmKind::Corrupt,
            };
            Some(Alarm { member: MemberId(alarm.member_id()), kind })
        });
        Ok(alarms.collect())
    }

    pub async fn disarm(&self, alarm: Alarm) -> Result<()> {
        let mut options = AlarmOptions::new();
        options.with_member(alarm.member.0);
        let kind = if alarm.kind == AlarmKind::NoSpace { AlarmType::Nospace } else { AlarmType::Corrupt };
        self.within(CALL_TIMEOUT, self.client().alarm(AlarmAction::Deactivate, kind, Some(options)))
            .await
            .map(drop)
    }

    /// etcd 3.4 has no call for this, but says so when it turns down a login.
    pub async fn authentication_is_on(&self) -> bool {
        let mut client = self.client.auth_client();
        let login = self.within(CALL_TIMEOUT, client.authenticate(String::new(), String::new())).await;
        !login.is_err_and(|error| error.message.contains("authentication is not enabled"))
    }

    pub async fn get(&self, key: impl Into<Vec<u8>>) -> Result<Option<KeyValue>> {
        Ok(self.range(key, GetOptions::new()).await?.take_kvs().pop())
    }

    pub async fn range(&self, key: impl Into<Vec<u8>>, options: GetOptions) -> Result<GetResponse> {
        self.within(CALL_TIMEOUT, self.kv().get(key, Some(options))).await
    }

    pub async fn txn(&self, txn: Txn) -> Result<TxnResponse> {
        self.within(CALL_TIMEOUT, self.kv().txn(txn)).await
    }

    pub(super) fn header<'a>(&self, header: Option<&'a ResponseHeader>) -> Result<&'a ResponseHeader> {
        header.ok_or_else(|| self.malformed("it has no header"))
    }

    fn malformed(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(&self.endpoint, ErrorKind::Other, format!("malformed answer: {cause}"))
    }
}

fn member(member: &etcd_client::Member) -> Member {
    Member {
        id: MemberId(member.id()),
        name: member.name().into(),
        peer_urls: member.peer_urls().to_vec(),
        client_urls: member.client_urls().to_vec(),
        is_learner: member.is_learner(),
    }
}
