//! A result without a signature. An earlier release may have stored it, or anyone who may write ConfigMaps.

use planner::handoff::model::{HandoffResult, Phase, Record};
use serde_json::Value;

use super::config_map::RESULT;

/// Reads the result without trusting it. `None` if no release could have written it.
pub fn read(config_map: &Value) -> Option<HandoffResult> {
    let is_dated = |it: &HandoffResult| humantime::parse_rfc3339(&it.completed_at).is_ok();
    RESULT.read_unverified(config_map).ok().filter(is_dated)
}

/// Whether the record is that of a complete handoff, with the same machines, members, Nodes and endpoint.
pub fn is_confirmed(claimed: &HandoffResult, record: &Record) -> bool {
    let (legacy, members) = (&record.legacy, claimed.members());
    let machines = members.iter().map(|member| (&member.node_name, member.node_address));
    record.phase == Phase::Complete
        && claimed.cluster_id == record.cluster_id
        && machines.eq(record.group.nodes().map(|node| (&node.name, node.address)))
        && claimed.removed_members == legacy.members
        && claimed.legacy_nodes == legacy.nodes
        && claimed.legacy_endpoint == legacy.endpoint
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_complete_record_confirms_a_result_and_only_its_own() {
        let mut record: Record =
            serde_json::from_str(include_str!("../../../tests/fixtures/format-2/record.json")).unwrap();
        let (group, legacy) = (record.group.clone(), record.legacy.clone());
        let machines = group.places.iter().map(|it| {
            json!({"place": it.number, "nodeName": it.node.name, "nodeAddress": it.node.address, "memberId": "2"})
        });
        let result = json!({
            "format": 2, "clusterId": record.cluster_id, "completedAt": record.started_at, "memberId": "2",
            "nodeName": record.new_node.name, "nodeAddress": record.new_node.address, "snapshots": [],
            "removedMembers": legacy.members, "legacyNodes": legacy.nodes, "legacyEndpoint": legacy.endpoint,
            "machines": Value::from_iter(machines),
        });
        let counts = |result: &Value, record: &Record| {
            let claimed = read(&json!({"data": {"result.json": result.to_string()}}));
            claimed.is_some_and(|claimed| is_confirmed(&claimed, record))
        };
        record.phase = Phase::Removing;
        assert!(!counts(&result, &record));
        record.phase = Phase::Complete;
        assert!(counts(&result, &record));
        for (pointer, value) in [
            ("/format", json!(9)),
            ("/completedAt", json!("run this")),
            ("/clusterId", json!("1")),
            ("/machines", json!([])),
            ("/machines/1/nodeAddress", json!("10.9.9.9")),
            ("/machines/0/nodeName", json!("other")),
            ("/removedMembers", json!([])),
            ("/legacyNodes/0/uid", json!("a-workers")),
            ("/legacyEndpoint", json!("10.9.9.9:6443")),
        ] {
            let mut changed = result.clone();
            *changed.pointer_mut(pointer).unwrap() = value;
            assert!(!counts(&changed, &record), "{pointer}");
        }
    }
}
