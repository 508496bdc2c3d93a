//! Finds the end of a value in JSON's or Python's notation that arrives in parts.

pub const JSON_QUOTES: [&str; 1] = ["\""];

#[derive(Debug, Clone, Copy, Default)]
pub struct ValueScanner {
    depth: usize,
    /// The index of the quote with which the current string began.
    open_quote: Option<usize>,
}

pub struct Scan {
    /// How many bytes belong to the value. The caller passes the others again, with more text.
    pub length: usize,
    pub has_ended: bool,
}

impl ValueScanner {
    /// For a value whose opening bracket is behind.
    pub fn inside_brackets() -> Self {
        Self { depth: 1, open_quote: None }
    }

    /// A value ends with its closing bracket, or else before the comma or the bracket of what holds it. Backslashes
    /// escape only between quotes of one character.
    pub fn scan(&mut self, text: &str, quotes: &[impl AsRef<str>]) -> Scan {
        let mut length = 0;
        while let Some(character) = text[length..].chars().next() {
            let rest = &text[length..];
            let mut candidates = quotes.iter().map(AsRef::as_ref).enumerate();
            let quote = candidates.find(|(index, quote)| {
                self.open_quote.is_none_or(|open| open == *index)
                    && (rest.starts_with(quote) || quote.starts_with(rest))
            });
            if let Some((index, quote)) = quote {
                if rest.len() < quote.len() {
                    break;
                }
                self.open_quote = if self.open_quote.is_some() { None } else { Some(index) };
                length += quote.len();
                continue;
            }
            match (self.open_quote, character) {
                (Some(open), '\\') if quotes[open].as_ref().len() == 1 => match rest.chars().nth(1) {
                    Some(escaped) => length += escaped.len_utf8(),
                    None => break,
                },
                (None, '{' | '[' | '(') => self.depth += 1,
                (None, '}' | ']' | ')' | ',') if self.depth == 0 => return Scan { length, has_ended: true },
                (None, '}' | ']' | ')') => {
                    self.depth -= 1;
                    if self.depth == 0 {
                        return Scan { length: length + 1, has_ended: true };
                    }
                }
                _ => {}
            }
            length += character.len_utf8();
        }
        Scan { length, has_ended: false }
    }
}
