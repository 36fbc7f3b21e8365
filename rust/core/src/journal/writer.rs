//! Writes a journal so that every finished call to the writer survives SIGKILL.

use std::fs::File;
use std::io;
use std::mem::take;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::backlog::{Backlog, SharedBytes};
use super::encoded::{Encoded, EncodedGraph, EncodedSignature, EncodedSite};
use super::numbering::Numbering;
use super::ring::Ring;
use super::wire::facts::Fact;
use super::wire::{Definition, MarkKind, Record};
use super::{append, encode};
use crate::model::{Members, RankRange, UNKNOWN};

/// Lines are written one by one while that costs under this share of the time; past it they go in
/// batches.
const LINE_WRITE_SHARE: u32 = 400;
const LINE_WRITE_ALLOWANCE: Duration = Duration::from_millis(20);
const MOST_START_UP_BYTES: usize = 512 << 10;
const BATCH_BYTES: usize = 8 << 10;

/// A number for a table of slots, which no other table of this process has.
fn new_table() -> u32 {
    static TABLES: AtomicU32 = AtomicU32::new(1);
    TABLES.fetch_add(1, Ordering::Relaxed)
}

/// The journal of one process. Files and groups are referred to by the ids that it hands out.
pub struct Writer {
    ring: Ring,
    pending: Vec<u8>,
    /// Records that every lap repeats, so that each half can be read alone.
    pinned: Vec<u8>,
    /// Likewise repeated, but forgotten when they grow: shapes that never recur must not fill
    /// memory.
    definitions: Vec<u8>,
    /// The control flow before the first step. Every lap repeats it, since resuming and seeding go
    /// wrong there.
    start_up: Vec<u8>,
    slots: [FxHashMap<Vec<u8>, u32>; 4],
    table: u32,
    numbering: Numbering,
    backlog: Option<Backlog>,
    /// The time of the latest snapshot, until the file shows progress after it. The backlog is not
    /// used meanwhile, since a reader would see the peers go on and this rank still wait.
    standstill: Option<u64>,
    files: u32,
    optimizer_steps: u32,
    started: Instant,
    /// Zero but in tests.
    skipped: Duration,
    last_progress: u64,
    progress_count: u64,
    working_count: u64,
    /// Records are held back until a batch is full.
    batching: bool,
    line_write_time: Duration,
}

impl Writer {
    /// Never overwrites a file. The journal stays within `max_bytes`.
    pub fn create(path: &Path, max_bytes: u64) -> io::Result<Self> {
        Ok(Self {
            ring: Ring::create(path, max_bytes)?,
            pending: Vec::new(),
            pinned: Vec::new(),
            definitions: Vec::new(),
            start_up: Vec::new(),
            slots: Default::default(),
            table: new_table(),
            numbering: Numbering::default(),
            backlog: None,
            standstill: None,
            files: 0,
            optimizer_steps: 0,
            started: Instant::now(),
            skipped: Duration::ZERO,
            last_progress: 0,
            progress_count: 0,
            working_count: 0,
            batching: false,
            line_write_time: Duration::ZERO,
        })
    }

    /// With shared memory, records stay in it until the next `flush`.
    pub fn set_backlog(&mut self, memory: Option<Box<dyn SharedBytes>>) -> io::Result<()> {
        self.flush()?;
        self.backlog = memory.map(Backlog::new);
        Ok(())
    }

    /// Returns whether the pending records are safe without a write.
    fn keep_in_backlog(&mut self) -> bool {
        let (ring, pending) = (&self.ring, &self.pending);
        let may_wait = self.standstill.is_none() && ring.has_room(pending);
        let backlog = self.backlog.as_mut().filter(|_| may_wait);
        backlog.is_some_and(|backlog| {
            pending.len() as u64 <= ring.half / 16 && backlog.keep(pending, ring.end(), ring.lap)
        })
    }

    pub(crate) fn now(&self) -> u64 {
        (self.started.elapsed() + self.skipped).as_micros() as u64
    }

    pub(crate) fn lap(&self) -> u64 {
        self.ring.lap
    }

    /// The time since the last progress.
    pub fn quiet(&self) -> Duration {
        Duration::from_micros(self.now() - self.last_progress)
    }

    /// Grows with each call and mark, and with each sign of work.
    pub fn progress_count(&self) -> u64 {
        self.progress_count
    }

    /// Grows with each call and mark.
    pub fn event_count(&self) -> u64 {
        self.progress_count - self.working_count
    }

    pub(crate) fn write(&mut self, record: &Record) -> io::Result<()> {
        self.buffer(record);
        if self.keep_in_backlog() || (self.batching && !self.batch_is_full()) {
            Ok(())
        } else {
            self.flush()
        }
    }

    /// Lets `write` put many records into the file at once.
    pub fn in_batches<T>(
        &mut self,
        write: impl FnOnce(&mut Self) -> io::Result<T>,
    ) -> io::Result<T> {
        self.batching = true;
        let outcome = write(self);
        self.batching = false;
        if !self.keep_in_backlog() {
            self.flush()?;
        }
        outcome
    }

    fn batch_is_full(&self) -> bool {
        self.pending.len() > BATCH_BYTES.min(self.ring.half as usize / 16)
    }

    /// Records progress that is no call and no mark.
    pub fn working(&mut self) -> io::Result<()> {
        self.working_count += 1;
        let at = self.progress();
        self.write(&Record::Working { at })
    }

    /// Like `write`, for a record that is left out if it would crowd out the rest. Returns whether
    /// it was written.
    pub(crate) fn write_if_small(&mut self, record: &Record) -> io::Result<bool> {
        if encode(record).len() as u64 > self.ring.half / 8 {
            Ok(false)
        } else {
            self.write(record).map(|()| true)
        }
    }

    pub(crate) fn buffer(&mut self, record: &Record) {
        self.pending = append(record, take(&mut self.pending));
    }

    /// Buffers a record that later laps need too.
    pub(crate) fn pin(&mut self, record: &Record) {
        self.pinned = append(record, take(&mut self.pinned));
        self.buffer(record);
    }

    /// For the many small records of control flow.
    pub(crate) fn write_flow(&mut self, record: &Record) -> io::Result<()> {
        self.buffer(record);
        let room = (self.ring.half as usize / 16).min(MOST_START_UP_BYTES);
        if self.optimizer_steps == 0 && self.ring.lap == 1 && self.start_up.len() < room {
            self.start_up = append(record, take(&mut self.start_up));
        }
        if self.keep_in_backlog() {
            return Ok(());
        }
        // Asking the clock would cost as much as the record, so this goes by the last progress.
        let share = Duration::from_micros(self.last_progress) / LINE_WRITE_SHARE;
        if self.line_write_time < LINE_WRITE_ALLOWANCE + share {
            let began = Instant::now();
            self.flush()?;
            self.line_write_time += began.elapsed();
        } else if self.batch_is_full() {
            self.flush()?;
        }
        Ok(())
    }

    /// Refuses a fact or a key that the format does not have.
    pub fn fact(&mut self, json: &str) -> io::Result<()> {
        let pinned = !Fact::parse_strictly(json)
            .map_err(io::Error::other)?
            .is_passing();
        let record = Record::Fact {
            at: self.now(),
            json,
        };
        if pinned {
            self.pin(&record);
            self.flush()
        } else {
            self.write_if_small(&record).map(drop)
        }
    }

    /// Returns the id. The source is left out if there is no room for it.
    pub fn define_file(&mut self, path: &str, user: bool, source: &str) -> u32 {
        let fits = (self.pinned.len() + source.len()) as u64 <= self.ring.half / 4;
        self.pin(&Record::DefineFile {
            id: self.files,
            path,
            user,
            source: if fits { source } else { "" },
        });
        self.files += 1;
        self.files - 1
    }

    /// Returns the id. `issued` counts the group's collectives from before recording began.
    pub fn define_group(
        &mut self,
        name: &str,
        description: &str,
        backend: &str,
        generation: u32,
        ranks: &[u32],
        issued: u32,
    ) -> u32 {
        let id = self.numbering.add_group(issued);
        let ranges: Vec<RankRange> = ranks.iter().copied().collect::<Members>().into();
        let members = ranges.into_iter().map(Into::into).collect();
        self.pin(&Record::DefineGroup {
            id,
            name,
            description,
            backend,
            generation,
            members,
        });
        id
    }

    /// The slots of the definitions that the next record uses.
    fn define<const N: usize>(
        &mut self,
        wanted: [(Definition, &Encoded); N],
    ) -> io::Result<[u32; N]> {
        if self.definitions.len() as u64 > (self.ring.half / 8).min(4 << 20) {
            self.flush()?;
            self.definitions.clear();
            self.slots.iter_mut().for_each(FxHashMap::clear);
            self.table = new_table();
        }
        Ok(wanted.map(|(kind, encoded)| {
            encoded.slot_in(self.table).unwrap_or_else(|| {
                let slot = self.slot_of(kind, &encoded.bytes);
                encoded.remember(self.table, slot);
                slot
            })
        }))
    }

    fn slot_of(&mut self, kind: Definition, bytes: &[u8]) -> u32 {
        let slots = &mut self.slots[kind as usize];
        if let Some(&slot) = slots.get(bytes) {
            return slot;
        }
        let slot = slots.len() as u32;
        slots.insert(bytes.to_vec(), slot);
        let record = Record::Define { slot, kind, bytes };
        self.definitions = append(&record, take(&mut self.definitions));
        self.buffer(&record);
        slot
    }

    /// Returns its `seq`. `backend_seq` is the number that torch gives the call, if it gives one.
    pub fn call(
        &mut self,
        group: u32,
        signature: &EncodedSignature,
        site: &EncodedSite,
        backend_seq: Option<u32>,
    ) -> io::Result<u32> {
        let seq = self.numbering.next(group, signature);
        let [signature, site] = self.define([
            (Definition::Signature, &signature.encoded),
            (Definition::Site, &site.0),
        ])?;
        let (at, backend_seq) = (self.progress(), backend_seq.unwrap_or(UNKNOWN));
        self.write(&Record::Call {
            at,
            group,
            signature,
            site,
            seq,
            backend_seq,
        })?;
        Ok(seq)
    }

    /// A wait has ended. `call` is the group and the `seq` of what it was for, if that is known.
    pub fn waited(&mut self, time: Duration, call: Option<(u32, u32)>) -> io::Result<()> {
        let (at, microseconds) = (self.now(), time.as_micros() as u64);
        self.write(&Record::Waited {
            at,
            microseconds,
            call,
        })?;
        // A snapshot that was taken during the wait is no longer where the rank stands.
        match self.standstill {
            Some(seen) if at - seen <= microseconds => self.working(),
            _ => Ok(()),
        }
    }

    /// Takes back the group's latest call.
    pub fn reject(&mut self, group: u32, reason: &str) -> io::Result<()> {
        self.numbering.undo(group);
        self.write(&Record::Rejected { group, reason })
    }

    /// The making of a group has returned.
    pub fn created(&mut self, group: u32) -> io::Result<()> {
        let at = self.progress();
        self.write(&Record::Created { at, group })
    }

    /// `detail` means what `kind` says.
    pub fn mark(&mut self, kind: MarkKind, site: &EncodedSite, detail: u64) -> io::Result<()> {
        let [site] = self.define([(Definition::Site, &site.0)])?;
        let at = self.progress();
        self.write(&Record::Mark {
            at,
            kind,
            site,
            detail,
        })?;
        self.optimizer_steps += u32::from(kind == MarkKind::Step);
        Ok(())
    }

    /// A backward pass is about to run.
    pub fn backward(&mut self, site: &EncodedSite, graph: &EncodedGraph) -> io::Result<()> {
        let [site, graph] =
            self.define([(Definition::Site, &site.0), (Definition::Graph, &graph.0)])?;
        let at = self.progress();
        self.write(&Record::Mark {
            at,
            kind: MarkKind::Backward,
            site,
            detail: graph.into(),
        })
    }

    /// Replaces the graph of the backward pass that is running.
    pub fn correct_graph(&mut self, graph: &EncodedGraph) -> io::Result<()> {
        let [graph] = self.define([(Definition::Graph, &graph.0)])?;
        self.write(&Record::CorrectedGraph { graph })
    }

    /// A pass over a data loader begins. `ordinal` counts those that began before at the same line.
    pub fn begin_pass(
        &mut self,
        id: u32,
        site: &EncodedSite,
        ordinal: u32,
        dataset_length: Option<u64>,
        sampler: &str,
    ) -> io::Result<()> {
        let [site] = self.define([(Definition::Site, &site.0)])?;
        self.write(&Record::Pass {
            id,
            site,
            ordinal,
            dataset_length,
            sampler,
        })
    }

    /// The indices of one batch. Returns false if there are too many to keep.
    pub fn samples(&mut self, pass: u32, indices: Vec<u64>) -> io::Result<bool> {
        self.write_if_small(&Record::Samples { pass, indices })
    }

    /// A pass has handed out its last batch.
    pub fn end_pass(&mut self, pass: u32) -> io::Result<()> {
        self.write(&Record::PassEnd { pass })
    }

    /// An exception has reached a line of the user's.
    pub fn exception(
        &mut self,
        file: u32,
        line: u32,
        name: &str,
        communication: bool,
    ) -> io::Result<()> {
        self.write_flow(&Record::Exception {
            file,
            line,
            name,
            communication,
        })
    }

    /// The next call or snapshot is made while an exception is being handled.
    pub fn handling(&mut self, name: &str, message: &str) -> io::Result<()> {
        self.write(&Record::Handling { name, message })
    }

    /// Where a quiet rank stands, and whether it may be waiting for others there.
    pub fn snapshot(&mut self, site: &EncodedSite, waiting: bool) -> io::Result<()> {
        let [site] = self.define([(Definition::Site, &site.0)])?;
        self.standstill = Some(self.now());
        self.write(&Record::Snapshot {
            at: self.now(),
            site,
            waiting,
        })
    }

    /// An exception that nothing caught.
    pub fn raised(&mut self, site: &EncodedSite, name: &str, message: &str) -> io::Result<()> {
        let [site] = self.define([(Definition::Site, &site.0)])?;
        self.write(&Record::Raised {
            at: self.now(),
            site,
            name,
            message,
        })
    }

    /// The process was told to stop.
    pub fn signal(&mut self, signal: i32) -> io::Result<()> {
        self.write(&Record::Signal {
            at: self.now(),
            signal,
        })
    }

    /// The process is still there.
    pub fn alive(&mut self) -> io::Result<()> {
        self.write(&Record::Alive { at: self.now() })
    }

    /// A Flight Recorder dump, which is left out if it would crowd out the rest.
    pub fn flight(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_if_small(&Record::Flight { bytes }).map(drop)
    }

    /// Moves the clock on, so that a test need not wait.
    #[cfg(test)]
    pub(crate) fn skip(&mut self, time: Duration) {
        self.skipped += time;
    }

    fn progress(&mut self) -> u64 {
        self.progress_count += 1;
        self.last_progress = self.now();
        self.last_progress
    }

    /// Writes the records that were held back.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        let mut payload = take(&mut self.pending);
        if !self.ring.has_room(&payload) {
            self.next_lap()?;
        }
        if !self.ring.has_room(&payload) {
            return Err(io::Error::other(
                "the journal's size limit is too small for this job",
            ));
        }
        self.ring.append(&payload)?;
        self.backlog.iter_mut().for_each(Backlog::clear);
        self.standstill.take_if(|at| *at < self.last_progress);
        payload.clear();
        self.pending = payload;
        Ok(())
    }

    /// Says, if it still can, that what follows is missing. Without this a reader would take the
    /// process for dead.
    pub fn abandon(mut self) {
        let _ = self.flush();
        self.backlog.iter_mut().for_each(Backlog::clear);
        self.ring.abandon();
    }

    /// A second handle, for syncing without holding up the writer.
    pub fn handle(&self) -> io::Result<File> {
        self.ring.file.try_clone()
    }

    fn next_lap(&mut self) -> io::Result<()> {
        // What it holds belongs to the lap that is about to be closed.
        self.backlog.iter_mut().for_each(Backlog::clear);
        let collectives = self.numbering.collectives();
        let (at, optimizer_steps) = (self.last_progress, self.optimizer_steps);
        let progress = encode(&Record::Progress {
            at,
            optimizer_steps,
            collectives,
        });
        let start_up = encode(&Record::StartUp {
            records: &self.start_up,
        });
        let opening = [&self.pinned[..], &self.definitions, &start_up, &progress].concat();
        if opening.len() as u64 > self.ring.half * 3 / 4 {
            return Err(io::Error::other(
                "the journal's size limit is too small for this job",
            ));
        }
        self.ring.next_lap(&opening)
    }
}
