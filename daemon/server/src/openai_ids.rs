//! Turns OpenAI's token ids back into text. LangChain sends them in place of the texts to embed.

use enginery_base::http::Rejection;

/// The ids may stand for as much text as a body can hold. This needs a limit, as one id can stand for over a hundred bytes.
const MAX_BYTES: usize = 4 << 20;

/// The ids are those of `cl100k_base`, which all of OpenAI's embedding models use. `tiktoken_rs` has that vocabulary
/// built in.
pub fn decode(inputs: &[Vec<u32>]) -> Result<Vec<String>, Rejection> {
    let vocabulary = tiktoken_rs::cl100k_base_singleton();
    let mut texts = Vec::new();
    let mut total_bytes = 0;
    for (index, ids) in inputs.iter().enumerate() {
        let mut bytes = Vec::new();
        // The ids are decoded in parts, so that the limit applies before much text is allocated.
        for part in ids.chunks(1024) {
            let decoded = vocabulary.decode_bytes(part).map_err(|unknown| {
                let message = format!(
                    "`input[{index}]` has the id {}, which OpenAI's cl100k_base lacks: send text, or that tokenizer's ids",
                    unknown.token
                );
                Rejection::invalid(message).param("input").hint("the spec says `serve.token_ids: openai`")
            })?;
            total_bytes += decoded.len();
            if total_bytes > MAX_BYTES {
                let message = "the ids in `input` stand for more text than the limit of 4 MiB";
                return Err(Rejection::invalid(message).param("input").hint("send fewer in one request"));
            }
            bytes.extend(decoded);
        }
        // A client that cuts a long text by tokens may cut a character in two.
        texts.push(String::from_utf8_lossy(&bytes).into_owned());
    }
    Ok(texts)
}
