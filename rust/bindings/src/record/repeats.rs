//! Records a call that is like an earlier one, with no Python and no GIL.
//!
//! The native kernel offers each call. One that is not known goes to the tap, which records it and
//! says what it wrote. Once the tap has said the same twice, that answer is used from then on.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use tracediff_core::Signature;
use tracediff_core::journal::{EncodedSignature, EncodedSite};

use super::arguments::Layout;
use super::private::dispatcher::FirstTensor;
use super::private::frames::{self, Slot};
use super::route::Route;
use super::sink::Sink;
use super::stack::KnownStack;
use super::{lock, mix, this_thread, waits};

const MOST_ENTRIES: usize = 1 << 14;

/// A call's arguments, as the native kernel reads them.
#[derive(Default)]
pub struct RawCall {
    /// Stands for the op, the stack, the thread and all of the arguments but their sizes.
    key: u64,
    /// Each shape or list of splits, after its length. [`END_OF_ARGUMENT`] follows each argument.
    sizes: Vec<i64>,
    pub group: usize,
    pub first_tensor: Option<FirstTensor>,
    /// It went to the tap, which has yet to answer.
    is_open: bool,
}

pub const END_OF_ARGUMENT: i64 = -1;

impl RawCall {
    pub fn add_setting(&mut self, setting: u64) {
        self.key = mix(self.key, setting);
    }

    pub fn add_sizes(&mut self, sizes: impl ExactSizeIterator<Item = i64>) {
        self.sizes.push(sizes.len() as i64);
        self.sizes.extend(sizes);
    }

    pub fn end_argument(&mut self) {
        self.add_setting(u64::MAX);
        self.sizes.push(END_OF_ARGUMENT);
    }
}

thread_local!(static LATEST: RefCell<RawCall> = RefCell::default());

/// What else decides a call's site, besides its stack and its arguments.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DependsOn {
    Nothing,
    /// The key of a loop, or an FSDP unit.
    Variable(Slot),
    /// Its size, and how many of DDP's buckets the backward pass has reduced.
    Position,
    /// Only Python can tell.
    Unknown,
}

/// What the tap wrote for a call.
pub struct Answer {
    pub route: Arc<Route>,
    pub layout: Layout,
    pub signature: Signature,
    pub site: Arc<EncodedSite>,
    pub asynchronous: Option<bool>,
    /// The id of the DDP model whose bucket it is.
    pub bucket_of: Option<usize>,
    /// The dispatch key of the backend's kernel.
    pub next_key: u16,
    /// It keeps alive the code that the call's key refers to.
    pub stack: Arc<KnownStack>,
}

struct Known {
    answer: Answer,
    sizes: Vec<i64>,
    signature: EncodedSignature,
    is_confirmed: bool,
}

enum Entry {
    Known(Box<Known>),
    Depends(
        DependsOn,
        #[expect(dead_code, reason = "it keeps a slot's code alive")] Arc<KnownStack>,
    ),
}

#[derive(Default)]
struct Table {
    entries: FxHashMap<u64, Entry>,
    /// For each DDP model, the buckets that this backward pass has reduced.
    buckets: FxHashMap<usize, u32>,
}

/// The calls of one recording.
pub struct Repeats {
    pub sink: Arc<Sink>,
    table: Mutex<Table>,
    /// Stands for the backward passes that are running.
    pub backward_passes: AtomicU64,
    /// A CUDA graph is being captured, and only Python knows which calls go into it.
    pub is_capturing: AtomicBool,
    /// How many calls were recorded here.
    pub count: AtomicU64,
}

static CURRENT: AtomicPtr<Repeats> = AtomicPtr::new(std::ptr::null_mut());

pub fn current() -> Option<&'static Repeats> {
    // SAFETY: it is null, or was set from a reference that lives for ever.
    unsafe { CURRENT.load(Ordering::Acquire).as_ref() }.filter(|repeats| repeats.sink.is_open())
}

/// A call that is in the journal, and has yet to reach its backend.
pub struct Repeated {
    pub next_key: u16,
    /// Its group, if its sizes are new. With sizes that have worked, a failure is not its own.
    may_be_refused: Option<u32>,
}

impl Repeated {
    pub fn failed(&self) {
        if let Some((group, repeats)) = self.may_be_refused.zip(current()) {
            repeats.sink.with(|writer| writer.reject(group, ""));
            // The same sizes must not count as having worked. To free the entry would need the GIL.
            for entry in lock(&repeats.table).entries.values_mut() {
                if let Entry::Known(known) = entry {
                    known.sizes.clear();
                }
            }
        }
    }
}

/// `None` if the call must go to the tap. `op` stands for the op and its dispatch keys.
pub fn record(op: u64, read: impl FnOnce(&mut RawCall) -> Option<()>) -> Option<Repeated> {
    let attempt = |call: &mut RawCall| {
        (call.is_open, call.first_tensor) = (false, None);
        call.sizes.clear();
        call.key = mix(mix(op, frames::stack_hash()?), this_thread() as u64);
        read(call)?;
        call.is_open = true;
        let repeats = current().filter(|repeats| !repeats.is_capturing.load(Ordering::Relaxed))?;
        call.add_setting(repeats.backward_passes.load(Ordering::Relaxed));
        repeats.write(call).inspect(|_| call.is_open = false)
    };
    let guarded = |call: &RefCell<RawCall>| {
        catch_unwind(AssertUnwindSafe(|| attempt(&mut call.borrow_mut())))
    };
    LATEST.try_with(guarded).ok()?.ok()?
}

/// For the self-test: the group, the key and the sizes of this thread's latest call.
#[pyfunction]
pub fn latest_native_call() -> (usize, u64, Vec<i64>) {
    LATEST.with_borrow(|call| (call.group, call.key, call.sizes.clone()))
}

impl Table {
    fn second_key(&self, call: &RawCall, depends_on: DependsOn) -> Option<u64> {
        match depends_on {
            DependsOn::Nothing => Some(call.key),
            DependsOn::Variable(slot) => Some(mix(call.key, slot.value_hash()?)),
            DependsOn::Position => {
                let counts = self.buckets.iter().filter(|(_, count)| **count > 0);
                let position = counts.fold(0, |sum, (&model, &count)| {
                    sum ^ mix(model as u64, count.into())
                });
                Some(
                    call.sizes
                        .iter()
                        .fold(mix(call.key, position), |key, &size| mix(key, size as u64)),
                )
            }
            DependsOn::Unknown => None,
        }
    }
}

impl Repeats {
    /// It is never freed, since a kernel on another thread may be using it. `forget` empties it.
    pub fn new(sink: Arc<Sink>) -> &'static Self {
        Box::leak(Box::new(Self {
            sink,
            table: Mutex::default(),
            backward_passes: 0.into(),
            is_capturing: false.into(),
            count: 0.into(),
        }))
    }

    pub fn make_current(&'static self) {
        CURRENT.store(std::ptr::from_ref(self).cast_mut(), Ordering::Release);
    }

    fn write(&self, call: &RawCall) -> Option<Repeated> {
        let table = &mut *lock(&self.table);
        let key = match table.entries.get(&call.key)? {
            Entry::Depends(depends_on, _) => table.second_key(call, *depends_on)?,
            Entry::Known(_) => call.key,
        };
        let Some(Entry::Known(known)) = table.entries.get_mut(&key) else {
            return None;
        };
        let Known {
            answer,
            sizes,
            signature,
            is_confirmed: true,
        } = &mut **known
        else {
            return None;
        };
        let (route, has_new_sizes) = (&answer.route, *sizes != call.sizes);
        // SAFETY: the kernel has not yet passed the call on, and the bucket is dense and on the CPU.
        if answer.bucket_of.is_some() && !unsafe { call.first_tensor?.is_finite() }? {
            return None;
        }
        if has_new_sizes {
            answer
                .layout
                .resize(&mut answer.signature, &call.sizes, route.group_size)?;
            *signature = (&answer.signature).into();
            sizes.clone_from(&call.sizes);
        }
        if let Some(model) = answer.bucket_of {
            *table.buckets.entry(model).or_default() += 1;
        }
        let backend_seq = route.native_backend_seq(signature.op);
        let seq = self
            .sink
            .with(|writer| writer.call(route.group_id, signature, &answer.site, backend_seq));
        waits::note_call(route.group_id, seq, answer.asynchronous);
        self.count.fetch_add(1, Ordering::Relaxed);
        Some(Repeated {
            next_key: answer.next_key,
            may_be_refused: has_new_sizes.then_some(route.group_id),
        })
    }

    /// For the tap, as it begins: the call as the native kernel read it, if that is in use.
    pub fn take_open_call() -> Option<RawCall> {
        LATEST.with_borrow_mut(|call| call.is_open.then(|| std::mem::take(call)))
    }

    /// The key under which `learn` must keep the answer. It is taken before the call is counted.
    pub fn key_for(&self, call: &RawCall, depends_on: DependsOn) -> Option<u64> {
        lock(&self.table).second_key(call, depends_on)
    }

    /// For a call that its backend has accepted.
    pub fn learn(
        &self,
        call: RawCall,
        (depends_on, key): (DependsOn, Option<u64>),
        answer: Answer,
    ) {
        // Dropping an entry can run Python, so that is left until the lock is free.
        let mut dropped = Vec::new();
        let entries = &mut lock(&self.table).entries;
        if entries.len() >= MOST_ENTRIES {
            dropped.extend(entries.drain().map(|(_, entry)| entry));
        }
        let stack = answer.stack.clone();
        let fits = match entries.get(&call.key) {
            Some(Entry::Depends(before, _)) => *before == depends_on,
            Some(Entry::Known(_)) => depends_on == DependsOn::Nothing,
            None => true,
        };
        let Some(key) = key.filter(|_| fits) else {
            dropped.extend(entries.insert(call.key, Entry::Depends(DependsOn::Unknown, stack)));
            return;
        };
        if depends_on != DependsOn::Nothing {
            dropped.extend(entries.insert(call.key, Entry::Depends(depends_on, stack.clone())));
        }
        let is_confirmed = match entries.get(&key) {
            Some(Entry::Known(before)) if before.answer.site == answer.site => Some(true),
            Some(_) => None,
            None => Some(false),
        };
        let entry =
            is_confirmed.map_or(Entry::Depends(DependsOn::Unknown, stack), |is_confirmed| {
                let signature = (&answer.signature).into();
                Entry::Known(Box::new(Known {
                    answer,
                    sizes: call.sizes,
                    signature,
                    is_confirmed,
                }))
            });
        dropped.extend(entries.insert(key, entry));
    }

    /// The index of a DDP model's next bucket.
    pub fn count_bucket(&self, model: usize) -> u32 {
        let buckets = &mut lock(&self.table).buckets;
        let count = buckets.entry(model).or_default();
        std::mem::replace(count, *count + 1)
    }

    /// For one model, or for all.
    pub fn restart_buckets(&self, model: Option<usize>) {
        lock(&self.table)
            .buckets
            .retain(|own, _| model.is_some_and(|model| model != *own));
    }

    /// The caller has the GIL.
    pub fn forget(&self) {
        let _forgotten = std::mem::take(&mut lock(&self.table).entries);
    }
}
