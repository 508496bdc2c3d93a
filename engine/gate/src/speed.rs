//! The check `speed`: how many tokens a second one client gets.

use std::time::{Duration, Instant};

use enginery_model::Problem;
use enginery_runtime::{InferenceServer, Request};

use crate::check::{Check, CheckName, three_digits};
use crate::limits::Limits;
use crate::replies::{PLAIN_PROMPT, greedy_request};

/// The length of the reply that is timed.
pub const TIMED_TOKENS: u32 = 32;
const WARMUP_TOKENS: u32 = 2;

pub fn check_server(server: &InferenceServer, limits: &Limits) -> Result<Check, Problem> {
    // The prompt has one token, so that all the time is spent on decoding.
    let mut prompt = server.text.tokenizer.encode_prompt(PLAIN_PROMPT)?;
    prompt.truncate(1);
    let request = |tokens| Request { ignore_eos: true, ..greedy_request(prompt.clone(), tokens) };
    server.generate(request(WARMUP_TOKENS))?;

    let start = Instant::now();
    let usage = server.generate(request(TIMED_TOKENS))?.usage;
    Ok(check_rate(usage.completion, start.elapsed(), limits))
}

/// Makes the check from a measurement. Without a minimum in the spec it only reports the rate.
pub fn check_rate(tokens: usize, elapsed: Duration, limits: &Limits) -> Check {
    let rate = tokens as f64 / elapsed.as_secs_f64();
    let hint = "use fewer bits in `quantization`, or lower `validate.min_tokens_per_second`; other load on the machine counts too";
    match limits.min_tokens_per_second {
        Some(minimum) => Check::at_least(CheckName::Speed, "tokens a second", rate, minimum, hint),
        None => Check::passed(CheckName::Speed, format!("{} tokens a second", three_digits(rate)))
            .with_value(rate, None),
    }
}
