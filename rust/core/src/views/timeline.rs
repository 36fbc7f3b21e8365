//! The ranks side by side with repeats folded, and the lines at which they synchronise.

use std::collections::BTreeMap;

use imara_diff::{Algorithm, Diff, Token};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::tables::{call_rows, last_arrivals};
use crate::diagnose::{Case, words};
use crate::model::*;

const MAX_COLUMNS: usize = 4;
const MAX_PERIOD: usize = 2048;
/// Ranks are lined up over their latest events only; a diff of more would take minutes.
const MAX_EVENTS: usize = 20_000;

#[derive(Serialize)]
pub struct Timeline {
    /// Ranks that did the same share a column.
    pub columns: Vec<Vec<Rank>>,
    pub hidden_ranks: Vec<Rank>,
    pub earlier_events: usize,
    pub blocks: Vec<Block>,
}

#[derive(Serialize)]
pub struct Block {
    pub times: usize,
    /// A cell a column, empty where those ranks did nothing.
    pub rows: Vec<Vec<String>>,
}

/// A group by its role, so that ranks in sibling groups read alike.
pub fn group_role(group: &crate::align::Group) -> String {
    match group.description.as_str() {
        _ if group.name == DEFAULT_GROUP || group.name == UNNAMED_GROUP => String::new(),
        "" | "undefined" => format!(" in a group of {}", group.members.len()),
        description => format!(" in {description}"),
    }
}

fn events(case: &Case, who: usize, texts: &mut Interner<String>) -> Vec<u32> {
    let trace = case.trace(who);
    let place = |site: &Site| site.user_frame().map_or(String::new(), |frame| format!("  {}", words::location(frame)));
    let mut known = FxHashMap::default();
    let mut call = |index: u32, texts: &mut Interner<String>| {
        let Call { group, signature, site, .. } = *trace.call(index);
        *known.entry((group, signature, site)).or_insert_with(|| {
            let role = group_role(case.alignment.group_of(&case.job, who, index));
            let role = if trace.signature(index).op.is_creation() { "" } else { &role };
            texts.id(format!("{}{role}{}", case.call_text(who, index), place(trace.site(index))))
        })
    };
    let Some(story) = &trace.story else {
        return (0..trace.calls().len() as u32).map(|index| call(index, texts)).collect();
    };
    let event = |event: &Event| match *event {
        Event::Call(index) => Some(call(index, texts)),
        Event::Mark(index) => {
            let mark = story.marks[index as usize];
            let name = match mark.kind {
                MarkKind::Batch => "batch",
                MarkKind::Forward => "forward",
                MarkKind::Backward => "backward",
                MarkKind::Step => "optimizer step",
                MarkKind::Replay => "CUDA graph replay",
                _ => return None,
            };
            Some(texts.id(format!("{name}{}", place(&trace.stream.sites[mark.site as usize]))))
        }
        _ => None,
    };
    let mut ids: Vec<u32> = story.events.iter().filter_map(event).collect();
    ids.push(texts.id(format!("({})", case.ending_text(who))));
    ids
}

/// Pairs up equal items of two sequences; the rest stand beside each other, or beside nothing.
pub fn line_up(before: &[u32], after: &[u32]) -> Vec<(Option<usize>, Option<usize>)> {
    // Training loops are periodic, so trimming a common end would pair different steps: match from the start first.
    let same = before.iter().zip(after).take_while(|(a, b)| a == b).count();
    let tokens = |ids: &[u32]| ids[same..].iter().map(|&id| Token(id)).collect::<Vec<_>>();
    let mut diff = Diff::default();
    diff.compute_with(
        Algorithm::Myers,
        &tokens(before),
        &tokens(after),
        before.iter().chain(after).max().map_or(0, |id| id + 1),
    );
    let (mut pairs, mut left, mut right) =
        ((0..same).map(|index| (Some(index), Some(index))).collect::<Vec<_>>(), same, same);
    while left < before.len() || right < after.len() {
        let removed = left < before.len() && diff.is_removed((left - same) as u32);
        let added = right < after.len() && diff.is_added((right - same) as u32);
        let (takes_left, takes_right) = (removed || !added, added || !removed);
        pairs.push((takes_left.then_some(left), takes_right.then_some(right)));
        (left, right) = (left + usize::from(takes_left), right + usize::from(takes_right));
    }
    pairs
}

/// Cuts a sequence into pieces, each with how many times in a row it occurs.
pub fn fold<T: PartialEq>(items: &[T]) -> Vec<(&[T], usize)> {
    let mut pieces: Vec<(std::ops::Range<usize>, usize)> = Vec::new();
    let mut start = 0;
    while start < items.len() {
        let rest = &items[start..];
        let repeats = |period: usize| 1 + rest[period..].iter().zip(rest).take_while(|(a, b)| a == b).count() / period;
        let mut best = (1, 1);
        for period in (1..=MAX_PERIOD.min(rest.len() / 2)).filter(|&period| rest[period] == rest[0]) {
            // A multiple of a period that is known to repeat can cover no more.
            let times =
                if best.1 > 1 && period % best.0 == 0 && 2 * period <= best.0 * best.1 { 1 } else { repeats(period) };
            if times > 1 && period * times > best.0 * best.1 {
                best = (period, times);
            }
        }
        match pieces.last_mut() {
            Some((range, 1)) if best.1 == 1 => range.end += 1,
            _ => pieces.push((start..start + best.0, best.1)),
        }
        start += best.0 * best.1;
    }
    pieces.into_iter().map(|(range, times)| (&items[range], times)).collect()
}

/// `first` are ranks to show before any others.
pub fn timeline(case: &Case, first: &[Rank]) -> Timeline {
    let mut texts = Interner::default();
    let blank = texts.id(String::new());
    let mut classes: FxHashMap<Vec<u32>, Vec<Rank>> = FxHashMap::default();
    for who in case.job.everyone() {
        classes.entry(events(case, who, &mut texts)).or_default().push(case.job.rank(who));
    }
    let mut classes: Vec<(Vec<u32>, Vec<Rank>)> = classes.into_iter().collect();
    classes.sort_by_key(|(_, ranks)| (std::cmp::Reverse(ranks.len()), ranks[0]));
    if classes.len() > 1 {
        classes[1..].sort_by_key(|(_, ranks)| !ranks.iter().any(|rank| first.contains(rank)));
    }
    let hidden_ranks = sorted(classes.drain(classes.len().min(MAX_COLUMNS)..).flat_map(|(_, ranks)| ranks));
    let earlier_events = classes.iter().map(|(ids, _)| ids.len()).max().unwrap_or(0).saturating_sub(MAX_EVENTS);
    let mut rows: Vec<Vec<u32>> = Vec::new();
    for (column, (ids, _)) in classes.iter().enumerate() {
        let ids = &ids[earlier_events.min(ids.len())..];
        let leads: Vec<u32> =
            rows.iter().map(|row| row.iter().copied().find(|&id| id != blank).unwrap_or(blank)).collect();
        let row = |(old, new): (Option<usize>, Option<usize>)| {
            let mut row = old.map_or(vec![blank; column], |index| rows[index].clone());
            row.push(new.map_or(blank, |index| ids[index]));
            row
        };
        rows = line_up(&leads, ids).into_iter().map(row).collect();
    }
    let cells = |row: &Vec<u32>| row.iter().map(|&id| texts.values[id as usize].clone()).collect();
    let blocks =
        fold(&rows).into_iter().map(|(rows, times)| Block { times, rows: rows.iter().map(cells).collect() }).collect();
    Timeline { columns: classes.into_iter().map(|(_, ranks)| ranks).collect(), hidden_ranks, earlier_events, blocks }
}

/// The calls of one kind that one line makes.
#[derive(Default, Serialize)]
pub struct Sync {
    pub place: Option<Line>,
    pub op: &'static str,
    pub purpose: String,
    pub group: String,
    pub ranks: Vec<Rank>,
    /// This and the next two are for the rank that has most.
    pub count: u64,
    pub bytes: u64,
    pub waited_seconds: f64,
    pub same_clock: bool,
}

pub fn syncs(case: &Case) -> Vec<Sync> {
    let last = last_arrivals(case);
    type Totals = BTreeMap<Rank, (u64, u64, i64)>;
    type Key<'a> = (Option<(&'a Text, u32)>, Op, &'a str, usize);
    let mut lines: BTreeMap<Key, (Totals, bool)> = BTreeMap::new();
    for row in call_rows(case) {
        let place = row.site.user_frame().map(|frame| (&frame.file, frame.line));
        // All of a wrapper's buckets or units are one entry.
        let wrapper = row.site.purpose.split(' ').next().unwrap_or("");
        let (ranks, same_clock) =
            lines.entry((place, row.signature.op, wrapper, row.group_id)).or_insert((Totals::new(), true));
        let arrival = row.seq().and_then(|seq| last.get(&(row.group_id, seq))).zip(row.timing);
        let totals = ranks.entry(row.trace.rank.unwrap_or(0)).or_default();
        totals.0 += 1;
        totals.1 = totals.1.saturating_add(row.signature.bytes().unwrap_or(0));
        totals.2 = totals.2.saturating_add(arrival.map_or(0, |(last, own)| last.at.saturating_sub(own.issued)));
        *same_clock &= arrival.is_none_or(|(last, _)| last.one_host);
    }
    let sync = |((place, op, wrapper, group), (ranks, same_clock)): (Key, (Totals, bool))| Sync {
        place: place.map(|(file, line)| Line { file: file.clone(), line }),
        op: op.name(),
        purpose: wrapper.into(),
        group: case.alignment.groups[group].title(),
        count: ranks.values().map(|totals| totals.0).max().unwrap_or(0),
        bytes: ranks.values().map(|totals| totals.1).max().unwrap_or(0),
        waited_seconds: ranks.values().map(|totals| totals.2).max().unwrap_or(0) as f64 / 1e9,
        ranks: ranks.into_keys().collect(),
        same_clock,
    };
    lines.into_iter().map(sync).collect()
}

/// Each count of optimizer steps, with the ranks that made so many.
pub fn optimizer_steps(case: &Case) -> BTreeMap<u32, Vec<Rank>> {
    let mut counts: BTreeMap<u32, Vec<Rank>> = BTreeMap::new();
    for (who, story) in case.job.traces.iter().enumerate().filter_map(|(who, trace)| Some((who, trace.story.as_ref()?)))
    {
        counts.entry(story.optimizer_steps).or_default().push(case.job.rank(who));
    }
    counts
}
