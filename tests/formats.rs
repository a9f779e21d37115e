//! What a release stored must open, whole, in every later one. The samples come from a real
//! handoff, and never change: a new format gets a new directory beside them.

use etcd_handoff::handoff::result::HandoffResult;
use etcd_handoff::handoff::state::State;
use etcd_handoff::handoff::store::decode_record;
use etcd_handoff::refusal::Refused;
use serde_json::{Value, json};

const RECORD: &str = include_str!("fixtures/format-1/record.json");
const STATE: &str = include_str!("fixtures/format-1/state.json");
const RESULT: &str = include_str!("fixtures/format-1/result-configmap.json");

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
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

#[test]
fn format_1_opens_whole() {
    assert_keeps(&json!(decode_record(RECORD.as_bytes()).unwrap()), &parse(RECORD), "record");
    assert_keeps(&json!(State::decode(STATE.as_bytes()).unwrap()), &parse(STATE), "state");
    let config_map = parse(RESULT);
    let stored = parse(config_map["data"]["result.json"].as_str().unwrap());
    assert_keeps(&json!(HandoffResult::from_config_map(&config_map).unwrap()), &stored, "result");
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let newer = r#"{"format": 2, "phase": "something new"}"#;
    for error in [
        decode_record(newer.as_bytes()).unwrap_err(),
        State::decode(newer.as_bytes()).unwrap_err(),
        HandoffResult::from_config_map(&json!({"data": {"result.json": newer}})).unwrap_err(),
    ] {
        let refusal = &error.downcast_ref::<Refused>().unwrap().0[0];
        assert!(refusal.name() == "newer-format" && refusal.observed.contains("format 2"), "{refusal}");
    }
}
