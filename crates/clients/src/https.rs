//! HTTP/1.1 over this program's TLS settings, directly or through a proxy.
//!
//! These are the connectors that the kube crate assembles. Its own assembly takes neither our
//! certificate verifier nor a SOCKS proxy's password.

use std::time::Duration;

use anyhow::{Context, Result};
use http::{Request, Response, Uri};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::client::Body;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};
use url::Url;

const KEEPALIVE: Duration = Duration::from_secs(15);
/// A virtual IP that has moved leaves connections whose packets nobody acknowledges.
const UNACKNOWLEDGED_TIMEOUT: Duration = Duration::from_secs(30);

/// To the server, or to a proxy that has connected to it.
type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;
type Connector<S> = BoxCloneSyncService<Uri, S, BoxError>;
pub(crate) type Pool = hyper_util::client::legacy::Client<Connector<MaybeHttpsStream<Stream>>, Body>;

/// The request did not get through, or its answer did not.
#[derive(Debug, thiserror::Error)]
#[error("{request}: {cause}")]
pub struct NoAnswer {
    pub request: String,
    pub cause: String,
}

impl NoAnswer {
    const TIMED_OUT: &str = "operation timed out";

    /// Keeps only the root cause. The errors around it name the layers of the HTTP library.
    pub(crate) fn new(request: &str, error: &anyhow::Error) -> Self {
        Self { request: request.into(), cause: error.root_cause().to_string() }
    }

    pub fn is_timeout(&self) -> bool {
        self.cause == Self::TIMED_OUT
    }
}

pub(crate) async fn within<T>(timeout: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(timeout, work).await.ok().context(NoAnswer::TIMED_OUT)?
}

/// One GET on a connection of its own, without a proxy. Any status is an answer.
pub async fn get(url: &str, tls: ClientConfig, timeout: Duration) -> Result<Response<String>, NoAnswer> {
    let exchange = async {
        let request = Request::get(url).body(Body::empty())?;
        let (head, body) = pool(tls, None, None, timeout)?.request(request).await?.into_parts();
        let bytes = http_body_util::BodyExt::collect(body).await?.to_bytes();
        Ok(Response::from_parts(head, String::from_utf8_lossy(&bytes).into_owned()))
    };
    within(timeout, exchange).await.map_err(|error| NoAnswer::new(&format!("GET {url}"), &error))
}

/// `server_name` replaces the URL's host in the handshake. `connect_timeout` includes the proxy and TLS.
pub(crate) fn pool(
    mut tls: ClientConfig,
    server_name: Option<&str>,
    proxy: Option<&Url>,
    connect_timeout: Duration,
) -> Result<Pool> {
    // The settings for etcd offer HTTP/2.
    tls.alpn_protocols.clear();
    let transport = transport(&tls, proxy)?;
    let mut builder = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = server_name {
        let name = name.to_owned().try_into().with_context(|| format!("{name:?} is no server name"))?;
        builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let connector = builder.enable_http1().wrap_connector(transport).map_future(move |connecting| {
        let connecting = async { connecting.await.map_err(anyhow::Error::from_boxed) };
        async move { Ok(within(connect_timeout, connecting).await?) }
    });
    let mut builder = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
    Ok(builder.pool_timer(TokioTimer::new()).build(Connector::new(connector)))
}

fn transport(tls: &ClientConfig, proxy: Option<&Url>) -> Result<Connector<Stream>> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE));
    tcp.set_tcp_user_timeout(Some(UNACKNOWLEDGED_TIMEOUT));
    let Some(url) = proxy else {
        return Ok(Connector::new(tcp.map_response(Stream::Http).map_err(Into::into)));
    };

    // The matcher separates the proxy's address from its user and password, and decodes those.
    let proxy = Matcher::builder().all(url.as_str()).build().intercept(&Uri::from_static("https://any"));
    let proxy = proxy.context("the proxy's URL is unusable")?;
    if url.scheme().starts_with("socks5") {
        let mut socks = SocksV5::new(proxy.uri().clone(), tcp);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.into(), password.into());
        }
        return Ok(Connector::new(socks.map_response(Stream::Http).map_err(Into::into)));
    }
    // Go, too, verifies an https proxy against the server's CA.
    let to_proxy = HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http().enable_http1();
    let mut tunnel = Tunnel::new(proxy.uri().clone(), to_proxy.wrap_connector(tcp));
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    Ok(Connector::new(tunnel.map_err(Into::into)))
}
