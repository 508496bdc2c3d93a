//! Parses the fields of a request's body. Each field takes effect or is refused.

use enginery_base::http::Rejection;
use enginery_model::{exact_json, nearest};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

/// The top-level fields of a body that have not been taken yet. A null counts as absent.
pub struct Fields(pub Map<String, Value>);

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self, Rejection> {
        let mut fields: Map<String, Value> = serde_json::from_slice(body)
            .map_err(|cause| Rejection::invalid(format!("the body is not a JSON object: {cause}")))?;
        fields.retain(|_, value| !value.is_null());
        keep_long_integers(body, &mut fields);
        Ok(Self(fields))
    }

    pub fn take_required<T: DeserializeOwned>(&mut self, key: &str) -> Result<T, Rejection> {
        let missing = || Rejection::invalid(format!("`{key}` is missing")).param(key);
        parse_value(self.0.shift_remove(key).ok_or_else(missing)?, key)
    }

    pub fn take_optional<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, Rejection> {
        self.0.shift_remove(key).map(|value| parse_value(value, key)).transpose()
    }

    /// Takes the fields with these keys, and parses them as one object.
    pub fn take_group<T: DeserializeOwned>(&mut self, keys: &[String]) -> Result<T, Rejection> {
        parse_value(keys.iter().filter_map(|key| self.0.shift_remove_entry(key)).collect(), "")
    }

    /// Parses all fields as one request, which may have the `known` keys and must have the `required` ones.
    pub fn into_request<T: DeserializeOwned>(
        self,
        known: &[&str],
        required: &[&str],
    ) -> Result<T, Rejection> {
        if let Some(key) = self.0.keys().find(|key| !known.contains(&key.as_str())) {
            return Err(unsupported_field(key, "", known));
        }
        if let Some(key) = required.iter().find(|key| !self.0.contains_key(**key)) {
            return Err(invalid_field(key, "is missing"));
        }
        parse_value(self.0.into(), "")
    }

    /// Refuses the first field that is left, and suggests the nearest of the `known` keys.
    pub fn refuse_remaining<'a>(self, known: impl IntoIterator<Item = &'a String>) -> Result<(), Rejection> {
        let Some(key) = self.0.keys().next() else { return Ok(()) };
        let known: Vec<&str> = known.into_iter().map(String::as_str).collect();
        Err(unsupported_field(key, "", &known))
    }
}

/// Keeps integers beyond 64 bits exact in the fields that a template prints. In other fields they become floats.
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

/// A boolean field that is accepted only at `VALUE`, which describes what the server does anyway.
pub struct Only<const VALUE: bool>;

impl<'de, const VALUE: bool> Deserialize<'de> for Only<VALUE> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if bool::deserialize(deserializer)? != VALUE {
            return Err(serde::de::Error::custom(format!("it can only be {VALUE} here")));
        }
        Ok(Self)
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

/// Deserializes a tagged enum that is nested in an untagged one, and accepts only a variant's name as the tag.
/// Otherwise serde would also accept a number, as the index of a variant.
pub fn deserialize_by_name<'de, T: DeserializeOwned, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    T::deserialize(Value::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

/// The names of a struct's fields in JSON.
pub fn field_names<T: JsonSchema>() -> Vec<String> {
    let schema = schemars::schema_for!(T).to_value();
    schema["properties"]
        .as_object()
        .map(|properties| properties.keys().cloned().collect())
        .unwrap_or_default()
}

/// Removes the null fields of an object.
pub fn remove_nulls(object: &mut Value) {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
}

/// The start of a client's `user` field, which is as much of it as is logged.
pub fn user_for_log(user: &str) -> &str {
    &user[..user.floor_char_boundary(200)]
}

pub fn invalid_field(key: &str, cause: &str) -> Rejection {
    Rejection::invalid(format!("`{key}` {cause}")).param(key)
}

/// The error for an unknown `key`. `parent_path` is empty, or ends with a dot.
pub fn unsupported_field(key: &str, parent_path: &str, known: &[&str]) -> Rejection {
    let hint = nearest(key, known.iter().copied())
        .map_or("leave it out".into(), |word| format!("leave it out, unless you meant `{word}`"));
    let path = format!("{parent_path}{}", &key[..key.floor_char_boundary(100)]);
    Rejection::invalid(format!("the field `{path}` is not supported"))
        .param(path)
        .code("unsupported_parameter")
        .hint(hint)
}

/// Deserializes the value at `parent_path`. An error names the field, and has plain words for Rust's number types.
pub fn parse_value<T: DeserializeOwned>(value: Value, parent_path: &str) -> Result<T, Rejection> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = format!("{parent_path}.{}", error.path()).replace(".[", "[").trim_matches('.').to_owned();
        let cause = error.inner().to_string();
        let cause = match cause.rsplit_once("expected ") {
            Some((problem, "u32" | "u64" | "usize")) => format!("{problem}expected a count"),
            Some((problem, "i32" | "i64")) => format!("{problem}expected a whole number"),
            Some((problem, "f32" | "f64")) => format!("{problem}expected a number"),
            _ => cause,
        };
        Rejection::invalid(format!("`{path}`: {}", &cause[..cause.floor_char_boundary(300)])).param(path)
    })
}
