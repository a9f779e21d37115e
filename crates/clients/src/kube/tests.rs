//! The client against a scripted server on loopback. The lab compares it with kubectl on a real one.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{SinkExt, StreamExt};
use http::StatusCode;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::server::Response;

use super::{Access, ApiError, Client, NoAnswer, Request, Resource, port_forward};

const SECRET: &str = "hunter2";

fn kubeconfig(cluster: Value, user: Value) -> String {
    let config = json!({
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "clusters": [{"name": "a", "cluster": cluster}],
        "users": [{"name": "a", "user": user}],
    });
    config.to_string()
}

async fn listen(path: &str) -> (TcpListener, Access) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = format!("http://{}{path}", listener.local_addr().unwrap());
    let config = kubeconfig(json!({"server": server}), json!({"token": SECRET, "as": "alice"}));
    (listener, Access::from_yaml(config.as_bytes()).unwrap())
}

/// Gives one answer to each request, and records the requests' heads in lower case.
fn answer(listener: TcpListener, answers: &[(u16, &'static str)]) -> Arc<Mutex<Vec<String>>> {
    let (heads, answers) = (Arc::<Mutex<Vec<String>>>::default(), answers.to_vec());
    let recorded = heads.clone();
    tokio::spawn(async move {
        for (status, body) in answers {
            let (mut stream, mut head) = (BufReader::new(listener.accept().await.unwrap().0), String::new());
            while stream.read_line(&mut head).await.unwrap() > "\r\n".len() {}
            recorded.lock().unwrap().push(head.to_lowercase());
            let response =
                format!("HTTP/1.1 {status} -\r\nRetry-After: 7\r\nConnection: close\r\n\r\n{body}");
            stream.write_all(response.as_bytes()).await.unwrap();
        }
    });
    heads
}

fn pods() -> Resource {
    Resource::new("v1", "pods")
}

#[tokio::test]
async fn a_busy_servers_answer_is_not_retried() {
    let (listener, access) = listen("").await;
    let heads = answer(listener, &[(429, "{}"), (503, "{}"), (504, "{}"), (302, ""), (200, "{}")]);
    let client = Client::new(access);
    for status in [429, 503, 504, 302] {
        let error: ApiError = client.get(&pods()).await.unwrap_err().downcast().unwrap();
        assert_eq!((error.status.as_u16(), error.retry_after), (status, Some(Duration::from_secs(7))));
    }
    assert_eq!(heads.lock().unwrap().len(), 4);
}

#[tokio::test]
async fn a_list_follows_its_pages_below_the_servers_path() {
    let (listener, access) = listen("/k8s/clusters/c-1/").await;
    let pages = [(200, r#"{"items": [1], "metadata": {"continue": "a+b"}}"#), (200, r#"{"items": null}"#)];
    let heads = answer(listener, &pages);
    assert_eq!(Client::new(access).list(&pods(), &[("limit", "1")]).await.unwrap(), [1]);
    let head = &heads.lock().unwrap()[1];
    assert!(head.starts_with("get /k8s/clusters/c-1/api/v1/pods?limit=1&continue=a%2bb http"), "{head}");
}

#[tokio::test]
async fn without_tls_a_kubeconfigs_token_is_not_sent() {
    let (listener, access) = listen("").await;
    let heads = answer(listener, &[(200, "{}")]);
    Client::new(access).get(&pods()).await.unwrap();
    let head = &heads.lock().unwrap()[0];
    assert!(!head.contains("authorization") && head.contains("impersonate-user: alice"), "{head}");
}

#[tokio::test]
async fn a_password_in_the_servers_url_is_sent_and_not_shown() {
    let (listener, mut access) = listen("").await;
    let heads = answer(listener, &[(403, "{}")]);
    access.server.set_username("a@b").and(access.server.set_password(Some(SECRET))).unwrap();
    let error = format!("{:#}", Client::new(access).get(&pods()).await.unwrap_err());
    assert!(!error.contains(SECRET), "{error}");
    // a@b:hunter2
    assert!(heads.lock().unwrap()[0].contains(&"authorization: Basic YUBiOmh1bnRlcjI=".to_lowercase()));
}

#[tokio::test]
async fn a_silent_server_is_no_answer() {
    let (_listener, access) = listen("").await;
    let client = Client::new(access).with_timeout(Duration::from_millis(50));
    assert!(client.get(&pods()).await.unwrap_err().downcast::<NoAnswer>().unwrap().is_timeout());
}

#[tokio::test]
async fn a_plugin_runs_again_only_after_its_token_has_expired_or_was_refused() {
    let directory = tempfile::tempdir().unwrap();
    let script = r#"echo >>$RUNS; n=$(wc -l <$RUNS); year=2999; [ $n = 1 ] && year=2001
        echo "{\"status\": {\"token\": \"t$n\", \"expirationTimestamp\": \"$year-01-01T00:00:00Z\"}}""#;
    let runs = json!([{"name": "RUNS", "value": directory.path().join("runs")}]);
    let (listener, mut access) = listen("").await;
    access.user.exec =
        serde_json::from_value(json!({"command": "sh", "args": ["-c", script], "env": runs})).ok();
    let heads = answer(listener, &[(200, "{}"), (200, "{}"), (401, "{}"), (200, "{}")]);
    let client = Client::new(access);
    for (index, token) in ["t1", "t2", "t2", "t3"].into_iter().enumerate() {
        assert_eq!(client.send(Request::get(&pods())).await.is_err(), index == 2);
        assert!(heads.lock().unwrap()[index].contains(&format!("bearer {token}\r\n")), "{index}");
    }
}

#[tokio::test]
async fn no_error_shows_a_credential() {
    // Bound and never listening, so that it refuses connections.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let closed = closed.local_addr().unwrap();
    let cluster = json!({"server": format!("https://{closed}"), "insecure-skip-tls-verify": true});
    let user = |user| kubeconfig(cluster.clone(), user);
    let plugin = |script: String| user(json!({"exec": {"command": "sh", "args": ["-c", script]}}));
    let proxy = |scheme: &str| {
        let mut cluster = cluster.clone();
        cluster["proxy-url"] = format!("{scheme}://user:{SECRET}@{closed}").into();
        kubeconfig(cluster, json!({}))
    };
    let provider = |name| user(json!({"auth-provider": {"name": name, "config": {"id-token": SECRET}}}));
    for (config, expected) in [
        (format!("users:\n- user:\n    token: \"{SECRET}\n  name: ["), "line"),
        (kubeconfig(cluster.clone(), json!(SECRET)), "users[0].user"),
        (user(json!({"as-groups": SECRET})), "as-groups"),
        (user(json!({"exec": {"command": "a", "interactiveMode": SECRET}})), "interactiveMode"),
        (user(json!({"token": format!("{SECRET}\nb")})), "line break"),
        (user(json!({"client-certificate-data": "AA==", "client-key-data": SECRET})), "not base64"),
        (plugin(format!("echo {SECRET}; exit 3")), "exit status: 3"),
        (plugin(format!("echo '{{\"status\": \"{SECRET}\"}}'")), "no ExecCredential"),
        (provider("oidc"), "not a valid JWT"),
        (provider("gcp"), "exec plugin"),
        (proxy("http"), "through the proxy http://127.0.0.1"),
        (proxy("socks5"), "through the proxy socks5://127.0.0.1"),
        (proxy("ftp"), "is not http"),
    ] {
        let request = async { Client::new(Access::from_yaml(config.as_bytes())?).get(&pods()).await };
        let error = format!("{:?}", request.await.unwrap_err());
        assert!(error.contains(expected) && !error.contains(SECRET), "{expected}: {error}");
    }
}

#[tokio::test]
async fn a_port_forward_carries_bytes_and_then_the_pods_error() {
    let (listener, access) = listen("/prefix").await;
    let kubelet = async {
        let choose = |request: &http::Request<()>, mut response: Response| {
            assert_eq!(request.uri().path(), "/prefix/api/v1/namespaces/a/pods/etcd-0/portforward");
            response.headers_mut().insert("sec-websocket-protocol", "v4.channel.k8s.io".parse().unwrap());
            Ok(response)
        };
        let stream = listener.accept().await.unwrap().0;
        let mut socket = tokio_tungstenite::accept_hdr_async(stream, choose).await.unwrap();
        // Each message starts with its channel: 0 for data, 1 for errors. The first of each is the port.
        for message in [&[0, 80, 0][..], &[1, 80, 0]] {
            socket.send(Message::binary(message)).await.unwrap();
        }
        let echo = socket.next().await.unwrap().unwrap();
        for message in [echo, Message::binary(&b"\x01error forwarding port 80: connection refused"[..])] {
            socket.send(message).await.unwrap();
        }
        socket.close(None).await.unwrap();
    };
    let operator = async {
        let mut stream = port_forward::open(&Client::new(access), "a", "etcd-0", 80).await.unwrap();
        stream.write_all(b"ping").await.unwrap();
        let mut received = Vec::new();
        let error = stream.read_to_end(&mut received).await.unwrap_err();
        assert_eq!((&received[..], &*error.to_string()), (&b"ping"[..], "port-forward: connection refused"));
    };
    tokio::join!(kubelet, operator);
}

#[tokio::test]
async fn a_port_forward_tells_a_refusal_from_a_proxy_without_websockets() {
    let (listener, access) = listen("").await;
    answer(listener, &[(403, r#"{"code": 403, "message": "no portforward for you"}"#), (200, "")]);
    let client = Client::new(access);
    let open = async || port_forward::open(&client, "a", "etcd-0", 80).await.err().unwrap();
    let refused: ApiError = open().await.downcast().unwrap();
    assert_eq!((refused.status, &*refused.message), (StatusCode::FORBIDDEN, "no portforward for you"));
    assert!(open().await.to_string().contains("needs WebSockets"));
}
