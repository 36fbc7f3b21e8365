//! torch profiler traces (Chrome JSON), from torch 1.13 on.

mod calls;
mod events;
mod scan;

use std::io::Read;

use super::{Depth, Format, Parsed, contains, is_json};
use crate::model::Trace;

pub(super) const FORMAT: Format = Format { recognises, read };

fn recognises(head: &[u8]) -> bool {
    const KEYS: [&str; 4] = ["\"traceEvents\"", "\"deviceProperties\"", "\"distributedInfo\"", "\"schemaVersion\""];
    is_json(head) && KEYS.iter().any(|key| contains(head, key))
}

fn read(input: &mut dyn Read, depth: Depth) -> Parsed {
    calls::build(scan::scan(input, depth)?).map(Vec::from_iter)
}

/// Parses the whole file as JSON. Slow, and here as the reference that the scanning reader must agree with.
pub fn read_plainly(json: &[u8]) -> Result<Option<Trace>, String> {
    let top: serde_json::Map<String, serde_json::Value> = serde_json::from_slice(json).map_err(|e| e.to_string())?;
    let mut found = events::Found::default();
    top.iter().for_each(|(key, value)| found.metadata(key, value.clone()));
    let events = top.get("traceEvents").and_then(serde_json::Value::as_array).into_iter().flatten();
    events.filter_map(|event| serde::Deserialize::deserialize(event).ok()).for_each(|event| found.event(event));
    calls::build(found)
}
