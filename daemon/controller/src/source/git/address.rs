//! A git repository's address, and the credentials for it.

use enginery_base::error::{Error, Result};
use enginery_base::secrets::{GIT_TOKEN, Secret};
use percent_encoding::percent_decode_str;
use reqwest::Url;

/// The user name that goes with a token. Hosts ignore it, except that GitHub's apps need this one.
const TOKEN_USER: &str = "x-access-token";

#[derive(Clone)]
pub struct GitAddress {
    /// The address without credentials, so that it can be shown and passed as an argument.
    pub url: String,
    /// The user name of an HTTP address. It may be a token itself, so it is never shown.
    pub(super) user: Option<String>,
    pub token: Option<Secret>,
}

/// The settings and environment variables with which git answers a host's request for credentials.
#[derive(Default)]
pub(super) struct Credentials {
    pub settings: Vec<String>,
    pub variables: Vec<(&'static str, String)>,
}

/// Where a repository is on its host's web site.
#[derive(Default)]
pub struct WebLocation {
    /// The site, such as `https://github.com`. A `file://` address has none.
    pub origin: Option<String>,
    /// The segments of the path, without `.git`.
    pub path: Vec<String>,
}

impl GitAddress {
    /// Whether `text` names a repository and not a folder: `scheme://…`, or ssh's `user@host:path`.
    pub fn is_git_address(text: &str) -> bool {
        let is_scp_style =
            text.split_once(':').is_some_and(|(host, _)| !host.contains('/') && host.contains(['@', '.']));
        text.contains("://") || (is_scp_style && !std::path::Path::new(text).exists())
    }

    /// Parses an address. The token is the address's password, or else comes from the environment.
    pub fn new(text: &str) -> Result<Self> {
        let hint = "write https://host/owner/repo.git, git@host:owner/repo.git, ssh://… or file:///folder";
        let invalid = || Error::usage("this is not the address of a git repository", hint);
        let mut address = Self { url: text.into(), user: None, token: Secret::from_environment(GIT_TOKEN)? };
        if !text.contains("://") {
            // Git would take a leading dash for an option.
            return if text.starts_with('-') { Err(invalid()) } else { Ok(address) };
        }
        let mut url = Url::parse(text).map_err(|_| invalid())?;
        let decoded = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
        match url.scheme() {
            "http" | "https" if url.query().is_none() => {
                address.user = Some(decoded(url.username())).filter(|user| !user.is_empty());
                if let Some(password) = url.password() {
                    address.token = Some(Secret::new("the address's password", &decoded(password))?);
                }
                // These fail only for an address without a host, and an HTTP address always has one.
                let _ = url.set_username("");
                let _ = url.set_password(None);
                address.url = url.into();
            }
            "ssh" | "git" if url.password().is_none() => {}
            "file" if url.host_str().is_none() => {}
            _ => return Err(invalid()),
        }
        Ok(address)
    }

    /// Returns the credentials of an HTTP address. They apply to its host only, so a redirect does not pass the token on.
    pub(super) fn credentials(&self) -> Credentials {
        let Ok(url) = Url::parse(&self.url) else { return Credentials::default() };
        if !url.scheme().starts_with("http") || (self.token.is_none() && self.user.is_none()) {
            return Credentials::default();
        }
        let key = format!("credential.{}.helper", url.origin().ascii_serialization());
        let helper = r#"!answer() { printf 'username=%s\npassword=%s\n' "$ENGINERY_USER" "$ENGINERY_PASSWORD"; }; answer"#;
        let mut settings = Vec::new();
        if self.token.is_some() {
            // An empty value disables the user's own helpers, which might store the token.
            settings.push(format!("{key}="));
        }
        settings.push(format!("{key}={helper}"));
        let variables = vec![
            ("ENGINERY_USER", self.user.clone().unwrap_or_else(|| TOKEN_USER.into())),
            ("ENGINERY_PASSWORD", self.token.as_ref().map(Secret::expose).unwrap_or_default()),
        ];
        Credentials { settings, variables }
    }

    pub fn web_location(&self) -> WebLocation {
        let with_scheme = if self.url.contains("://") {
            self.url.clone()
        } else {
            format!("ssh://{}", self.url.replacen(':', "/", 1))
        };
        let Ok(url) = Url::parse(&with_scheme) else { return WebLocation::default() };
        let host = match url.scheme() {
            "http" | "https" => Some(url.origin().ascii_serialization()),
            _ => url.host_str().map(|host| format!("https://{host}")),
        };
        let path =
            percent_decode_str(url.path().trim_end_matches('/').trim_end_matches(".git")).decode_utf8_lossy();
        let path = path.split('/').filter(|segment| !segment.is_empty()).map(String::from).collect();
        WebLocation { origin: host, path }
    }
}
