//! The samples of format 2, from a real handoff to three machines. `tests/formats.rs` has those that the public types open.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::bulletin::Bulletin;
use super::group::{FORMAT, FailedMachine, FullRecord};
use super::result::FullResult;
use super::state::Memory;
use crate::stored_format;

macro_rules! sample {
    ($name:literal) => {
        include_str!(concat!("../../../tests/fixtures/format-2/", $name))
    };
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

fn assert_opens_whole<T: DeserializeOwned + Serialize>(sample: &str) {
    let opened: T = stored_format::decode(sample.as_bytes(), FORMAT, "the sample").unwrap();
    assert_eq!(json!(opened), parse(sample));
}

#[test]
fn format_2_opens_whole() {
    assert_opens_whole::<FullRecord>(sample!("record.json"));
    assert_opens_whole::<FailedMachine>(sample!("failure.json"));
    assert_opens_whole::<Memory>(sample!("state.json"));

    let stored = |config_map: &Value, key| parse(config_map["data"][key].as_str().unwrap());
    let result = parse(sample!("result-configmap.json"));
    assert_eq!(json!(FullResult::from_config_map(&result).unwrap()), stored(&result, "result.json"));
    let progress = parse(sample!("progress-configmap.json"));
    assert_eq!(json!(Bulletin::from_config_map(&progress).unwrap()), stored(&progress, "progress.json"));
}
