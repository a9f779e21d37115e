//! Could the new API server read the cluster's Secrets?

use serde_json::Value;

use super::secrets::SecretSample;
use super::{Findings, Subject};
use crate::etcd::stored::Encryption;
use crate::handoff::cluster::legacy::LegacyCluster;
use crate::handoff::model::reason::Check;
use crate::kube::items;
use crate::{text, yaml};

const FLAG: &str = "encryption-provider-config";

pub fn judge(subject: &Subject, legacy: &LegacyCluster, sample: &SecretSample, findings: &mut Findings) {
    let in_use = text::list(&sample.encryptions);
    let configured = !legacy.api_server_flag(FLAG).is_empty();
    if sample.unread > 0 && (configured || !sample.encryptions.is_empty()) {
        findings.warn(format!(
            "{} were not searched for further encryption keys",
            text::count(sample.unread, "Secret")
        ));
    }
    let Some(config) = subject.planned.as_ref().map(|planned| planned.config) else {
        if !sample.encryptions.is_empty() {
            findings.warn(format!(
                "Secrets are encrypted with {in_use}; the new machines need the same encryption config"
            ));
        }
        return;
    };
    let carry_over = format!(
        "copy the legacy API servers' encryption config to the new machines, mount it with apiServer.extraVolumes, \
         and name it as {FLAG} in apiServer.extraArgs; `etcd-handoff generate template` does all three"
    );
    let Some(path) = config.api_server_arg(FLAG) else {
        if !sample.encryptions.is_empty() || configured {
            let observed = format!(
                "the cluster encrypts at rest (keys seen: {in_use}), and the kubeadm config has no {FLAG}"
            );
            findings.refuse(Check::Encryption, observed, carry_over);
        }
        return;
    };

    let path = config.api_server_file(path);
    let providers = match yaml::load_mapping(&path) {
        Ok(document) => providers_for_secrets(&document.value),
        Err(_) if subject.machine.is_none() && !path.exists() => {
            return findings
                .warn(format!("{} is not on this node, so its keys were not checked", path.display()));
        }
        Err(error) => return findings.refuse(Check::Encryption, format!("{error:#}"), carry_over),
    };
    let missing: Vec<_> = sample
        .encryptions
        .iter()
        .filter(|used| !providers.iter().any(|provider| reads(provider, used)))
        .collect();
    if !missing.is_empty() {
        let observed =
            format!("Secrets are encrypted with {}, which {} lacks", text::list(missing), path.display());
        findings.refuse(Check::Encryption, observed, carry_over);
    }
    let is_identity = |provider: &Value| provider.get("identity").is_some();
    if sample.plain > 0 && !providers.is_empty() && !providers.iter().any(is_identity) {
        let observed = format!(
            "{} not encrypted, and {} cannot read such",
            text::count(sample.plain, "Secret") + " are",
            path.display()
        );
        findings.refuse(
            Check::Encryption,
            observed,
            "add the provider `identity: {}` at the end of its list",
        );
    }
    if sample.encryptions.is_empty()
        && !configured
        && providers.first().is_some_and(|first| !is_identity(first))
    {
        let observed =
            format!("{} would write Secrets that the legacy API servers cannot read", path.display());
        findings.refuse(Check::Encryption, observed, "turn encryption on before the handoff, or after it");
    }
}

fn providers_for_secrets(config: &Value) -> Vec<Value> {
    let covers = |rule: &&Value| {
        items(&rule["resources"]).iter().any(|name| name == "secrets" || name == "*." || name == "*.*")
    };
    items(&config["resources"])
        .iter()
        .filter(covers)
        .flat_map(|rule| items(&rule["providers"]))
        .cloned()
        .collect()
}

fn reads(provider: &Value, used: &Encryption) -> bool {
    let settings = &provider[&used.provider];
    settings["name"] == used.name || items(&settings["keys"]).iter().any(|key| key["name"] == used.name)
}
