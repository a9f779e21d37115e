//! Which member the operator means, and the journal that begins its replacement.

use super::checks::ReplaceReason;
use super::journal::{Identity, Journal};
use crate::etcd::{Endpoint, Member, MemberId, View};
use crate::refusal::Refusal;
use crate::text;

/// A StatefulSet, as far as it decides which pod runs a member.
pub struct Pods<'a> {
    /// `NAMESPACE/NAME`.
    pub set: &'a str,
    pub names: &'a [String],
    pub has_launcher: bool,
}

/// `own` is the identity in this node's manifest.
pub fn on_node(view: &View, wanted: &str, own: &Identity) -> Result<Journal, Refusal> {
    let at_own_url = members(view).find(|member| own.matches(member));
    let old = match select(view, wanted)? {
        // Half a replacement by hand leaves no member of that name, or one that never started.
        None if wanted == own.name => at_own_url,
        None => return Err(unknown_member(view, wanted)),
        Some(member) if at_own_url == Some(member) => at_own_url,
        // The node has a new address.
        Some(member) if at_own_url.is_none() && member.name == own.name => Some(member),
        Some(member) => {
            let urls = text::list(&own.peer_urls);
            let observed = format!("this node runs {} at {urls}, not {}", own.name, with_urls(member));
            return Err(Refusal::new(ReplaceReason::WrongPlace, observed, "run this on that member's node"));
        }
    };
    Ok(Journal::new(view, old.map(|member| member.id), own.clone()))
}

/// With the name of the member's pod. `wanted` may be that name too.
pub fn in_set(view: &View, wanted: &str, pods: &Pods) -> Result<(Journal, String), Refusal> {
    let in_that_pod = || members(view).find(|member| pods.of(member).as_deref() == Some(wanted));
    let Some(member) = select(view, wanted)?.or_else(in_that_pod) else {
        let peer_urls = pods.urls_of_removed(view, wanted).ok_or_else(|| unknown_member(view, wanted))?;
        return Ok((Journal::new(view, None, Identity { name: wanted.into(), peer_urls }), wanted.into()));
    };
    let pod = pods.of(member).ok_or_else(|| {
        let observed = format!("{} is none of the pods {}", with_urls(member), text::list(pods.names));
        Refusal::new(ReplaceReason::WrongPlace, observed, "name the StatefulSet in which it runs")
    })?;
    if !pods.has_launcher && peers(member).any(|url| url.address().is_some()) {
        let (set, urls) = (pods.set, text::list(&member.peer_urls));
        return Err(Refusal::new(
            ReplaceReason::UnsupportedPod,
            format!("etcd in {set} has the peer URL {urls}, whose address a new pod would not keep"),
            "give the members peer URLs with their pods' DNS names",
        ));
    }
    let name = if member.has_started() { member.name.clone() } else { pod.clone() };
    Ok((Journal::new(view, Some(member.id), Identity { name, peer_urls: member.peer_urls.clone() }), pod))
}

/// An unfinished replacement is resumed by any name that its member has had, and blocks all others.
pub fn same_replacement(journal: &Journal, view: &View, wanted: &str) -> Result<(), Refusal> {
    let name = &journal.identity.name;
    let is_old_or_new = |id: MemberId| {
        journal.old == Some(id) || view.member(id).is_some_and(|view| journal.identity.matches(&view.member))
    };
    let is_the_pod = journal.stateful_set.as_ref().is_some_and(|saved| saved.pod == wanted);
    if name == wanted || is_the_pod || wanted.parse().is_ok_and(is_old_or_new) {
        return Ok(());
    }
    Err(Refusal::new(
        ReplaceReason::OtherReplacement,
        format!("the replacement of {name} is unfinished"),
        format!("finish it first, by running this command with {name}"),
    ))
}

impl Pods<'_> {
    /// By the peer URL, which a member has even before its first start, else by the member's name.
    fn of(&self, member: &Member) -> Option<String> {
        let labels = peers(member).filter_map(|url| url.host().split('.').next().map(str::to_owned));
        labels.chain([member.name.clone()]).find(|name| self.names.contains(name))
    }

    /// The peer URLs of a pod whose member was removed by hand, after the pattern of another member's.
    fn urls_of_removed(&self, view: &View, pod: &str) -> Option<Vec<String>> {
        let own = format!("//{}.", self.names.iter().find(|name| *name == pod)?);
        members(view).find_map(|member| {
            let other = format!("//{}.", self.of(member)?);
            member
                .peer_urls
                .iter()
                .map(|url| url.contains(&other).then(|| url.replacen(&other, &own, 1)))
                .collect()
        })
    }
}

/// `None` if no member has that name or ID.
fn select<'a>(view: &'a View, wanted: &str) -> Result<Option<&'a Member>, Refusal> {
    let matching: Vec<_> = members(view).filter(|member| member.goes_by(wanted)).collect();
    if let [] | [_] = matching[..] {
        return Ok(matching.first().copied());
    }
    let observed =
        format!("{wanted:?} may mean {}", text::joined(matching.into_iter().map(with_urls), " or "));
    Err(Refusal::new(ReplaceReason::AmbiguousMember, observed, "give the member's ID"))
}

fn unknown_member(view: &View, wanted: &str) -> Refusal {
    let observed = format!("{wanted:?} is none of the members: {}", text::list(members(view)));
    Refusal::new(ReplaceReason::UnknownMember, observed, "give a member's name or ID")
}

/// A member that has not started is shown with its URLs anyway.
fn with_urls(member: &Member) -> String {
    match member.has_started() {
        true => format!("{member} at {}", text::list(&member.peer_urls)),
        false => member.to_string(),
    }
}

fn members(view: &View) -> impl Iterator<Item = &Member> {
    view.members.iter().map(|view| &view.member)
}

fn peers(member: &Member) -> impl Iterator<Item = Endpoint> {
    member.peer_urls.iter().filter_map(|url| url.parse().ok())
}
