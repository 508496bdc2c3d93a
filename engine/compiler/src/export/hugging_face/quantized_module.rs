//! The tensors of one quantized linear module, in compressed-tensors, AWQ or GPTQ.

use enginery_reference::NumberType;
use safetensors::Dtype;

use crate::export::artifact::Packing;
use crate::export::packing::{pack_words, to_signed, transpose, words_to_bytes};
use crate::export::scheme::{ActivationScheme, FloatType, Scheme};
use crate::export::tensor::{ExportTensor, Shares, rows};
use crate::quantize::{Codes, Granularity, PlainQuant};

/// The output that each field of an AWQ word holds.
const AWQ_ORDER: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];

pub struct QuantizedModule {
    pub name: String,
    pub matrix: Shares,
    pub plain: PlainQuant,
}

impl QuantizedModule {
    pub fn tensors(&self, packing: Packing, scheme: Scheme) -> Vec<ExportTensor> {
        match (packing, scheme.activations) {
            (Packing::CompressedTensors, Some(activations)) => self.compressed_with_activations(activations),
            (Packing::CompressedTensors, None) => self.compressed_weight_only(scheme.dtype),
            (Packing::Awq, _) => self.awq(),
            (Packing::Gptq, _) => self.gptq(),
        }
    }

    fn rows(&self) -> usize {
        rows(&self.matrix)
    }

    fn columns(&self) -> usize {
        self.matrix[0].columns.len()
    }

    fn groups(&self) -> usize {
        self.columns() / self.plain.group_size(self.columns())
    }

    /// The number of 32-bit words that hold this many codes.
    fn words_for(&self, codes: usize) -> usize {
        codes * self.plain.bits() / 32
    }

    fn field(&self, field: &str) -> String {
        format!("{}.{field}", self.name)
    }

    fn word_tensor(
        &self,
        field: &str,
        shape: [usize; 2],
        pack: impl Fn(Codes) -> Vec<u32> + Sync + 'static,
    ) -> ExportTensor {
        ExportTensor::packed(
            self.field(field),
            Dtype::I32,
            shape.into(),
            vec![self.matrix.clone()],
            move |codes| words_to_bytes(pack(codes)),
        )
    }

    fn scale_tensor(
        &self,
        field: &str,
        float: FloatType,
        shape: Vec<usize>,
        take: impl Fn(Codes) -> Vec<f32> + Sync + 'static,
    ) -> ExportTensor {
        ExportTensor::scales(self.field(field), float, shape, vec![self.matrix.clone()], move |_, codes| {
            take(codes)
        })
    }

    /// With quantized activations, each weight takes one byte.
    fn compressed_with_activations(&self, activations: ActivationScheme) -> Vec<ExportTensor> {
        let is_fp8 = self.plain.numbers == NumberType::Fp8;
        let dtype = if is_fp8 { Dtype::F8_E4M3 } else { Dtype::I8 };
        let pack = move |codes: Codes| if is_fp8 { codes.codes } else { to_signed(&codes.codes, 8) };
        let scale_shape =
            if self.plain.granularity == Granularity::Channel { vec![self.rows(), 1] } else { vec![1] };
        let scale_count = scale_shape[0];
        let mut tensors = vec![
            ExportTensor::packed(
                self.field("weight"),
                dtype,
                vec![self.rows(), self.columns()],
                vec![self.matrix.clone()],
                pack,
            ),
            self.scale_tensor("weight_scale", FloatType::Float32, scale_shape, move |codes| {
                codes.scales[..scale_count].into()
            }),
        ];
        if !activations.per_token {
            let role = self.matrix[0].role;
            tensors.push(ExportTensor::filled(
                self.field("input_scale"),
                FloatType::Float32,
                vec![1],
                move |source| source.input_scale(role),
            ));
        }
        tensors
    }

    fn compressed_weight_only(&self, dtype: FloatType) -> Vec<ExportTensor> {
        let bits = self.plain.bits();
        let shape = [self.rows(), self.columns()];
        let shape_bytes = move || shape.map(|size| (size as u64).to_le_bytes()).concat();
        let mut tensors = vec![
            self.word_tensor("weight_packed", [self.rows(), self.words_for(self.columns())], move |codes| {
                pack_words(&codes.codes, bits)
            }),
            self.scale_tensor("weight_scale", dtype, vec![self.rows(), self.groups()], |codes| codes.scales),
            ExportTensor::constant(self.field("weight_shape"), Dtype::I64, vec![2], shape_bytes),
        ];
        if !self.plain.symmetric {
            // The zero points are packed down the columns.
            let column_words = self.words_for(self.rows());
            let pack = move |codes: Codes| {
                transpose(
                    &pack_words(&transpose(&codes.zero_points, codes.groups_per_row), bits),
                    column_words,
                )
            };
            tensors.push(self.word_tensor("weight_zero_point", [column_words, self.groups()], pack));
        }
        tensors
    }

    /// AWQ and GPTQ store a matrix as inputs by outputs.
    fn transposed_scales(&self) -> ExportTensor {
        self.scale_tensor("scales", FloatType::Float16, vec![self.groups(), self.rows()], |codes| {
            transpose(&codes.scales, codes.groups_per_row)
        })
    }

    fn awq(&self) -> Vec<ExportTensor> {
        let output_words = self.words_for(self.rows());
        vec![
            self.word_tensor("qweight", [self.columns(), output_words], |codes| {
                awq_words(&codes.codes, codes.columns)
            }),
            self.word_tensor("qzeros", [self.groups(), output_words], |codes| {
                awq_words(&codes.zero_points, codes.groups_per_row)
            }),
            self.transposed_scales(),
        ]
    }

    fn gptq(&self) -> Vec<ExportTensor> {
        let plain = self.plain;
        let columns = self.columns();
        let input_words = self.words_for(columns);
        let pack_codes = move |codes: Codes| transpose(&pack_words(&codes.codes, plain.bits()), input_words);
        // Version 1 of the format stores each zero point minus one, so it cannot hold a zero point of 0. Only symmetric
        // weights never have one, so asymmetric weights are written as version 2, which subtracts nothing.
        let pack_zero_points = move |codes: Codes| {
            let stored: Vec<u8> =
                codes.zero_points.iter().map(|zero| zero - u8::from(plain.symmetric)).collect();
            pack_words(&transpose(&stored, codes.groups_per_row), plain.bits())
        };
        let group_indices = move || {
            words_to_bytes((0..columns).map(|column| (column / plain.group_size(columns)) as u32).collect())
        };
        vec![
            self.word_tensor("qweight", [input_words, self.rows()], pack_codes),
            self.word_tensor("qzeros", [self.groups(), self.words_for(self.rows())], pack_zero_points),
            self.transposed_scales(),
            ExportTensor::constant(self.field("g_idx"), Dtype::I32, vec![columns], group_indices),
        ]
    }
}

fn awq_words(codes: &[u8], columns: usize) -> Vec<u32> {
    let transposed = transpose(codes, columns);
    let fields: Vec<u8> =
        transposed.chunks(8).flat_map(|word| AWQ_ORDER.map(|output| word[output])).collect();
    pack_words(&fields, 4)
}
