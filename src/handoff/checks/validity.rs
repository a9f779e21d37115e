//! Are the certificates valid on which the move, the way back and the new cluster depend?

use std::time::{Duration, SystemTime};

use clients::etcd::endpoints_in;
use clients::kubeadm::{Component, this_node};
use clients::pki::{Certificate, PrivateKey, tls};
use futures::future::join_all;
use planner::handoff::model::Check::CertificateValidity;

use super::findings::Findings;
use super::subject::Subject;
use crate::capi::legacy::SharedFile;
use crate::handoff::cluster::legacy::{AUTHENTICATION, LegacyCluster};

const TIMEOUT: Duration = Duration::from_secs(2);
const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, Clone, Copy)]
enum Role {
    /// A CA, which Cluster API keeps for good.
    Authority,
    /// A serving or client certificate, which is needed only until the move ends.
    Leaf,
}

pub async fn of_etcd(subject: &Subject<'_>) -> Findings {
    let members = subject.view.members.iter().filter(|view| view.status.is_ok()).map(|view| &view.member);
    let ports = members.flat_map(|member| {
        let urls = [("peer", &member.peer_urls), ("server", &member.client_urls)];
        urls.into_iter().filter_map(move |(kind, urls)| {
            let endpoint = endpoints_in(urls).find(|it| it.tls && !it.is_loopback())?;
            Some((format!("the {kind} certificate of {member}"), endpoint.host(), endpoint.port))
        })
    });
    let mut findings = served(ports.collect()).await;

    let api_server =
        this_node::manifest(Component::KubeApiserver).ok().flatten().filter(|_| subject.machine.is_none());
    let file = |flag| api_server.as_ref().and_then(|pod| pod.file(flag));
    let ca = file("etcd-cafile").unwrap_or(subject.pki.join("etcd/ca.crt"));
    for (role, path) in [(Role::Authority, Some(ca)), (Role::Leaf, file("etcd-certfile"))] {
        if let Some((bundle, path)) =
            path.and_then(|path| Some((Certificate::load_bundle(&path).ok()?, path)))
        {
            judge(&path.display().to_string(), role, &bundle, SystemTime::now(), &mut findings);
        }
    }
    findings
}

pub async fn of_kubernetes(subject: &Subject<'_>, legacy: &LegacyCluster) -> Findings {
    let servers = legacy.objects.api_servers.iter().map(|client| &client.access().server);
    let ports = servers.filter_map(|url| {
        let what = format!("the serving certificate of the API server at {}", url.authority());
        Some((what, url.host_str()?.to_owned(), url.port_or_known_default()?))
    });
    let mut findings = served(ports.collect()).await;
    let proxy_ca = legacy.entry(AUTHENTICATION, "requestheader-client-ca-file").map(Into::into);
    for (what, pem, file) in [
        ("the cluster's CA", legacy.published_ca(), SharedFile::Ca),
        ("the front proxy's CA", proxy_ca, SharedFile::FrontProxyCa),
    ] {
        let bundle = pem.and_then(|pem| Certificate::bundle_from_pem(&pem).ok()).unwrap_or_default();
        let before = (findings.refusals.len(), findings.warnings.len());
        judge(what, Role::Authority, &bundle, SystemTime::now(), &mut findings);
        if before == (findings.refusals.len(), findings.warnings.len()) {
            signer_on_disk(subject, file, &mut findings);
        }
    }
    findings
}

/// The new machines get this node's file, whatever the cluster has published, and sign with one certificate in it.
fn signer_on_disk(subject: &Subject, file: SharedFile, findings: &mut Findings) {
    let path = subject.node.map_or(subject.pki.join(file.to_string()), |node| node.shared_file(file));
    let mut bundle = Certificate::load_bundle(&path).unwrap_or_default();
    if let Ok(key) = PrivateKey::load(&this_node::key_beside(&path)) {
        bundle.retain(|certificate| certificate.public_key == key.public_key());
    }
    judge(
        &path.display().to_string(),
        Role::Authority,
        &bundle[..bundle.len().min(1)],
        SystemTime::now(),
        findings,
    );
}

/// Checks the certificate on each port. A port that does not answer is left to another check.
async fn served(ports: Vec<(String, String, u16)>) -> Findings {
    let asking = ports.iter().map(|(_, host, port)| tls::served_certificate(host, *port, TIMEOUT));
    let mut findings = Findings::default();
    for ((what, ..), certificate) in ports.iter().zip(join_all(asking).await) {
        judge(what, Role::Leaf, certificate.ok().as_slice(), SystemTime::now(), &mut findings);
    }
    findings
}

fn judge(what: &str, role: Role, bundle: &[Certificate], now: SystemTime, findings: &mut Findings) {
    // A bundle of CAs may keep an old one beside its successor.
    let (certificate, notice, fix) = match role {
        Role::Authority => (
            bundle.iter().max_by_key(|it| (it.is_valid_at(now), it.not_after)),
            90 * DAY,
            "renew that CA before the move: the new machines keep it, and nothing renews it",
        ),
        Role::Leaf => (
            bundle.first(),
            7 * DAY,
            "renew it, with `kubeadm certs renew` or your installer, and restart its program",
        ),
    };
    let Some(certificate) = certificate else { return };
    findings.judges([CertificateValidity]);
    let [from, until] =
        [certificate.not_before, certificate.not_after].map(humantime::format_rfc3339_seconds);
    if now > certificate.not_after {
        findings.refuse(CertificateValidity, format!("{what} expired at {until}"), fix);
    } else if now < certificate.not_before {
        let observed =
            format!("{what} is valid from {from}, and it is {} here", humantime::format_rfc3339_seconds(now));
        findings.refuse(CertificateValidity, observed, "correct this machine's clock");
    } else if now + notice > certificate.not_after {
        findings.warn(CertificateValidity, format!("{what} expires at {until}; {fix}"));
    }
}
