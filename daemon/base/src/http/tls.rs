//! The server's TLS certificate, which is loaded again when it is renewed, and the cryptography behind TLS.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

use crate::error::{Error, Result};
use crate::host;

/// A certificate chain and its private key, with the files that they came from.
pub struct Tls {
    certificate_file: PathBuf,
    key_file: PathBuf,
    /// The files' stamps at the last attempt to load them.
    stamps: FileStamps,
    acceptor: TlsAcceptor,
}

#[derive(PartialEq)]
struct FileStamps {
    certificate: Option<String>,
    key: Option<String>,
}

impl FileStamps {
    fn read(certificate_file: &Path, key_file: &Path) -> Self {
        Self { certificate: host::file_stamp(certificate_file).ok(), key: host::file_stamp(key_file).ok() }
    }
}

impl Tls {
    pub fn load(certificate_file: PathBuf, key_file: PathBuf) -> Result<Self> {
        let stamps = FileStamps::read(&certificate_file, &key_file);
        let chain: Vec<_> = CertificateDer::pem_file_iter(&certificate_file)
            .and_then(Iterator::collect)
            .map_err(|cause| load_error(certificate_file.display(), cause))?;
        // The parser's error is not shown, because it may quote a line of the key.
        let key = PrivateKeyDer::from_pem_file(&key_file)
            .map_err(|_| load_error(key_file.display(), "no private key can be read"))?;
        let config = ServerConfig::builder_with_provider(crypto_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(|cause| load_error("the certificate and the key cannot be used", cause))?;
        Ok(Self { certificate_file, key_file, stamps, acceptor: Arc::new(config).into() })
    }

    /// Returns the acceptor for a new connection, after loading the files again if they have changed.
    pub(super) fn current_acceptor(&mut self) -> TlsAcceptor {
        let stamps = FileStamps::read(&self.certificate_file, &self.key_file);
        if stamps != self.stamps {
            self.stamps = stamps;
            match Self::load(self.certificate_file.clone(), self.key_file.clone()) {
                Ok(renewed) => *self = renewed,
                // A renewal may have replaced only one of the two files so far.
                Err(error) => tracing::warn!("the old certificate stays in use: {error}"),
            }
        }
        self.acceptor.clone()
    }
}

fn load_error(subject: impl Display, cause: impl Display) -> Error {
    let hint = "--tls-cert names a PEM file with the chain, and --tls-key one with its key";
    Error::usage(format!("{subject}: {cause}"), hint)
}

#[expect(
    deprecated,
    reason = "ring is built for digests anyway; aws-lc would add minutes to the first build"
)]
fn crypto_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Makes ring the default cryptography of rustls in this process.
pub fn install_crypto_provider() {
    // This fails only if a provider is installed already.
    let _ = crypto_provider().install_default();
}
