//! The tables, as plain columns. docs/notebooks.md documents each; a column once published stays.

use rustc_hash::FxHashMap;

use super::samples::passes;
use crate::align::{Group, Presence};
use crate::diagnose::Case;
use crate::model::*;

pub enum Column {
    Int(Vec<Option<i64>>),
    Bool(Vec<Option<bool>>),
    Text(Vec<Option<String>>),
    /// Codes into the list of values.
    Category(Vec<Option<u32>>, Vec<String>),
    /// Nanoseconds since the epoch.
    Time(Vec<Option<i64>>),
    Duration(Vec<Option<i64>>),
    Ints(Vec<Option<Vec<i64>>>),
    Texts(Vec<Option<Vec<String>>>),
}

pub type Table = Vec<(&'static str, Column)>;

pub fn table(case: &Case, name: &str) -> Option<Table> {
    Some(match name {
        "collectives" => collectives(case),
        "autograd" => autograd(case),
        "alignment" => alignment(case),
        "ranks" => ranks(case),
        "groups" => groups(case),
        "waits" => waits(case),
        "samples" => samples(case),
        _ => return None,
    })
}

fn int<R, N: TryInto<i64>>(rows: &[R], value: impl Fn(&R) -> Option<N>) -> Column {
    Column::Int(rows.iter().map(|row| value(row).and_then(|number| number.try_into().ok())).collect())
}

/// Empty text is null.
fn category<'a, R>(rows: &'a [R], value: impl Fn(&'a R) -> &'a str) -> Column {
    let mut values = Interner::default();
    let codes =
        rows.iter().map(|row| Some(value(row)).filter(|text| !text.is_empty()).map(|text| values.id(text))).collect();
    Column::Category(codes, values.values.into_iter().map(String::from).collect())
}

fn column<R, T>(make: fn(Vec<Option<T>>) -> Column, rows: &[R], value: impl Fn(&R) -> Option<T>) -> Column {
    make(rows.iter().map(value).collect())
}

fn rank_list(ranks: impl IntoIterator<Item = Rank>) -> Option<Vec<i64>> {
    Some(ranks.into_iter().map(i64::from).collect())
}

pub struct CallRow<'a> {
    pub trace: &'a Trace,
    pub group_id: usize,
    pub call: &'a Call,
    pub signature: &'a Signature,
    pub site: &'a Site,
    pub timing: Option<Timing>,
}

/// Every call that communicates, rank by rank.
pub fn call_rows(case: &Case) -> impl Iterator<Item = CallRow<'_>> {
    let of_trace = move |who: usize| {
        let trace = case.trace(who);
        (0..trace.calls().len() as u32).map(move |index| CallRow {
            trace,
            group_id: case.alignment.group_id(&case.job, who, index),
            call: trace.call(index),
            signature: trace.signature(index),
            site: trace.site(index),
            timing: trace.times.get(index as usize).copied().filter(|timing| timing.issued != 0),
        })
    };
    case.job.everyone().flat_map(of_trace).filter(|row| !row.signature.op.is_creation())
}

impl CallRow<'_> {
    /// Only collectives have a place in their group's order.
    pub fn seq(&self) -> Option<u32> {
        known(self.call.seq).filter(|_| !self.signature.op.is_transfer() && self.call.state != State::Rejected)
    }
}

fn collectives(case: &Case) -> Table {
    let rows: Vec<CallRow> = call_rows(case).collect();
    let group = |row: &CallRow| &case.alignment.groups[row.group_id];
    let other_rank = |row: &CallRow, transfer| {
        group(row).members.get(row.signature.root?).filter(|_| row.signature.op.is_transfer() == transfer)
    };
    let state = |row: &CallRow| match row.call.state {
        State::Issued => "issued",
        State::Done => "finished",
        State::Pending | State::Overtaken => "pending",
        State::Rejected => "rejected",
    };
    let finished = |row: &CallRow| {
        row.timing.filter(|timing| timing.finished > 0).map(|timing| timing.finished.saturating_sub(timing.issued))
    };
    vec![
        ("rank", int(&rows, |row| row.trace.rank)),
        ("group_id", int(&rows, |row| Some(row.group_id))),
        ("group", category(&rows, |row| &group(row).name)),
        ("seq", int(&rows, CallRow::seq)),
        ("backend_seq", int(&rows, |row| known(row.call.backend_seq))),
        ("op", category(&rows, |row| row.signature.op.name())),
        ("dtype", category(&rows, |row| row.signature.dtype())),
        (
            "shape",
            column(Column::Ints, &rows, |row| {
                Some(row.signature.payload().first()?.shape.iter().map(|&size| size as i64).collect())
            }),
        ),
        ("bytes", int(&rows, |row| row.signature.bytes())),
        ("reduce_op", category(&rows, |row| &row.signature.reduce_op)),
        ("root", int(&rows, |row| other_rank(row, false))),
        ("peer", int(&rows, |row| other_rank(row, true))),
        ("backend", category(&rows, |row| &row.signature.backend)),
        ("device", category(&rows, |row| &row.signature.device)),
        ("state", category(&rows, |row| state(row))),
        ("step", int(&rows, |row| known(row.call.step))),
        ("issued_at", column(Column::Time, &rows, |row| Some(row.timing?.issued))),
        ("duration", column(Column::Duration, &rows, finished)),
        ("purpose", category(&rows, |row| &row.site.purpose)),
        ("module", category(&rows, |row| &row.site.module)),
        ("autograd_node", category(&rows, |row| &row.site.autograd_node)),
        ("file", category(&rows, |row| row.site.user_frame().map_or("", |frame| &frame.file))),
        ("line", int(&rows, |row| Some(row.site.user_frame()?.line))),
    ]
}

fn autograd(case: &Case) -> Table {
    let mut rows: Vec<(Option<Rank>, &AutogradEvent)> = Vec::new();
    case.job.traces.iter().for_each(|trace| rows.extend(trace.autograd.iter().map(|event| (trace.rank, event))));
    rows.sort_by_key(|(rank, event)| (*rank, event.start));
    vec![
        ("rank", int(&rows, |row| row.0)),
        ("step", int(&rows, |row| row.1.step)),
        ("node", category(&rows, |row| &row.1.node)),
        ("sequence_number", int(&rows, |row| row.1.sequence_number)),
        ("thread", int(&rows, |row| Some(row.1.thread))),
        ("started_at", column(Column::Time, &rows, |row| Some(row.1.start))),
        ("duration", column(Column::Duration, &rows, |row| Some(row.1.duration))),
        ("finished", column(Column::Bool, &rows, |row| Some(row.1.finished))),
    ]
}

/// The numbers of a group's collectives that any member's record holds.
pub fn seqs(case: &Case, group: &Group) -> Vec<u32> {
    let classes = group.classes();
    let all = classes
        .iter()
        .flat_map(|(seat, _)| seat.lane.collectives.iter().map(|&call| case.trace(seat.who).call(call).seq));
    sorted(all.filter(|&seq| seq > 0))
}

/// The `seq` at which a group's members first disagree.
pub fn first_mismatch(case: &Case, group_id: usize) -> Option<u32> {
    let points = case
        .alignment
        .mismatches
        .iter()
        .filter(|mismatch| mismatch.group == group_id)
        .map(|mismatch| mismatch.sides[0][0]);
    let calls = points.filter_map(|point| Some((case.trace(point.who), point.call?)));
    calls
        .filter(|(trace, call)| !trace.signature(*call).op.is_transfer())
        .map(|(trace, call)| trace.call(call).seq)
        .min()
}

fn alignment(case: &Case) -> Table {
    struct Row<'a> {
        id: usize,
        group: &'a Group,
        seq: u32,
        op: Op,
        status: &'static str,
        issued: usize,
        absent: Vec<Rank>,
    }
    let mut rows = Vec::new();
    for (id, group) in case.alignment.groups.iter().enumerate() {
        let mismatch = first_mismatch(case, id);
        for seq in seqs(case, group) {
            let mut row = Row { id, group, seq, op: Op::Other, status: "matched", issued: 0, absent: Vec::new() };
            let mut lead = 0;
            for rank in group.members.iter() {
                match case.alignment.presence(&case.job, group, rank, seq) {
                    Presence::Issued(point) => {
                        // A running majority vote.
                        let op = case.trace(point.who).signature(point.call.unwrap_or(0)).op;
                        (row.op, lead) =
                            if lead == 0 { (op, 1) } else { (row.op, if op == row.op { lead + 1 } else { lead - 1 }) };
                        row.issued += 1;
                    }
                    Presence::Passed(_) => row.issued += 1,
                    Presence::Absent(_) => row.absent.push(rank),
                    Presence::Unseen => {}
                }
            }
            row.status = match mismatch {
                Some(first) if seq == first => "mismatched",
                Some(first) if seq > first => "after-mismatch",
                _ if !row.absent.is_empty() => "incomplete",
                _ => "matched",
            };
            rows.push(row);
        }
    }
    vec![
        ("group_id", int(&rows, |row| Some(row.id))),
        ("group", category(&rows, |row| &row.group.name)),
        ("seq", int(&rows, |row| Some(row.seq))),
        ("op", category(&rows, |row| row.op.name())),
        ("status", category(&rows, |row| row.status)),
        ("ranks_issued", int(&rows, |row| Some(row.issued))),
        ("absent_ranks", column(Column::Ints, &rows, |row| rank_list(row.absent.iter().copied()))),
    ]
}

fn ranks(case: &Case) -> Table {
    let rows: Vec<(usize, &Trace)> = case.job.traces.iter().enumerate().collect();
    let communicates = |trace: &Trace, call: &&Call| !trace.stream.signature(call).op.is_creation();
    let awaited = |who: usize| {
        case.job.ranks(case.waits.of[who].iter().flat_map(|&id| case.waits.waits[id].awaited().take(4096)))
    };
    let gpu = |trace: &Trace| Some(trace.story.as_ref()?.setup.gpu.as_ref()?.index);
    vec![
        ("rank", int(&rows, |row| row.1.rank)),
        ("host", category(&rows, |row| &row.1.identity.host)),
        ("pid", int(&rows, |row| Some(row.1.identity.pid).filter(|&pid| pid > 0))),
        ("source", category(&rows, |row| row.1.source.name())),
        ("collectives", int(&rows, |row| Some(row.1.calls().iter().filter(|call| communicates(row.1, call)).count()))),
        ("optimizer_steps", int(&rows, |row| Some(row.1.story.as_ref()?.optimizer_steps))),
        ("ending", category(&rows, |row| case.standings[row.0].name())),
        ("waits_for", column(Column::Ints, &rows, |row| rank_list(awaited(row.0)))),
        ("gpu", int(&rows, |row| gpu(row.1))),
        (
            "whole",
            column(Column::Bool, &rows, |row| {
                Some(!(row.1.limits.cut || row.1.limits.holes || row.1.limits.lacks_start))
            }),
        ),
        ("first_seen", column(Column::Time, &rows, |row| Some(row.1.span.filter(|_| row.1.source != Source::Log)?.0))),
        ("last_seen", column(Column::Time, &rows, |row| Some(row.1.span.filter(|_| row.1.source != Source::Log)?.1))),
        ("files", column(Column::Texts, &rows, |row| Some(row.1.files.clone()))),
    ]
}

fn groups(case: &Case) -> Table {
    let rows: Vec<(usize, &Group)> = case.alignment.groups.iter().enumerate().collect();
    let backend = |group: &Group| {
        let seat = group.seats.iter().find(|seat| seat.lane.collectives.len() + seat.lane.transfers.len() > 0)?;
        let call = seat.lane.collectives.last().or(seat.lane.transfers.last())?;
        Some(case.trace(seat.who).signature(*call).backend.as_str())
    };
    vec![
        ("group_id", int(&rows, |row| Some(row.0))),
        ("group", category(&rows, |row| &row.1.name)),
        (
            "description",
            column(Column::Text, &rows, |row| Some(row.1.description.clone()).filter(|text| !text.is_empty())),
        ),
        ("generation", int(&rows, |row| Some(row.1.generation))),
        ("backend", category(&rows, |row| backend(row.1).unwrap_or(""))),
        ("size", int(&rows, |row| Some(row.1.members.len()))),
        ("ranks", column(Column::Ints, &rows, |row| rank_list(row.1.members.iter()))),
        ("collectives", int(&rows, |row| Some(row.1.seats.iter().filter_map(|seat| seat.issued).max().unwrap_or(0)))),
    ]
}

/// When the last member issued a collective.
#[derive(Clone, Copy)]
pub struct LastArrival<'a> {
    pub at: i64,
    pub trace: &'a Trace,
    pub one_host: bool,
    members: usize,
}

/// Keyed by group and `seq`, for the collectives that every member with a trace issued, up to any mismatch.
pub fn last_arrivals(case: &Case) -> FxHashMap<(usize, u32), LastArrival<'_>> {
    let mut last: FxHashMap<(usize, u32), LastArrival> = FxHashMap::default();
    for row in call_rows(case) {
        let Some((seq, timing)) = row.seq().zip(row.timing) else { continue };
        let own = LastArrival { at: timing.issued, trace: row.trace, one_host: true, members: 0 };
        let known = last.entry((row.group_id, seq)).or_insert(own);
        let host = &row.trace.identity.host;
        let (one_host, members) =
            (known.one_host && !host.is_empty() && *host == known.trace.identity.host, known.members + 1);
        *known = LastArrival { one_host, members, ..if own.at > known.at { own } else { *known } };
    }
    let mismatches: Vec<Option<u32>> = (0..case.alignment.groups.len()).map(|id| first_mismatch(case, id)).collect();
    last.retain(|&(group, seq), arrival| {
        arrival.members == case.alignment.groups[group].seats.len() && mismatches[group].is_none_or(|first| seq < first)
    });
    last
}

fn waits(case: &Case) -> Table {
    let last = last_arrivals(case);
    let arrival = |row: &CallRow| last.get(&(row.group_id, row.seq()?)).copied();
    let rows: Vec<(CallRow, LastArrival)> =
        call_rows(case).filter_map(|row| arrival(&row).map(|last| (row, last))).collect();
    vec![
        ("rank", int(&rows, |row| row.0.trace.rank)),
        ("group_id", int(&rows, |row| Some(row.0.group_id))),
        ("group", category(&rows, |row| &case.alignment.groups[row.0.group_id].name)),
        ("seq", int(&rows, |row| row.0.seq())),
        ("op", category(&rows, |row| row.0.signature.op.name())),
        ("arrived_at", column(Column::Time, &rows, |row| Some(row.0.timing?.issued))),
        ("last_rank", int(&rows, |row| row.1.trace.rank)),
        ("waited", column(Column::Duration, &rows, |row| Some(row.1.at.saturating_sub(row.0.timing?.issued)))),
        ("same_clock", column(Column::Bool, &rows, |row| Some(row.1.one_host))),
    ]
}

fn samples(case: &Case) -> Table {
    let passes = passes(case);
    let rows: Vec<_> = passes
        .iter()
        .enumerate()
        .flat_map(|(id, pass)| pass.samples.iter().map(move |part| (id, pass, part)))
        .collect();
    vec![
        ("pass_id", int(&rows, |row| Some(row.0))),
        ("rank", int(&rows, |row| Some(row.2.0))),
        ("file", category(&rows, |row| row.1.place.as_ref().map_or("", |place| &place.file))),
        ("line", int(&rows, |row| Some(row.1.place.as_ref()?.line))),
        ("sampler", category(&rows, |row| &row.1.sampler)),
        ("dataset_length", int(&rows, |row| row.1.dataset_length)),
        ("batches", int(&rows, |row| Some(row.2.1))),
        ("samples", int(&rows, |row| row.2.2)),
        ("repeated", int(&rows, |row| Some(row.1.tally?.repeated))),
        ("dropped", int(&rows, |row| Some(row.1.tally?.dropped))),
        ("read_by_all", int(&rows, |row| Some(row.1.tally?.read_by_all))),
    ]
}
