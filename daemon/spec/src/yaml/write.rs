//! Writes YAML that means the same in YAML 1.2 and in YAML 1.1, which Kubernetes reads.

use serde::Serialize;
use serde_yaml::Value;

/// The words, in lower case, that are strings in YAML 1.2 but booleans or special keys in YAML 1.1.
const YAML_1_1_WORDS: [&str; 8] = ["y", "n", "yes", "no", "on", "off", "=", "<<"];

/// Serializes a value as one YAML document.
pub fn to_string(value: &impl Serialize) -> Result<String, serde_yaml::Error> {
    // `serde_yaml` quotes only what YAML 1.2 would misread, and has no option for more. It must quote a string that
    // starts with `@`, so such a prefix is added to the ambiguous strings and then removed from the output.
    let mut value = serde_yaml::to_value(value)?;
    let unmarked_text = serde_yaml::to_string(&value)?;
    let mut number = 0;
    while unmarked_text.contains(&format!("@quote{number}@")) {
        number += 1;
    }
    let marker = format!("@quote{number}@");
    mark_ambiguous_strings(&mut value, &marker);
    Ok(serde_yaml::to_string(&value)?.replace(&marker, ""))
}

fn mark_ambiguous_strings(value: &mut Value, marker: &str) {
    match value {
        Value::String(text) if is_ambiguous_in_yaml_1_1(text) => text.insert_str(0, marker),
        Value::Sequence(items) => {
            for item in items {
                mark_ambiguous_strings(item, marker);
            }
        }
        Value::Mapping(mapping) => {
            for (mut key, mut item) in std::mem::take(mapping) {
                mark_ambiguous_strings(&mut key, marker);
                mark_ambiguous_strings(&mut item, marker);
                mapping.insert(key, item);
            }
        }
        Value::Tagged(tagged) => mark_ambiguous_strings(&mut tagged.value, marker),
        Value::Null | Value::Bool(_) | Value::Number(_) | Value::String(_) => {}
    }
}

/// Whether YAML 1.1 might read the unquoted text as a boolean, a number or a time. Needless quotes do no harm.
fn is_ambiguous_in_yaml_1_1(text: &str) -> bool {
    if YAML_1_1_WORDS.contains(&text.to_ascii_lowercase().as_str()) {
        return true;
    }
    // This covers `0123`, `1_000`, `0x_1f`, the base 60 of `1:30`, and timestamps.
    let starts_like_number = text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c));
    starts_like_number && text.chars().all(|c| c.is_ascii_hexdigit() || "xXoOtTzZ_+-.:, ".contains(c))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn strings_that_yaml_1_1_would_misread_are_quoted() {
        let words = ["yes", "No", "on", "OFF", "y", "n", "true", "null", "~", "<<", "="];
        let numbers = ["0123", "1_000", "1e3", "0x1f", "1:30", "2020-01-02", ".5", ".inf", "12"];
        for text in words.into_iter().chain(numbers) {
            assert_eq!(to_string(&json!({ text: [text] })).unwrap(), format!("'{text}':\n- '{text}'\n"));
        }
    }

    #[test]
    fn other_values_are_written_unchanged() {
        let value = json!({ "a": "@quote0@", "b": "on", "c": "4Gi", "d": 12, "e": true, "f": "yes\nno\n" });
        let text = to_string(&value).unwrap();
        assert_eq!(text, "a: '@quote0@'\nb: 'on'\nc: 4Gi\nd: 12\ne: true\nf: |\n  yes\n  no\n");
    }
}
