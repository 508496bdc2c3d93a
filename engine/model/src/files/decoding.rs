//! Turns the bytes of a text file into a string.

use crate::error::Problem;

/// Decodes `bytes` as UTF-8, or as UTF-16 if they start with its byte order mark. The mark is dropped, and line
/// ends stay as they are. Invalid bytes are an error, since replacing them would silently change the text.
pub fn decode_text(bytes: &[u8]) -> Result<String, Problem> {
    let (text, encoding, has_invalid_bytes) = encoding_rs::UTF_8.decode(bytes);
    if has_invalid_bytes {
        return Err(Problem::new(format!("the file is not {} text", encoding.name()), "save it as UTF-8"));
    }
    Ok(text.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_selects_the_encoding_and_is_dropped() {
        for bytes in [&b"h\xc3\xa9"[..], b"\xef\xbb\xbfh\xc3\xa9", b"\xff\xfeh\0\xe9\0", b"\xfe\xff\0h\0\xe9"]
        {
            assert_eq!(decode_text(bytes).unwrap(), "hé");
        }
    }

    #[test]
    fn invalid_bytes_are_an_error_that_names_the_encoding() {
        assert_eq!(decode_text(b"h\xe9").unwrap_err().message, "the file is not UTF-8 text");
        assert_eq!(decode_text(b"\xff\xfeh\0\xe9").unwrap_err().message, "the file is not UTF-16LE text");
    }
}
