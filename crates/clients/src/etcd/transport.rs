//! The byte stream under a connection: TCP or a tunnel, with our own TLS on top.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::BoxFuture;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;

use super::{Credentials, Endpoint};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Notices a peer that died silently, also in a call that may take minutes.
const PING_EVERY: Duration = Duration::from_secs(10);
/// Keeps a snapshot flowing over a slow link, and bounds what is buffered.
const WINDOW_BYTES: u32 = 8 << 20;
/// rustls alone would make a system call for each record.
const READ_BYTES: usize = 128 << 10;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Opens a stream to an endpoint, for example through a port-forward.
pub type Dial = Arc<dyn Fn(Endpoint) -> BoxFuture<'static, Result<Box<dyn Stream>>> + Send + Sync>;

pub(super) fn direct() -> Dial {
    Arc::new(|endpoint| {
        Box::pin(async move {
            let socket = TcpStream::connect((endpoint.host(), endpoint.port)).await?;
            socket.set_nodelay(true)?;
            Ok(Box::new(BufReader::with_capacity(READ_BYTES, socket)) as Box<dyn Stream>)
        })
    })
}

/// A channel that connects on first use, and again whenever it has to.
pub(super) fn channel(
    endpoint: &Endpoint,
    credentials: &Credentials,
    dial: &Dial,
) -> Result<tonic::transport::Channel> {
    let target = (endpoint.clone(), credentials.clone(), dial.clone());
    let connector = tower::service_fn(move |_| {
        let (endpoint, credentials, dial) = target.clone();
        async move { open(endpoint, &credentials, &dial).await.map(TokioIo::new) }
    });
    // The scheme stays http, or tonic would want to do the TLS itself.
    Ok(tonic::transport::Endpoint::from_shared(format!("http://{}", endpoint.authority()))?
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PING_EVERY)
        .keep_alive_timeout(PING_EVERY)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .connect_with_connector_lazy(connector))
}

async fn open(endpoint: Endpoint, credentials: &Credentials, dial: &Dial) -> Result<Box<dyn Stream>> {
    if !endpoint.tls {
        return dial(endpoint).await;
    }
    let name = ServerName::try_from(endpoint.host()).context("TLS cannot verify this host name")?;
    let connector = tokio_rustls::TlsConnector::from(credentials.tls()?);
    // Messages show only the root cause, so a reset must itself say that it came in the handshake.
    let handshake =
        connector.connect(name, dial(endpoint).await?).await.map_err(|error| match error.kind() {
            std::io::ErrorKind::ConnectionReset => anyhow::anyhow!("connection reset in the TLS handshake"),
            _ => error.into(),
        });
    Ok(Box::new(handshake?))
}
