//! Rearranges and packs the codes of quantized weights.

pub fn transpose<T: Copy>(values: &[T], columns: usize) -> Vec<T> {
    // Taking a few columns at a time reads each cache line once.
    const BAND: usize = 32;
    let rows = values.len() / columns;
    let mut out = values.to_vec();
    for (index, band) in out.chunks_mut(BAND * rows).enumerate() {
        for (row, row_values) in values.chunks(columns).enumerate() {
            for (to, from) in band[row..].iter_mut().step_by(rows).zip(&row_values[BAND * index..]) {
                *to = *from;
            }
        }
    }
    out
}

/// Turns codes that have their zero in the middle into two's complement.
pub fn to_signed(codes: &[u8], bits: usize) -> Vec<u8> {
    codes.iter().map(|code| code ^ (1 << (bits - 1))).collect()
}

/// Packs the codes into 32-bit words, starting at the low bits.
pub fn pack_words(codes: &[u8], bits: usize) -> Vec<u32> {
    let word = |fields: &[u8]| fields.iter().rev().fold(0, |word, field| word << bits | u32::from(*field));
    codes.chunks(32 / bits).map(word).collect()
}

pub fn words_to_bytes(words: Vec<u32>) -> Vec<u8> {
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}

#[test]
fn codes_fill_a_word_from_its_low_bits() {
    assert_eq!(pack_words(&[1, 2, 3, 4, 5, 6, 7, 8], 4), [0x8765_4321]);
}
