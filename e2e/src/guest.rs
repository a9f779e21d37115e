//! A Debian 13 machine under qemu's emulation, for what the host's own kernel cannot show. It has no network.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::process::{self, Daemon, output_of};
use crate::tools::{ETCD, ETCD_3_5_EARLY, KUBERNETES, cache, debian};
use crate::{product, scratch, wait};

const PACKAGES: &str = "linux-image-cloud-amd64,systemd-sysv,udev,kmod,haproxy,iproute2,iptables,procps";
/// Emulation is about this many times slower.
const SLOWDOWN: u32 = 20;
const UNIT: &str = "\
[Unit]
SuccessAction=poweroff-force
FailureAction=poweroff-force

[Service]
ExecStart=/bin/sh -e /run-test
StandardOutput=tty
TTYPath=/dev/ttyS0
";
/// Links the guest's root, and then the host's files at their own paths, into one tree.
const MAKE_DISK: &str = r#"
root=$1; shift
cp -al "$root" tree
(cd / && cp -a --parents "$@" "$OLDPWD/tree")
cp run-test tree/
cp run-test.service tree/etc/systemd/system/
mke2fs -q -t ext4 -d tree disk 16G
rm -rf tree"#;

/// Runs one test of the running test program in the guest. The guest gets a copy of the tools and
/// images that the cache has, and can install no others.
pub async fn run_test(name: &str) -> Result<()> {
    let (root, directory, program) = (root()?, scratch::directory()?, std::env::current_exe()?);
    let (binary, cache) = (product::binary()?, cache::root());
    let script = format!(
        "modprobe -a overlay bridge br_netfilter veth nft_compat\n\
         export {}={binary:?} {}={cache:?} {}={SLOWDOWN}\n\
         exec {program:?} --ignored --exact {name} --nocapture\n",
        product::BINARY_VARIABLE,
        cache::CACHE_VARIABLE,
        wait::SLOWDOWN_VARIABLE,
    );
    fs::write(directory.path().join("run-test"), script)?;
    fs::write(directory.path().join("run-test.service"), UNIT)?;
    let mut make_disk = process::command("sh");
    make_disk.args(["-ec", MAKE_DISK, "make-disk"]).arg(&root).current_dir(&directory);
    make_disk.args([program, binary, product::built_with_the_lab("lab")?, cache.join("engine")]);
    make_disk.arg(scratch::repository().join("e2e/node-image")).args(tools_of_kind_nodes());
    output_of(&mut make_disk)?;

    let mut qemu = process::command("qemu-system-x86_64");
    qemu.args(["-accel", "tcg,thread=multi", "-cpu", "Nehalem", "-smp", "2", "-m", "6G"]);
    qemu.args([
        "-nographic",
        "-no-reboot",
        "-nic",
        "none",
        "-drive",
        "file=disk,format=raw,if=virtio,cache=unsafe",
    ]);
    qemu.arg("-kernel").arg(root.join("vmlinuz")).arg("-initrd").arg(root.join("initrd.img"));
    // A tmpfs on /tmp would hide the files that were copied there.
    let options = "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off \
                   systemd.mask=tmp.mount systemd.unit=run-test.service";
    qemu.args(["-append", options]).current_dir(&directory);
    let mut guest = Daemon::start(qemu, &scratch::logs()?.join("console.log"))?;
    wait::within(SLOWDOWN * wait::TIMEOUT, "the guest to power off", async || {
        ensure!(!guest.is_running(), "{}", process::tail(guest.log(), 5));
        Ok(())
    })
    .await?;
    let said = process::tail(guest.log(), 40);
    ensure!(said.contains(" 1 passed;"), "{said}");
    Ok(())
}

fn tools_of_kind_nodes() -> Vec<PathBuf> {
    let names = [
        "docker".into(),
        format!("kubernetes-{KUBERNETES}"),
        format!("etcd-{ETCD}"),
        format!("etcd-{ETCD_3_5_EARLY}"),
    ];
    names.iter().filter_map(|name| cache::installed(name)).collect()
}

fn root() -> Result<PathBuf> {
    let bootstrap = |directory: &Path| debian::bootstrap("trixie", PACKAGES, &directory.join("root"));
    Ok(cache::once(&format!("guest-root-{}", cache::digest(PACKAGES)), bootstrap)?.join("root"))
}
