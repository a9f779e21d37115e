//! A host's advice names commands for that host. This makes them the commands for the workstation.

use regex_lite::Regex;

pub struct Wording {
    /// What makes a command act on this move, such as `--legacy root@legacy-1`.
    pub flags: String,
    command: Regex,
    generator: Regex,
}

impl Wording {
    pub fn new(flags: String) -> Self {
        let command = "`etcd-handoff ((?:status|switch|finish|abort|decommission)[^`]*)`\
                       (?: (?:here|was run|on (?:any|a) (?:new machine|legacy one|legacy control plane)))?";
        let [command, generator] =
            [command, "generate template(?: --from)?`"].map(|it| Regex::new(it).expect("it is valid"));
        Self { flags, command, generator }
    }

    pub fn of(&self, advice: &str) -> String {
        let is_right = |text: &str| ["--cluster", "--reopen", "` was run"].iter().any(|it| text.contains(it));
        let with_flags = |found: &regex_lite::Captures| match is_right(&found[0]) {
            true => found[0].to_owned(),
            false => format!("`etcd-handoff {} {}`", &found[1], self.flags),
        };
        self.generator.replace_all(&self.command.replace_all(advice, with_flags), "migrate`").into()
    }
}

#[test]
fn advice_can_be_pasted_on_the_workstation() {
    let wording = Wording::new("--legacy a".into());
    assert_eq!(
        wording.of("`etcd-handoff switch` on any new machine, and then `etcd-handoff abort --machine m`"),
        "`etcd-handoff switch --legacy a`, and then `etcd-handoff abort --machine m --legacy a`"
    );
    assert_eq!(wording.of("give `generate template` --skip-check x"), "give `migrate` --skip-check x");
    for kept in [
        "`etcd-handoff finish --cluster prod`",
        "`etcd-handoff retire`",
        "`etcd-handoff abort` was run",
        "`etcd-handoff abort --reopen` on a legacy control plane",
    ] {
        assert_eq!(wording.of(kept), kept);
    }
}
