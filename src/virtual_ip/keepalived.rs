//! keepalived's configuration: reads a legacy control plane's, and writes one that every new machine can share.

use std::path::PathBuf;

use anyhow::Result;
use clients::files;
use clients::kubeadm::{Component, StaticPod, this_node};
use planner::text;

use super::{Holder, Program};

const USUAL_CONFIG: &str = "/etc/keepalived/keepalived.conf";
/// The settings that must be the same on every node of a VRRP instance.
const SHARED: [&str; 8] = [
    "interface",
    "virtual_router_id",
    "version",
    "advert_int",
    "use_vmac",
    "authentication",
    "virtual_ipaddress",
    "virtual_ipaddress_excluded",
];
const UNICAST: [&str; 2] = ["unicast_src_ip", "unicast_peer"];

/// A line's words, and the block that follows them. It has no `Debug`, since it may hold VRRP's password.
#[derive(Clone, Default)]
struct Statement {
    words: Vec<String>,
    block: Vec<Statement>,
}

#[derive(Clone)]
pub struct Instance(Statement);

/// The path of keepalived's configuration on this node: the one that its static pod mounts, or else the default.
pub fn config_path() -> Result<PathBuf> {
    let pod = this_node::manifest(Component::Keepalived)?;
    Ok(pod.as_ref().and_then(|pod| mounted_file(pod, "keepalived.conf")).unwrap_or(USUAL_CONFIG.into()))
}

/// The file of this name that a pod mounts, by itself or with its directory.
pub fn mounted_file(pod: &StaticPod, name: &str) -> Option<PathBuf> {
    pod.fields
        .host_volumes()
        .flat_map(|(_, source)| [source.to_owned(), source.join(name)])
        .find(|it| it.ends_with(name) && it.is_file())
}

pub fn on_this_node() -> Result<Vec<Instance>> {
    Ok(instances(&files::read_if_present(&config_path()?)?.unwrap_or_default()))
}

pub fn instances(config: &[u8]) -> Vec<Instance> {
    let config = String::from_utf8_lossy(config);
    let mut words = config.lines().flat_map(|line| {
        let words = line.trim_start_matches('\u{feff}').split_whitespace();
        let words = words.take_while(|word| !word.starts_with(['#', '!']));
        // `authentication{` is two words, and `{{` begins a template's placeholder.
        let words = words.flat_map(|word| match word.strip_suffix('{').filter(|_| !word.contains("{{")) {
            Some(before) => vec![before, "{"],
            None => vec![word],
        });
        words.filter(|word| !word.is_empty()).chain(["\n"])
    });
    let statements = read_block(&mut words, 0).into_iter();
    statements.filter(|statement| statement.is("vrrp_instance")).map(Instance).collect()
}

fn read_block(words: &mut dyn Iterator<Item = &str>, depth: usize) -> Vec<Statement> {
    const MAX_DEPTH: usize = 16;
    let (mut block, mut is_new_line) = (Vec::<Statement>::new(), true);
    while let Some(word) = words.next().filter(|word| *word != "}") {
        match (word, block.last_mut()) {
            ("\n", _) => {}
            ("{", Some(last)) if depth < MAX_DEPTH => last.block = read_block(words, depth + 1),
            (_, Some(last)) if !is_new_line => last.words.push(word.into()),
            _ => block.push(Statement { words: vec![word.into()], block: Vec::new() }),
        }
        is_new_line = word == "\n" || word == "{";
    }
    block
}

impl Statement {
    fn is(&self, keyword: &str) -> bool {
        self.words.first().is_some_and(|first| first == keyword)
    }

    fn lines(&self) -> Vec<String> {
        let words = self.words.join(" ");
        if self.block.is_empty() {
            return vec![words];
        }
        let inner = self.block.iter().flat_map(Self::lines).map(|line| format!("  {line}"));
        [format!("{words} {{")].into_iter().chain(inner).chain(["}".into()]).collect()
    }
}

impl Instance {
    fn setting(&self, keyword: &str) -> Option<&Statement> {
        self.0.block.iter().find(|statement| statement.is(keyword))
    }

    fn value(&self, keyword: &str) -> Option<&str> {
        self.setting(keyword)?.words.get(1).map(String::as_str)
    }

    pub fn holder(&self) -> Holder {
        let entries = self.0.block.iter().filter(|it| it.words[0].starts_with("virtual_ipaddress"));
        let addresses = entries.flat_map(|it| &it.block).filter_map(|it| it.words[0].split('/').next());
        let unicast = UNICAST.iter().filter_map(|keyword| self.setting(keyword)).map(|statement| {
            let values = statement.words[1..].iter().chain(statement.block.iter().map(|it| &it.words[0]));
            (statement.words[0].clone(), text::list(values))
        });
        Holder {
            program: Program::Keepalived,
            addresses: addresses.map(str::to_lowercase).collect(),
            interface: self.value("interface").map(Into::into),
            election: format!("the router ID {}", self.value("virtual_router_id").unwrap_or("0")),
            identities: unicast.filter(|(_, value)| !text::has_placeholder(value)).collect(),
        }
    }

    /// Why this instance, on a machine that has just booted, could not share an address with `legacy`.
    pub fn clash_with(&self, legacy: &Self) -> Option<&'static str> {
        let of = |instance: &Self| instance.setting("authentication").map(Statement::lines);
        if of(self) != of(legacy) {
            return Some("its authentication differs, so both would hold it at once");
        }
        let is_untracked = self.setting("track_script").is_none();
        is_untracked
            .then_some("it has no track_script, so it would hold it on a machine whose API server is down")
    }

    /// A machine with this configuration takes the address only when no legacy node claims it, and only while the
    /// endpoint's `port` on itself leads to a ready API server.
    pub fn config_for_new_machines(&self, port: u16) -> String {
        let shared = SHARED.iter().filter_map(|keyword| self.setting(keyword)).flat_map(Statement::lines);
        let shared = text::joined(shared.map(|line| format!("  {line}\n")), "");
        format!(
            "global_defs {{\n  script_user root\n  enable_script_security\n}}\n\
             vrrp_script api_server {{\n  \
               script \"/usr/bin/env curl -sfk --noproxy localhost -m 3 -o /dev/null https://localhost:{port}/readyz\"\n  \
               interval 1\n  timeout 4\n  fall 3\n  rise 1\n  init_fail\n}}\n\
             vrrp_instance control_plane {{\n  state BACKUP\n  priority 1\n{shared}  \
               track_script {{\n    api_server\n  }}\n}}\n"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: &str = "\u{feff}! comment {\r\nvrrp_instance VI_1\r\n{\r\n state MASTER\n interface ens3 # uplink\n \
        virtual_router_id 51\n priority 101\n authentication{\n auth_type PASS\n auth_pass 42\n }\n \
        virtual_ipaddress { 10.0.0.100/24 dev ens3 }\n notify /opt/notify.sh\n}\n\
        vrrp_instance ingress {\n unicast_peer {\n 10.0.0.3\n }\n virtual_ipaddress {\n {{ VIP }}\n }\n}\n";

    #[test]
    fn a_new_machine_joins_the_same_election_behind_the_legacy_nodes() {
        let found = instances(CONFIG.as_bytes());
        let holder = found[0].holder();
        assert_eq!(
            (&holder.addresses[..], holder.interface.as_deref()),
            (&["10.0.0.100".into()][..], Some("ens3"))
        );
        assert_eq!(found[1].holder().identities, [("unicast_peer".into(), "10.0.0.3".into())]);

        let written = found[0].config_for_new_machines(8443);
        assert_eq!(Vec::from_iter(instances(written.as_bytes()).iter().map(Instance::holder)), [holder]);
        for wanted in ["priority 1\n", "state BACKUP", "auth_pass 42", "localhost:8443/readyz"] {
            assert!(written.contains(wanted), "{written}");
        }
        assert!(!written.contains("notify"));

        let clash = |config: &str| instances(config.as_bytes())[0].clash_with(&found[0]).unwrap_or_default();
        assert_eq!(clash(&written), "");
        assert!(
            clash(CONFIG).contains("track_script") && clash(&written.replace("42", "7")).contains("authen")
        );
    }

    #[test]
    fn a_damaged_file_ends_the_reading() {
        for damaged in
            ["{ { {", "} vrrp_instance a {", &"a {".repeat(100_000), "vrrp_instance a { virtual_ipaddress {"]
        {
            assert!(instances(damaged.as_bytes()).iter().all(|it| it.holder().addresses.is_empty()));
        }
    }
}
