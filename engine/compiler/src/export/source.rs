//! The weights that the writers read: a calibration's result where there is one, and otherwise the checkpoint's.

use std::ops::Range;

use enginery_model::{BLOCK, Description, Part, Problem, Result, Role, Weights};
use enginery_reference::NumberType;

use super::scheme::Scheme;
use crate::Format;
use crate::calibrate::{CalibrationFindings, WorkFolder};
use crate::quantize::{Codes, PlainQuant, UnrepresentableWeight, encode};
use crate::shard::TensorShard;

/// The number of weights that are read at once.
const BAND_WEIGHTS: usize = 1 << 20;
/// An FP8 cache gets this many times the range that the calibration saw, because later positions can rotate keys to
/// larger values. FP8 is a float type, so the wider range costs it no precision.
const FP8_CACHE_HEADROOM: f32 = 2.0;

pub struct ExportWeights<'a> {
    pub checkpoint: &'a dyn Weights,
    pub scheme: Scheme,
    pub calibrated: Option<(&'a WorkFolder, &'a CalibrationFindings)>,
}

impl ExportWeights<'_> {
    fn model(&self) -> &Description {
        self.checkpoint.description()
    }

    /// Splits the share's rows into runs that are read at once.
    fn bands(&self, share: &TensorShard) -> impl Iterator<Item = Range<usize>> + use<> {
        let step = BAND_WEIGHTS.div_ceil(TensorShard::whole(self.model(), share.role).columns.end);
        let end = share.rows.end;
        share.rows.clone().step_by(step).map(move |first| first..end.min(first + step))
    }

    /// Reads floats, with the scales that a calibration has folded into them.
    pub fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        let offset = size_of::<f32>() * first_row * self.model().shape(role).columns;
        if !self.read_calibrated(role, offset, bytemuck::cast_slice_mut(out))? {
            self.checkpoint.read(role, first_row, out)?;
        }
        Ok(())
    }

    /// Returns false if no calibration has written the role.
    fn read_calibrated(&self, role: Role, offset: usize, out: &mut [u8]) -> Result<bool> {
        match self.calibrated {
            Some((work, _)) => work.read(role, offset, out),
            None => Ok(false),
        }
    }

    /// Subtracts `offset` from the share, and gives it to `sink` in `format`, a few rows at a time. Padding is zero.
    pub(super) fn write_floats(
        &self,
        share: &TensorShard,
        format: Format,
        offset: f32,
        sink: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let role = if share.role == Role::Head { self.model().head() } else { share.role };
        let whole = TensorShard::whole(self.model(), role);
        let height = whole.rows.end;
        let width = whole.columns.end;
        for rows in self.bands(share) {
            // A vector can only be read whole.
            let read_rows = if role.is_vector() { 0..height } else { rows.clone() };
            let mut values = vec![0.0; read_rows.len() * width];
            if read_rows.start < height {
                let real_rows = read_rows.len().min(height - read_rows.start);
                self.read(role, read_rows.start, &mut values[..real_rows * width])?;
            }
            let wanted_rows = values.chunks(width).skip(rows.start - read_rows.start).take(rows.len());
            let values: Vec<f32> =
                wanted_rows.flat_map(|row| &row[share.columns.clone()]).map(|x| x - offset).collect();
            let mut bytes = vec![0; format.bytes(values.len())];
            encode(format, &values, &mut bytes)
                .map_err(|weight| self.weight_problem(weight, role, format))?;
            sink(&bytes)?;
        }
        Ok(())
    }

    fn weight_problem(&self, weight: UnrepresentableWeight, role: Role, format: Format) -> Problem {
        let problem = weight.into_problem(&self.checkpoint.name(role), format);
        let hint = if weight.0.is_finite() { "set `target.dtype: bfloat16`".into() } else { problem.hint };
        Problem { hint, ..problem }
    }

    /// The codes of the shares, stacked one below the other.
    pub fn codes(&self, shares: &[TensorShard]) -> Result<Codes> {
        let mut codes = Codes::default();
        for share in shares {
            let width = self.model().shape(share.role).columns;
            let plain = self.scheme.quantization_for(share.role).expect("only quantized roles have codes");
            for rows in self.bands(share) {
                let stored = if self.scheme.as_stored {
                    self.prequantized_rows(share.role, plain, rows)?
                } else {
                    self.calibrated_rows(share.role, plain, rows)?
                };
                codes.append_rows(Codes::from_stored_rows(plain, &stored, width, share.columns.clone()));
            }
        }
        Ok(codes)
    }

    /// Returns a quantized checkpoint's own integers for these rows, in the layout in which a calibration stores codes.
    fn prequantized_rows(&self, role: Role, plain: PlainQuant, rows: Range<usize>) -> Result<Vec<u8>> {
        let width = self.model().shape(role).columns;
        let mut weights = vec![0.0; rows.len() * width];
        let mut block_scales = vec![0.0; weights.len() / BLOCK];
        self.checkpoint.read(role, rows.start, &mut weights)?;
        self.checkpoint.read_scales(role, rows.start, &mut block_scales)?;
        if let Some(value) = weights.iter().find(|value| !value.is_finite()) {
            return Err(self.weight_problem(UnrepresentableWeight(*value), role, Format::F32).into());
        }
        let group_scales: Vec<f32> =
            block_scales.into_iter().step_by(plain.group_size(width) / BLOCK).collect();
        Ok(plain.store_prequantized_rows(&weights, &group_scales, width))
    }

    fn calibrated_rows(&self, role: Role, plain: PlainQuant, rows: Range<usize>) -> Result<Vec<u8>> {
        let width = self.model().shape(role).columns;
        let row_bytes = plain.stored_row_bytes(width);
        let mut stored = vec![0; rows.len() * row_bytes];
        if !self.read_calibrated(role, rows.start * row_bytes, &mut stored)? {
            let message = format!("the calibration has lost `{}`", self.checkpoint.name(role));
            return Err(Problem::new(message, "build again").into());
        }
        Ok(stored)
    }

    /// The static scale of a role's input. Runtimes have one for all experts of a layer.
    pub fn input_scale(&self, role: Role) -> f32 {
        let roles = match (role, self.model().experts()) {
            (Role::Expert { layer, part, .. }, Some(experts)) => {
                (0..experts.count).map(|expert| Role::Expert { layer, part, expert }).collect()
            }
            _ => vec![role],
        };
        let peaks = roles.into_iter().filter_map(|role| self.calibrated?.1.input_peak(self.model(), role));
        static_scale(
            peaks.fold(0.0, f32::max),
            self.scheme.activations.map(|activations| activations.numbers),
        )
    }

    /// The static scale for a layer's keys, its values, or both.
    pub fn cache_scale(&self, layer: usize, parts: &[Part]) -> f32 {
        let peaks = parts.iter().filter_map(|part| self.calibrated?.1.cache_peak(layer, *part));
        let headroom = if self.scheme.kv_cache == Some(NumberType::Fp8) { FP8_CACHE_HEADROOM } else { 1.0 };
        static_scale(headroom * peaks.fold(0.0, f32::max), self.scheme.kv_cache)
    }
}

/// Returns the scale that maps `peak` to the type's largest number. The scale has a floor, because runtimes divide by
/// it, and some keep it in 16 bits.
fn static_scale(peak: f32, numbers: Option<NumberType>) -> f32 {
    (peak / numbers.map_or(1.0, NumberType::largest)).max(1e-7)
}
