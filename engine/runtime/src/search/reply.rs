//! Turns a reply's bytes into text that is safe to send: whole characters, and no part of a stop string.

#[derive(Clone)]
pub struct Reply {
    stops: Vec<String>,
    /// The start of a character whose end has not come yet.
    partial: Vec<u8>,
    /// Text that may yet turn out to start a stop string.
    held: String,
    /// The stop string that ended the reply.
    pub stopped: Option<String>,
}

impl Reply {
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops, partial: Vec::new(), held: String::new(), stopped: None }
    }

    /// Takes a token's bytes and returns what may be sent now.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.partial.extend(bytes);
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if unfinished { tail.len() } else { 0 };
        self.held.push_str(&String::from_utf8_lossy(&self.partial[..whole]));
        self.partial.drain(..whole);

        if let Some((start, stop)) =
            self.stops.iter().filter_map(|stop| Some((self.held.find(stop)?, stop))).min()
        {
            self.stopped = Some(stop.clone());
            self.partial.clear();
            self.held.truncate(start);
            return std::mem::take(&mut self.held);
        }
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let doubt = starts.find(|start| self.stops.iter().any(|stop| stop.starts_with(&self.held[*start..])));
        self.held.drain(..doubt.unwrap_or(self.held.len())).collect()
    }

    /// What was held back when the reply ended. A cut character becomes U+FFFD, as in `tokenizers`.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held) + &String::from_utf8_lossy(&std::mem::take(&mut self.partial))
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn chunks(stops: &[&str], tokens: &[&[u8]]) -> Vec<String> {
        let mut reply = Reply::new(stops.iter().map(|stop| stop.to_string()).collect());
        let mut chunks: Vec<String> =
            tokens.iter().map_while(|token| reply.stopped.is_none().then(|| reply.push(token))).collect();
        chunks.push(reply.finish());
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

    #[test]
    fn the_chunks_add_up_however_the_bytes_are_cut() {
        let mut rng = StdRng::seed_from_u64(3);
        for _ in 0..2000 {
            let bytes: Vec<u8> = (0..16).map(|_| b"ab\xc3\xa9\xf0\x9f"[rng.random_range(0..6)]).collect();
            let whole = String::from_utf8_lossy(&bytes);
            let tokens: Vec<&[u8]> = bytes.chunks(rng.random_range(1..4)).collect();
            assert_eq!(chunks(&["aab"], &tokens).concat(), whole.split("aab").next().unwrap());
        }
    }
}
