//! Where a repository is, and how to get in.

use enginery_base::error::{Error, Result};
use enginery_base::secrets::{GIT_TOKEN, Secret};
use percent_encoding::percent_decode_str;
use reqwest::Url;

/// The user's name with a token. The hosts ignore it, but for GitHub's apps, which want this one.
const TOKEN_USER: &str = "x-access-token";

#[derive(Clone)]
pub struct Address {
    /// Without credentials, so it can be shown and passed as an argument.
    pub url: String,
    /// Over HTTP, it may be a token itself.
    pub(super) user: Option<String>,
    pub token: Option<Secret>,
}

impl Address {
    /// `scheme://…`, or ssh's `user@host:path`.
    pub fn is_one(text: &str) -> bool {
        let is_short =
            text.split_once(':').is_some_and(|(host, _)| !host.contains('/') && host.contains(['@', '.']));
        text.contains("://") || (is_short && !std::path::Path::new(text).exists())
    }

    pub fn new(text: &str) -> Result<Self> {
        let hint = "write https://host/owner/repo.git, git@host:owner/repo.git, ssh://… or file:///folder";
        let wrong = || Error::usage("this is not the address of a git repository", hint);
        let mut address = Self { url: text.into(), user: None, token: Secret::from_environment(GIT_TOKEN)? };
        if !text.contains("://") {
            return if text.starts_with('-') { Err(wrong()) } else { Ok(address) };
        }
        let mut url = Url::parse(text).map_err(|_| wrong())?;
        let decoded = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
        match url.scheme() {
            "http" | "https" if url.query().is_none() => {
                address.user = Some(decoded(url.username())).filter(|user| !user.is_empty());
                if let Some(password) = url.password() {
                    address.token = Some(Secret::new("the address's password", &decoded(password))?);
                }
                let _ = (url.set_username(""), url.set_password(None));
                address.url = url.into();
            }
            "ssh" | "git" if url.password().is_none() => {}
            "file" if url.host_str().is_none() => {}
            _ => return Err(wrong()),
        }
        Ok(address)
    }

    /// Settings and variables that answer git's question for credentials. They apply to this host
    /// only, so a redirect does not pass the token on, and no helper of the user's stores it.
    pub(super) fn credentials(&self) -> (Vec<String>, Vec<(&'static str, String)>) {
        let origin = Url::parse(&self.url).ok().filter(|url| url.scheme().starts_with("http"));
        let Some(origin) = origin.filter(|_| self.token.is_some() || self.user.is_some()) else {
            return Default::default();
        };
        let key = format!("credential.{}.helper", origin.origin().ascii_serialization());
        let helper = r#"!answer() { printf 'username=%s\npassword=%s\n' "$ENGINERY_USER" "$ENGINERY_PASSWORD"; }; answer"#;
        let settings = self.token.iter().map(|_| format!("{key}=")).chain([format!("{key}={helper}")]);
        let variables = [
            ("ENGINERY_USER", self.user.clone().unwrap_or_else(|| TOKEN_USER.into())),
            ("ENGINERY_PASSWORD", self.token.as_ref().map(Secret::expose).unwrap_or_default()),
        ];
        (settings.collect(), variables.into())
    }

    /// The host's web address, and the path's parts without `.git`.
    pub fn web(&self) -> (Option<String>, Vec<String>) {
        let long = if self.url.contains("://") {
            self.url.clone()
        } else {
            format!("ssh://{}", self.url.replacen(':', "/", 1))
        };
        let Ok(url) = Url::parse(&long) else { return Default::default() };
        let host = match url.scheme() {
            "http" | "https" => Some(url.origin().ascii_serialization()),
            _ => url.host_str().map(|host| format!("https://{host}")),
        };
        let path =
            percent_decode_str(url.path().trim_end_matches('/').trim_end_matches(".git")).decode_utf8_lossy();
        (host, path.split('/').filter(|part| !part.is_empty()).map(String::from).collect())
    }
}
