//! How the planned control planes' Nodes will differ from the legacy ones, in taints and labels.

use std::collections::{BTreeMap, BTreeSet};

use super::registration::{NO_BALANCER_LABEL, Origin, Registration, Route};
use super::survey::Outcome;
use crate::text;

const MOST_LABELS: usize = 10;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Difference {
    pub setting: String,
    pub from: Option<String>,
    pub to: Option<String>,
    pub note: String,
}

impl Outcome {
    pub fn differences(&self, planned: &Registration) -> Vec<Difference> {
        let mut all = self.of_taints(planned);
        all.extend(self.of_labels(planned));
        if self.control_planes.iter().any(|node| node.label(NO_BALANCER_LABEL).is_none()) {
            all.push(Difference {
                setting: format!("the control planes' label {NO_BALANCER_LABEL}"),
                from: None,
                to: Some("set".into()),
                note: "kubeadm always sets it, and a LoadBalancer Service then avoids the Node; if one needs the \
                       control planes, remove the label from each new Node"
                    .into(),
            });
        }
        all
    }

    fn of_taints(&self, planned: &Registration) -> Vec<Difference> {
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for node in &self.control_planes {
            alike.entry(Registration::of(node).lasting_taints()).or_default().push(node.name());
        }
        let (are_alike, to) = (alike.len() == 1, planned.lasting_taints());
        let difference = |(from, nodes): (BTreeSet<String>, Vec<&str>)| Difference {
            setting: match are_alike {
                true => "the control planes' list of taints".into(),
                false => format!("the list of taints of {}", text::list(nodes)),
            },
            note: match to.is_subset(&from) {
                true => "more pods can then run on the control planes".into(),
                false => "a pod without a toleration can then not run on the control planes".into(),
            },
            from: Some(text::list(from)),
            to: Some(text::list(&to)),
        };
        alike.into_iter().filter(|(from, _)| *from != to).map(difference).collect()
    }

    fn of_labels(&self, planned: &Registration) -> Vec<Difference> {
        let legacy =
            BTreeSet::from_iter(self.control_planes.iter().flat_map(|it| Origin::Operator.labels(it)));
        let written = |key: &String, value: &String| format!("{key}={value}");
        let (mut all, mut unselected) = (Vec::new(), Vec::new());
        for (key, value) in legacy.iter().filter(|(key, value)| planned.labels.get(key) != Some(value)) {
            let Some(workload) = self.selected.get(key) else {
                unselected.push(written(key, value));
                continue;
            };
            let obstacle = match Route::of(key) {
                _ if self.shared.labels.contains_key(key) => "`generate template` carries it over",
                None => "only an administrator may set it, so label each new Node yourself",
                _ if self.control_planes.iter().all(|node| node.label(key) == Some(value)) => {
                    "a local volume finds its host by it, so no other Node may have it"
                }
                _ => "not every control plane has it, so give it to a Node of your choice",
            };
            all.push(Difference {
                setting: format!("the control planes' label {key}"),
                from: Some(written(key, value)),
                to: planned.labels.get(key).map(|value| written(key, value)),
                note: format!("{workload} selects it; {obstacle}"),
            });
        }
        let is_new =
            |(key, _): &(&String, &String)| self.control_planes.iter().all(|it| it.label(key).is_none());
        let added =
            Vec::from_iter(planned.labels.iter().filter(is_new).map(|(key, value)| written(key, value)));
        let shown =
            |labels: Vec<String>| (!labels.is_empty()).then(|| text::first(labels, MOST_LABELS, ", "));
        let (from, to) = (shown(unselected), shown(added));
        if from.is_some() || to.is_some() {
            let note =
                if from.is_some() { "no workload selects the legacy ones" } else { "the template adds them" };
            all.push(Difference {
                setting: "the rest of the control planes' labels".into(),
                from,
                to,
                note: note.into(),
            });
        }
        all
    }
}
