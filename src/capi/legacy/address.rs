//! Which program on this control plane holds the endpoint's address, and what a new machine needs to take it over.

use anyhow::Result;
use clients::kubeadm::{Component, MANIFESTS, StaticPod, this_node};
use planner::text;

use crate::capi::allowlist::file::allows_kube_vip;
use crate::capi::node_file::NodeFile;
use crate::handoff::cluster::network_add_ons::NetworkAddOns;
use crate::node;
use crate::virtual_ip::keepalived::{self, Instance};
use crate::virtual_ip::{Holder, kube_vip};

const KUBE_VIP_PATH: &str = "/etc/kubernetes/manifests/kube-vip.yaml";
const USUAL_HAPROXY_CONFIG: &str = "/etc/haproxy/haproxy.cfg";

/// What a new machine needs to hold the address: files, and a command that starts its systemd services.
#[derive(Default)]
pub struct HolderSetup {
    pub files: Vec<NodeFile>,
    pub command: Option<String>,
    /// The manifests on this node that the files replace.
    pub pods: Vec<std::path::PathBuf>,
}

/// The program on this node, or else the DaemonSet, that holds the address of `host`, which lists a name and its
/// addresses.
pub fn holder_of(host: &[String], add_ons: &NetworkAddOns) -> Result<Option<Holder>> {
    let of_kube_vip = kube_vip::on_this_node()?;
    let of_keepalived = node::keepalived::instances()?.iter().map(Instance::holder).collect::<Vec<_>>();
    let direct = of_kube_vip.iter().cloned().chain(of_keepalived).find(|holder| holder.holds(host));
    // The endpoint may be a floating IP that is translated to kube-vip's address.
    let here = direct.or(of_kube_vip.filter(|holder| !holder.addresses.is_empty()));
    Ok(here.or_else(|| Some(add_ons.holder_of(host)?.1.clone())))
}

pub fn of_kube_vip(warnings: &mut Vec<String>) -> Result<HolderSetup> {
    let Some(mut pod) = this_node::manifest(Component::KubeVip)? else { return Ok(HolderSetup::default()) };
    for variable in kube_vip::refer_to_pod_fields(&mut pod.manifest.value) {
        warnings.push(format!("kube-vip's {variable} names this node, so each new machine fills in its own"));
    }
    // Only the node that ran `kubeadm init` has super-admin.conf.
    let manifest = pod.manifest.text().replace("/super-admin.conf", "/admin.conf");
    let file =
        NodeFile { is_public: allows_kube_vip(&pod.manifest), ..NodeFile::private(KUBE_VIP_PATH, manifest) };
    Ok(HolderSetup { files: vec![file], command: None, pods: vec![pod.path] })
}

/// The legacy haproxy lists the legacy API servers, so each new machine gets a config for its own API server.
pub fn of_keepalived(
    (host, port): (&[String], u16),
    api_port: u16,
    warnings: &mut Vec<String>,
) -> Result<HolderSetup> {
    let instances = node::keepalived::instances()?;
    let Some(instance) = instances.iter().find(|it| it.holder().holds(host)) else {
        return Ok(HolderSetup::default());
    };
    let obstacles = [
        (instances.len() > 1, "it has several instances, and holds other addresses too"),
        (
            !instance.holder().identities.is_empty(),
            "it uses unicast, and the new machines' addresses are not known",
        ),
    ];
    if let Some((_, obstacle)) = obstacles.iter().find(|(applies, _)| *applies) {
        warnings.push(format!("keepalived is not carried over: {obstacle}"));
        return Ok(HolderSetup::default());
    }

    let config_path = keepalived::config_path()?.display().to_string();
    // The config holds VRRP's password.
    let config = NodeFile::private(&config_path, instance.config_for_new_machines(port));
    let mut setup = HolderSetup { files: vec![config], ..HolderSetup::default() };
    let mut programs = vec![("keepalived", this_node::manifest(Component::Keepalived)?)];
    if port != api_port {
        let pod = static_pod_named("haproxy")?;
        let path = pod.as_ref().and_then(|pod| keepalived::mounted_file(pod, "haproxy.cfg"));
        let path = path.map_or(USUAL_HAPROXY_CONFIG.into(), |path| path.display().to_string());
        let is_ipv6 = host.iter().any(|it| it.contains(':'));
        setup.files.push(NodeFile::public(&path, haproxy_config(port, api_port, is_ipv6)));
        programs.insert(0, ("haproxy", pod));
    }
    let mut services = Vec::new();
    for (name, pod) in programs {
        let Some(pod) = pod else {
            services.push(name);
            continue;
        };
        setup.files.push(NodeFile::private(&format!("{MANIFESTS}/{name}.yaml"), pod.manifest.text()));
        // The legacy check script is not used, but a pod may mount it.
        let scripts =
            pod.fields.host_volumes().filter_map(|(_, path)| path.to_str()).filter(|it| it.ends_with(".sh"));
        setup.files.extend(scripts.map(|path| NodeFile::public(path, "#!/bin/sh\n")));
        setup.pods.push(pod.path);
    }
    if !services.is_empty() {
        warnings.push(format!("the machine image needs curl, and the services {}", text::list(&services)));
        setup.command = Some(format!("systemctl enable {0} && systemctl restart {0}", services.join(" ")));
    }
    Ok(setup)
}

fn static_pod_named(name: &str) -> Result<Option<StaticPod>> {
    let paths = clients::files::entries(MANIFESTS.as_ref())?;
    Ok(paths.iter().filter_map(|path| StaticPod::load(path).ok()).find(|pod| pod.name() == name))
}

/// The timeouts are the longest that haproxy takes, since shorter ones would cut watches and `kubectl exec`.
fn haproxy_config(port: u16, api_port: u16, is_ipv6: bool) -> String {
    let (any, options) = if is_ipv6 { ("::", " v4v6") } else { ("0.0.0.0", "") };
    format!(
        "defaults\n  mode tcp\n  option tcpka\n  timeout connect 5s\n  timeout client 24d\n  timeout server 24d\n\
         listen api\n  bind {any}:{port}{options}\n  server own 127.0.0.1:{api_port}\n"
    )
}
