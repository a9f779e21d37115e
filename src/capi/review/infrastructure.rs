//! What the provider's side of a template means for a move: its network, its Secrets and its limits.

use serde_json::Value;

use super::machines::Machines;
use crate::capi::provider::Provider;
use crate::capi::template::documents::Documents;
use crate::capi::template::provider_secrets;
use crate::handoff::checks::Findings;
use crate::handoff::model::reason::Topic;
use crate::{text, yaml};

/// Three CAs and the service-account keys, as RSA-2048 in cloud-init's format.
const KEY_BYTES: usize = 12_000;
const AWS_LIMIT: usize = 16 << 10;
/// Azure's. OpenStack has it too, but counts after base64.
const USUAL_LIMIT: usize = 65_535;

pub fn judge(documents: &Documents, machines: &Machines, findings: &mut Findings) {
    findings.judges([Topic::ProviderSecrets, Topic::BootstrapSize]);
    let secrets = Vec::from_iter(documents.objects().filter(|it| provider_secrets::holds_a_secret(it)));
    if !secrets.is_empty() {
        let warning = format!(
            "the template holds credentials ({}); take them out before it goes into Git, as `generate template` does",
            provider_secrets::names(secrets)
        );
        findings.warn(Topic::ProviderSecrets, warning);
    }
    let provider = Provider::of(documents.infrastructure_reference());
    if let Some((provider, cluster)) = provider.zip(documents.infrastructure()) {
        findings.judges([Topic::ProviderNetwork]);
        for barrier in provider.barriers(cluster, documents.machines().unwrap_or(&Value::Null)) {
            findings.warn(
                Topic::ProviderNetwork,
                format!(
                    "the {provider} provider would keep the new machines from the legacy hosts: {barrier}"
                ),
            );
        }
    }
    bootstrap_size(documents, machines, provider, findings);
}

fn bootstrap_size(
    documents: &Documents,
    machines: &Machines,
    provider: Option<Provider>,
    findings: &mut Findings,
) {
    let mut spec = documents.pair().1["spec"]["kubeadmConfigSpec"].clone();
    spec.as_object_mut()
        .into_iter()
        .for_each(|fields| fields.retain(|name, _| name != "files" && name != "joinConfiguration"));
    let size_of = |content: &Option<Vec<u8>>| content.as_ref().map_or(0, Vec::len);
    let bytes = KEY_BYTES
        + yaml::to_string(&spec).len()
        + machines.files.contents.values().map(size_of).sum::<usize>();
    let is_unknown = provider.is_none() && documents.infrastructure().is_none();
    let limit = match provider {
        Some(Provider::OpenStack) if bytes > USUAL_LIMIT / 4 * 3 => {
            "OpenStack takes 64 kB after base64, which is 48 kB of it"
        }
        _ if bytes > USUAL_LIMIT => {
            "Azure and OpenStack take 64 kB at most, and AWS 16 kB unless it goes through Secrets Manager or S3"
        }
        _ if bytes > AWS_LIMIT && (is_unknown || provider == Some(Provider::Aws)) => {
            "AWS takes 16 kB, unless it goes through Secrets Manager or S3, as its provider does by default"
        }
        _ => return,
    };
    let largest = machines.files.contents.iter().max_by_key(|(_, content)| size_of(content));
    let largest = largest.map(|(path, _)| {
        format!("; the largest file is {}, which the machine image could hold", path.display())
    });
    let warning = format!(
        "a machine's bootstrap data has about {}, and {limit}{}",
        text::bytes(bytes as u64),
        largest.unwrap_or_default()
    );
    findings.warn(Topic::BootstrapSize, warning);
}
