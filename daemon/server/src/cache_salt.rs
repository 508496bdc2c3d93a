//! The request field `cache_salt`, which keeps one client's prompts from another's in the prefix cache.

use enginery_runtime::CacheSalt;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

const MAX_CHARACTERS: usize = 256;

pub struct SaltField(pub CacheSalt);

impl<'de> Deserialize<'de> for SaltField {
    /// An empty salt is refused: it most often comes from a variable that is not set, and would be no secret.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(secret) if (1..=MAX_CHARACTERS).contains(&secret.chars().count()) => {
                Ok(Self(CacheSalt::new(&secret)))
            }
            _ => Err(serde::de::Error::custom(format!(
                "it must be a text of 1 to {MAX_CHARACTERS} characters"
            ))),
        }
    }
}

impl JsonSchema for SaltField {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "CacheSalt".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": "string", "minLength": 1, "maxLength": MAX_CHARACTERS })
    }
}
