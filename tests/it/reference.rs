//! The reference against `transformers`.

use std::path::Path;

use enginery_model::{Checkpoint, Files, Weights};
use enginery_reference::Reference;

use crate::support::*;

pub fn open(folder: &Path) -> Checkpoint {
    Checkpoint::open(&Files::in_folder(folder).unwrap()).unwrap()
}

/// The largest distance between `logits`, a row for each id, and the sample that `expected` holds.
pub fn distance(logits: &[f32], expected: &Value) -> f32 {
    let width = logits.len() / list(&expected["ids"]).len();
    let step = expected["step"].as_u64().unwrap() as usize;
    let ours = ids(&expected["positions"]).into_iter();
    let ours: Vec<_> =
        ours.flat_map(|at| logits[at as usize * width..][..width].iter().step_by(step)).collect();
    let theirs = serde_json::from_value::<Vec<Vec<f32>>>(expected["logits"].clone()).unwrap().concat();
    assert_eq!(ours.len(), theirs.len());
    ours.into_iter().zip(theirs).map(|(ours, theirs)| (ours - theirs).abs()).max_by(f32::total_cmp).unwrap()
}

pub fn logits(weights: &dyn Weights, ids: &[u32]) -> Vec<f32> {
    let reference = Reference::new(weights);
    reference.logits(&reference.states(&[ids], &mut |_| ()).unwrap()[0]).unwrap()
}

/// Each variant of the architectures, with its logits.
pub fn variants() -> Vec<(String, Value)> {
    let Value::Object(all) = expected("tiny") else { panic!("it is an object") };
    all.into_iter().filter(|(name, _)| name != "transformers").collect()
}

#[test]
fn every_variant_agrees_with_transformers() {
    for (name, expected) in variants() {
        let home = Home::with(&Tiny::of(expected["config"].clone()), "");
        let distance = distance(&logits(&open(&home.path("model")), &ids(&expected["ids"])), &expected);
        assert!(distance < 1e-4, "{name}: {distance}");
    }
}

#[test]
fn windows_in_one_pass_do_not_see_each_other() {
    let home = Home::with(&Tiny::granite(), "");
    let checkpoint = open(&home.path("model"));
    let states = |windows: &[&[u32]]| Reference::new(&checkpoint).states(windows, &mut |_| ()).unwrap();
    let (alone, second) = (states(&[&[5, 6, 7]]).remove(0), states(&[&[1, 2, 3, 4], &[5, 6, 7]]).remove(1));
    assert!(alone.len() == second.len() && alone.iter().zip(second).all(|(a, b)| (a - b).abs() < 1e-5));
}
