//! Reassembles lines from a stream whose chunks may end anywhere, even inside a character.

/// Holds the bytes after the last line feed until more arrive.
#[derive(Default)]
pub struct LineBuffer {
    pending: Vec<u8>,
}

impl LineBuffer {
    /// Adds a chunk, and returns the lines that it completes, with their line feeds.
    pub fn push_chunk(&mut self, chunk: &[u8]) -> String {
        let chunk_start = self.pending.len();
        self.pending.extend_from_slice(chunk);
        let Some(last_line_feed) = chunk.iter().rposition(|byte| *byte == b'\n') else {
            return String::new();
        };
        let complete_lines = self.pending.drain(..=chunk_start + last_line_feed);
        String::from_utf8_lossy(complete_lines.as_slice()).into()
    }

    /// Takes the text after the last line feed, if there is any.
    pub fn take_remainder(&mut self) -> Option<String> {
        if self.pending.is_empty() {
            return None;
        }
        let remainder = std::mem::take(&mut self.pending);
        Some(String::from_utf8_lossy(&remainder).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_held_until_its_line_feed_arrives() {
        let bytes = "a\né\nb".as_bytes();
        let mut lines = LineBuffer::default();
        assert_eq!(lines.push_chunk(&bytes[..3]), "a\n");
        assert_eq!(lines.push_chunk(&bytes[3..4]), "");
        assert_eq!(lines.push_chunk(&bytes[4..]), "é\n");
        assert_eq!(lines.take_remainder(), Some("b".into()));
        assert_eq!(lines.take_remainder(), None);
    }
}
