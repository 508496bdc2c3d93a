//! Secrets come from the environment or from files, and cannot be printed by accident.

use std::path::Path;

use enginery_model::digest;
use enginery_model::files::read_text;
use subtle::ConstantTimeEq;

use crate::error::{Error, Result};

pub const API_KEY: &str = "ENGINERY_API_KEY";
pub const ADMIN_KEY: &str = "ENGINERY_ADMIN_KEY";
pub const WEBHOOK_SECRET: &str = "ENGINERY_WEBHOOK_SECRET";
pub const HUB_TOKEN: &str = "HF_TOKEN";
pub const GIT_TOKEN: &str = "ENGINERY_GIT_TOKEN";
pub const NOTIFY_URL: &str = "ENGINERY_NOTIFY_URL";
pub const NOTIFY_SECRET: &str = "ENGINERY_NOTIFY_SECRET";
pub const SLACK_URL: &str = "ENGINERY_SLACK_URL";
const ALL: [&str; 10] = [
    API_KEY,
    ADMIN_KEY,
    WEBHOOK_SECRET,
    HUB_TOKEN,
    GIT_TOKEN,
    NOTIFY_URL,
    NOTIFY_SECRET,
    SLACK_URL,
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
];

const MAX_BYTES: u64 = 8 << 10;

#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// The value of the variable `name`, or else the file that `{name}_FILE` names.
    pub fn from_environment(name: &str) -> Result<Option<Self>> {
        if let Some(value) = variable(name) {
            return Self::new(name, &value).map(Some);
        }
        let name = format!("{name}_FILE");
        variable(&name).map(|path| Self::from_file(&name, Path::new(&path))).transpose()
    }

    pub fn from_file(label: &str, path: &Path) -> Result<Self> {
        let text = read_text(path, label, MAX_BYTES).map_err(|cause| {
            Error::usage(format!("{label}: {cause}"), "name a file that holds the secret")
        })?;
        Self::new(label, &text)
    }

    pub fn new(label: &str, value: &str) -> Result<Self> {
        let value = value.trim();
        if value.is_empty() || !value.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) {
            return Err(Error::usage(
                format!("{label} holds no usable secret"),
                "use one line of printable ASCII",
            ));
        }
        Ok(Self(value.into()))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Digests are compared, so that the time taken tells nothing of the length either.
    pub fn matches(&self, offered: &str) -> bool {
        let [ours, theirs] = [&self.0, offered].map(|text| digest::of_bytes(text.as_bytes()));
        ours.as_bytes().ct_eq(theirs.as_bytes()).into()
    }
}

pub fn is_one(name: &str) -> bool {
    ALL.contains(&name)
}

/// No child inherits a secret.
pub fn withhold(command: &mut std::process::Command) {
    for name in ALL {
        command.env_remove(name).env_remove(format!("{name}_FILE"));
    }
}

/// An environment variable; an empty one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}
