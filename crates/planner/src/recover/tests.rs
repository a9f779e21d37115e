use std::time::{Duration, SystemTime};

use super::checks::{Request, before_founding};
use super::rejoin::{Found, Host, Way, choose};
use super::steps::assume;
use super::*;
use crate::etcd::{ClusterId, LogPosition, Member, MemberId, MemberView, View, quorum};

const OLD: ClusterId = ClusterId(1);
const NEW: ClusterId = ClusterId(2);

fn member(id: u64) -> Member {
    Member {
        id: MemberId(id),
        name: format!("m{id}"),
        peer_urls: vec![format!("https://m{id}")],
        ..Member::default()
    }
}

fn at(index: u64) -> LogPosition {
    LogPosition { term: 1, index }
}

/// Each member has the last index of its log, and whether it runs. The first is this host's.
fn survey(members: &[(u64, bool)]) -> Survey {
    let mut peers = members.iter().zip(0..).map(|(&(index, runs), id)| Peer {
        member: member(id),
        activity: match runs {
            true => Activity::Running { last: Some(at(index)), committed_index: Some(0) },
            false => Activity::Silent,
        },
    });
    let (cluster, member, last) = (OLD, MemberId(0), at(members[0].0));
    let data =
        OwnData { cluster, member, last, is_removed: false, is_corrupt: false, has_pending_change: false };
    Survey { own: peers.next(), data: Some(data), others: peers.collect(), ..Survey::default() }
}

fn refusals(survey: &Survey, lost: &str, is_confirmed: bool) -> Vec<&'static str> {
    let lost: Vec<_> = lost.split_whitespace().map(String::from).collect();
    let request = Request { lost: &lost, from_snapshot: false, is_confirmed };
    before_founding(survey, request).iter().map(|refusal| refusal.name).collect()
}

/// Every cluster of up to six voters, in which each log ends at one of two entries.
fn all_clusters() -> impl Iterator<Item = Vec<(u64, bool)>> {
    (1..=6).flat_map(|size| {
        (0..1 << (2 * size)).map(move |bits: u64| {
            (0..size).map(|it| (bits >> (2 * it) & 1, bits >> (2 * it) & 2 != 0)).collect()
        })
    })
}

#[test]
fn no_loss_is_claimed_unless_this_log_has_all_that_a_quorum_has() {
    let mut claims = 0;
    for members in all_clusters().filter(|members| survey(members).loss(false) == Loss::None) {
        let is_acknowledged =
            members.iter().filter(|(index, _)| *index == 1).count() >= quorum(members.len());
        assert!(!is_acknowledged || members[0].0 == 1, "{members:?}");
        claims += 1;
    }
    assert!(claims > 1000);
    assert_eq!(survey(&[(0, true), (0, false)]).loss(false), Loss::None);
}

#[test]
fn a_second_cluster_is_never_possible_without_a_confirmation_and_a_warning() {
    for members in all_clusters() {
        let (survey, lost) = (survey(&members), "m1 m2 m3 m4 m5");
        let could_be_two = members.len() > quorum(members.len());
        let is_alone = members[1..].iter().all(|(_, runs)| !runs);
        assert_eq!(refusals(&survey, lost, false).is_empty(), is_alone && !could_be_two, "{members:?}");
        assert_eq!(refusals(&survey, lost, true).is_empty(), is_alone, "{members:?}");
        let advice = advice::on_the_others(&Journal::new(&survey, None, String::new()), &[]);
        assert_eq!(advice.concat().contains("second cluster"), could_be_two, "{members:?}");
    }
}

#[test]
fn what_is_wrong_with_this_member_is_named() {
    let lone = || survey(&[(1, true), (1, false)]);
    let with = |change: fn(&mut Survey)| {
        let mut survey = lone();
        change(&mut survey);
        refusals(&survey, "m1", false)
    };
    assert_eq!(refusals(&lone(), "", false), ["voter-unnamed"]);
    assert_eq!(refusals(&lone(), "1", false), [""; 0]);
    assert_eq!(with(|it| it.is_list_dated = true), ["not-confirmed"]);
    assert_eq!(with(|it| it.data = None), ["no-data"]);
    assert_eq!(with(|it| it.data.as_mut().unwrap().is_corrupt = true), ["alarm"]);
    assert_eq!(with(|it| it.data.as_mut().unwrap().has_pending_change = true), ["not-confirmed"]);
    assert_eq!(with(|it| it.own.as_mut().unwrap().member.is_learner = true), ["learner", "not-confirmed"]);
    assert_eq!(with(|it| it.ready_api_servers = vec!["api".into()]), ["api-server-ready"]);
    assert_eq!(with(|it| it.others[0].activity = Activity::HasQuorum(NEW)), ["has-quorum"]);
}

#[test]
fn status_names_the_newest_member_and_no_name_is_a_shell_word() {
    let mut split = survey(&[(5, true), (7, true), (6, true), (9, false), (9, false), (9, false)]);
    split.others[4].member.name = "a; reboot".into();
    assert_eq!(
        advice::without_a_quorum(&split, None),
        "first look from the other side: run `etcd-handoff status` on m3 or m4 or 5. If etcd has a quorum there, or \
         they can be started, mend that, and nothing is lost.\n  If they are lost for good, power them off; run \
         `etcd-handoff recover --stop` on m0, m2; then run this on m1: `etcd-handoff recover --lost m0 m2 m3 m4 5 \
         --confirm-powered-off`"
    );
}

/// Someone puts etcd back into service before each step in turn.
#[test]
fn the_data_never_moves_under_a_running_member() {
    for meddles_at in 0..8 {
        let mut journal = Journal::new(&survey(&[(1, true), (1, false)]), None, String::new());
        let founded = Err("it is stopped".into());
        let mut seen = Observation { in_service: true, is_running: true, api_server_is_off: false, founded };
        for turn in 0.. {
            if turn == meddles_at && journal.stage < Stage::Installed {
                (seen.in_service, seen.is_running) = (true, true);
            }
            let Next::Do(step) = next(&journal, &seen) else { break };
            let moves_data = matches!(step, Step::Rebuild | Step::SetDataAside | Step::InstallData);
            assert!(!(moves_data && (seen.in_service || seen.is_running)), "{step:?}");
            assert!(step != Step::StartApiServer || seen.founded.as_ref().unwrap().is_noted);
            assume(step, &mut journal, &mut seen);
        }
        assert_eq!((next(&journal, &seen), seen.api_server_is_off), (Next::Done, false));
    }
}

#[test]
fn a_host_rejoins_the_successor_and_not_a_second_cluster() {
    let journal = Journal::new(&survey(&[(1, true), (1, false), (1, false)]), None, String::new());
    let kept = Member { id: MemberId(9), ..member(0) };
    let (note, _) =
        note::Founding { journal: &journal, cluster: NEW, member: &kept, earlier: None, record: None }
            .conclude();
    let found = |cluster, members: Vec<Member>, note| {
        let members =
            members.into_iter().map(|member| MemberView { member, status: Err(String::new()) }).collect();
        Found { view: View { cluster, has_quorum: true, source: MemberId(0), members }, note, record: None }
    };
    let both = [found(OLD, vec![member(1), member(2)], None), found(NEW, vec![kept], Some(note))];
    let way = |id, cluster, found: &[Found]| {
        let host = Host { member: Some(member(id)), cluster, attempt: None };
        choose(&host, found).map(|(found, way)| (found.view.cluster, way)).map_err(|refusal| refusal.name)
    };
    assert_eq!(way(1, Some(OLD), &both), Ok((NEW, Way::AsLearner)));
    assert_eq!(way(1, None, &both), Ok((NEW, Way::AsLearner)));
    assert_eq!(way(1, Some(OLD), &both[..1]), Ok((OLD, Way::AsItIs)));
    assert_eq!(way(7, Some(OLD), &both[..1]), Ok((OLD, Way::AsLearner)));
    assert_eq!(way(7, Some(ClusterId(3)), &both), Err("no-quorum"));
    let recovered_again = Member { id: MemberId(8), ..member(1) };
    assert!(!both[1].supersedes(&Host {
        member: Some(recovered_again),
        cluster: Some(ClusterId(3)),
        attempt: None
    }));
}

#[test]
fn a_later_recovery_ends_above_an_earlier_one_even_from_older_data() {
    let first = SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000);
    let after = |revision: i64, now| revision.unsigned_abs() + revision_bump(revision, now);
    assert!(after(5, first + Duration::from_secs(1)) > after(50_000_000, first) + 100_000);
    assert_eq!(after(5, SystemTime::UNIX_EPOCH), 1_000_000_005);
    assert!(after(5, first) < 1 << 53);
}
