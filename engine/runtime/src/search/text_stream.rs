//! Turns a reply's bytes into text that is safe to send: whole characters, and no part of a stop string.

use enginery_model::text::reply::AnswerFinder;

#[derive(Clone)]
pub struct TextStream {
    stops: Vec<String>,
    /// These stop the reply only once its answer has begun.
    answer_stops: Vec<String>,
    /// It is `None` once the answer has begun.
    finder: Option<AnswerFinder>,
    /// Where in `withheld` the answer begins, or may turn out to.
    answer_start: usize,
    /// The start of a character whose end has not come yet.
    undecoded: Vec<u8>,
    /// Text that may yet turn out to start a stop string.
    withheld: String,
    /// The stop string that ended the reply.
    pub matched_stop: Option<String>,
}

impl TextStream {
    pub fn new(stops: Vec<String>, answer_stops: Vec<String>, finder: Option<AnswerFinder>) -> Self {
        Self {
            stops,
            answer_stops,
            finder,
            answer_start: 0,
            undecoded: Vec::new(),
            withheld: String::new(),
            matched_stop: None,
        }
    }

    pub fn is_in_reasoning(&self) -> bool {
        self.finder.as_ref().is_some_and(AnswerFinder::is_in_reasoning)
    }

    /// Takes a token's bytes and returns what may be sent now.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.undecoded.extend(bytes);
        let decodable = self.undecoded.len() - unfinished_character_length(&self.undecoded);
        let text = String::from_utf8_lossy(&self.undecoded[..decodable]).into_owned();
        self.undecoded.drain(..decodable);
        self.withheld += &text;
        if let Some(finder) = &mut self.finder {
            finder.push(&text);
            self.answer_start = self.withheld.len() - finder.pending_bytes();
            if finder.has_found_answer() {
                self.finder = None;
            }
        }

        // Each stop string, with the offset from which it counts.
        let answer_stops = if self.finder.is_none() { &self.answer_stops[..] } else { &[] };
        let answer_stops = answer_stops.iter().map(|stop| (stop, self.answer_start));
        let stops = answer_stops.chain(self.stops.iter().map(|stop| (stop, 0)));
        let first_stop = stops
            .clone()
            .filter_map(|(stop, from)| Some((from + self.withheld[from..].find(stop)?, stop)))
            .min();
        if let Some((start, stop)) = first_stop {
            self.matched_stop = Some(stop.clone());
            self.undecoded.clear();
            self.withheld.truncate(start);
            return std::mem::take(&mut self.withheld);
        }
        let may_start_stop = |start: &usize| {
            stops.clone().any(|(stop, from)| *start >= from && stop.starts_with(&self.withheld[*start..]))
        };
        let mut character_starts = self.withheld.char_indices().map(|(start, _)| start);
        let mut safe_length = character_starts.find(may_start_stop).unwrap_or(self.withheld.len());
        if self.finder.is_some() {
            safe_length = safe_length.min(self.answer_start);
        }
        self.answer_start = self.answer_start.saturating_sub(safe_length);
        self.withheld.drain(..safe_length).collect()
    }

    /// Returns what was held back, at the end of the reply. A cut character becomes U+FFFD, as in `tokenizers`.
    pub fn flush(&mut self) -> String {
        let undecoded = std::mem::take(&mut self.undecoded);
        std::mem::take(&mut self.withheld) + &String::from_utf8_lossy(&undecoded)
    }
}

/// How many of the last bytes start a character that further bytes could complete.
fn unfinished_character_length(bytes: &[u8]) -> usize {
    let Some(last_chunk) = bytes.utf8_chunks().last() else { return 0 };
    let tail = last_chunk.invalid();
    let is_unfinished = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    if is_unfinished { tail.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The texts that are sent for these tokens, without the empty ones.
    fn chunks(stops: &[&str], tokens: &[&[u8]]) -> Vec<String> {
        let mut stream =
            TextStream::new(Vec::new(), stops.iter().map(|stop| stop.to_string()).collect(), None);
        let mut chunks = Vec::new();
        for token in tokens {
            chunks.push(stream.push(token));
            if stream.matched_stop.is_some() {
                break;
            }
        }
        chunks.push(stream.flush());
        chunks.retain(|chunk| !chunk.is_empty());
        chunks
    }

    #[test]
    fn no_part_of_a_stop_string_is_sent() {
        assert_eq!(chunks(&["END"], &[b"a", b"E", b"N", b"D", b"b"]), ["a"]);
        assert_eq!(chunks(&["END"], &[b"a", b"E", b"N"]), ["a", "EN"]);
        assert_eq!(chunks(&["END"], &[b"E", b"E", b"N", b"D"]), ["E"]);
        assert_eq!(chunks(&["\n"], &[b"?\n", b"b"]), ["?"]);
    }

    #[test]
    fn a_character_arrives_whole() {
        assert_eq!(chunks(&[], &[b"\xf0", b"\x9f", b"\x99", b"\x82"]), ["🙂"]);
        assert_eq!(chunks(&[], &[b"a\xf0", b"\x9f"]), ["a", "\u{fffd}"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(3),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_chunks_add_up_however_the_bytes_are_cut(
            bytes in prop::collection::vec(prop::sample::select(b"ab\xc3\xa9\xf0\x9f".to_vec()), 16),
            token_length in 1..4usize,
        ) {
            let text = String::from_utf8_lossy(&bytes);
            let tokens: Vec<&[u8]> = bytes.chunks(token_length).collect();
            prop_assert_eq!(chunks(&["aab"], &tokens).concat(), text.split("aab").next().unwrap());
        }
    }
}
