//! Turns the interpreter's line events into edges and values, and leaves hot loops out.

use std::io;

use rustc_hash::FxHashMap;

use super::Writer;
use super::wire::Record;
use crate::model::{OUTSIDE, Value};

/// A line that runs this often with no call or mark in between is computation, not a decision about
/// communication.
const HOT: u32 = 2000;

/// A test whose values change more often than this between two calls or marks is looking at data,
/// such as the characters of a text. Its numbers and strings are then not kept.
const MOST_CHANGES: u32 = 4;

/// These are counted apart, so that a hot line does not hide that functions begin and end.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Move {
    EntersAt,
    GoesOnFrom,
    LeavesFrom,
}

#[derive(Default)]
struct LineState {
    /// Each line that it has led to, with the id of that edge.
    edges: Vec<(u32, u32)>,
    event_count: u64,
    hits: u32,
    muted: bool,
}

struct TestState {
    id: u32,
    /// What was written last, and in which lap.
    values: Vec<Value>,
    lap: u64,
    event_count: u64,
    changes: u32,
}

/// What one thread has done at each line so far.
#[derive(Default)]
pub struct Flow {
    lines: FxHashMap<(u32, u32, Move), LineState>,
    edges: u32,
    tests: FxHashMap<(u32, u32), TestState>,
}

impl Flow {
    /// Records a move between two lines of a file. Returns whether such moves are still of
    /// interest.
    pub fn moved(
        &mut self,
        writer: &mut Writer,
        file: u32,
        from: u32,
        to: u32,
    ) -> io::Result<bool> {
        let (line, kind) = match (from, to) {
            (OUTSIDE, _) => (to, Move::EntersAt),
            (_, OUTSIDE) => (from, Move::LeavesFrom),
            _ => (from, Move::GoesOnFrom),
        };
        let state = self.lines.entry((file, line, kind)).or_default();
        if state.muted {
            return Ok(false);
        }
        if state.event_count != writer.event_count() {
            (state.event_count, state.hits) = (writer.event_count(), 0);
        }
        state.hits += 1;
        if state.hits > HOT {
            state.muted = true;
            writer.pin(&Record::Muted { file, line });
            return Ok(false);
        }
        if from == to {
            return Ok(true);
        }
        let known = state
            .edges
            .iter()
            .find(|(target, _)| *target == to)
            .map(|&(_, id)| id);
        let id = known.unwrap_or(self.edges);
        if known.is_none() {
            self.edges += 1;
            state.edges.push((to, id));
            writer.pin(&Record::DefineEdge { id, file, from, to });
        }
        writer.write_flow(&Record::Edge(id))?;
        Ok(true)
    }

    /// Records what the statement at a line is about to test. It follows the move to that line.
    pub fn tested(
        &mut self,
        writer: &mut Writer,
        (file, line): (u32, u32),
        names: &[String],
        values: &mut [Value],
    ) -> io::Result<()> {
        let id = self.tests.len() as u32;
        let state = self.tests.entry((file, line)).or_insert_with(|| {
            let names = names.iter().map(String::as_str).collect();
            writer.pin(&Record::DefineTest {
                id,
                file,
                line,
                names,
            });
            TestState {
                id,
                values: Vec::new(),
                lap: 0,
                event_count: 0,
                changes: 0,
            }
        });
        if state.event_count != writer.event_count() {
            (state.event_count, state.changes) = (writer.event_count(), 0);
        }
        if state.changes >= MOST_CHANGES {
            let data = values
                .iter_mut()
                .filter(|value| !matches!(value, Value::None | Value::Bool(_) | Value::Object));
            data.for_each(|value| *value = Value::Unknown);
        }
        if state.values == values && state.lap == writer.lap() {
            return Ok(());
        }
        state.changes += 1;
        (*values).clone_into(&mut state.values);
        state.lap = writer.lap();
        writer.write_flow(&Record::Values {
            test: state.id,
            values: values.iter().map(|&value| value.into()).collect(),
        })
    }

    /// Whether a line ran too often, and is followed no more.
    pub fn is_muted(&self, file: u32, line: u32) -> bool {
        let is_muted = |kind| {
            self.lines
                .get(&(file, line, kind))
                .is_some_and(|state| state.muted)
        };
        is_muted(Move::GoesOnFrom) || is_muted(Move::LeavesFrom)
    }
}
