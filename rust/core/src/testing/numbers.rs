//! The words of a script that are facts about numbers.
//!
//! - `weights(step=1,hash=5,gradient=6,lr=1,holders=added,role=buffer,nan)` is a round with one tensor.
//! - `loss(step=1,size=2)` is the size of a loss.
//! - `nan(step=1,parameter=w)` is a gradient that is NaN, or without a parameter the loss.
//! - `buffers(a,b)` is the order of a model's buffers.
//! - `declare(number=0,5)` declares an activation with this hash to be replicated.
//! - `shuffle(seed=1,epoch=0)` says how the first pass was shuffled.
//! - `read(5)` is the fingerprint of that pass's next batch.

use serde_json::{Value, json};

use super::script::Word;
use crate::model::{Summary, sorted};

pub fn fact(word: &Word) -> Value {
    let number = |key| word.get::<u32>(key).unwrap_or(0);
    let hash = |names: &[&str]| crc32fast::hash(names.concat().as_bytes());
    let summary = |value: u32| Summary::of_hash(value).scaled(value.min(1).into()).0;
    match word.name {
        "weights" => {
            let holders = word.get::<String>("holders").unwrap_or("declared".into());
            let role = word.get::<String>("role").unwrap_or("stepped".into());
            let size = if word.has("nan") {
                json!("nan")
            } else {
                json!({"power_of_two": 0})
            };
            let (weights, gradient) = (summary(number("hash")), summary(number("gradient")));
            json!({
                "fact": "check", "when": "step", "step": number("step"), "number": number("step"), "is_whole": false,
                "optimizer": 0, "elements": 100, "settings": [["lr", number("lr").to_string()]],
                "tensors": [["weight", role, holders, 1, 0, [100], null, size, false, weights, gradient]],
            })
        }
        "nan" => json!({
            "fact": "not_finite", "step": number("step"), "backward": number("step"), "is_nan": true,
            "parameter": word.get::<String>("parameter"),
        }),
        "loss" => {
            json!({"fact": "loss", "step": number("step"), "backward": number("step"), "size": number("size")})
        }
        "buffers" => json!({
            "fact": "layout", "model": "", "replicas": 1, "are_buffers": true, "first": [],
            "order": hash(&word.arguments), "names": hash(&sorted(word.arguments.clone())),
        }),
        "declare" => json!({
            "fact": "replicated", "at": [0, 1], "step": 0, "replicas": 1,
            "number": number("number"), "summary": summary(hash(&word.arguments[1..])),
        }),
        "read" => json!({"fact": "batch", "pass_id": 0, "hash": hash(&word.arguments)}),
        _ => json!({
            "fact": "shuffle", "pass_id": 0, "seed": number("seed"), "epoch": number("epoch"),
        }),
    }
}
