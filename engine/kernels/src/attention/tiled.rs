//! Attention for many queries of one KV head, as in a prompt. Its time goes into arithmetic.
//!
//! A lane holds one query, so both products are sums of a broadcast number times a vector, and the softmax never works
//! across lanes. Keys and values become floats once for all queries.

use std::ops::Range;

use super::cache::CacheType;
use super::mask::{Cells, Visibility};
use super::softmax::{normalizer, power_of_two, rescaling};
use super::{Attention, Strided};
use crate::isa::{Isa, prefetch_far};
use crate::threads::with_scratch;

/// This many cells are converted at a time. Their keys, a tile's queries and their scores fit into the first cache.
const CHUNK: usize = 48;

/// The queries that are computed together: those of `VECTORS` vectors. Its arrays have such a row for each entry.
struct QueryTile<I: Isa, const VECTORS: usize> {
    /// The token and the head of each query.
    members: Vec<(usize, usize)>,
    seen: Cells,
    unbiased: Cells,
    queries: *mut [I::Float; VECTORS],
    totals: *mut [I::Float; VECTORS],
    largest: [I::Float; VECTORS],
    sums: [I::Float; VECTORS],
}

/// Keys and values as floats, a cell in each row, and room for the scores of one tile.
struct Chunk<'a> {
    cells: &'a [usize],
    keys: *const f32,
    values: *const f32,
    scores: *mut u8,
}

pub unsafe fn attend<I: Isa, C: CacheType>(
    attention: &Attention,
    visibility: &Visibility,
    tokens: Range<usize>,
    kv_head: usize,
) {
    // The widths are multiples of 16, and so of each number of rows here.
    match (tokens.len() * attention.group_size()).div_ceil(I::LANES) {
        1 => attend_in_tiles::<I, C, 1, 8>(attention, visibility, tokens, kv_head),
        _ if !I::HAS_MANY_REGISTERS => attend_in_tiles::<I, C, 2, 4>(attention, visibility, tokens, kv_head),
        2 => attend_in_tiles::<I, C, 2, 8>(attention, visibility, tokens, kv_head),
        _ => attend_in_tiles::<I, C, 4, 4>(attention, visibility, tokens, kv_head),
    }
}

/// The registers hold `ROWS` times `VECTORS` sums.
unsafe fn attend_in_tiles<I: Isa, C: CacheType, const VECTORS: usize, const ROWS: usize>(
    attention: &Attention,
    visibility: &Visibility,
    tokens: Range<usize>,
    kv_head: usize,
) {
    let Attention { key_width, value_width, .. } = *attention;
    let heads = kv_head * attention.group_size()..(kv_head + 1) * attention.group_size();
    let members: Vec<(usize, usize)> =
        tokens.clone().flat_map(|token| heads.clone().map(move |head| (token, head))).collect();
    let cells = visibility.seen_by_any(tokens).to_list();
    let tile_size = VECTORS * I::LANES;
    let state_floats = members.len().next_multiple_of(tile_size) * (key_width + value_width);
    let sizes = [state_floats, CHUNK * key_width, CHUNK * value_width, CHUNK * tile_size];
    with_scratch(sizes.map(|floats| floats * size_of::<f32>()), |[states, keys, values, scores]| {
        let mut tiles = Vec::new();
        for (index, members) in members.chunks(tile_size).enumerate() {
            let state = states.cast::<[I::Float; VECTORS]>().add(index * (key_width + value_width));
            tiles.push(QueryTile::<I, VECTORS>::new(attention, visibility, members, state));
        }
        for first in (0..cells.len()).step_by(CHUNK) {
            convert::<I, C>(attention.keys, key_width, kv_head, &cells[first..], keys.cast());
            convert::<I, C>(attention.values, value_width, kv_head, &cells[first..], values.cast());
            let cells = &cells[first..cells.len().min(first + CHUNK)];
            for tile in &mut tiles {
                // Under a causal mask, a tile sees nothing from some cell on.
                if let Some(last) = cells.iter().rposition(|cell| tile.seen.contains(*cell)) {
                    let chunk =
                        Chunk { cells: &cells[..=last], keys: keys.cast(), values: values.cast(), scores };
                    tile.add_chunk::<ROWS>(attention, &chunk);
                }
            }
        }
        for tile in &tiles {
            tile.finish(attention);
        }
    });
}

/// Converts one head of a chunk's cells into floats. `cells` go on past the chunk, and the next are asked for.
unsafe fn convert<I: Isa, C: CacheType>(
    source: Strided,
    width: usize,
    head: usize,
    cells: &[usize],
    floats: *mut f32,
) {
    I::compiled(
        #[inline(always)]
        || {
            for index in 0..cells.len().min(CHUNK) {
                if let Some(ahead) = cells.get(index + CHUNK) {
                    for offset in (0..C::bytes(width)).step_by(64) {
                        prefetch_far(source.at(*ahead, head).wrapping_add(offset));
                    }
                }
                let row = source.at(cells[index], head);
                for column in (0..width).step_by(I::LANES) {
                    I::store(floats.add(index * width + column), C::load::<I>(row, column));
                }
            }
        },
    )
}

/// Adds to each row of `sums` the vectors times that row's numbers. The numbers' strides are for a row and a vector.
#[inline(always)]
unsafe fn multiply<I: Isa, const VECTORS: usize, const ROWS: usize>(
    sums: &mut [[I::Float; VECTORS]; ROWS],
    numbers: *const f32,
    (row_stride, step_stride): (usize, usize),
    vectors: *const [I::Float; VECTORS],
    steps: usize,
) {
    for step in 0..steps {
        let factors = *vectors.add(step);
        for row in 0..ROWS {
            let number = I::splat(*numbers.add(row * row_stride + step * step_stride));
            for vector in 0..VECTORS {
                sums[row][vector] = I::mul_add(number, factors[vector], sums[row][vector]);
            }
        }
    }
}

impl<I: Isa, const VECTORS: usize> QueryTile<I, VECTORS> {
    const SIZE: usize = VECTORS * I::LANES;

    /// `state` has room for the queries and the totals.
    unsafe fn new(
        attention: &Attention,
        visibility: &Visibility,
        members: &[(usize, usize)],
        state: *mut [I::Float; VECTORS],
    ) -> Self {
        let tokens = members[0].0..members[members.len() - 1].0 + 1;
        state.write_bytes(0, attention.key_width + attention.value_width);
        let mut tile = Self {
            members: members.into(),
            seen: visibility.seen_by_any(tokens.clone()),
            unbiased: visibility.unbiased_for_all(tokens),
            queries: state,
            totals: state.add(attention.key_width),
            largest: std::mem::zeroed(),
            sums: std::mem::zeroed(),
        };
        let factor = attention.query_factor();
        for (lane, (token, head)) in members.iter().enumerate() {
            let query = attention.queries.at(*token, *head).cast::<f32>();
            for column in 0..attention.key_width {
                *tile.queries.cast::<f32>().add(column * Self::SIZE + lane) = factor * *query.add(column);
            }
            let (largest, sum) = attention.start_of_softmax(*head);
            *tile.largest.as_mut_ptr().cast::<f32>().add(lane) = largest;
            *tile.sums.as_mut_ptr().cast::<f32>().add(lane) = sum;
        }
        tile
    }

    unsafe fn add_chunk<const ROWS: usize>(&mut self, attention: &Attention, chunk: &Chunk) {
        let Attention { key_width, value_width, .. } = *attention;
        let scores = chunk.scores.cast::<[I::Float; VECTORS]>();
        I::compiled(
            #[inline(always)]
            || {
                // The last rows may be past the chunk's cells. Their scores are never read.
                for first in (0..chunk.cells.len()).step_by(ROWS) {
                    let mut sums = [[I::splat(0.0); VECTORS]; ROWS];
                    let keys = chunk.keys.add(first * key_width);
                    multiply::<I, VECTORS, ROWS>(&mut sums, keys, (key_width, 1), self.queries, key_width);
                    scores.add(first).cast::<[[I::Float; VECTORS]; ROWS]>().write(sums);
                }
                self.apply_cap_and_mask(attention, chunk.cells, scores);
                let factors = self.weigh(scores, chunk.cells.len());
                for first in (0..value_width).step_by(ROWS) {
                    let place = self.totals.add(first).cast::<[[I::Float; VECTORS]; ROWS]>();
                    let mut totals = *place;
                    for row in 0..ROWS {
                        for vector in 0..VECTORS {
                            totals[row][vector] = I::mul(totals[row][vector], factors[vector]);
                        }
                    }
                    let values = chunk.values.add(first);
                    multiply::<I, VECTORS, ROWS>(
                        &mut totals,
                        values,
                        (1, value_width),
                        scores,
                        chunk.cells.len(),
                    );
                    place.write(totals);
                }
            },
        )
    }

    #[inline(always)]
    unsafe fn apply_cap_and_mask(
        &self,
        attention: &Attention,
        cells: &[usize],
        scores: *mut [I::Float; VECTORS],
    ) {
        for (index, cell) in cells.iter().enumerate() {
            let row = scores.add(index);
            if attention.soft_cap != 0.0 {
                for vector in 0..VECTORS {
                    (*row)[vector] = attention.capped::<I>((*row)[vector]);
                }
            }
            if !self.unbiased.contains(*cell) {
                for (lane, (token, _)) in self.members.iter().enumerate() {
                    *row.cast::<f32>().add(lane) += attention.bias(*token, *cell);
                }
            }
        }
    }

    /// Turns the scores into weights, and returns the factors by which the totals so far must shrink.
    #[inline(always)]
    unsafe fn weigh(&mut self, scores: *mut [I::Float; VECTORS], count: usize) -> [I::Float; VECTORS] {
        let mut largest = self.largest;
        for index in 0..count {
            for vector in 0..VECTORS {
                largest[vector] = I::max((*scores.add(index))[vector], largest[vector]);
            }
        }
        let mut factors = largest;
        let mut sums = self.sums;
        for vector in 0..VECTORS {
            factors[vector] = rescaling::<I>(self.largest[vector], largest[vector]);
            sums[vector] = I::mul(sums[vector], factors[vector]);
        }
        for index in 0..count {
            let row = &mut *scores.add(index);
            for vector in 0..VECTORS {
                row[vector] = power_of_two::<I>(I::sub(row[vector], largest[vector]));
                sums[vector] = I::add(sums[vector], row[vector]);
            }
        }
        self.largest = largest;
        self.sums = sums;
        factors
    }

    unsafe fn finish(&self, attention: &Attention) {
        for (lane, (token, head)) in self.members.iter().enumerate() {
            let factor = normalizer(*self.sums.as_ptr().cast::<f32>().add(lane));
            let output = attention.output_of(*token, *head);
            for column in 0..attention.value_width {
                *output.add(column) = factor * *self.totals.cast::<f32>().add(column * Self::SIZE + lane);
            }
        }
    }
}
