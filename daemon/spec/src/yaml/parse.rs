//! Parses YAML text into trees of [`YamlNode`]s, with aliases and merge keys expanded.

use std::collections::{HashMap, HashSet};

use saphyr_parser::{Event, Parser, ScalarStyle, ScanError, StrInput};

use super::node::{MapEntry, NodeKind, YamlNode};
use crate::location::LineProblem;

const MAX_DEPTH: usize = 16;
/// The limit on a file with its aliases expanded. A value counts as its length plus [`NODE_OVERHEAD_BYTES`].
const MAX_EXPANDED_BYTES: usize = 16 << 20;
const NODE_OVERHEAD_BYTES: usize = 64;
/// The anchor id that the parser gives to a node without an anchor.
const NO_ANCHOR: usize = 0;

/// Parses every document that is not empty. Each is parsed alone, so that a syntax error in one spares the others.
pub fn parse_documents(text: &str) -> Vec<Result<YamlNode, LineProblem>> {
    let file_lines: Vec<&str> = text.lines().collect();
    let mut documents = Vec::new();
    let mut lines_before = 0;
    let mut remaining_bytes = MAX_EXPANDED_BYTES;
    for lines in
        file_lines.chunk_by(|line, next_line| !is_marker(line, "...") && !is_marker(next_line, "---"))
    {
        if lines.iter().any(|line| has_content(line)) {
            let text = lines.join("\n") + "\n";
            let mut parser = DocumentParser {
                events: Parser::new_from_str(&text),
                lines,
                lines_before,
                anchors: HashMap::new(),
                remaining_bytes: &mut remaining_bytes,
            };
            if let Some(document) = parser.parse_document().transpose() {
                documents.push(document);
            }
        }
        lines_before += lines.len();
    }
    documents
}

/// Whether the line starts with this marker of a document's start or end.
fn is_marker(line: &str, marker: &str) -> bool {
    line.strip_prefix(marker).is_some_and(|rest| rest.is_empty() || rest.starts_with([' ', '\t']))
}

/// Whether the line is more than white space, a comment or a directive.
fn has_content(line: &str) -> bool {
    let trimmed = line.trim();
    !trimmed.is_empty() && !trimmed.starts_with('#') && !line.starts_with('%')
}

#[derive(Clone)]
struct AnchoredNode {
    node: YamlNode,
    expanded_bytes: usize,
}

struct DocumentParser<'a> {
    events: Parser<'a, StrInput<'a>>,
    lines: &'a [&'a str],
    /// How many lines of the file come before this document.
    lines_before: usize,
    anchors: HashMap<usize, AnchoredNode>,
    /// What is left of [`MAX_EXPANDED_BYTES`], which all documents of a file share.
    remaining_bytes: &'a mut usize,
}

impl<'a> DocumentParser<'a> {
    /// Returns the document's root, or `None` if the document is empty.
    fn parse_document(&mut self) -> Result<Option<YamlNode>, LineProblem> {
        let mut root: Option<YamlNode> = None;
        loop {
            let (event, line) = self.next_event()?;
            match event {
                Event::StreamEnd => return Ok(root.filter(|root| !root.is_null())),
                Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd => {}
                _ if root.is_some() => {
                    let hint = "put a line of `---` between specs";
                    return Err(LineProblem::new(line, "more follows the spec", hint));
                }
                _ => root = Some(self.parse_node(event, line, 0)?),
            }
        }
    }

    /// Returns the next event and its line in the file.
    fn next_event(&mut self) -> Result<(Event<'a>, usize), LineProblem> {
        match self.events.next() {
            None => Ok((Event::StreamEnd, self.lines_before + self.lines.len())),
            Some(Ok((event, span))) => Ok((event, self.lines_before + span.start.line())),
            Some(Err(error)) => Err(self.explain_syntax_error(&error)),
        }
    }

    fn explain_syntax_error(&self, error: &ScanError) -> LineProblem {
        let error_line = error.marker().line().clamp(1, self.lines.len());
        // The parser may notice a stray character one line early or late.
        let first_line = (error_line - 1).max(1);
        let last_line = (error_line + 1).min(self.lines.len());
        for line in first_line..=last_line {
            if let Some(problem) = find_stray_character(self.lines[line - 1], self.lines_before + line) {
                return problem;
            }
        }
        let hint = if error.info().contains("anchor") {
            "put a text that starts with `*` or `&` in quotes; an alias needs its anchor above it"
        } else {
            "check the indent, the brackets and the quotes here and just above"
        };
        let message = format!("this is not valid YAML: {}", error.info());
        LineProblem::new(self.lines_before + error_line, message, hint)
    }

    /// Counts bytes against the limit on the expanded file.
    fn count_bytes(&mut self, bytes: usize, line: usize) -> Result<(), LineProblem> {
        if bytes > *self.remaining_bytes {
            let message = "the file expands to more than the limit of 16 MiB";
            return Err(LineProblem::new(line, message, "use fewer aliases"));
        }
        *self.remaining_bytes -= bytes;
        Ok(())
    }

    /// Parses the node that starts with `event`.
    fn parse_node(&mut self, event: Event<'a>, line: usize, depth: usize) -> Result<YamlNode, LineProblem> {
        check_depth(depth, line)?;
        let remaining_before = *self.remaining_bytes;
        self.count_bytes(NODE_OVERHEAD_BYTES, line)?;
        let (kind, anchor) = match event {
            Event::Alias(anchor) => (self.expand_alias(anchor, line, depth)?, NO_ANCHOR),
            Event::Scalar(text, style, anchor, tag) if tag.as_ref().is_none_or(|tag| tag.suffix == "str") => {
                self.count_bytes(text.len(), line)?;
                let is_plain = style == ScalarStyle::Plain && tag.is_none();
                if is_plain && matches!(&*text, "" | "~" | "null" | "Null" | "NULL") {
                    (NodeKind::Null, anchor)
                } else {
                    (NodeKind::Scalar { text: text.into_owned(), is_plain }, anchor)
                }
            }
            Event::SequenceStart(anchor, None) => (self.parse_list(depth)?, anchor),
            Event::MappingStart(anchor, None) => (self.parse_map(depth)?, anchor),
            _ => {
                let hint = "remove the word that starts with `!`";
                return Err(LineProblem::new(line, "YAML tags are not supported", hint));
            }
        };
        let node = YamlNode { line, kind };
        if anchor != NO_ANCHOR {
            let expanded_bytes = remaining_before - *self.remaining_bytes;
            self.anchors.insert(anchor, AnchoredNode { node: node.clone(), expanded_bytes });
        }
        Ok(node)
    }

    fn expand_alias(&mut self, anchor: usize, line: usize, depth: usize) -> Result<NodeKind, LineProblem> {
        // The parser refuses unknown anchors, so a missing one belongs to a node that is not finished yet.
        let Some(anchored) = self.anchors.get(&anchor).cloned() else {
            return Err(LineProblem::new(line, "this alias is inside its own anchor", "write the value out"));
        };
        self.count_bytes(anchored.expanded_bytes, line)?;
        check_depth(depth + anchored.node.height(), line)?;
        Ok(anchored.node.kind)
    }

    fn parse_list(&mut self, depth: usize) -> Result<NodeKind, LineProblem> {
        let mut items = Vec::new();
        loop {
            match self.next_event()? {
                (Event::SequenceEnd, _) => return Ok(NodeKind::List(items)),
                (event, line) => items.push(self.parse_node(event, line, depth + 1)?),
            }
        }
    }

    fn parse_map(&mut self, depth: usize) -> Result<NodeKind, LineProblem> {
        let mut entries = Vec::new();
        let mut merged_entries = Vec::new();
        let mut key_lines = HashMap::new();
        loop {
            let (key_event, line) = self.next_event()?;
            if matches!(key_event, Event::MappingEnd) {
                break;
            }
            let NodeKind::Scalar { text: key, is_plain } = self.parse_node(key_event, line, depth + 1)?.kind
            else {
                return Err(LineProblem::new(line, "this key is not a word", "write `key: value`"));
            };
            if let Some(first_line) = key_lines.insert(key.clone(), line) {
                let message = format!("the key `{key}` is given twice; the first is on line {first_line}");
                return Err(LineProblem::new(line, message, "keep one of them"));
            }
            let (value_event, value_line) = self.next_event()?;
            let value = self.parse_node(value_event, value_line, depth + 1)?;
            if key == "<<" && is_plain {
                merged_entries = entries_to_merge(value)?;
            } else {
                entries.push(MapEntry { key, line, value });
            }
        }
        // The mapping's own keys win over merged ones, and an earlier merged mapping wins over a later one.
        let mut taken_keys: HashSet<String> = key_lines.into_keys().collect();
        for entry in merged_entries {
            if taken_keys.insert(entry.key.clone()) {
                entries.push(entry);
            }
        }
        Ok(NodeKind::Map(entries))
    }
}

fn check_depth(depth: usize, line: usize) -> Result<(), LineProblem> {
    if depth > MAX_DEPTH {
        let message = format!("the nesting is deeper than the limit of {MAX_DEPTH}");
        return Err(LineProblem::new(line, message, "no key of a spec is nested that deeply"));
    }
    Ok(())
}

/// Looks for the characters that typing or pasting commonly brings into a line and that break YAML.
fn find_stray_character(text: &str, line: usize) -> Option<LineProblem> {
    if text.trim_start_matches(' ').starts_with('\t') && !text.trim().is_empty() {
        Some(LineProblem::new(line, "a tab is used as indent", "indent with spaces"))
    } else if text.contains('\u{a0}') {
        Some(LineProblem::new(line, "the line has a non-breaking space", "type its spaces again"))
    } else if text.starts_with("```") {
        Some(LineProblem::new(line, "this is a Markdown fence", "remove the line"))
    } else {
        None
    }
}

/// Returns the entries that the value of a merge key brings in. That value is a mapping or a list of mappings.
fn entries_to_merge(value: YamlNode) -> Result<Vec<MapEntry>, LineProblem> {
    match value.kind {
        NodeKind::Map(entries) => Ok(entries),
        NodeKind::List(items) => {
            let mut entries = Vec::new();
            for item in items {
                entries.extend(entries_to_merge(item)?);
            }
            Ok(entries)
        }
        _ => Err(LineProblem::new(value.line, "`<<` can only merge a mapping", "write `<<: *anchor`")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broken_document_spares_the_next_and_lines_count_from_the_start_of_the_file() {
        let parsed = parse_documents("a: [\n---\n# nothing\n---\nb:\n  c: 1\n");
        let [Err(_), Ok(second)] = &parsed[..] else { panic!("{parsed:?}") };
        assert_eq!(second.line_of("b.c"), 6);
    }

    #[test]
    fn an_alias_takes_the_latest_anchor_of_its_name() {
        let text = "a: &x first\nb: &x second\nc: *x\nd: &y third\n";
        let root = parse_documents(text).remove(0).unwrap();
        assert_eq!(root.get("c").unwrap().as_text(), Some("second"));

        // `serde_yaml` gets this wrong, which is one reason why specs are parsed with `saphyr-parser`.
        let misread: serde_yaml::Value = serde_yaml::from_str(text).unwrap();
        assert_eq!(misread["c"], "third");
    }

    #[test]
    fn aliases_count_against_the_size_limit() {
        let mut text = String::from("k0: &k0 [a, a, a, a, a, a, a, a]\n");
        for level in 1..8 {
            text += &format!("k{level}: &k{level} [{}]\n", format!("*k{}, ", level - 1).repeat(8));
        }
        let error = parse_documents(&text).remove(0).unwrap_err();
        assert!(error.problem.message.contains("16 MiB"), "{error:?}");
    }
}
