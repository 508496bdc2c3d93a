//! Marks that show where a chat template puts its input.

use std::hash::{BuildHasher, RandomState};

const RANDOM_DIGITS: u32 = 11;

/// A string that no client can guess. It is made of digits, since they pass unchanged through whatever a
/// template does to a text: trimming, `tojson`, or a change of case.
pub struct Nonce(String);

impl Nonce {
    pub fn random() -> Self {
        let random = RandomState::new().hash_one(());
        // Only the first digit is a 9, so digits beside the nonce cannot make it seem to start elsewhere.
        let digits = (0..RANDOM_DIGITS).map(|place| char::from(b'0' + (random / 9u64.pow(place) % 9) as u8));
        Self(['9'].into_iter().chain(digits).collect())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}
