//! Which machine picks a request up. Each waits as long as a better one might, and the first to write wins.

use std::time::Duration;

use crate::handoff::model::annex::Annex;
use crate::handoff::model::group::{PlaceClaim, PlaceState};
use crate::handoff::model::record::{AttemptId, Phase, Record};
use crate::handoff::model::request::Order;

/// Several times as long as a machine takes to notice a request.
const HEAD_START: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy)]
pub enum Post {
    NewMachine(AttemptId, Option<PlaceClaim>),
    LegacyNode,
}

/// `None` if this machine must leave the request alone.
pub fn delay(
    order: &Order,
    post: Post,
    record: Option<&Record>,
    annex: &Annex,
    is_guarded: bool,
) -> Option<Duration> {
    let turn = match (post, order) {
        (Post::NewMachine(attempt, seat), _) => {
            let record = record.filter(|record| record.attempt == attempt && annex.seats(seat))?;
            let own = annex.group.as_ref().zip(seat).and_then(|(group, seat)| group.place(seat.claim));
            // It would see only itself out.
            if own.is_some_and(|own| own.leaving.is_some()) && record.phase != Phase::Aborting {
                return None;
            }
            let is_another_verified = annex.group.iter().any(|group| group.verified().next().is_some());
            u32::from(own.is_some_and(|own| own.state() != PlaceState::Verified) && is_another_verified)
        }
        (Post::LegacyNode, Order::Finish { .. }) => return None,
        (Post::LegacyNode, _) if !is_guarded => 0,
        (Post::LegacyNode, Order::Status { .. }) => 1,
        (Post::LegacyNode, Order::Abort { .. }) => 3,
    };
    Some(HEAD_START * turn)
}

/// Whether the order is for the attempt under way. Any other only reads, or is refused.
pub fn can_act(order: &Order, record: Option<&Record>) -> bool {
    record.is_some_and(|record| Some(record.attempt) == order.attempt() && record.phase != Phase::Complete)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::handoff::model::group::{ClaimId, FullRecord};

    #[test]
    fn a_verified_machine_comes_first_and_one_without_a_place_never() {
        let FullRecord { record, group } =
            serde_json::from_str(include_str!("../../../../../tests/fixtures/format-2/record.json")).unwrap();
        let mut group = group.unwrap();
        group.places[1].verified_member = None;
        let (attempt, wishes) = (record.attempt, Default::default);
        let seat = |claim| Some(PlaceClaim { wanted: group.wanted, claim, is_first: false });
        let [verified, joining, placeless] = [group.places[0].claim, group.places[1].claim, ClaimId(0)]
            .map(|it| Post::NewMachine(attempt, seat(it)));
        let earlier = Post::NewMachine(AttemptId(0), seat(group.places[0].claim));
        let annex = Annex { group: Some(group), ..Annex::default() };

        let finish = Order::Finish { attempt, timeout_seconds: None, wishes: wishes(), dry_run: false };
        let abort = Order::Abort { attempt, machine: None, wishes: wishes(), dry_run: false };
        let seconds = |order, is_guarded| {
            [verified, joining, Post::LegacyNode, placeless, earlier]
                .map(|post| delay(order, post, Some(&record), &annex, is_guarded).map(|it| it.as_secs()))
        };
        assert_eq!(seconds(&finish, true), [Some(0), Some(3), None, None, None]);
        assert_eq!(seconds(&abort, true), [Some(0), Some(3), Some(9), None, None]);
        assert_eq!(seconds(&abort, false)[2], Some(0));

        let stale = Order::Abort { attempt: AttemptId(0), machine: None, wishes: wishes(), dry_run: false };
        let orders = [finish, abort, stale, Order::Status { brief: true }];
        assert_eq!(orders.map(|order| can_act(&order, Some(&record))), [true, true, false, false]);
    }
}
