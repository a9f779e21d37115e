//! On a legacy control plane: all that the new side is made from, and the review of it.

use anyhow::Result;
use clients::yaml::{self, Document};
use planner::refusal::Refused;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::new_hosts::Bootstrap;
use crate::capi::legacy::{Carried, ControlPlane};
use crate::capi::secrets::{self, EtcdCa};
use crate::capi::template::documents::{Documents, objects_in};
use crate::capi::template::{self, Choices, source};
use crate::capi::{ApiVersion, ClusterName};
use crate::check::{self, Route};
use crate::handoff::commands::flags::SkipChecks;
use crate::output::report::Report;

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub name: ClusterName,
    pub choices: Choices,
    pub etcd_ca_key: Option<String>,
    pub new_side: NewSide,
}

#[derive(Serialize, Deserialize)]
pub enum NewSide {
    /// With the text of `--from` and of `--class`.
    ClusterApi { from: String, class: Option<String>, namespace: String },
    /// With the fields of `--init-config`.
    OwnHosts { init_config: Value },
}

/// What a request for Cluster API gives.
#[derive(Serialize, Deserialize)]
pub struct Objects {
    pub template: String,
    /// The gate is the first.
    pub secrets: Vec<Value>,
    pub provider_secrets: Vec<Value>,
}

pub async fn check_the_cluster(skip: SkipChecks, report: &Report) -> Result<()> {
    check::run_for(Route::OwnHosts, None, skip, report).await
}

/// Gives [`Objects`], or a [`Bootstrap`]. The review is the report's text.
pub async fn make(request: Request, report: &Report) -> Result<Value> {
    let Request { name, choices, etcd_ca_key, new_side } = request;
    let (node, mut warnings) = (ControlPlane::on_this_node()?, Vec::new());
    let authorities = secrets::authorities(&node, &EtcdCa::with_key(etcd_ca_key.as_deref()))?;
    let (documents, namespace, route) = match &new_side {
        NewSide::ClusterApi { from, class, namespace } => {
            let class = class.as_ref().map(|text| objects_in(text.as_bytes())).transpose()?;
            let all = objects_in(from.as_bytes())?;
            let documents = source::prepared(all, class.as_deref(), name.as_str(), &mut warnings)?;
            (documents, Some(namespace.clone()), Route::ClusterApi)
        }
        NewSide::OwnHosts { .. } => {
            (Documents::skeleton(&name, "Dev", ApiVersion::default())?, None, Route::OwnHosts)
        }
    };
    let options = template::Options::of(name, namespace, choices, route == Route::OwnHosts);
    // The review below has the warnings among these findings too.
    let (documents, findings) = template::build(documents, &options, &mut warnings).await?;
    Refused::unless_empty(findings.refusals)?;
    let (all, provider_secrets) = template::without_secrets(documents, &mut warnings)?;
    warnings.iter().for_each(|warning| report.warn(warning));

    let (documents, carried) = (Documents::of(all.clone(), None)?, Carried::of(&node).await?);
    let made = match &new_side {
        NewSide::OwnHosts { init_config } => {
            serde_json::to_value(Bootstrap::of(&documents, (&node, &carried), authorities, init_config)?)
        }
        NewSide::ClusterApi { .. } => serde_json::to_value(Objects {
            template: yaml::join(&all),
            secrets: secrets::all(
                &options.name,
                authorities,
                carried.all_files(&node)?,
                &options.choices.download,
            ),
            provider_secrets: provider_secrets.into_iter().map(|it: Document| it.value).collect(),
        }),
    };
    check::run_for(route, Some(documents), options.choices.skip, report).await?;
    Ok(made?)
}
