//! Formats text for a terminal.

/// Replaces control characters, so that text from models, specs and servers cannot send commands to the terminal.
pub fn sanitize(text: &str) -> String {
    let mut sanitized = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\r' => {}
            '\n' | '\t' => sanitized.push(c),
            _ if c.is_control() => sanitized.push(char::REPLACEMENT_CHARACTER),
            _ => sanitized.push(c),
        }
    }
    sanitized
}

/// Escapes the control characters that remain in JSON text. A JSON writer escapes only those below U+0020.
pub fn sanitize_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        match c {
            '\x7f'..='\u{9f}' => escaped.push_str(&format!("\\u{:04x}", c as u32)),
            _ => escaped.push(c),
        }
    }
    escaped
}

/// Lays rows out as a table in which each column is as wide as its widest cell.
pub fn table<const COLUMNS: usize>(rows: &[[String; COLUMNS]]) -> String {
    let mut widths = [0; COLUMNS];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }
    let mut lines = Vec::new();
    for row in rows {
        let mut line = String::new();
        for (cell, width) in row.iter().zip(widths) {
            line.push_str(cell);
            line.push_str(&" ".repeat(width - cell.chars().count() + 2));
        }
        lines.push(line.trim_end().to_owned());
    }
    lines.join("\n")
}

/// Lays labels and values out as an indented table. A value may have several lines, and an empty one gets no row.
pub fn field_table(labeled_values: impl IntoIterator<Item = (&'static str, String)>) -> String {
    let mut rows = Vec::new();
    for (label, value) in labeled_values {
        for (index, line) in value.lines().enumerate() {
            let shown_label = if index == 0 { label } else { "" };
            rows.push([format!("  {shown_label}"), line.to_owned()]);
        }
    }
    table(&rows)
}

/// Formats a duration in one rounded unit, such as `3 min`.
pub fn approximate_duration(seconds: u64) -> String {
    match seconds {
        ..90 => format!("{seconds} s"),
        90..5400 => format!("{} min", (seconds + 30) / 60),
        _ => format!("{:.1} h", seconds as f64 / 3600.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_do_not_reach_the_terminal() {
        assert_eq!(sanitize("a\x1b[2J\r\n\tb"), "a\u{fffd}[2J\n\tb");
        assert_eq!(sanitize_json("\"\u{9b}\""), r#""\u009b""#);
    }

    #[test]
    fn fields_are_aligned_and_empty_ones_are_left_out() {
        let text = field_table([("é", "1\n2".into()), ("empty", String::new()), ("abc", "3".into())]);
        assert_eq!(text, "  é    1\n       2\n  abc  3");
    }

    #[test]
    fn a_cell_can_be_wider_than_format_strings_allow() {
        let wide_cell = "x".repeat(usize::from(u16::MAX) + 1);
        assert_eq!(table(&[[wide_cell.clone()]]), wide_cell);
    }
}
