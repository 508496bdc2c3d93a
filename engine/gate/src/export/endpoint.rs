//! The interface through which the gate sends requests to another runtime's server.

use enginery_model::Problem;

/// A runtime's OpenAI-compatible server. Every reply is greedy, and has at most `tokens` tokens.
pub trait RuntimeEndpoint {
    fn complete(&self, prompt: &[u32], tokens: u32, ignore_eos: bool) -> Result<EndpointReply, Problem>;
    fn chat(&self, question: &str, tokens: u32) -> Result<EndpointReply, Problem>;
}

pub struct EndpointReply {
    pub text: String,
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
}
