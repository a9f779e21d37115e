//! The proxies and the OIDC issuer that a kubeconfig may name, on loopback. Each gives its URL.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use lab::pki::Pair;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::BEHIND_PROXY;

pub const PASSWORD: &str = "hunter2";
/// It has to be escaped in a URL.
const USER: (&str, &str) = ("a@b", "a%40b");

trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}
type Stream = BufReader<Box<dyn Io>>;

/// With a certificate for `name`, and for the address on which these servers listen.
pub fn tls(authority: &Pair, name: &str) -> Result<TlsAcceptor> {
    let pair = authority.issue("server", None, &[name, "127.0.0.1"])?;
    let chain = vec![CertificateDer::from_pem_slice(pair.certificate.as_bytes())?];
    #[expect(deprecated, reason = "ring is the only provider in this build")]
    let config = rustls::ServerConfig::builder().with_no_client_auth();
    Ok(Arc::new(config.with_single_cert(chain, PrivateKeyDer::from_pem_slice(pair.key.as_bytes())?)?).into())
}

async fn serve<F: Future<Output = Result<()>> + Send>(
    tls: Option<TlsAcceptor>,
    answer: impl Fn(Stream, SocketAddr) -> F + Clone + Send + 'static,
) -> Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let (tls, answer) = (tls.clone(), answer.clone());
            tokio::spawn(async move {
                let stream: Box<dyn Io> = match tls {
                    Some(tls) => Box::new(tls.accept(socket).await?),
                    None => Box::new(socket),
                };
                let answering = answer(BufReader::new(stream), address);
                answering.await
            });
        }
    });
    Ok(address)
}

async fn read_head(stream: &mut Stream) -> Result<String> {
    let mut head = String::new();
    while stream.read_line(&mut head).await? > "\r\n".len() {}
    Ok(head)
}

async fn read_bytes(stream: &mut Stream, length: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

async fn relay(mut stream: Stream, reply: &[u8], target: &str) -> Result<()> {
    stream.write_all(reply).await?;
    tokio::io::copy_bidirectional(&mut stream, &mut TcpStream::connect(target).await?).await?;
    Ok(())
}

/// Connects those who have the password, and ask for [`BEHIND_PROXY`], to `target`.
pub async fn http_proxy(target: &str, tls: Option<TlsAcceptor>) -> Result<String> {
    let (scheme, target) = (if tls.is_some() { "https" } else { "http" }, target.to_owned());
    let answer = move |mut stream, _| {
        let target = target.clone();
        async move {
            let head = read_head(&mut stream).await?;
            ensure!(head.starts_with(&format!("CONNECT {BEHIND_PROXY} ")));
            ensure!(head.contains(&BASE64_STANDARD.encode(format!("{}:{PASSWORD}", USER.0))));
            relay(stream, b"HTTP/1.1 200 OK\r\n\r\n", &target).await
        }
    };
    Ok(format!("{scheme}://{}:{PASSWORD}@{}", USER.1, serve(tls, answer).await?))
}

/// The same by RFC 1928 and RFC 1929.
pub async fn socks_proxy(target: &str) -> Result<String> {
    /// Skips `fixed` bytes, then reads a length and that many bytes.
    async fn field(stream: &mut Stream, fixed: usize) -> Result<Vec<u8>> {
        let length = read_bytes(stream, fixed + 1).await?[fixed];
        read_bytes(stream, length.into()).await
    }
    const BY_PASSWORD: u8 = 2;
    let target = target.to_owned();
    let answer = move |mut stream: Stream, _| {
        let target = target.clone();
        async move {
            ensure!(field(&mut stream, 1).await?.contains(&BY_PASSWORD));
            stream.write_all(&[5, BY_PASSWORD]).await?;
            ensure!(field(&mut stream, 1).await? == USER.0.as_bytes());
            ensure!(field(&mut stream, 0).await? == PASSWORD.as_bytes());
            stream.write_all(&[1, 0]).await?;
            let host = String::from_utf8(field(&mut stream, 4).await?)?;
            ensure!(format!("{host}:{}", stream.read_u16().await?) == BEHIND_PROXY);
            relay(stream, &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0], &target).await
        }
    };
    Ok(format!("socks5://{}:{PASSWORD}@{}", USER.1, serve(None, answer).await?))
}

/// Gives `id_token` for the refresh token [`PASSWORD`].
pub async fn oidc_issuer(tls: TlsAcceptor, id_token: &'static str) -> Result<String> {
    let answer = move |mut stream, address| async move {
        let head = read_head(&mut stream).await?.to_lowercase();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let form = String::from_utf8(read_bytes(&mut stream, length.unwrap_or(0)).await?)?;
        let (status, body) = match head.split(' ').nth(1) {
            Some("/.well-known/openid-configuration") => {
                (200, json!({"token_endpoint": format!("https://{address}/token")}))
            }
            Some("/token") if form.contains(&format!("refresh_token={PASSWORD}")) => {
                (200, json!({"id_token": id_token}))
            }
            _ => (400, json!({"error": "invalid_grant"})),
        };
        stream
            .write_all(format!("HTTP/1.1 {status} -\r\nConnection: close\r\n\r\n{body}").as_bytes())
            .await?;
        Ok(stream.shutdown().await?)
    };
    Ok(format!("https://{}", serve(Some(tls), answer).await?))
}
