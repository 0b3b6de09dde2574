//! A client that reads answers without parsing them, so that its own time counts for little.

use std::path::Path;

use anyhow::{Result, ensure};
use http_body_util::{BodyExt, Empty};
use hyper::body::Bytes;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;

pub struct Reader(SendRequest<Empty<Bytes>>);

impl Reader {
    pub async fn connect(socket: &Path) -> Result<Self> {
        let (sender, connection) =
            handshake(TokioIo::new(UnixStream::connect(socket).await?)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    pub async fn get(&mut self, route: &str) -> Result<Bytes> {
        let request = hyper::Request::get(route).header("host", "hostler").body(Empty::new())?;
        self.0.ready().await?;
        let answer = self.0.send_request(request).await?;
        ensure!(answer.status().is_success(), "{route} was answered with {}", answer.status());
        Ok(answer.into_body().collect().await?.to_bytes())
    }
}
