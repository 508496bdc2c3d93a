//! Reasoning in the fields that clients send back without reading them: Anthropic's `signature` and OpenAI's
//! `encrypted_content`. It is only encoded, as the same client may ask for it in plain text.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;

/// This tells our values from those of a history that was made with another provider.
const MARK: &str = "enginery:";

pub fn pack(reasoning: &str) -> String {
    STANDARD.encode(format!("{MARK}{reasoning}"))
}

pub fn unpack(packed: &str) -> Option<String> {
    let text = String::from_utf8(STANDARD.decode(packed).ok()?).ok()?;
    text.strip_prefix(MARK).map(String::from)
}
