//! No YAML file of an allowed size takes much memory to refuse.

use std::process::Command;

use clients::files::MAX_INPUT_BYTES;
use clients::kubeadm::init_config::InitConfig;
use clients::yaml::MAX_NODES;

const LIMIT_BYTES: usize = 100_000_000;
/// Makes the test parse only this file, and print its error.
const FILE_VARIABLE: &str = "YAML_MEMORY_FILE";
const TOO_LARGE: &str = "exceeds the limit";

/// `start`, then `unit` as often as fits in a file, then `end`.
fn filled(start: &str, unit: &str, end: &str) -> String {
    let room = MAX_INPUT_BYTES as usize - start.len() - end.len();
    [start, &unit.repeat(room / unit.len()), end].concat()
}

fn peak_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kibibytes = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1).unwrap();
    kibibytes.parse::<usize>().unwrap() * 1024
}

/// In a process of its own, since an allocator keeps what an earlier file has freed.
#[track_caller]
fn refuses(text: String, cause: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &text).unwrap();
    let mut this_test = Command::new(std::env::current_exe().unwrap());
    let output = this_test.arg("--nocapture").env(FILE_VARIABLE, file.path()).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && errors.contains(cause), "{:?}: {errors}", &text[..30]);
}

#[test]
fn any_file_is_refused_within_100_mb() {
    if let Some(path) = std::env::var_os(FILE_VARIABLE) {
        eprintln!("{:#}", InitConfig::load(path.as_ref()).err().unwrap());
        return assert!(peak_bytes() < LIMIT_BYTES, "it took {} bytes", peak_bytes());
    }

    // What the scanner queues before the first event.
    for unit in [":,", "a: b,", "[],", "\"\",", "&a ", "!a "] {
        refuses(filled("[", unit, "]"), TOO_LARGE);
    }
    refuses(filled("a:\n- {", "a,\n  ", "}"), TOO_LARGE);

    // What the trees hold.
    let nested = format!("{}b{}", "{a: ".repeat(90), "}".repeat(90));
    let nearly_full = format!("- {nested}\n").repeat(MAX_NODES / 182);
    refuses(filled("", &format!("- {nested}\n"), ""), TOO_LARGE);
    refuses(filled("", "a: b\n---\n", ""), TOO_LARGE);
    refuses(filled("", "\n---\n", "a: b"), "no kind");
    refuses(filled(&format!("{nearly_full}- &a "), "x", "\n"), "no kind");
    refuses(filled(&format!("- &a {}\n- *a\n---\n[", "x".repeat(2_700_000)), ":,", "]"), TOO_LARGE);

    // What a tag multiplies.
    let long = "x".repeat(1 << 20);
    refuses(format!("- &a !!{long} b\n{}", "- *a\n".repeat(200)), TOO_LARGE);
    refuses(format!("%TAG !a! {long}\n--- [{}]", "!a!b [],".repeat(200)), TOO_LARGE);
}
