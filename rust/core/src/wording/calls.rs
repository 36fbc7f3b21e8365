//! Calls and groups.

use super::phrases::{named, plural, ranges};
use crate::align::Group;
use crate::evidence::{AlignedJob, GroupRole};
use crate::model::{CallRef, DEFAULT_GROUP, Op, Purpose, Signature, State, known, sorted};
use crate::report::Collective;

/// Names that torch makes from a hash are long, and their start tells them apart.
const GROUP_NAME_CHARACTERS: usize = 12;

/// `default`, or `3 (mesh_tp)`.
pub fn title(group: &Group) -> String {
    let name: String = group.name.chars().take(GROUP_NAME_CHARACTERS).collect();
    match GroupRole::of(group) {
        GroupRole::World if group.name == DEFAULT_GROUP => "default".into(),
        GroupRole::World => "unknown".into(),
        GroupRole::OfSize(_) => name,
        GroupRole::Described(description) => format!("{name} ({description})"),
    }
}

/// ` in mesh_tp`, or nothing for the world. Ranks in sibling groups read alike.
pub fn in_role(group: &Group) -> String {
    match GroupRole::of(group) {
        GroupRole::World => String::new(),
        GroupRole::OfSize(size) => format!(" in a group of {size}"),
        GroupRole::Described(description) => format!(" in {description}"),
    }
}

pub fn purpose(purpose: &Purpose) -> String {
    let of = |model: u32| {
        if model == 1 {
            String::new()
        } else {
            format!(" of model {model}")
        }
    };
    match purpose {
        Purpose::DdpBucket { index, model } => format!("DDP gradient bucket {index}{}", of(*model)),
        Purpose::DdpUsedParameters { model } => format!("DDP map of used parameters{}", of(*model)),
        Purpose::FsdpUnit { name } => format!("FSDP unit {name}"),
        Purpose::Named { name } => name.clone(),
    }
}

pub fn wrapper(purpose: &Purpose) -> &'static str {
    match purpose {
        Purpose::DdpBucket { .. } | Purpose::DdpUsedParameters { .. } => "DDP",
        Purpose::FsdpUnit { .. } => "FSDP",
        Purpose::Named { .. } => "another library",
    }
}

/// `all_reduce float32[4290] (DDP gradient bucket 0)`
pub fn text(job: &AlignedJob, call: CallRef) -> String {
    let or_else = if job.may_be_a_barrier(call) {
        ", or a barrier"
    } else {
        ""
    };
    format!(
        "{}{}{or_else}",
        job.call(call).op().name(),
        arguments(job, call)
    )
}

/// All of [`text`] that follows the op. A root or a peer is given as a global rank.
pub fn arguments(job: &AlignedJob, call: CallRef) -> String {
    let (signature, group) = (job.call(call).signature(), job.group_of(call));
    let arguments = match signature.op {
        Op::NewGroup => format!("({})", ranges(&sorted(group.ranks.iter()))),
        Op::Split => format!(
            ", which needs all of {}",
            named(&sorted(group.ranks.iter()))
        ),
        _ => [
            tensors(signature),
            reduce_op(signature),
            root(signature, group),
            tag(signature),
        ]
        .concat(),
    };
    match &job.call(call).site().purpose {
        Some(what) => format!("{arguments} ({})", purpose(what)),
        None => arguments,
    }
}

fn tensors(signature: &Signature) -> String {
    match signature.payload() {
        _ if matches!(signature.op, Op::Barrier | Op::MonitoredBarrier) => String::new(),
        [] => String::new(),
        [tensor, ..] if signature.op == Op::AllToAll && tensor.shape.is_empty() => String::new(),
        [tensor]
            if tensor.dtype.is_empty()
                && signature.backend == "nccl"
                && tensor.shape.len() == 1 =>
        {
            format!(" of {}", plural(tensor.elements(), "element"))
        }
        [tensor] => format!(" {tensor}"),
        [tensor, rest @ ..] => format!(" {tensor} and {} more", rest.len()),
    }
}

fn reduce_op(signature: &Signature) -> String {
    match signature.reduce_op.as_str() {
        "" | "SUM" => String::new(),
        other => format!(" {other}"),
    }
}

fn root(signature: &Signature, group: &Group) -> String {
    let direction = if matches!(signature.op, Op::Send | Op::Reduce | Op::Gather) {
        "to"
    } else {
        "from"
    };
    match signature.root.and_then(|root| group.ranks.get(root)) {
        Some(rank) => format!(" {direction} rank {rank}"),
        None if signature.op == Op::Recv && signature.exact => " from any rank".into(),
        None => String::new(),
    }
}

fn tag(signature: &Signature) -> String {
    if signature.tag == 0 {
        String::new()
    } else {
        format!(", tag {}", signature.tag)
    }
}

/// A call with its number and group, for where several groups are in play.
pub fn with_group(job: &AlignedJob, call: CallRef) -> String {
    let (text, view, title) = (text(job, call), job.call(call), title(job.group_of(call)));
    match known(view.seq) {
        _ if view.op().is_creation() => text,
        Some(seq) if !view.is_transfer() => format!("{text}, #{seq} on group {title}"),
        _ => format!("{text} on group {title}"),
    }
}

/// `None` for the making of a group, which is no collective.
pub fn collective(job: &AlignedJob, call: CallRef) -> Option<Collective> {
    let (view, group) = (job.call(call), job.group_of(call));
    let number = |number: u32| known(number).filter(|_| view.state != State::Rejected);
    (!view.op().is_creation()).then(|| Collective {
        group: group.name.clone(),
        ranks: sorted(group.ranks.iter()),
        seq: number(view.seq),
        backend_seq: number(view.backend_seq),
        op: view.op().name(),
        title: title(group),
    })
}
