//! The tile loop for weights that are floats. The activations are not rounded.

use std::marker::PhantomData;

use super::layout::{Field, Lanes, block_bytes, halves, panel_rows, words};
use super::panel::{PREFETCH_DISTANCE, Tile, Totals};
use crate::isa::{Isa, prefetch};

/// A type of float. Its block is a single weight.
pub trait FloatType {
    const FIELDS: &'static [Field];
    const BYTES: usize = block_bytes(Self::FIELDS);

    unsafe fn load<I: Isa>(block: &Lanes<I>) -> I::Float;
}

pub struct F32;
pub struct F16;
pub struct Bf16;

impl FloatType for F32 {
    const FIELDS: &'static [Field] = &[words(1)];

    #[inline(always)]
    unsafe fn load<I: Isa>(block: &Lanes<I>) -> I::Float {
        I::from_bits(block.word(0))
    }
}

impl FloatType for F16 {
    const FIELDS: &'static [Field] = &[halves(1)];

    #[inline(always)]
    unsafe fn load<I: Isa>(block: &Lanes<I>) -> I::Float {
        block.f16(0)
    }
}

impl FloatType for Bf16 {
    const FIELDS: &'static [Field] = &[halves(1)];

    #[inline(always)]
    unsafe fn load<I: Isa>(block: &Lanes<I>) -> I::Float {
        I::from_bits(I::shift_left(I::load_u16(block.address(0, 2)), 16))
    }
}

pub struct Floats<T>(PhantomData<T>);

#[inline(always)]
unsafe fn load_column<I: Isa, T: FloatType, const STREAMS: bool>(
    weights: *const u8,
    column: usize,
) -> [I::Float; 2] {
    let column_bytes = T::BYTES * panel_rows::<I>();
    let block = weights.add(column * column_bytes);
    if STREAMS {
        for line in 0..column_bytes.div_ceil(64) {
            prefetch(block.wrapping_add(PREFETCH_DISTANCE + 64 * line));
        }
    }
    [T::load::<I>(&Lanes::new(block, 0)), T::load::<I>(&Lanes::new(block, 1))]
}

impl<T: FloatType> Tile for Floats<T> {
    type Expanded = Floats<F32>;

    #[inline(always)]
    unsafe fn multiply<I: Isa, const TOKENS: usize, const STREAMS: bool>(
        weights: *const u8,
        columns: usize,
        inputs: [*const u8; TOKENS],
    ) -> Totals<I, TOKENS> {
        let mut totals = [[I::splat(0.0); 2]; TOKENS];
        for column in 0..columns {
            let halves = load_column::<I, T, STREAMS>(weights, column);
            for token in 0..TOKENS {
                let activation = I::splat(*inputs[token].cast::<f32>().add(column));
                for half in 0..2 {
                    totals[token][half] = I::mul_add(halves[half], activation, totals[token][half]);
                }
            }
        }
        totals
    }

    unsafe fn expand<I: Isa>(weights: *const u8, columns: usize, expanded: *mut u8) {
        I::compiled(
            #[inline(always)]
            || {
                for column in 0..columns {
                    let halves = load_column::<I, T, true>(weights, column);
                    expanded.cast::<[I::Float; 2]>().add(column).write(halves);
                }
            },
        )
    }
}
