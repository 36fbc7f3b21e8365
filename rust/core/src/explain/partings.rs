//! Finds the branches, loop ends and exceptions at which two sets of ranks went different ways.

use std::collections::BTreeSet;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{History, loop_end, source_line, visits};
use crate::align::Point;
use crate::model::{Event, Line, MarkKind, OUTSIDE, Story, Text};

/// How many earlier windows show which lines differ in healthy steps too.
const HEALTHY_WINDOWS: usize = 256;
/// Bounds the work where the ranks ran a long way between two collectives.
const MAX_EVENTS: usize = 2_000_000;

/// How likely a parting is to be the cause, likeliest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weight {
    /// The ways had not met again when the calls diverged.
    Decisive,
    /// The same, at a line that also differs in healthy steps.
    DecisiveButUsual,
    /// They met again, but only one of them communicated or trained meanwhile.
    Eventful,
    /// They met again, but may have left different data behind.
    Quiet,
    /// Quiet, and before the last call on which the ranks agreed.
    Earlier,
    /// It differs in healthy steps too, or it does not separate the two sets.
    Usual,
}

#[derive(Clone, Debug)]
pub struct Parting {
    pub at: Line,
    pub weight: Weight,
    pub is_loop: bool,
    /// For each rank that ran the line at that time: its place among the rank's events, and the line that followed.
    pub ways: Vec<(usize, usize, u32)>,
    /// The lines that only one way ran before they met again.
    pub detour: Vec<u32>,
}

/// An exception that only one rank saw, and survived at least for a while.
#[derive(Clone, Debug)]
pub struct Catch {
    pub who: usize,
    pub name: String,
    pub raised_at: Line,
    pub handler: Option<Line>,
    pub position: usize,
}

/// One rank's window.
struct Path<'a> {
    story: &'a Story,
    range: Range<usize>,
}

impl<'a> Path<'a> {
    fn new(history: &History<'a>, point: Point, back: usize) -> Option<Self> {
        let range = history.window(point, back)?;
        Some(Self { story: history.story(point.who)?, range: range.start..range.end.min(range.start + MAX_EVENTS) })
    }

    fn moves(&self) -> impl Iterator<Item = (usize, &'a Line, u32)> + '_ {
        self.range.clone().filter_map(|position| match self.story.events[position] {
            Event::Edge(edge) => {
                Some((position, &self.story.edges[edge as usize].from, self.story.edges[edge as usize].to))
            }
            _ => None,
        })
    }

    /// The lines of the same file reached from a parting on, each with whether a call or mark came first. It stops
    /// where a branch is run again, since the ways would then meet in different turns of a loop.
    fn onward(&self, from: usize, at: &Line, is_loop: bool) -> Vec<(u32, bool)> {
        let mut lines = Vec::new();
        let mut eventful = false;
        // A comprehension that spans lines is run again too, but decides nothing.
        let is_branch = !is_loop && source_line(self.story, at).is_none_or(is_condition);
        for position in (from..self.range.end).take(50_000) {
            match self.story.events[position] {
                Event::Edge(edge) => {
                    let edge = &self.story.edges[edge as usize];
                    if edge.from == *at && position > from && (is_branch || (eventful && !is_loop)) {
                        break;
                    }
                    let in_loop_still = is_loop && edge.to == at.line;
                    if edge.from.file == at.file && !in_loop_still && (edge.to != OUTSIDE || position == from) {
                        lines.push((edge.to, eventful));
                    }
                }
                Event::Call(_) | Event::Mark(_) => eventful = true,
                Event::Exception(_) => {}
            }
        }
        lines
    }
}

/// Each line that the two paths left by different ways, with the first such visit: its number and its two places.
fn differing<'a>(a: &Path<'a>, b: &Path<'a>) -> Vec<(&'a Line, usize, [usize; 2])> {
    type Visits = Vec<(usize, u32)>;
    let mut theirs: FxHashMap<&Line, (usize, Visits)> = FxHashMap::default();
    b.moves().for_each(|(position, line, to)| theirs.entry(line).or_default().1.push((position, to)));
    let mut found = Vec::new();
    for (position, line, to) in a.moves().filter(|(_, line, _)| line.line != OUTSIDE) {
        let Some((count, visits)) = theirs.get_mut(line) else { continue };
        if let Some(&(their_position, _)) = visits.get(*count).filter(|&&(_, their_to)| their_to != to) {
            found.push((line, *count, [position, their_position]));
            visits.clear();
        }
        *count += 1;
    }
    // A rank that has muted a line seems to jump over it.
    let muted = |file: &Text, line: u32| {
        a.story.muted.iter().chain(&b.story.muted).any(|muted| muted.line == line && muted.file == *file)
    };
    let leads_to_muted = |path: &Path, position: usize| match path.story.events[position] {
        Event::Edge(edge) => muted(&path.story.edges[edge as usize].from.file, path.story.edges[edge as usize].to),
        _ => false,
    };
    found.retain(|&(line, _, [ours, theirs])| {
        !muted(&line.file, line.line) && !leads_to_muted(a, ours) && !leads_to_muted(b, theirs)
    });
    found
}

/// Likeliest first. The first rank of each set stands for it, and the rest confirm.
pub fn partings(history: &History, ours: &[Point], theirs: &[Point]) -> Vec<Parting> {
    let (Some(&a), Some(&b)) = (ours.first(), theirs.first()) else { return Vec::new() };
    let paths = |back| Path::new(history, a, back).zip(Path::new(history, b, back));
    let windows: Vec<(Path, Path)> = (0..=HEALTHY_WINDOWS).map_while(paths).collect();
    let differences: Vec<_> = windows.iter().map(|(a, b)| differing(a, b)).collect();
    let mut found: Vec<Parting> = Vec::new();
    for (back, (path_a, path_b)) in windows.iter().enumerate() {
        let usual: FxHashSet<&Line> = differences[back + 1..].iter().flatten().map(|&(line, ..)| line).collect();
        for &(line, visit, places) in differences[back].iter().take(64) {
            if found.iter().any(|parting| parting.at == *line) {
                continue;
            }
            let is_loop = loop_end(path_a.story, line).or(loop_end(path_b.story, line)).is_some();
            let onward = [path_a.onward(places[0], line, is_loop), path_b.onward(places[1], line, is_loop)];
            let (met, detour) = meeting(&onward);
            let way = |point: &Point| {
                let (position, to) =
                    visits(history.story(point.who)?, line, history.window(*point, back)?).nth(visit)?;
                Some((point.who, position, to))
            };
            let [our_ways, their_ways] = [ours, theirs].map(|set| set.iter().filter_map(way).collect::<Vec<_>>());
            let separates = their_ways.iter().all(|way| way.2 != our_ways[0].2)
                && our_ways.iter().all(|way| way.2 != their_ways[0].2);
            let weight = match (met, usual.contains(line)) {
                _ if !separates => Weight::Usual,
                (_, false) if back > 0 => Weight::Earlier,
                (None, false) => Weight::Decisive,
                (None, true) if back == 0 => Weight::DecisiveButUsual,
                (Some(true), false) => Weight::Eventful,
                (Some(false), false) => Weight::Quiet,
                _ => Weight::Usual,
            };
            found.push(Parting { at: line.clone(), weight, is_loop, ways: [our_ways, their_ways].concat(), detour });
        }
        // What came before the previous optimizer step belongs to a step that went well.
        if path_a.story.marks_in(path_a.range.clone()).any(|(_, mark)| mark.kind == MarkKind::Step) || back >= 64 {
            break;
        }
    }
    found.sort_by_key(|parting| parting.weight);
    found
}

/// Branches that only `ours` ran, at which it went a way that it never had before. Latest first.
pub fn departures<'a>(history: &History<'a>, ours: &[Point], theirs: &[Point]) -> Vec<Parting> {
    let path = |set: &[Point]| Path::new(history, *set.first()?, 0);
    let Some((path, other)) = path(ours).zip(path(theirs)) else { return Vec::new() };
    let past = Path { story: path.story, range: 0..path.range.start };
    let mut known: FxHashSet<(&Line, u32)> = past.moves().map(|(_, from, to)| (from, to)).collect();
    let familiar: FxHashSet<&Line> = known.iter().map(|&(from, _)| from).collect();
    let shared: FxHashSet<&Line> = other.moves().map(|(_, from, _)| from).collect();
    let is_branch = |line: &Line| source_line(path.story, line).is_some_and(is_condition);
    let departs = |step: &(usize, &'a Line, u32)| {
        let (_, from, to) = *step;
        familiar.contains(from) && !shared.contains(from) && known.insert((from, to)) && is_branch(from)
    };
    let parting = |(position, at, to): (usize, &Line, u32)| {
        let is_new = |line: &u32| *line != OUTSIDE && !familiar.contains(&Line { line: *line, ..at.clone() });
        let detour = path.onward(position, at, false).into_iter().map(|(line, _)| line).take_while(is_new).collect();
        let way = |point: &Point| {
            let mut visits = visits(history.story(point.who)?, at, history.window(*point, 0)?);
            visits.find(|visit| visit.1 == to).map(|(position, _)| (point.who, position, to))
        };
        let ways = ours.iter().filter_map(way).collect();
        Parting { at: at.clone(), weight: Weight::Quiet, is_loop: false, ways, detour }
    };
    let mut found: Vec<Parting> = path.moves().filter(departs).take(8).map(parting).collect();
    found.reverse();
    found
}

fn is_condition(text: &str) -> bool {
    text.starts_with("if ") || text.starts_with("elif ")
}

/// If the two ways meet: whether anything happened first. Also the lines on the way there.
fn meeting(onward: &[Vec<(u32, bool)>; 2]) -> (Option<bool>, Vec<u32>) {
    let mut first_seen: FxHashMap<u32, usize> = FxHashMap::default();
    onward[1].iter().enumerate().for_each(|(index, &(line, _))| _ = first_seen.entry(line).or_insert(index));
    let met = onward[0].iter().enumerate().find_map(|(index, (line, _))| Some([index, *first_seen.get(line)?]));
    let ends = met.unwrap_or([onward[0].len().min(8), onward[1].len().min(8)]);
    let detour: BTreeSet<u32> = (0..2).flat_map(|way| &onward[way][..ends[way]]).map(|&(line, _)| line).collect();
    (met.map(|[a, b]| onward[0][a].1 || onward[1][b].1), detour.into_iter().collect())
}

/// The last exception in `ours`' window that `theirs` did not have, and that is not routine.
pub fn catch(history: &History, ours: Point, theirs: Point) -> Option<Catch> {
    let (path, other) = (Path::new(history, ours, 0)?, Path::new(history, theirs, 0)?);
    let exception = |story: &'_ Story, position: usize| match story.events[position] {
        Event::Exception(index) => Some(story.exceptions[index as usize].clone()).filter(|e| !e.communication),
        _ => None,
    };
    let seen = |story: &Story, range: Range<usize>| -> FxHashSet<Line> {
        range.filter_map(|at| exception(story, at)).map(|e| e.at).collect()
    };
    let (routine, shared) = (seen(path.story, 0..path.range.start), seen(other.story, other.range.clone()));
    let is_new = |at: &Line| !routine.contains(at) && !shared.contains(at);
    let (position, raised) =
        path.range.clone().rev().find_map(|at| exception(path.story, at).filter(|e| is_new(&e.at)).map(|e| (at, e)))?;
    // It is recorded again in each function that it leaves; the first time is where it was raised.
    let unwinding = |&at: &usize| match path.story.events[at] {
        Event::Edge(_) => true,
        _ => exception(path.story, at).is_some_and(|earlier| earlier.name == raised.name && is_new(&earlier.at)),
    };
    let earlier = (path.range.start..position).rev().take(256).take_while(unwinding);
    let raised = earlier.filter_map(|at| exception(path.story, at)).last().unwrap_or(raised);
    let after = Path { story: path.story, range: position..path.range.end };
    let next: Vec<Line> =
        after.moves().take(16).map(|(_, from, to)| Line { file: from.file.clone(), line: to }).collect();
    let is_handler = |line: &&Line| source_line(path.story, line).is_some_and(|text| text.starts_with("except"));
    let handler = next.iter().skip_while(|line| !is_handler(line)).take_while(is_handler).last().cloned();
    (raised.name != "SystemExit").then_some(Catch {
        who: ours.who,
        name: raised.name,
        raised_at: raised.at,
        handler,
        position,
    })
}
