//! A request's fields. Each takes effect or is refused.

use enginery_base::http::Rejection;
use enginery_model::{exact_json, nearest};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

pub struct Fields(pub Map<String, Value>);

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self, Rejection> {
        let mut fields: Map<String, Value> = serde_json::from_slice(body)
            .map_err(|cause| Rejection::invalid(format!("the body is not a JSON object: {cause}")))?;
        fields.retain(|_, value| !value.is_null());
        keep_long_integers(body, &mut fields);
        Ok(Self(fields))
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<T, Rejection> {
        let missing = || Rejection::invalid(format!("`{key}` is missing")).param(key);
        typed(self.0.shift_remove(key).ok_or_else(missing)?, key)
    }

    pub fn optional<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, Rejection> {
        self.0.shift_remove(key).map(|value| typed(value, key)).transpose()
    }

    /// Takes those with these keys, as one value.
    pub fn part<T: DeserializeOwned>(&mut self, keys: &[String]) -> Result<T, Rejection> {
        typed(keys.iter().filter_map(|key| self.0.shift_remove_entry(key)).collect(), "")
    }

    /// Refuses what is left.
    pub fn finish<'a>(self, known: impl IntoIterator<Item = &'a String>) -> Result<(), Rejection> {
        let known = || known.into_iter().map(String::as_str).collect::<Vec<_>>();
        self.0.keys().next().map_or(Ok(()), |key| Err(unsupported(key, "", &known())))
    }
}

/// Gives the fields that a template prints their integers past 64 bits. In any other field such a number stays a float.
fn keep_long_integers(body: &[u8], fields: &mut Map<String, Value>) {
    let text = String::from_utf8_lossy(body);
    if !exact_json::may_have_long_integers(&text) {
        return;
    }
    let Ok(mut exact) = exact_json::parse(&text) else { return };
    for key in ["messages", "tools", "chat_template_kwargs"] {
        if let Some(value) = fields.get_mut(key) {
            *value = exact[key].take();
        }
    }
}

/// A switch that can only have the value which asks for what is done anyway.
pub struct Only<const VALUE: bool>;

impl<'de, const VALUE: bool> Deserialize<'de> for Only<VALUE> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let wrong = || serde::de::Error::custom(format!("it can only be {VALUE} here"));
        (bool::deserialize(from)? == VALUE).then_some(Self).ok_or_else(wrong)
    }
}

impl<const VALUE: bool> JsonSchema for Only<VALUE> {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        if VALUE { "True" } else { "False" }.into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": "boolean", "const": VALUE })
    }
}

/// For a tagged enum within an untagged one, where serde would take a number for the variant of that index.
pub fn by_name<'de, T: DeserializeOwned, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
    T::deserialize(Value::deserialize(from)?).map_err(serde::de::Error::custom)
}

pub fn keys_of<T: JsonSchema>() -> Vec<String> {
    schemars::schema_for!(T).to_value()["properties"]
        .as_object()
        .into_iter()
        .flat_map(Map::keys)
        .cloned()
        .collect()
}

pub fn invalid(key: &str, cause: &str) -> Rejection {
    Rejection::invalid(format!("`{key}` {cause}")).param(key)
}

pub fn unsupported(key: &str, within: &str, known: &[&str]) -> Rejection {
    let hint = nearest(key, known.iter().copied())
        .map_or("leave it out".into(), |word| format!("leave it out, unless you meant `{word}`"));
    let path = format!("{within}{}", &key[..key.floor_char_boundary(100)]);
    Rejection::invalid(format!("the field `{path}` is not supported"))
        .param(path)
        .code("unsupported_parameter")
        .hint(hint)
}

pub fn typed<T: DeserializeOwned>(value: Value, within: &str) -> Result<T, Rejection> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = format!("{within}.{}", error.path()).replace(".[", "[").trim_matches('.').to_owned();
        let cause = error.inner().to_string();
        let cause = match cause.rsplit_once("expected ") {
            Some((found, "u32" | "u64" | "usize")) => format!("{found}expected a count"),
            Some((found, "i32" | "i64")) => format!("{found}expected a whole number"),
            Some((found, "f32" | "f64")) => format!("{found}expected a number"),
            _ => cause,
        };
        Rejection::invalid(format!("`{path}`: {}", &cause[..cause.floor_char_boundary(300)])).param(path)
    })
}
