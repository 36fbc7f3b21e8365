//! The values that a condition read, as Python would print them.

use super::phrases::ranks;
use crate::evidence::AlignedJob;
use crate::evidence::chain::{Held, Link};
use crate::model::Value;
use crate::report;

const SIGNIFICANT_DIGITS: usize = 6;

pub fn of_link(job: &AlignedJob, link: &Link) -> Vec<report::Value> {
    let syntax = job.syntax(&link.at.file);
    let value = |held: &Held| {
        let is_length = matches!(held.value, Value::Length(_));
        Some(report::Value {
            name: if is_length {
                format!("len({})", held.name)
            } else {
                held.name.to_string()
            },
            value: text_among(held.value, &link.values, &syntax.strings)?,
            ranks: job.ranks(&held.traces),
        })
    };
    link.values.iter().filter_map(value).collect()
}

/// `step = 3 on rank 2, and 4 on ranks 0-1`, for each pair of values.
pub fn differing(job: &AlignedJob, pairs: &[Held]) -> Vec<String> {
    let side = |held: &Held| {
        Some(format!(
            "{} on {}",
            text_among(held.value, pairs, &[])?,
            ranks(job, &held.traces)
        ))
    };
    let sentence = |pair: &[Held]| {
        Some(format!(
            "{} = {}, and {}",
            pair[0].name,
            side(&pair[0])?,
            side(&pair[1])?
        ))
    };
    pairs.chunks_exact(2).filter_map(sentence).collect()
}

/// `loss = 0.4 on rank 0, 0.3 on rank 1`, for values of one name.
pub fn each(job: &AlignedJob, all: &[Held]) -> Option<String> {
    let sides = all.iter().filter_map(|held| {
        Some(format!(
            "{} on {}",
            text_among(held.value, all, &[])?,
            ranks(job, &held.traces)
        ))
    });
    Some(format!(
        "{} = {}",
        all.first()?.name,
        sides.collect::<Vec<_>>().join(", ")
    ))
}

/// A number gets all its digits where rounding would make it look like another.
fn text_among(value: Value, others: &[Held], literals: &[String]) -> Option<String> {
    let short = text(value, literals)?;
    let looks_alike =
        |other: &Held| other.value != value && text(other.value, literals).as_ref() == Some(&short);
    match value {
        Value::Float(bits) if others.iter().any(looks_alike) => {
            Some(format!("{:?}", f64::from_bits(bits)).to_lowercase())
        }
        _ => Some(short),
    }
}

/// Only a string's hash is recorded, so it is known only if it is one of the `literals`.
fn text(value: Value, literals: &[String]) -> Option<String> {
    Some(match value {
        Value::Unknown => return None,
        Value::None => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::Int(number) => number.to_string(),
        Value::Length(length) => length.to_string(),
        Value::Float(bits) => float(f64::from_bits(bits)),
        Value::Text(hash) => {
            let mut known = literals.iter().map(String::as_str).chain([""]);
            let literal = known.find(|literal| Value::of_text(literal) == value);
            literal.map_or(format!("a string (hash {hash:04x})"), |literal| {
                format!("{literal:?}")
            })
        }
        Value::KeyedText { hash, .. } => format!("a string (hash {hash:04x})"),
        Value::Object => "an object".into(),
    })
}

fn float(number: f64) -> String {
    let rounded = format!("{number:.*e}", SIGNIFICANT_DIGITS - 1)
        .parse()
        .unwrap_or(number);
    format!("{rounded:?}").to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_that_differ_look_different() {
        let all = [1_798_750_001.5_f64, 1_798_750_002.5].map(|number| Held {
            name: "t".into(),
            value: Value::Float(number.to_bits()),
            traces: Vec::new(),
        });
        assert_eq!(text_among(all[0].value, &all, &[]).unwrap(), "1798750001.5");
        assert_eq!(
            text_among(all[0].value, &all[..1], &[]).unwrap(),
            "1798750000.0"
        );
    }

    #[test]
    fn floats_are_short() {
        let texts = [0.142_857_142, 2.0, -1e-9, f64::NAN, f64::INFINITY].map(float);
        assert_eq!(texts, ["0.142857", "2.0", "-1e-9", "nan", "inf"]);
    }

    #[test]
    fn a_string_is_shown_only_if_the_source_holds_it() {
        let shown = |string| text(Value::of_text(string), &["train".into()]).unwrap();
        assert_eq!(shown("train"), "\"train\"");
        assert!(shown("secret").starts_with("a string (hash "));
    }
}
