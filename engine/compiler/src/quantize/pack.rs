//! The bytes of ggml's blocks.

use std::array::from_fn;

use half::f16;

use super::grid::NonLinear;
use crate::Format;

/// A weight is `steps[0] * scale * level - steps[1] * offset`, with the scale and the offset of its group.
/// A block of 32 has no groups: `steps[0] * level + steps[1]`.
pub struct Block<'a> {
    pub steps: [f16; 2],
    pub scales: &'a [i8],
    pub offsets: &'a [i8],
    pub levels: &'a [i8],
}

impl<'a> Block<'a> {
    #[inline(always)]
    pub fn flat(scale: f16, offset: f16, levels: &'a [i8]) -> Self {
        Self { steps: [scale, offset], scales: &[], offsets: &[], levels }
    }

    #[inline(always)]
    pub fn pack(&self, format: Format, out: &mut [u8]) {
        let (levels, steps) = (self.levels, self.steps.map(f16::to_le_bytes));
        let first = if matches!(format, Format::Q6K | Format::Q3K) { out.len() - 2 } else { 0 };
        out[first..first + 2].copy_from_slice(&steps[0]);
        if matches!(format, Format::Q4_1 | Format::Q4K | Format::Q5K) {
            out[2..4].copy_from_slice(&steps[1]);
        }
        match format {
            Format::Q8_0 => out[2..].copy_from_slice(bytemuck::cast_slice(levels)),
            Format::Q5_0 => {
                let codes: [u8; 32] = from_fn(|i| levels[i].wrapping_add(16) as u8);
                let fifth_bits = (0..32).fold(0u32, |bits, i| bits | u32::from(codes[i] >> 4) << i);
                out[2..6].copy_from_slice(&fifth_bits.to_le_bytes());
                nibbles::<16>(|i| codes[i], &mut out[6..]);
            }
            Format::Q4_1 => nibbles::<16>(|i| levels[i] as u8, &mut out[4..]),
            Format::Q4_0 => nibbles::<16>(|i| levels[i].wrapping_add(8) as u8, &mut out[2..]),
            Format::Iq4Nl => nibbles::<16>(|i| NonLinear::code(levels[i]), &mut out[2..]),
            Format::Iq4Xs => self.iq4_xs(out),
            Format::Q6K => self.q6_k(out),
            Format::Q5K => {
                for (i, byte) in out[16..48].iter_mut().enumerate() {
                    *byte = (0..8).fold(0, |bits, group| bits | (levels[32 * group + i] as u8 >> 4) << group);
                }
                self.with_offsets(48, out);
            }
            Format::Q4K => self.with_offsets(16, out),
            Format::Q3K => self.q3_k(out),
            Format::F32 | Format::F16 | Format::Bf16 => unreachable!("floats have no blocks"),
        }
    }

    #[inline(always)]
    fn iq4_xs(&self, out: &mut [u8]) {
        let scales: [u8; 8] = from_fn(|group| (self.scales[group] + 32) as u8);
        let high = (0..8).fold(0u16, |bits, group| bits | u16::from(scales[group] >> 4) << (2 * group));
        out[2..4].copy_from_slice(&high.to_le_bytes());
        (0..4).for_each(|i| out[4 + i] = scales[2 * i] & 15 | scales[2 * i + 1] << 4);
        for (levels, out) in self.levels.chunks(32).zip(out[8..].chunks_mut(16)) {
            nibbles::<16>(|i| NonLinear::code(levels[i]), out);
        }
    }

    #[inline(always)]
    fn q6_k(&self, out: &mut [u8]) {
        // Each half of the block is four runs of 32 codes, which share their bytes.
        for (half, levels) in self.levels.as_chunks::<128>().0.iter().enumerate() {
            for i in 0..32 {
                let [a, b, c, d] = from_fn(|run| (levels[32 * run + i] + 32) as u8);
                out[64 * half + i] = a & 15 | c << 4;
                out[64 * half + 32 + i] = b & 15 | d << 4;
                out[128 + 32 * half + i] = a >> 4 | (b >> 4) << 2 | (c >> 4) << 4 | (d >> 4) << 6;
            }
        }
        out[192..208].copy_from_slice(bytemuck::cast_slice(self.scales));
    }

    #[inline(always)]
    fn q3_k(&self, out: &mut [u8]) {
        for i in 0..32 {
            let codes: [u8; 8] = from_fn(|run| (self.levels[32 * run + i] + 4) as u8);
            out[i] = (0..8).fold(0, |bits, run| bits | (codes[run] >> 2) << run);
            for half in 0..2 {
                out[32 + 32 * half + i] =
                    (0..4).fold(0, |bits, run| bits | (codes[4 * half + run] & 3) << (2 * run));
            }
        }
        let scales: [u8; 16] = from_fn(|group| (self.scales[group] + 32) as u8);
        nibbles::<8>(|group| scales[group], &mut out[96..]);
        for i in 0..4 {
            out[104 + i] = (0..4).fold(0, |bits, run| bits | (scales[4 * run + i] >> 4) << (2 * run));
        }
    }

    /// The low four bits of the levels start at byte `first`.
    #[inline(always)]
    fn with_offsets(&self, first: usize, out: &mut [u8]) {
        // Six bits each: the last four groups keep their top bits in the first four's bytes.
        let [scales, offsets] = [self.scales, self.offsets].map(bytemuck::cast_slice::<_, u8>);
        for i in 0..4 {
            out[4 + i] = scales[i] | (scales[i + 4] >> 4) << 6;
            out[8 + i] = offsets[i] | (offsets[i + 4] >> 4) << 6;
            out[12 + i] = scales[i + 4] & 15 | offsets[i + 4] << 4;
        }
        for (pair, out) in self.levels.as_chunks::<64>().0.iter().zip(out[first..].chunks_mut(32)) {
            nibbles::<32>(|i| pair[i] as u8, out);
        }
    }
}

/// Byte `i` holds code `i` in its low half and code `i + N` in its high half.
#[inline(always)]
fn nibbles<const N: usize>(code: impl Fn(usize) -> u8, out: &mut [u8]) {
    for (i, byte) in out[..N].iter_mut().enumerate() {
        *byte = code(i) & 15 | code(i + N) << 4;
    }
}
