//! Works out which member runs on this node, before anything changes.

use super::Node;
use crate::etcd::View;
use crate::refusal::Refusal;
use crate::repair::member::journal::{Journal, Seat};
use crate::repair::member::plan::checks::{self, ReplaceReason};
use crate::text;

impl Node {
    pub fn draft(&self, wanted: &str, view: &View) -> Result<Journal, Refusal> {
        let seated =
            view.members.iter().map(|view| &view.member).find(|member| self.seat.is_taken_by(member));
        let old = match checks::select(view, wanted)? {
            // Half a replacement by hand leaves no member of that name, or one that never started.
            None if wanted == self.seat.name => seated,
            None => return Err(checks::unknown_member(view, wanted)),
            Some(member) if seated == Some(member) => seated,
            // The node has a new address.
            Some(member) if seated.is_none() && member.name == self.seat.name => Some(member),
            Some(member) => {
                let Seat { name, peer_urls } = &self.seat;
                let observed = format!(
                    "this node runs {name} at {}, not {}",
                    text::list(peer_urls),
                    checks::located(member)
                );
                return Err(Refusal::new(
                    ReplaceReason::WrongPlace,
                    observed,
                    "run this on that member's node",
                ));
            }
        };
        Ok(Journal::new(view, old.map(|member| member.id), self.seat.clone()))
    }
}
