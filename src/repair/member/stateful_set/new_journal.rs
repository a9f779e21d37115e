//! Finds the member's pod, its claims and the StatefulSet's owner, before anything changes.

use anyhow::Result;
use clients::etcd::View;
use clients::kube::Resource;
use planner::member::Journal;
use planner::member::journal::{Owner, SavedSet};
use planner::member::selection::{self, Pods};
use planner::refusal::Refusal;
use planner::text;
use serde_json::{Value, json};

use super::container::Container;
use super::{Set, owner_address};

/// Kubermatic's API, since 2.20 and before.
const KUBERMATIC: [&str; 2] = ["kubermatic.k8c.io/v1", "kubermatic.k8s.io/v1"];

impl Set<'_> {
    pub(super) async fn journal_for(&self, member: &str, view: &View) -> Result<Journal> {
        let container = self.container()?;
        let has_launcher = self.options.launcher.unwrap_or(container.start.has_launcher());
        if !has_launcher && container.start.setting("config-file").is_some() {
            let fix = "give etcd its initial cluster state as a flag or a variable";
            return Err(self
                .unsupported("reads its settings from a file, which cannot be edited", fix)
                .into());
        }
        let pods = Pods { set: &self.to_string(), names: &self.pod_names(), has_launcher };
        let (mut journal, pod) = selection::in_set(view, member, &pods)?;
        let claims: Vec<_> = self.data_volumes(&container)?.iter().map(|it| format!("{it}-{pod}")).collect();
        journal.stateful_set = Some(SavedSet {
            old_claims: self.claim_uids(&claims).await?,
            claims,
            pod,
            container: container.name,
            has_launcher,
            owner: if has_launcher { None } else { self.owner().await? },
            update_strategy: self.original["spec"]["updateStrategy"].clone(),
            start: json!(container.start),
        });
        Ok(journal)
    }

    /// The claim templates that hold etcd's data. Any other, such as one for backups, is kept.
    fn data_volumes(&self, container: &Container) -> Result<Vec<String>, Refusal> {
        let templates = self.spec.volume_claim_templates.iter().flatten();
        let templates: Vec<_> = templates.filter_map(|claim| claim.metadata.name.clone()).collect();
        let directories =
            Vec::from_iter(["data-dir", "wal-dir"].iter().filter_map(|it| container.start.setting(it)));
        let mut volumes = if !self.options.claim.is_empty() {
            self.options.claim.clone()
        } else if !directories.is_empty() && directories.iter().all(|directory| directory.starts_with('/')) {
            directories.iter().map(|directory| container.mount_of(directory).unwrap_or_default().0).collect()
        } else {
            templates.iter().filter(|_| templates.len() == 1).cloned().collect()
        };
        volumes.dedup();
        if volumes.is_empty() || !volumes.iter().all(|volume| templates.contains(volume)) {
            let observed = format!(
                "is not seen to keep its data on a claim template (there are: {})",
                text::list(&templates)
            );
            return Err(self.unsupported(&observed, "if it does, name that template with --claim"));
        }
        Ok(volumes)
    }

    /// Kubermatic keeps a cluster's control plane in the namespace cluster-NAME.
    async fn owner(&self) -> Result<Option<Owner>> {
        let referenced =
            self.metadata.owner_references.iter().flatten().find(|owner| owner.kind == "Cluster");
        let name = referenced.map(|owner| owner.name.as_str()).or(self.namespace.strip_prefix("cluster-"));
        let Some(name) = name else { return Ok(None) };
        for api_version in KUBERMATIC {
            // Discovery is open to all, while a group that is not there would give a 403.
            if self.client.get(&Resource::path(&format!("/apis/{api_version}"))).await?.is_none() {
                continue;
            }
            let owner = Owner { api_version: api_version.into(), name: name.into(), pause: Value::Null };
            if let Some(cluster) = self.client.get(&owner_address(&owner)).await? {
                return Ok(Some(Owner { pause: cluster["spec"]["pause"].clone(), ..owner }));
            }
        }
        Ok(None)
    }
}
