//! A real Llama whose next token depends on the last one alone, so that a test knows every reply.
//!
//! | a prompt that ends in | is followed by |
//! |---|---|
//! | `:`, as every chat does | `HI!` |
//! | `1` | `END.` |
//! | `2` | `W`, then `?\n` as one token, then `X` |
//! | `3` | `🙂`, as four tokens |
//! | `4` | `K`, then the second end token |
//! | `5` | `<think>T` |
//! | `6` | a filler token if it could be chosen, else `F` |
//! | `7` | one of [`ODDS`] |
//! | any other | the alphabet, for ever |

use super::tokenizer::{END_OF_TURN, EOS, FILLER, QUESTION_NEWLINE, THINK};
use super::{Tiny, json};

pub const ODDS: [(char, f32); 4] = [('A', 0.5), ('B', 0.3), ('C', 0.15), ('G', 0.05)];
const SIZE: usize = 288;
const CERTAIN: f32 = 30.0;

pub fn new() -> Tiny {
    saying("HI!")
}

/// With another reply to chats, in signs that no other script uses.
pub fn saying(greeting: &str) -> Tiny {
    build(&greeting.bytes().map(u32::from).collect::<Vec<_>>(), 32)
}

/// Its reply to chats is these words, each of which is an added token.
pub fn scripted(words: &[&str], template: &str) -> Tiny {
    let new = words.iter().filter(|word| **word != "<think>").zip(THINK + 1..);
    let id = |word| new.clone().find(|(other, _)| *other == word).map_or(THINK, |(_, id)| id);
    let mut model = build(&words.iter().map(id).collect::<Vec<_>>(), 32);
    model.edit("tokenizer.json", |tokenizer| {
        let added = tokenizer["added_tokens"].as_array_mut().unwrap();
        for (word, id) in new.clone() {
            added.push(added[3].clone());
            let last = added.last_mut().unwrap();
            (last["id"], last["content"]) = (id.into(), (*word).into());
        }
    });
    model.edit("tokenizer_config.json", |config| config["chat_template"] = template.into());
    model
}

/// With a feed-forward width that three ranks can share.
pub fn for_three() -> Tiny {
    build(&b"HI!".map(u32::from), 96)
}

/// After each of [`ODDS`] it says `7` again. `width` only makes it larger.
pub fn gambler(width: usize) -> Tiny {
    let mut model = build(&[b'H'.into()], width);
    let head = model.tensor("lm_head.weight");
    for (letter, _) in ODDS {
        head.swap(usize::from(b'a') * SIZE + letter as usize, usize::from(b'7') * SIZE + letter as usize);
    }
    model
}

fn build(greeting: &[u32], width: usize) -> Tiny {
    let mut model = Tiny::with(json!({
        "hidden_size": SIZE, "num_attention_heads": 9, "num_key_value_heads": 1, "num_hidden_layers": 1,
        "intermediate_size": width, "max_position_embeddings": 65_536,
    }));
    for name in ["model.layers.0.self_attn.o_proj.weight", "model.layers.0.mlp.down_proj.weight"] {
        model.tensor(name).fill(0.0);
    }
    // The head then sees a single 1, at the last token's id.
    model.tensor("model.norm.weight").fill((SIZE as f32).powf(-0.5));
    for (index, weight) in model.tensor("model.embed_tokens.weight").iter_mut().enumerate() {
        *weight = f32::from(index / SIZE == index % SIZE);
    }

    let bytes = |text: &str| text.bytes().map(u32::from).collect::<Vec<_>>();
    let scripts = [
        bytes("abcdefghijklmnopqrstuvwxyza"),
        [bytes("1END."), vec![EOS]].concat(),
        [bytes("2W"), vec![QUESTION_NEWLINE], bytes("X"), vec![EOS]].concat(),
        [bytes("3🙂"), vec![EOS]].concat(),
        [bytes("4K"), vec![END_OF_TURN]].concat(),
        [bytes("5"), vec![THINK], bytes("T"), vec![EOS]].concat(),
        [bytes("6F"), vec![EOS]].concat(),
        [bytes(":"), greeting.into(), vec![EOS]].concat(),
    ];
    let mut next = [u32::from(b'a'); SIZE];
    scripts.iter().flat_map(|script| script.windows(2)).for_each(|pair| next[pair[0] as usize] = pair[1]);
    let head = model.tensor("lm_head.weight");
    head.fill(0.0);
    let mut set = |last: u32, next: u32, logit: f32| head[next as usize * SIZE + last as usize] = logit;
    (0..)
        .zip(next)
        .filter(|(last, _)| *last != u32::from('7'))
        .for_each(|(last, next)| set(last, next, CERTAIN));
    set('6'.into(), FILLER, 2.0 * CERTAIN);
    ODDS.into_iter().for_each(|(next, odds)| set('7'.into(), next.into(), CERTAIN + odds.ln()));
    model
}
