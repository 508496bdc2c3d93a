//! A stream's parts end anywhere, also within a character.

#[derive(Default)]
pub struct Lines(Vec<u8>);

impl Lines {
    /// Those that this part has made whole.
    pub fn complete(&mut self, part: &[u8]) -> String {
        let after = part.iter().rev().position(|byte| *byte == b'\n');
        self.0.extend_from_slice(part);
        let whole = after.map_or(0, |after| self.0.len() - after);
        String::from_utf8_lossy(self.0.drain(..whole).as_slice()).into()
    }

    /// What no line feed has ended.
    pub fn rest(&mut self) -> Option<String> {
        (!self.0.is_empty()).then(|| String::from_utf8_lossy(&std::mem::take(&mut self.0)).into())
    }
}

#[test]
fn a_line_waits_for_its_end() {
    let (mut lines, text) = (Lines::default(), "a\né\nb".as_bytes());
    assert_eq!([&text[..3], &text[3..4], &text[4..]].map(|part| lines.complete(part)), ["a\n", "", "é\n"]);
    assert_eq!((lines.rest(), lines.rest()), (Some("b".into()), None));
}
