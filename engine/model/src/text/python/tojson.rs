//! The `tojson` of `transformers`, which is Python's `json.dumps`. Jinja's own escapes HTML and has no spaces.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::limits::{MAX_DEPTH, MAX_TEXT_BYTES, invalid, too_deep, too_long};
use super::numbers;

const MAX_INDENT: usize = 64;

/// The options of `json.dumps`, and the text that was written so far.
struct JsonWriter {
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
    let mut writer = JsonWriter { ensure_ascii, sort_keys, indent, comma, colon, out: String::new() };
    writer.write_value(&value, 0)?;
    Ok(writer.out)
}

impl JsonWriter {
    /// A list may hold one list many times, so the limits are checked as the text grows.
    fn write_value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(too_deep());
        }
        if self.out.len() > MAX_TEXT_BYTES {
            return Err(too_long());
        }
        match value.kind() {
            ValueKind::Map => self.write_map(value, depth),
            ValueKind::Seq | ValueKind::Iterable => self.write_list(value, depth),
            _ => self.write_scalar(value),
        }
    }

    fn write_list(&mut self, list: &Value, depth: usize) -> Result<(), Error> {
        self.out.push('[');
        let mut count = 0;
        for item in list.try_iter()? {
            self.start_item(count, depth + 1);
            self.write_value(&item, depth + 1)?;
            count += 1;
        }
        self.close(']', count, depth);
        Ok(())
    }

    fn write_map(&mut self, map: &Value, depth: usize) -> Result<(), Error> {
        let mut keys: Vec<Value> = map.try_iter()?.collect();
        if self.sort_keys {
            keys.sort();
        }
        self.out.push('{');
        for (index, key) in keys.iter().enumerate() {
            self.start_item(index, depth + 1);
            self.write_key(key)?;
            self.write_value(&map.get_item(key)?, depth + 1)?;
        }
        self.close('}', keys.len(), depth);
        Ok(())
    }

    fn start_item(&mut self, index: usize, depth: usize) {
        if index > 0 {
            self.out.push_str(&self.comma);
        }
        self.break_line(depth);
    }

    fn close(&mut self, bracket: char, item_count: usize, depth: usize) {
        if item_count > 0 {
            self.break_line(depth);
        }
        self.out.push(bracket);
    }

    /// As in Python, a key that is a number, a boolean or none becomes a string.
    fn write_key(&mut self, key: &Value) -> Result<(), Error> {
        match key.kind() {
            ValueKind::String => self.write_scalar(key)?,
            ValueKind::Number | ValueKind::Bool | ValueKind::None => {
                self.write_scalar(&scalar_json(key)?.into())?
            }
            kind => return Err(invalid(format!("a {kind} cannot be a key"))),
        }
        self.out.push_str(&self.colon);
        Ok(())
    }

    fn write_scalar(&mut self, value: &Value) -> Result<(), Error> {
        let text = scalar_json(value)?;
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

    /// Starts a new line, if the output is indented.
    fn break_line(&mut self, depth: usize) {
        if let Some(width) = self.indent {
            self.out.push('\n');
            self.out.push_str(&" ".repeat(width * depth));
        }
    }
}

fn scalar_json(value: &Value) -> Result<String, Error> {
    if let Some(number) = numbers::as_json(value) {
        return Ok(number);
    }
    serde_json::to_string(value).map_err(|cause| invalid(cause.to_string()))
}

#[cfg(test)]
mod tests {
    /// The expected values are what `json.dumps` prints.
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
