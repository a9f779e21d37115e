//! The table of etcd's members.

use clients::etcd::{MemberView, View};
use planner::handoff::model::{Side, Sides, StoredKeys};
use planner::text;
use serde_json::json;

use crate::output::report::Report;

/// Without a record in `keys`, the members have no side.
pub fn show(view: &View, keys: &StoredKeys, report: &Report) {
    let leader = view.leader().map(|leader| leader.member);
    let mut rows = vec![
        ["MEMBER", "ID", "ROLE", "SIDE", "VERSION", "SIZE", "LAG", "PEER URLS"].map(String::from).to_vec(),
    ];
    let (mut entries, mut ailments) =
        (Vec::new(), Vec::from_iter(view.members.iter().filter_map(MemberView::ailment)));
    for MemberView { member, status } in &view.members {
        let role = match (member.is_learner, Some(member.id) == leader) {
            (true, _) => "learner",
            (false, true) => "leader",
            (false, false) => "voter",
        };
        let side = keys.record.as_ref().map(|record| Sides { record, view }.of(member));
        let is_full = side == Some(Side::New) && keys.full_disks.contains(&member.name);
        ailments.extend(is_full.then(|| format!("{member} has a full disk")));
        let (status, lag, or_dash) =
            (status.as_ref(), view.lag(member.id), |cell: Option<String>| cell.unwrap_or("-".into()));
        rows.push(vec![
            or_dash(Some(member.name.clone()).filter(|name| !name.is_empty())),
            member.id.to_string(),
            role.into(),
            or_dash(side.map(|side| side.to_string())),
            or_dash(status.ok().map(|status| status.version.to_string())),
            or_dash(status.ok().map(|status| text::bytes(status.db_bytes))),
            or_dash(lag.map(|lag| lag.to_string())),
            member.peer_urls.join(","),
        ]);
        entries.push(json!({
            "id": member.id, "name": member.name, "role": role, "side": side, "peerUrls": member.peer_urls,
            "clientUrls": member.client_urls, "healthy": !is_full && status.is_ok_and(|status| status.leader.is_some()),
            "version": status.ok().map(|status| status.version), "dbBytes": status.ok().map(|status| status.db_bytes),
            "lag": lag, "error": status.err().map(String::as_str).or(is_full.then_some("its disk is full")),
        }));
    }
    report.say(format_args!("etcd cluster {}\n{}", view.cluster, text::table(&rows)));
    ailments.iter().for_each(|ailment| report.say(ailment));
    report.set("clusterId", view.cluster);
    report.set("members", entries);
}
