//! Judges what a template's hooks will ask of `prekubeadm` and `postkubeadm`.

use clients::etcd::Endpoint;
use planner::handoff::model::{Check, Size, Waivers};

use crate::capi::review::Bootstrap;
use crate::capi::template::hooks::{InstalledHook, field_of, holds, size_if_known};
use crate::handoff::checks::Findings;
use crate::handoff::commands::hook::Hook;

const GENERATE: &str = "let `etcd-handoff generate template --from` write the hooks";

#[derive(Default)]
pub struct HookFlags {
    /// `None` if `prekubeadm` will have no `--members`.
    pub members: Option<Size>,
    pub holds: bool,
    pub endpoints: Vec<Endpoint>,
    pub waived: Vec<&'static str>,
}

impl HookFlags {
    /// `assumed` is the `--members` to use if the hook cannot be read.
    pub fn read(bootstrap: &Bootstrap, assumed: Option<Size>, findings: &mut Findings) -> Self {
        findings.judges([Check::Hooks]);
        let config_spec = &bootstrap.view.control_plane.spec.kubeadm_config_spec;
        let stated = size_if_known(config_spec).filter(|size| size.is_several());
        let members = stated.or(assumed).or(Some(Size::ONE));
        let mut hooks = Self { members, holds: holds(config_spec), ..Self::default() };
        if let Some(Hook::Prekubeadm(it)) = parsed("prekubeadm", bootstrap, findings) {
            hooks.members = it.members;
            hooks.waived = it.skip.waivers().names().collect();
            match Endpoint::parse_arguments(&it.endpoints) {
                _ if it.dry_run => findings.refuse(
                    Check::Hooks,
                    "prekubeadm has --dry-run, so kubeadm would found an empty cluster",
                    "remove that flag",
                ),
                Ok(endpoints) if !endpoints.is_empty() => hooks.endpoints = endpoints,
                Ok(_) => findings.refuse(Check::Hooks, "prekubeadm is given no etcd endpoint", GENERATE),
                Err(error) => {
                    findings.refuse(Check::Hooks, format!("prekubeadm would stop: {error}"), GENERATE)
                }
            }
        }
        // A template without the hook adds no member. It may describe the KubeadmControlPlane that owns this cluster.
        if !config_spec.to_string().contains("prekubeadm") {
            hooks.waived.push(Check::ManagedControlPlane.into());
        }
        parsed("postkubeadm", bootstrap, findings);
        hooks
    }

    pub fn size(&self) -> Size {
        self.members.unwrap_or(Size::ONE)
    }
}

/// Warns of each refusal that `waivers` lift here, and that the hook will meet again. Call it after its own waivers.
pub fn require_waivers(waivers: &Waivers, findings: &mut Findings) {
    for check in waivers.0.iter().filter(|check| check.is_waived_in_the_hook()) {
        if findings.refusals.iter().any(|refusal| refusal.is(*check)) {
            let warning = format!(
                "prekubeadm lacks --skip-check {check}, so it will refuse; give that flag to `generate template`"
            );
            findings.warn(Check::Hooks, warning);
        }
    }
}

fn parsed(command: &str, bootstrap: &Bootstrap, findings: &mut Findings) -> Option<Hook> {
    let config_spec = &bootstrap.view.control_plane.spec.kubeadm_config_spec;
    let Some(hook) = InstalledHook::find(config_spec, command) else {
        let field = field_of(command);
        let mut scripts =
            bootstrap.files.contents.values().flatten().map(|content| String::from_utf8_lossy(content));
        match config_spec[field].to_string().contains(command) || scripts.any(|script| script.contains(command)) {
            true => findings.warn(Check::Hooks, format!("{command} runs within a script, so its flags were not judged")),
            false if command == "prekubeadm" => findings.refuse(
                Check::Hooks,
                format!("{field} does not run {command}, so kubeadm would found an empty cluster under this one's CA"),
                GENERATE,
            ),
            false => findings.refuse(Check::Hooks, format!("{field} does not run {command}, so the handoff would not go on"), GENERATE),
        }
        return None;
    };
    if !hook.text.contains("|| exit")
        && bootstrap.view.config_spec.format != "ignition"
        && command == "prekubeadm"
    {
        let warning = "prekubeadm has no `|| exit 1`; should the image lack the program, kubeadm would found an empty cluster";
        findings.warn(Check::Hooks, warning);
    }
    if hook.words.iter().skip(1).any(|word| planner::text::has_placeholder(word) || word.contains('`')) {
        let warning = format!("the machine fills in some of {command}'s arguments, so they were not judged");
        findings.warn(Check::Hooks, warning);
        return None;
    }
    let refuse = |error: clap::Error| {
        let cause = error.to_string().lines().next().unwrap_or_default().replace("error: ", "");
        findings.refuse(Check::Hooks, format!("{command} would stop: {cause}"), GENERATE);
    };
    Hook::parse(&hook.words).map_err(refuse).ok()
}
