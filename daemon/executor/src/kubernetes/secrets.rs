//! The Secrets that pods get their keys from.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use enginery_base::error::{Error, Result};
use enginery_base::secrets::{API_KEY, HUB_TOKEN, Secret, env_var};
use enginery_base::state::StateFolder;
use serde_json::{Value, json};

use super::cluster_config::ClusterConfig;
use super::kind::Kind;

pub const BUILDS_SECRET: &str = "enginery-builds";
pub const REPLICAS_SECRET: &str = "enginery-replicas";

/// The variables for the artifact store that are passed on to pods. The other `AWS_` variables name files or addresses
/// of the daemon's own pod.
const STORE_VARIABLES: [&str; 8] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
];
const HUB_VARIABLES: [&str; 2] = ["HF_ENDPOINT", "HF_HUB_DOWNLOAD_TIMEOUT"];

/// A build needs the artifact store and the Hub.
pub fn builds_secret(cluster_config: &ClusterConfig, hub_token: Option<Secret>) -> Value {
    let mut values = read_variables(&STORE_VARIABLES);
    values.extend(read_variables(&HUB_VARIABLES));
    if let Some(token) = hub_token {
        values.insert(HUB_TOKEN, token.expose());
    }
    new_secret(cluster_config, BUILDS_SECRET, values)
}

/// A replica needs the artifact store, and the key that it demands of the gateway.
pub fn replicas_secret(cluster_config: &ClusterConfig, replicas_key: &Secret) -> Value {
    let mut values = read_variables(&STORE_VARIABLES);
    values.insert(API_KEY, replicas_key.expose());
    new_secret(cluster_config, REPLICAS_SECRET, values)
}

fn read_variables(names: &[&'static str]) -> BTreeMap<&'static str, String> {
    names.iter().filter_map(|name| Some((*name, env_var(name)?))).collect()
}

fn new_secret(cluster_config: &ClusterConfig, name: &str, values: BTreeMap<&str, String>) -> Value {
    let encoded: BTreeMap<_, _> =
        values.into_iter().map(|(key, value)| (key, BASE64_STANDARD.encode(value))).collect();
    let mut secret = cluster_config.new_object(Kind::Secret, name);
    secret["data"] = json!(encoded);
    secret
}

/// Pods outlive the daemon, so their key is kept in the state folder.
pub fn load_or_create_replicas_key(state: &StateFolder) -> Result<Secret> {
    let path = state.replicas_key();
    if !fs::exists(&path).map_err(Error::io(&path))? {
        // A temporary file is created so that only its owner can read it.
        let mut file = tempfile::NamedTempFile::new_in(state.path()).map_err(Error::io(&path))?;
        let key = hex::encode(rand::random::<[u8; 32]>());
        file.write_all(key.as_bytes()).map_err(Error::io(&path))?;
        file.as_file().sync_all().map_err(Error::io(&path))?;
        file.persist(&path).map_err(|failure| Error::io(&path)(failure.error))?;
    }
    Secret::from_file("replicas.key", &path)
}
