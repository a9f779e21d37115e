//! What `check` refuses in a plain kubeadm or a Kubespray cluster, and `migrate` can mend.

use anyhow::{Context, Result, ensure};
use clients::kubeadm::PKI;
use clients::{crash_point, files, yaml};
use planner::handoff::model::Check;
use planner::refusal::{Refusal, Refused};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::legacy::Legacy;
use crate::capi::api_endpoint::ApiEndpoint;
use crate::capi::template::EndpointChoice;
use crate::capi::{self};
use crate::endpoint::{self, settings};
use crate::handoff::checks::opened_files::{CLIENT_CA, JOINED_CA, unusual_client_ca};
use crate::handoff::checks::{Findings, shared_endpoint};
use crate::handoff::cluster::legacy::KUBELET_CONFIG;
use crate::handoff::cluster::workloads::Workloads;
use crate::handoff::cluster::{api, config_map};
use crate::host::Call;
use crate::host::survey::Stored;

#[derive(Serialize, Deserialize)]
pub struct Needs {
    /// What `check` has against the way to the API.
    is_refused: bool,
    /// The `controlPlaneEndpoint`, if that can lead to new machines.
    shared_endpoint: Option<ApiEndpoint>,
    /// The address of an `endpoint set` that has not ended.
    pending_endpoint: Option<ApiEndpoint>,
    /// Where `kubelet-config` has the cluster's CA, if new machines lack that file.
    kubelets_ca: Option<String>,
}

impl Needs {
    pub async fn read() -> Result<Self> {
        let (cluster, mut findings) = (Stored::read().await?.cluster, Findings::default());
        shared_endpoint::judge_the_cluster(&cluster, &Workloads::read(&cluster).await?, false, &mut findings)
            .await;
        let mut shared =
            cluster.config["controlPlaneEndpoint"].as_str().and_then(|it| it.parse::<ApiEndpoint>().ok());
        if let Some(ApiEndpoint { host, .. }) = &shared
            && shared_endpoint::bound_to_a_node(host, &cluster).await.is_some()
        {
            shared = None;
        }
        let is_the_same =
            |path: &&str| files::read(path.as_ref()).ok() == files::read(JOINED_CA.as_ref()).ok();
        let kubelet = cluster.document(KUBELET_CONFIG, "kubelet");
        Ok(Self {
            is_refused: !findings.refusals.is_empty(),
            shared_endpoint: shared,
            pending_endpoint: settings::pending(&cluster.objects).await?,
            kubelets_ca: unusual_client_ca(&kubelet).filter(is_the_same).map(Into::into),
        })
    }
}

pub async fn correct_the_kubelets_ca() -> Result<()> {
    let cluster = Stored::read().await?.cluster;
    let api = api::first_ready_at(&cluster.api_addresses, PKI.as_ref(), settings::API_TIMEOUT).await?;
    let address = config_map::collection().named("kubelet-config");
    let mut object = api.get(&address).await?.context("kubelet-config is gone")?;
    let mut settings =
        yaml::parse_mapping(object["data"]["kubelet"].as_str().unwrap_or_default().as_bytes())?;
    *settings.value.pointer_mut(CLIENT_CA).context("kubelet-config has changed")? = json!(JOINED_CA);
    object["data"]["kubelet"] = json!(settings.text());
    api.replace(&address, &object).await.map(drop)
}

impl Legacy<'_, '_> {
    /// Returns `false` if a dry run has to end here, since the cluster cannot be planned for as it is.
    pub async fn prepare(&self) -> Result<bool> {
        let needs: Needs = self.first.ask(&Call::Preparation).await?;
        let endpoint = self.endpoint_to_set(&needs).await?;
        if endpoint.is_none() && needs.kubelets_ca.is_none() {
            return Ok(true);
        }
        self.require_nothing_else_refused(&needs).await?;

        let mut steps = endpoint.as_ref().map(endpoint::Plan::steps).unwrap_or_default();
        steps.extend(needs.kubelets_ca.iter().map(|path| {
            format!("Change clientCAFile in the ConfigMap {KUBELET_CONFIG} from {path} to {JOINED_CA}, the same file.")
        }));
        if !self.options.consent.approve("First, the cluster must be prepared", &steps, self.report)? {
            self.report.say("The move itself can be planned only after that.");
            return Ok(false);
        }
        if let Some(plan) = endpoint {
            plan.carry_out().await?;
        }
        if needs.kubelets_ca.is_some() {
            self.first.ask::<()>(&Call::CorrectTheKubeletsCa).await?;
        }
        crash_point::after("prepare");
        Ok(true)
    }

    async fn endpoint_to_set(&self, needs: &Needs) -> Result<Option<endpoint::Plan<'_>>> {
        let choices = &self.options.choices;
        let given = match &choices.endpoint {
            Some(EndpointChoice::Given(endpoint)) => Some(endpoint),
            _ => None,
        };
        let is_refused = needs.is_refused && !choices.skip.waivers().has(Check::SharedEndpoint);
        let is_due = is_refused || needs.pending_endpoint.is_some();
        let chosen = needs.shared_endpoint.as_ref().filter(|_| needs.pending_endpoint.is_none());
        let plan = async |endpoint: &ApiEndpoint| {
            endpoint::Plan::make(self.hosts, &self.survey, Some(endpoint.clone())).await
        };
        match chosen.or(given.filter(|_| needs.shared_endpoint.is_none())).or(needs.pending_endpoint.as_ref())
        {
            Some(endpoint) if is_due => plan(endpoint).await.map(Some),
            _ if needs.shared_endpoint.is_some() => Ok(None),
            // Without workers, the move also works with an endpoint that only the new side will serve.
            Some(endpoint) => match plan(endpoint).await {
                Err(error) if Refused::is_only(&error, Check::Endpoint) && !self.options.to.is_empty() => {
                    Err(error)
                }
                Err(error) if Refused::is_only(&error, Check::Endpoint) => Ok(None),
                plan => plan.map(Some),
            },
            None => {
                let (observed, fix) = (
                    "the cluster has no endpoint that could lead to new control planes",
                    "put a load balancer or virtual IP in front of the API servers, and add --endpoint HOST:PORT",
                );
                let may_be_the_providers = !is_refused && self.options.to.is_empty();
                ensure!(
                    may_be_the_providers,
                    Refused(vec![Refusal::new(capi::Reason::NoSharedEndpoint, observed, fix)])
                );
                Ok(None)
            }
        }
    }

    /// Nothing is changed in a cluster that could not be moved anyway.
    async fn require_nothing_else_refused(&self, needs: &Needs) -> Result<()> {
        let Err(error) = self.first.ask::<()>(&Call::Check(self.options.choices.skip.clone())).await else {
            return Ok(());
        };
        let is_mended = |it: &Refusal| {
            let is_the_ca = needs.kubelets_ca.as_ref().is_some_and(|path| it.observed.contains(path));
            it.is(Check::SharedEndpoint) || (it.is(Check::MissingFile) && is_the_ca)
        };
        let Refused(mut refusals) = error.downcast()?;
        refusals.retain(|refusal| !is_mended(refusal));
        Ok(Refused::unless_empty(refusals)?)
    }
}
