//! Where webhooks and Slack messages go. Whoever has such an address can post to it, so it is a secret.

use std::sync::OnceLock;

use enginery_base::error::{Error, Result};
use enginery_base::http;
use enginery_base::secrets::Secret;
use reqwest::Url;

/// One of the addresses that a secret lists. It follows a reload of that secret.
pub struct Address {
    list: Secret,
    index: usize,
}

impl Address {
    pub fn all_in(variable: &str) -> Result<Vec<Self>> {
        // Each address has a queue and a task, which only a start makes.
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
        let Some(list) = Secret::checked(variable, Box::new(check))? else { return Ok(Vec::new()) };
        let count = parse(variable, &list.expose())?.len();
        Ok((0..count).map(|index| Self { list: list.clone(), index }).collect())
    }

    pub fn url(&self) -> Url {
        let mut all = parse("", &self.list.expose()).expect("each value has passed the check");
        all.swap_remove(self.index)
    }
}

fn parse(name: &str, list: &str) -> Result<Vec<Url>> {
    let wrong = |_| {
        Error::usage(
            format!("{name} is not a list of URLs"),
            "write https://host/path, with spaces between several",
        )
    };
    list.split_whitespace().map(|url| http::web_url(url).map_err(wrong)).collect()
}
