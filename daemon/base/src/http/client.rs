//! Sets up HTTP clients.

use super::tls::install_crypto_provider;
use crate::error::{Error, Result, root_cause};

/// Builds a client with Enginery's user agent, and with the settings that `configure` adds.
pub fn client(
    configure: impl FnOnce(reqwest::ClientBuilder) -> reqwest::ClientBuilder,
) -> Result<reqwest::Client> {
    install_crypto_provider();
    let builder = reqwest::Client::builder().user_agent(concat!("enginery/", env!("CARGO_PKG_VERSION")));
    configure(builder).build().map_err(|cause| {
        let hint = "install the system's CA certificates, and check the proxy variables";
        Error::stall(format!("no HTTP client can be set up: {}", root_cause(&cause)), hint)
    })
}

/// Configures a client for plain HTTP. The client then does not read the system's certificates, which a small container
/// may not have.
pub fn without_tls(builder: reqwest::ClientBuilder) -> reqwest::ClientBuilder {
    builder.tls_certs_only([])
}

/// Parses an `http` or `https` URL. It also serves as a value parser for clap.
pub fn parse_http_url(text: &str) -> Result<reqwest::Url, &'static str> {
    match reqwest::Url::parse(text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        _ => Err("write it as https://host"),
    }
}
