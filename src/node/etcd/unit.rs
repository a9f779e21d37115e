//! etcd as a systemd unit. Drop-ins stop it and let it join, so the operator's own files are never edited.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clients::kubeadm::flags::{self, Flags};
use clients::kubeadm::parse_flags;
use clients::{files, yaml};
use planner::member::ReplaceReason;
use planner::refusal::{Refusal, UsageError};
use planner::text;
use regex_lite::{Captures, Regex};

use super::{JOIN_FLAGS, Joining, join_flags, without_join_flags};
use crate::node::systemd::{self, UNITS};

const HELD: &str = "etcd-handoff-stopped.conf";
/// systemd ignores this one. It shows a rerun that the unit may not have been started.
const RELEASING: &str = "etcd-handoff-starting";
/// Drop-ins apply in alphabetical order.
const JOINING: &str = "zz-etcd-handoff-joining.conf";
const JOINING_CONFIG: &str = "etcd-handoff-joining.json";
const PROPERTIES: &str =
    "--property=Id,LoadState,ExecStart,Environment,EnvironmentFiles,User,WorkingDirectory";

#[derive(Debug, Clone, Default)]
pub struct Unit {
    pub name: String,
    pub program: PathBuf,
    /// Empty for root.
    pub user: String,
    arguments: Vec<String>,
    directory: PathBuf,
    config_file: Option<PathBuf>,
    settings: Flags,
}

impl Unit {
    /// `None` if none is `named`, and there is no `etcd.service`.
    pub async fn find(named: Option<&str>) -> Result<Option<Self>> {
        let shown = match systemd::is_init() {
            true => systemd::output_of(&["show", PROPERTIES, "--", named.unwrap_or("etcd")]).await?,
            false => String::new(),
        };
        if !shown.lines().any(|line| line == "LoadState=loaded") {
            ensure!(
                named.is_none(),
                UsageError(format!("systemd has no unit {}", named.unwrap_or_default()))
            );
            return Ok(None);
        }
        Self::parse(&shown).map(Some)
    }

    fn parse(shown: &str) -> Result<Self> {
        let all =
            |name: &'static str| shown.lines().filter_map(move |it| it.strip_prefix(name)?.strip_prefix('='));
        let one = |name| all(name).next().unwrap_or_default();
        let assignments = shlex::split(one("Environment")).unwrap_or_default();
        let mut variables = flags::owned(assignments.iter().filter_map(|it| it.split_once('=')));
        for (path, _) in all("EnvironmentFiles").filter_map(|it| it.rsplit_once(" (")) {
            let text = files::read_if_present(path.as_ref())?.unwrap_or_default();
            variables.extend(flags::variables_in(&String::from_utf8_lossy(&text)));
        }

        let line =
            one("ExecStart").split(" ; ").find_map(|part| part.strip_prefix("argv[]=")).unwrap_or_default();
        let line = expand(line, &variables);
        // Some packages start etcd through `bash -c`.
        let mut words = line.split_whitespace().skip_while(|word| !Path::new(word).ends_with("etcd"));
        let program = words
            .next()
            .filter(|program| program.starts_with('/') && !is_a_script(program))
            .ok_or_else(|| {
                let observed =
                    format!("{} does not run etcd's own program, but a script or a container", one("Id"));
                Refusal::new(
                    ReplaceReason::UnsupportedPod,
                    observed,
                    "run etcd as a static pod, or from the unit directly",
                )
            })?;
        let arguments: Vec<_> = words.map(|word| word.replace(['"', '\''], "")).collect();

        let given = flags::owned(parse_flags(arguments.iter().map(String::as_str)));
        let mut unit = Self {
            name: one("Id").into(),
            program: program.into(),
            user: one("User").into(),
            directory: Path::new("/").join(one("WorkingDirectory").trim_start_matches(['!', '-'])),
            settings: [flags::of_etcd_variables(variables), given].concat(),
            arguments,
            config_file: None,
        };
        unit.config_file = unit.file("config-file");
        if let Some(path) = &unit.config_file {
            unit.settings = flags::of_etcd_config(&yaml::load_mapping(path)?.value);
        }
        Ok(unit)
    }

    pub fn flag(&self, name: &str) -> Option<&str> {
        flags::last(&self.settings, name).filter(|value| !value.is_empty())
    }

    pub fn file(&self, flag: &str) -> Option<PathBuf> {
        self.flag(flag).map(|path| self.directory.join(path))
    }

    fn drop_in(&self, file: &str) -> PathBuf {
        Path::new(UNITS).join(format!("{}.d", self.name)).join(file)
    }

    fn write_drop_in(&self, file: &str, text: String) -> Result<()> {
        let path = self.drop_in(file);
        std::fs::create_dir_all(files::parent(&path))?;
        files::sync_parent(files::parent(&path))?;
        files::write_atomically(&path, text, 0o644)
    }

    fn remove_drop_in(&self, file: &str) -> Result<()> {
        files::remove_if_present(&self.drop_in(file))?;
        let _ = std::fs::remove_dir(files::parent(&self.drop_in(file)));
        Ok(())
    }

    pub fn is_held(&self) -> bool {
        [HELD, RELEASING].iter().any(|file| self.drop_in(file).exists())
    }

    pub async fn hold(&self) -> Result<()> {
        systemd::systemctl(&["stop", "--no-block", &self.name]).await?;
        let text = "# Written by etcd-handoff, which removes it when it starts etcd.\n[Unit]\nConditionPathExists=!/\n";
        self.write_drop_in(HELD, text.into())?;
        systemd::systemctl(&["daemon-reload"]).await
    }

    pub async fn release(&self) -> Result<()> {
        self.write_drop_in(RELEASING, String::new())?;
        self.remove_drop_in(HELD)?;
        systemd::systemctl(&["daemon-reload"]).await?;
        // Earlier failures may have used up the unit's limit on starts.
        let _ = systemd::systemctl(&["reset-failed", &self.name]).await;
        // etcd tells systemd that it has started only once it has a quorum.
        systemd::systemctl(&["start", "--no-block", &self.name]).await?;
        self.remove_drop_in(RELEASING)
    }

    pub async fn start_joining(&self, joining: &Joining) -> Result<()> {
        let mut keeps = without_join_flags();
        let mut arguments = self.arguments.clone();
        arguments.retain(|word| keeps(word));
        arguments.extend(join_flags(&joining.initial_cluster));
        let mut unset = Vec::from(JOIN_FLAGS);
        if let Some(path) = &self.config_file {
            let mut config = yaml::load_mapping(path)?.value;
            let values = [joining.initial_cluster.as_str().into(), "existing".into(), false.into()];
            JOIN_FLAGS.into_iter().zip(values).for_each(|(flag, value)| config[flag] = value);
            self.write_drop_in(JOINING_CONFIG, config.to_string())?;
            arguments = vec![format!("--config-file={}", self.drop_in(JOINING_CONFIG).display())];
            unset.push("config-file");
        }
        let words = [self.program.to_string_lossy().into_owned()].into_iter().chain(arguments);
        let text = format!(
            "# {}\n# Written by etcd-handoff, which removes it when this member votes.\n\
             [Service]\nUnsetEnvironment={}\nExecStart=\nExecStart={}\n",
            serde_json::to_string(joining)?,
            text::joined(unset.into_iter().map(flags::etcd_variable), " "),
            text::joined(words.map(|word| systemd::quote(word.as_bytes())), " ")
        );
        self.write_drop_in(JOINING, text)?;
        self.release().await
    }

    pub fn joining(&self) -> Result<Option<Joining>> {
        let Some(text) = files::read_if_present(&self.drop_in(JOINING))? else { return Ok(None) };
        let first_line =
            String::from_utf8_lossy(&text).lines().next().unwrap_or_default().replacen("# ", "", 1);
        let joining = serde_json::from_str(&first_line);
        joining.map(Some).with_context(|| format!("{} is damaged", self.drop_in(JOINING).display()))
    }

    pub async fn end_joining(&self) -> Result<()> {
        self.remove_drop_in(RELEASING)?;
        self.remove_drop_in(JOINING)?;
        systemd::systemctl(&["daemon-reload"]).await?;
        self.remove_drop_in(JOINING_CONFIG)
    }
}

fn is_a_script(program: &str) -> bool {
    let mut head = [0; 2];
    File::open(program).and_then(|mut file| file.read_exact(&mut head)).is_ok() && head == *b"#!"
}

/// Fills in `$NAME` and `${NAME}`.
fn expand(line: &str, variables: &Flags) -> String {
    let reference = Regex::new(r"\$(?:(\$)|\{(\w+)\}|(\w+))").expect("it is valid");
    let value = |found: &Captures| match found.get(2).or(found.get(3)) {
        Some(name) => flags::last(variables, name.as_str()).unwrap_or_default().to_owned(),
        None => "$".into(),
    };
    reference.replace_all(line, value).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unit(command: &str, more: &str) -> Result<Unit> {
        Unit::parse(&format!(
            "Id=etcd.service\nExecStart={{ path=x ; argv[]={command} ; ignore_errors=no }}\n{more}"
        ))
    }

    #[test]
    fn reads_the_settings_of_each_kind_of_package() {
        let directory = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            std::fs::write(directory.path().join(name), text).unwrap();
            directory.path().join(name).display().to_string()
        };
        let file = write("env", "\u{feff}ETCD_NAME=\"a\"\r\nMORE=--data-dir data --wal-dir=/log\r\n");
        let variables = format!(
            "Environment=ETCD_NAME=host \"ETCD_DATA_DIR=/var/lib/e t\"\nEnvironmentFiles={file} (ignore_errors=no)\n\
             EnvironmentFiles=/missing (ignore_errors=yes)\nWorkingDirectory=/srv"
        );
        let config =
            write("config", "name: b\ndata-dir: /d\npeer-transport-security: {cert-file: /peer.crt}");
        for (command, name, data) in [
            ("/x/etcd", "a", "/var/lib/e t"),
            ("/x/etcd $MORE", "a", "/srv/data"),
            (r#"/bin/bash -c GOMAXPROCS=$(nproc) /x/etcd --name="${ETCD_NAME}-1""#, "a-1", "/var/lib/e t"),
            (&format!("/x/etcd --config-file {config}"), "b", "/d"),
        ] {
            let unit = unit(command, &variables).unwrap();
            assert_eq!(
                (unit.flag("name"), unit.file("data-dir")),
                (Some(name), Some(data.into())),
                "{command}"
            );
            assert_eq!(unit.flag("peer-cert-file").is_some(), name == "b");
        }
        for command in [&write("etcd", "#!/bin/sh\ndocker run"), "/usr/bin/podman run etcd:3.5"] {
            assert!(unit(command, "").unwrap_err().to_string().contains("a script or a container"));
        }
    }
}
