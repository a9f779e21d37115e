//! Which volumes must still be detached from a drained Node. Some CSI drivers, such as vSphere's, find the
//! machine through its Node, and so can detach nothing once that is deleted.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::kube::{items, name_of};

/// `attachments` are the cluster's VolumeAttachments. `kept` are the PersistentVolumes of the pods that stay.
pub fn attached(node: &Value, attachments: &[Value], kept: &[&Value]) -> BTreeSet<String> {
    let name_in_status = |volume: &Value| {
        let csi = &volume["spec"]["csi"];
        Some(format!("kubernetes.io/csi/{}^{}", csi["driver"].as_str()?, csi["volumeHandle"].as_str()?))
    };
    let is_kept =
        |name: &str| kept.iter().any(|it| name_of(it) == name || name_in_status(it).as_deref() == Some(name));
    let in_status = items(&node["status"]["volumesAttached"]).iter().filter_map(|it| it["name"].as_str());
    // The status drops a volume when its detachment begins, and the VolumeAttachment when that has ended.
    let in_attachments = attachments
        .iter()
        .filter(|it| it["spec"]["nodeName"] == name_of(node) && it["status"]["attached"] == true)
        .map(|it| it["spec"]["source"]["persistentVolumeName"].as_str().unwrap_or(name_of(it)));
    in_status.chain(in_attachments).filter(|name| !is_kept(name)).map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_this_nodes_volumes_count_and_not_those_of_pods_that_stay() {
        let in_status =
            ["kubernetes.io/csi/disk^1", "kubernetes.io/csi/disk^2"].map(|name| json!({"name": name}));
        let node = json!({"metadata": {"name": "old"}, "status": {"volumesAttached": in_status}});
        let attachments =
            [("old", "logs", true), ("old", "db", true), ("old", "done", false), ("new", "web", true)].map(
                |(node, volume, attached)| {
                    let spec = json!({"nodeName": node, "source": {"persistentVolumeName": volume}});
                    json!({"spec": spec, "status": {"attached": attached}})
                },
            );
        let logs =
            json!({"metadata": {"name": "logs"}, "spec": {"csi": {"driver": "disk", "volumeHandle": "1"}}});
        assert_eq!(
            Vec::from_iter(attached(&node, &attachments, &[&logs])),
            ["db", "kubernetes.io/csi/disk^2"]
        );
    }
}
