//! The URLs that webhooks and Slack messages go to. Whoever has such a URL can post to it, so it is a secret.

use std::sync::OnceLock;

use enginery_base::error::{Error, Result};
use enginery_base::http;
use enginery_base::secrets::Secret;
use reqwest::Url;

/// One of the URLs that a secret lists. It changes when that secret is reloaded.
pub struct SecretUrl {
    list: Secret,
    index: usize,
}

impl SecretUrl {
    /// Returns the URLs that the environment variable, or its file, lists.
    pub fn from_environment(variable: &str) -> Result<Vec<Self>> {
        // Each URL has a queue and a task, which are made only at the start. So a reload must keep their number.
        let first_count = OnceLock::new();
        let check = move |name: &str, value: &str| {
            let count = parse(name, value)?.len();
            if count != *first_count.get_or_init(|| count) {
                return Err(Error::usage(
                    format!("{name} has another number of addresses than at the start"),
                    "restart the daemon to add or remove one",
                ));
            }
            Ok(())
        };
        let Some(list) = Secret::validated_from_environment(variable, Box::new(check))? else {
            return Ok(Vec::new());
        };
        let count = parse(variable, &list.expose())?.len();
        Ok((0..count).map(|index| Self { list: list.clone(), index }).collect())
    }

    pub fn current(&self) -> Url {
        let mut urls = parse("", &self.list.expose()).expect("each value has passed the check");
        urls.swap_remove(self.index)
    }
}

fn parse(name: &str, list: &str) -> Result<Vec<Url>> {
    let invalid = |_| {
        Error::usage(
            format!("{name} is not a list of URLs"),
            "write https://host/path, with spaces between several",
        )
    };
    list.split_whitespace().map(|url| http::parse_http_url(url).map_err(invalid)).collect()
}
