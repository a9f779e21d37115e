//! A worker whose kubelet bypasses the endpoint.

use anyhow::Result;
use clients::yaml;

use super::evidence::next_renewal;
use crate::cluster::Legacy;
use crate::kubelet::KUBECONFIG;
use crate::machine::Machine;

/// How a kubelet reaches the API.
#[derive(Debug, Clone, Copy)]
pub enum Route {
    Endpoint,
    /// The first legacy control plane's own address, which a real kubelet's metrics show.
    VisibleTie,
    /// A name for that address that only the worker resolves, and that every API server's certificate covers.
    HiddenTie,
}

/// Returns once the kubelet has renewed its Lease that way.
pub async fn route_kubelet(legacy: &Legacy, worker: &Machine, route: Route) -> Result<()> {
    let address = legacy.control_planes[0].address();
    let server = match route {
        Route::Endpoint => legacy.endpoint.clone(),
        Route::VisibleTie => format!("{address}:6443"),
        Route::HiddenTie => {
            // In a container this file is a mount, so it cannot be replaced.
            worker.sh(&format!("echo {address} kubernetes >>/etc/hosts")).await?;
            "kubernetes:6443".into()
        }
    };
    let mut config: serde_json::Value = serde_yaml::from_str(&worker.read(KUBECONFIG)?)?;
    config["clusters"][0]["cluster"]["server"] = format!("https://{server}").into();
    worker.write(KUBECONFIG, yaml::to_string(&config))?;
    let api = legacy.api()?;
    if !worker.is_bare() {
        worker.sh("systemctl restart kubelet").await?;
        // A kubelet that has just started may call its Node NotReady for a moment.
        next_renewal(&api, worker.name()).await?;
    }
    next_renewal(&api, worker.name()).await
}
