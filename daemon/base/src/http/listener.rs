//! Opens a TCP port and accepts its connections, with or without TLS.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use super::tls::Tls;
use crate::error::{Error, Result};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PENDING_HANDSHAKES: usize = 1024;

/// A TCP or a TLS stream.
pub trait Connection: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Connection for T {}

type AcceptedConnection = (Box<dyn Connection>, SocketAddr);

pub struct PortListener {
    tcp: TcpListener,
    address: SocketAddr,
    tls: Option<Tls>,
    /// Each handshake runs in its own task, so that a silent client does not hold up the others.
    handshakes: JoinSet<Option<AcceptedConnection>>,
}

/// Binds the address, which is written as `HOST:PORT`.
pub fn open_port(address: &str) -> Result<std::net::TcpListener> {
    std::net::TcpListener::bind(address).map_err(|cause| {
        let message = format!("cannot listen on {address}: {cause}");
        match cause.kind() {
            io::ErrorKind::InvalidInput => {
                Error::usage(message, "write it as HOST:PORT, such as 127.0.0.1:8642")
            }
            _ => Error::stall(message, "stop what uses the port, or choose another with --listen"),
        }
    })
}

/// Turns a bound socket into a listener for tokio.
pub fn listen(socket: std::net::TcpListener, tls: Option<Tls>) -> Result<PortListener> {
    let listen_error = |cause| Error::stall(format!("cannot listen: {cause}"), "try again");
    socket.set_nonblocking(true).map_err(listen_error)?;
    let address = socket.local_addr().map_err(listen_error)?;
    let tcp = TcpListener::from_std(socket).map_err(listen_error)?;
    Ok(PortListener { tcp, address, tls, handshakes: JoinSet::new() })
}

impl PortListener {
    /// Returns the local address, with the port that the system chose in place of port 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl axum::serve::Listener for PortListener {
    type Io = Box<dyn Connection>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> AcceptedConnection {
        loop {
            let can_accept = self.handshakes.len() < MAX_PENDING_HANDSHAKES;
            let (stream, address) = tokio::select! {
                accepted = axum::serve::Listener::accept(&mut self.tcp), if can_accept => accepted,
                Some(handshake) = self.handshakes.join_next() => match handshake {
                    Ok(Some(connection)) => return connection,
                    _ => continue,
                },
            };
            // Tokens are streamed one by one, and Nagle's algorithm would delay them.
            let _ = stream.set_nodelay(true);
            let Some(tls) = &mut self.tls else { return (Box::new(stream), address) };
            self.handshakes.spawn(run_handshake(tls.current_acceptor(), stream, address));
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.tcp.local_addr()
    }
}

/// Returns the encrypted connection, or `None` if the handshake fails or takes too long.
async fn run_handshake(
    acceptor: TlsAcceptor,
    stream: TcpStream,
    address: SocketAddr,
) -> Option<AcceptedConnection> {
    match tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await {
        Ok(Ok(tls_stream)) => Some((Box::new(tls_stream), address)),
        _ => None,
    }
}
