//! Guarded puts over gRPC. etcd's JSON gateway takes about ten times as long to read a batch as etcd takes to store it.
//!
//! This is only a shortcut. It says that a transaction has succeeded, or nothing, and then the gateway is asked.

use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use h2::client::SendRequest;
use prost::Message;
use prost::bytes::Bytes;
use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tokio_rustls::TlsConnector;
use ureq::http::{Request, Uri};

/// A key and its value.
pub type Entry<'a> = (&'a str, &'a [u8]);

/// Before each message: whether it is compressed, and its length.
const PREFIX_BYTES: usize = 5;
const ANSWER_BYTES_MAX: usize = 16 << 10;
const TARGET_VALUE: i32 = 3;

/// These have the names and tags of etcd's `rpc.proto`, and only the fields that are needed.
#[derive(Message)]
struct TxnRequest {
    #[prost(message, repeated, tag = "1")]
    compare: Vec<Compare>,
    #[prost(message, repeated, tag = "2")]
    success: Vec<RequestOp>,
}

#[derive(Message)]
struct Compare {
    #[prost(int32, tag = "2")]
    target: i32,
    #[prost(string, tag = "3")]
    key: String,
    #[prost(bytes = "vec", optional, tag = "7")]
    value: Option<Vec<u8>>,
}

#[derive(Message)]
struct RequestOp {
    #[prost(message, optional, tag = "2")]
    request_put: Option<PutRequest>,
}

#[derive(Message)]
struct PutRequest {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
}

#[derive(Message)]
struct TxnResponse {
    #[prost(bool, tag = "2")]
    succeeded: bool,
}

/// A connection to one member. It has no thread, and does nothing between calls. After an error it is no use.
pub struct Line {
    pub endpoint: String,
    sender: SendRequest<Bytes>,
    runtime: Runtime,
}

impl Line {
    pub fn open(endpoint: &str, tls: Option<&Arc<ClientConfig>>, patience: Duration) -> Result<Self> {
        let url: Uri = endpoint.parse()?;
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let port = url.port_u16().unwrap_or(if tls.is_some() { 443 } else { 80 });
        let addresses: Vec<_> = (host, port).to_socket_addrs()?.collect();
        let runtime = Builder::new_current_thread().enable_io().enable_time().build()?;
        let sender = run(&runtime, patience, async {
            let stream = TcpStream::connect(&*addresses).await?;
            stream.set_nodelay(true)?;
            let Some(tls) = tls else { return shake_hands(stream).await };
            let name = host.to_owned().try_into()?;
            shake_hands(TlsConnector::from(tls.clone()).connect(name, stream).await?).await
        })?;
        Ok(Self { endpoint: endpoint.into(), sender, runtime })
    }

    /// Makes the `puts` if each of the `guards` has its value, and says whether they all had.
    pub fn put_if(
        &self,
        guards: &[Entry],
        puts: &[Entry],
        token: Option<&str>,
        patience: Duration,
    ) -> Result<bool> {
        let request = Request::post(format!("{}/etcdserverpb.KV/Txn", self.endpoint))
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .header("hasleader", "true");
        let request = token.iter().fold(request, |request, token| request.header("token", *token)).body(())?;
        run(&self.runtime, patience, async {
            let (response, mut output) = self.sender.clone().ready().await?.send_request(request, false)?;
            output.send_data(encode(guards, puts)?.into(), true)?;
            let (head, mut body) = response.await?.into_parts();
            let mut answer = Vec::new();
            while let Some(chunk) = body.data().await.transpose()? {
                body.flow_control().release_capacity(chunk.len())?;
                answer.extend_from_slice(&chunk);
                ensure!(answer.len() <= ANSWER_BYTES_MAX, "its answer is too long");
            }
            // A refusal has only headers.
            let end = body.trailers().await?.unwrap_or(head.headers);
            let is_ok = end.get("grpc-status").is_some_and(|status| status == "0");
            ensure!(is_ok, "it answered {}, {:?}", head.status, end.get("grpc-message"));
            Ok(TxnResponse::decode(answer.get(PREFIX_BYTES..).context("its answer is empty")?)?.succeeded)
        })
    }
}

/// Whether the member did not answer in time.
pub fn is_silence(cause: &anyhow::Error) -> bool {
    cause.is::<tokio::time::error::Elapsed>()
}

fn run<T>(runtime: &Runtime, patience: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    runtime.block_on(async { tokio::time::timeout(patience, work).await? })
}

async fn shake_hands(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<SendRequest<Bytes>> {
    let (sender, connection) = h2::client::handshake(stream).await?;
    tokio::spawn(connection);
    Ok(sender)
}

fn encode(guards: &[Entry], puts: &[Entry]) -> Result<Vec<u8>> {
    let compare =
        |&(key, value): &Entry| Compare { target: TARGET_VALUE, key: key.into(), value: Some(value.into()) };
    let put = |&(key, value): &Entry| RequestOp {
        request_put: Some(PutRequest { key: key.into(), value: value.into() }),
    };
    let request =
        TxnRequest { compare: guards.iter().map(compare).collect(), success: puts.iter().map(put).collect() };
    let mut bytes = Vec::with_capacity(PREFIX_BYTES + request.encoded_len());
    bytes.push(0);
    bytes.extend(u32::try_from(request.encoded_len())?.to_be_bytes());
    request.encode(&mut bytes)?;
    Ok(bytes)
}
