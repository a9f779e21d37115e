//! The steps that edit the StatefulSet and its owner, or delete the member's pod and claims.

use anyhow::{Context, Result};
use planner::member::journal::SavedSet;
use planner::member::{Journal, SetStep};
use serde_json::{Value, json};

use super::container::{Container, Start};
use super::{Set, owner_address, saved};
use crate::repair::member::host::Host;

impl Set<'_> {
    pub(super) async fn take_step(&self, step: SetStep, journal: &mut Journal) -> Result<()> {
        let saved = saved(journal)?.clone();
        match step {
            SetStep::PauseOwner | SetStep::ResumeOwner => {
                let owner = saved.owner.context("the journal names no owner")?;
                let pause = if step == SetStep::PauseOwner { &Value::Bool(true) } else { &owner.pause };
                self.client.patch(&owner_address(&owner), &json!({"spec": {"pause": pause}})).await.map(drop)
            }
            SetStep::HoldUpdates => self.patch(json!({"spec": {"updateStrategy": on_delete()}})).await,
            SetStep::ResumeUpdates => {
                self.patch(json!({"spec": {"updateStrategy": saved.update_strategy}})).await
            }
            SetStep::EditTemplate => self.set_start(&saved, |start| json!(start.joining())).await,
            SetStep::RestoreTemplate => self.set_start(&saved, |_| saved.start.clone()).await,
            SetStep::CondemnClaims => {
                let old_claims = self.claim_uids(&saved.claims).await?;
                let mut updated = journal.clone();
                updated.stateful_set = Some(SavedSet { old_claims, ..saved });
                self.save(Some(&updated)).await.map(|()| *journal = updated)
            }
            SetStep::DeleteClaims => {
                for (name, claim) in saved.claims.iter().zip(self.claims(&saved.claims).await?) {
                    if let Some(uid) =
                        claim.and_then(|it| it.uid).filter(|uid| saved.old_claims.contains(uid))
                    {
                        self.client
                            .delete(&self.core_object("persistentvolumeclaims", name), Some(&uid))
                            .await?;
                    }
                }
                Ok(())
            }
            SetStep::DeletePod | SetStep::RestartLearner => {
                self.client.delete(&self.core_object("pods", &saved.pod), None).await.map(drop)
            }
        }
    }

    /// The same write sets `OnDelete`, so that nobody can change the strategy back in between.
    async fn set_start(&self, saved: &SavedSet, edit: impl Fn(Start) -> Value) -> Result<()> {
        let mut set = self.current().await?;
        let start = edit(self.container_in(&set, saved)?.start);
        let mut containers = set["spec"]["template"]["spec"]["containers"].take();
        for container in
            containers.as_array_mut().into_iter().flatten().filter(|it| it["name"] == *saved.container)
        {
            start
                .as_object()
                .into_iter()
                .flatten()
                .for_each(|(field, value)| container[field] = value.clone());
        }
        self.patch(json!({
            "metadata": {"resourceVersion": set["metadata"]["resourceVersion"]},
            "spec": {"updateStrategy": on_delete(), "template": {"spec": {"containers": containers}}},
        }))
        .await
    }

    pub(super) fn container_in(&self, set: &Value, saved: &SavedSet) -> Result<Container> {
        let found = Container::find(&set["spec"]["template"], Some(&saved.container))?;
        found.with_context(|| format!("{self} no longer has the container {}", saved.container))
    }
}

fn on_delete() -> Value {
    json!({"type": "OnDelete", "rollingUpdate": null})
}
