//! Lets a test kill the process after a step. Without the `crash-points` feature this is empty.

/// Dies at once, as under SIGKILL, if `ETCD_HANDOFF_CRASH_AFTER` names `step`. `STEP:N` waits for the step's Nth
/// time. With `ETCD_HANDOFF_PAUSE_FILE` it does not die, but creates that file and blocks until the test removes
/// it.
#[cfg(feature = "crash-points")]
pub fn after(step: &str) {
    use std::sync::atomic::{AtomicU32, Ordering};
    static TIMES: AtomicU32 = AtomicU32::new(0);

    let wanted = std::env::var("ETCD_HANDOFF_CRASH_AFTER").unwrap_or_default();
    let (name, time) = wanted.split_once(':').unwrap_or((&wanted, "1"));
    if name == step && time.parse() == Ok(TIMES.fetch_add(1, Ordering::Relaxed) + 1) {
        match std::env::var_os("ETCD_HANDOFF_PAUSE_FILE").map(std::path::PathBuf::from) {
            None => drop(nix::sys::signal::raise(nix::sys::signal::Signal::SIGKILL)),
            Some(file) => {
                let _ = std::fs::write(&file, step);
                while file.exists() {
                    std::thread::sleep(std::time::Duration::from_millis(10));
                }
            }
        }
    }
}

#[cfg(not(feature = "crash-points"))]
pub fn after(_step: &str) {}

/// Whether to act as if the reply to `step` never came: `ETCD_HANDOFF_LOSE_REPLIES=STEP,STEP`.
pub fn loses_reply(step: &str) -> bool {
    #[cfg(feature = "crash-points")]
    let lost = std::env::var("ETCD_HANDOFF_LOSE_REPLIES").unwrap_or_default();
    #[cfg(not(feature = "crash-points"))]
    let lost = String::new();
    lost.split(',').any(|name| name == step)
}

/// A shorter time for a wait that no test could sit out, such as `ETCD_HANDOFF_TIE=5s`.
pub fn duration(wait: &str) -> Option<std::time::Duration> {
    let given = std::env::var(format!("ETCD_HANDOFF_{wait}")).ok().filter(|_| cfg!(feature = "crash-points"));
    humantime::parse_duration(&given?).ok()
}
