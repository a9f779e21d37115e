//! Which machine claims a request. Each waits as long as a better one might, and the first to write wins.

use std::time::Duration;

use crate::handoff::model::request::RequestedCommand;
use crate::handoff::model::{AttemptId, Phase, PlaceClaim, PlaceState, Record, StoredKeys};

/// Several times as long as a machine takes to notice a request.
const HEAD_START: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy)]
pub enum Role {
    NewMachine(AttemptId, PlaceClaim),
    LegacyNode,
}

/// How long this machine waits before it claims the request. `None` if it must leave the request alone.
pub fn delay(command: &RequestedCommand, role: Role, keys: &StoredKeys) -> Option<Duration> {
    let turn = match (role, command) {
        (Role::NewMachine(attempt, claim), _) => {
            let record = keys.record.as_ref()?;
            // A machine that leaves by itself would abort only its own part.
            let own = record
                .place_in(attempt, claim)
                .filter(|own| own.leaving.is_none() || record.phase == Phase::Aborting)?;
            u32::from(own.state() != PlaceState::Verified && record.group.verified().next().is_some())
        }
        (Role::LegacyNode, _) if command.needs_a_new_machine() => return None,
        (Role::LegacyNode, _) if keys.guardians.is_empty() => 0,
        (Role::LegacyNode, RequestedCommand::Status { .. }) => 1,
        (Role::LegacyNode, _) => 3,
    };
    Some(HEAD_START * turn)
}

/// Whether the command is for the attempt under way. Any other only reads, or is refused.
pub fn can_act(command: &RequestedCommand, record: Option<&Record>) -> bool {
    record.is_some_and(|record| Some(record.attempt) == command.attempt() && record.phase != Phase::Complete)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::handoff::model::ClaimId;

    #[test]
    fn a_verified_machine_comes_first_and_one_without_a_place_never() {
        let mut record: Record =
            serde_json::from_str(include_str!("../../../../../tests/fixtures/format-2/record.json")).unwrap();
        record.group.places[1].verified_member = None;
        let (attempt, flags, places) = (record.attempt, Default::default, &record.group.places);
        let claim = |id| PlaceClaim { wanted: record.group.wanted, id, is_first: false };
        let [verified, joining, placeless] =
            [places[0].claim, places[1].claim, ClaimId(0)].map(|it| Role::NewMachine(attempt, claim(it)));
        let earlier = Role::NewMachine(AttemptId(0), claim(places[0].claim));
        let mut keys = StoredKeys {
            guardians: [places[0].claim].into(),
            record: Some(record.clone()),
            ..Default::default()
        };

        let finish =
            RequestedCommand::Finish { attempt, timeout_seconds: None, flags: flags(), dry_run: false };
        let abort = RequestedCommand::Abort { attempt, machine: None, flags: flags(), dry_run: false };
        let status = RequestedCommand::Status { brief: true };
        let seconds = |command, keys: &StoredKeys| {
            [verified, joining, Role::LegacyNode, placeless, earlier]
                .map(|role| delay(command, role, keys).map(|it| it.as_secs()))
        };
        assert_eq!(seconds(&finish, &keys), [Some(0), Some(3), None, None, None]);
        assert_eq!(seconds(&abort, &keys), [Some(0), Some(3), Some(9), None, None]);
        assert_eq!(seconds(&status, &keys)[2], Some(3));
        keys.guardians.clear();
        keys.record.as_mut().unwrap().group.places[0].leaving = Some(String::new());
        assert_eq!(seconds(&abort, &keys)[..3], [None, Some(3), Some(0)]);
        keys.record.as_mut().unwrap().phase = Phase::Aborting;
        assert_eq!(seconds(&abort, &keys)[0], Some(3));

        let stale =
            RequestedCommand::Abort { attempt: AttemptId(0), machine: None, flags: flags(), dry_run: false };
        assert_eq!(
            [finish, abort, stale, status].map(|command| can_act(&command, Some(&record))),
            [true, true, false, false]
        );
    }
}
