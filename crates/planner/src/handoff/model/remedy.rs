//! Commands for `fix:` lines. A value that is known is filled in; any other stands in `<>`, and says what it is.

use crate::etcd::{MemberId, MemberView};
use crate::text;

/// Only the management cluster knows the Cluster's name and namespace.
pub const OPEN_GATE: &str = "etcd-handoff open-gate <your Cluster>";

pub const THEN_FINISH: &str = "then run `etcd-handoff finish`";

pub fn remove_member(candidates: impl IntoIterator<Item = MemberId>) -> String {
    let commands = candidates.into_iter().map(|id| format!("`etcdctl member remove {id}`"));
    let commands = Some(text::joined(commands, " or ")).filter(|commands| !commands.is_empty());
    commands.unwrap_or("`etcdctl member remove <its ID>`".into())
}

pub fn remove_ailing<'a>(members: impl IntoIterator<Item = &'a MemberView>) -> String {
    remove_member(members.into_iter().filter(|it| it.ailment().is_some()).map(|it| it.member.id))
}

pub fn abort_machine(name: Option<&str>) -> String {
    format!("`etcd-handoff abort --machine {}`", name.unwrap_or("<its name>"))
}
