//! Parses the fields of a request's body. A field that would change the reply takes effect or is refused, one that only
//! advises is accepted, and an unknown one is ignored and named in the response.

use enginery_base::http::Rejection;
use enginery_model::exact_json;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_ignored::Path;
use serde_json::{Map, Value};

use crate::ignored::IgnoredFields;

/// Names of fields, each with its default value as JSON.
pub type FieldDefaults = [(&'static str, &'static str)];

pub struct Fields {
    /// The top-level fields that have not been taken yet. A null counts as absent.
    pub values: Map<String, Value>,
    pub ignored: IgnoredFields,
}

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self, Rejection> {
        let mut values: Map<String, Value> = serde_json::from_slice(body)
            .map_err(|cause| Rejection::invalid(format!("the body is not a JSON object: {cause}")))?;
        keep_long_integers(body, &mut values);
        Ok(Self::new(values))
    }

    pub fn new(mut values: Map<String, Value>) -> Self {
        values.retain(|_, value| !value.is_null());
        Self { values, ignored: IgnoredFields::default() }
    }

    pub fn require(&self, keys: &[&str]) -> Result<(), Rejection> {
        match keys.iter().find(|key| !self.values.contains_key(**key)) {
            Some(key) => Err(invalid_field(key, "is missing")),
            None => Ok(()),
        }
    }

    pub fn take_required<T: DeserializeOwned>(&mut self, key: &str) -> Result<T, Rejection> {
        self.take_optional(key)?.ok_or_else(|| invalid_field(key, "is missing"))
    }

    pub fn take_optional<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, Rejection> {
        self.values.swap_remove(key).map(|value| self.parse_value(value, key)).transpose()
    }

    /// Takes the fields with these keys, and parses them as one object.
    pub fn take_group<T: DeserializeOwned>(&mut self, keys: &[String]) -> Result<T, Rejection> {
        let group = keys.iter().filter_map(|key| self.values.swap_remove_entry(key)).collect();
        self.parse_value(group, "")
    }

    /// Takes all fields, and parses them as one object. It must have the `required` keys.
    pub fn take_all<T: DeserializeOwned>(&mut self, required: &[&str]) -> Result<T, Rejection> {
        self.require(required)?;
        let all = std::mem::take(&mut self.values);
        self.parse_value(all.into(), "")
    }

    /// Accepts fields that only advise.
    pub fn discard(&mut self, keys: &[&str]) {
        for key in keys {
            self.values.swap_remove(*key);
        }
    }

    /// Accepts fields that cannot take effect only at their default values.
    pub fn refuse_unless_default(&mut self, defaults: &FieldDefaults) -> Result<(), Rejection> {
        for (key, default_json) in defaults {
            let Some(value) = self.values.swap_remove(*key) else { continue };
            let default = parse_default(default_json);
            let is_same_number = default.is_number() && value.as_f64() == default.as_f64();
            if value != default && !is_same_number {
                let cause = format!("is not supported here, so it can only be {default}");
                return Err(invalid_field(key, &cause).code("unsupported_value").hint("leave it out"));
            }
        }
        Ok(())
    }

    /// Copies these fields without taking them. An absent one gets its default.
    pub fn copies_or_defaults(&self, defaults: &FieldDefaults) -> Map<String, Value> {
        let mut copies = Map::new();
        for (key, default_json) in defaults {
            let value = self.values.get(*key).cloned().unwrap_or_else(|| parse_default(default_json));
            copies.insert((*key).into(), value);
        }
        copies
    }

    /// Deserializes the value at `parent_path`, and notes the fields that `T` lacks.
    pub fn parse_value<T: DeserializeOwned>(
        &mut self,
        value: Value,
        parent_path: &str,
    ) -> Result<T, Rejection> {
        let mut note = |path: Path| self.ignored.add(&spell_path(&path, parent_path));
        let deserializer = serde_ignored::Deserializer::new(value, &mut note);
        serde_path_to_error::deserialize(deserializer).map_err(|error| explain(&error, parent_path))
    }

    /// All that had no effect, which includes the fields that nothing has taken.
    pub fn into_ignored(mut self) -> IgnoredFields {
        for key in self.values.keys() {
            self.ignored.add(key);
        }
        self.ignored
    }
}

fn parse_default(json: &str) -> Value {
    json.parse().expect("a field's default is JSON")
}

fn spell_path(path: &Path, root: &str) -> String {
    match path {
        Path::Root => root.into(),
        Path::Seq { parent, index } => format!("{}[{index}]", spell_path(parent, root)),
        Path::Map { parent, key } => match spell_path(parent, root).as_str() {
            "" => key.clone(),
            parent => format!("{parent}.{key}"),
        },
        Path::Some { parent } | Path::NewtypeStruct { parent } | Path::NewtypeVariant { parent } => {
            spell_path(parent, root)
        }
    }
}

/// Keeps integers beyond 64 bits exact in the fields that a template prints. In other fields they become floats.
fn keep_long_integers(body: &[u8], fields: &mut Map<String, Value>) {
    let text = String::from_utf8_lossy(body);
    if !exact_json::may_have_long_integers(&text) {
        return;
    }
    let Ok(mut exact) = exact_json::parse(&text) else { return };
    for key in ["messages", "input", "tools", "chat_template_kwargs"] {
        if let Some(value) = fields.get_mut(key) {
            *value = exact[key].take();
        }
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

/// Names the field at fault, and has plain words for Rust's number types.
fn explain(error: &serde_path_to_error::Error<serde_json::Error>, parent_path: &str) -> Rejection {
    let path = format!("{parent_path}.{}", error.path()).replace(".[", "[").trim_matches('.').to_owned();
    let cause = error.inner().to_string();
    let cause = match cause.rsplit_once("expected ") {
        Some((problem, "u32" | "u64" | "usize")) => format!("{problem}expected a count"),
        Some((problem, "i32" | "i64")) => format!("{problem}expected a whole number"),
        Some((problem, "f32" | "f64")) => format!("{problem}expected a number"),
        _ => cause,
    };
    Rejection::invalid(format!("`{path}`: {}", &cause[..cause.floor_char_boundary(300)])).param(path)
}
