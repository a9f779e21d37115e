//! The objects that `kubeadm init` overwrites: records them before and after each machine's run, and undoes the
//! runs.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use clients::kube::{Client, Resource, items};
use planner::handoff::model::{Baseline, ConfigMapContents, Contents, KubeadmRun, Record, Replaced};
use serde_json::{Value, json};

use super::access_rules;
use super::legacy::KUBELET_CONFIG;
use super::objects::{ConfigMap, Objects};

const CONFIG_MAPS: &str = "configmaps/";
/// The controller manager signs cluster-info for whichever tokens exist at the time.
const SIGNATURE: &str = "jws-kubeconfig-";

/// The objects before the handoff and now, with every run of kubeadm in between.
pub struct KubeadmChanges {
    original: Contents,
    runs: Vec<KubeadmRun>,
    now: Contents,
}

/// The changes with which an abort undoes kubeadm's.
pub struct Undo {
    /// The contents to restore, by path. `None` deletes the object.
    pub changes: BTreeMap<String, Option<Value>>,
    pub replaced: Vec<Replaced>,
    /// The paths of the objects that keep someone else's edit.
    pub edited: Vec<String>,
}

/// Whether the end of the last run of kubeadm has yet to be recorded. The first release recorded no runs.
pub fn has_open_run(baseline: Option<&Baseline>) -> bool {
    baseline.is_some_and(|baseline| baseline.kubeadm_runs.last().is_none_or(|run| run.after.is_none()))
}

impl KubeadmChanges {
    pub async fn read(objects: &Objects, record: &Record, baseline: Option<&Baseline>) -> Result<Self> {
        let (mut original, mut now) = match baseline {
            Some(baseline) => (baseline.access_rules.clone(), access_rules::read(objects).await?),
            None => Default::default(),
        };
        for saved in &record.saved.config_maps {
            let entry = |contents| (format!("{CONFIG_MAPS}{}", saved.path()), without_signatures(contents));
            original.extend(saved.contents.clone().map(entry));
            now.extend(objects.get::<ConfigMap>(&saved.path()).await?.map(Into::into).map(entry));
        }
        let mut runs = baseline.map(|baseline| baseline.kubeadm_runs.clone()).unwrap_or_default();
        if runs.is_empty() {
            runs.push(KubeadmRun { before: original.clone(), after: None });
        }
        // kubeadm is told to leave kubelet-config alone, and only --skip-phases on its command line overrules
        // that. So a change there is usually someone else's.
        let path = format!("{CONFIG_MAPS}{KUBELET_CONFIG}");
        let differs = |run: &KubeadmRun| run.after.is_none() && run.before.get(&path) != now.get(&path);
        if runs.iter().any(differs) && !kubeadm_wrote_kubelet_config(&objects.api_servers).await {
            let current = now.get_key_value(&path).map(|(path, object)| (path.clone(), object.clone()));
            runs.iter_mut()
                .filter(|run| run.after.is_none())
                .for_each(|run| run.before.extend(current.clone()));
        }
        Ok(Self { original, runs, now })
    }

    /// The runs, with the last one marked as ended now.
    pub fn ended(mut self) -> Vec<KubeadmRun> {
        if let Some(last) = self.runs.last_mut().filter(|run| run.after.is_none()) {
            last.end(self.now);
        }
        self.runs
    }

    /// The runs, plus one that is about to begin. A run whose end an earlier release did not record stays open.
    pub fn with_another_run(mut self) -> Vec<KubeadmRun> {
        self.runs.push(KubeadmRun { before: self.now, after: None });
        self.runs
    }

    pub fn undo(self) -> Undo {
        let mut replaced = Vec::new();
        let due = self.runs.iter().rev().fold(self.now.clone(), |now, run| run.undo(&now, &mut replaced));
        let changed = self.now.iter().filter(|(path, object)| due.get(*path) != Some(object));
        let paths = self.original.keys().chain(due.keys().filter(|path| !self.original.contains_key(*path)));
        Undo {
            changes: changed.map(|(path, _)| (path.clone(), due.get(path).cloned())).collect(),
            edited: paths.filter(|path| due.get(*path) != self.original.get(*path)).cloned().collect(),
            replaced,
        }
    }
}

impl Undo {
    pub async fn apply(&self, api: &Client) -> Result<()> {
        self.replaced.iter().for_each(|replaced| tracing::info!("{replaced}"));
        for (path, due) in &self.changes {
            let address = match path.strip_prefix(CONFIG_MAPS) {
                Some(path) => config_map_at(path)?,
                None => access_rules::address(path)?,
            };
            match due {
                None => _ = api.delete(&address, None).await?,
                Some(due) if path.starts_with(CONFIG_MAPS) => fill_config_map(api, &address, due).await?,
                Some(due) => _ = api.replace(&address, due).await?,
            }
        }
        Ok(())
    }
}

fn without_signatures(mut contents: ConfigMapContents) -> Value {
    contents.data.retain(|key, _| !key.starts_with(SIGNATURE));
    json!(contents)
}

fn config_map_at(path: &str) -> Result<Resource> {
    let (namespace, name) = path.split_once('/').with_context(|| format!("{path} has no namespace"))?;
    Ok(Resource::new("v1", "configmaps").within(namespace).named(name))
}

async fn fill_config_map(api: &Client, address: &Resource, contents: &Value) -> Result<()> {
    let Some(mut object) = api.get(address).await? else { return Ok(()) };
    object["metadata"]["labels"] = contents["labels"].clone();
    object["metadata"]["annotations"] = contents["annotations"].clone();
    object["data"] = contents["data"].clone();
    api.replace(address, &object).await.map(drop)
}

/// Goes by `managedFields`, in which the API server records who last changed each key.
async fn kubeadm_wrote_kubelet_config(api_servers: &[Client]) -> bool {
    let get = |api: Client| async move { api.get(&config_map_at(KUBELET_CONFIG)?).await };
    let Ok(Some(object)) = super::api::first_answer(api_servers, get).await else { return false };
    items(&object["metadata"]["managedFields"])
        .iter()
        .any(|entry| entry["manager"] == "kubeadm" && entry["fieldsV1"]["f:data"]["f:kubelet"].is_object())
}
