//! A byte stream to a port of a pod, through the API server, as `kubectl port-forward` gives.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use anyhow::{Context as _, Result};
use futures::FutureExt;
use futures::future::{BoxFuture, Fuse};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf, ReadHalf};

use super::{Client, Request, Resource};

pub async fn open(
    client: &Client,
    namespace: &str,
    pod: &str,
    port: u16,
) -> Result<impl AsyncRead + AsyncWrite + Send + Unpin + use<>> {
    let address = Resource::new("v1", "pods").within(namespace).named(pod).named("portforward");
    let description = Request::get(&address).describe(&client.access().server)?;
    let connect =
        |kube| async move { Ok(Api::<Pod>::namespaced(kube, namespace).portforward(pod, &[port]).await?) };
    let mut forwarder = client.call(&description, connect).await?;
    let channels = forwarder.take_stream(port).zip(forwarder.take_error(port));
    let (stream, failure) = channels.context("the port-forward lacks its port")?;
    let (data, writer) = tokio::io::split(stream);
    Ok(tokio::io::join(Reader { data, failure: failure.boxed().fuse() }, writer))
}

/// Turns the message on the port's error channel into a read error. Without it, a closed port looks like EOF.
struct Reader {
    data: ReadHalf<DuplexStream>,
    failure: Fuse<BoxFuture<'static, Option<String>>>,
}

impl AsyncRead for Reader {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let filled = buffer.filled().len();
        let read = Pin::new(&mut self.data).poll_read(context, buffer);
        if buffer.filled().len() == filled
            && let Poll::Ready(Some(message)) = self.failure.poll_unpin(context)
        {
            // The container runtime's message is long, and ends with the cause.
            let cause = message.rsplit(": ").next().unwrap_or_default().trim();
            return Poll::Ready(Err(io::Error::other(format!("port-forward: {cause}"))));
        }
        read
    }
}
