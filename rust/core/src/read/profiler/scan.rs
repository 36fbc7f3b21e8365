//! Streams a trace, searching for the names that matter and decoding only the events around them.
//!
//! Skipping the rest unparsed is what makes it fast, and also what lets it pass the invalid JSON
//! that torch writes.

use std::io::{ErrorKind, Read};
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, Input, MatchKind};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Deserializer, Value};

use super::events::{Found, METADATA_KEYS, Raw};
use crate::model::FileProblem;
use crate::read::Depth;

/// Small enough to stay in the CPU's cache between the read and the search.
const CHUNK: usize = 256 << 10;
/// Kept from the chunk before: where keys are sorted, an event's arguments precede its name.
const LOOK_BEHIND: usize = 32 << 10;
const MAX_EVENT: usize = 16 << 20;
/// Far above any real trace, and what bounds the memory that one file can take.
const MAX_SPANS: usize = 1 << 19;

/// Parts of event names, chosen to be rare; then the metadata keys; then what only tables need, of
/// any trace and of a scoped one.
const NEEDLES: [&str; 15] = [
    "cclKernel",
    "cclDevKernel",
    "ccl:",
    "cclx:",
    "gloo:",
    "c10d::",
    "d_param_comms",
    "Step#",
    "butedInfo\"",
    "baseTimeNanoseconds\"",
    "host_name\"",
    "tracediff\"",
    "traceEvents\"",
    "engine::evaluate_function",
    "cpu_op\"",
];

static SEARCHERS: LazyLock<[AhoCorasick; 3]> = LazyLock::new(|| {
    [NEEDLES.len() - 2, NEEDLES.len() - 1, NEEDLES.len()].map(|count| {
        AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostFirst)
            .build(&NEEDLES[..count])
            .expect("valid needles")
    })
});

/// The data ran out before the thing at a hit did.
struct NeedsMore;

pub fn scan(input: &mut dyn Read, depth: Depth) -> Result<Found, FileProblem> {
    let searcher = |found: &Found| match depth {
        Depth::Verdict | Depth::Numbers => &SEARCHERS[0],
        Depth::Tables => &SEARCHERS[1 + usize::from(found.is_scoped())],
    };
    let mut found = Found::default();
    let mut buffer = vec![0; CHUNK + LOOK_BEHIND];
    let (mut filled, mut position) = (0, 0);
    loop {
        let at_end = fill(input, &mut buffer, &mut filled)?;
        let data = &buffer[..filled];
        // A needle may straddle the end of the chunk.
        let mut resume = filled.saturating_sub(32).max(position);
        while let Some(hit) = searcher(&found).find(Input::new(data).range(position..)) {
            match decode(data, hit.start(), &mut found) {
                Ok(end) => position = end.max(hit.end()),
                Err(NeedsMore) if at_end || filled - hit.start() > MAX_EVENT => {
                    found.lost += usize::from(!at_end);
                    position = hit.end();
                }
                Err(NeedsMore) => {
                    resume = hit.start();
                    break;
                }
            }
            resume = resume.max(position);
        }
        if found.spans() > MAX_SPANS {
            return Err(FileProblem::TooManyEvents(MAX_SPANS));
        }
        if at_end {
            found.cut = !ends_whole(data);
            return Ok(found);
        }
        let dropped = resume.saturating_sub(LOOK_BEHIND);
        buffer.copy_within(dropped..filled, 0);
        (filled, position) = (filled - dropped, resume - dropped);
        if filled > buffer.len() / 2 {
            buffer.resize(2 * buffer.len(), 0);
        }
    }
}

/// Returns whether the input has ended.
fn fill(input: &mut dyn Read, buffer: &mut [u8], filled: &mut usize) -> Result<bool, FileProblem> {
    while *filled < buffer.len() {
        match input.read(&mut buffer[*filled..]) {
            Ok(0) => return Ok(true),
            Ok(count) => *filled += count,
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(true),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(false)
}

/// Decodes the event or the metadata that a hit belongs to, if any. Returns where to search on.
fn decode(data: &[u8], hit: usize, found: &mut Found) -> Result<usize, NeedsMore> {
    // Each needle lies within the first few bytes of its string.
    let near = hit.saturating_sub(12);
    let Some(quote) = memchr::memrchr(b'"', &data[near..hit]).map(|offset| near + offset) else {
        return Ok(hit);
    };
    if !data[quote + 1..hit]
        .iter()
        .all(|&byte| byte.is_ascii_alphabetic() || byte == b':')
    {
        return Ok(hit);
    }
    let before = data[quote.saturating_sub(64)..quote].trim_ascii_end();
    let key = before
        .strip_suffix(b":")
        .unwrap_or_default()
        .trim_ascii_end();
    if key.ends_with(b"\"name\"") || key.ends_with(b"\"cat\"") {
        return event(data, quote, found);
    }
    let Some(key) = METADATA_KEYS
        .iter()
        .find(|key| data[quote + 1..].starts_with(key.as_bytes()))
    else {
        return Ok(hit);
    };
    match data
        .get(quote + key.len() + 2..)
        .unwrap_or_default()
        .trim_ascii_start()
    {
        [] => return Err(NeedsMore),
        _ if *key == "traceEvents" => found.metadata(key, Value::Null),
        [b':', value @ ..] if !found.metadata.contains_key(*key) => {
            let mut values = Deserializer::from_slice(value).into_iter::<Value>();
            match values.next() {
                // A number that touches the end of the chunk may have more digits.
                Some(Ok(_)) if values.byte_offset() == value.len() => return Err(NeedsMore),
                Some(Ok(parsed)) => found.metadata(key, parsed),
                Some(Err(error)) if !error.is_eof() => {}
                _ => return Err(NeedsMore),
            }
        }
        _ => {}
    }
    Ok(hit)
}

/// The event is the nearest object before the name that reaches past it.
fn event(data: &[u8], name: usize, found: &mut Found) -> Result<usize, NeedsMore> {
    let floor = name.saturating_sub(LOOK_BEHIND);
    for start in memchr::memrchr_iter(b'{', &data[floor..name])
        .take(16)
        .map(|offset| floor + offset)
    {
        let mut objects = Deserializer::from_slice(&data[start..]).into_iter::<Raw>();
        match objects.next() {
            Some(Ok(raw)) if start + objects.byte_offset() > name => {
                found.event(raw);
                return Ok(start + objects.byte_offset());
            }
            // That is the event before; this one is damaged.
            Some(Ok(_)) => break,
            Some(Err(error)) if error.is_eof() => return Err(NeedsMore),
            _ if is_other_object(&data[start..], name - start) => return Ok(name),
            _ => {}
        }
    }
    found.lost += 1;
    Ok(name)
}

/// Whether this is a sound object with a name that is no event, such as the arguments of a thread's
/// label.
fn is_other_object(data: &[u8], name: usize) -> bool {
    let mut objects = Deserializer::from_slice(data).into_iter::<IgnoredAny>();
    matches!(objects.next(), Some(Ok(_))) && objects.byte_offset() > name
}

/// Whether the file's last bytes close the list of events and then the file's object.
fn ends_whole(tail: &[u8]) -> bool {
    let closes_events = |&bracket: &usize| {
        let rest = || b"{\"\":[".chain(&tail[bracket..]);
        matches!(
            tail[..bracket].trim_ascii_end().last(),
            Some(b'}' | b'[' | b',')
        ) && IgnoredAny::deserialize(&mut Deserializer::from_reader(rest())).is_ok()
    };
    // Metadata that follows the events can be longer than what is still in memory.
    let only_metadata_left = || tail.len() >= LOOK_BEHIND && !crate::read::contains(tail, "\"ph\"");
    tail.trim_ascii_end().ends_with(b"}")
        && (memchr::memrchr_iter(b']', tail)
            .take(256)
            .any(|at| closes_events(&at))
            || only_metadata_left())
}
