//! The fields that change a reply at OpenAI, vLLM or `llama-server`, and have no effect here. Ignoring one would give a
//! client another reply than it has asked for, so each is accepted only at the default that stands beside it.

use crate::fields::FieldDefaults;

pub const ON_BOTH_ROUTES: &FieldDefaults = &[
    ("best_of", "1"),
    ("modalities", r#"["text"]"#),
    ("audio", "null"),
    ("functions", "[]"),
    ("function_call", r#""none""#),
    ("moderation", "null"),
    ("guided_json", "null"),
    ("guided_regex", "null"),
    ("guided_choice", "null"),
    ("guided_grammar", "null"),
    ("structured_outputs", "null"),
    ("grammar", r#""""#),
    ("json_schema", "null"),
    ("bad_words", "[]"),
    ("allowed_token_ids", "null"),
    ("use_beam_search", "false"),
    ("include_stop_str_in_output", "false"),
    ("skip_special_tokens", "true"),
    ("prompt_logprobs", "null"),
    ("truncate_prompt_tokens", "null"),
    ("thinking_token_budget", "null"),
    ("n_predict", "-1"),
    ("repeat_penalty", "1"),
    ("typical_p", "1"),
    ("mirostat", "0"),
];

pub const IN_CHATS: &FieldDefaults = &[
    ("echo", "false"),
    ("suffix", r#""""#),
    ("add_generation_prompt", "true"),
    ("continue_final_message", "false"),
    ("add_special_tokens", "false"),
    ("chat_template", "null"),
    ("documents", "[]"),
];

pub const IN_PLAIN: &FieldDefaults = &[("tools", "[]"), ("add_special_tokens", "true")];
