//! The `tojson` of `transformers`, which is Python's `json.dumps`. Jinja's own escapes HTML and has no spaces.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

const MAX_INDENT: usize = 64;

struct Style {
    ensure_ascii: bool,
    indent: Option<usize>,
    comma: String,
    colon: String,
}

pub fn tojson(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let invalid = |cause: String| Error::new(ErrorKind::InvalidOperation, cause);
    let mut value = serde_json::to_value(&value).map_err(|cause| invalid(cause.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let indent = options.get::<Option<usize>>("indent")?;
    if indent > Some(MAX_INDENT) {
        return Err(invalid(format!("`indent` is beyond the limit of {MAX_INDENT}")));
    }
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("`separators` must be a pair".into()))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    Ok(Style { ensure_ascii, indent, comma, colon }.write(&value, 0))
}

impl Style {
    fn write(&self, value: &Value, depth: usize) -> String {
        let line = |depth: usize| {
            self.indent.map_or(String::new(), |width| format!("\n{}", " ".repeat(width * depth)))
        };
        let enclose = |open, items: Vec<String>, close| {
            let items = items.join(&format!("{}{}", self.comma, line(depth + 1)));
            format!("{open}{}{items}{}{close}", line(depth + 1), line(depth))
        };
        match value {
            Value::Array(items) if !items.is_empty() => {
                enclose('[', items.iter().map(|item| self.write(item, depth + 1)).collect(), ']')
            }
            Value::Object(pairs) if !pairs.is_empty() => {
                let pairs = pairs.iter().map(|(key, value)| {
                    [self.write(&key.as_str().into(), 0), self.write(value, depth + 1)].join(&self.colon)
                });
                enclose('{', pairs.collect(), '}')
            }
            plain if self.ensure_ascii => {
                let escape = |unit| match u8::try_from(unit) {
                    Ok(byte @ ..0x7f) => char::from(byte).to_string(),
                    _ => format!("\\u{unit:04x}"),
                };
                plain.to_string().encode_utf16().map(escape).collect()
            }
            plain => plain.to_string(),
        }
    }
}

#[cfg(test)]
mod tests {
    /// The right sides are what `json.dumps` prints.
    #[test]
    fn it_writes_as_python_does() {
        let mut environment = minijinja::Environment::new();
        environment.add_filter("tojson", super::tojson);
        for (options, expected) in [
            ("", r#"{"b": "<é🙂'&", "a": [1, []]}"#),
            ("ensure_ascii=true, separators=(',', ':')", r#"{"b":"<\u00e9\ud83d\ude42'&","a":[1,[]]}"#),
            ("indent=1, sort_keys=true", "{\n \"a\": [\n  1,\n  []\n ],\n \"b\": \"<é🙂'&\"\n}"),
        ] {
            let source = [r#"{{ {"b": "<é🙂'&", "a": [1, []]} | tojson("#, options, ") }}"].concat();
            assert_eq!(environment.render_str(&source, ()).unwrap(), expected);
        }
    }
}
