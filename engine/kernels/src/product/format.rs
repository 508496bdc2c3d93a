//! What the tile loop needs to know of a quantized type.

use super::layout::{Field, Lanes, block_bytes, words};
use crate::isa::Isa;

/// Activations are rounded in parts of this many, and so the weights are read in such parts.
pub const PART: usize = 32;
/// A word is four codes.
pub const WORDS_PER_PART: usize = PART / 4;

/// A weight is `scale * (code - ZERO) + offset`, and a type has either a zero or offsets.
pub trait Format {
    const FIELDS: &'static [Field];
    const BYTES: usize = block_bytes(Self::FIELDS);
    /// How many parts a block has.
    const PARTS: usize;
    /// How many groups with a scale of their own a part has: one or two.
    const GROUPS: usize;
    /// No code has more bits than this. With 8, the zero must be 128.
    const BITS: u32;
    const ZERO: i32;
    const HAS_OFFSETS: bool;
    /// The [`Expanded`] that can hold this type.
    type Expanded: Format;

    unsafe fn codes<I: Isa>(block: &Lanes<I>, part: usize, word: usize) -> I::Int;

    /// `group` counts through the whole block, here and for the offset.
    unsafe fn scale<I: Isa>(block: &Lanes<I>, group: usize) -> I::Float;

    #[inline(always)]
    unsafe fn offset<I: Isa>(_block: &Lanes<I>, _group: usize) -> I::Float {
        I::splat(0.0)
    }
}

/// Codes as whole bytes, and then scales and offsets as floats. A panel is decoded into this once if many tokens use it.
pub struct Expanded<const BITS: u32, const GROUPS: usize, const HAS_OFFSETS: bool>;

pub const fn expanded_scale_offset(group: usize) -> usize {
    PART + 4 * group
}

pub const fn expanded_offset_offset(groups: usize, group: usize) -> usize {
    expanded_scale_offset(groups + group)
}

impl<const BITS: u32, const GROUPS: usize, const HAS_OFFSETS: bool> Format
    for Expanded<BITS, GROUPS, HAS_OFFSETS>
{
    const FIELDS: &'static [Field] =
        &[words(WORDS_PER_PART), words(if HAS_OFFSETS { 2 * GROUPS } else { GROUPS })];
    const PARTS: usize = 1;
    const GROUPS: usize = GROUPS;
    const BITS: u32 = BITS;
    /// Only the rounding of activations reads the zero, and that goes by the original type.
    const ZERO: i32 = 0;
    const HAS_OFFSETS: bool = HAS_OFFSETS;
    type Expanded = Self;

    #[inline(always)]
    unsafe fn codes<I: Isa>(block: &Lanes<I>, _part: usize, word: usize) -> I::Int {
        block.word(4 * word)
    }

    #[inline(always)]
    unsafe fn scale<I: Isa>(block: &Lanes<I>, group: usize) -> I::Float {
        I::from_bits(block.word(expanded_scale_offset(group)))
    }

    #[inline(always)]
    unsafe fn offset<I: Isa>(block: &Lanes<I>, group: usize) -> I::Float {
        I::from_bits(block.word(expanded_offset_offset(GROUPS, group)))
    }
}
