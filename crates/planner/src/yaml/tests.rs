use serde_json::{Value, json};

use super::*;

fn read(text: &str) -> Value {
    parse_mapping(text.as_bytes()).unwrap().value
}

fn error(text: &str) -> String {
    format!("{:#}", parse(text.as_bytes()).unwrap_err())
}

#[test]
fn scalars_mean_what_they_mean_to_kubeadm() {
    assert_eq!(
        read(
            "{a: off, b: 'off', c: 0600, d: \"0600\", e: 1_000, f: 1e3, g: 1.2.3, h: !!str 1, i: , j: -0x10}"
        ),
        json!({"a": false, "b": "off", "c": 384, "d": "0600", "e": 1000, "f": 1000.0, "g": "1.2.3", "h": "1",
               "i": null, "j": -16})
    );
}

#[test]
fn an_edit_keeps_the_spelling_of_other_values_and_the_text_of_other_documents() {
    let text = "\u{feff}---\r\n# note\r\nkind: A # why\r\n---\r\n\r\n--- # next\r\n\
                {kind: B, mode: 0600, gate: \"off\", at: 2001-01-01, data: !!binary aGk=}\r\n";
    let mut documents = parse(text.as_bytes()).unwrap();
    documents[1].value["added"] = "on".into();
    assert_eq!(
        join(&documents),
        "# note\nkind: A # why\n---\nkind: B\nmode: 0600\ngate: \"off\"\nat: 2001-01-01\n\
         data: !!binary \"aGk=\"\nadded: \"on\"\n"
    );
}

#[test]
fn editing_an_anchored_value_leaves_its_aliases_alone() {
    let mut document = parse_mapping(b"a: &x [one]\nb: *x\nc: &m {p: 1, q: 1}\nd: {<<: *m, q: 2}\n").unwrap();
    document.value["a"] = json!(["one", "two"]);
    let expected = json!({"a": ["one", "two"], "b": ["one"], "c": {"p": 1, "q": 1}, "d": {"p": 1, "q": 2}});
    assert_eq!(read(&document.text()), expected);
}

#[test]
fn limits_stop_deep_and_exploding_input() {
    let laughs: String = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
    assert!(error(&format!("a0: &a0 x\n{laughs}")).contains("aliases expanded"));
    assert!(error(&"- ".repeat(10_000)).contains("nests deeper"));
    assert!(parse("[".repeat(10_000).as_bytes()).is_err());
    assert!(error("a: &a [*a]").contains("its own parent"));
}

#[test]
fn a_large_file_without_aliases_is_not_blamed_on_aliases() {
    let refused = error(&"- a\n".repeat(MAX_NODES));
    assert!(refused.contains("exceeds the limit") && !refused.contains("aliases"), "{refused}");
}

#[test]
fn a_large_json_file_and_a_long_text_are_within_the_limits() {
    let items = vec![json!({"name": "a", "labels": {"b": "c"}, "ports": [1, 2]}); MAX_NODES / 13];
    let list = json!({"items": items, "text": "[a, b]: c\n".repeat(MAX_NODES * 2)});
    assert!(read(&list.to_string()) == list && read(&to_string(&list)) == list);
}

#[test]
fn errors_give_the_line_in_the_whole_file() {
    assert!(error("a: 1\n---\nb: 1\n c: 2\n").starts_with("line 4:"));
    assert!(format!("{}", parse(b"\xff\xfea\0").unwrap_err()).contains("UTF-8"));
}

#[test]
fn any_value_reads_back_as_written() {
    const PIECES: &[&str] = &[
        "off", "y", "0600", "1e3", "~", "a", " ", "\n", "\t", ": ", ":", " #", "-", "--", "---", "'", "\"",
        "\\", "|", "<<", "*a", "é", "\u{2028}", "\r", "\0", "{{ x }}", "/", ",", "12:30",
    ];
    fn text(random: &mut fastrand::Rng) -> String {
        (0..random.usize(..5)).map(|_| PIECES[random.usize(..PIECES.len())]).collect()
    }
    fn value(random: &mut fastrand::Rng, depth: u8) -> Value {
        match random.u8(..if depth == 0 { 3 } else { 5 }) {
            0 => [json!(null), json!(true), json!(-7), json!(1.5)][random.usize(..4)].clone(),
            1 | 2 => text(random).into(),
            3 => (0..random.u8(..3)).map(|_| value(random, depth - 1)).collect(),
            _ => (0..random.u8(..3)).map(|_| (text(random), value(random, depth - 1))).collect(),
        }
    }
    for seed in 0..5000 {
        let original = json!({"root": value(&mut fastrand::Rng::with_seed(seed), 3)});
        let written = to_string(&original);
        assert_eq!(read(&written), original, "seed {seed}:\n{written}");
        assert_eq!(serde_yaml::from_str::<Value>(&written).unwrap(), original, "seed {seed}:\n{written}");
    }
}
