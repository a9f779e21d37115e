//! The table of etcd's members.

use serde_json::json;

use crate::etcd::{MemberView, View};
use crate::handoff::model::record::Record;
use crate::report::Report;
use crate::text;

pub fn show(view: &View, record: Option<&Record>, report: &Report) {
    let leader = view.leader().map(|leader| leader.member);
    let mut rows = vec![
        ["MEMBER", "ID", "ROLE", "SIDE", "VERSION", "SIZE", "LAG", "PEER URLS"].map(String::from).to_vec(),
    ];
    let mut entries = Vec::new();
    for MemberView { member, status } in &view.members {
        let role = match (member.is_learner, Some(member.id) == leader) {
            (true, _) => "learner",
            (false, true) => "leader",
            (false, false) => "voter",
        };
        let side = record.map(|record| if record.legacy.has_member(member.id) { "legacy" } else { "new" });
        let (status, lag, or_dash) =
            (status.as_ref(), view.lag(member.id), |cell: Option<String>| cell.unwrap_or("-".into()));
        rows.push(vec![
            or_dash(Some(member.name.clone()).filter(|name| !name.is_empty())),
            member.id.to_string(),
            role.into(),
            or_dash(side.map(Into::into)),
            or_dash(status.ok().map(|status| status.version.to_string())),
            or_dash(status.ok().map(|status| text::bytes(status.db_bytes))),
            or_dash(lag.map(|lag| lag.to_string())),
            member.peer_urls.join(","),
        ]);
        entries.push(json!({
            "id": member.id, "name": member.name, "role": role, "side": side, "peerUrls": member.peer_urls,
            "clientUrls": member.client_urls, "healthy": status.is_ok_and(|status| status.leader.is_some()),
            "version": status.ok().map(|status| status.version), "dbBytes": status.ok().map(|status| status.db_bytes),
            "lag": lag, "error": status.err(),
        }));
    }
    report.say(format_args!("etcd cluster {}\n{}", view.cluster, text::table(&rows)));
    view.members.iter().filter_map(MemberView::ailment).for_each(|ailment| report.say(ailment));
    report.set("clusterId", view.cluster);
    report.set("members", entries);
}
