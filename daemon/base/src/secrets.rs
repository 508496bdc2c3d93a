//! Secrets come from the environment or from files, and cannot be printed by accident.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, RwLock, Weak};

use enginery_model::digest;
use enginery_model::files::read_text;
use subtle::ConstantTimeEq;
use tokio::signal::unix::{SignalKind, signal};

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

/// The secrets that came from files, for SIGHUP to read again.
static FILES: Mutex<Vec<SecretFile>> = Mutex::new(Vec::new());

/// Clones share the value, so all of them see a reload.
#[derive(Clone)]
pub struct Secret(Arc<RwLock<String>>);

/// Refuses a value that is no use for its purpose. It gets the variable's name and the value.
type Check = Box<dyn Fn(&str, &str) -> Result<()> + Send>;

struct SecretFile {
    variable: String,
    path: PathBuf,
    check: Check,
    value: Weak<RwLock<String>>,
}

impl Secret {
    /// The value of the variable `name`, or else the file that `{name}_FILE` names.
    pub fn from_environment(name: &str) -> Result<Option<Self>> {
        Self::checked(name, Box::new(|_, _| Ok(())))
    }

    /// A key that clients send.
    pub fn key_from_environment(name: &str) -> Result<Option<Self>> {
        Self::checked(name, Box::new(require_one_key))
    }

    /// As [`Self::from_environment`]. The value must pass `check`, now and at each reload.
    pub fn checked(name: &str, check: Check) -> Result<Option<Self>> {
        if let Some(value) = variable(name) {
            let secret = Self::new(name, &value)?;
            check(name, &secret.expose())?;
            return Ok(Some(secret));
        }
        let name = format!("{name}_FILE");
        let Some(path) = variable(&name).map(PathBuf::from) else { return Ok(None) };
        let secret = Self::from_file(&name, &path)?;
        check(&name, &secret.expose())?;
        let value = Arc::downgrade(&secret.0);
        FILES.lock().unwrap().push(SecretFile { variable: name, path, check, value });
        Ok(Some(secret))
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
        Ok(Self(Arc::new(RwLock::new(value.into()))))
    }

    /// The value as it is now. A caller that keeps it misses the next reload.
    pub fn expose(&self) -> String {
        self.0.read().unwrap().clone()
    }

    /// Digests are compared, so that the time taken tells nothing of the length either.
    pub fn matches(&self, offered: &str) -> bool {
        let ours = digest::of_bytes(self.expose().as_bytes());
        let theirs = digest::of_bytes(offered.as_bytes());
        ours.as_bytes().ct_eq(theirs.as_bytes()).into()
    }
}

/// Other servers take a list here. Splitting would turn a key that happens to hold a comma into weaker ones.
fn require_one_key(name: &str, value: &str) -> Result<()> {
    if value.contains([',', ' ']) {
        return Err(Error::usage(
            format!("{name} has a comma or a space, but it holds one key, not a list"),
            "set it to one key without commas or spaces",
        ));
    }
    Ok(())
}

impl SecretFile {
    /// Returns whether the value has changed. After an error it is as before.
    fn reload(&self) -> Result<bool> {
        let Some(value) = self.value.upgrade() else { return Ok(false) };
        let new = Secret::from_file(&self.variable, &self.path)?.expose();
        (self.check)(&self.variable, &new)?;
        let old = std::mem::replace(&mut *value.write().unwrap(), new.clone());
        Ok(old != new)
    }
}

/// From now on, SIGHUP makes this process read its secrets' files again.
pub fn reload_on_sighup() -> Result<()> {
    let mut hangups = signal(SignalKind::hangup())
        .map_err(|cause| Error::stall(format!("cannot hear signals: {cause}"), "try again"))?;
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            // A file may lie on a slow mount.
            let _ = tokio::task::spawn_blocking(reload).await;
        }
    });
    Ok(())
}

fn reload() {
    let mut changed = Vec::new();
    for file in FILES.lock().unwrap().iter() {
        match file.reload() {
            Ok(true) => changed.push(file.variable.clone()),
            Ok(false) => {}
            Err(error) => tracing::error!("{error}; the earlier value stays in use; hint: {}", error.hint()),
        }
    }
    let changed = if changed.is_empty() { "none".into() } else { changed.join(", ") };
    tracing::info!("read the secrets' files again; changed: {changed}");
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
