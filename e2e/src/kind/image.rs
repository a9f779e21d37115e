//! The node image, built from Debian and conda-forge packages without a container registry.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::Engine;
use super::engine::GUARD;
use crate::process::{self, SYSTEM_PATH, output_of};
use crate::tools::{self, cache, debian};
use crate::{product, scratch};

/// A kind node without the product. It does not guard the host's settings, so do not boot it.
const UNGUARDED_IMAGE: &str = "lab/unguarded";
/// A kind node without the product.
pub const BASE_IMAGE: &str = "lab/base:v1.34.3";
/// The same with the binary under test, made anew for each engine.
pub const NODE_IMAGE: &str = "lab/node:v1.34.3";
/// Names a stock kind image, which the host's own Docker pulls, to use instead of building one.
pub const STOCK_IMAGE_VARIABLE: &str = "LAB_NODE_IMAGE";

const PACKAGES: &str = "systemd,systemd-sysv,dbus,containerd,runc,containernetworking-plugins,iptables,iproute2,\
                        conntrack,procps,hostname,curl,cloud-init,haproxy,keepalived,openssl";
/// These would reach the host through a privileged container, or hide the boot message that kind waits for.
const MASKED_UNITS: &str = "console-getty.service getty-static.service getty@.service networking.service \
                            systemd-binfmt.service proc-sys-fs-binfmt_misc.automount systemd-sysctl.service \
                            systemd-modules-load.service systemd-random-seed.service systemd-pstore.service \
                            systemd-journald-audit.socket fstrim.timer e2scrub_all.timer e2scrub_reap.service \
                            apt-daily.timer apt-daily-upgrade.timer";

impl Engine {
    pub(crate) fn prepare_images(&self, etcd: &str) -> Result<()> {
        let start = match std::env::var(STOCK_IMAGE_VARIABLE) {
            Ok(stock) => self.fetch_stock(&stock).map(|()| stock)?,
            Err(_) => self.build_unguarded(etcd)?,
        };
        let files = scratch::directory()?;
        clients::files::write_atomically(&files.path().join("guard-sysctls"), GUARD, 0o755)?;
        self.add_program(&start, &files.path().join("guard-sysctls"), "guard-sysctls", BASE_IMAGE)?;
        self.add_program(BASE_IMAGE, &product::binary()?, "etcd-handoff", NODE_IMAGE)?;
        self.must(&["image", "prune", "--force"]).map(drop)
    }

    fn must(&self, arguments: &[&str]) -> Result<String> {
        output_of(&mut self.docker_command(arguments))
    }

    pub(crate) fn add_program(&self, image: &str, program: &Path, name: &str, result: &str) -> Result<()> {
        let change =
            r#"ENTRYPOINT ["/usr/local/bin/guard-sysctls","/usr/local/bin/entrypoint","/sbin/init"]"#;
        self.must(&["create", "--name=layer", "--network=none", image])?;
        self.must(&["cp", &program.to_string_lossy(), &format!("layer:/usr/local/bin/{name}")])?;
        self.must(&["commit", "--change", change, "layer", result])?;
        self.must(&["rm", "--volumes", "layer"]).map(drop)
    }

    fn fetch_stock(&self, image: &str) -> Result<()> {
        if self.must(&["image", "inspect", image]).is_err() {
            let directory = scratch::directory()?;
            let archive = directory.path().join("image.tar");
            output_of(cache::installer("docker")?.args(["pull", image]))?;
            output_of(cache::installer("docker")?.args(["save", image, "--output"]).arg(&archive))?;
            self.must(&["load", "--input", &archive.to_string_lossy()])?;
        }
        Ok(())
    }

    /// The tag is a digest of the recipe, so a change to it rebuilds the image.
    fn build_unguarded(&self, etcd: &str) -> Result<String> {
        let overlay = scratch::repository().join("e2e/node-image");
        let files = output_of(
            process::command("sh").args(["-c", "find . -type f | sort | xargs cat"]).current_dir(&overlay),
        )?;
        let recipe = [&files, include_str!("image.rs"), tools::KUBERNETES, etcd].concat();
        let image = format!("{UNGUARDED_IMAGE}:{}", cache::digest(&recipe));
        if self.must(&["image", "inspect", &image]).is_ok() {
            return Ok(image);
        }

        let (debian, kubernetes) = (debian_root()?, tools::kubernetes(tools::KUBERNETES)?);
        eprintln!("lab: building the node image");
        let directory = scratch::directory()?;
        let root = &directory.path().join("root");
        fs::create_dir(root)?;
        output_of(process::command("tar").arg("-xpf").arg(debian).arg("-C").arg(root))?;
        output_of(process::command("cp").arg("-R").arg(overlay.join(".")).arg(root))?;
        let programs = ["kubeadm", "kubelet", "kubectl"].map(|name| kubernetes.join(name));
        let programs = programs.into_iter().chain([tools::etcdctl()?]);
        output_of(process::command("cp").args(programs).arg(root.join("usr/bin")))?;

        let pause = self.save_pod_images(etcd, &root.join("kind/images.tar"))?;
        let containerd = root.join("etc/containerd/config.toml");
        fs::write(&containerd, fs::read_to_string(&containerd)?.replace("PAUSE_IMAGE", &pause))?;
        fs::write(root.join("kind/version"), format!("v{}", tools::KUBERNETES))?;
        fs::write(root.join("etc/machine-id"), "")?;
        fs::write(root.join("etc/cloud/cloud-init.disabled"), "")?;
        fs::create_dir_all(root.join("etc/kubernetes/manifests"))?;
        for (verb, units) in [
            ("enable", "containerd load-images kubelet"),
            ("disable", "haproxy keepalived"),
            ("mask", MASKED_UNITS),
        ] {
            output_of(process::command("chroot").arg(root).args(["systemctl", verb]).args(units.split(' ')))?;
        }
        self.import(
            root,
            &["ENV container=docker", "STOPSIGNAL SIGRTMIN+3", r#"ENTRYPOINT ["/bin/false"]"#],
            &image,
        )?;
        Ok(image)
    }

    /// Saves every image that kubeadm wants, under kubeadm's names, and gives the pause image's.
    /// kube-proxy would change the host's settings and CoreDNS has no package, so theirs only sleep.
    fn save_pod_images(&self, etcd: &str, archive: &Path) -> Result<String> {
        let kubernetes = tools::kubernetes(tools::KUBERNETES)?;
        let list = ["config", "images", "list", "--kubernetes-version", tools::KUBERNETES];
        let wanted = output_of(process::command(kubernetes.join("kubeadm")).args(list))?;
        let (mut images, mut pause) = (Vec::new(), None);
        for wanted in wanted.lines() {
            let (repository, _) = wanted.rsplit_once(':').context("an image has no tag")?;
            let name = repository.rsplit('/').next().unwrap_or(repository);
            let (image, program) = match name {
                "etcd" => (format!("{repository}:{etcd}-0"), tools::etcd(etcd)?),
                "pause" | "coredns" | "kube-proxy" => (wanted.into(), sleeper()?),
                _ => (wanted.into(), kubernetes.join(name)),
            };
            let (etcdutl, mut programs) = (tools::etcdutl(etcd)?, vec![(&*program, name)]);
            programs.extend((name == "etcd").then_some((&*etcdutl, "etcdutl")));
            self.import_programs(&programs, &image)?;
            pause = pause.or((name == "pause").then(|| image.clone()));
            images.push(image);
        }
        output_of(self.docker_command(&["save", "--output"]).arg(archive).args(images))?;
        pause.context("kubeadm names no pause image")
    }

    /// An image with these programs, each as `/usr/local/bin/NAME`, and the libraries that the first needs.
    pub fn import_programs(&self, programs: &[(&Path, &str)], image: &str) -> Result<()> {
        let (program, name) = programs[0];
        let directory = scratch::directory()?;
        let root = &directory.path().join("root");
        for path in ["usr/local/bin", "etc", "tmp"] {
            fs::create_dir_all(root.join(path))?;
        }
        for (program, name) in programs {
            fs::copy(program, root.join("usr/local/bin").join(name))?;
        }
        // conda-forge's builds need the loader even where ldd calls them static.
        let linked = output_of(process::command("ldd").arg(program).arg("/bin/true"))
            .or_else(|_| output_of(process::command("ldd").arg("/bin/true")))?;
        let libraries: std::collections::BTreeSet<_> =
            linked.split_whitespace().filter(|word| word.starts_with("/lib")).collect();
        output_of(process::command("cp").args(["--dereference", "--parents"]).args(libraries).arg(root))?;
        self.import(root, &[&format!(r#"ENTRYPOINT ["{name}"]"#)], image)
    }

    fn import(&self, root: &Path, changes: &[&str], image: &str) -> Result<()> {
        let archive = root.with_extension("tar");
        output_of(process::command("tar").arg("-cf").arg(&archive).arg("-C").arg(root).arg("."))?;
        let mut import = self.docker_command(&["import", "--change", &format!("ENV PATH={SYSTEM_PATH}")]);
        import.args(changes.iter().flat_map(|change| ["--change", change]));
        output_of(import.arg(archive).arg(image)).map(drop)
    }
}

fn debian_root() -> Result<std::path::PathBuf> {
    let directory = cache::once(&format!("node-root-{}", cache::digest(PACKAGES)), |directory| {
        debian::bootstrap("bookworm", PACKAGES, &directory.join("root.tar"))
    })?;
    Ok(directory.join("root.tar"))
}

/// A program that waits for a signal to end it.
fn sleeper() -> Result<std::path::PathBuf> {
    const SOURCE: &str = "#include <signal.h>\n#include <unistd.h>\n\
                          static void end(int number) { _exit(0); }\n\
                          int main(void) { signal(SIGTERM, end); while (1) pause(); }\n";
    let directory = cache::once("sleeper", |directory| {
        fs::create_dir(directory)?;
        fs::write(directory.join("sleeper.c"), SOURCE)?;
        output_of(process::command("cc").args(["-o", "sleeper", "sleeper.c"]).current_dir(directory))
            .map(drop)
    })?;
    Ok(directory.join("sleeper"))
}
