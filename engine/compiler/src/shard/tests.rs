//! Every valid split of a model must cover each weight the right number of times.

use std::collections::HashMap;

use enginery_model::{Description, Part, Role};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::json;

use super::*;

const HEAD_SIZE: usize = 2;
const CASES: u32 = 1500;

#[derive(Debug, Clone)]
struct Case {
    model: Description,
    split: Split,
    alignment: ShardAlignment,
}

/// One weight of a model.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Cell {
    role: Role,
    row: usize,
    column: usize,
}

prop_compose! {
    fn models()(
        kv_heads in 1..=4usize,
        queries_per_kv_head in select(vec![1, 2, 4]),
        experts in select(vec![0, 4, 6]),
        vocabulary in select(vec![7, 12]),
        hidden in select(vec![6, 8]),
        width in select(vec![8, 12]),
        layers in select(vec![1, 4, 5, 6, 8]),
        has_biases in any::<bool>(),
        is_tied in any::<bool>(),
    ) -> Description {
        let config = json!({
            "model_type": if experts > 0 { "mixtral" } else { "llama" },
            "vocab_size": vocabulary,
            "hidden_size": hidden,
            "intermediate_size": width,
            "num_hidden_layers": layers,
            "num_attention_heads": kv_heads * queries_per_kv_head,
            "num_key_value_heads": kv_heads,
            "head_dim": HEAD_SIZE,
            "attention_bias": has_biases,
            "tie_word_embeddings": is_tied,
            "num_local_experts": experts,
            "num_experts_per_tok": 2,
        });
        Description::from_config(config.as_object().unwrap().clone()).unwrap()
    }
}

/// A list that is mostly left empty, because few random ones are valid.
fn optional_list(length: usize, max: usize) -> impl Strategy<Value = Vec<usize>> {
    prop_oneof![7 => Just(Vec::new()), 3 => prop::collection::vec(0..=max, length)]
}

prop_compose! {
    fn splits()(pipeline in 1..=4usize)(
        tensor in 1..=4usize,
        pipeline in Just(pipeline),
        expert in 1..=2usize,
        virtual_pipeline in 1..=2usize,
        layers_per_stage in optional_list(pipeline, 4),
        noop_layers in optional_list(2, 8),
        experts_apart in any::<bool>(),
        embedding in select(vec![None, Some(Axis::Vocabulary), Some(Axis::Hidden)]),
        shares_head in any::<bool>(),
        vocabulary_multiple in 1..=3usize,
    ) -> Split {
        Split {
            tensor, pipeline, expert, virtual_pipeline, layers_per_stage, noop_layers, experts_apart, embedding,
            shares_head, vocabulary_multiple,
        }
    }
}

fn valid_cases() -> impl Strategy<Value = Case> {
    let cases = (models(), splits(), 1..=2usize).prop_map(|(model, mut split, columns)| {
        split.shares_head &= model.tied_head;
        Case { model, split, alignment: ShardAlignment { rows: 1, columns } }
    });
    cases
        .prop_filter("the split is valid", |case| case.split.validate(&case.model, case.alignment).is_empty())
}

fn config() -> ProptestConfig {
    ProptestConfig {
        cases: CASES,
        max_local_rejects: 1000 * CASES,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

fn cells(shard: &TensorShard) -> impl Iterator<Item = Cell> {
    let role = shard.role;
    shard
        .rows
        .clone()
        .flat_map(move |row| shard.columns.clone().map(move |column| Cell { role, row, column }))
}

/// How many ranks must hold each weight of the role.
fn expected_copies(model: &Description, split: &Split, role: Role) -> usize {
    let expert_groups = split.world_size() / split.pipeline / split.tensor;
    match (role, role.part()) {
        (Role::Expert { .. }, _) => 1,
        (Role::Head, _) => expert_groups,
        (Role::Embedding, _) if split.embedding.is_some() => expert_groups,
        (_, Some(Part::Key | Part::Value)) => {
            expert_groups * split.kv_heads(model) / model.attention().kv_heads
        }
        (Role::Bias { part: Part::Output, .. }, _) => expert_groups * split.tensor,
        (_, Some(Part::Query | Part::Output | Part::Gate | Part::Up | Part::Down)) => expert_groups,
        _ => expert_groups * split.tensor,
    }
}

/// The whole tensor, with the rows that pad a split vocabulary.
fn padded_tensor(model: &Description, split: &Split, role: Role) -> TensorShard {
    let mut whole = TensorShard::whole(model, role);
    if role == Role::Head || (role == Role::Embedding && split.embedding == Some(Axis::Vocabulary)) {
        whole.rows.end = whole.rows.end.next_multiple_of(split.tensor * split.vocabulary_multiple);
    }
    whole
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn the_ranks_shares_join_to_the_whole_model(Case { model, split, alignment } in valid_cases()) {
        let mut copies = HashMap::<Cell, usize>::new();
        for share in split.ranks().flat_map(|rank| split.shares(&model, rank)) {
            if !share.role.is_vector() && share.role.layer().is_some() {
                prop_assert_eq!(share.columns.start % alignment.columns, 0);
                prop_assert_eq!(share.columns.end % alignment.columns, 0);
            }
            for cell in cells(&share) {
                *copies.entry(cell).or_default() += 1;
            }
        }
        let mut roles: Vec<Role> = model.roles().collect();
        if model.tied_head && split.has_own_head() {
            roles.push(Role::Head);
        }
        for role in roles {
            let expected = expected_copies(&model, &split, role);
            for cell in cells(&padded_tensor(&model, &split, role)) {
                prop_assert_eq!(copies.remove(&cell), Some(expected), "{:?}", cell);
            }
        }
        prop_assert!(copies.is_empty());
    }

    #[test]
    fn each_query_head_has_its_kv_head_on_its_rank(Case { model, split, .. } in valid_cases()) {
        let queries_per_kv_head = model.attention().heads / model.attention().kv_heads;
        for rank in split.ranks() {
            let share = |part| split.share(&model, Role::Weight { layer: 0, part }, rank);
            for query_row in share(Part::Query).rows.step_by(HEAD_SIZE) {
                let kv_head = query_row / HEAD_SIZE / queries_per_kv_head;
                prop_assert!(share(Part::Key).rows.contains(&(kv_head * HEAD_SIZE)));
            }
            prop_assert_eq!(share(Part::Output).columns, share(Part::Query).rows);
        }
    }

    #[test]
    fn layers_stay_in_order(Case { model, split, .. } in valid_cases()) {
        let mut layers = Vec::new();
        for round in 0..split.virtual_pipeline {
            for stage in 0..split.pipeline {
                let virtual_stages = split.virtual_stages(model.layers.len(), stage);
                layers.extend(virtual_stages[round].iter().map(|placed| placed.layer));
            }
        }
        prop_assert_eq!(layers, Vec::from_iter(0..model.layers.len()));
    }
}

/// The properties would also hold if only simple splits passed the filter.
#[test]
fn the_valid_cases_include_each_kind_of_split() {
    let mut runner = TestRunner::new(config());
    let strategy = valid_cases();
    let cases: Vec<Case> = (0..CASES).map(|_| strategy.new_tree(&mut runner).unwrap().current()).collect();
    let count = |is_of_kind: fn(&Case) -> bool| cases.iter().filter(|case| is_of_kind(case)).count();
    assert!(count(|case| case.split.virtual_pipeline > 1) >= 5);
    assert!(count(|case| !case.split.noop_layers.is_empty()) >= 5);
    assert!(count(|case| case.split.layers_per_stage.len() > 1) >= 5);
    assert!(count(|case| case.split.expert > 1) >= 5);
    assert!(count(|case| case.split.tensor > case.model.attention().kv_heads) >= 5);
}

#[test]
fn virtual_stages_interleave_and_no_op_layers_leave_gaps() {
    let placed = |place, layer| PlacedLayer { place, layer };
    let split = Split { pipeline: 2, virtual_pipeline: 2, noop_layers: vec![1, 6], ..Split::default() };
    assert_eq!(split.virtual_stages(6, 0), [vec![placed(0, 0)], vec![placed(0, 3), placed(1, 4)]]);
    assert_eq!(split.virtual_stages(6, 1), [vec![placed(0, 1), placed(1, 2)], vec![placed(1, 5)]]);
    assert_eq!(Split { pipeline: 4, ..Split::default() }.stage_sizes(30), [8, 8, 7, 7]);
}
