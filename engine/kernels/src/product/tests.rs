//! Holds each kernel to a plain product with the weights as ggml decodes them.

use llama_cpp_sys_2 as sys;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::{Kernel, Product, Use};
use crate::InstructionSet;
use crate::threads::run_on_threads;

fn types_with_kernels() -> Vec<sys::ggml_type> {
    (0..sys::GGML_TYPE_COUNT).filter(|kind| Kernel::new(InstructionSet::Avx2, *kind).is_some()).collect()
}

fn decode(kind: sys::ggml_type, row: &[u8], columns: usize) -> Vec<f32> {
    let mut aligned = vec![0_u32; row.len().div_ceil(4)];
    let mut weights = vec![0.0_f32; columns];
    // SAFETY: The row has `columns` weights of this type.
    unsafe {
        aligned.as_mut_ptr().cast::<u8>().copy_from(row.as_ptr(), row.len());
        match (*sys::ggml_get_type_traits(kind)).to_float {
            Some(to_float) => to_float(aligned.as_ptr().cast(), weights.as_mut_ptr(), columns as i64),
            None => weights.as_mut_ptr().copy_from(aligned.as_ptr().cast(), columns),
        }
    }
    weights
}

/// Any bytes whose weights are not absurdly large, so that every bit of a block is tried. Some blocks are zeros, and
/// some have mostly bits that are set, which are the largest codes.
fn random_block(kind: sys::ggml_type, random: &mut StdRng) -> Vec<u8> {
    // SAFETY: The calls take no pointers.
    let (bytes, weights) = unsafe { (sys::ggml_type_size(kind), sys::ggml_blck_size(kind) as usize) };
    loop {
        let mut block = vec![0; bytes];
        match random.random_range(0..8) {
            0 => {}
            1 => block.fill_with(|| if random.random_bool(0.9) { 0xff } else { random.random() }),
            2 => block.fill_with(|| if random.random_bool(0.9) { 0x80 } else { random.random() }),
            _ => random.fill(&mut block[..]),
        }
        if decode(kind, &block, weights).iter().all(|weight| weight.abs() < 100.0) {
            return block;
        }
    }
}

/// Activations that rounding does not change: in each 32, integers up to 127 times one power of two.
fn exact_activations(columns: usize, random: &mut StdRng) -> Vec<f32> {
    let mut activations = Vec::new();
    while activations.len() < columns {
        let scale = *[0.0, 1.0 / 64.0, 1.0, 4.0].choose(random).unwrap();
        let extreme = *[-127.0, 127.0].choose(random).unwrap();
        let is_saturated = random.random_bool(0.2);
        let mut part =
            [0; 32].map(|_| if is_saturated { extreme } else { random.random_range(-127..=127) as f32 });
        part[random.random_range(0..32)] = extreme;
        activations.extend(part.map(|code| code * scale));
    }
    activations.truncate(columns);
    activations
}

struct Case {
    kind: sys::ggml_type,
    rows: usize,
    columns: usize,
    /// The rows of all matrices, as a GGUF has them.
    weights: Vec<Vec<u8>>,
    inputs: Vec<Vec<f32>>,
    /// Each is a matrix and an input.
    uses: Vec<(usize, usize)>,
}

impl Case {
    fn random(kind: sys::ggml_type, input_count: usize, matrices: usize, random: &mut StdRng) -> Self {
        // SAFETY: The call takes no pointers.
        let block_weights = unsafe { sys::ggml_blck_size(kind) } as usize;
        let blocks = if block_weights == 1 { random.random_range(1..70) } else { random.random_range(1..4) };
        let rows = *[1, 15, 16, 17, 32, 33, 70].choose(random).unwrap();
        let columns = blocks * block_weights;
        let mut random_row = || (0..blocks).flat_map(|_| random_block(kind, random)).collect();
        let weights = (0..matrices * rows).map(|_| random_row()).collect();
        let inputs = (0..input_count).map(|_| exact_activations(columns, random)).collect();
        let mut uses: Vec<_> =
            (0..input_count).map(|input| (random.random_range(0..matrices), input)).collect();
        uses.sort();
        Self { kind, rows, columns, weights, inputs, uses }
    }

    fn compute(&self, set: InstructionSet, threads: usize) -> Vec<f32> {
        let kernel = Kernel::new(set, self.kind).unwrap();
        let layout = kernel.layout(self.columns);
        let mut packed = Vec::new();
        for matrix in self.weights.chunks(self.rows) {
            let start = packed.len();
            for rows in matrix.chunks(layout.panel_rows) {
                let mut panel = vec![0xff; layout.panel_bytes()];
                layout.pack_panel(&rows.concat(), &mut panel);
                packed.extend(panel);
            }
            for (index, row) in matrix.iter().enumerate() {
                let mut unpacked = vec![0; row.len()];
                layout.unpack_row(&packed[start..], index, &mut unpacked);
                assert_eq!(&unpacked, row);
            }
        }

        // The last result is beyond all rows, and must stay as it is.
        let mut results = vec![-1.0; self.uses.len() * self.rows + 1];
        let output = results.as_mut_ptr();
        let to_use = |(index, (matrix, input)): (usize, &(usize, usize))| Use {
            matrix: *matrix,
            input: *input,
            output: output.wrapping_add(index * self.rows),
        };
        let mut shared = vec![0_u32; self.inputs.len() * self.columns / 2];
        let product = Product {
            kernel,
            weights: packed.as_ptr(),
            rows: self.rows,
            columns: self.columns,
            inputs: &Vec::from_iter(self.inputs.iter().map(|input| input.as_ptr())),
            uses: &Vec::from_iter(self.uses.iter().enumerate().map(to_use)),
            shared: shared.as_mut_ptr().cast(),
        };
        // SAFETY: The set is available, and all sizes are as the product says.
        run_on_threads(threads, |thread| unsafe { product.compute(thread) });
        assert_eq!(results.pop(), Some(-1.0));
        results
    }

    /// Checks the results, which may be off by `activation_error` times the largest of each 32 activations.
    fn check(&self, results: &[f32], activation_error: f64, label: &str) {
        let weights: Vec<Vec<f32>> =
            self.weights.iter().map(|row| decode(self.kind, row, self.columns)).collect();
        let largest =
            |numbers: &[f32]| numbers.iter().fold(0.0, |most, number| f64::from(number.abs()).max(most));
        for (index, result) in results.iter().enumerate() {
            let (matrix, input) = self.uses[index / self.rows];
            let row = &weights[matrix * self.rows + index % self.rows];
            let input = &self.inputs[input];
            let expected: f64 = row.iter().zip(input).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum();
            let parts = row.chunks(32).zip(input.chunks(32));
            let magnitude: f64 = parts.map(|(row, input)| 32.0 * largest(row) * largest(input)).sum();
            let error = (f64::from(*result) - expected).abs();
            assert!(
                error <= (1e-6 + activation_error) * magnitude + 1e-30,
                "{label}: {result} is not {expected}"
            );
        }
    }
}

#[test]
fn every_type_and_instruction_set_gives_the_plain_product_on_any_number_of_threads() {
    let mut random = StdRng::seed_from_u64(28);
    assert_eq!(types_with_kernels().len(), 16);
    for kind in types_with_kernels() {
        for (inputs, matrices) in
            [(1, 1), (2, 1), (3, 1), (4, 1), (5, 1), (8, 1), (11, 1), (31, 1), (2, 3), (70, 3)]
        {
            let case = Case::random(kind, inputs, matrices, &mut random);
            let mut first_results = None;
            for set in InstructionSet::available() {
                let label = format!("type {kind}, {set:?}, {inputs} inputs");
                let results = case.compute(set, 1);
                case.check(&results, 0.0, &label);
                assert_eq!(case.compute(set, 3), results, "{label}");
                assert_eq!(*first_results.get_or_insert(results.clone()), results, "{label}");
            }
        }
    }
}

#[test]
fn a_token_s_result_does_not_depend_on_the_others_in_its_batch() {
    let mut random = StdRng::seed_from_u64(28);
    for kind in types_with_kernels() {
        let mut case = Case::random(kind, 40, 1, &mut random);
        for activation in case.inputs.iter_mut().flatten() {
            *activation = random.random_range(-3.0..3.0);
        }
        for set in InstructionSet::available() {
            let together = case.compute(set, 2);
            case.check(&together, 0.5 / 127.0, &format!("type {kind}, {set:?}"));
            let alone = Case {
                uses: vec![(0, 0)],
                weights: case.weights.clone(),
                inputs: case.inputs[..1].into(),
                ..case
            };
            assert_eq!(alone.compute(set, 2), together[..case.rows]);
        }
    }
}

#[test]
fn an_activation_that_is_not_finite_spoils_the_result_and_extreme_ones_do_not() {
    let mut random = StdRng::seed_from_u64(28);
    for kind in types_with_kernels() {
        for set in InstructionSet::available() {
            let mut case = Case::random(kind, 1, 1, &mut random);
            for value in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                case.inputs[0][0] = value;
                assert!(
                    case.compute(set, 1).iter().all(|result| !result.is_finite()),
                    "type {kind}, {value}"
                );
            }
            for value in [1e30, f32::MIN_POSITIVE / 4.0] {
                case.inputs[0].fill(value);
                case.check(&case.compute(set, 1), 0.0, &format!("type {kind}, {set:?}, {value}"));
            }
        }
    }
}
