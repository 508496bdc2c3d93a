//! Attention for a few queries of each KV head, as in decoding. Its time goes into reading the cache.
//!
//! A cell has all its heads side by side, so the loops go through the heads within each few cells, and read memory in
//! order. A vector holds a part of one head's width.

use std::arch::x86_64::{_mm_cvtss_f32, _mm_storeu_ps};
use std::ops::Range;

use super::Attention;
use super::cache::CacheType;
use super::softmax::{normalizer, power_of_two, rescaling};
use crate::isa::{Isa, prefetch};
use crate::threads::with_scratch;

/// The softmax is updated once for this many cells.
const CHUNK: usize = 64;
/// The inner loops take this many cells at once.
const GROUP: usize = 4;

/// The state of one token's heads. Each pointer has an entry, or a row of them, for each head.
#[derive(Clone, Copy)]
struct Heads {
    queries: *mut f32,
    totals: *mut f32,
    /// The largest score so far, and the sum of the weights.
    softmax: *mut (f32, f32),
}

struct Pass<'a> {
    attention: &'a Attention,
    heads: Range<usize>,
    /// The scores of a chunk for each head, which then become its weights.
    scores: *mut f32,
}

pub unsafe fn attend<I: Isa, C: CacheType>(
    attention: &Attention,
    tokens: Range<usize>,
    heads: Range<usize>,
    cells: &[usize],
) {
    let Attention { key_width, value_width, .. } = *attention;
    let count = tokens.len() * heads.len();
    let sizes = [count * key_width, count * value_width, count * 2, heads.len() * CHUNK];
    with_scratch(sizes.map(|floats| floats * size_of::<f32>()), |[queries, totals, softmax, scores]| {
        let pass = Pass { attention, heads: heads.clone(), scores: scores.cast() };
        let state_of = |token: usize| {
            let first = (token - tokens.start) * heads.len();
            Heads {
                queries: queries.cast::<f32>().add(first * key_width),
                totals: totals.cast::<f32>().add(first * value_width),
                softmax: softmax.cast::<(f32, f32)>().add(first),
            }
        };
        I::compiled(
            #[inline(always)]
            || {
                for token in tokens.clone() {
                    pass.start(token, state_of(token));
                }
                for first in (0..cells.len()).step_by(CHUNK) {
                    // The later tokens find the chunk in the processor's cache.
                    for token in tokens.clone() {
                        pass.score::<I, C>(state_of(token), &cells[first..]);
                        pass.weigh::<I>(token, state_of(token), &cells[first..]);
                        pass.add_values::<I, C>(state_of(token), &cells[first..]);
                    }
                }
                for token in tokens.clone() {
                    pass.finish(token, state_of(token));
                }
            },
        )
    });
}

/// Four cells from `first` on. Past the end of the list, its last cell stands in.
#[inline(always)]
fn group_at(cells: &[usize], first: usize) -> [usize; GROUP] {
    let mut group = [0; GROUP];
    for index in 0..GROUP {
        group[index] = cells[(first + index).min(cells.len() - 1)];
    }
    group
}

/// In these methods, `cells` start with the current chunk and go on past it.
impl Pass<'_> {
    #[inline(always)]
    unsafe fn start(&self, token: usize, state: Heads) {
        let Attention { key_width, value_width, .. } = *self.attention;
        let factor = self.attention.query_factor();
        for (index, head) in self.heads.clone().enumerate() {
            let query = self.attention.queries.at(token, head).cast::<f32>();
            for column in 0..key_width {
                *state.queries.add(index * key_width + column) = factor * *query.add(column);
            }
            *state.softmax.add(index) = self.attention.start_of_softmax(head);
        }
        state.totals.write_bytes(0, self.heads.len() * value_width);
    }

    #[inline(always)]
    unsafe fn score<I: Isa, C: CacheType>(&self, state: Heads, cells: &[usize]) {
        let Attention { keys, values, key_width, value_width, .. } = *self.attention;
        let count = cells.len().min(CHUNK);
        for first in (0..count).step_by(GROUP) {
            let group = group_at(cells, first);
            // After the chunk's last keys, its first values are read.
            let (ahead, source, width) = if first + GROUP < count {
                (group_at(cells, first + GROUP), keys, key_width)
            } else {
                (group_at(cells, 0), values, value_width)
            };
            let mut kv_heads = self.attention.kv_heads_of(self.heads.start);
            for index in 0..self.heads.len() {
                let kv_head = kv_heads.next_head();
                let mut rows = [keys.start; GROUP];
                for lane in 0..GROUP {
                    rows[lane] = keys.at(group[lane], kv_head);
                    prefetch_row::<C>(source.at(ahead[lane], kv_head), width);
                }
                let mut sums = [I::splat(0.0); GROUP];
                for column in (0..key_width).step_by(I::LANES) {
                    let query = I::load(state.queries.add(index * key_width + column));
                    for lane in 0..GROUP {
                        sums[lane] = I::mul_add(C::load::<I>(rows[lane], column), query, sums[lane]);
                    }
                }
                _mm_storeu_ps(self.scores.add(index * CHUNK + first), I::sum_each(sums));
            }
        }
    }

    /// Turns the scores into weights, and shrinks the totals so far if the largest score has risen.
    #[inline(always)]
    unsafe fn weigh<I: Isa>(&self, token: usize, state: Heads, cells: &[usize]) {
        let value_width = self.attention.value_width;
        let count = cells.len().min(CHUNK);
        let padded_count = count.next_multiple_of(I::LANES);
        let mut biases = [f32::NEG_INFINITY; CHUNK];
        for index in 0..count {
            biases[index] = self.attention.bias(token, cells[index]);
        }
        for index in 0..self.heads.len() {
            let scores = self.scores.add(index * CHUNK);
            scores.add(count).write_bytes(0, padded_count - count);
            let (old_largest, old_sum) = *state.softmax.add(index);
            let mut largest = I::splat(old_largest);
            for first in (0..padded_count).step_by(I::LANES) {
                let mut score = I::load(scores.add(first));
                if self.attention.soft_cap != 0.0 {
                    score = self.attention.capped::<I>(score);
                }
                score = I::add(score, I::load(biases.as_ptr().add(first)));
                largest = I::max(score, largest);
                I::store(scores.add(first), score);
            }
            let largest = I::largest_lane(largest);
            let zero = I::splat(0.0);
            let mut sum = zero;
            for first in (0..padded_count).step_by(I::LANES) {
                let weights = power_of_two::<I>(I::sub(I::load(scores.add(first)), I::splat(largest)));
                sum = I::add(sum, weights);
                I::store(scores.add(first), weights);
            }
            let mut kept_sum = old_sum;
            if largest > old_largest {
                let factor = rescaling::<I>(I::splat(old_largest), I::splat(largest));
                kept_sum *= I::largest_lane(factor);
                for column in (0..value_width).step_by(I::LANES) {
                    let total = state.totals.add(index * value_width + column);
                    I::store(total, I::mul(I::load(total), factor));
                }
            }
            *state.softmax.add(index) =
                (largest, kept_sum + _mm_cvtss_f32(I::sum_each([sum, zero, zero, zero])));
        }
    }

    #[inline(always)]
    unsafe fn add_values<I: Isa, C: CacheType>(&self, state: Heads, cells: &[usize]) {
        let Attention { keys, values, key_width, value_width, .. } = *self.attention;
        let count = cells.len().min(CHUNK);
        for first in (0..count).step_by(GROUP) {
            let group = group_at(cells, first);
            let ahead = group_at(cells, first + GROUP);
            // After the chunk's last values, the next chunk's keys are read.
            let (source, width) =
                if first + GROUP < count { (values, value_width) } else { (keys, key_width) };
            let mut kv_heads = self.attention.kv_heads_of(self.heads.start);
            for index in 0..self.heads.len() {
                let kv_head = kv_heads.next_head();
                let mut rows = [values.start; GROUP];
                let mut weights = [I::splat(0.0); GROUP];
                for lane in 0..GROUP {
                    rows[lane] = values.at(group[lane], kv_head);
                    weights[lane] = I::splat(*self.scores.add(index * CHUNK + first + lane));
                    prefetch_row::<C>(source.at(ahead[lane], kv_head), width);
                }
                for column in (0..value_width).step_by(I::LANES) {
                    let place = state.totals.add(index * value_width + column);
                    let mut total = I::load(place);
                    for lane in 0..GROUP {
                        total = I::mul_add(C::load::<I>(rows[lane], column), weights[lane], total);
                    }
                    I::store(place, total);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn finish(&self, token: usize, state: Heads) {
        let value_width = self.attention.value_width;
        for (index, head) in self.heads.clone().enumerate() {
            let (_, sum) = *state.softmax.add(index);
            let factor = normalizer(sum);
            let output = self.attention.output_of(token, head);
            for column in 0..value_width {
                *output.add(column) = factor * *state.totals.add(index * value_width + column);
            }
        }
    }
}

#[inline(always)]
fn prefetch_row<C: CacheType>(row: *const u8, width: usize) {
    for offset in (0..C::bytes(width)).step_by(64) {
        prefetch(row.wrapping_add(offset));
    }
}

/// Gives the KV head of each query head in turn, without a division.
struct KvHeads {
    kv_head: usize,
    position: usize,
    group_size: usize,
}

impl KvHeads {
    #[inline(always)]
    fn next_head(&mut self) -> usize {
        if self.position == self.group_size {
            self.position = 0;
            self.kv_head += 1;
        }
        self.position += 1;
        self.kv_head
    }
}

impl Attention {
    #[inline(always)]
    fn kv_heads_of(&self, first_head: usize) -> KvHeads {
        let group_size = self.group_size();
        KvHeads { kv_head: first_head / group_size, position: first_head % group_size, group_size }
    }
}
