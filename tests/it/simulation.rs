//! The reference in forms that the embedded runtime lacks, and in reverse.

use enginery_compiler::NumberType;
use enginery_compiler::calibrate::{Calibration, Method, WorkFolder};
use enginery_compiler::export::{
    ActivationScheme, ExportLayout, ExportWeights, FloatType, Packing, Scheme, Writer,
};
use enginery_compiler::quantize::{Granularity, PlainQuant};
use enginery_compiler::shard::{Split, TensorShard};
use enginery_model::{Checkpoint, Description, Part, Result, Role, Weights};
use enginery_reference::{ActivationScale, Kernels, Matrix, Reference, Rounding, Stream};

use crate::reference::{distance, open};
use crate::support::*;

/// What the writers would get, in any form, and with the KV cache's own.
struct Simulated<'a>(ExportWeights<'a>, Option<ActivationScheme>);

impl Weights for Simulated<'_> {
    fn description(&self) -> &Description {
        self.0.checkpoint.description()
    }

    fn name(&self, role: Role) -> String {
        self.0.checkpoint.name(role)
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        let Some(plain) = self.0.scheme.quantization_for(role) else {
            return self.0.read(role, first_row, out);
        };
        let whole = TensorShard::whole(self.description(), role);
        let all = self.0.codes(&[TensorShard {
            rows: first_row..first_row + out.len() / whole.columns.len(),
            ..whole
        }])?;
        for (index, (weight, code)) in out.iter_mut().zip(all.codes).enumerate() {
            let group = index / (all.columns / all.groups_per_row);
            let e4m3 = 256.0
                * half::f16::from_bits(u16::from(code & 0x80) << 8 | u16::from(code & 0x7f) << 7).to_f32();
            *weight = all.scales[group]
                * if plain.numbers == NumberType::Fp8 {
                    e4m3
                } else {
                    f32::from(code) - f32::from(all.zero_points[group])
                };
        }
        Ok(())
    }
}

fn rounding(form: Option<ActivationScheme>, peak: Option<f32>) -> Option<Rounding> {
    form.map(|ActivationScheme { numbers, per_token }| Rounding {
        numbers,
        scale: if per_token { ActivationScale::Token } else { ActivationScale::Static(peak.unwrap()) },
    })
}

impl Kernels for Simulated<'_> {
    fn input(&self, role: Role) -> Option<Rounding> {
        self.0.scheme.quantization_for(role).and_then(|_| {
            rounding(self.0.scheme.activations, self.0.calibrated?.1.input_peak(self.description(), role))
        })
    }

    fn cache(&self, layer: usize, part: Part) -> Option<Rounding> {
        rounding(self.1, self.0.calibrated?.1.cache_peak(layer, part))
    }
}

/// With a calibration on the tokens that it then runs.
fn simulate(
    checkpoint: &Checkpoint,
    tokens: &[u32],
    method: Method,
    plain: PlainQuant,
    [activations, kv_cache]: [Option<ActivationScheme>; 2],
) -> Vec<f32> {
    let scheme = Scheme { weights: Some(plain), activations, ..Scheme::unquantized(FloatType::Float32) };
    let artifact = ExportLayout {
        writer: Writer::HuggingFace(Packing::CompressedTensors),
        scheme,
        split: Split::default(),
    };
    let folder = tempfile::tempdir().unwrap();
    let work = &WorkFolder::open(folder.path(), || true).unwrap();
    let calibration = Calibration {
        weights: checkpoint,
        method,
        alpha: 0.5,
        corrects_drift: false,
        windows: &[tokens],
        work,
    };
    let notes = calibration.run(&artifact.forms(checkpoint.description()), &mut |_| ()).unwrap();
    let simulated =
        Simulated(ExportWeights { checkpoint, scheme, calibrated: Some((work, &notes)) }, kv_cache);
    let reference = Reference::simulating(&simulated);
    reference.logits(&reference.states(&[tokens], &mut |_| ()).unwrap()[0]).unwrap()
}

#[test]
fn every_form_gives_the_logits_of_its_simulation_in_torch() {
    Case::each("forms", "", |case| {
        let (expected, checkpoint) = (&case.expected, open(&case.home.path("model")));
        let rounded = ["activations", "kv_cache"].map(|key| {
            let (numbers, per_token) = serde_json::from_value::<Option<_>>(expected[key].clone()).unwrap()?;
            Some(ActivationScheme { numbers, per_token })
        });
        let (tokens, plain) =
            (ids(&expected["ids"]), serde_json::from_value(expected["weights"].clone()).unwrap());
        let found = distance(&simulate(&checkpoint, &tokens, Method::Rtn, plain, rounded), expected);
        let unrounded = distance(&crate::reference::logits(&checkpoint, &tokens), expected);
        // A value that lies between two numbers may go to either.
        assert!(found < 0.1 * unrounded, "{found}, and {unrounded} without rounding");
    });
}

#[test]
fn smoothquant_makes_static_scales_work_where_a_feature_is_far_larger_than_the_rest() {
    let mut model = Tiny::llama();
    let hidden = model.config["hidden_size"].as_u64().unwrap() as usize;
    model.tensor("model.layers.0.input_layernorm.weight")[5] *= 200.0;
    for part in ["q", "k", "v"] {
        let weights = model.tensor(&format!("model.layers.0.self_attn.{part}_proj.weight"));
        weights[5..].iter_mut().step_by(hidden).for_each(|value| *value /= 200.0);
    }
    let home = Home::with(&model, "");
    let (checkpoint, tokens) = (open(&home.path("model")), Vec::from_iter(0..200));
    let (numbers, truth) = (NumberType::Int8, crate::reference::logits(&checkpoint, &tokens));
    let [plain, smooth] = [Method::Rtn, Method::Smoothquant].map(|method| {
        let (form, inputs) = (
            PlainQuant { numbers, granularity: Granularity::Tensor, symmetric: true },
            ActivationScheme { numbers, per_token: false },
        );
        let logits = simulate(&checkpoint, &tokens, method, form, [Some(inputs), None]);
        logits.iter().zip(&truth).map(|(a, b)| (a - b).powi(2)).sum::<f32>()
    });
    assert!(smooth < 0.05 * plain, "{smooth} against {plain}");
}

/// Checks the blocks of the first layer.
pub fn assert_backward_gives_the_slopes_of_forward(case: &Case) {
    let spec = read_json(case.home.path("_spec.yaml"));
    let changes = enginery_model::ModelChanges {
        overrides: spec["model"]["overrides"].as_object().cloned().unwrap_or_default(),
        ..Default::default()
    };
    let checkpoint = Checkpoint::open_with_changes(
        &enginery_model::Files::in_folder(&case.home.path("model")).unwrap(),
        &changes,
    )
    .unwrap();
    let (reference, tokens) = (Reference::new(&checkpoint), Vec::from_iter(5..55));
    let windows: &[&[u32]] = &[&tokens, &tokens[..3]];
    let x = reference.embed(windows).unwrap();
    let pattern = |seed: usize| Matrix {
        values: (0..x.values.len()).map(|at| (at * at % seed % 7) as f32 - 3.0).collect(),
        ..x.clone()
    };
    let dot =
        |a: &Matrix, b: &Matrix| a.values.iter().zip(&b.values).map(|(a, b)| f64::from(a * b)).sum::<f64>();
    for block in checkpoint.description().blocks_of_layer(0) {
        let gradient = reference
            .block_backward(
                block,
                &Stream::new(x.clone()),
                windows,
                Stream::new(pattern(101)),
                &mut |_, _| Ok(()),
            )
            .unwrap()
            .hidden;
        // Along the gradient itself a small step will do, which sends no token to another expert.
        let step = 1e-3 * (dot(&x, &x) / dot(&gradient, &gradient)).sqrt();
        let [above, below] = [step, -step].map(|step| {
            let moved = gradient.clone().scaled(step).plus(&x);
            dot(&reference.block(block, Stream::new(moved), windows).unwrap().hidden, &pattern(101))
        });
        let ratio = (above - below) / (2.0 * step) / dot(&gradient, &gradient);
        assert!((ratio - 1.0).abs() < 0.003, "{block:?}: {ratio}");
    }
}

#[test]
fn the_way_back_gives_the_slopes_of_the_way_forward_in_every_family() {
    Case::each("families", "", assert_backward_gives_the_slopes_of_forward);
    Case::each("embeddings", "", assert_backward_gives_the_slopes_of_forward);
}
