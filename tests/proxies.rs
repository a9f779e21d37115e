//! A kubeconfig's proxy, against a listener on loopback that stands in for one.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;

#[test]
fn a_socks_proxy_gets_the_servers_name_and_an_error_names_the_proxy() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let asked_for = std::thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        let mut bytes = [0; 128];
        // The greeting is answered with "no authentication"; the request that follows is not.
        assert!(client.read(&mut bytes).unwrap() > 0);
        client.write_all(&[5, 0]).unwrap();
        let length = client.read(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes[..length]).into_owned()
    });
    let cluster = serde_json::json!({
        "server": "https://api.invalid:6443",
        "insecure-skip-tls-verify": true,
        "proxy-url": format!("socks5://{address}"),
    });
    let kubeconfig = serde_json::json!({
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a"}}],
        "clusters": [{"name": "a", "cluster": cluster}],
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, kubeconfig.to_string()).unwrap();

    let mut command = Command::new(env!("CARGO_BIN_EXE_etcd-handoff"));
    let output =
        command.env_clear().args(["open-gate", "prod", "--kubeconfig"]).arg(file.path()).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(errors.contains(&format!("through the proxy socks5://{address}")), "{errors}");
    assert!(asked_for.join().unwrap().contains("api.invalid"));
}
