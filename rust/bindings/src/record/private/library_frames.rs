//! Lets libraries run untraced on Python 3.11.
//!
//! There a trace function puts all of a thread's code into a slow mode, without specialised
//! bytecode. The switch for that mode belongs to each run of the interpreter's loop. A frame
//! evaluator (PEP 523) gives every call a run of its own, and so can set the switch for each
//! function. Dynamo's evaluator passes its frames on to this one.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::ffi::PyObject;
use pyo3::prelude::*;

use crate::record::Tracer;
use crate::record::interpreter::find;

/// Under an evaluator each call takes some of the C stack, as it does on Python 3.10. So the
/// evaluator removes itself once any thread has used one part in this many of its stack.
const SHARE_OF_STACK: usize = 8;
const TRACED: u8 = 255;

/// The start of 3.11's `PyThreadState`.
#[repr(C)]
struct Thread {
    previous: *mut Thread,
    next: *mut Thread,
    interpreter: *mut c_void,
    flags: [c_int; 2],
    recursion_remaining: c_int,
    recursion_limit: c_int,
    recursion_headroom: c_int,
    is_in_hook: c_int,
    hook_event: c_int,
    run: *mut Run,
    profile_function: usize,
    trace_function: usize,
    profile_object: *mut PyObject,
    trace_object: *mut PyObject,
}

/// The start of its `_PyCFrame`, which stands for one run of the interpreter's loop.
#[repr(C)]
struct Run {
    use_tracing: u8,
}

/// The start of its `_PyInterpreterFrame`.
#[repr(C)]
struct Frame {
    function_and_namespaces: [*mut PyObject; 4],
    code: usize,
}

/// Python ends a daemon thread by unwinding its stack.
type Evaluator = unsafe extern "C-unwind" fn(*mut Thread, *mut Frame, c_int) -> *mut PyObject;

struct Functions {
    this_thread: unsafe extern "C" fn() -> *mut Thread,
    first_thread: unsafe extern "C" fn(*mut c_void) -> *mut Thread,
    get_evaluator: unsafe extern "C" fn(*mut c_void) -> usize,
    set_evaluator: unsafe extern "C" fn(*mut c_void, Evaluator),
    default: Evaluator,
}

// SAFETY: each type is the one that the headers of CPython 3.11 give the function.
static FUNCTIONS: LazyLock<Option<Functions>> = LazyLock::new(|| unsafe {
    Some(Functions {
        this_thread: find(c"PyThreadState_Get")?,
        first_thread: find(c"PyInterpreterState_ThreadHead")?,
        get_evaluator: find(c"_PyInterpreterState_GetEvalFrameFunc")?,
        set_evaluator: find(c"_PyInterpreterState_SetEvalFrameFunc")?,
        default: find(c"_PyEval_EvalFrameDefault")?,
    })
});

static IS_ON: AtomicBool = AtomicBool::new(false);

/// Does nothing on another version of Python, or while some other evaluator is set.
#[pyfunction]
pub fn start_skipping_libraries(py: Python) {
    // Before 3.11.4, a subscript calls `__getitem__` without asking the evaluator.
    let version = py.version_info();
    let is_known = version >= (3, 11, 4) && version < (3, 12);
    let Some(functions) = FUNCTIONS.as_ref().filter(|_| is_known) else {
        return;
    };
    // SAFETY: the thread is attached, and its state has the layout of 3.11.
    unsafe {
        let interpreter = (*(functions.this_thread)()).interpreter;
        if (functions.get_evaluator)(interpreter) == functions.default as usize {
            IS_ON.store(true, Relaxed);
            (functions.set_evaluator)(interpreter, evaluate);
        }
    }
}

/// The evaluator removes itself at the next call for which it is the outermost.
#[pyfunction]
pub fn stop_skipping_libraries(_attached: Python) {
    let Some(functions) = FUNCTIONS.as_ref().filter(|_| IS_ON.swap(false, Relaxed)) else {
        return;
    };
    // SAFETY: it was on, so this is 3.11. No thread's state is freed while this one is attached.
    unsafe {
        let mut thread = (functions.first_thread)((*(functions.this_thread)()).interpreter);
        while !thread.is_null() {
            if only_hook(thread).is_some() {
                (*(*thread).run).use_tracing = TRACED;
            }
            thread = (*thread).next;
        }
    }
}

/// The thread's tracer, unless a debugger or a profiler needs its events too, or a hook is running.
///
/// # Safety
/// `thread` is live, and the result is not used once Python code has run.
unsafe fn only_hook<'a>(thread: *mut Thread) -> Option<&'a Tracer> {
    // SAFETY: the object beside our trace function is always a `Tracer`.
    unsafe {
        let is_ours = (*thread).trace_function == Tracer::function_address()
            && (*thread).profile_function == 0
            && (*thread).is_in_hook == 0;
        is_ours.then(|| Tracer::at((*thread).trace_object))
    }
}

unsafe extern "C-unwind" fn evaluate(
    thread: *mut Thread,
    frame: *mut Frame,
    throws: c_int,
) -> *mut PyObject {
    let functions = FUNCTIONS.as_ref().expect("they set this evaluator");
    // SAFETY: the interpreter calls this while attached, with its own state and a live frame. The
    // caller's run and its frame outlive the call.
    unsafe {
        if !has_stack_to_spare() {
            stop_skipping_libraries(Python::assume_attached());
        }
        let interpreter = (*thread).interpreter;
        if !IS_ON.load(Relaxed)
            && (functions.get_evaluator)(interpreter) == evaluate as *const () as usize
        {
            (functions.set_evaluator)(interpreter, functions.default);
        }
        let Some(tracer) = only_hook(thread) else {
            return (functions.default)(thread, frame, throws);
        };
        // A new run takes the switch from its caller's, and hands it back when it ends.
        let caller = (*thread).run;
        let caller_is_skipped = (*caller).use_tracing == 0;
        (*caller).use_tracing = switch(tracer.is_known_library((*frame).code));
        let result = (functions.default)(thread, frame, throws);
        if only_hook(thread).is_some() {
            (*caller).use_tracing = switch(caller_is_skipped);
        }
        result
    }
}

fn has_stack_to_spare() -> bool {
    thread_local!(static ALLOWED: Range<usize> = allowed_stack().unwrap_or(0..0));
    let here = 0u8;
    ALLOWED
        .try_with(|allowed| allowed.contains(&(&raw const here as usize)))
        .unwrap_or(false)
}

/// The top of this thread's stack, which grows downwards.
#[cfg(target_os = "linux")]
fn allowed_stack() -> Option<Range<usize>> {
    // SAFETY: the attributes are filled before they are read, and then freed.
    unsafe {
        let (mut attributes, mut lowest, mut size) = (std::mem::zeroed(), std::ptr::null_mut(), 0);
        (libc::pthread_getattr_np(libc::pthread_self(), &raw mut attributes) == 0).then_some(())?;
        libc::pthread_attr_getstack(&raw const attributes, &raw mut lowest, &raw mut size);
        libc::pthread_attr_destroy(&raw mut attributes);
        // A stack with no limit reaches down to the heap.
        let top = lowest as usize + size;
        Some(top - (size / SHARE_OF_STACK).min(8 << 20)..top)
    }
}

#[cfg(not(target_os = "linux"))]
fn allowed_stack() -> Option<Range<usize>> {
    None
}

fn switch(may_skip: bool) -> u8 {
    if may_skip && IS_ON.load(Relaxed) {
        0
    } else {
        TRACED
    }
}
