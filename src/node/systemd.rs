//! systemd, where it is the init system.

use std::fmt::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

pub const UNITS: &str = "/etc/systemd/system";
/// Longer than systemd gives a unit to stop.
const TIMEOUT: Duration = Duration::from_secs(120);

pub fn is_init() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub async fn systemctl(arguments: &[&str]) -> Result<()> {
    output_of(arguments).await.map(drop)
}

pub async fn output_of(arguments: &[&str]) -> Result<String> {
    clients::process::output_of("systemctl", arguments, TIMEOUT).await
}

/// Those of `units` that this host has.
pub async fn loaded(units: Vec<&str>) -> Result<Vec<&str>> {
    let mut found = Vec::new();
    for unit in units.into_iter().filter(|_| is_init()) {
        let state = output_of(&["show", "--property=LoadState", "--", unit]).await?;
        found.extend((state.trim() != "LoadState=not-found").then_some(unit));
    }
    Ok(found)
}

/// Stops a unit, and keeps anything from starting it. A mask would fail on a unit whose own file is in /etc.
pub async fn switch_off(unit: &str) -> Result<()> {
    let directory = Path::new(UNITS).join(format!("{unit}.d"));
    let text = "# Written by `etcd-handoff decommission`. Delete it to use this unit again.\n[Unit]\nConditionPathExists=!/\n";
    std::fs::create_dir_all(&directory)?;
    clients::files::write_atomically(&directory.join("etcd-handoff-decommissioned.conf"), text, 0o644)?;
    systemctl(&["disable", "--now", "--", unit]).await
}

/// One argument of an `ExecStart=` line, in which nothing is expanded.
pub fn quote(argument: &[u8]) -> String {
    let mut quoted = String::from('"');
    for &byte in argument {
        match byte {
            b'%' | b'$' => quoted.extend([char::from(byte); 2]),
            b'"' | b'\\' | ..b' ' | 0x7f.. => _ = write!(quoted, "\\x{byte:02x}"),
            _ => quoted.push(byte.into()),
        }
    }
    quoted + "\""
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_argument_stays_text() {
        assert_eq!(super::quote(b"/a b/%h$X\"\n;"), r#""/a b/%%h$$X\x22\x0a;""#);
    }
}
