//! ggml's types with blocks of 256 weights, in which each group has a small integer scale times the block's own.

use super::format::{Expanded, Format};
use super::layout::{Field, Lanes, bytes, halves, words};
use super::small_blocks::{IQ4_CODES, nibbles};
use crate::isa::Isa;

/// Puts `high` above the `low_count` bits of `low`.
#[inline(always)]
unsafe fn join<I: Isa>(low: I::Int, low_count: usize, high: I::Int) -> I::Int {
    I::or(low, I::shift_left(high, low_count))
}

/// Multiplies integers by the float at `offset`.
#[inline(always)]
unsafe fn scaled<I: Isa>(block: &Lanes<I>, offset: usize, integers: I::Int) -> I::Float {
    I::mul(block.f16(offset), I::to_float(integers))
}

#[inline(always)]
unsafe fn negated<I: Isa>(value: I::Float) -> I::Float {
    I::sub(I::splat(0.0), value)
}

/// Q4_K and Q5_K pack eight scales and eight minimums of six bits into the twelve bytes from 4 on. `kind` is 0 for a
/// scale and 1 for a minimum.
#[inline(always)]
unsafe fn six_bits<I: Isa>(block: &Lanes<I>, group: usize, kind: usize) -> I::Int {
    let own_byte = 4 + 4 * kind + group % 4;
    if group < 4 {
        return block.bits_of_byte(own_byte, 0, 6);
    }
    join::<I>(block.bits_of_byte(8 + group, 4 * kind, 4), 4, block.bits_of_byte(own_byte, 6, 2))
}

/// Each 32 bytes from `start` on hold `bits` bits of several parts, with the first part in the lowest.
#[inline(always)]
unsafe fn interleaved<I: Isa>(
    block: &Lanes<I>,
    start: usize,
    bits: usize,
    part: usize,
    word: usize,
) -> I::Int {
    let parts_per_byte = 8 / bits;
    block.bits_of_word(start + 32 * (part / parts_per_byte) + 4 * word, bits * (part % parts_per_byte), bits)
}

/// Nibbles of scales and minimums, codes of two bits, and the two floats.
pub struct Q2K;

impl Format for Q2K {
    const FIELDS: &'static [Field] = &[bytes(16), words(16), halves(2)];
    const PARTS: usize = 8;
    const GROUPS: usize = 2;
    const BITS: u32 = 2;
    const ZERO: i32 = 0;
    const HAS_OFFSETS: bool = true;
    type Expanded = Expanded<4, 2, true>;

    #[inline(always)]
    unsafe fn codes<I: Isa>(block: &Lanes<I>, part: usize, word: usize) -> I::Int {
        interleaved(block, 16, 2, part, word)
    }

    #[inline(always)]
    unsafe fn scale<I: Isa>(block: &Lanes<I>, group: usize) -> I::Float {
        scaled(block, 80, block.bits_of_byte(group, 0, 4))
    }

    #[inline(always)]
    unsafe fn offset<I: Isa>(block: &Lanes<I>, group: usize) -> I::Float {
        negated::<I>(scaled(block, 82, block.bits_of_byte(group, 4, 4)))
    }
}

/// The third bits, the low two bits, scales of six bits, and the float.
pub struct Q3K;

impl Format for Q3K {
    const FIELDS: &'static [Field] = &[words(24), bytes(12), halves(1)];
    const PARTS: usize = 8;
    const GROUPS: usize = 2;
    const BITS: u32 = 3;
    const ZERO: i32 = 4;
    const HAS_OFFSETS: bool = false;
    type Expanded = Expanded<4, 2, false>;

    #[inline(always)]
    unsafe fn codes<I: Isa>(block: &Lanes<I>, part: usize, word: usize) -> I::Int {
        join::<I>(interleaved(block, 32, 2, part, word), 2, interleaved(block, 0, 1, part, word))
    }

    #[inline(always)]
    unsafe fn scale<I: Isa>(block: &Lanes<I>, group: usize) -> I::Float {
        let low = block.bits_of_byte(96 + group % 8, 4 * (group / 8), 4);
        let high = block.bits_of_byte(104 + group % 4, 2 * (group / 4), 2);
        scaled(block, 108, I::add_int(join::<I>(low, 4, high), I::splat_int(-32)))
    }
}

/// Two floats, scales and minimums, and nibbles.
pub struct Q4K;

impl Format for Q4K {
    const FIELDS: &'static [Field] = &[halves(2), bytes(12), words(32)];
    const PARTS: usize = 8;
    const GROUPS: usize = 1;
    const BITS: u32 = 4;
    const ZERO: i32 = 0;
    const HAS_OFFSETS: bool = true;
    type Expanded = Expanded<4, 1, true>;

    #[inline(always)]
    unsafe fn codes<I: Isa>(block: &Lanes<I>, part: usize, word: usize) -> I::Int {
        interleaved(block, 16, 4, part, word)
    }

    #[inline(always)]
    unsafe fn scale<I: Isa>(block: &Lanes<I>, group: usize) -> I::Float {
        scaled(block, 0, six_bits(block, group, 0))
    }

    #[inline(always)]
    unsafe fn offset<I: Isa>(block: &Lanes<I>, group: usize) -> I::Float {
        negated::<I>(scaled(block, 2, six_bits(block, group, 1)))
    }
}

/// Two floats, scales and minimums, the fifth bits, and nibbles.
pub struct Q5K;

impl Format for Q5K {
    const FIELDS: &'static [Field] = &[halves(2), bytes(12), words(40)];
    const PARTS: usize = 8;
    const GROUPS: usize = 1;
    const BITS: u32 = 5;
    const ZERO: i32 = 0;
    const HAS_OFFSETS: bool = true;
    type Expanded = Expanded<7, 1, true>;

    #[inline(always)]
    unsafe fn codes<I: Isa>(block: &Lanes<I>, part: usize, word: usize) -> I::Int {
        join::<I>(interleaved(block, 48, 4, part, word), 4, interleaved(block, 16, 1, part, word))
    }

    #[inline(always)]
    unsafe fn scale<I: Isa>(block: &Lanes<I>, group: usize) -> I::Float {
        Q4K::scale(block, group)
    }

    #[inline(always)]
    unsafe fn offset<I: Isa>(block: &Lanes<I>, group: usize) -> I::Float {
        Q4K::offset(block, group)
    }
}

/// Nibbles, the high two bits, scales as signed bytes, and the float.
pub struct Q6K;

impl Format for Q6K {
    const FIELDS: &'static [Field] = &[words(48), bytes(16), halves(1)];
    const PARTS: usize = 8;
    const GROUPS: usize = 2;
    const BITS: u32 = 6;
    const ZERO: i32 = 32;
    const HAS_OFFSETS: bool = false;
    type Expanded = Expanded<7, 2, false>;

    #[inline(always)]
    unsafe fn codes<I: Isa>(block: &Lanes<I>, part: usize, word: usize) -> I::Int {
        let low = block.bits_of_word(64 * (part / 4) + 32 * (part % 2) + 4 * word, 4 * (part % 4 / 2), 4);
        join::<I>(low, 4, interleaved(block, 128, 2, part, word))
    }

    #[inline(always)]
    unsafe fn scale<I: Isa>(block: &Lanes<I>, group: usize) -> I::Float {
        scaled(block, 208, block.signed_byte(192 + group))
    }
}

/// The float, the high and the low bits of the scales, and nibbles that are indexes into a table.
pub struct Iq4Xs;

impl Format for Iq4Xs {
    const FIELDS: &'static [Field] = &[halves(1), bytes(6), words(32)];
    const PARTS: usize = 8;
    const GROUPS: usize = 1;
    const BITS: u32 = 8;
    const ZERO: i32 = 128;
    const HAS_OFFSETS: bool = false;
    type Expanded = Expanded<8, 1, false>;

    #[inline(always)]
    unsafe fn codes<I: Isa>(block: &Lanes<I>, part: usize, word: usize) -> I::Int {
        I::look_up(&IQ4_CODES, nibbles(block, 8 + 16 * part, word))
    }

    #[inline(always)]
    unsafe fn scale<I: Isa>(block: &Lanes<I>, group: usize) -> I::Float {
        let low = block.bits_of_byte(4 + group / 2, 4 * (group % 2), 4);
        let high = block.bits_of_byte(2 + group / 4, 2 * (group % 4), 2);
        scaled(block, 0, I::add_int(join::<I>(low, 4, high), I::splat_int(-32)))
    }
}
