//! Joins the layers in which one collective appears into one call.

use std::sync::Arc;

use index_vec::{IndexVec, index_vec};
use rustc_hash::FxHashMap;
use serde_json::Value;

use super::events::{Args, Found, Span, integer};
use crate::model::{
    Call, FileProblem, GroupView, Identity, Interner, Limits, LocalGroupId, Members, Op, Signature,
    Site, SiteId, Source, State, Stream, Tensor, Timing, Trace, UNKNOWN, UNNAMED_GROUP,
    plausible_rank, sorted, split_elements,
};
use crate::read::{numbers_in, transfer_ends};

/// A range is also open in a healthy job if its call is asynchronous, or gloo's thread has yet to
/// close it.
const STILL_NANOSECONDS: i64 = 1_000_000_000;

/// What each layer says of one call; the first or the last is always there.
#[derive(Clone, Copy)]
struct Layers<'a> {
    lead: &'a Span,
    dispatch: Option<&'a Span>,
    params: Option<&'a Span>,
    work: Option<&'a Span>,
}

/// `None` for JSON that is no trace.
pub fn build(mut found: Found) -> Result<Option<Trace>, FileProblem> {
    if !found.metadata.contains_key("traceEvents") {
        return if found.metadata.contains_key("distributedInfo") {
            Err(FileProblem::CutShort)
        } else {
            Ok(None)
        };
    }
    let mut trace = identify(&found)?;
    found
        .dispatches
        .retain(|span| Op::parse(&span.name) != Op::Other);
    found
        .params
        .retain(|span| !matches!(span.args.collective.as_str(), Some("wait" | "init")));
    for spans in [&mut found.dispatches, &mut found.params, &mut found.works] {
        spans.sort_by_key(|span| (span.thread, span.start));
    }
    found.steps.sort_unstable();
    let base = metadata(&found, "baseTimeNanoseconds")
        .as_i64()
        .unwrap_or(0);
    let (layers, in_order) = join(&found);
    add_calls(&mut trace, &found, &layers, base);
    let ids = |call: &Layers| {
        [call.params, call.work, call.dispatch].map(|span| span?.args.external_id.as_i64())
    };
    trace.kernels = super::kernels::pair(
        &found.kernels,
        &layers.iter().map(ids).collect::<Vec<_>>(),
        base,
    );

    let steps = found
        .steps
        .iter()
        .flat_map(|&(start, end, _)| [start, end])
        .map(|time| time.saturating_add(base));
    let times = trace.times.iter().map(|time| time.issued).chain(steps);
    trace.span = times.clone().min().zip(times.max());
    trace.steps = sorted(found.steps.iter().map(|&(.., number)| number));
    trace.autograd = std::mem::take(&mut found.autograd);
    trace.autograd.sort_by_key(|event| event.start);
    for event in &mut trace.autograd {
        (event.step, event.start) = (
            step_at(&found, event.start),
            event.start.saturating_add(base),
        );
    }
    trace.limits = Limits {
        lacks_start: true,
        is_shortened: false,
        holes: found.cut || found.lost > 0,
        blind_spots: !in_order,
        cut: false,
    };
    if found.cut {
        trace.gaps.push(FileProblem::ProfileCutShort.into());
    } else if found.lost > 0 {
        trace
            .gaps
            .push(FileProblem::DamagedEvents(found.lost).into());
    }
    Ok(Some(trace))
}

fn metadata<'a>(found: &'a Found, key: &str) -> &'a Value {
    found.metadata.get(key).unwrap_or(&Value::Null)
}

/// A trace with its rank and its groups, and no call yet.
fn identify(found: &Found) -> Result<Trace, FileProblem> {
    let info = metadata(found, "distributedInfo");
    let plausible = |number| plausible_rank(number).ok_or(FileProblem::ImplausibleRank);
    Ok(Trace {
        source: Source::Profiler,
        rank: integer(&info["rank"])
            .filter(|&rank| rank >= 0)
            .map(plausible)
            .transpose()?,
        world_size: integer(&info["world_size"])
            .filter(|&size| size > 0)
            .map(plausible)
            .transpose()?,
        identity: Identity {
            token: metadata(found, "tracediff")["token"]
                .as_str()
                .unwrap_or("")
                .into(),
            host: metadata(found, "host_name").as_str().unwrap_or("").into(),
            pid: found.pid,
            ..Identity::default()
        },
        groups: info["pg_config"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(declared_group)
            .collect(),
        ..Trace::default()
    })
}

fn step_at(found: &Found, time: i64) -> Option<u32> {
    let index = found
        .steps
        .partition_point(|&(start, ..)| start <= time)
        .checked_sub(1)?;
    let (_, end, number) = found.steps[index];
    (time <= end).then_some(number)
}

/// `base` turns the file's times into times since the epoch.
fn add_calls(trace: &mut Trace, found: &Found, layers: &[Layers], base: i64) {
    let info = metadata(found, "distributedInfo");
    let usual_group = match &trace.groups.raw[..] {
        [only] if info["pg_count"].as_i64().is_none_or(|count| count == 1) => only.name.clone(),
        _ => UNNAMED_GROUP.into(),
    };
    let starts = layers
        .iter()
        .map(|call| call.lead.start)
        .chain(found.steps.iter().map(|&(start, ..)| start));
    let last_began = starts
        .chain(found.autograd.iter().map(|event| event.start))
        .max()
        .unwrap_or(0);
    let (mut signatures, mut calls) = (Interner::default(), IndexVec::new());
    let mut group_ids: FxHashMap<String, LocalGroupId> = trace
        .groups
        .iter_enumerated()
        .map(|(id, group)| (group.name.clone(), id))
        .collect();
    for &call in layers {
        let args = call.params.map(|params| &params.args);
        let name = args
            .and_then(|args| args.group_name.as_str())
            .unwrap_or(&usual_group);
        let group = *group_ids.entry(name.into()).or_insert_with(|| {
            trace.groups.push(GroupView {
                name: name.into(),
                ..args.map(group_in_args).unwrap_or_default()
            })
        });
        let signature = signature(
            call,
            info["backend"].as_str().unwrap_or(""),
            trace.groups[group].members.len(),
        );
        let seq = args
            .and_then(|args| u32::try_from(args.seq.as_i64()?).ok())
            .filter(|_| !signature.op.is_transfer());
        // Only gloo's range covers the wait; NCCL's is the time to enqueue.
        let waited = call.work.filter(|_| signature.blocks_host());
        let unfinished = waited.is_some_and(|work| work.args.finished == false);
        // An open range ends where the profiler stopped.
        let held_up = unfinished
            && waited.is_some_and(|work| work.end.saturating_sub(last_began) >= STILL_NANOSECONDS);
        let finished = waited
            .filter(|_| !unfinished)
            .map_or(0, |work| work.end.saturating_add(base));
        trace.times.push(Timing {
            issued: call.lead.start.saturating_add(base),
            finished,
        });
        calls.push(Call {
            group,
            signature: signatures.id(signature),
            site: SiteId::new(0),
            seq: seq.unwrap_or(UNKNOWN),
            backend_seq: seq.unwrap_or(UNKNOWN),
            step: step_at(found, call.lead.start).unwrap_or(UNKNOWN),
            state: if held_up {
                State::Pending
            } else {
                State::Issued
            },
        });
    }
    trace.stream = Arc::new(Stream {
        calls,
        signatures: signatures.into_values(),
        sites: index_vec![Site::default()],
    });
}

/// The calls in the order issued, and whether that order is certain.
fn join(found: &Found) -> (Vec<Layers<'_>>, bool) {
    let on_worker_thread =
        |work: &Span| work.name.starts_with("gloo:") && !Op::parse(&work.name).is_transfer();
    let (queued, inline): (Vec<&Span>, Vec<&Span>) =
        found.works.iter().partition(|work| on_worker_thread(work));
    let params: Vec<&Span> = found.params.iter().collect();
    let dispatches: Vec<&Span> = found.dispatches.iter().collect();
    let mut calls: Vec<Layers> = Vec::new();
    for &lead in &dispatches {
        calls.push(Layers {
            lead,
            dispatch: Some(lead),
            params: first_inside(&params, lead),
            work: first_inside(&inline, lead),
        });
    }
    calls.sort_by_key(|call| call.lead.start);
    let mut waiting: FxHashMap<Op, Vec<&Span>> = FxHashMap::default();
    for work in queued {
        waiting.entry(Op::parse(&work.name)).or_default().push(work);
    }
    let mut bare: Vec<&Span> = Vec::new();
    for (op, mut works) in waiting {
        works.sort_by_key(|work| work.start);
        // gloo runs a reduce-scatter as all-reduces.
        let runs_as = |call: &Layers| match Op::parse(&call.lead.name) {
            Op::ReduceScatter => op == Op::AllReduce,
            own => own == op,
        };
        let owners: Vec<usize> = (0..calls.len())
            .filter(|&index| runs_as(&calls[index]))
            .collect();
        pair_with_works(&mut calls, &owners, &works);
        bare.extend(works.into_iter().filter(|_| owners.is_empty()));
    }
    let in_order = bare.is_empty();
    let closes_batch = |work: &Span| work.name.ends_with(":coalesced");
    bare.extend(
        inline
            .into_iter()
            .filter(|work| around(&dispatches, work).is_none() && !closes_batch(work)),
    );
    calls.extend(bare.into_iter().map(|lead| Layers {
        lead,
        dispatch: None,
        params: around(&params, lead),
        work: Some(lead),
    }));
    calls.sort_by_key(|call| (call.lead.start, call.lead.thread));
    (calls, in_order)
}

/// Worker threads can start calls out of turn, so a work is taken only where no other call could
/// own it.
fn pair_with_works<'a>(calls: &mut [Layers<'a>], owners: &[usize], works: &[&'a Span]) {
    let first = owners.first().map_or(0, |&owner| {
        works.partition_point(|work| work.start < calls[owner].lead.start)
    });
    let started_before = |time: i64| works.partition_point(|work| work.start < time) - first;
    for (nth, &owner) in owners.iter().enumerate() {
        let next = owners
            .get(nth + 1)
            .map_or(i64::MAX, |&next| calls[next].lead.start);
        let (before, after) = (
            started_before(calls[owner].lead.start),
            started_before(next),
        );
        if before >= nth && after == before + 1 {
            calls[owner].work = Some(works[first + before]);
        }
    }
}

/// `spans` are sorted by thread and start.
fn first_inside<'a>(spans: &[&'a Span], outer: &Span) -> Option<&'a Span> {
    let index =
        spans.partition_point(|span| (span.thread, span.start) < (outer.thread, outer.start));
    spans
        .get(index)
        .copied()
        .filter(|span| span.thread == outer.thread && span.start <= outer.end)
}

fn around<'a>(spans: &[&'a Span], inner: &Span) -> Option<&'a Span> {
    let index = spans
        .partition_point(|span| (span.thread, span.start) <= (inner.thread, inner.start))
        .checked_sub(1)?;
    Some(spans[index]).filter(|span| span.thread == inner.thread && inner.start <= span.end)
}

fn numbers(list: &Value) -> Option<Vec<i64>> {
    match list {
        Value::String(text) if text.starts_with('[') => {
            Some(numbers_in(text.as_bytes())?.collect())
        }
        _ => list.as_array()?.iter().map(Value::as_i64).collect(),
    }
}

fn declared_group(config: &Value) -> Option<GroupView> {
    Some(GroupView {
        name: config["pg_name"].as_str()?.into(),
        description: config["pg_desc"].as_str().unwrap_or("").into(),
        members: numbers(&config["ranks"])
            .and_then(Members::checked)
            .unwrap_or_default(),
        ..GroupView::default()
    })
}

fn group_in_args(args: &Args) -> GroupView {
    let strided = || {
        let (start, stride) = (
            args.rank_start.as_i64()?,
            args.rank_stride.as_i64().filter(|&stride| stride > 0)?,
        );
        Members::checked(
            (0..args.group_size.as_i64()?)
                .map(|index| start.saturating_add(index.saturating_mul(stride))),
        )
    };
    let listed = numbers(&args.group_ranks)
        .and_then(Members::checked)
        .filter(|members| !members.is_empty());
    GroupView {
        description: args.group_description.as_str().unwrap_or("").into(),
        members: listed
            .or_else(strided)
            .filter(|_| args.group_name.is_string())
            .unwrap_or_default(),
        ..GroupView::default()
    }
}

/// The tensors of one argument, which may be a list of them.
fn tensors(args: &Args, argument: usize, dtype: &str) -> Vec<Tensor> {
    let shape = |dims: &Value| {
        Some(Tensor::new(
            dtype,
            numbers(dims)?.into_iter().map(|size| size as u64).collect(),
        ))
    };
    match args.types[argument].as_str() {
        Some("TensorList") => args.dims[argument]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(shape)
            .collect(),
        None | Some("" | "GenericList") => Vec::new(),
        Some(own) => shape(&args.dims[argument])
            .map(|tensor| Tensor::new(own, tensor.shape))
            .into_iter()
            .collect(),
    }
}

fn signature(call: Layers, file_backend: &str, group_size: usize) -> Signature {
    let name = call.lead.name.as_str();
    let op = Op::parse(name);
    let work_backend = call.work.and_then(|work| work.name.split(':').next());
    let mut signature = Signature {
        op,
        backend: work_backend.unwrap_or(file_backend).into(),
        ..Signature::default()
    };
    if matches!(op, Op::Barrier | Op::MonitoredBarrier) {
        return signature;
    }
    let work_dtype = call
        .work
        .and_then(|work| work.args.types[0].as_str())
        .filter(|dtype| !dtype.ends_with("List"));
    let dtype = call
        .params
        .and_then(|params| params.args.dtype.as_str())
        .or(work_dtype)
        .unwrap_or("");
    let mut splits = [None, None];
    if let Some(Span { args, .. }) = call.dispatch {
        let has_output = matches!(
            op,
            Op::AllGather | Op::ReduceScatter | Op::AllToAll | Op::Gather | Op::Scatter
        );
        signature.inputs = tensors(args, has_output.into(), dtype);
        signature.outputs = if has_output {
            tensors(args, 0, dtype)
        } else {
            Vec::new()
        };
        let root = match op {
            Op::Broadcast | Op::Send | Op::Recv if !name.contains("any_source") => {
                integer(&args.concrete[2])
            }
            Op::Reduce | Op::Gather | Op::Scatter => integer(&args.concrete[3]),
            _ => None,
        };
        signature.root = root.and_then(plausible_rank);
        if name.contains("alltoall_base") {
            splits = [numbers(&args.concrete[4]), numbers(&args.concrete[3])];
        }
    }
    if let Some(work) = call.work {
        signature.root = signature
            .root
            .or(transfer_ends(&work.name).map(|(_, peer)| peer));
        if signature.payload().is_empty() {
            signature.inputs = tensors(&work.args, 0, dtype);
        }
    }
    if let Some(Span { args, .. }) = call.params {
        for (tensors, elements) in [
            (&mut signature.inputs, &args.in_elements),
            (&mut signature.outputs, &args.out_elements),
        ] {
            if tensors.is_empty() {
                tensors.extend(
                    elements
                        .as_u64()
                        .map(|count| Tensor::new(dtype, vec![count])),
                );
            }
        }
        if splits[0].is_none() {
            splits = [numbers(&args.in_splits), numbers(&args.out_splits)];
        }
    }
    if let (Op::AllToAll, [Some(send), Some(recv)]) = (op, splits) {
        signature.send_splits = split_elements(&send, &signature.inputs, group_size);
        signature.recv_splits = split_elements(&recv, &signature.outputs, group_size);
    }
    signature
}
