//! The checkpoint, run in f32 by code that shares nothing with the runtime.
//!
//! A *window* is the tokens of one text, and a *role* names a tensor by its place in the model. All windows pass
//! through one layer before the next is read, so memory holds the activations and a few rows of weights, whatever the
//! model's size.

mod activation;
mod backward;
mod convolution;
mod cpu_matmul;
pub mod device;
mod fake_quantization;
mod forward;
mod gradient;
mod heads;
mod matmul;
mod matrix;
mod moments;
mod op;
mod op_input;
mod pooling;
mod prediction;
mod probe;
mod reference;
mod rope;
mod shared_kv;
mod simulation;
mod stream;
mod token_rows;

pub use self::convolution::{causal_convolution, causal_convolution_backward};
pub use self::fake_quantization::{FakeQuantization, QuantizerEffect};
pub use self::gradient::OnGradients;
pub use self::matmul::{matmul_by_role, matmul_streamed, matmul_transposed};
pub use self::matrix::{Matrix, dot};
pub use self::moments::second_moments;
pub use self::probe::{ExpertRoute, Probe, Routed};
pub use self::reference::Reference;
pub use self::rope::rope_frequency;
pub use self::simulation::{ActivationScale, Kernels, NumberType, Rounding};
pub use self::stream::Stream;
