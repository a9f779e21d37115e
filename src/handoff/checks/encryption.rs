//! Could each side read what the other encrypts? Names prove nothing, so stored values are decrypted.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use clients::etcd::{AnyMember, decrypt, directory};
use clients::kubeadm::encryption::{EncryptionConfig, FLAG, Key};
use clients::kubeadm::{Component, this_node};
use clients::yaml;
use planner::handoff::model::Check;
use planner::text;

use super::disk::{NewDisk, Presence};
use super::findings::Findings;
use super::sample::{self, Sample};
use super::subject::Planned;
use crate::handoff::cluster::legacy::LegacyCluster;

const SECRETS: &str = "secrets";
const CARRY_OVER: &str = "copy the legacy API servers' encryption config to the new machines, mount it with \
    apiServer.extraVolumes, and name it as encryption-provider-config in apiServer.extraArgs; \
    `etcd-handoff generate template` does all three";

/// The new API server's EncryptionConfiguration.
struct Keys(EncryptionConfig);

/// Returns the sample of Secrets, which the credentials check searches for service-account tokens.
pub async fn judge(
    planned: Option<&Planned<'_>>,
    legacy: &LegacyCluster,
    findings: &mut Findings,
) -> Result<Sample> {
    let keys = planned.and_then(|planned| Keys::of(planned, findings));
    let (etcd, prefix) = (AnyMember::only(&legacy.objects.etcd).await?, &legacy.objects.prefix);
    let sample_of = async |resource: &str| {
        let writer = keys.as_ref().and_then(|keys| keys.writer(resource));
        let (plural, group) = resource.split_once('.').unwrap_or((resource, ""));
        sample::of(&etcd, directory::range_of(&etcd, prefix, (group, plural), false).await?, writer).await
    };
    let secrets = sample_of(SECRETS).await?;
    let is_configured = !legacy.api_server_flag(FLAG).is_empty();
    let (is_in_use, in_use) =
        (is_configured || !secrets.encrypted.is_empty(), text::list(secrets.encrypted.keys()));
    if secrets.unread > 0 && is_in_use {
        let warning = format!(
            "{} were not searched for further encryption keys",
            text::count(secrets.unread, "Secret")
        );
        findings.warn(Check::Encryption, warning);
    }

    match (&keys, planned.map(|planned| planned.api_server_flag(FLAG))) {
        (Some(keys), _) => {
            keys.judge(SECRETS, [&secrets; 2], is_configured, findings);
            // A resource that the new config leaves out may be encrypted by the legacy config.
            let present = config_of_this_node();
            let named = [&keys.0].into_iter().chain(&present).flat_map(EncryptionConfig::named_resources);
            for resource in BTreeSet::from_iter(named.chain(["configmaps"]).filter(|it| *it != SECRETS)) {
                keys.judge(resource, [&sample_of(resource).await?, &secrets], is_configured, findings);
            }
        }
        (None, Some(Some(_))) => return Ok(secrets),
        (None, Some(None)) if is_in_use => {
            let observed = format!(
                "the cluster encrypts at rest (keys seen: {in_use}), and the kubeadm config has no {FLAG}"
            );
            findings.refuse(Check::Encryption, observed, CARRY_OVER);
        }
        (None, None) if !secrets.encrypted.is_empty() => findings.warn(
            Check::Encryption,
            format!("Secrets are encrypted with {in_use}; the new machines need the same encryption config"),
        ),
        _ => {}
    }
    findings.judges([Check::Encryption]);
    Ok(secrets)
}

impl Keys {
    /// Reads the file that the new API server's pod will see. `None`, with a finding, if it cannot be read.
    fn of(planned @ Planned { config, disk, .. }: &Planned, findings: &mut Findings) -> Option<Self> {
        let (given, file) = (planned.api_server_flag(FLAG)?, planned.api_server_path(FLAG));
        let is_patched = || disk.may_patch("kube-apiserver", "volumeMounts", config);
        let file = file.or_else(|| is_patched().then(|| given.into()));
        let Some(file) = file else {
            let observed =
                format!("the new API server would not see its {FLAG}, since no volume holds that file");
            findings.refuse(Check::Encryption, observed, CARRY_OVER);
            return None;
        };
        let path = file.display().to_string();
        let parse = |content: Vec<u8>| {
            let document = yaml::parse_mapping(&content).with_context(|| format!("cannot parse {path}"))?;
            EncryptionConfig::new(file.clone(), &document.value)
        };
        match disk.read(&file).map(parse) {
            Some(Ok(config)) => return Some(Self(config)),
            Some(Err(error)) => findings.refuse(Check::Encryption, format!("{error:#}"), CARRY_OVER),
            None if matches!(disk, NewDisk::Here) || disk.presence(&file, config) == Presence::Absent => {
                findings.refuse(
                    Check::Encryption,
                    format!("the new machine has no readable {path}"),
                    CARRY_OVER,
                )
            }
            None => findings
                .warn(Check::Encryption, format!("{path} is not on this node, so its keys were not checked")),
        }
        None
    }

    /// The provider and the name of the key that encrypts `resource`, if any does.
    fn writer(&self, resource: &str) -> Option<(String, String)> {
        self.0.writing_key(resource).map(|key| (key.provider, key.name))
    }

    fn judge(
        &self,
        resource: &str,
        [sample, secrets]: [&Sample; 2],
        is_configured: bool,
        findings: &mut Findings,
    ) {
        let (providers, path) = (self.0.providers_for(resource), self.0.path.display());
        let (noun, objects) = if resource == SECRETS { ("Secret", "Secrets") } else { ("object", resource) };
        let refusals_before = findings.refusals.len();
        for (used, (key, value)) in &sample.encrypted {
            let mut of_its_type =
                providers.iter().filter(|(kind, _)| *kind == used.provider).map(|(_, it)| it);
            let named: Vec<_> =
                of_its_type.clone().flat_map(|it| &it.keys).filter(|it| it.name == used.name).collect();
            let decrypts =
                |entry: &&Key| entry.secret().is_some_and(|secret| decrypt::opens(&secret, key, value));
            if of_its_type.any(|plugin| plugin.name.as_ref() == Some(&used.name)) {
                let warning = format!("only the name of {used} was compared; postkubeadm tries its plugin");
                findings.warn(Check::Encryption, warning);
            } else if named.is_empty() {
                findings.refuse(
                    Check::Encryption,
                    format!("{objects} are encrypted with {used}, which {path} lacks"),
                    CARRY_OVER,
                );
            } else if !named.iter().any(decrypts) {
                let observed = format!(
                    "{path} has a key named {used}, but it does not decrypt {}",
                    String::from_utf8_lossy(key)
                );
                findings.refuse(
                    Check::Encryption,
                    observed,
                    format!("it is another key of the same name: {CARRY_OVER}"),
                );
            }
        }
        if sample.plain > 0 && !providers.is_empty() && providers.iter().all(|(kind, _)| *kind != "identity")
        {
            let observed = format!(
                "{path} cannot read {objects} that are not encrypted, and etcd holds {}",
                text::count(sample.plain, noun)
            );
            findings.refuse(
                Check::Encryption,
                observed,
                "add the provider `identity: {}` at the end of its list",
            );
        }

        let is_unproven = |(provider, name): &(String, String)| !sample.has(provider, name);
        let unproven =
            self.writer(resource).filter(is_unproven).filter(|_| findings.refusals.len() == refusals_before);
        let Some((provider, name)) = unproven else { return };
        if sample.encrypted.is_empty() && !is_configured {
            let observed = format!("{path} would write {objects} that the legacy API servers cannot read");
            findings.refuse(
                Check::Encryption,
                observed,
                "turn encryption on before the handoff, or after it",
            );
        } else if resource == SECRETS || sample.plain + sample.encrypted.len() > 0 {
            findings.refuse(
                Check::Encryption,
                format!("{path} would write {objects} with the {provider} key {name}, and no stored one proves that the legacy API servers have it"),
                format!("if they write with that key, create any one of the {objects} now, and try again; otherwise {CARRY_OVER}"),
            );
        } else if !secrets.has(&provider, &name) {
            let warning = format!(
                "etcd holds no {objects} yet, so nothing proves that the legacy API servers have the {provider} key {name}"
            );
            findings.warn(Check::Encryption, warning);
        }
    }
}

fn config_of_this_node() -> Option<EncryptionConfig> {
    EncryptionConfig::of(&this_node::manifest(Component::KubeApiserver).ok()??).ok()?
}
