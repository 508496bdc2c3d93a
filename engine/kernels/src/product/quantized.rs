//! The tile loop for all quantized types: integer dot products within a group, and floats across groups.

use std::marker::PhantomData;

use super::activations::RoundedPart;
use super::format::{Format, PART, WORDS_PER_PART, expanded_offset_offset, expanded_scale_offset};
use super::layout::{Lanes, panel_rows};
use super::panel::{PREFETCH_DISTANCE, Tile, Totals};
use crate::isa::{Isa, prefetch};

pub struct Quantized<F>(PhantomData<F>);

/// Asks for as many bytes as one part of a panel has, well ahead of that part.
#[inline(always)]
fn prefetch_part<I: Isa, F: Format>(block: *const u8, part: usize) {
    let part_bytes = F::BYTES * panel_rows::<I>() / F::PARTS;
    for line in 0..part_bytes.div_ceil(64) {
        prefetch(block.wrapping_add(PREFETCH_DISTANCE + part * part_bytes + 64 * line));
    }
}

/// Adds one group of the panel's weights, times each token's activations, to the totals.
#[inline(always)]
unsafe fn add_group<I: Isa, F: Format, const TOKENS: usize>(
    totals: &mut Totals<I, TOKENS>,
    halves: &[Lanes<I>; 2],
    part: usize,
    group: usize,
    inputs: &[*const RoundedPart; TOKENS],
) {
    let mut corrections = [0; TOKENS];
    let mut sums = [[I::splat_int(0); 2]; TOKENS];
    for token in 0..TOKENS {
        corrections[token] = if F::HAS_OFFSETS { 0 } else { (*inputs[token]).sums[group] };
        sums[token] = [I::start_dot(F::BITS, corrections[token]); 2];
    }
    let word_count = WORDS_PER_PART / F::GROUPS;
    for index in 0..word_count {
        let word = group * word_count + index;
        let codes = [F::codes(&halves[0], part, word), F::codes(&halves[1], part, word)];
        for token in 0..TOKENS {
            let activations = I::splat_int((*inputs[token]).words[word]);
            for half in 0..2 {
                sums[token][half] = I::dot(F::BITS, sums[token][half], codes[half], activations);
            }
        }
    }

    let in_block = part * F::GROUPS + group;
    let scales = [F::scale(&halves[0], in_block), F::scale(&halves[1], in_block)];
    for token in 0..TOKENS {
        let input_scale = I::splat((*inputs[token]).scale);
        for half in 0..2 {
            let sum = I::to_float(I::end_dot(F::BITS, sums[token][half], corrections[token]));
            totals[token][half] = I::mul_add(sum, I::mul(scales[half], input_scale), totals[token][half]);
        }
    }
    if F::HAS_OFFSETS {
        let offsets = [F::offset(&halves[0], in_block), F::offset(&halves[1], in_block)];
        for token in 0..TOKENS {
            let input_sum = I::from_bits(I::splat_int((*inputs[token]).sums[group]));
            for half in 0..2 {
                totals[token][half] = I::mul_add(offsets[half], input_sum, totals[token][half]);
            }
        }
    }
}

impl<F: Format> Tile for Quantized<F> {
    type Expanded = Quantized<F::Expanded>;

    #[inline(always)]
    unsafe fn multiply<I: Isa, const TOKENS: usize, const STREAMS: bool>(
        weights: *const u8,
        columns: usize,
        inputs: [*const u8; TOKENS],
    ) -> Totals<I, TOKENS> {
        let mut totals = [[I::splat(0.0); 2]; TOKENS];
        for index in 0..columns / PART {
            let block = weights.add(index / F::PARTS * F::BYTES * panel_rows::<I>());
            let part = index % F::PARTS;
            if STREAMS {
                prefetch_part::<I, F>(block, part);
            }
            let halves = [Lanes::new(block, 0), Lanes::new(block, 1)];
            let mut parts = [std::ptr::null(); TOKENS];
            for token in 0..TOKENS {
                parts[token] = inputs[token].cast::<RoundedPart>().add(index);
            }
            for group in 0..F::GROUPS {
                add_group::<I, F, TOKENS>(&mut totals, &halves, part, group, &parts);
            }
        }
        totals
    }

    unsafe fn expand<I: Isa>(weights: *const u8, columns: usize, expanded: *mut u8) {
        I::compiled(
            #[inline(always)]
            || {
                for index in 0..columns / PART {
                    let block = weights.add(index / F::PARTS * F::BYTES * panel_rows::<I>());
                    let target = expanded.add(index * F::Expanded::BYTES * panel_rows::<I>());
                    prefetch_part::<I, F>(block, index % F::PARTS);
                    for half in 0..2 {
                        expand_part::<I, F>(
                            &Lanes::new(block, half),
                            index % F::PARTS,
                            &Lanes::new(target, half),
                        );
                    }
                }
            },
        )
    }
}

#[inline(always)]
unsafe fn expand_part<I: Isa, F: Format>(block: &Lanes<I>, part: usize, target: &Lanes<I>) {
    for word in 0..WORDS_PER_PART {
        I::store_int(target.address(4 * word, 4).cast_mut(), F::codes(block, part, word));
    }
    for group in 0..F::GROUPS {
        let in_block = part * F::GROUPS + group;
        let scale = target.address(expanded_scale_offset(group), 4);
        I::store(scale.cast_mut().cast(), F::scale(block, in_block));
        if F::HAS_OFFSETS {
            let offset = target.address(expanded_offset_offset(F::GROUPS, group), 4);
            I::store(offset.cast_mut().cast(), F::offset(block, in_block));
        }
    }
}
