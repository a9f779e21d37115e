//! Will those who can sign in now, and the machines that join, be let in by the new API server?

use clients::kube::{self, or_default};
use clients::kubeadm::flags::{is_on, last};
use clients::pki::Certificate;
use clients::yaml;
use planner::handoff::model::{Check, WarningName};
use planner::text;
use serde::Deserialize;

use super::NewDisk;
use super::findings::Findings;
use super::subject::Planned;
use crate::handoff::cluster::legacy::{AUTHENTICATION, ApiServer, LegacyCluster};

const PROBES: [&str; 2] = ["/livez", "/readyz"];
/// A path that no list of exceptions has.
const ANY_PATH: &str = "/api/v1/secrets";
const CLUSTER_INFO: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";

#[derive(Deserialize)]
struct AuthenticationConfiguration {
    anonymous: Option<Anonymous>,
}

#[derive(Deserialize)]
struct Anonymous {
    enabled: Option<bool>,
    #[serde(default, deserialize_with = "or_default")]
    conditions: Vec<Condition>,
}

#[derive(Deserialize)]
struct Condition {
    path: String,
}

impl Anonymous {
    fn admits(&self, path: &str) -> bool {
        self.enabled == Some(true)
            && (self.conditions.is_empty() || self.conditions.iter().any(|it| it.path == path))
    }
}

pub fn judge(planned: Option<&Planned>, legacy: &LegacyCluster, findings: &mut Findings) {
    anonymous(planned, legacy, findings);
    planned.into_iter().for_each(|planned| client_authorities(planned, legacy, findings));
}

fn anonymous(planned: Option<&Planned>, legacy: &LegacyCluster, findings: &mut Findings) {
    findings.judges([Check::AnonymousAuth]);
    let fix = format!(
        "in place of --anonymous-auth=false, give the API server an --authentication-config whose anonymous.conditions \
         admit only {} and {CLUSTER_INFO}; or patch the probes, and join with discovery.file",
        text::list(PROBES)
    );
    let was_closed = !legacy.api_server_flag("anonymous-auth").into_iter().all(is_on);
    let Some(planned @ Planned { config, disk, .. }) = planned else {
        if was_closed {
            let warning =
                format!("the API servers turn anonymous requests away, and kubeadm needs some; {fix}");
            findings.warn(Check::AnonymousAuth, warning);
        }
        return;
    };
    let file = planned.api_server_file("authentication-config");
    // One API server that takes them is enough for anyone. A file that is not known here may turn them away.
    let takes_them = |server: &ApiServer| last(&server.flags, "anonymous-auth").is_none_or(is_on);
    let is_known = file.is_some() || planned.api_server_flag("authentication-config").is_none();
    let was_closed = was_closed && is_known && !legacy.api_servers.iter().any(takes_them);
    let read = |content: &[u8]| kube::read(&yaml::parse_mapping(content)?.value);
    let settings = file.and_then(|(path, content)| match read(&content) {
        Ok(AuthenticationConfiguration { anonymous }) => anonymous,
        Err(error) => {
            findings.warn(Check::AnonymousAuth, format!("{} was not checked: {error:#}", path.display()));
            None
        }
    });
    let is_closed = |path: &str| {
        !planned.api_server_flag("anonymous-auth").is_none_or(is_on)
            || settings.as_ref().is_some_and(|it| !it.admits(path))
    };
    if PROBES.into_iter().any(is_closed) && !disk.may_patch("kube-apiserver", "Probe", config) {
        let observed = "the new API server would turn away kubeadm's anonymous health probes, so the kubelet would \
                        restart it for ever";
        findings.refuse(Check::AnonymousAuth, observed, fix);
    } else if was_closed && !is_closed(ANY_PATH) {
        let observed = "the legacy API servers turn anonymous requests away, and the new one would take them on every path";
        findings.refuse(Check::AnonymousAuth, observed, fix);
    } else if is_closed(CLUSTER_INFO) {
        let warning = "the new API server turns away the anonymous request with which `kubeadm join` begins, \
                       so every later machine needs joinConfiguration.discovery.file";
        findings.warn(Check::AnonymousAuth, warning);
    }
}

fn client_authorities(
    planned @ Planned { config, disk, .. }: &Planned,
    legacy: &LegacyCluster,
    findings: &mut Findings,
) {
    let bundle = |pem: Option<&[u8]>| Certificate::bundle_from_pem(pem?).ok();
    let usual = config.pki().join("ca.crt");
    let own_file =
        planned.api_server_flag("client-ca-file").filter(|path| usual != std::path::Path::new(path));
    let new = match own_file {
        Some(_) => bundle(planned.api_server_file("client-ca-file").as_ref().map(|(_, pem)| &pem[..])),
        None => bundle(disk.read(&usual).or_else(|| legacy.published_ca()).as_deref()),
    };
    let old = bundle(legacy.entry(AUTHENTICATION, "client-ca-file").map(str::as_bytes));
    let Some((old, new)) = old.zip(new) else { return };
    findings.judges([WarningName::ClientCa]);
    let is_lost = |ca: &&Certificate| {
        ca.is_valid_at(std::time::SystemTime::now()) && new.iter().all(|it| it.public_key != ca.public_key)
    };
    let lost: Vec<_> = old.iter().filter(is_lost).map(|ca| format!("{:?}", ca.subject)).collect();
    if !lost.is_empty() {
        let warning = format!(
            "the cluster has accepted client certificates from {}, and the new API server will not; \
             if they are in use, carry its --client-ca-file over",
            text::list(lost)
        );
        // The published CAs include those of earlier days, so only a file that is in use now proves a loss.
        let is_in_use =
            legacy.api_server_flag("client-ca-file").iter().all(|path| !path.ends_with("/ca.crt"));
        let is_dropped = own_file.is_none() && matches!(disk, NewDisk::Here);
        match is_in_use && is_dropped && !legacy.api_servers.is_empty() {
            true => findings.refuse(
                Check::HarmfulChange,
                warning,
                "let `etcd-handoff generate template` write the template",
            ),
            false => findings.warn(WarningName::ClientCa, warning),
        }
    }
}
