//! Works out the member's pod, its volume and the StatefulSet's owner, before anything changes.

use anyhow::Result;
use serde_json::Value;

use super::{StatefulSet, owner_address};
use crate::etcd::{Endpoint, Member, View};
use crate::kube::{Resource, items};
use crate::refusal::Refusal;
use crate::repair::member::ReplaceReason;
use crate::repair::member::journal::{Journal, Owner, SavedSet, Seat};
use crate::repair::member::plan::checks;
use crate::{kube, text};

/// Kubermatic's API, since 2.20 and before.
const KUBERMATIC: [&str; 2] = ["kubermatic.k8c.io/v1", "kubermatic.k8s.io/v1"];
/// The field managers of Argo CD and Flux, which set no owner reference.
const GITOPS_MANAGERS: [&str; 3] = ["argocd-controller", "kustomize-controller", "helm-controller"];

impl StatefulSet {
    pub async fn draft(&self, wanted: &str, view: &View) -> Result<Journal> {
        let container = self.container()?;
        let has_launcher = self.has_launcher();
        if !has_launcher && container.setting("config-file").is_some() {
            let fix = "give etcd its initial cluster state as a flag or a variable";
            return Err(self
                .unsupported("reads its settings from a file, which cannot be edited", fix)
                .into());
        }
        let (old, pod, seat) = self.place(wanted, view)?;
        let claims: Vec<_> = self.data_volumes()?.iter().map(|volume| format!("{volume}-{pod}")).collect();
        let saved = SavedSet {
            old_claims: self.claim_uids(&claims).await?,
            claims,
            pod,
            container: container.name().into(),
            has_launcher,
            owner: if has_launcher { None } else { self.owner().await? },
            update_strategy: self.found["spec"]["updateStrategy"].clone(),
            start: container.start(),
        };
        let mut journal = Journal::new(view, old.map(|member| member.id), seat);
        journal.stateful_set = Some(saved);
        Ok(journal)
    }

    fn place<'a>(&self, wanted: &str, view: &'a View) -> Result<(Option<&'a Member>, String, Seat), Refusal> {
        let members = || view.members.iter().map(|view| &view.member);
        let in_that_pod = || members().find(|member| self.pod_of(member).as_deref() == Some(wanted));
        if let Some(member) = checks::select(view, wanted)?.or_else(in_that_pod) {
            let Some(pod) = self.pod_of(member) else {
                let observed = format!(
                    "{} is none of the pods {}",
                    checks::located(member),
                    text::list(self.pod_names())
                );
                return Err(Refusal::new(
                    ReplaceReason::WrongPlace,
                    observed,
                    "name the StatefulSet in which it runs",
                ));
            };
            if member
                .peer_urls
                .iter()
                .any(|url| url.parse::<Endpoint>().is_ok_and(|url| url.address().is_some()))
                && !self.has_launcher()
            {
                let observed = format!(
                    "has the peer URL {}, whose address a new pod would not keep",
                    text::list(&member.peer_urls)
                );
                return Err(
                    self.unsupported(&observed, "give the members peer URLs with their pods' DNS names")
                );
            }
            let name = if member.has_started() { member.name.clone() } else { pod.clone() };
            return Ok((Some(member), pod, Seat { name, peer_urls: member.peer_urls.clone() }));
        }
        // The member was removed by hand. Its URLs were like its neighbour's.
        let like_a_neighbour = members().find_map(|member| {
            let host = format!("//{}.", self.pod_of(member)?);
            let urls = member
                .peer_urls
                .iter()
                .map(|url| url.contains(&host).then(|| url.replacen(&host, &format!("//{wanted}."), 1)));
            urls.collect::<Option<Vec<_>>>()
        });
        match like_a_neighbour.filter(|_| self.pod_names().iter().any(|pod| pod == wanted)) {
            Some(peer_urls) => Ok((None, wanted.into(), Seat { name: wanted.into(), peer_urls })),
            None => Err(checks::unknown_member(view, wanted)),
        }
    }

    fn has_launcher(&self) -> bool {
        self.options.launcher.unwrap_or(self.container().is_ok_and(|container| container.has_launcher()))
    }

    /// By its peer URL, which a member has even before its first start, else by its name.
    fn pod_of(&self, member: &Member) -> Option<String> {
        let hosts = member.peer_urls.iter().filter_map(|url| Some(url.parse::<Endpoint>().ok()?.host()));
        let labels = hosts.filter_map(|host| host.split('.').next().map(str::to_owned));
        let pods = self.pod_names();
        labels.chain([member.name.clone()]).find(|name| pods.contains(name))
    }

    /// The claim templates that hold etcd's data. Any other, such as one for backups, is kept.
    fn data_volumes(&self) -> Result<Vec<String>, Refusal> {
        let container = self.container()?;
        let templates: Vec<_> =
            items(&self.found["spec"]["volumeClaimTemplates"]).iter().map(kube::name_of).collect();
        let directories: Vec<_> =
            ["data-dir", "wal-dir"].into_iter().filter_map(|flag| container.setting(flag)).collect();
        let mut volumes: Vec<&str> = if !self.options.claims.is_empty() {
            self.options.claims.iter().map(String::as_str).collect()
        } else if !directories.is_empty() && directories.iter().all(|directory| directory.starts_with('/')) {
            directories
                .iter()
                .map(|directory| container.mount_of(directory).map_or("", |(volume, _)| volume))
                .collect()
        } else {
            templates.iter().copied().filter(|_| templates.len() == 1).collect()
        };
        volumes.dedup();
        if volumes.is_empty() || !volumes.iter().all(|volume| templates.contains(volume)) {
            let observed = format!(
                "is not seen to keep its data on a claim template (there are: {})",
                text::list(&templates)
            );
            return Err(self.unsupported(&observed, "if it does, name that template with --claim"));
        }
        Ok(volumes.into_iter().map(Into::into).collect())
    }

    /// Kubermatic keeps a cluster's control plane in the namespace cluster-NAME.
    async fn owner(&self) -> Result<Option<Owner>> {
        let referenced = self.owner_references().iter().find(|owner| owner["kind"] == "Cluster");
        let name = referenced
            .and_then(|owner| owner["name"].as_str())
            .or(self.options.namespace.strip_prefix("cluster-"));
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

    pub fn unknown_owner(&self, journal: &Journal) -> Option<Refusal> {
        let saved = journal.stateful_set.as_ref().filter(|saved| !saved.has_launcher)?;
        let controller = other_controller(&self.found["metadata"], saved.owner.is_some())?;
        Some(Refusal::new(
            ReplaceReason::UnknownOwner,
            format!(
                "{controller} controls the StatefulSet, and might undo its edits while {} is down",
                saved.pod
            ),
            "pause that controller yourself, and add --skip-check unknown-owner",
        ))
    }

    fn owner_references(&self) -> &[Value] {
        items(&self.found["metadata"]["ownerReferences"])
    }
}

/// Whatever reconciles the StatefulSet, and is not paused by the replacement.
fn other_controller(metadata: &Value, owner_is_paused: bool) -> Option<String> {
    let owner = items(&metadata["ownerReferences"]).iter().find(|owner| owner["controller"] == true);
    if let Some(owner) = owner.filter(|_| !owner_is_paused) {
        let [kind, name] = ["kind", "name"].map(|field| owner[field].as_str().unwrap_or_default());
        return Some(format!("the {kind} {name}"));
    }
    let mut managers = items(&metadata["managedFields"]).iter().filter_map(|entry| entry["manager"].as_str());
    managers.find(|manager| GITOPS_MANAGERS.contains(manager)).map(Into::into)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_owner_that_is_not_paused_or_a_gitops_tool_would_undo_the_edits() {
        let owned = json!({"ownerReferences": [{"kind": "Etcd", "name": "a", "controller": true}]});
        assert_eq!(other_controller(&owned, false).as_deref(), Some("the Etcd a"));
        assert_eq!(other_controller(&owned, true), None);
        let applied_by = |manager| json!({"managedFields": [{"manager": "kube-controller-manager"}, {"manager": manager}]});
        assert_eq!(
            other_controller(&applied_by("argocd-controller"), true).as_deref(),
            Some("argocd-controller")
        );
        assert_eq!(other_controller(&applied_by("helm"), false), None);
    }
}
