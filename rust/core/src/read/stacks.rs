//! The side file in which faulthandler writes a recorded process's stacks when Python itself
//! cannot.

use std::io::Read;

use super::{Depth, Format, Parsed, unpack};
use crate::model::{Ending, Frame, Role, Snapshot, Source, Trace};

pub const FORMAT: Format = Format {
    recognises: |head| head.starts_with(OPENING.as_bytes()),
    read,
    max_bytes: MAX_BYTES,
};
const MAX_BYTES: u64 = 16 << 20;
/// Followed by the token of the process.
const OPENING: &str = "tracediff stacks ";

fn read(input: &mut dyn Read, _: Depth) -> Parsed {
    let mut bytes = Vec::new();
    unpack::read_all(input, MAX_BYTES, &mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let mut trace = Trace {
        source: Source::Stacks,
        ..Trace::default()
    };
    let mut stack = Vec::new();
    for line in text.lines().map(str::trim) {
        if let Some(token) = line.strip_prefix(OPENING) {
            trace.identity.token = token.into();
        } else if let Some(reason) = line.strip_prefix("Fatal Python error: ") {
            trace.ending = Some(Ending::Crashed {
                reason: reason.into(),
            });
        } else if line.ends_with("(most recent call first):") && !line.contains("C stack trace") {
            // The main thread comes last, but for the C stack that Python 3.14 adds.
            stack.clear();
        } else {
            stack.extend(frame(line));
        }
    }
    let waiting = stack
        .first()
        .is_some_and(|frame: &Frame| frame.is(Role::Distributed));
    trace.snapshot = (!stack.is_empty()).then_some(Snapshot {
        stack,
        waiting,
        waits_for_device: false,
    });
    Ok(vec![trace])
}

/// `File "train.py", line 12 in main`
fn frame(line: &str) -> Option<Frame> {
    let (file, rest) = line.strip_prefix("File \"")?.rsplit_once("\", line ")?;
    let (number, function) = rest.split_once(" in ")?;
    Some(Frame::guessed(file, number.parse().ok()?, function))
}

#[cfg(test)]
mod tests {
    use crate::read::{Depth, read_bytes};

    #[test]
    fn the_c_stack_that_python_3_14_adds_does_not_erase_the_python_one() {
        let text = "tracediff stacks token0\nFatal Python error: Aborted\n\n\
            Current thread 0x7f [python] (most recent call first):\n  \
            File \"train.py\", line 12 in main\n\n\
            Current thread's C stack trace (most recent call first):\n  \
            Binary file \"libc.so.6\", at abort+0xd3 [0x7f]\n";
        let trace = read_bytes("stacks", text.as_bytes(), Depth::Verdict)
            .traces
            .remove(0);
        let lines: Vec<u32> = trace
            .snapshot
            .unwrap()
            .stack
            .iter()
            .map(|frame| frame.line)
            .collect();
        assert_eq!(lines, [12]);
    }
}
