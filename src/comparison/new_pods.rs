//! The static pods that a new machine will get.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

use anyhow::Result;
use clients::kubeadm::cluster_config::kubernetes_version;
use clients::kubeadm::init_config::InitConfig;
use clients::kubeadm::render::{self, NODE_NAME, Request};
use clients::kubeadm::standard::STATIC_PODS;
use clients::kubeadm::{Component, MANIFESTS, StaticPod, process};
use serde_json::Value;

use super::OtherPod;
use super::identity::{Identity, replace_address};
use super::manifest::Manifest;
use crate::handoff::checks::NewDisk;

pub struct NewPods {
    /// kubeadm's four.
    pub all: Vec<(Component, StaticPod)>,
    pub others: Vec<OtherPod>,
    /// The machine's own, or else one that stands for it.
    pub address: IpAddr,
    pub api_port: u16,
    /// Whether the machine may have patches that `all` lacks.
    pub has_unknown_patches: bool,
    /// Warnings about how `all` may differ from what the machine gets.
    pub doubts: Vec<String>,
}

impl NewPods {
    /// An address that no machine has, in the family of `like`.
    pub fn unused_address(like: Option<IpAddr>) -> IpAddr {
        match like {
            Some(IpAddr::V6(_)) => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0xe7cd).into(),
            _ => Ipv4Addr::new(192, 0, 2, 237).into(),
        }
    }

    pub async fn render(config: &InitConfig, disk: &NewDisk, address: IpAddr) -> Result<Self> {
        let (patches, has_unknown_patches) = disk.patches(&STATIC_PODS.map(Into::into), config);
        let (api_port, inherits_proxies) = (config.api_port(), matches!(disk, NewDisk::Here));
        let request = Request {
            cluster: config.cluster(),
            address,
            port: api_port,
            patches: &patches,
            inherits_proxies,
        };
        let all = render::static_pods(request).await?;

        let (own, mut doubts) = (process::version().await?, Vec::new());
        if let Some(planned) = kubernetes_version(config.cluster()).filter(|it| it.minors_ahead_of(own) != 0)
        {
            doubts.push(format!(
                "the static pods are compared as this node's kubeadm {own} writes them, and that of {planned} may have \
                 other defaults"
            ));
        }
        if let Some(directory) = config.patch_directory().filter(|_| has_unknown_patches) {
            doubts.push(format!(
                "not every patch in {directory} is known here, so only prekubeadm can refuse a change"
            ));
        }
        let others = disk.entries(Path::new(MANIFESTS)).into_iter();
        let others = others.filter_map(|path| OtherPod::of(path.clone(), disk.read(&path))).collect();
        Ok(Self { all, others, address, api_port, has_unknown_patches, doubts })
    }

    pub fn of(&self, component: Component) -> Option<&StaticPod> {
        self.all.iter().find(|(it, _)| *it == component).map(|(_, pod)| pod)
    }

    /// What kubeadm would write on `node`, from the same config.
    pub fn as_if_on(&self, node: &Identity, pod: &StaticPod) -> Manifest {
        as_if_on(node, self.address, pod)
    }
}

/// The manifest of `pod`, which was rendered for `address`, with the address and the name of `node`.
pub fn as_if_on(node: &Identity, address: IpAddr, pod: &StaticPod) -> Manifest {
    fn rename(value: &mut Value, renamed: &impl Fn(&str) -> String) {
        match value {
            Value::String(text) => *text = renamed(text),
            Value::Array(list) => list.iter_mut().for_each(|item| rename(item, renamed)),
            Value::Object(fields) => fields.values_mut().for_each(|field| rename(field, renamed)),
            _ => {}
        }
    }
    let renamed = |text: &str| {
        let text = replace_address(text, address, node.address.unwrap_or(address));
        text.replace(NODE_NAME, node.name.as_deref().unwrap_or(NODE_NAME))
    };
    let mut manifest = Manifest::of(pod);
    manifest.flags.values_mut().flatten().for_each(|value| *value = renamed(value));
    manifest.variables.values_mut().chain([&mut manifest.rest]).for_each(|value| rename(value, &renamed));
    manifest
}
