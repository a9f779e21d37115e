//! The samples that only private types open. `tests/formats.rs` has the others.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::bulletin::{self, Bulletin};
use super::group::{FORMAT, FailedMachine, FullRecord};
use super::history::Entry;
use super::request::{Answer, Request};
use super::result::{FullResult, HandoffResult};
use super::state::Memory;
use super::unsigned_result;
use crate::stored_format;

macro_rules! sample {
    ($format:literal, $name:literal) => {
        include_str!(concat!("../../../tests/fixtures/format-", $format, "/", $name))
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
    assert_opens_whole::<FullRecord>(sample!(2, "record.json"));
    assert_opens_whole::<FailedMachine>(sample!(2, "failure.json"));
    assert_opens_whole::<Memory>(sample!(2, "state.json"));

    let stored = |config_map: &Value, key| parse(config_map["data"][key].as_str().unwrap());
    let result = parse(sample!(2, "result-configmap.json"));
    assert_eq!(json!(unsigned_result::read(&result).unwrap()), stored(&result, "result.json"));
    let progress = parse(sample!(2, "progress-configmap.json"));
    let bulletin: Bulletin = bulletin::SLOT.read_unverified(&progress).unwrap();
    assert_eq!(json!(bulletin), stored(&progress, "progress.json"));
}

#[test]
fn the_history_and_the_requests_open_whole() {
    assert_opens_whole::<Entry>(sample!(1, "log-entry.json"));
    assert_opens_whole::<Request>(sample!(1, "request.json"));
    assert_opens_whole::<Answer>(sample!(1, "answer.json"));
    let result = sample!(1, "result-with-history.json");
    assert_opens_whole::<FullResult>(result);
    assert!(HandoffResult::from_config_map(&json!({"data": {"result.json": result}})).is_ok());
}

#[test]
fn a_request_gives_the_command_line_that_it_was_made_from() {
    let request: Request = serde_json::from_str(sample!(1, "request.json")).unwrap();
    assert_eq!(
        request.order.arguments().join(" "),
        "finish --timeout=600s --endpoint-kind=vip --endpoint-timeout=60s --snapshot-dir=/srv/a b --skip-check=endpoint \
         --skip-check=new-api-server --no-drain-or-pause --dry-run"
    );
    let words = ["etcd-handoff".into()].into_iter().chain(request.arguments());
    <crate::cli::Cli as clap::Parser>::try_parse_from(words).unwrap();
}
