//! The `tojson` of `transformers`, which is Python's `json.dumps`. Jinja's own escapes HTML and has no spaces.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::python::{MAX_DEPTH, MAX_TEXT_BYTES, invalid, numbers, too_deep, too_long};

const MAX_INDENT: usize = 64;

struct Writer {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<usize>,
    comma: String,
    colon: String,
    out: String,
}

pub fn tojson(value: Value, options: Kwargs) -> Result<String, Error> {
    let sort_keys = options.get::<Option<bool>>("sort_keys")? == Some(true);
    let indent = options.get::<Option<usize>>("indent")?;
    if indent > Some(MAX_INDENT) {
        return Err(invalid(format!("`indent` is beyond the limit of {MAX_INDENT}")));
    }
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("`separators` must be a pair"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let mut writer = Writer { ensure_ascii, sort_keys, indent, comma, colon, out: String::new() };
    writer.value(&value, 0)?;
    Ok(writer.out)
}

impl Writer {
    /// A list may hold one list many times, so the limits are checked as the text grows.
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(too_deep());
        } else if self.out.len() > MAX_TEXT_BYTES {
            return Err(too_long());
        }
        let is_map = match value.kind() {
            ValueKind::Map => true,
            ValueKind::Seq | ValueKind::Iterable => false,
            _ => return self.plain(value),
        };
        let mut items: Box<dyn Iterator<Item = Value>> = Box::new(value.try_iter()?);
        if is_map && self.sort_keys {
            let mut keys: Vec<Value> = items.collect();
            keys.sort();
            items = Box::new(keys.into_iter());
        }
        self.out.push(if is_map { '{' } else { '[' });
        let mut is_empty = true;
        for item in items {
            if !std::mem::take(&mut is_empty) {
                self.out.push_str(&self.comma);
            }
            self.line(depth + 1);
            if is_map {
                self.key(&item)?;
            }
            self.value(&if is_map { value.get_item(&item)? } else { item }, depth + 1)?;
        }
        if !is_empty {
            self.line(depth);
        }
        self.out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn key(&mut self, key: &Value) -> Result<(), Error> {
        match key.kind() {
            ValueKind::String => self.plain(key)?,
            ValueKind::Number | ValueKind::Bool | ValueKind::None => self.plain(&spelled(key)?.into())?,
            kind => return Err(invalid(format!("a {kind} cannot be a key"))),
        }
        self.out.push_str(&self.colon);
        Ok(())
    }

    fn plain(&mut self, value: &Value) -> Result<(), Error> {
        let text = spelled(value)?;
        if self.ensure_ascii {
            self.out.extend(text.encode_utf16().map(|unit| match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => char::from(byte).to_string(),
                _ => format!("\\u{unit:04x}"),
            }));
        } else {
            self.out.push_str(&text);
        }
        Ok(())
    }

    fn line(&mut self, depth: usize) {
        self.out.extend(self.indent.map(|width| format!("\n{}", " ".repeat(width * depth))));
    }
}

fn spelled(value: &Value) -> Result<String, Error> {
    if let Some(number) = numbers::as_json(value) {
        return Ok(number);
    }
    serde_json::to_string(value).map_err(|cause| invalid(cause.to_string()))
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
