//! Keeps one process running for each static pod manifest.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clients::kube::{items, name_of};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use serde_json::Value;

use super::{WITHHELD, images, log};
use crate::tools::cache;

const GRACE: Duration = Duration::from_secs(30);
const RESTART_DELAY: Duration = Duration::from_millis(500);

pub const MANIFESTS: &str = "/etc/kubernetes/manifests";

pub fn manifests() -> BTreeMap<PathBuf, String> {
    manifests_in(Path::new(MANIFESTS)).unwrap_or_default()
}

/// The text of each manifest, by its path. Like the kubelet, this skips only hidden files.
pub fn manifests_in(directory: &Path) -> Result<BTreeMap<PathBuf, String>> {
    let entries = fs::read_dir(directory)?.flatten();
    let visible = entries.filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
    Ok(visible.filter_map(|entry| Some((entry.path(), fs::read_to_string(entry.path()).ok()?))).collect())
}

struct Running {
    pid: Pid,
    manifest: String,
    asked_to_stop: Option<Instant>,
}

pub fn supervise() -> Result<()> {
    let mut running = BTreeMap::<PathBuf, Running>::new();
    let mut not_before = BTreeMap::<PathBuf, Instant>::new();
    // As the kubelet, it acts on a removal at once.
    let removals = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
    removals.add_watch(MANIFESTS, AddWatchFlags::IN_MOVED_FROM | AddWatchFlags::IN_DELETE)?;
    loop {
        // As the first process, this one also inherits every orphan.
        while let Ok(status) = waitpid(None, Some(WaitPidFlag::WNOHANG))
            && let Some(pid) = status.pid()
        {
            for (path, _) in running.extract_if(.., |_, pod| pod.pid == pid) {
                log(format_args!("{} ended: {status:?}", path.display()));
                not_before.insert(path, Instant::now() + RESTART_DELAY);
            }
        }
        while fs::exists(super::FROZEN)? {
            std::thread::sleep(Duration::from_millis(100));
        }
        let wanted = manifests();
        for (path, pod) in running.iter_mut().filter(|(path, pod)| wanted.get(*path) != Some(&pod.manifest)) {
            match pod.asked_to_stop {
                None => {
                    log(format_args!("stopping {}", path.display()));
                    pod.asked_to_stop = Some(Instant::now());
                    kill(pod.pid, Signal::SIGTERM)?;
                }
                Some(asked) if asked.elapsed() > GRACE => kill(pod.pid, Signal::SIGKILL)?,
                Some(_) => {}
            }
        }
        for (path, manifest) in wanted {
            if running.contains_key(&path) || not_before.get(&path).is_some_and(|time| *time > Instant::now())
            {
                continue;
            }
            match start(&manifest) {
                Ok(pid) => {
                    log(format_args!("started {}", path.display()));
                    running.insert(path, Running { pid, manifest, asked_to_stop: None });
                }
                Err(error) => {
                    log(format_args!("cannot start {}: {error:#}", path.display()));
                    not_before.insert(path, Instant::now() + RESTART_DELAY);
                }
            }
        }
        _ = poll(&mut [PollFd::new(removals.as_fd(), PollFlags::POLLIN)], 100u8);
        _ = removals.read_events();
    }
}

fn start(manifest: &str) -> Result<Pid> {
    let pod: Value = serde_yaml::from_str(manifest)?;
    let (name, container) = (name_of(&pod), &pod["spec"]["containers"][0]);
    ensure!(!Path::new(WITHHELD).join(name).exists(), "the test withholds it");
    let mut words =
        items(&container["command"]).iter().chain(items(&container["args"])).filter_map(Value::as_str);
    let mut command = match words.next() {
        Some(program) => Command::new(locate(program, container["image"].as_str().unwrap_or_default())?),
        None => images::default_command(&pod).context("it has no command")?,
    };
    for variable in items(&container["env"]) {
        if let (Some(name), Some(value)) = (variable["name"].as_str(), variable["value"].as_str()) {
            command.env(name, value);
        }
    }
    let output = File::options().create(true).append(true).open(format!("/var/log/{name}.log"))?;
    let child = command.args(words).stdout(output.try_clone()?).stderr(output).spawn()?;
    Ok(Pid::from_raw(child.id().try_into()?))
}

/// An image's tag picks the installed version. Other programs come from the path.
fn locate(program: &str, image: &str) -> Result<PathBuf> {
    let tag = image.rsplit(':').next().unwrap_or_default();
    let version = tag.trim_start_matches('v').split('-').next().unwrap_or_default();
    let tool = match program {
        "etcd" => format!("etcd-{version}"),
        _ if program.starts_with("kube-") => format!("kubernetes-{version}"),
        _ => return Ok(program.into()),
    };
    Ok(cache::installed(&tool).with_context(|| format!("no image {image}"))?.join("bin").join(program))
}
