//! The byte layouts of ggml's blocks.

use std::array::from_fn;

use half::f16;

use super::grid::NonLinearGrid;
use super::mxfp4;
use crate::Format;

/// A block before its bits are packed.
///
/// In a block of 256, a weight is `scale * group_scale * level - offset * group_offset`. A block of 32 is a single
/// group, and a weight is `scale * level + offset`.
pub struct QuantizedBlock<'a> {
    pub scale: f16,
    pub offset: f16,
    pub group_scales: &'a [i8],
    pub group_offsets: &'a [i8],
    pub levels: &'a [i8],
}

impl<'a> QuantizedBlock<'a> {
    #[inline(always)]
    pub fn single_group(scale: f16, offset: f16, levels: &'a [i8]) -> Self {
        Self { scale, offset, group_scales: &[], group_offsets: &[], levels }
    }

    /// Fills `out`, which has the size of one block of `format`.
    #[inline(always)]
    pub fn pack(&self, format: Format, out: &mut [u8]) {
        let levels = self.levels;
        if format == Format::Mxfp4 {
            // The levels are twice the four-bit floats, which makes them integers.
            return mxfp4::pack(2.0 * self.scale.to_f32(), &from_fn(|i| f32::from(levels[i]) / 2.0), out);
        }
        let scale_start = if matches!(format, Format::Q6K | Format::Q3K) { out.len() - 2 } else { 0 };
        out[scale_start..scale_start + 2].copy_from_slice(&self.scale.to_le_bytes());
        if matches!(format, Format::Q4_1 | Format::Q4K | Format::Q5K) {
            out[2..4].copy_from_slice(&self.offset.to_le_bytes());
        }
        match format {
            Format::Q8_0 => out[2..].copy_from_slice(bytemuck::cast_slice(levels)),
            Format::Q5_0 => self.pack_q5_0(out),
            Format::Q4_1 => pack_nibbles::<16>(|i| levels[i] as u8, &mut out[4..]),
            Format::Q4_0 => pack_nibbles::<16>(|i| levels[i].wrapping_add(8) as u8, &mut out[2..]),
            Format::Iq4Nl => pack_nibbles::<16>(|i| NonLinearGrid::code(levels[i]), &mut out[2..]),
            Format::Iq4Xs => self.pack_iq4_xs(out),
            Format::Q6K => self.pack_q6_k(out),
            Format::Q5K => self.pack_q5_k(out),
            Format::Q4K => self.pack_with_offsets(16, out),
            Format::Q3K => self.pack_q3_k(out),
            Format::F32 | Format::F16 | Format::Bf16 | Format::Mxfp4 => {
                unreachable!("these have no f16 scale")
            }
        }
    }

    /// After the scale come the fifth bits of all codes, and then their low four bits.
    #[inline(always)]
    fn pack_q5_0(&self, out: &mut [u8]) {
        let codes: [u8; 32] = from_fn(|i| self.levels[i].wrapping_add(16) as u8);
        let fifth_bits = (0..32).fold(0u32, |bits, i| bits | u32::from(codes[i] >> 4) << i);
        out[2..6].copy_from_slice(&fifth_bits.to_le_bytes());
        pack_nibbles::<16>(|i| codes[i], &mut out[6..]);
    }

    /// The layout is that of `q4_k`, with 32 bytes of fifth bits before the low bits.
    #[inline(always)]
    fn pack_q5_k(&self, out: &mut [u8]) {
        for (i, byte) in out[16..48].iter_mut().enumerate() {
            *byte = (0..8).fold(0, |bits, group| bits | (self.levels[32 * group + i] as u8 >> 4) << group);
        }
        self.pack_with_offsets(48, out);
    }

    /// After the scale come the top two bits of the groups' scales, their low four bits, and the codes.
    #[inline(always)]
    fn pack_iq4_xs(&self, out: &mut [u8]) {
        let scales: [u8; 8] = from_fn(|group| (self.group_scales[group] + 32) as u8);
        let top_bits = (0..8).fold(0u16, |bits, group| bits | u16::from(scales[group] >> 4) << (2 * group));
        out[2..4].copy_from_slice(&top_bits.to_le_bytes());
        for i in 0..4 {
            out[4 + i] = scales[2 * i] & 15 | scales[2 * i + 1] << 4;
        }
        for (levels, out) in self.levels.chunks(32).zip(out[8..].chunks_mut(16)) {
            pack_nibbles::<16>(|i| NonLinearGrid::code(levels[i]), out);
        }
    }

    /// The low four bits of the codes come first, then their top two bits, and then the groups' scales.
    #[inline(always)]
    fn pack_q6_k(&self, out: &mut [u8]) {
        // Each half of the block is four runs of 32 codes, which share their bytes.
        for (half, levels) in self.levels.as_chunks::<128>().0.iter().enumerate() {
            for i in 0..32 {
                let [a, b, c, d] = from_fn(|run| (levels[32 * run + i] + 32) as u8);
                out[64 * half + i] = a & 15 | c << 4;
                out[64 * half + 32 + i] = b & 15 | d << 4;
                out[128 + 32 * half + i] = a >> 4 | (b >> 4) << 2 | (c >> 4) << 4 | (d >> 4) << 6;
            }
        }
        out[192..208].copy_from_slice(bytemuck::cast_slice(self.group_scales));
    }

    /// The top bits of the codes come first, then their low two bits, and then the groups' six-bit scales.
    #[inline(always)]
    fn pack_q3_k(&self, out: &mut [u8]) {
        for i in 0..32 {
            let codes: [u8; 8] = from_fn(|run| (self.levels[32 * run + i] + 4) as u8);
            out[i] = (0..8).fold(0, |bits, run| bits | (codes[run] >> 2) << run);
            for half in 0..2 {
                out[32 + 32 * half + i] =
                    (0..4).fold(0, |bits, run| bits | (codes[4 * half + run] & 3) << (2 * run));
            }
        }
        let scales: [u8; 16] = from_fn(|group| (self.group_scales[group] + 32) as u8);
        pack_nibbles::<8>(|group| scales[group], &mut out[96..]);
        for i in 0..4 {
            out[104 + i] = (0..4).fold(0, |bits, run| bits | (scales[4 * run + i] >> 4) << (2 * run));
        }
    }

    /// Writes what `q4_k` and `q5_k` share. The low four bits of the levels start at byte `levels_start`.
    #[inline(always)]
    fn pack_with_offsets(&self, levels_start: usize, out: &mut [u8]) {
        // Scales and offsets have six bits. The last four groups keep their top two in the first four's bytes.
        let scales: &[u8] = bytemuck::cast_slice(self.group_scales);
        let offsets: &[u8] = bytemuck::cast_slice(self.group_offsets);
        for i in 0..4 {
            out[4 + i] = scales[i] | (scales[i + 4] >> 4) << 6;
            out[8 + i] = offsets[i] | (offsets[i + 4] >> 4) << 6;
            out[12 + i] = scales[i + 4] & 15 | offsets[i + 4] << 4;
        }
        for (pair, out) in self.levels.as_chunks::<64>().0.iter().zip(out[levels_start..].chunks_mut(32)) {
            pack_nibbles::<32>(|i| pair[i] as u8, out);
        }
    }
}

/// Byte `i` holds code `i` in its low half and code `i + N` in its high half.
#[inline(always)]
pub fn pack_nibbles<const N: usize>(code: impl Fn(usize) -> u8, out: &mut [u8]) {
    for (i, byte) in out[..N].iter_mut().enumerate() {
        *byte = code(i) & 15 | code(i + N) << 4;
    }
}
