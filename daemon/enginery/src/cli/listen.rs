//! The options for the port of `enginery run` and `enginery serve`.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use enginery_base::clock::parse_duration;
use enginery_base::error::Result;
use enginery_base::http::{self, AccessOptions, PortListener, Tls};

use super::daemon_client::DEFAULT_ADDRESS;
use super::print;

#[derive(Args)]
pub struct ListenOptions {
    /// The address to serve on; port 0 takes a free one
    #[arg(long, default_value = DEFAULT_ADDRESS, value_name = "ADDR")]
    listen: String,
    /// A PEM file with the certificate chain; the port then speaks HTTPS
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// A PEM file with its private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// How long requests may take to finish after SIGTERM
    #[arg(long, default_value = "60s", value_parser = parse_duration, value_name = "TIME")]
    pub drain: Duration,
    #[command(flatten)]
    pub access: AccessOptions,
}

impl ListenOptions {
    /// Opens the port, and listens on it.
    pub fn bind(&self) -> Result<PortListener> {
        self.listen_on(self.open()?)
    }

    /// Opens the socket alone, which needs no async runtime.
    pub fn open(&self) -> Result<TcpListener> {
        http::open_port(&self.listen)
    }

    /// Turns an open socket into a listener, with TLS if there is a certificate.
    pub fn listen_on(&self, socket: TcpListener) -> Result<PortListener> {
        let tls = match (&self.tls_cert, &self.tls_key) {
            (Some(certificate), Some(key)) => Some(Tls::load(certificate.clone(), key.clone())?),
            _ => None,
        };
        http::listen(socket, tls)
    }

    /// Logs the URL. With `--json`, a program that chose port 0 learns the address from standard output.
    pub fn announce(&self, address: SocketAddr, json: bool) {
        let scheme = if self.tls_cert.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{address}");
        tracing::info!("listening on {url}");
        if json {
            print::json_line(&serde_json::json!({ "url": url }));
        }
    }
}
