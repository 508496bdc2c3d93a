//! Reads secrets from the environment or from files, into a type that cannot be printed by accident.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, RwLock, Weak};

use enginery_model::digest;
use enginery_model::files::read_text;
use subtle::ConstantTimeEq;
use tokio::signal::unix::SignalKind;

use crate::error::{Error, Result};
use crate::signals;

pub const API_KEY: &str = "ENGINERY_API_KEY";
pub const ADMIN_KEY: &str = "ENGINERY_ADMIN_KEY";
pub const WEBHOOK_SECRET: &str = "ENGINERY_WEBHOOK_SECRET";
pub const HUB_TOKEN: &str = "HF_TOKEN";
pub const GIT_TOKEN: &str = "ENGINERY_GIT_TOKEN";
pub const NOTIFY_URL: &str = "ENGINERY_NOTIFY_URL";
pub const NOTIFY_SECRET: &str = "ENGINERY_NOTIFY_SECRET";
pub const SLACK_URL: &str = "ENGINERY_SLACK_URL";
/// The variables that hold secrets, which no child process inherits.
const SECRET_VARIABLES: [&str; 10] = [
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

const MAX_FILE_BYTES: u64 = 8 << 10;

/// The secrets that came from files, for SIGHUP to read again.
static SECRET_FILES: Mutex<Vec<SecretFile>> = Mutex::new(Vec::new());

/// A secret value. It has no `Debug` or `Display`. Clones share the value, so all of them see a reload.
#[derive(Clone)]
pub struct Secret(Arc<RwLock<String>>);

/// A function that refuses a value which cannot serve its purpose. It gets the variable's name and the value.
type Validator = Box<dyn Fn(&str, &str) -> Result<()> + Send>;

/// A secret that came from a file, with what is needed to read it again.
struct SecretFile {
    variable: String,
    path: PathBuf,
    validate: Validator,
    value: Weak<RwLock<String>>,
}

impl Secret {
    /// Reads the variable `name`, or else the file that `{name}_FILE` names.
    pub fn from_environment(name: &str) -> Result<Option<Self>> {
        Self::validated_from_environment(name, Box::new(|_, _| Ok(())))
    }

    /// Reads a key that clients send, which must be a single word.
    pub fn key_from_environment(name: &str) -> Result<Option<Self>> {
        Self::validated_from_environment(name, Box::new(require_one_key))
    }

    /// Does the same as [`Self::from_environment`], but the value must pass `validate`, now and at each reload.
    pub fn validated_from_environment(name: &str, validate: Validator) -> Result<Option<Self>> {
        if let Some(value) = env_var(name) {
            let secret = Self::new(name, &value)?;
            validate(name, &secret.expose())?;
            return Ok(Some(secret));
        }
        let file_variable = format!("{name}_FILE");
        let Some(path) = env_var(&file_variable).map(PathBuf::from) else { return Ok(None) };
        let secret = Self::from_file(&file_variable, &path)?;
        validate(&file_variable, &secret.expose())?;
        let value = Arc::downgrade(&secret.0);
        SECRET_FILES.lock().unwrap().push(SecretFile { variable: file_variable, path, validate, value });
        Ok(Some(secret))
    }

    /// Reads a secret from a file once. Errors call it `label`.
    pub fn from_file(label: &str, path: &Path) -> Result<Self> {
        let text = read_text(path, label, MAX_FILE_BYTES).map_err(|cause| {
            Error::usage(format!("{label}: {cause}"), "name a file that holds the secret")
        })?;
        Self::new(label, &text)
    }

    /// Trims the value, which must be one line of printable ASCII. Errors call it `label`.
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

    /// Returns the current value. A caller that keeps it misses the next reload.
    pub fn expose(&self) -> String {
        self.0.read().unwrap().clone()
    }

    /// Compares in constant time. It compares digests, so that the time does not reveal the secret's length either.
    pub fn matches(&self, offered: &str) -> bool {
        let secret_digest = digest::of_bytes(self.expose().as_bytes());
        let offered_digest = digest::of_bytes(offered.as_bytes());
        secret_digest.as_bytes().ct_eq(offered_digest.as_bytes()).into()
    }
}

/// Refuses a list of keys, although other servers accept one in their API key setting. Splitting the value would turn a
/// key that happens to hold a comma into weaker ones.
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
    /// Reads the file again, and returns whether the value has changed. After an error the old value stays.
    fn reload(&self) -> Result<bool> {
        let Some(value) = self.value.upgrade() else { return Ok(false) };
        let new = Secret::from_file(&self.variable, &self.path)?.expose();
        (self.validate)(&self.variable, &new)?;
        let old = std::mem::replace(&mut *value.write().unwrap(), new.clone());
        Ok(old != new)
    }
}

/// From now on, SIGHUP makes this process read its secrets' files again.
pub fn reload_on_sighup() -> Result<()> {
    let mut hangups = signals::subscribe(SignalKind::hangup())?;
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            // A file may lie on a slow mount, so the reading gets a thread that may block.
            let _ = tokio::task::spawn_blocking(reload_all_files).await;
        }
    });
    Ok(())
}

fn reload_all_files() {
    let mut changed = Vec::new();
    for file in SECRET_FILES.lock().unwrap().iter() {
        match file.reload() {
            Ok(true) => changed.push(file.variable.clone()),
            Ok(false) => {}
            Err(error) => tracing::error!("{error}; the earlier value stays in use; hint: {}", error.hint()),
        }
    }
    let changed = if changed.is_empty() { "none".into() } else { changed.join(", ") };
    tracing::info!("read the secrets' files again; changed: {changed}");
}

pub fn is_secret_variable(name: &str) -> bool {
    SECRET_VARIABLES.contains(&name)
}

/// Removes all secrets from the environment that the command inherits.
pub fn remove_from_environment(command: &mut std::process::Command) {
    for name in SECRET_VARIABLES {
        command.env_remove(name).env_remove(format!("{name}_FILE"));
    }
}

/// Reads an environment variable. An empty one counts as unset.
pub fn env_var(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}
