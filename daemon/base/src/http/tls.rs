//! TLS on the port. A renewed certificate is taken up without a restart.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use crate::error::{Error, Result};
use crate::host;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
const MAX_HANDSHAKES: usize = 1024;

pub trait Connection: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Connection for T {}

pub struct Tls {
    files: [PathBuf; 2],
    stamps: [Option<String>; 2],
    acceptor: TlsAcceptor,
}

pub struct Listener {
    pub(super) tcp: TcpListener,
    pub(super) tls: Option<Tls>,
    /// Apart from the accepting, so that a silent client holds up no other.
    pub(super) handshakes: JoinSet<Option<(Box<dyn Connection>, SocketAddr)>>,
}

impl Tls {
    pub fn load(certificate: PathBuf, key: PathBuf) -> Result<Self> {
        let stamps = [&certificate, &key].map(|file| host::stamp(file).ok());
        let unusable = |what: &str, cause: &dyn std::fmt::Display| {
            Error::usage(
                format!("{what}: {cause}"),
                "--tls-cert names a PEM file with the chain, and --tls-key one with its key",
            )
        };
        let chain = CertificateDer::pem_file_iter(&certificate).and_then(Iterator::collect);
        let chain: Vec<_> = chain.map_err(|cause| unusable(&certificate.to_string_lossy(), &cause))?;
        // The parser's error may quote a line of the key.
        let secret = PrivateKeyDer::from_pem_file(&key)
            .map_err(|_| unusable(&key.to_string_lossy(), &"no private key can be read"))?;
        let config = ServerConfig::builder_with_provider(super::cryptography().into())
            .with_safe_default_protocol_versions();
        let config = config.and_then(|config| config.with_no_client_auth().with_single_cert(chain, secret));
        let config =
            config.map_err(|cause| unusable("the certificate and the key cannot be used", &cause))?;
        Ok(Self { files: [certificate, key], stamps, acceptor: Arc::new(config).into() })
    }

    fn current(&mut self) -> TlsAcceptor {
        let stamps = self.files.each_ref().map(|file| host::stamp(file).ok());
        if std::mem::replace(&mut self.stamps, stamps.clone()) != stamps {
            let [certificate, key] = self.files.clone();
            // One of the two may have been replaced so far.
            match Self::load(certificate, key) {
                Ok(renewed) => *self = renewed,
                Err(error) => tracing::warn!("the old certificate stays in use: {error}"),
            }
        }
        self.acceptor.clone()
    }
}

impl axum::serve::Listener for Listener {
    type Io = Box<dyn Connection>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (stream, address) = tokio::select! {
                accepted = axum::serve::Listener::accept(&mut self.tcp), if self.handshakes.len() < MAX_HANDSHAKES => accepted,
                Some(shaken) = self.handshakes.join_next() => match shaken {
                    Ok(Some(connection)) => return connection,
                    _ => continue,
                },
            };
            // Tokens are sent one by one, and must not wait for each other.
            let _ = stream.set_nodelay(true);
            let Some(acceptor) = self.tls.as_mut().map(Tls::current) else {
                return (Box::new(stream), address);
            };
            self.handshakes.spawn(async move {
                let stream =
                    tokio::time::timeout(HANDSHAKE_TIME, acceptor.accept(stream)).await.ok()?.ok()?;
                Some((Box::new(stream) as Self::Io, address))
            });
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.tcp.local_addr()
    }
}
