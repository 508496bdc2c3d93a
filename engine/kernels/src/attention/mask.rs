//! Which cells of the KV cache each token sees.
//!
//! The sequences of a batch share one cache, so a token may see only a small and scattered part of it. The kernels
//! therefore go through lists of cells, and read no other.

use std::arch::x86_64::*;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::Attention;
use super::cache::f16_to_f32;

const MINUS_INFINITY: u16 = 0xfc00;

/// A set of cells, with a bit for each.
#[derive(Clone)]
pub struct Cells(Vec<u32>);

impl Cells {
    #[inline(always)]
    pub fn contains(&self, cell: usize) -> bool {
        self.0[cell / 32] >> (cell % 32) & 1 == 1
    }

    pub fn to_list(&self) -> Vec<usize> {
        let mut list = Vec::with_capacity(self.0.iter().map(|bits| bits.count_ones() as usize).sum());
        for (index, mut bits) in self.0.iter().copied().enumerate() {
            while bits != 0 {
                list.push(32 * index + bits.trailing_zeros() as usize);
                bits &= bits - 1;
            }
        }
        list
    }
}

pub struct Visibility {
    words_per_token: usize,
    /// For each token, the cells that it sees.
    visible: Vec<u32>,
    /// For each token, the cells for which the mask adds nothing to a score.
    unbiased: Vec<u32>,
}

/// The bits of those among 32 values that equal `wanted`.
#[inline(always)]
unsafe fn equal_bits(values: *const u16, wanted: u16) -> u32 {
    let wanted = _mm256_set1_epi16(wanted.cast_signed());
    let low = _mm256_cmpeq_epi16(_mm256_loadu_si256(values.cast()), wanted);
    let high = _mm256_cmpeq_epi16(_mm256_loadu_si256(values.add(16).cast()), wanted);
    // Packing interleaves the halves of its two arguments, which the permutation undoes.
    _mm256_movemask_epi8(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi16(low, high)))
        .cast_unsigned()
}

impl Visibility {
    #[target_feature(enable = "avx2")]
    pub unsafe fn new(attention: &Attention) -> Self {
        let words_per_token = attention.cells.div_ceil(32);
        let mut visible = Vec::with_capacity(attention.tokens * words_per_token);
        let mut unbiased = Vec::with_capacity(attention.tokens * words_per_token);
        for token in 0..attention.tokens {
            for first in (0..attention.cells).step_by(32) {
                let count = 32.min(attention.cells - first);
                let mut padded = [MINUS_INFINITY; 32];
                let values = match attention.mask_row(token) {
                    Some(row) if count == 32 => row.add(first),
                    Some(row) => {
                        padded.as_mut_ptr().copy_from_nonoverlapping(row.add(first), count);
                        padded.as_ptr()
                    }
                    None => {
                        padded[..count].fill(0);
                        padded.as_ptr()
                    }
                };
                visible.push(!equal_bits(values, MINUS_INFINITY));
                unbiased.push(equal_bits(values, 0));
            }
        }
        Self { words_per_token, visible, unbiased }
    }

    fn rows<'a>(&self, bits: &'a [u32], tokens: Range<usize>) -> impl Iterator<Item = &'a [u32]> {
        bits[tokens.start * self.words_per_token..tokens.end * self.words_per_token]
            .chunks(self.words_per_token)
    }

    fn combine(
        &self,
        bits: &[u32],
        tokens: Range<usize>,
        start: u32,
        with: impl Fn(u32, u32) -> u32,
    ) -> Cells {
        let mut combined = vec![start; self.words_per_token];
        for row in self.rows(bits, tokens) {
            for (combined, word) in combined.iter_mut().zip(row) {
                *combined = with(*combined, *word);
            }
        }
        Cells(combined)
    }

    pub fn seen_by_any(&self, tokens: Range<usize>) -> Cells {
        self.combine(&self.visible, tokens, 0, |a, b| a | b)
    }

    /// The cells for which none of the tokens needs the mask.
    pub fn unbiased_for_all(&self, tokens: Range<usize>) -> Cells {
        self.combine(&self.unbiased, tokens, u32::MAX, |a, b| a & b)
    }

    /// Splits the tokens into runs that are worth computing together, because each sees mostly what the one before does.
    #[target_feature(enable = "avx2,popcnt")]
    pub unsafe fn runs(&self, token_count: usize) -> Vec<Range<usize>> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        let mut previous: &[u32] = &[];
        for (token, row) in self.rows(&self.visible, 0..token_count).enumerate() {
            let both: u32 = row.iter().zip(previous).map(|(a, b)| (a & b).count_ones()).sum();
            let either: u32 = row.iter().zip(previous).map(|(a, b)| (a | b).count_ones()).sum();
            match runs.last_mut() {
                Some(run) if 2 * both >= either => run.end += 1,
                _ => runs.push(token..token + 1),
            }
            previous = row;
        }
        runs
    }
}

impl Attention {
    #[inline(always)]
    unsafe fn mask_row(&self, token: usize) -> Option<*const u16> {
        self.mask.map(|mask| mask.at(token, 0).cast())
    }

    /// What the mask adds to a score.
    #[inline(always)]
    pub(super) unsafe fn bias(&self, token: usize, cell: usize) -> f32 {
        match self.mask_row(token) {
            Some(row) => f16_to_f32(*row.add(cell)) * LOG2_E,
            None => 0.0,
        }
    }
}
