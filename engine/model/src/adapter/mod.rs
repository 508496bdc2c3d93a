//! Adapters as `peft` saves them: LoRA, which is merged into the weights, and soft prompts.

mod experts;
mod keys;
mod lora;
mod merged;
mod settings;
mod soft_prompt;
mod targets;

pub use self::lora::{Lora, SavedTensor, is_stack_factor};
pub use self::soft_prompt::{SOFT_PROMPT_KEY, SOFT_PROMPT_TENSOR, read_soft_prompt};
