//! The way from a line of the user's through libraries to a collective.

use crate::evidence::AlignedJob;
use crate::model::{CallRef, Frame, Line, Role};

/// Of a longer way, this many calls are shown from each end.
const CALLS_AT_EACH_END: usize = 2;
/// Outermost first. A wrapper's own calls are described by their purpose instead.
pub fn public_calls(job: &AlignedJob, call: CallRef) -> Vec<String> {
    let site = job.call(call).site();
    if site.purpose.is_some() || site.user_frame().is_none() {
        return Vec::new();
    }
    let mut names: Vec<String> = inside(job, call).filter_map(public_name).collect();
    names.dedup();
    if names.len() > 2 * CALLS_AT_EACH_END + 1 {
        names.splice(
            CALLS_AT_EACH_END..names.len() - CALLS_AT_EACH_END,
            ["...".into()],
        );
    }
    names
}

/// Whether the user's line called something else than the collective itself.
pub fn made_the_call(job: &AlignedJob, call: CallRef) -> bool {
    !public_calls(job, call).is_empty()
}

/// The first public calls from a line to `call` that do not lead to `other` as well.
pub fn way_apart(
    job: &AlignedJob,
    from: &Line,
    call: CallRef,
    other: Option<CallRef>,
) -> Option<String> {
    let below = |call| {
        job.stack(call)
            .iter()
            .rev()
            .skip_while(|frame| frame.place() != *from)
            .skip(1)
    };
    let is_same = |(a, b): &(&Frame, &Frame)| a.function == b.function && a.file == b.file;
    let shared = other.map_or(0, |other| {
        below(call).zip(below(other)).take_while(is_same).count()
    });
    let names: Vec<_> = below(call)
        .skip(shared)
        .filter_map(public_name)
        .take(CALLS_AT_EACH_END)
        .collect();
    (!names.is_empty()).then(|| names.join(" > "))
}

/// The frames below the user's innermost, outermost first.
fn inside(job: &AlignedJob, call: CallRef) -> impl Iterator<Item = &Frame> {
    let stack = job.stack(call);
    stack[..stack.iter().take_while(|frame| !frame.user).count()]
        .iter()
        .rev()
}

/// `trainer.save_checkpoint`. The collective itself and the dispatch to it are left out.
fn public_name(frame: &Frame) -> Option<String> {
    let function = &*frame.function;
    let mut parts = frame.file.trim_end_matches(".py").rsplit('/');
    let module = parts
        .find(|&part| part != "__init__")?
        .trim_start_matches('_');
    let is_hidden = function.starts_with(['_', '<']) || frame.is(Role::Plumbing);
    (!is_hidden).then(|| format!("{module}.{function}"))
}
