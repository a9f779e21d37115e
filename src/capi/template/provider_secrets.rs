//! The Secrets in a provider's file. They stay out of the template, which goes into Git.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use clients::files;
use clients::kube::{items, name_of};
use clients::yaml::{self, Document};
use planner::text;
use serde_json::Value;

/// A ClusterResourceSet's ConfigMap holds manifests as text, and may have a Secret among them.
pub fn holds_a_secret(object: &Value) -> bool {
    let is_in = |manifests: &str| match yaml::parse(manifests.as_bytes()) {
        Ok(documents) => documents.iter().any(|document| holds_a_secret(&document.value)),
        Err(_) => manifests.lines().any(|line| line.trim_end() == "kind: Secret"),
    };
    match object["kind"].as_str() {
        Some("Secret" | "SecretList") => true,
        Some("ConfigMap") => {
            object["data"].as_object().into_iter().flatten().filter_map(|(_, it)| it.as_str()).any(is_in)
        }
        _ => items(object).iter().chain(items(&object["items"])).any(holds_a_secret),
    }
}

/// Such as "Secret login, ConfigMap drivers".
pub fn names<'a>(objects: impl IntoIterator<Item = &'a Value>) -> String {
    let name =
        |object: &Value| format!("{} {}", object["kind"].as_str().unwrap_or_default(), name_of(object));
    text::list(objects.into_iter().map(name))
}

pub fn where_to_get(secrets: &[Document], source: &str) -> String {
    format!(
        "the template leaves out the provider's credentials ({}); apply them from {source} outside Git, \
         or add `--provider-secrets provider-secrets.yaml` to get them in a file of their own",
        names(secrets.iter().map(|secret| &secret.value))
    )
}

/// Never overwrites a file with other content, which may be the only copy of some credentials.
pub fn write(secrets: &[Document], path: &Path) -> Result<()> {
    let text = yaml::join(secrets);
    if files::read_if_present(path)?.is_none_or(|present| present != text.as_bytes()) {
        let file = std::fs::File::options().write(true).create_new(true).mode(0o600).open(path);
        file.and_then(|mut file| file.write_all(text.as_bytes()))
            .with_context(|| format!("cannot write the provider's Secrets to {}", path.display()))?;
    }
    tracing::info!("{} holds {}; apply it outside Git", path.display(), text::count(secrets.len(), "Secret"));
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_secret_is_found_in_a_list_and_among_a_config_maps_manifests() {
        let config_map = |manifests: &str| json!({"kind": "ConfigMap", "data": {"a": manifests}});
        for object in [
            json!({"kind": "Secret"}),
            json!({"kind": "SecretList", "items": [{}]}),
            json!({"kind": "List", "items": [{"kind": "Secret"}]}),
            config_map("kind: Namespace\n---\nkind: Secret\nstringData: {a: b}\n"),
            config_map(r#"[{"kind": "Secret"}]"#),
            config_map("kind: Secret\nstringData: {{ unfinished\n"),
        ] {
            assert!(holds_a_secret(&object), "{object}");
        }
        for object in [
            json!({"kind": "ClusterResourceSet", "spec": {"resources": [{"kind": "Secret", "name": "a"}]}}),
            config_map("kind: Role\nrules: [{resources: [secrets]}]\n"),
            config_map("[Global]\nsecret-name = a\n"),
        ] {
            assert!(!holds_a_secret(&object), "{object}");
        }
    }
}
