//! What the provider's side of a template means for a move: its network, its Secrets and its limits.

use clients::yaml;
use planner::handoff::model::WarningName;
use planner::text;

use super::Bootstrap;
use crate::capi::provider::{Cloud, Provider};
use crate::capi::template::documents::Documents;
use crate::capi::template::provider_secrets;
use crate::handoff::checks::Findings;

/// The size of three CAs and the service-account keys, as RSA-2048 in cloud-init's format.
const KEY_BYTES: usize = 12_000;
const AWS_LIMIT: usize = 16 << 10;
const HETZNER_CLOUD_LIMIT: usize = 32 << 10;
/// Azure's limit. OpenStack has it too, but counts after base64.
const USUAL_LIMIT: usize = 65_535;

pub fn judge(documents: &Documents, bootstrap: &Bootstrap, findings: &mut Findings) {
    findings.judges([WarningName::ProviderSecrets, WarningName::BootstrapSize]);
    let secrets = Vec::from_iter(documents.objects().filter(|it| provider_secrets::holds_a_secret(it)));
    if !secrets.is_empty() {
        let warning = format!(
            "the template holds credentials ({}); take them out before it goes into Git, as `generate template` does",
            provider_secrets::names(secrets)
        );
        findings.warn(WarningName::ProviderSecrets, warning);
    }
    if let Some(provider) = &bootstrap.view.provider {
        findings.judges([WarningName::ProviderNetwork]);
        for barrier in provider.barriers() {
            let cloud = provider.cloud;
            let warning =
                format!("the {cloud} provider would keep the new machines from the legacy hosts: {barrier}");
            findings.warn(WarningName::ProviderNetwork, warning);
        }
    }
    bootstrap_size(documents, bootstrap, findings);
}

fn bootstrap_size(documents: &Documents, bootstrap: &Bootstrap, findings: &mut Findings) {
    let mut spec = documents.pair().1["spec"]["kubeadmConfigSpec"].as_object().cloned().unwrap_or_default();
    spec.retain(|name, _| name != "files" && name != "joinConfiguration");
    let size_of = |content: &Option<Vec<u8>>| content.as_ref().map_or(0, Vec::len);
    let bytes = KEY_BYTES
        + yaml::to_string(&spec.into()).len()
        + bootstrap.files.contents.values().map(size_of).sum::<usize>();
    let may_be_aws = bootstrap
        .view
        .cloud
        .map_or(documents.find(&documents.infrastructure).is_none(), |cloud| cloud == Cloud::Aws);
    let limit = match bootstrap.view.cloud {
        Some(Cloud::OpenStack) if bytes > USUAL_LIMIT / 4 * 3 => {
            "OpenStack takes 64 kB after base64, which is 48 kB of it"
        }
        Some(Cloud::Hetzner)
            if bytes > HETZNER_CLOUD_LIMIT
                && bootstrap.view.provider.as_ref().is_some_and(Provider::is_hetzner_cloud) =>
        {
            "Hetzner Cloud takes 32 kB"
        }
        _ if bytes > USUAL_LIMIT => {
            "Azure and OpenStack take 64 kB at most, and AWS 16 kB unless it goes through Secrets Manager or S3"
        }
        _ if bytes > AWS_LIMIT && may_be_aws => {
            "AWS takes 16 kB, unless it goes through Secrets Manager or S3, as its provider does by default"
        }
        _ => return,
    };
    let largest = bootstrap.files.contents.iter().max_by_key(|(_, content)| size_of(content));
    let largest = largest.map(|(path, _)| {
        format!("; the largest file is {}, which the machine image could hold", path.display())
    });
    let warning = format!(
        "a machine's bootstrap data has about {}, and {limit}{}",
        text::bytes(bytes as u64),
        largest.unwrap_or_default()
    );
    findings.warn(WarningName::BootstrapSize, warning);
}
