//! The tables. docs/notebooks.md documents each; a column once published stays.

use super::arrivals::{LastArrivals, TimedCall, first_mismatches, seqs, timed_calls};
use super::columns::{Column, Table, category, category_of, column, int, rank_lists};
use crate::align::{Group, Presence};
use crate::evidence::AlignedJob;
use crate::evidence::samples::passes;
use crate::model::{Op, Rank, State, Trace, TraceId, known};
use crate::wording::calls;

/// Bounds a table whose size would grow with the square of the ranks.
const MOST_AWAITED_RANKS: usize = 4096;

pub fn table(job: &AlignedJob, name: &str) -> Option<Table> {
    Some(match name {
        "collectives" => collectives(job),
        "autograd" => autograd(job),
        "alignment" => alignment(job),
        "ranks" => ranks(job),
        "groups" => groups(job),
        "waits" => waits(job),
        "samples" => samples(job),
        "fingerprints" => super::fingerprints::table(job),
        "steps" => super::step_times::table(job),
        _ => return None,
    })
}

fn collectives(job: &AlignedJob) -> Table {
    let rows: Vec<TimedCall> = timed_calls(job).collect();
    let other_rank = |row: &TimedCall| row.group.ranks.get(row.call.signature().root?);
    vec![
        ("rank", int(&rows, |row| row.trace.rank)),
        ("group_id", int(&rows, |row| Some(row.group.id.raw()))),
        ("group", category(&rows, |row| &row.group.name)),
        ("seq", int(&rows, TimedCall::seq)),
        ("backend_seq", int(&rows, |row| known(row.call.backend_seq))),
        ("op", category(&rows, |row| row.call.op().name())),
        ("dtype", category(&rows, |row| row.call.signature().dtype())),
        ("shape", column(Column::Ints, &rows, shape)),
        ("bytes", int(&rows, |row| row.call.signature().bytes())),
        (
            "reduce_op",
            category(&rows, |row| &row.call.signature().reduce_op),
        ),
        (
            "root",
            int(&rows, |row| {
                other_rank(row).filter(|_| !row.call.is_transfer())
            }),
        ),
        (
            "peer",
            int(&rows, |row| {
                other_rank(row).filter(|_| row.call.is_transfer())
            }),
        ),
        (
            "backend",
            category(&rows, |row| &row.call.signature().backend),
        ),
        (
            "device",
            category(&rows, |row| &row.call.signature().device),
        ),
        ("state", category(&rows, |row| state_name(row.call.state))),
        ("step", int(&rows, |row| known(row.call.step))),
        (
            "issued_at",
            column(Column::Time, &rows, |row| Some(row.timing?.issued)),
        ),
        ("duration", column(Column::Duration, &rows, duration)),
        (
            "purpose",
            category_of(
                &rows,
                |row| row.call.site().purpose.as_ref(),
                calls::purpose,
            ),
        ),
        ("module", category(&rows, |row| &row.call.site().module)),
        (
            "autograd_node",
            category(&rows, |row| &row.call.site().autograd_node),
        ),
        (
            "file",
            category(&rows, |row| {
                row.call.site().user_frame().map_or("", |frame| &frame.file)
            }),
        ),
        (
            "line",
            int(&rows, |row| Some(row.call.site().user_frame()?.line)),
        ),
    ]
}

fn shape(row: &TimedCall) -> Option<Vec<i64>> {
    Some(
        row.call
            .signature()
            .payload()
            .first()?
            .shape
            .iter()
            .map(|&size| size as i64)
            .collect(),
    )
}

fn duration(row: &TimedCall) -> Option<i64> {
    row.timing
        .filter(|timing| timing.finished > 0)
        .map(|timing| timing.finished.saturating_sub(timing.issued))
}

fn state_name(state: State) -> &'static str {
    match state {
        State::Issued => "issued",
        State::Done => "finished",
        State::Pending | State::Overtaken => "pending",
        State::Rejected => "rejected",
    }
}

fn autograd(job: &AlignedJob) -> Table {
    let mut rows: Vec<_> = job
        .traces
        .iter()
        .flat_map(|trace| trace.autograd.iter().map(|event| (trace.rank, event)))
        .collect();
    rows.sort_by_key(|(rank, event)| (*rank, event.start));
    vec![
        ("rank", int(&rows, |(rank, _)| *rank)),
        ("step", int(&rows, |(_, event)| event.step)),
        ("node", category(&rows, |(_, event)| &event.node)),
        (
            "sequence_number",
            int(&rows, |(_, event)| event.sequence_number),
        ),
        ("thread", int(&rows, |(_, event)| Some(event.thread))),
        (
            "started_at",
            column(Column::Time, &rows, |(_, event)| Some(event.start)),
        ),
        (
            "duration",
            column(Column::Duration, &rows, |(_, event)| Some(event.duration)),
        ),
        (
            "finished",
            column(Column::Bool, &rows, |(_, event)| Some(event.finished)),
        ),
    ]
}

/// One collective, over all members of its group.
struct Attendance<'a> {
    group: &'a Group,
    seq: u32,
    /// The op of the majority, if there is one.
    op: Op,
    issued: usize,
    absent: Vec<Rank>,
}

fn attendance<'a>(job: &AlignedJob, group: &'a Group, seq: u32) -> Attendance<'a> {
    let mut row = Attendance {
        group,
        seq,
        op: Op::Other,
        issued: 0,
        absent: Vec::new(),
    };
    // Boyer and Moore's vote needs no counts.
    let mut lead = 0;
    for rank in group.ranks.iter() {
        match job.alignment.presence(job, group, rank, seq) {
            Presence::Issued(call) => {
                if lead == 0 {
                    row.op = job.call(call).op();
                }
                lead += if job.call(call).op() == row.op { 1 } else { -1 };
                row.issued += 1;
            }
            Presence::Passed(_) => row.issued += 1,
            Presence::Absent(_) => row.absent.push(rank),
            Presence::Unseen => {}
        }
    }
    row
}

fn alignment(job: &AlignedJob) -> Table {
    let (mut rows, mismatches) = (Vec::new(), first_mismatches(job));
    for group in &job.alignment.groups {
        rows.extend(
            seqs(job, group)
                .into_iter()
                .map(|seq| attendance(job, group, seq)),
        );
    }
    let status = |row: &Attendance| match mismatches.get(&row.group.id) {
        Some(&first) if row.seq == first => "mismatched",
        Some(&first) if row.seq > first => "after-mismatch",
        _ if !row.absent.is_empty() => "incomplete",
        _ => "matched",
    };
    vec![
        ("group_id", int(&rows, |row| Some(row.group.id.raw()))),
        ("group", category(&rows, |row| &row.group.name)),
        ("seq", int(&rows, |row| Some(row.seq))),
        ("op", category(&rows, |row| row.op.name())),
        ("status", category(&rows, status)),
        ("ranks_issued", int(&rows, |row| Some(row.issued))),
        ("absent_ranks", rank_lists(&rows, |row| row.absent.clone())),
    ]
}

fn ranks(job: &AlignedJob) -> Table {
    let rows: Vec<(TraceId, &Trace)> = job.traces.iter_enumerated().collect();
    let awaited = |id: TraceId| {
        job.ranks(
            job.waits
                .holding_up(id)
                .flat_map(|wait| wait.awaited().take(MOST_AWAITED_RANKS)),
        )
    };
    // The times in a log have no year.
    let span = |trace: &Trace| trace.span.filter(|_| !trace.shows().only_failures);
    let is_whole =
        |trace: &Trace| !(trace.limits.cut || trace.limits.holes || trace.limits.lacks_start);
    vec![
        ("rank", int(&rows, |(_, trace)| trace.rank)),
        ("host", category(&rows, |(_, trace)| &trace.identity.host)),
        (
            "pid",
            int(&rows, |(_, trace)| {
                Some(trace.identity.pid).filter(|&pid| pid > 0)
            }),
        ),
        ("source", category(&rows, |(_, trace)| trace.source.name())),
        (
            "collectives",
            int(&rows, |(_, trace)| {
                Some(
                    trace
                        .calls()
                        .filter(|call| !call.op().is_creation())
                        .count(),
                )
            }),
        ),
        (
            "optimizer_steps",
            int(&rows, |(id, _)| Some(job.log(id)?.optimizer_steps)),
        ),
        ("ending", category(&rows, |(id, _)| job.outcome(id).into())),
        ("waits_for", rank_lists(&rows, |(id, _)| awaited(*id))),
        (
            "gpu",
            int(&rows, |(id, _)| Some(job.setup(id)?.gpu.as_ref()?.index)),
        ),
        (
            "whole",
            column(Column::Bool, &rows, |(_, trace)| Some(is_whole(trace))),
        ),
        (
            "first_seen",
            column(Column::Time, &rows, |(_, trace)| Some(span(trace)?.0)),
        ),
        (
            "last_seen",
            column(Column::Time, &rows, |(_, trace)| Some(span(trace)?.1)),
        ),
        (
            "files",
            column(Column::Texts, &rows, |(_, trace)| Some(trace.files.clone())),
        ),
    ]
}

fn groups(job: &AlignedJob) -> Table {
    let rows = &job.alignment.groups.raw;
    vec![
        ("group_id", int(rows, |group| Some(group.id.raw()))),
        ("group", category(rows, |group| &group.name)),
        (
            "description",
            column(Column::Text, rows, |group| {
                Some(group.description.clone()).filter(|text| !text.is_empty())
            }),
        ),
        ("generation", int(rows, |group| Some(group.generation))),
        (
            "backend",
            category(rows, |group| backend(job, group).unwrap_or("")),
        ),
        ("size", int(rows, |group| Some(group.ranks.len()))),
        (
            "ranks",
            rank_lists(rows, |group| group.ranks.iter().collect::<Vec<_>>()),
        ),
        (
            "collectives",
            int(rows, |group| {
                Some(
                    group
                        .members
                        .iter()
                        .filter_map(|member| member.issued)
                        .max()
                        .unwrap_or(0),
                )
            }),
        ),
    ]
}

/// The backend of a recent call.
fn backend<'a>(job: &'a AlignedJob, group: &Group) -> Option<&'a str> {
    group.members.iter().find_map(|member| {
        let call = member
            .calls
            .collectives
            .last()
            .or(member.calls.transfers.last())?;
        Some(
            job.trace(member.trace)
                .call(*call)
                .signature()
                .backend
                .as_str(),
        )
    })
}

fn waits(job: &AlignedJob) -> Table {
    let arrivals = LastArrivals::new(job);
    let rows: Vec<_> = timed_calls(job)
        .filter_map(|own| arrivals.at(&own).map(|last| (own, last)))
        .collect();
    vec![
        ("rank", int(&rows, |(own, _)| own.trace.rank)),
        ("group_id", int(&rows, |(own, _)| Some(own.group.id.raw()))),
        ("group", category(&rows, |(own, _)| &own.group.name)),
        ("seq", int(&rows, |(own, _)| own.seq())),
        ("op", category(&rows, |(own, _)| own.call.op().name())),
        (
            "arrived_at",
            column(Column::Time, &rows, |(own, _)| Some(own.timing?.issued)),
        ),
        ("last_rank", int(&rows, |(_, last)| last.trace.rank)),
        (
            "waited",
            column(Column::Duration, &rows, |(own, last)| {
                Some(last.at.saturating_sub(own.timing?.issued))
            }),
        ),
        (
            "same_clock",
            column(Column::Bool, &rows, |(_, last)| Some(last.one_host)),
        ),
    ]
}

fn samples(job: &AlignedJob) -> Table {
    let (passes, mut rows) = (passes(job), Vec::new());
    for (id, pass) in passes.iter().enumerate() {
        rows.extend(pass.samples.iter().map(|part| (id, pass, part)));
    }
    vec![
        ("pass_id", int(&rows, |(id, ..)| Some(*id))),
        ("rank", int(&rows, |(.., (rank, ..))| Some(*rank))),
        (
            "file",
            category(&rows, |(_, pass, _)| {
                pass.place.as_ref().map_or("", |place| &place.file)
            }),
        ),
        (
            "line",
            int(&rows, |(_, pass, _)| Some(pass.place.as_ref()?.line)),
        ),
        ("sampler", category(&rows, |(_, pass, _)| &pass.sampler)),
        (
            "dataset_length",
            int(&rows, |(_, pass, _)| pass.dataset_length),
        ),
        (
            "batches",
            int(&rows, |(.., (_, batches, _))| Some(*batches)),
        ),
        ("samples", int(&rows, |(.., (.., samples))| *samples)),
        (
            "repeated",
            int(&rows, |(_, pass, _)| Some(pass.tally?.repeated)),
        ),
        (
            "dropped",
            int(&rows, |(_, pass, _)| Some(pass.tally?.dropped)),
        ),
        (
            "read_by_all",
            int(&rows, |(_, pass, _)| Some(pass.tally?.read_by_all)),
        ),
    ]
}
