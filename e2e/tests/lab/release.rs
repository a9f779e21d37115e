//! Every way of getting the binary onto a machine. The ignored tests make release builds: `e2e/run release`.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result};
use clients::kube::items;
use clients::{files, yaml};
use lab::cluster::{Layout, Legacy};
use lab::kind::BASE_IMAGE;
use lab::network::{GATEWAY, Lab};
use lab::process::{self, Ran, output_of};
use lab::scenario::Handoff;
use lab::tools::{self, cache};
use lab::{product, scratch};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const INSTALLED: &str = "/usr/local/bin/etcd-handoff";

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

/// Serves `body` in the lab's network, for the rest of the test.
pub async fn serve(body: Vec<u8>) -> Result<String> {
    let listener = tokio::net::TcpListener::bind((GATEWAY, 0)).await?;
    let url = format!("http://{}/etcd-handoff?a=1&b=2", listener.local_addr()?);
    let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
    let response = [head.into_bytes(), body].concat();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let _ = stream.read(&mut [0; 4096]).await;
            let _ = stream.write_all(&response).await;
        }
    });
    Ok(url)
}

/// `image/build`'s file whose name ends so, after a check of its checksum file.
fn built(ending: &str) -> Result<PathBuf> {
    let dist = scratch::repository().join("target/dist");
    // Once, or one test would rewrite the files that another is reading.
    static BUILD: LazyLock<Result<String>> =
        LazyLock::new(|| output_of(&mut cache::installer(scratch::repository().join("image/build"))?));
    BUILD.as_ref().map_err(|error| anyhow::anyhow!("{error:#}"))?;
    let found = files::entries(&dist)?.into_iter().find(|path| path.to_string_lossy().ends_with(ending));
    let path = found.with_context(|| format!("image/build wrote no *{ending}"))?;
    output_of(
        process::command("sha256sum")
            .arg("--check")
            .arg(format!("{}.sha256", path.display()))
            .current_dir(dist),
    )?;
    Ok(path)
}

/// Replaces the lab's own build with `binary` on every machine, and hands a cluster over.
fn clusterctl_finds_the_plugin_in(directory: &Path) -> Result<()> {
    let mut clusterctl = process::command(lab::capi::clusterctl()?);
    let help = output_of(clusterctl.env("PATH", directory).args(["handoff", "migrate", "--help"]))?;
    assert!(help.contains("--legacy"), "{help}");
    Ok(())
}

async fn completes_a_handoff(binary: &Path) -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let first = legacy.first_machine().await?;
    for machine in [&legacy.control_planes[0], &first.machine] {
        machine.write_with_mode(INSTALLED, std::fs::read(binary)?, 0o755)?;
    }
    Handoff::run(&legacy, &first, Duration::ZERO, &[]).await.map(drop)
}

#[tokio::test]
#[ignore = "slow: e2e/run release"]
async fn the_tarball_completes_a_handoff() -> Result<()> {
    let prefix = scratch::directory()?;
    let tarball = built(&format!("{}.tar.gz", std::env::consts::ARCH))?;
    output_of(process::command("tar").arg("-xzf").arg(tarball).current_dir(&prefix))?;
    assert!(prefix.path().join("share/man/man1/etcd-handoff.1.gz").is_file());
    clusterctl_finds_the_plugin_in(&prefix.path().join("bin"))?;
    completes_a_handoff(&prefix.path().join("bin/etcd-handoff")).await
}

#[tokio::test]
#[ignore = "slow: e2e/run release"]
async fn the_deb_installs_and_completes_a_handoff() -> Result<()> {
    let root = scratch::directory()?;
    let architecture = output_of(process::command("dpkg").arg("--print-architecture"))?;
    let package = built(&format!("{}.deb", architecture.trim()))?;
    output_of(
        process::command("dpkg")
            .arg("--root")
            .arg(root.path())
            .args(["--log=/dev/null", "--install"])
            .arg(package),
    )?;
    assert!(root.path().join("usr/share/bash-completion/completions/etcd-handoff").is_file());
    clusterctl_finds_the_plugin_in(&root.path().join("usr/bin"))?;
    completes_a_handoff(&root.path().join("usr/bin/etcd-handoff")).await
}

/// This installs the last commit, not the working tree.
#[tokio::test]
#[ignore = "slow: e2e/run release"]
async fn cargo_install_from_git_completes_a_handoff() -> Result<()> {
    let (root, repository) = (scratch::directory()?, scratch::repository());
    let mut cargo = cache::installer("cargo")?;
    cargo.args(["install", "--locked", "--git", &format!("file://{}", repository.display()), "etcd-handoff"]);
    cargo.arg("--root").arg(root.path()).arg("--target-dir").arg(repository.join("target/install"));
    output_of(cargo.current_dir(&root))?;
    completes_a_handoff(&root.path().join("bin/etcd-handoff")).await
}

#[tokio::test]
#[ignore = "slow: e2e/run release"]
async fn both_images_build_and_run() -> Result<()> {
    let dist = files::parent(&built("/etcd-handoff")?).to_string_lossy().into_owned();
    let lab = Lab::kind().await?;
    let engine = lab.engine()?;
    for (name, entrypoint) in [("node", &["--entrypoint=etcd-handoff"][..]), ("job", &[])] {
        let (file, tag) = (
            format!("--file={}/image/{name}.Dockerfile", scratch::repository().display()),
            format!("lab/shipped-{name}"),
        );
        let base = format!("--build-arg=BASE={BASE_IMAGE}");
        engine.docker(&["build", "--network=none", &base, &file, "--tag", &tag, &dist]).await?.ok()?;
        let said = engine
            .docker(&[&["run", "--rm", "--network=none"], entrypoint, &[&tag, "--version"]].concat())
            .await?
            .ok()?;
        assert!(said.stdout.starts_with("etcd-handoff "), "{said}");
        engine.docker(&["image", "rm", &tag]).await?.ok()?;
    }
    Ok(())
}

#[tokio::test]
#[ignore = "slow: e2e/run release"]
async fn the_ansible_role_installs_only_the_pinned_binary() -> Result<()> {
    let (_lab, directory, source) = (Lab::bare()?, scratch::directory()?, product::binary()?);
    let binary = std::fs::read(&source)?;
    let (right, wrong, url) = (sha256(&binary), sha256(b"another"), serve(binary).await?);
    let play = async |target: &str, mut variables: Value| -> Result<Ran> {
        variables["etcd_handoff_directory"] = json!(directory.path().join(target));
        let playbook =
            json!([{"hosts": "all", "gather_facts": false, "vars": variables, "roles": ["etcd_handoff"]}]);
        std::fs::write(directory.path().join("play.yaml"), yaml::to_string(&playbook))?;
        let mut command = process::command("ansible-playbook");
        command.args(["--inventory=localhost,", "--connection=local", "play.yaml"]).current_dir(&directory);
        command.env("ANSIBLE_ROLES_PATH", scratch::repository().join("image/ansible/roles"));
        command.env("HOME", directory.path()).env("LC_ALL", "C.UTF-8");
        process::run(command).await
    };
    for (target, variable, value) in
        [("file", "etcd_handoff_file", json!(source)), ("url", "etcd_handoff_url", json!(url))]
    {
        let installed = directory.path().join(target).join("etcd-handoff");
        play(target, json!({variable: value, "etcd_handoff_sha256": wrong})).await?.exited(2)?;
        assert!(!installed.exists());
        play(target, json!({variable: value, "etcd_handoff_sha256": right})).await?.ok()?;
        assert_eq!(sha256(&std::fs::read(installed)?), right);
        let again = play(target, json!({variable: value, "etcd_handoff_sha256": right})).await?.ok()?;
        assert!(again.stdout.contains("changed=0"), "{again}");
        clusterctl_finds_the_plugin_in(&directory.path().join(target))?;
    }
    Ok(())
}

#[tokio::test]
async fn the_download_template_fetches_only_the_pinned_binary_and_only_on_the_first_machine() -> Result<()> {
    let lab = Lab::bare()?;
    let machine = lab.machine("new", tools::KUBERNETES).await?;
    machine.sh(&format!("rm {INSTALLED}")).await?;
    let template = yaml::load(&scratch::repository().join("capi-templates/cluster-template-download.yaml"))?;
    let binary = std::fs::read(product::binary()?)?;
    let (right, url) = (sha256(&binary), serve(binary).await?);
    let run = async |checksum: &str| {
        for file in items(&template[1].value["spec"]["kubeadmConfigSpec"]["files"]) {
            let [path, content] = ["path", "content"].map(|field| file[field].as_str().unwrap_or_default());
            machine.write(
                path,
                content.replace("${ETCD_HANDOFF_SHA256}", checksum).replace("${ETCD_HANDOFF_URL}", &url),
            )?;
        }
        machine.run(&["sh", "/etc/etcd-handoff/fetch-and-run", "--version"]).await
    };

    assert_eq!(run(&right).await?.ok()?.stdout, "", "a joining machine needs no binary");
    machine.write(lab::cluster::CONFIG, "kind: InitConfiguration\n")?;
    assert!(run(&sha256(b"another")).await?.exited(1)?.stderr.contains("SHA-256"));
    assert!(!machine.exists(INSTALLED));
    assert!(run(&right).await?.ok()?.stdout.starts_with("etcd-handoff "));
    Ok(())
}
