//! Logs: plain lines on standard error, and the same events with their fields in journald.

use std::fmt::{Debug, Write as _};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use super::report::Output;
use super::screen;

/// A line of the log of a run that answers a call over `ssh`.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct RelayedLine {
    pub is_warning: bool,
    pub message: String,
}

pub fn start(verbose: bool, output: Output) {
    let level = if verbose { Level::DEBUG } else { Level::INFO };
    let journal = tracing_journald::layer().ok().map(|layer| {
        layer.with_syslog_identifier("etcd-handoff".into()).with_field_prefix(Some("HANDOFF".into()))
    });
    let plain = PlainLines { started: Instant::now(), is_relayed: output == Output::Relayed };
    let plain = (journal.is_none() || !stderr_is_the_journal()).then_some(plain);
    let ours = filter_fn(move |event| is_ours(event.target()) && *event.level() <= level);
    let _ = tracing_subscriber::registry().with(ours).with(journal).with(plain).try_init();
}

/// Other crates stay silent: their events could hold request bodies.
fn is_ours(module: &str) -> bool {
    matches!(module.split("::").next(), Some("etcd_handoff" | "clients"))
}

fn stderr_is_the_journal() -> bool {
    let stream = std::env::var("JOURNAL_STREAM").unwrap_or_default();
    std::fs::metadata("/proc/self/fd/2").is_ok_and(|file| stream == format!("{}:{}", file.dev(), file.ino()))
}

struct PlainLines {
    started: Instant,
    is_relayed: bool,
}

impl<S: Subscriber> Layer<S> for PlainLines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (is_warning, mut message) = (*event.metadata().level() == Level::WARN, String::new());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if field.name() == "message" {
                let _ = write!(message, "{value:?}");
            }
        });
        let (seconds, label) =
            (self.started.elapsed().as_secs_f64(), if is_warning { "warning: " } else { "" });
        let line = match self.is_relayed {
            true => format!("{}\n", serde_json::json!(RelayedLine { is_warning, message })),
            false => format!("[etcd-handoff {seconds:5.1}s] {label}{message}\n"),
        };
        screen::above(|| _ = std::io::stderr().write_all(line.as_bytes()));
    }
}

#[test]
fn the_clients_log_too_and_their_libraries_do_not() {
    assert!(is_ours(module_path!()) && is_ours(std::any::type_name::<clients::progress::Wait>()));
    assert!(!is_ours(std::any::type_name::<etcd_client::Client>()));
}
