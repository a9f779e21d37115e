//! A template's ClusterResourceSets and HelmChartProxies: what each installs, and leaving out what the cluster has.

use ::kube::core::{Selector, SelectorExt};
use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use clients::kube::{items, name_of};
use clients::yaml::{self, typed};
use k8s_openapi::api::core::v1::PodSpec;
use planner::add_on::Component;
use planner::gate::cluster_api::{Reference, TemplateOf};
use planner::gate::{Object, Workload};
use planner::text;
use serde_json::Value;

use super::documents::Documents;
use super::metadata::texts;
use super::schema::{self, refers_to};
use super::view::View;
use crate::capi::CLUSTER_NAME_LABEL;

const RESOURCE_SET: &str = "ClusterResourceSet";

/// An add-on that selects the Cluster.
pub struct AddOn {
    pub reference: Reference,
    pub parts: Vec<Part>,
}

/// A chart, or one ConfigMap or Secret of a ClusterResourceSet.
pub struct Part {
    /// `None` for a chart.
    resource: Option<Reference>,
    pub name: String,
    pub components: Vec<Component>,
    /// It is in the file, and has no workload. Such a part serves the others.
    is_auxiliary: bool,
}

pub fn selecting(view: &View) -> impl Iterator<Item = &Object<schema::AddOn>> {
    let mut labels = view.cluster.metadata.labels.clone().unwrap_or_default();
    // Cluster API adds this label.
    labels.insert(CLUSTER_NAME_LABEL.into(), view.cluster.name().into());
    // A selector that cannot be understood may select the Cluster.
    let selects = move |selector| Selector::try_from(selector).map_or(true, |it| it.matches(&labels));
    view.add_ons.iter().filter(move |add_on| add_on.spec.cluster_selector.clone().is_some_and(&selects))
}

impl Documents {
    pub fn add_ons(&self) -> Result<Vec<AddOn>> {
        let add_on = |object: &Object<schema::AddOn>| {
            let (own_name, chart) = (object.name(), &object.spec.chart_name);
            let of_a_chart = || Part {
                resource: None,
                name: format!("the chart {chart}"),
                components: vec![Component::named(&[chart])],
                is_auxiliary: false,
            };
            let parts = match object.kind == RESOURCE_SET {
                true => object.spec.resources.iter().map(|it| self.part(it, own_name)).collect(),
                false => vec![of_a_chart()],
            };
            AddOn {
                reference: Reference {
                    kind: object.kind.clone(),
                    name: own_name.into(),
                    ..Default::default()
                },
                parts,
            }
        };
        Ok(selecting(&self.view()?).map(add_on).collect())
    }

    fn part(&self, resource: &Reference, set: &str) -> Part {
        let files = self.find(resource).map(files_in);
        let mut components = Vec::from_iter(files.iter().flatten().flat_map(|text| components_in_file(text)));
        let is_auxiliary = files.is_some() && components.is_empty();
        if components.iter().all(|it| it.purpose.is_none()) {
            let set = if files.is_none() { set } else { "" };
            components.push(Component::named(&[&resource.name, set]));
        }
        Part { resource: Some(resource.clone()), name: resource.name.clone(), components, is_auxiliary }
    }
}

fn files_in(object: &Value) -> Vec<String> {
    let decoded = |(_, text): (String, String)| match object["kind"] == "Secret" {
        true => String::from_utf8(BASE64_STANDARD.decode(text).ok()?).ok(),
        false => Some(text),
    };
    texts(&object["data"])
        .filter_map(decoded)
        .chain(texts(&object["stringData"]).map(|(_, text)| text))
        .collect()
}

fn components_in_file(text: &str) -> Vec<Component> {
    let Ok(documents) = yaml::parse(text.as_bytes()) else {
        // It may be too large, with its CRDs, or have placeholders.
        let images =
            text.lines().filter_map(|line| line.trim_start_matches([' ', '-']).strip_prefix("image:"));
        return images.map(Component::of_image).chain([Component::named(&[])]).collect();
    };
    documents.iter().flat_map(|document| components_in(&document.value)).collect()
}

fn components_in(manifest: &Value) -> Vec<Component> {
    let kind = manifest["kind"].as_str().unwrap_or_default();
    if !["DaemonSet", "Deployment", "StatefulSet"].contains(&kind) {
        return items(manifest).iter().chain(items(&manifest["items"])).flat_map(components_in).collect();
    }
    vec![match typed::<Object<TemplateOf<PodSpec>>>(manifest) {
        Ok(object) => Component::of(&Workload::of(kind, &object), &object.spec.template.spec),
        Err(_) => Component::named(&[name_of(manifest)]),
    }]
}

impl Part {
    fn doubles(&self, running: &[Component]) -> Option<String> {
        self.components.iter().find_map(|component| component.doubles(running))
    }
}

impl AddOn {
    pub fn title(&self) -> String {
        format!("the {} {}", self.reference.kind, self.reference.name)
    }

    /// Completes "would install ...", if a part of it doubles what the cluster has.
    pub fn doubles(&self, running: &[Component]) -> Option<String> {
        let has_no_other = self.parts.iter().all(|part| part.is_auxiliary);
        let active = self.parts.iter().filter(|part| has_no_other || !part.is_auxiliary);
        let mut all = Vec::from_iter(active.filter_map(|part| part.doubles(running)));
        all.dedup();
        (!all.is_empty()).then(|| all.join(", and "))
    }
}

pub fn components(add_ons: &[AddOn]) -> Vec<Component> {
    add_ons.iter().flat_map(|it| &it.parts).flat_map(|it| &it.components).cloned().collect()
}

/// Leaves out each add-on that doubles what runs. A ClusterResourceSet that also installs something else keeps that.
pub fn leave_out_doubles(
    documents: &mut Documents,
    running: &[Component],
    warnings: &mut Vec<String>,
) -> Result<()> {
    let mut unwanted = Vec::new();
    for add_on in documents.add_ons()? {
        let Some(double) = add_on.doubles(running) else { continue };
        let (mut going, staying): (Vec<_>, Vec<_>) =
            add_on.parts.iter().partition(|it| it.doubles(running).is_some());
        let mut left_out = format!("{} of {}", text::list(going.iter().map(|it| &it.name)), add_on.title());
        if staying.iter().all(|part| part.is_auxiliary) {
            going.extend(staying);
            left_out = add_on.title();
            documents.remove(&add_on.reference);
        }
        let resources = Vec::from_iter(going.iter().filter_map(|part| part.resource.clone()));
        let set = documents.values().find(|it| refers_to(&add_on.reference, it));
        if let Some(Value::Array(listed)) = set.and_then(|it| it.pointer_mut("/spec/resources")) {
            listed.retain(|entry| {
                !resources.iter().any(|it| entry["kind"] == it.kind && entry["name"] == it.name)
            });
        }
        unwanted.extend(resources);
        let lost = going.iter().flat_map(|it| &it.components).filter(|it| it.doubles(running).is_none());
        let lost = lost.filter_map(|it| it.purpose).next();
        let lost = lost.map(|it| format!("; it also has a {it}, which you must install yourself"));
        warnings.push(format!(
            "left out {left_out}, which would install {double}{}; see that the management cluster has no copy that \
             selects this Cluster",
            lost.unwrap_or_default()
        ));
    }
    let in_use = Vec::from_iter(documents.view()?.add_ons.into_iter().flat_map(|it| it.spec.resources));
    unwanted.retain(|it| !in_use.iter().any(|used| used.kind == it.kind && used.name == it.name));
    unwanted.iter().for_each(|resource| documents.remove(resource));
    Ok(())
}

#[cfg(test)]
mod tests {
    use planner::add_on::Purpose;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_purpose_is_found_in_a_secret_in_a_list_and_in_what_is_no_yaml() {
        let set = json!({"kind": "DaemonSet", "metadata": {"name": "cilium"}});
        let list = json!({"kind": "List", "items": [set]}).to_string();
        for object in [
            json!({"kind": "Secret", "data": {"a": BASE64_STANDARD.encode(&list)}}),
            json!({"kind": "Secret", "stringData": {"a": list}}),
            json!({"kind": "ConfigMap", "data": {"a": "a: {{ open\n  - image: mirror.example/calico/node:v3\n"}}),
        ] {
            let found = components_in_file(&files_in(&object)[0]);
            assert_eq!(found[0].purpose, Some(Purpose::NetworkPlugin), "{object}");
        }
    }
}
