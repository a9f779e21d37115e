//! A byte stream to a port of a pod, through the API server, as `kubectl port-forward` gives.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use anyhow::{Result, ensure};
use futures::{SinkExt, StreamExt};
use reqwest::{Method, StatusCode, Upgraded, header};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_tungstenite::tungstenite::{Bytes, Message};

use super::{Client, Resource};

/// Each message starts with its channel's number, and each channel with the port's two bytes.
const PROTOCOL: &str = "v4.channel.k8s.io";
const DATA_CHANNEL: u8 = 0;
const ERROR_CHANNEL: u8 = 1;
const PORT_BYTES: usize = 2;

pub struct Tunnel {
    socket: WebSocketStream<Upgraded>,
    unread: Bytes,
    /// For each channel, whether its port has yet to arrive.
    awaits_port: [bool; 2],
}

pub async fn open(client: &Client, namespace: &str, pod: &str, port: u16) -> Result<Tunnel> {
    let address = Resource::new("v1", "pods").within(namespace).named(pod).named("portforward");
    let request = client.request(Method::GET, &address).await?.query(&[("ports", port)]);
    let request = request
        .header(header::CONNECTION, "Upgrade")
        .header(header::UPGRADE, "websocket")
        .header(header::SEC_WEBSOCKET_VERSION, "13")
        .header(header::SEC_WEBSOCKET_KEY, generate_key())
        .header(header::SEC_WEBSOCKET_PROTOCOL, PROTOCOL);
    let response = client.send(request).await?;
    ensure!(
        response.status() == StatusCode::SWITCHING_PROTOCOLS,
        "a port-forward needs WebSockets, which something before the API server does not pass on"
    );
    let socket = WebSocketStream::from_raw_socket(response.upgrade().await?, Role::Client, None).await;
    Ok(Tunnel { socket, unread: Bytes::new(), awaits_port: [true; 2] })
}

impl Tunnel {
    fn receive(&mut self, message: &Bytes) -> io::Result<()> {
        let Some(&channel @ (DATA_CHANNEL | ERROR_CHANNEL)) = message.first() else { return Ok(()) };
        let is_first = std::mem::take(&mut self.awaits_port[usize::from(channel)]);
        let payload = message.slice(message.len().min(1 + if is_first { PORT_BYTES } else { 0 })..);
        if channel == DATA_CHANNEL {
            self.unread = payload;
        } else if !payload.is_empty() {
            // The runtime's account is long, and ends with the cause.
            let account = String::from_utf8_lossy(&payload);
            let cause = account.rsplit(": ").next().unwrap_or_default().trim();
            return Err(io::Error::other(format!("port-forward: {cause}")));
        }
        Ok(())
    }
}

impl AsyncRead for Tunnel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            match ready!(self.socket.poll_next_unpin(context)).transpose().map_err(io::Error::other)? {
                Some(Message::Binary(message)) => self.receive(&message)?,
                Some(Message::Close(_)) | None => return Poll::Ready(Ok(())),
                Some(_) => {}
            }
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.socket.poll_ready_unpin(context)).map_err(io::Error::other)?;
        let message = Message::binary([&[DATA_CHANNEL], bytes].concat());
        Poll::Ready(self.socket.start_send_unpin(message).map(|()| bytes.len()).map_err(io::Error::other))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.socket.poll_flush_unpin(context).map_err(io::Error::other)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.socket.poll_close_unpin(context).map_err(io::Error::other)
    }
}
