//! What a template's hooks will ask of `prekubeadm` and `postkubeadm`, read by those commands' own parsers.

use clap::Parser;
use serde_json::Value;

use crate::capi::review::Machines;
use crate::capi::template::hooks::{arguments_of, installed, size_asked_for};
use crate::etcd::Endpoint;
use crate::handoff::checks::Findings;
use crate::handoff::commands::choices::WithExtras;
use crate::handoff::commands::{finish, prekubeadm};
use crate::handoff::model::reason::FitCheck;
use crate::handoff::model::size::Size;

const GENERATE: &str = "let `etcd-handoff generate template --from` write the hooks";

#[derive(Default)]
pub struct Hooks {
    pub size: Size,
    pub holds: bool,
    pub endpoints: Vec<Endpoint>,
    pub waived: Vec<&'static str>,
}

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Before {
    #[command(flatten)]
    it: WithExtras<prekubeadm::Options>,
    #[arg(long, default_value_t)]
    members: Size,
    #[command(flatten)]
    _output: OutputFlags,
}

#[derive(Parser)]
#[command(no_binary_name = true)]
struct After {
    #[command(flatten)]
    it: WithExtras<finish::HookOptions>,
    #[command(flatten)]
    _output: OutputFlags,
}

#[derive(clap::Args)]
struct OutputFlags {
    #[arg(short, long, value_enum)]
    output: Option<crate::report::Output>,
    #[arg(short, long)]
    verbose: bool,
}

impl Hooks {
    pub fn read(config_spec: &Value, machines: &Machines, findings: &mut Findings) -> Self {
        findings.judges([FitCheck::Hooks]);
        let mut hooks = Self { size: size_asked_for(config_spec), ..Self::default() };
        if let Some(Before { it, .. }) =
            parsed(config_spec, "preKubeadmCommands", "prekubeadm", machines, findings)
        {
            hooks.waived = it.extras.also_waived.names_with(&it.options.waivers);
            match Endpoint::parse_arguments(&it.options.endpoints) {
                _ if it.options.dry_run => findings.refuse(
                    FitCheck::Hooks,
                    "prekubeadm has --dry-run, so kubeadm would found an empty cluster",
                    "remove that flag",
                ),
                Ok(endpoints) if !endpoints.is_empty() => hooks.endpoints = endpoints,
                Ok(_) => findings.refuse(FitCheck::Hooks, "prekubeadm is given no etcd endpoint", GENERATE),
                Err(error) => {
                    findings.refuse(FitCheck::Hooks, format!("prekubeadm would stop: {error}"), GENERATE)
                }
            }
        }
        let after: Option<After> =
            parsed(config_spec, "postKubeadmCommands", "postkubeadm", machines, findings);
        hooks.holds = after.is_some_and(|after| after.it.options.hold);
        hooks
    }
}

fn parsed<Flags: Parser>(
    config_spec: &Value,
    field: &str,
    command: &str,
    machines: &Machines,
    findings: &mut Findings,
) -> Option<Flags> {
    let Some(hook) =
        installed(config_spec, field).find(|hook| hook.split_whitespace().any(|word| word == command))
    else {
        let mut scripts =
            machines.files.contents.values().flatten().map(|content| String::from_utf8_lossy(content));
        match config_spec[field].to_string().contains(command) || scripts.any(|script| script.contains(command)) {
            true => findings.warn(FitCheck::Hooks, format!("{command} runs within a script, so its flags were not judged")),
            false if command == "prekubeadm" => findings.refuse(
                FitCheck::Hooks,
                format!("{field} does not run {command}, so kubeadm would found an empty cluster under this one's CA"),
                GENERATE,
            ),
            false => findings.refuse(FitCheck::Hooks, format!("{field} does not run {command}, so the handoff would not go on"), GENERATE),
        }
        return None;
    };
    if !hook.contains("|| exit") && config_spec["format"] != "ignition" && command == "prekubeadm" {
        let warning = "prekubeadm has no `|| exit 1`; should the image lack the program, kubeadm would found an empty cluster";
        findings.warn(FitCheck::Hooks, warning);
    }
    let arguments = arguments_of(hook, command);
    if arguments.iter().any(|word| crate::text::has_placeholder(word) || word.contains('`')) {
        findings.warn(
            FitCheck::Hooks,
            format!("the machine fills in some of {command}'s arguments, so they were not judged"),
        );
        return None;
    }
    let refuse = |error: clap::Error| {
        let cause = error.to_string().lines().next().unwrap_or_default().replace("error: ", "");
        findings.refuse(FitCheck::Hooks, format!("{command} would stop: {cause}"), GENERATE);
    };
    Flags::try_parse_from(arguments).map_err(refuse).ok()
}
