//! Builds command lines as lists of words, and quotes them for a shell script.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

/// At the start of a word, this stands for the engine's folder, which may be moved after the command is written.
pub const ENGINE_FOLDER: &str = "{engine}";

/// Appends the entries of the JSON object `flags` to `program` as `--name value`. `true` gives a flag without a value,
/// a list gives several values, and `false` or null leaves the flag out.
pub fn command_with_flags(program: &[&str], flags: Value) -> Vec<String> {
    let mut words: Vec<String> = program.iter().map(ToString::to_string).collect();
    for (name, value) in flags.as_object().into_iter().flatten() {
        let values = match value {
            Value::Null | Value::Bool(false) => continue,
            Value::Bool(true) => Vec::new(),
            Value::Array(items) => items.iter().map(to_word).collect(),
            single => vec![to_word(single)],
        };
        words.push(format!("--{name}"));
        words.extend(values);
    }
    words
}

fn to_word(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        _ => value.to_string(),
    }
}

/// Puts the real folder in place of [`ENGINE_FOLDER`].
pub fn resolve_engine_folder(words: Vec<String>, folder: &Path) -> Vec<String> {
    let resolve = |word: String| match word.strip_prefix(ENGINE_FOLDER) {
        Some(rest) => format!("{}{rest}", folder.display()),
        None => word,
    };
    words.into_iter().map(resolve).collect()
}

/// Quotes a word so that a shell reads it back unchanged. [`ENGINE_FOLDER`] becomes the script's variable `engine`.
fn quote(word: &str) -> String {
    let needs_no_quotes =
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./,=:".contains(c));
    match word.strip_prefix(ENGINE_FOLDER) {
        Some("") => "\"$engine\"".into(),
        Some(rest) => format!("\"$engine\"{}", quote(rest)),
        None if needs_no_quotes => word.into(),
        None => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

/// Writes a command on one line, as a shell would take it.
pub fn quote_command(words: &[String]) -> String {
    words.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" ")
}

/// Writes a script that runs a command from wherever its folder is, and passes further arguments on.
pub fn script(words: &[String], environment: &BTreeMap<String, String>) -> String {
    let mut script = String::from("#!/bin/sh\nengine=$(CDPATH= cd -- \"$(dirname -- \"$0\")\" && pwd)\n");
    for (name, value) in environment {
        script.push_str(&format!("export {name}={}\n", quote(value)));
    }
    script.push_str("exec");
    for word in words {
        // Each flag gets a line of its own.
        let separator = if word.starts_with("--") { " \\\n    " } else { " " };
        script.push_str(separator);
        script.push_str(&quote(word));
    }
    script.push_str(" \"$@\"\n");
    script
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use serde_json::json;

    use super::*;

    #[test]
    fn flags_follow_their_values() {
        let flags = json!({"on": true, "off": false, "unset": null, "size": 2, "names": ["a", "b c"]});
        assert_eq!(
            command_with_flags(&["run"], flags),
            ["run", "--on", "--size", "2", "--names", "a", "b c"]
        );
    }

    #[test]
    fn a_shell_reads_every_word_back() {
        let words = ["printf", "<%s>", "", "it's", "$HOME `id`", "a\nb", "*"].map(String::from);
        let output = Command::new("sh").args(["-c", &quote_command(&words)]).output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), "<><it's><$HOME `id`><a\nb><*>");
    }
}
