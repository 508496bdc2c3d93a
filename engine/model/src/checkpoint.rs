use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use half::f16;
use half::slice::HalfFloatSliceExt;
use safetensors::Dtype;

use crate::files::{CONFIG, is_weights};
use crate::{Description, Error, Files, Header, Layout, Problem, Result, Role};

/// A model's weights as f32, in the row order of `transformers`.
pub trait Weights: Sync {
    fn description(&self) -> &Description;

    /// The name under which a user finds the role's tensor.
    fn name(&self, role: Role) -> String;

    /// Fills `out` with whole rows, starting at `first_row`.
    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()>;

    fn read_all(&self, role: Role) -> Result<Vec<f32>> {
        let (rows, columns) = self.description().shape(role);
        let mut out = vec![0.0; rows * columns];
        self.read(role, 0, &mut out)?;
        Ok(out)
    }
}

/// Safetensors files. They are read, not mapped: a file that shrinks is then an error, not a crash.
pub struct Checkpoint {
    layout: Layout,
    shards: Vec<(PathBuf, File)>,
}

impl Checkpoint {
    /// Opens every weight file among `files`.
    pub fn open(files: &Files) -> Result<Self> {
        let (mut headers, mut shards) = (Vec::new(), Vec::new());
        for (name, path) in files.0.iter().filter(|(name, _)| is_weights(name)) {
            headers.push(Header::read(name, path)?);
            shards.push((path.clone(), File::open(path).map_err(Error::io(path))?));
        }
        let layout = Layout::new(files.object(CONFIG)?, &headers).map_err(|mut all| all.swap_remove(0))?;
        Ok(Self { layout, shards })
    }
}

impl Weights for Checkpoint {
    fn description(&self) -> &Description {
        &self.layout.description
    }

    fn name(&self, role: Role) -> String {
        self.layout.place(role).tensor
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        let place = self.layout.place(role);
        let (shard, stored) = self
            .layout
            .stored(&place.tensor)
            .ok_or_else(|| Problem::malformed(&place.tensor, "the checkpoint lacks this tensor"))?;
        let (path, file) = &self.shards[*shard];
        let first = ((place.first_row + first_row) * self.description().shape(role).1) as u64;
        if stored.dtype == Dtype::F32 {
            let offset = stored.offset + 4 * first;
            return file.read_exact_at(bytemuck::cast_slice_mut(out), offset).map_err(Error::io(path));
        }
        // Small enough to stay in the processor's cache between the read and the widening.
        let mut buffer = vec![0u16; out.len().clamp(1, 1 << 15)];
        let mut offset = stored.offset + 2 * first;
        for out in out.chunks_mut(buffer.len()) {
            let halves = &mut buffer[..out.len()];
            file.read_exact_at(bytemuck::cast_slice_mut(halves), offset).map_err(Error::io(path))?;
            offset += 2 * out.len() as u64;
            if stored.dtype == Dtype::F16 {
                bytemuck::cast_slice::<u16, f16>(halves).convert_to_f32_slice(out);
            } else {
                for (value, half) in out.iter_mut().zip(halves) {
                    *value = f32::from_bits(u32::from(*half) << 16);
                }
            }
        }
        Ok(())
    }
}
