//! Text for a terminal.

/// Text from models, specs and servers must not steer the terminal.
pub fn plain(text: &str) -> String {
    let kept = text.chars().filter(|c| *c != '\r');
    kept.map(|c| if c.is_control() && !"\n\t".contains(c) { char::REPLACEMENT_CHARACTER } else { c })
        .collect()
}

/// JSON escapes only the first 32 control characters.
pub fn plain_json(json: &str) -> String {
    let mut out = String::with_capacity(json.len());
    for c in json.chars() {
        match c {
            '\x7f'..='\u{9f}' => out.push_str(&format!("\\u{:04x}", c as u32)),
            _ => out.push(c),
        }
    }
    out
}

/// Columns as wide as their cells; the last one may be of any length.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let lines = rows.iter().map(|row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    });
    lines.collect::<Vec<_>>().join("\n")
}

/// An empty value has no row.
pub fn fields(rows: impl IntoIterator<Item = (&'static str, String)>) -> String {
    let mut lines = Vec::new();
    for (label, value) in rows {
        let labels = [label].into_iter().chain(std::iter::repeat(""));
        lines.extend(labels.zip(value.lines()).map(|(label, line)| [format!("  {label}"), line.to_owned()]));
    }
    table(&lines)
}

pub fn roughly(seconds: u64) -> String {
    match seconds {
        ..90 => format!("{seconds} s"),
        90..5400 => format!("{} min", (seconds + 30) / 60),
        _ => format!("{:.1} h", seconds as f64 / 3600.0),
    }
}
