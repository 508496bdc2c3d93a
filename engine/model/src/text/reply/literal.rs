//! Converts a value as JSON, Python or Gemma writes it into JSON. Numbers keep all their digits.

use serde_json::{Number, Value};

const MAX_DEPTH: usize = 64;

/// Returns `None` unless the whole text is one value. `quotes` are what may enclose a string.
pub fn literal_to_json(text: &str, quotes: &[String]) -> Option<String> {
    let mut reader = LiteralReader { rest: text, quotes, json: String::new() };
    reader.value(0)?;
    reader.rest.trim().is_empty().then_some(reader.json)
}

struct LiteralReader<'a> {
    rest: &'a str,
    quotes: &'a [String],
    json: String,
}

impl<'a> LiteralReader<'a> {
    fn skip(&mut self, sign: char) -> bool {
        let after = self.rest.trim_start().strip_prefix(sign);
        self.rest = after.unwrap_or(self.rest);
        after.is_some()
    }

    fn value(&mut self, depth: usize) -> Option<()> {
        if depth > MAX_DEPTH {
            return None;
        }
        if self.skip('{') {
            self.items("{}", '}', |reader| reader.entry(depth))
        } else if self.skip('[') {
            self.items("[]", ']', |reader| reader.value(depth + 1))
        } else if self.skip('(') {
            self.items("[]", ')', |reader| reader.value(depth + 1))
        } else if let Some(text) = self.string() {
            self.json += &Value::String(text).to_string();
            Some(())
        } else {
            let word = match self.bare_word(",]})") {
                "true" | "True" => "true",
                "false" | "False" => "false",
                "null" | "None" => "null",
                number => number.parse::<Number>().ok().map(|_| number)?,
            };
            self.json += word;
            Some(())
        }
    }

    /// Reads what stands between commas, up to `close`. `brackets` are JSON's for it.
    fn items(&mut self, brackets: &str, close: char, item: impl Fn(&mut Self) -> Option<()>) -> Option<()> {
        self.json += &brackets[..1];
        let mut separator = "";
        while !self.skip(close) {
            self.json += separator;
            separator = ", ";
            item(self)?;
            if !self.skip(',') && !self.rest.trim_start().starts_with(close) {
                return None;
            }
        }
        self.json += &brackets[1..];
        Some(())
    }

    fn entry(&mut self, depth: usize) -> Option<()> {
        let key = self.string().unwrap_or_else(|| self.bare_word(":,{}").into());
        if !self.skip(':') {
            return None;
        }
        self.json += &format!("{}: ", Value::String(key));
        self.value(depth + 1)
    }

    fn bare_word(&mut self, ends: &str) -> &'a str {
        let length = self.rest.find(|character| ends.contains(character)).unwrap_or(self.rest.len());
        let (word, rest) = self.rest.split_at(length);
        self.rest = rest;
        word.trim()
    }

    fn string(&mut self) -> Option<String> {
        let text = self.rest.trim_start();
        let quote = self.quotes.iter().find(|quote| text.starts_with(*quote))?;
        let text = &text[quote.len()..];
        if quote.len() > 1 {
            let (raw, rest) = text.split_once(quote)?;
            self.rest = rest;
            return Some(raw.into());
        }
        let mut characters = text.char_indices();
        while let Some((offset, character)) = characters.next() {
            if character == '\\' {
                characters.next();
            } else if quote.starts_with(character) {
                self.rest = &text[offset + 1..];
                return Some(unescape(&text[..offset], true).0);
            }
        }
        None
    }
}

/// Decodes backslash escapes, and keeps unknown ones as Python does. Returns the text and how many bytes were used:
/// unless the string `is_whole`, an escape that may be unfinished is left.
pub fn unescape(text: &str, is_whole: bool) -> (String, usize) {
    // The longest escape is a pair of surrogates, such as `\ud83d\ude42`.
    const LONGEST_ESCAPE: usize = 12;
    let mut decoded = String::new();
    let mut rest = text;
    while let Some(start) = rest.find('\\') {
        decoded += &rest[..start];
        rest = &rest[start..];
        if !is_whole && rest.len() < LONGEST_ESCAPE {
            return (decoded, text.len() - rest.len());
        }
        let (character, length) = first_escape(rest).unwrap_or(('\\', 1));
        decoded.push(character);
        rest = &rest[length..];
    }
    (decoded + rest, text.len())
}

/// The character for the escape with which a text starts, and the escape's length.
fn first_escape(text: &str) -> Option<(char, usize)> {
    let by_code = |length| {
        let code = u32::from_str_radix(text.get(2..length)?, 16).ok()?;
        Some((char::from_u32(code)?, length))
    };
    let as_in_json = |length| {
        let character = serde_json::from_str::<char>(&format!("\"{}\"", text.get(..length)?)).ok()?;
        Some((character, length))
    };
    match text.chars().nth(1)? {
        '\'' => Some(('\'', 2)),
        'x' => by_code(4),
        'U' => by_code(10),
        'u' => as_in_json(6).or_else(|| as_in_json(12)),
        _ => as_in_json(2),
    }
}
