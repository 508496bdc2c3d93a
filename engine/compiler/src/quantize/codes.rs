//! Plainly quantized weights before any export format packs them: a weight is `(code - zero point) * scale`.
//!
//! Between the calibration and the export, a row is stored as one byte for each code, followed by an f32 scale and a
//! one-byte zero point for each group.

use std::ops::Range;

use enginery_reference::NumberType;
use half::f16;

use super::form::PlainQuant;

const SCALE_BYTES: usize = size_of::<f32>();
/// The size of a stored scale with its zero point.
const GROUP_BYTES: usize = SCALE_BYTES + 1;

/// The codes of some rows, with the scales and zero points of their groups. An FP8 code is the number's own byte.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Codes {
    pub columns: usize,
    pub groups_per_row: usize,
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
    pub zero_points: Vec<u8>,
}

impl Codes {
    /// Reads `columns` out of stored rows of `width` columns. A group that reaches beyond `columns` keeps its scale.
    pub fn from_stored_rows(plain: PlainQuant, stored: &[u8], width: usize, columns: Range<usize>) -> Self {
        let group_size = plain.group_size(width);
        let groups = columns.start / group_size..columns.end.div_ceil(group_size);
        let mut result = Self { columns: columns.len(), groups_per_row: groups.len(), ..Self::default() };
        for row in stored.chunks(plain.stored_row_bytes(width)) {
            result.codes.extend(&row[columns.clone()]);
            let (stored_groups, _) = row[width..].as_chunks::<GROUP_BYTES>();
            for &[scale @ .., zero_point] in &stored_groups[groups.clone()] {
                result.scales.push(f32::from_le_bytes(scale));
                result.zero_points.push(zero_point);
            }
        }
        result
    }

    pub fn append_rows(&mut self, rows: Self) {
        self.columns = rows.columns;
        self.groups_per_row = rows.groups_per_row;
        self.codes.extend(rows.codes);
        self.scales.extend(rows.scales);
        self.zero_points.extend(rows.zero_points);
    }
}

/// The scale of a group, and the value that its level 0 stands for.
pub struct GroupFit {
    pub scale: f32,
    pub offset: f32,
}

impl PlainQuant {
    pub(crate) fn stored_row_bytes(self, columns: usize) -> usize {
        columns + GROUP_BYTES * columns.div_ceil(self.group_size(columns))
    }

    /// What is added to a level to give its code. Only symmetric integers have negative levels.
    fn code_bias(self) -> u8 {
        if self.symmetric && self.numbers != NumberType::Fp8 { 1 << (self.bits() - 1) } else { 0 }
    }

    /// Writes one stored row from the solver's levels and the fits of its groups.
    pub(super) fn store_row(
        self,
        levels: impl ExactSizeIterator<Item = f32>,
        fits: impl Iterator<Item = GroupFit>,
        out: &mut [u8],
    ) {
        let (codes, groups) = out.split_at_mut(levels.len());
        for (code, level) in codes.iter_mut().zip(levels) {
            *code = match self.numbers {
                NumberType::Fp8 => encode_e4m3(level),
                NumberType::Int4 | NumberType::Int8 => (level + f32::from(self.code_bias())) as u8,
            };
        }
        for (group, fit) in groups.chunks_mut(GROUP_BYTES).zip(fits) {
            // Runtimes divide by the scale. A group with a scale of zero holds only zeros, so any scale will do.
            let scale = if fit.scale > 0.0 { fit.scale } else { f16::MIN_POSITIVE.to_f32() };
            store_group(scale, self.code_bias() + (-fit.offset / scale).round() as u8, group);
        }
    }

    /// Makes stored rows of `width` columns from weights that are whole multiples of their groups' `scales` already.
    pub(crate) fn store_prequantized_rows(self, weights: &[f32], scales: &[f32], width: usize) -> Vec<u8> {
        let row_bytes = self.stored_row_bytes(width);
        let mut stored = vec![0; weights.len() / width * row_bytes];
        let rows = weights.chunks(width).zip(scales.chunks(width / self.group_size(width)));
        for ((weights, scales), out) in rows.zip(stored.chunks_mut(row_bytes)) {
            self.store_prequantized_row(weights, scales, out);
        }
        stored
    }

    fn store_prequantized_row(self, weights: &[f32], scales: &[f32], out: &mut [u8]) {
        let group_size = self.group_size(weights.len());
        // With a scale of zero, the cast turns the NaN into 0.
        let level = |(column, weight): (usize, &f32)| (weight / scales[column / group_size]).round() as i16;
        let levels: Vec<i16> = weights.iter().enumerate().map(level).collect();
        // Any zero point will do that leaves no code negative.
        let lowest_level =
            |group: &[i16]| if self.symmetric { 0 } else { group.iter().copied().fold(0, i16::min) };
        let lowest_levels: Vec<i16> = levels.chunks(group_size).map(lowest_level).collect();

        let (codes, groups) = out.split_at_mut(weights.len());
        for (column, (code, level)) in codes.iter_mut().zip(levels).enumerate() {
            *code = (level - lowest_levels[column / group_size] + i16::from(self.code_bias())) as u8;
        }
        for ((group, scale), lowest) in groups.chunks_mut(GROUP_BYTES).zip(scales).zip(lowest_levels) {
            store_group(*scale, self.code_bias() + -lowest as u8, group);
        }
    }
}

fn store_group(scale: f32, zero_point: u8, out: &mut [u8]) {
    out[..SCALE_BYTES].copy_from_slice(&scale.to_le_bytes());
    out[SCALE_BYTES] = zero_point;
}

/// The byte of a value that FP8 holds exactly. Its bits are those of an f16 whose exponent is lower by eight.
fn encode_e4m3(value: f32) -> u8 {
    let bits = f16::from_f32(value / 256.0).to_bits();
    let sign = bits >> 8 & 0x80;
    let magnitude = bits >> 7 & 0x7f;
    (sign | magnitude) as u8
}
