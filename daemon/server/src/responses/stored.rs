//! The stored responses. They are kept in memory only, and the oldest go first.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub const KEEP_FOR: Duration = Duration::from_secs(60 * 60);
const MAX_BYTES: usize = 128 << 20;
/// What a response or an item takes besides its text.
const ENTRY_BYTES: usize = 64;

/// All texts are JSON.
pub struct StoredResponse {
    /// The items of the request, with those of all earlier responses in its chain.
    pub input: Vec<String>,
    pub output: Vec<String>,
    pub response: String,
}

impl StoredResponse {
    fn bytes(&self) -> usize {
        let texts = self.input.iter().chain(&self.output).chain([&self.response]);
        texts.map(|text| text.len() + ENTRY_BYTES).sum()
    }
}

#[derive(Default)]
pub struct StoredResponses {
    by_id: HashMap<String, (Instant, Arc<StoredResponse>)>,
    /// The ids with their times of storing, and the bytes that each takes.
    by_age: BTreeMap<(Instant, String), usize>,
    bytes: usize,
}

impl StoredResponses {
    pub fn insert(&mut self, id: String, response: StoredResponse, now: Instant) {
        self.bytes += response.bytes();
        self.by_age.insert((now, id.clone()), response.bytes());
        self.by_id.insert(id, (now, Arc::new(response)));
        self.evict(now);
    }

    pub fn get(&mut self, id: &str, now: Instant) -> Option<Arc<StoredResponse>> {
        self.evict(now);
        self.by_id.get(id).map(|(_, response)| response.clone())
    }

    pub fn remove(&mut self, id: &str) {
        if let Some((id, (stored_at, _))) = self.by_id.remove_entry(id) {
            self.bytes -= self.by_age.remove(&(stored_at, id)).unwrap_or(0);
        }
    }

    fn evict(&mut self, now: Instant) {
        while let Some((stored_at, id)) = self.by_age.keys().next().cloned() {
            if self.bytes <= MAX_BYTES && now < stored_at + KEEP_FOR {
                break;
            }
            self.remove(&id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_size(bytes: usize) -> StoredResponse {
        StoredResponse { input: vec![" ".repeat(bytes)], output: Vec::new(), response: String::new() }
    }

    #[test]
    fn a_response_goes_when_its_time_is_up_or_newer_ones_need_the_room() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let mut stored = StoredResponses::default();
        for (second, id) in ["a", "b", "c"].into_iter().enumerate() {
            stored.insert(id.into(), of_size(MAX_BYTES * 2 / 5), after(second as u64));
        }
        let mut kept_at = |now| ["a", "b", "c"].map(|id| stored.get(id, now).is_some());
        assert_eq!(kept_at(after(3)), [false, true, true]);
        assert_eq!(kept_at(after(1) + KEEP_FOR), [false, false, true]);
        assert_eq!(kept_at(after(2) + KEEP_FOR), [false; 3]);
        assert_eq!(stored.bytes, 0);
    }
}
