//! Do kube-vip's and keepalived's settings name this machine's interface, and no other node's name or address?

use anyhow::Result;
use clients::network;
use planner::handoff::model::Check::EndpointHolder;
use planner::handoff::model::NewNode;
use planner::text;

use super::findings::Findings;
use crate::node;
use crate::virtual_ip::{Program, keepalived, kube_vip};

pub fn judge(machine: &NewNode, findings: &mut Findings) -> Result<()> {
    findings.judges([EndpointHolder]);
    let of_kube_vip = kube_vip::on_this_node()?;
    let of_keepalived = keepalived::on_this_node()?;
    let interfaces: Vec<_> = nix::ifaddrs::getifaddrs()?.map(|it| it.interface_name).collect();
    let own: Vec<_> =
        network::local_addresses().iter().map(ToString::to_string).chain([machine.name.clone()]).collect();
    for holder in of_kube_vip.into_iter().chain(of_keepalived.iter().map(keepalived::Instance::holder)) {
        // A command of the template may rename an interface for keepalived later.
        let is_in_use = holder.program == Program::KubeVip || node::keepalived::is_in_service()?;
        if let Some(interface) = holder.interface.as_ref().filter(|it| is_in_use && !interfaces.contains(it))
        {
            let others: std::collections::BTreeSet<_> = interfaces.iter().filter(|it| *it != "lo").collect();
            let observed = format!(
                "{holder} uses the interface {interface}, and this machine has {}",
                text::list(others)
            );
            findings.refuse(
                EndpointHolder,
                observed,
                "name the new machines' interface in the template's file",
            );
        }
        let host_name = network::host_name()?;
        let is_anothers = |(_, value): &&(String, String)| !own.contains(value) && *value != host_name;
        if let Some((name, value)) =
            holder.identities.iter().find(is_anothers).filter(|_| holder.program == Program::KubeVip)
        {
            let observed = format!(
                "{holder} has {name} {value}, which is another node's, so two would hold the address"
            );
            findings.refuse(
                EndpointHolder,
                observed,
                "take it from the pod's fields, as `etcd-handoff generate template` does",
            );
        }
    }
    Ok(())
}
