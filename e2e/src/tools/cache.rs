//! One directory of installed tools, shared by every checkout and safe to fill from several at once.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};

pub const CACHE_VARIABLE: &str = "LAB_CACHE";

pub fn root() -> PathBuf {
    std::env::var_os(CACHE_VARIABLE).map_or_else(
        || std::env::home_dir().unwrap_or_else(std::env::temp_dir).join(".cache/etcd-handoff-lab"),
        PathBuf::from,
    )
}

/// Waits for the lock called `name`, and holds it until the file is dropped.
pub fn lock(name: &str) -> Result<File> {
    let directory = root().join("locks");
    fs::create_dir_all(&directory).with_context(|| format!("cannot create {}", directory.display()))?;
    let file = File::create(directory.join(name))?;
    file.lock()?;
    Ok(file)
}

pub fn is_locked(name: &str) -> bool {
    File::open(root().join("locks").join(name)).is_ok_and(|file| file.try_lock().is_err())
}

/// The directory of the tool `name`, if it is fully installed.
pub fn installed(name: &str) -> Option<PathBuf> {
    Some(root().join("tools").join(name)).filter(|directory| directory.join(".installed").exists())
}

/// The directory of the tool `name`. `install` creates and fills it, the first time only.
pub fn once(name: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    if let Some(directory) = installed(name) {
        return Ok(directory);
    }
    let _lock = lock(name)?;
    let directory = root().join("tools").join(name);
    if installed(name).is_none() {
        eprintln!("lab: installing {name}");
        let started = Instant::now();
        let _ = fs::remove_dir_all(&directory);
        fs::create_dir_all(root().join("tools"))?;
        install(&directory).with_context(|| format!("cannot install {name}"))?;
        File::create(directory.join(".installed"))?;
        eprintln!("lab: installed {name} in {:.0?}", started.elapsed());
    }
    Ok(directory)
}

/// A package manager's command. It keeps the user's environment, and runs on the network of the
/// main thread, since the calling thread may have moved to a lab's, which has no route out.
pub fn installer(program: impl AsRef<OsStr>) -> Result<Command> {
    let mut command = Command::new(program);
    command.stdin(Stdio::null());
    if fs::read_link("/proc/self/ns/net")? != fs::read_link("/proc/thread-self/ns/net")? {
        let network = File::open("/proc/self/ns/net")?;
        // SAFETY: setns is a plain system call.
        unsafe { command.pre_exec(move || Ok(setns(&network, CloneFlags::CLONE_NEWNET)?)) };
    }
    Ok(command)
}

/// For the name of something that must be made anew when its recipe changes.
pub fn digest(recipe: &str) -> String {
    hex::encode(&ring::digest::digest(&ring::digest::SHA256, recipe.as_bytes()).as_ref()[..6])
}
