//! YAML into a tree that keeps lines, and scalars as they were typed. No other module knows the parser.

use std::collections::{HashMap, HashSet};

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

use crate::Fault;

const MAX_DEPTH: usize = 16;
/// For a file, with its aliases expanded: a value counts as its length plus `NODE_COST`.
const MAX_EXPANDED_BYTES: usize = 16 << 20;
const NODE_COST: usize = 64;

#[derive(Debug, Clone)]
pub struct Node {
    pub line: usize,
    pub kind: Kind,
}

#[derive(Debug, Clone)]
pub enum Kind {
    Null,
    /// A plain scalar has no quotes.
    Scalar {
        text: String,
        plain: bool,
    },
    List(Vec<Node>),
    Map(Vec<Pair>),
}

#[derive(Debug, Clone)]
pub struct Pair {
    pub key: String,
    pub line: usize,
    pub value: Node,
}

impl Node {
    pub fn pair(&self, key: &str) -> Option<&Pair> {
        let Kind::Map(pairs) = &self.kind else { return None };
        pairs.iter().find(|pair| pair.key == key)
    }

    /// The value of a dotted key.
    pub fn at(&mut self, path: &str) -> Option<&mut Self> {
        path.split('.').try_fold(self, |node, key| match &mut node.kind {
            Kind::Map(pairs) => pairs.iter_mut().find(|pair| pair.key == key).map(|pair| &mut pair.value),
            _ => None,
        })
    }

    /// The levels below it.
    fn height(&self) -> usize {
        let below = match &self.kind {
            Kind::Map(pairs) => pairs.iter().map(|pair| pair.value.height()).max(),
            Kind::List(items) => items.iter().map(Self::height).max(),
            Kind::Null | Kind::Scalar { .. } => None,
        };
        below.map_or(0, |below| below + 1)
    }

    /// Gives this line to all below the node.
    pub fn move_to(&mut self, line: usize) {
        self.line = line;
        match &mut self.kind {
            Kind::Map(pairs) => pairs.iter_mut().for_each(|pair| {
                pair.line = line;
                pair.value.move_to(line);
            }),
            Kind::List(items) => items.iter_mut().for_each(|item| item.move_to(line)),
            Kind::Null | Kind::Scalar { .. } => {}
        }
    }

    /// The line of every key and item below this node, whose own path is `path`.
    pub fn lines(&self, path: &str) -> Vec<(String, usize)> {
        let within = |path: String, line, node: &Self| [node.lines(&path), vec![(path, line)]].concat();
        let dot = if path.is_empty() { "" } else { "." };
        match &self.kind {
            Kind::Map(pairs) => pairs
                .iter()
                .flat_map(|pair| within(format!("{path}{dot}{}", pair.key), pair.line, &pair.value))
                .collect(),
            Kind::List(items) => items
                .iter()
                .zip(0..)
                .flat_map(|(item, at)| within(format!("{path}[{at}]"), item.line, item))
                .collect(),
            Kind::Null | Kind::Scalar { .. } => Vec::new(),
        }
    }

    /// The line of a dotted key, or of as much of it as is there.
    pub fn line_of(&self, path: &str) -> usize {
        let (mut node, mut line) = (self, self.line);
        for part in path.split('.') {
            let next = match &node.kind {
                Kind::List(items) => {
                    part.parse().ok().and_then(|at: usize| items.get(at)).map(|item| (item, item.line))
                }
                _ => node.pair(part).map(|pair| (&pair.value, pair.line)),
            };
            let Some(next) = next else { break };
            (node, line) = next;
        }
        line
    }
}

/// Every document that is not empty. Each is parsed alone, so that a broken one spares the others.
pub fn documents(text: &str) -> Vec<Result<Node, Fault>> {
    let lines: Vec<&str> = text.lines().collect();
    let marks = |line: &str, mark| {
        line.strip_prefix(mark).is_some_and(|rest| rest.is_empty() || rest.starts_with([' ', '\t']))
    };
    let (mut documents, mut offset, mut room) = (Vec::new(), 0, MAX_EXPANDED_BYTES);
    for lines in lines.chunk_by(|before, line| !marks(line, "---") && !marks(before, "...")) {
        let blank =
            |line: &&str| line.trim().is_empty() || line.trim().starts_with('#') || line.starts_with('%');
        if !lines.iter().all(blank) {
            let text = lines.join("\n") + "\n";
            let parser = Parser::new_from_str(&text);
            let mut reader = Reader { parser, lines, offset, anchors: HashMap::new(), room: &mut room };
            documents.extend(reader.document().transpose());
        }
        offset += lines.len();
    }
    documents
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    lines: &'a [&'a str],
    /// The lines of the file before this document.
    offset: usize,
    /// Each with its expanded size.
    anchors: HashMap<usize, (Node, usize)>,
    room: &'a mut usize,
}

impl<'a> Reader<'a> {
    fn document(&mut self) -> Result<Option<Node>, Fault> {
        let mut root = None;
        loop {
            match self.next()? {
                (Event::StreamEnd, _) => {
                    return Ok(root.filter(|root: &Node| !matches!(root.kind, Kind::Null)));
                }
                (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
                (_, line) if root.is_some() => {
                    return Err(Fault::new(
                        line,
                        "more follows the spec",
                        "put a line of `---` between specs",
                    ));
                }
                (event, line) => root = Some(self.node(event, line, 0)?),
            }
        }
    }

    fn next(&mut self) -> Result<(Event<'a>, usize), Fault> {
        match self.parser.next() {
            None => Ok((Event::StreamEnd, self.offset + self.lines.len())),
            Some(Ok((event, span))) => Ok((event, self.offset + span.start.line())),
            Some(Err(error)) => {
                let line = error.marker().line().clamp(1, self.lines.len());
                // The parser may notice these a line early or late.
                let known = [line - 1, line, line + 1].into_iter().find_map(|line| {
                    let (message, hint) = stray_character(self.lines.get(line.checked_sub(1)?)?)?;
                    Some(Fault::new(self.offset + line, message, hint))
                });
                Err(known.unwrap_or_else(|| {
                    let hint = match error.info().contains("anchor") {
                        true => "put a text that starts with `*` or `&` in quotes; an alias needs its anchor above it",
                        false => "check the indent, the brackets and the quotes here and just above",
                    };
                    Fault::new(self.offset + line, format!("this is not valid YAML: {}", error.info()), hint)
                }))
            }
        }
    }

    fn spend(&mut self, bytes: usize, line: usize) -> Result<(), Fault> {
        let message = "the file expands to more than the limit of 16 MiB";
        *self.room =
            self.room.checked_sub(bytes).ok_or_else(|| Fault::new(line, message, "use fewer aliases"))?;
        Ok(())
    }

    fn node(&mut self, event: Event<'a>, line: usize, depth: usize) -> Result<Node, Fault> {
        check_depth(depth, line)?;
        let room = *self.room;
        self.spend(NODE_COST, line)?;
        let (kind, anchor) = match event {
            Event::Alias(id) => {
                let circular =
                    || Fault::new(line, "this alias is inside its own anchor", "write the value out");
                let (node, size) = self.anchors.get(&id).cloned().ok_or_else(circular)?;
                self.spend(size, line)?;
                check_depth(depth + node.height(), line)?;
                (node.kind, 0)
            }
            Event::Scalar(text, style, anchor, tag) if tag.as_ref().is_none_or(|tag| tag.suffix == "str") => {
                self.spend(text.len(), line)?;
                let plain = style == ScalarStyle::Plain && tag.is_none();
                match &*text {
                    "" | "~" | "null" | "Null" | "NULL" if plain => (Kind::Null, anchor),
                    _ => (Kind::Scalar { text: text.into_owned(), plain }, anchor),
                }
            }
            Event::SequenceStart(anchor, None) => (self.list(depth)?, anchor),
            Event::MappingStart(anchor, None) => (self.map(depth)?, anchor),
            _ => {
                return Err(Fault::new(
                    line,
                    "YAML tags are not supported",
                    "remove the word that starts with `!`",
                ));
            }
        };
        let node = Node { line, kind };
        if anchor != 0 {
            self.anchors.insert(anchor, (node.clone(), room - *self.room));
        }
        Ok(node)
    }

    fn list(&mut self, depth: usize) -> Result<Kind, Fault> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd, _) => return Ok(Kind::List(items)),
                (event, line) => items.push(self.node(event, line, depth + 1)?),
            }
        }
    }

    fn map(&mut self, depth: usize) -> Result<Kind, Fault> {
        let (mut pairs, mut merged, mut seen) = (Vec::new(), Vec::new(), HashMap::new());
        loop {
            let (key, line) = match self.next()? {
                (Event::MappingEnd, _) => break,
                (event, line) => (self.node(event, line, depth + 1)?, line),
            };
            let Kind::Scalar { text: key, plain } = key.kind else {
                return Err(Fault::new(line, "this key is not a word", "write `key: value`"));
            };
            if let Some(first) = seen.insert(key.clone(), line) {
                let message = format!("the key `{key}` is given twice; the first is on line {first}");
                return Err(Fault::new(line, message, "keep one of them"));
            }
            let (event, value_line) = self.next()?;
            let value = self.node(event, value_line, depth + 1)?;
            if key == "<<" && plain {
                merged = merge(value)?;
            } else {
                pairs.push(Pair { key, line, value });
            }
        }
        // Local keys win, and then the earlier of the merged mappings.
        let mut taken: HashSet<String> = seen.into_keys().collect();
        pairs.extend(merged.into_iter().filter(|pair| taken.insert(pair.key.clone())));
        Ok(Kind::Map(pairs))
    }
}

fn check_depth(depth: usize, line: usize) -> Result<(), Fault> {
    if depth > MAX_DEPTH {
        let message = format!("the nesting is deeper than the limit of {MAX_DEPTH}");
        return Err(Fault::new(line, message, "no key of a spec is nested that deeply"));
    }
    Ok(())
}

/// What typing or pasting brings into a line, with a hint.
fn stray_character(line: &str) -> Option<(&'static str, &'static str)> {
    if line.trim_start_matches(' ').starts_with('\t') && !line.trim().is_empty() {
        Some(("a tab is used as indent", "indent with spaces"))
    } else if line.contains('\u{a0}') {
        Some(("the line has a non-breaking space", "type its spaces again"))
    } else {
        line.starts_with("```").then_some(("this is a Markdown fence", "remove the line"))
    }
}

fn merge(value: Node) -> Result<Vec<Pair>, Fault> {
    match value.kind {
        Kind::Map(pairs) => Ok(pairs),
        Kind::List(items) => Ok(items.into_iter().map(merge).collect::<Result<Vec<_>, _>>()?.concat()),
        _ => Err(Fault::new(value.line, "`<<` can only merge a mapping", "write `<<: *anchor`")),
    }
}
