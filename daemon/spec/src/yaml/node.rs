//! A YAML tree that keeps line numbers, and scalars as they were typed.

use std::collections::BTreeMap;

/// A YAML value and the line on which it starts.
#[derive(Debug, Clone)]
pub struct YamlNode {
    pub line: usize,
    pub kind: NodeKind,
}

#[derive(Debug, Clone)]
pub enum NodeKind {
    Null,
    Scalar {
        text: String,
        /// Whether the scalar has neither quotes nor a tag.
        is_plain: bool,
    },
    List(Vec<YamlNode>),
    Map(Vec<MapEntry>),
}

/// A key of a mapping, the key's line, and its value.
#[derive(Debug, Clone)]
pub struct MapEntry {
    pub key: String,
    pub line: usize,
    pub value: YamlNode,
}

impl YamlNode {
    pub fn is_null(&self) -> bool {
        matches!(self.kind, NodeKind::Null)
    }

    /// Returns the text of a scalar.
    pub fn as_text(&self) -> Option<&str> {
        match &self.kind {
            NodeKind::Scalar { text, .. } => Some(text),
            _ => None,
        }
    }

    /// Returns the entries of a mapping. Any other node has none.
    pub fn entries(&self) -> &[MapEntry] {
        match &self.kind {
            NodeKind::Map(entries) => entries,
            _ => &[],
        }
    }

    pub fn entry(&self, key: &str) -> Option<&MapEntry> {
        self.entries().iter().find(|entry| entry.key == key)
    }

    /// Returns the value of a dotted key such as `model.path`.
    pub fn get(&self, dotted_key: &str) -> Option<&Self> {
        let mut node = self;
        for key in dotted_key.split('.') {
            node = &node.entry(key)?.value;
        }
        Some(node)
    }

    pub fn get_mut(&mut self, dotted_key: &str) -> Option<&mut Self> {
        let mut node = self;
        for key in dotted_key.split('.') {
            let NodeKind::Map(entries) = &mut node.kind else { return None };
            node = &mut entries.iter_mut().find(|entry| entry.key == key)?.value;
        }
        Some(node)
    }

    /// Returns the entries of the mapping at a dotted key.
    pub fn entries_mut(&mut self, dotted_key: &str) -> Option<&mut Vec<MapEntry>> {
        match &mut self.get_mut(dotted_key)?.kind {
            NodeKind::Map(entries) => Some(entries),
            _ => None,
        }
    }

    /// Returns how many levels lie below this node.
    pub(super) fn height(&self) -> usize {
        let tallest_child = match &self.kind {
            NodeKind::Map(entries) => entries.iter().map(|entry| entry.value.height()).max(),
            NodeKind::List(items) => items.iter().map(Self::height).max(),
            NodeKind::Null | NodeKind::Scalar { .. } => None,
        };
        tallest_child.map_or(0, |height| height + 1)
    }

    /// Gives this line to the node and to everything below it.
    pub fn set_all_lines(&mut self, line: usize) {
        self.line = line;
        match &mut self.kind {
            NodeKind::Map(entries) => {
                for entry in entries {
                    entry.line = line;
                    entry.value.set_all_lines(line);
                }
            }
            NodeKind::List(items) => {
                for item in items {
                    item.set_all_lines(line);
                }
            }
            NodeKind::Null | NodeKind::Scalar { .. } => {}
        }
    }

    /// Returns the line of every key and list item below this node, by paths such as `model.lora[0].path`.
    pub fn lines_by_path(&self) -> BTreeMap<String, usize> {
        let mut lines = BTreeMap::new();
        self.collect_lines("", &mut lines);
        lines
    }

    fn collect_lines(&self, path: &str, lines: &mut BTreeMap<String, usize>) {
        match &self.kind {
            NodeKind::Map(entries) => {
                for entry in entries {
                    let entry_path = join_key(path, &entry.key);
                    entry.value.collect_lines(&entry_path, lines);
                    lines.insert(entry_path, entry.line);
                }
            }
            NodeKind::List(items) => {
                for (index, item) in items.iter().enumerate() {
                    let item_path = format!("{path}[{index}]");
                    item.collect_lines(&item_path, lines);
                    lines.insert(item_path, item.line);
                }
            }
            NodeKind::Null | NodeKind::Scalar { .. } => {}
        }
    }

    /// Returns the line of a dotted key such as `model.lora.0.path`, or else that of its nearest parent that exists.
    pub fn line_of(&self, dotted_key: &str) -> usize {
        let mut node = self;
        let mut line = self.line;
        for part in dotted_key.split('.') {
            if let NodeKind::List(items) = &node.kind {
                let Some(item) = part.parse().ok().and_then(|index: usize| items.get(index)) else { break };
                node = item;
                line = item.line;
            } else {
                let Some(entry) = node.entry(part) else { break };
                node = &entry.value;
                line = entry.line;
            }
        }
        line
    }
}

/// Appends a key to the dotted key of its parent, which is empty at the top level.
pub fn join_key(parent: &str, key: &str) -> String {
    if parent.is_empty() { key.to_owned() } else { format!("{parent}.{key}") }
}
