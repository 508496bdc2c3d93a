//! Random valid splits of random models must cover every weight the right number of times.

use std::collections::HashMap;

use enginery_model::{Description, Part, Role};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::json;

use super::*;

fn model(random: &mut StdRng) -> Description {
    let mut pick = |all: &[usize]| *all.choose(random).unwrap();
    let (kv_heads, sharers, experts) = (pick(&[1, 2, 3, 4]), pick(&[1, 2, 4]), pick(&[0, 4, 6]));
    let config = json!({
        "model_type": if experts > 0 { "mixtral" } else { "llama" }, "attention_bias": pick(&[0, 1]) == 1,
        "vocab_size": pick(&[7, 12]), "hidden_size": pick(&[6, 8]), "intermediate_size": pick(&[8, 12]),
        "num_hidden_layers": pick(&[1, 4, 5, 6, 8]), "num_attention_heads": kv_heads * sharers,
        "num_key_value_heads": kv_heads, "head_dim": 2, "tie_word_embeddings": pick(&[0, 1]) == 1,
        "num_local_experts": experts, "num_experts_per_tok": 2,
    });
    Description::from_config(config.as_object().unwrap().clone()).unwrap()
}

fn split(random: &mut StdRng, model: &Description) -> Split {
    let pipeline = random.random_range(1..=4);
    let list = |random: &mut StdRng, count, max| -> Vec<usize> {
        let is_given = random.random_bool(0.3);
        (0..count).filter(|_| is_given).map(|_| random.random_range(0..=max)).collect()
    };
    Split {
        tensor: random.random_range(1..=4),
        pipeline,
        expert: random.random_range(1..=2),
        virtual_pipeline: random.random_range(1..=2),
        layers_per_stage: list(random, pipeline, 4),
        noop_layers: list(random, 2, 8),
        experts_apart: random.random(),
        embedding: *[None, Some(Axis::Vocabulary), Some(Axis::Hidden)].choose(random).unwrap(),
        shares_head: model.tied_head && random.random(),
        vocabulary_multiple: random.random_range(1..=3),
    }
}

fn valid_splits() -> impl Iterator<Item = (Description, Split, ShardAlignment)> {
    let mut random = StdRng::seed_from_u64(7);
    let all = std::iter::repeat_with(move || {
        let (model, units) =
            (model(&mut random), ShardAlignment { rows: 1, columns: random.random_range(1..=2) });
        let split = split(&mut random, &model);
        (model, split, units)
    });
    all.filter(|(model, split, units)| split.validate(model, *units).is_empty()).take(1500)
}

#[test]
fn the_ranks_shares_join_to_the_whole_model() {
    let mut kinds = [0; 5];
    for (model, split, units) in valid_splits() {
        let mut copies_by_cell = HashMap::<(Role, usize, usize), usize>::new();
        for TensorShard { role, rows, columns } in split.ranks().flat_map(|rank| split.shares(&model, rank)) {
            if !role.is_vector() && role.layer().is_some() {
                assert!(columns.start % units.columns == 0 && columns.end % units.columns == 0, "{split:?}");
            }
            for cell in rows.flat_map(|row| columns.clone().map(move |column| (role, row, column))) {
                *copies_by_cell.entry(cell).or_default() += 1;
            }
        }
        let copies = split.world_size() / split.pipeline / split.tensor;
        for role in model.roles().chain((model.tied_head && split.has_own_head()).then_some(Role::Head)) {
            let TensorShard { mut rows, columns, .. } = TensorShard::whole(&model, role);
            let expected = match (role, role.part()) {
                (Role::Expert { .. }, _) => 1,
                (Role::Head, _) => copies,
                (Role::Embedding, _) if split.embedding.is_some() => copies,
                (_, Some(Part::Key | Part::Value)) => {
                    copies * split.kv_heads(&model) / model.attention().kv_heads
                }
                (Role::Bias { part: Part::Output, .. }, _) => copies * split.tensor,
                (_, Some(Part::Query | Part::Output | Part::Gate | Part::Up | Part::Down)) => copies,
                _ => copies * split.tensor,
            };
            if role == Role::Head || (role == Role::Embedding && split.embedding == Some(Axis::Vocabulary)) {
                rows.end = rows.end.next_multiple_of(split.tensor * split.vocabulary_multiple);
            }
            for cell in rows.flat_map(|row| columns.clone().map(move |column| (role, row, column))) {
                assert_eq!(copies_by_cell.remove(&cell), Some(expected), "{cell:?} of {split:?}");
            }
        }
        assert!(copies_by_cell.is_empty(), "{split:?}");
        let has = [
            split.virtual_pipeline > 1,
            !split.noop_layers.is_empty(),
            split.layers_per_stage.len() > 1,
            split.expert > 1,
            split.tensor > model.attention().kv_heads,
        ];
        kinds.iter_mut().zip(has).for_each(|(count, has)| *count += usize::from(has));
    }
    assert!(kinds.iter().all(|count| *count >= 5), "{kinds:?}");
}

#[test]
fn each_query_head_has_its_own_kv_head_on_its_rank_and_layers_stay_in_order() {
    for (model, split, _) in valid_splits() {
        for rank in split.ranks() {
            let share = |part| split.share(&model, Role::Weight { layer: 0, part }, rank);
            for head in share(Part::Query).rows.step_by(2).map(|row| row / 2) {
                let row = 2 * (head / (model.attention().heads / model.attention().kv_heads));
                assert!(share(Part::Key).rows.contains(&row), "{split:?}");
            }
            assert_eq!(share(Part::Output).columns, share(Part::Query).rows);
        }
        let stages =
            (0..split.virtual_pipeline).flat_map(|run| (0..split.pipeline).map(move |stage| (run, stage)));
        let layers =
            stages.flat_map(|(run, stage)| split.virtual_stages(model.layers.len(), stage).swap_remove(run));
        assert!(layers.map(|(_, layer)| layer).eq(0..model.layers.len()), "{split:?}");
    }
}

#[test]
fn virtual_stages_interleave_and_no_op_layers_leave_gaps() {
    let split = Split { pipeline: 2, virtual_pipeline: 2, noop_layers: vec![1, 6], ..Split::default() };
    assert_eq!(split.virtual_stages(6, 0), [vec![(0, 0)], vec![(0, 3), (1, 4)]]);
    assert_eq!(split.virtual_stages(6, 1), [vec![(0, 1), (1, 2)], vec![(1, 5)]]);
    assert_eq!(Split { pipeline: 4, ..Split::default() }.stage_sizes(30), [8, 8, 7, 7]);
}
