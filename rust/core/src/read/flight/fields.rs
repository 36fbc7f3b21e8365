//! Picks the fields that matter out of a dump's entry, in any dump version.

use crate::read::tree::{Tree, Value};

/// An entry of any version has fewer keys.
const MAX_KEYS: usize = 64;

pub struct Entry {
    pub record_id: Option<i64>,
    pub local_id: Option<i64>,
    pub group: Value,
    pub seq: i64,
    pub op_id: Option<i64>,
    pub transfers: i64,
    pub name: Value,
    /// Input sizes and dtypes, then output sizes and dtypes.
    pub tensors: [Value; 4],
    pub frames: Value,
    pub created: i64,
    pub began: i64,
    pub finished: i64,
    /// On the GPU, in nanoseconds.
    pub duration: Option<i64>,
    pub started: bool,
    pub completed: bool,
    pub retired: bool,
}

/// In the order in which `Layout::entry` unpacks them.
const KEYS: [&str; 20] = [
    "record_id",
    "pg_id",
    "process_group",
    "collective_seq_id",
    "seq_id",
    "op_id",
    "p2p_seq_id",
    "profiling_name",
    "frames",
    "time_created_ns",
    "time_created_us",
    "time_discovered_started_ns",
    "time_discovered_completed_ns",
    "duration_ms",
    "state",
    "retired",
    "input_sizes",
    "input_dtypes",
    "output_sizes",
    "output_dtypes",
];

/// The keys of the entry before, each with its index in `KEYS`. A pickle stores a key once and
/// refers back to it, so the text seldom needs a second look.
pub struct Layout([(u32, u8); MAX_KEYS]);

impl Layout {
    pub fn new() -> Self {
        Self([(u32::MAX, KEYS.len() as u8); MAX_KEYS])
    }

    #[inline]
    pub fn entry(&mut self, tree: &Tree, dict: Value) -> Entry {
        let mut values = [Value::Null; KEYS.len() + 1];
        for ((key, value), known) in tree.raw_pairs(dict).zip(&mut self.0) {
            let Value::Text(id) = key else { continue };
            if id != known.0 {
                let name = tree.bytes(key);
                *known = (
                    id,
                    KEYS.iter()
                        .position(|key| key.as_bytes() == name)
                        .unwrap_or(KEYS.len()) as u8,
                );
            }
            values[usize::from(known.1)] = value;
        }
        let [
            record_id,
            local_id,
            group,
            seq,
            old_seq,
            op_id,
            transfers,
            name,
            frames,
            rest @ ..,
        ] = values;
        let [
            created,
            created_us,
            began,
            finished,
            duration,
            state,
            retired,
            tensors @ ..,
            _,
        ] = rest;
        let int = |value| tree.int(value);
        Entry {
            record_id: int(record_id),
            local_id: int(local_id),
            group,
            seq: int(seq).or(int(old_seq)).unwrap_or(0),
            op_id: int(op_id),
            transfers: int(transfers).unwrap_or(0),
            name,
            tensors,
            frames,
            created: int(created)
                .or(int(created_us).map(|micros| micros.saturating_mul(1000)))
                .unwrap_or(0),
            began: int(began).unwrap_or(0),
            finished: int(finished).unwrap_or(0),
            duration: tree.float(duration).and_then(nanoseconds),
            started: tree.bytes(state) == b"started",
            completed: tree.bytes(state) == b"completed",
            retired: retired == Value::True,
        }
    }
}

/// Inlined, it would multiply whatever a register holds for each entry that has no duration, which
/// is slow for some bit patterns.
#[inline(never)]
fn nanoseconds(milliseconds: f64) -> Option<i64> {
    (milliseconds >= 0.0).then_some((milliseconds * 1e6) as i64)
}
