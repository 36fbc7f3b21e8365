//! Builds a trace from a journal's records.

mod budget;
mod control_flow;
mod facts;
mod hashes;
mod numbers;
mod waits;

use std::mem::take;
use std::sync::Arc;

use index_vec::IndexVec;
use rustc_hash::FxHashMap;
use serde_json::{Map, Value};

use super::completion::{Completions, Shown, Tables};
use super::definitions::Definitions;
use super::pauses::Pauses;
use super::stop::Stop;
use crate::journal::wire::{self, Record};
use crate::model::{
    Call, CallId, Counters, EdgeId, Ending, Event, EventLog, EventTime, GroupView, Interner, Line,
    LoaderPass, LocalGroupId, Mark, MarkKind, Members, Op, RankRange, SIGINT, Snapshot, State,
    Stream, Text, Timing, Trace, ValueId, Values, ValuesId,
};
use crate::read::Depth;
pub use budget::LatestEvents;

/// A call gets its state from a record that follows it within this many calls.
const RECENT_CALLS: usize = 1024;
/// A verdict needs the times of only so many of the latest calls and marks.
const TIMED_EVENTS: usize = 1 << 14;

#[derive(Clone, Default)]
#[expect(
    clippy::struct_excessive_bools,
    reason = "any of them can hold with any other"
)]
pub struct Replay {
    pub trace: Trace,
    pub latest_progress: u64,
    depth: Depth,
    log: EventLog,
    started: Option<i64>,
    latest: u64,
    calls: IndexVec<CallId, Call>,
    defined: Definitions,
    edges: FxHashMap<u32, EdgeId>,
    /// Each test's line, and the names of what it reads.
    tests: FxHashMap<u32, (Line, Vec<Text>)>,
    values: Interner<ValuesId, Values>,
    groups: FxHashMap<u32, LocalGroupId>,
    passes: FxHashMap<u32, usize>,
    names: Interner<ValueId, Text>,
    setup: Map<String, Value>,
    /// The latest, and those taken before it at the same call.
    flights: Vec<Completions>,
    /// The rank's stack was taken after those dumps, so the next ones are of a later time.
    flights_are_stale: bool,
    pauses: Pauses,
    /// It applies to the next snapshot.
    waits_for_device: bool,
    stop: Option<Stop>,
    ended_at: Option<u64>,
    lost_peers: bool,
    continues: bool,
    /// How many events were kept when the rest were forgotten.
    start_up_events: usize,
}

impl Replay {
    pub fn new(depth: Depth) -> Self {
        Self {
            depth,
            ..Self::default()
        }
    }

    /// `None` if the frame makes no sense.
    pub fn frame(&mut self, mut payload: &[u8]) -> Option<()> {
        self.continues = false;
        while !payload.is_empty() {
            let (record, rest) = postcard::take_from_bytes(payload).ok()?;
            self.record(record)?;
            payload = rest;
        }
        Some(())
    }

    #[expect(
        clippy::too_many_lines,
        reason = "it has one short arm for each kind of record"
    )]
    fn record(&mut self, record: Record) -> Option<()> {
        match record {
            Record::Edge(_)
            | Record::DefineEdge { .. }
            | Record::Muted { .. }
            | Record::Exception { .. }
            | Record::DefineTest { .. }
            | Record::Values { .. }
            | Record::Handling { .. } => self.control_flow(record)?,
            Record::StartUp { records } => self.start_up(records)?,
            Record::Call {
                at,
                group,
                signature,
                site,
                seq,
                backend_seq,
            } => {
                let (group, step) = (*self.groups.get(&group)?, self.log.optimizer_steps);
                let (signature, site) =
                    (self.defined.signature(signature)?, self.defined.site(site)?);
                self.call(
                    at,
                    Call {
                        group,
                        signature,
                        site,
                        seq,
                        backend_seq,
                        step,
                        state: State::Issued,
                    },
                );
            }
            Record::Mark {
                at,
                kind,
                site,
                detail,
            } => self.mark(at, kind, site, detail)?,
            Record::Waited {
                at,
                microseconds,
                call,
            } => self.waited(at, microseconds, call),
            Record::CorrectedGraph { graph } => self.correct_graph(graph)?,
            Record::Alive { at } => self.still_there(at),
            Record::Working { at } => {
                self.progressed(at);
                self.outdate_flights();
            }
            Record::Define { slot, kind, bytes } => self.defined.define(slot, kind, bytes)?,
            Record::DefineFile {
                id,
                path,
                user,
                source,
            } => {
                let path = self.defined.define_file(id, path, user);
                if !source.is_empty() {
                    self.log
                        .sources
                        .entry(path)
                        .or_insert_with(|| source.into());
                }
            }
            Record::DefineGroup {
                id,
                name,
                description,
                backend,
                generation,
                members,
            } if !self.groups.contains_key(&id) => {
                let members =
                    Members::try_from(members.into_iter().map(RankRange::from).collect::<Vec<_>>())
                        .ok()?;
                let (name, description, backend, local_id) =
                    (name.into(), description.into(), backend.into(), Some(id));
                let view = GroupView {
                    name,
                    description,
                    members,
                    generation,
                    backend,
                    local_id,
                    ..GroupView::default()
                };
                self.groups.insert(id, self.trace.groups.push(view));
            }
            Record::DefineGroup { .. } => {}
            Record::Created { at, group } => {
                self.progressed(at);
                self.settle(group, State::Done, |call| call.seq == 0);
            }
            Record::Rejected { group, reason } => {
                let call = self.settle(group, State::Rejected, |_| true);
                self.log
                    .rejections
                    .extend(call.map(|call| (call, reason.to_owned())));
            }
            Record::Pass {
                id,
                site,
                ordinal,
                dataset_length,
                sampler,
            } => {
                let (site, sampler) = (self.defined.site(site)?, sampler.into());
                self.passes.insert(id, self.log.passes.len());
                self.log.passes.push(LoaderPass {
                    site,
                    ordinal,
                    dataset_length,
                    sampler,
                    indices: Vec::new(),
                    batches: 0,
                    finished: false,
                    shuffle: None,
                    made_at: None,
                    steps: self.log.optimizer_steps..self.log.optimizer_steps,
                    first_batches: Vec::new(),
                });
            }
            Record::Samples { pass, indices } => self.pass(pass, |pass| {
                pass.finished = false;
                pass.indices.extend(indices);
                pass.batches += 1;
            }),
            Record::PassEnd { pass } => self.pass(pass, |pass| pass.finished = true),
            Record::Snapshot { at, site, waiting } => {
                let (stack, waits_for_device) =
                    (self.defined.stack(site)?, take(&mut self.waits_for_device));
                self.snapshot(
                    at,
                    Snapshot {
                        stack,
                        waiting,
                        waits_for_device,
                    },
                );
            }
            Record::Raised {
                at,
                name: "KeyboardInterrupt",
                ..
            } => {
                self.signalled(at, SIGINT).is_fatal = true;
            }
            Record::Raised {
                at,
                site,
                name,
                message,
            } => {
                self.end(
                    at,
                    Ending::Raised {
                        name: name.into(),
                        message: message.into(),
                        stack: self.defined.stack(site)?,
                    },
                );
            }
            Record::Signal { at, signal } => _ = self.signalled(at, signal),
            Record::Flight { bytes } => self.completions(Shown::Dump(bytes.into())),
            Record::Fact { at, json } => self.fact(at, serde_json::from_str(json).ok()?)?,
            Record::Progress {
                at,
                optimizer_steps,
                collectives,
            } => {
                let counters = |(local_id, enqueued)| Counters {
                    local_id,
                    enqueued,
                    completed: 0,
                };
                self.trace.counters = collectives.into_iter().map(counters).collect();
                (self.latest_progress, self.log.optimizer_steps) = (at, optimizer_steps);
            }
            Record::Continues => self.continues = true,
        }
        Some(())
    }

    fn call(&mut self, at: u64, call: Call) {
        self.progressed(at);
        self.outdate_flights();
        self.note_time(at, 0);
        let call = self.with_external_state(call);
        self.log.call_positions.push(self.log.events.len() as u32);
        self.log.events.push(Event::Call(self.calls.push(call)));
        self.lost_peers = false;
        // A job that sets itself up again has dealt with its timeout.
        if self.defined.signatures.get(call.signature).op == Op::Init {
            self.log.timeout = None;
        }
        if self.depth == Depth::Tables {
            self.trace.times.push(Timing {
                issued: self.time(at),
                finished: 0,
            });
        }
    }

    fn mark(&mut self, at: u64, kind: wire::MarkKind, site: u32, detail: u64) -> Option<()> {
        let kind = match kind {
            wire::MarkKind::Batch => MarkKind::Batch,
            wire::MarkKind::Forward => MarkKind::Forward,
            wire::MarkKind::ForwardEnd => MarkKind::ForwardEnd {
                autograd_nodes: detail,
            },
            wire::MarkKind::Backward => MarkKind::Backward(self.defined.graph(detail)?),
            wire::MarkKind::BackwardEnd => MarkKind::BackwardEnd,
            wire::MarkKind::Step => MarkKind::Step {
                replicated_elements: detail,
            },
            wire::MarkKind::Replay => MarkKind::Replay {
                was_recorded: detail != 0,
            },
            wire::MarkKind::Destroy => MarkKind::Destroy,
        };
        let mark = Mark {
            kind,
            site: self.defined.site(site)?,
            step: self.log.optimizer_steps,
        };
        self.progressed(at);
        self.note_time(at, if kind == MarkKind::Batch { detail } else { 0 });
        self.log.events.push(Event::Mark(self.log.marks.push(mark)));
        if let MarkKind::Step { .. } = kind {
            self.outdate_flights();
            self.log.optimizer_steps = self.log.optimizer_steps.saturating_add(1);
            self.log.step_times.push(self.time(at));
        }
        Some(())
    }

    /// Of the event that comes next.
    fn note_time(&mut self, at: u64, fetch_microseconds: u64) {
        if self.depth == Depth::Verdict && self.log.times.len() == TIMED_EVENTS {
            self.log.times.pop_front();
        }
        self.log.times.push_back(EventTime {
            position: self.log.events.len() as u32,
            fetch_microseconds: fetch_microseconds.try_into().unwrap_or(u32::MAX),
            at: self.time(at),
        });
    }

    /// Passes within the running one have ended, and are passed over.
    fn correct_graph(&mut self, slot: u32) -> Option<()> {
        let (graph, mut ended) = (self.defined.graph(slot.into())?, 0);
        for mark in self.log.marks.iter_mut().rev() {
            match mark.kind {
                MarkKind::BackwardEnd => ended += 1,
                MarkKind::Backward(_) if ended > 0 => ended -= 1,
                MarkKind::Backward(_) => {
                    mark.kind = MarkKind::Backward(graph);
                    break;
                }
                _ => {}
            }
        }
        Some(())
    }

    fn snapshot(&mut self, at: u64, snapshot: Snapshot) {
        self.still_there(at);
        let (since, position) = (self.time(self.latest_progress), self.log.events.len());
        self.pauses.stood(since, self.time(at), position, &snapshot);
        // A stop may free a rank from its wait, and where it stood before is then the evidence.
        if self
            .stop
            .is_none_or(|stop| stop.events == self.log.events.len())
        {
            self.trace.snapshot = Some(snapshot);
        }
        self.flights_are_stale = true;
    }

    fn completions(&mut self, shown: Shown) {
        let (calls, in_teardown) = (self.calls.len(), self.in_teardown());
        let is_new_look = take(&mut self.flights_are_stale);
        let replaces = is_new_look && !in_teardown;
        self.flights
            .retain(|flight| flight.calls == calls && !replaces);
        let completions = Completions {
            shown,
            calls,
            in_teardown,
            outdated: false,
        };
        if !in_teardown {
            self.pauses
                .saw(self.time(self.latest), &completions, is_new_look);
        }
        self.flights.push(completions);
    }

    fn still_there(&mut self, at: u64) {
        self.latest = at;
        let Some(stop) = self.stop.filter(|_| !self.lost_peers) else {
            return;
        };
        let stall_after = self
            .setup
            .get("stall_after")
            .and_then(Value::as_f64)
            .unwrap_or(f64::INFINITY);
        if stop.is_outlived(at, stall_after) {
            self.stop = None;
            self.trace
                .snapshot
                .take_if(|_| stop.events != self.log.events.len());
        }
    }

    fn progressed(&mut self, at: u64) {
        self.still_there(at);
        self.latest_progress = at;
        self.pauses.end(self.time(at));
        self.stop.take_if(|stop| stop.is_shrugged_off(at));
        if self.stop.is_none() {
            self.trace.snapshot = None;
        }
    }

    fn in_teardown(&self) -> bool {
        let has_failed = self.lost_peers || self.log.timeout.is_some();
        self.stop.is_some() || self.trace.ending.is_some() || has_failed
    }

    fn outdate_flights(&mut self) {
        if !self.in_teardown() {
            self.flights
                .iter_mut()
                .for_each(|flight| flight.outdated = true);
        }
    }

    fn signalled(&mut self, at: u64, signal: i32) -> &mut Stop {
        let (events, progress) = (self.log.events.len(), self.latest_progress);
        self.latest = at;
        self.stop.get_or_insert(Stop {
            at,
            signal,
            events,
            progress,
            is_fatal: false,
        })
    }

    /// The first ending stands: an error is followed by an exit, and a signal by whatever its
    /// handler does.
    fn end(&mut self, at: u64, ending: Ending) {
        if self.stop.is_none() && self.trace.ending.is_none() {
            (self.trace.ending, self.ended_at) = (Some(ending), Some(at));
        }
        self.latest = at;
    }

    /// Gives a state to the latest call of a group, which is never far back.
    fn settle(&mut self, group: u32, state: State, fits: fn(&Call) -> bool) -> Option<CallId> {
        let group = *self.groups.get(&group)?;
        let mut recent = self.calls.iter_mut_enumerated().rev().take(RECENT_CALLS);
        let (index, call) = recent.find(|(_, call)| call.group == group && fits(call))?;
        call.state = state;
        Some(index)
    }

    /// A pass that began in a dropped lap is not known, and its samples say nothing.
    fn pass(&mut self, id: u32, change: impl FnOnce(&mut LoaderPass)) {
        if let Some(pass) = self
            .passes
            .get(&id)
            .map(|&index| &mut self.log.passes[index])
        {
            pass.steps.end = self.log.optimizer_steps;
            change(pass);
        }
    }

    fn time(&self, at: u64) -> i64 {
        self.started
            .unwrap_or(0)
            .saturating_add((at as i64).saturating_mul(1000))
    }

    /// `None` if the journal does not even say which process wrote it.
    pub fn finish(mut self, whole: bool) -> Option<Trace> {
        let started = self.started?;
        self.trace.span = Some((started, self.time(self.latest)));
        self.trace.limits.cut = !whole || self.continues;
        let signatures = take(&mut self.defined.signatures).into_values();
        let sites = take(&mut self.defined.sites).into_values();
        let tables = Tables {
            signatures: &signatures,
            sites: &sites,
            groups: &self.trace.groups,
        };
        self.log.pauses = take(&mut self.pauses).finish(&self.calls.raw, tables);
        for flight in &self.flights {
            self.log.last_call_retired |= flight.apply(&mut self.calls.raw, tables);
        }
        let stop = self.stop.filter(|_| self.trace.ending.is_none());
        if let Some(stop) = stop {
            (self.latest_progress, self.latest, self.ended_at) =
                (stop.progress, stop.at, Some(stop.at));
            self.trace.ending = Some(Ending::Signalled {
                signal: stop.signal,
            });
        }
        self.log.last_progress = self.time(self.latest_progress);
        self.log.last_seen = self.time(self.ended_at.unwrap_or(self.latest));
        self.log.ended_at = self.ended_at.map(|at| self.time(at));
        self.log.setup = serde_json::from_value::<wire::facts::Setup>(Value::Object(self.setup))
            .unwrap_or_default()
            .into();
        self.log.events.shrink_to_fit();
        self.calls.shrink_to_fit();
        self.log.values = self.values.into_values();
        self.log.graphs = self.defined.graphs.into_values();
        let stream = Stream {
            calls: self.calls,
            signatures,
            sites,
        };
        let mut trace = Trace {
            stream: Arc::new(stream),
            log: Some(Box::new(self.log)),
            ..self.trace
        };
        if let Some(stop) = stop {
            trace.truncate(stop.events);
        }
        Some(trace)
    }
}
