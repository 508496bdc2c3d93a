//! A calibrated model as the reference runs it, in forms that the embedded runtime lacks too.

use enginery_model::{Description, Part, Result, Role, Weights};
use enginery_reference::{Kernels, Numbers, Rounding, Scale};

use super::{Notes, Work, inputs, work};

/// Give it to `Reference::simulating`.
pub struct Simulated<'a> {
    pub checkpoint: &'a dyn Weights,
    /// Of a calibration whose forms were all written as `f32`.
    pub work: &'a Work,
    pub notes: &'a Notes,
    /// The inputs of the layers' matrices, but the routers'.
    pub activations: Option<Activations>,
    pub kv_cache: Option<Activations>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Activations {
    pub numbers: Numbers,
    /// Otherwise one scale from calibration serves all tokens.
    pub per_token: bool,
}

pub(super) fn cache_label(role: Role) -> String {
    format!("cache-{}", work::label(role))
}

impl Simulated<'_> {
    fn rounding(&self, form: Option<Activations>, label: &str) -> Option<Rounding> {
        let Activations { numbers, per_token } = form?;
        // An expert that got no tokens has no scale of its own.
        let peak = self.notes.peaks.get(label).filter(|_| !per_token);
        Some(Rounding { numbers, scale: peak.map_or(Scale::Token, |peak| Scale::Static(*peak)) })
    }
}

impl Weights for Simulated<'_> {
    fn description(&self) -> &Description {
        self.checkpoint.description()
    }

    fn name(&self, role: Role) -> String {
        self.checkpoint.name(role)
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        let offset = size_of::<f32>() * first_row * self.description().shape(role).1;
        match self.work.read(role, offset, bytemuck::cast_slice_mut(out))? {
            true => Ok(()),
            false => self.checkpoint.read(role, first_row, out),
        }
    }
}

impl Kernels for Simulated<'_> {
    fn input(&self, role: Role) -> Option<Rounding> {
        let is_rounded = role.part().is_some_and(|part| part != Part::Router);
        self.rounding(self.activations.filter(|_| is_rounded), &work::label(inputs::site(role)))
    }

    fn cache(&self, layer: usize, part: Part) -> Option<Rounding> {
        self.rounding(self.kv_cache, &cache_label(Role::Weight { layer, part }))
    }
}
