//! Could the new member talk to each legacy member's peer port, and be accepted there?

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clients::etcd::{Endpoint, Member, endpoints_in};
use clients::kube::items;
use clients::kubeadm::init_config::InitConfig;
use clients::pki::tls::{self, Trust};
use clients::pki::{Authority, Certificate, Identity};
use clients::{https, network};
use futures::future::join_all;
use planner::handoff::model::{Check, NewNode};
use planner::refusal::Refusal;
use planner::text;

use super::{Findings, Subject};

const TIMEOUT: Duration = Duration::from_secs(10);

/// The new member as its peers will see it.
struct NewPeer {
    /// The addresses that its peer certificate will cover.
    covered: Vec<IpAddr>,
    /// TLS settings with its peer certificate, and the CA that it will trust.
    tls: Option<tls::ClientConfig>,
}

pub async fn judge(subject: &Subject<'_>) -> Findings {
    let joiner = match subject.planned.as_ref().zip(subject.machine.as_ref()) {
        Some((planned, machine)) => Some(NewPeer::expected(planned.config, machine.node).await),
        None => None,
    };
    // Members that are down are skipped, since the membership check refuses them.
    let live = subject.view.voters().filter(|voter| voter.status.is_ok());
    let urls = live.flat_map(|voter| voter.member.peer_urls.iter().map(|url| (&voter.member, url)));
    let results = join_all(urls.map(|(member, url)| try_peer(member, url, joiner.as_ref()))).await;
    let mut findings = Findings::default();
    findings.judges([Check::PeerUrl]);
    results.into_iter().for_each(|result| findings.add(result.err()));
    findings
}

impl NewPeer {
    async fn expected(config: &InitConfig, node: &NewNode) -> Self {
        let etcd = config.pki().join("etcd");
        let existing = Identity::load(&etcd.join("peer.crt"), &etcd.join("peer.key")).ok();
        let names = existing
            .as_ref()
            .map(|identity| identity.certificate().alternative_names())
            .unwrap_or_else(|| {
                let extra = items(&config.etcd()["peerCertSANs"])
                    .iter()
                    .filter_map(|name| name.as_str().map(String::from));
                [node.name.clone(), node.address.to_string()].into_iter().chain(extra).collect()
            });
        let mut covered = Vec::new();
        for name in names.iter().filter(|name| **name != node.name && *name != "localhost") {
            covered.extend(network::resolve(name).await.unwrap_or_default());
        }
        let tls = || -> Result<_> {
            let identity = match existing {
                Some(identity) => identity,
                None => Authority::load(&etcd.join("ca.crt"), &etcd.join("ca.key"))?
                    .issue(&node.name, "etcd-handoff", names, Duration::from_secs(600))?
                    .identity()?,
            };
            tls::client_config(
                &Trust::Roots(Certificate::load_bundle(&etcd.join("ca.crt"))?),
                Some(&identity),
            )
        };
        Self { covered, tls: tls().ok() }
    }
}

async fn try_peer(member: &Member, url: &str, joiner: Option<&NewPeer>) -> Result<(), Refusal> {
    let address =
        endpoints_in(&member.client_urls).filter(|it| !it.is_loopback()).find_map(|it| it.address());
    let better =
        address.map(|address| Endpoint::at(address, 2380).to_string()).filter(|better| better != url);
    let better = better.unwrap_or("https://<its address>:2380".into());
    let update = format!("run `etcdctl member update {} --peer-urls={better}`", member.id);
    let unusable = |fault: &str, fix: &str| {
        Check::PeerUrl.refuse(format!("the peer URL {url} of {member} {fault}"), fix)
    };
    let peer: Endpoint = url.parse().map_err(|_| unusable("is not a network address", &update))?;
    if peer.is_loopback() {
        let fix = format!(
            "make it listen on its machine's address, with a peer certificate for that, and {update}"
        );
        return Err(unusable("leads only to the machine that dials it", &fix));
    }
    if !peer.tls {
        let fix = format!("give the legacy members peer certificates from the etcd CA, and {update}");
        return Err(unusable("has no TLS, which kubeadm's etcd requires of its peers", &fix));
    }
    let addresses = network::resolve(&peer.host()).await;
    let addresses = addresses
        .map_err(|_| unusable("does not resolve here", &format!("add the name to DNS, or {update}")))?;
    let probes =
        join_all(addresses.iter().map(|address| network::knock(SocketAddr::new(*address, peer.port)))).await;
    let Some(reached) = probes.iter().position(Result::is_ok).map(|index| addresses[index]) else {
        let fault = format!(
            "cannot be reached from here: {}",
            text::list(probes.into_iter().filter_map(Result::err))
        );
        return Err(unusable(&fault, &format!("open that port in both directions, or {update}")));
    };
    let Some(joiner) = joiner else { return Ok(()) };

    if let Some(source) = network::source_address(reached).filter(|source| !joiner.covered.contains(source)) {
        return Err(Check::SourceAddress.refuse(
            format!(
                "this machine reaches {member} from {source}, but its peer certificate covers {}",
                text::list(&joiner.covered)
            ),
            format!("add {source} to etcd.local.peerCertSANs, or make it localAPIEndpoint.advertiseAddress"),
        ));
    }
    let Some(tls) = joiner.tls.clone() else { return Ok(()) };
    let Err(error) = https::get(&format!("{peer}/version"), tls, TIMEOUT).await else { return Ok(()) };
    if error.is_timeout() {
        return Err(unusable(
            "takes connections, but does not answer",
            "see the member's log, and the path's MTU",
        ));
    }
    let cause = error.cause;
    let served = tls::served_certificate(&peer.host(), peer.port, TIMEOUT).await;
    if served.is_ok_and(|it| !it.is_valid_at(SystemTime::now())) {
        return Err(unusable(
            "has a certificate that is not valid now",
            "renew it, or correct this machine's clock",
        ));
    }
    if cause.contains("not valid for name") {
        return Err(unusable(
            &format!("is not in its peer certificate: {cause}"),
            &format!("renew that certificate, or {update}"),
        ));
    }
    Err(Check::EtcdCa.refuse(
        format!("{member} and this node do not accept each other's peer certificates at {url}: {cause}"),
        "use the CA of the legacy members' --peer-trusted-ca-file as the etcd CA, and see that neither \
         --peer-cert-allowed-cn nor address translation shuts this node out; their log gives the reason",
    ))
}
