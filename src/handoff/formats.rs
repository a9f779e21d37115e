//! What a release stored must open, whole, in every later one. The samples come from real handoffs, and
//! never change: a new format gets a new directory beside them.

use planner::handoff::model::history::Entry;
use planner::handoff::model::request::{Answer, Request};
use planner::handoff::model::{FailedMachine, HandoffResult, LocalState, ProgressConfigMap, Record};
use planner::stored_format::{self, Stored};
use serde::Serialize;
use serde_json::{Value, json};

use super::cluster::{config_map, store, unsigned_result};

macro_rules! sample {
    ($format:literal, $name:literal) => {
        include_str!(concat!("../../tests/fixtures/format-", $format, "/", $name))
    };
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

fn assert_opens_whole<T: Stored + Serialize>(sample: &str) {
    assert_eq!(opened::<T>(sample).unwrap(), parse(sample));
}

fn stored(config_map: &Value, key: &str) -> Value {
    parse(config_map["data"][key].as_str().unwrap())
}

fn assert_progress_opens_whole(sample: &str) {
    let progress = parse(sample);
    let published: ProgressConfigMap = config_map::PROGRESS.read_unverified(&progress).unwrap();
    assert_eq!(json!(published), stored(&progress, "progress.json"));
}

/// Later releases may add fields, but must keep every one of the sample's.
fn assert_keeps(now: &Value, sample: &Value, path: &str) {
    match sample {
        Value::Object(fields) => {
            fields.iter().for_each(|(name, old)| assert_keeps(&now[name], old, &format!("{path}.{name}")))
        }
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(index, old)| assert_keeps(&now[index], old, path))
        }
        old => assert_eq!(now, old, "{path}"),
    }
}

fn opened<T: Stored + Serialize>(sample: &str) -> anyhow::Result<Value> {
    Ok(json!(stored_format::decode::<T>(sample.as_bytes(), "the sample")?))
}

#[test]
fn format_1_opens_whole() {
    let (record, state) = (sample!(1, "record.json"), sample!(1, "state.json"));
    let mut expected = parse(record);
    expected["format"] = json!(2);
    assert_keeps(&opened::<Record>(record).unwrap(), &expected, "record");
    assert_keeps(&opened::<LocalState>(state).unwrap(), &parse(state), "state");
    let config_map = parse(sample!(1, "result-configmap.json"));
    let result = json!(unsigned_result::read(&config_map).unwrap());
    assert_keeps(&result, &stored(&config_map, "result.json"), "result");
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let newer = r#"{"format": 4, "phase": "something new"}"#;
    let error = opened::<Record>(newer).unwrap_err();
    let refusal = &error.downcast_ref::<planner::refusal::Refused>().unwrap().0[0];
    assert!(refusal.name() == "newer-format" && refusal.observed.contains("format 4"), "{refusal}");
}

#[test]
fn format_2_opens_whole() {
    assert_opens_whole::<Record>(sample!(2, "record.json"));
    assert_opens_whole::<FailedMachine>(sample!(2, "failure.json"));
    assert_opens_whole::<LocalState>(sample!(2, "state.json"));

    let result = parse(sample!(2, "result-configmap.json"));
    assert_eq!(json!(unsigned_result::read(&result).unwrap()), stored(&result, "result.json"));
    assert_progress_opens_whole(sample!(2, "progress-configmap.json"));
}

#[test]
fn format_3_opens_whole() {
    assert_opens_whole::<Record>(sample!(3, "record.json"));
    assert_progress_opens_whole(sample!(3, "progress-configmap.json"));
}

/// Each sample has the keys in etcd and the first machine's `state.json`, from a hold that the release began.
#[test]
fn a_releases_hold_opens_with_its_machine_verified_and_guarded() {
    for (sample, places) in [
        (include_str!("../../tests/golden/hold-fb611d8.json"), 1),
        (include_str!("../../tests/golden/hold-6a14d11-one.json"), 1),
        (include_str!("../../tests/golden/hold-6a14d11-several.json"), 2),
    ] {
        let hold = parse(sample);
        let entries = hold["keys"].as_object().unwrap().iter().map(|(key, entry)| {
            (key.as_str(), entry["value"].as_str().unwrap().as_bytes(), entry["revision"].as_i64().unwrap())
        });
        let keys = store::decode(entries).unwrap();
        let state: LocalState = stored_format::decode(hold["state"].to_string().as_bytes(), "state").unwrap();
        let record = keys.record.unwrap();
        let own = record.place_in(state.attempt, state.claim()).unwrap();
        assert!(own.is_proven() && keys.guardians.contains(&own.claim));
        assert_eq!(record.group.verified().count(), places);
        assert!(keys.agents[0].is_outdated() && keys.outdated_guardians.contains(&own.claim));
    }
}

#[test]
fn the_history_and_the_requests_open_whole() {
    assert_opens_whole::<Entry>(sample!(1, "log-entry.json"));
    assert_opens_whole::<Request>(sample!(1, "request.json"));
    assert_opens_whole::<Answer>(sample!(1, "answer.json"));
    let result = sample!(1, "result-with-history.json");
    assert_opens_whole::<HandoffResult>(result);
    assert!(
        config_map::RESULT
            .read_unverified::<HandoffResult>(&json!({"data": {"result.json": result}}))
            .is_ok()
    );
}

#[test]
fn a_request_gives_the_command_line_that_it_was_made_from() {
    let request: Request = serde_json::from_str(sample!(1, "request.json")).unwrap();
    assert_eq!(
        request.command.arguments().join(" "),
        "finish --timeout=600s --endpoint-kind=vip --endpoint-timeout=60s --snapshot-dir=/srv/a b --skip-check=endpoint \
         --skip-check=new-api-server --no-drain-or-pause --dry-run"
    );
    let words = ["etcd-handoff".into()].into_iter().chain(request.arguments());
    <crate::cli::Cli as clap::Parser>::try_parse_from(words).unwrap();
}
