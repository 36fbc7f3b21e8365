//! A kernel in torch's dispatcher that needs neither Python nor the GIL. It reads a call's
//! arguments, offers them to [`repeats`], and passes the call on.
//!
//! It assumes the layouts of `IValue`, its lists and objects, `ReduceOp` and `KernelFunction`.
//! `native_kernel.py` uses it only on the versions of torch that it was tested with, and only after
//! it has worked in a process of its own.

use std::ffi::{CString, c_char};
use std::ptr::null;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::record::mix;
use crate::record::repeats::{self, RawCall};

const LIST_ITEMS: usize = 16;
const OBJECT_SLOTS: usize = 80;
const REDUCE_OP_TYPE: usize = 16;
/// Numbers of `c10::ScalarType`.
const HALF: i32 = 5;
const FLOAT: i32 = 6;
const DOUBLE: i32 = 7;
const BFLOAT16: i32 = 15;

/// `c10::IValue`. That of a tensor also serves as the tensor's handle.
#[repr(C)]
pub struct Value {
    payload: usize,
    tag: u32,
}

#[repr(C)]
struct Vector {
    begin: *const Value,
    end: *const Value,
}

type Boxed = unsafe extern "C-unwind" fn(usize, *const usize, u64, *mut Vector);

/// `c10::KernelFunction`, with room to spare.
#[repr(C)]
struct Kernel {
    functor: usize,
    boxed: Boxed,
    rest: [usize; 6],
}

type Getter<T> = unsafe extern "C" fn(*const Value, *mut T) -> i32;

/// The functions of `torch_versions.NATIVE_SYMBOLS`, in that order.
#[repr(C)]
struct Torch {
    make_function: unsafe extern "C-unwind" fn(*mut usize, *mut Kernel, u64, u64, *mut usize),
    register: unsafe extern "C-unwind" fn(usize, *const c_char, *mut usize, i32),
    kernel_for: unsafe extern "C-unwind" fn(usize, u16) -> *const Kernel,
    dimensions: Getter<i64>,
    sizes: Getter<*const i64>,
    strides: Getter<*const i64>,
    dtype: Getter<i32>,
    data: Getter<*const u8>,
}

/// With the dispatch key at which the kernel that runs Python is registered.
static TORCH: OnceLock<(Torch, u16)> = OnceLock::new();
/// For each op, a letter for the kind of each of its arguments.
static KINDS: [OnceLock<Box<[u8]>>; 32] = [const { OnceLock::new() }; 32];
static IN_PYTHON_KERNEL: AtomicUsize = AtomicUsize::new(0);

/// Registers the kernel for one op. `library` is the address of a `torch::Library`, and no other op
/// has this `number`.
#[pyfunction]
pub fn register_native_kernel(
    py: Python,
    symbols: [usize; 8],
    python_key: u16,
    library: usize,
    name: &str,
    number: usize,
    kinds: &str,
) -> PyResult<()> {
    macro_rules! kernels {
        ($($number:literal)*) => { [$(kernel::<$number> as Boxed),*] };
    }
    let all = kernels!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);
    super::frames::set_up(py)?;
    let name = CString::new(name)?;
    let is_its_own = |known: &&OnceLock<Box<[u8]>>| {
        **known.get_or_init(|| kinds.as_bytes().into()) == *kinds.as_bytes()
    };
    if symbols.contains(&0) || KINDS.get(number).as_ref().is_none_or(|x| !is_its_own(x)) {
        return Err(PyValueError::new_err("the op cannot have a native kernel"));
    }
    // SAFETY: the caller gives the addresses of these functions, and of a live library. The buffers
    // are larger than a `CppFunction` and a `KernelFunction`, and neither owns anything afterwards.
    unsafe {
        let (torch, _) = TORCH.get_or_init(|| {
            (
                std::mem::transmute::<[usize; 8], Torch>(symbols),
                python_key,
            )
        });
        let (mut function, mut no_schema) = ([0; 64], 0);
        let mut kernel = Kernel {
            functor: 0,
            boxed: all[number],
            rest: [0; 6],
        };
        (torch.make_function)(
            function.as_mut_ptr(),
            &raw mut kernel,
            0,
            0,
            &raw mut no_schema,
        );
        (torch.register)(library, name.as_ptr(), function.as_mut_ptr(), 0);
    }
    Ok(())
}

/// Whether some thread is inside a kernel that runs Python, which must not be freed meanwhile.
#[pyfunction]
pub fn is_in_python_kernel() -> bool {
    IN_PYTHON_KERNEL.load(Relaxed) > 0
}

/// Runs its function when it is dropped, as it is when a C++ exception passes.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

unsafe extern "C-unwind" fn kernel<const NUMBER: usize>(
    _: usize,
    op: *const usize,
    keys: u64,
    stack: *mut Vector,
) {
    // SAFETY: the dispatcher calls this with the op that it was registered for.
    unsafe { dispatch(NUMBER, op, keys, stack) }
}

/// # Safety
/// The stack ends with the arguments of op `number`, and `op` is its `OperatorHandle`.
unsafe fn dispatch(number: usize, op: *const usize, keys: u64, stack: *mut Vector) {
    let (Some((torch, python_key)), Some(kinds)) = (TORCH.get(), KINDS[number].get()) else {
        unreachable!("both are set before the kernel is registered");
    };
    // SAFETY: as above. A handle opens with a pointer to its op's entry.
    unsafe {
        let pass_on = |key| {
            let next = &*(torch.kernel_for)(*op, key);
            (next.boxed)(next.functor, op, keys, stack);
        };
        let all = items(stack);
        let read = |call: &mut RawCall| torch.read(kinds, &all[all.len() - kinds.len()..], call);
        if let Some(repeated) = repeats::record(mix(keys, number as u64), read) {
            let if_it_raises = OnDrop(|| repeated.failed());
            pass_on(repeated.next_key);
            std::mem::forget(if_it_raises);
        } else {
            IN_PYTHON_KERNEL.fetch_add(1, Relaxed);
            let _left = OnDrop(|| _ = IN_PYTHON_KERNEL.fetch_sub(1, Relaxed));
            pass_on(*python_key);
        }
    }
}

/// # Safety
/// It is a live `std::vector` of values.
unsafe fn items<'a>(vector: *const Vector) -> &'a [Value] {
    // SAFETY: as above.
    unsafe {
        let Vector { begin, end } = *vector;
        if begin.is_null() {
            &[]
        } else {
            std::slice::from_raw_parts(begin, end.offset_from_unsigned(begin))
        }
    }
}

/// Each method needs a value of the kind that it names.
impl Value {
    unsafe fn list(&self) -> &[Value] {
        // SAFETY: as above.
        unsafe { items((self.payload + LIST_ITEMS) as *const Vector) }
    }

    /// The address of the C++ object within a `TorchScript` object.
    unsafe fn object(&self) -> usize {
        // SAFETY: as above.
        unsafe { items((self.payload + OBJECT_SLOTS) as *const Vector) }
            .first()
            .map_or(0, |slot| slot.payload)
    }

    unsafe fn tensor<T>(&self, getter: Getter<T>, mut result: T) -> Option<T> {
        // SAFETY: as above. These functions catch their exceptions.
        (unsafe { getter(self, &raw mut result) } == 0).then_some(result)
    }
}

impl Torch {
    /// # Safety
    /// Each argument is of the kind that its letter says.
    unsafe fn read(&self, kinds: &[u8], arguments: &[Value], call: &mut RawCall) -> Option<()> {
        // SAFETY: as above.
        unsafe {
            for (kind, value) in kinds.iter().zip(arguments) {
                match kind {
                    b'T' => self.add_tensor(value, call)?,
                    b'L' => value
                        .list()
                        .iter()
                        .try_for_each(|tensor| self.add_tensor(tensor, call))?,
                    b'N' => value
                        .list()
                        .iter()
                        .flat_map(|inner| inner.list())
                        .try_for_each(|tensor| self.add_tensor(tensor, call))?,
                    b'I' => call.add_sizes(value.list().iter().map(|size| size.payload as i64)),
                    b'G' => {
                        call.group = value.object();
                        call.add_setting(call.group as u64);
                    }
                    b'R' => {
                        call.add_setting(
                            (*((value.object() + REDUCE_OP_TYPE) as *const u8)).into(),
                        );
                    }
                    b'i' => call.add_setting(value.payload as u64),
                    b'b' => call.add_setting(value.payload as u64 & 1),
                    _ => {}
                }
                call.end_argument();
            }
        }
        Some(())
    }

    unsafe fn add_tensor(&self, tensor: &Value, call: &mut RawCall) -> Option<()> {
        // SAFETY: it is a tensor, which has a size for each of its dimensions.
        unsafe {
            let (count, sizes) = (
                tensor.tensor(self.dimensions, 0)?,
                tensor.tensor(self.sizes, null())?,
            );
            call.add_setting(tensor.tensor(self.dtype, 0)? as u64);
            call.add_sizes((0..count as usize).map(|index| *sizes.add(index)));
        }
        call.first_tensor.get_or_insert(FirstTensor(tensor));
        Some(())
    }
}

/// It is valid only until the kernel passes its call on.
#[derive(Clone, Copy)]
pub struct FirstTensor(*const Value);

impl FirstTensor {
    /// `None` unless it is a vector without gaps.
    ///
    /// # Safety
    /// It is valid, dense, and on the CPU.
    pub unsafe fn is_finite(self) -> Option<bool> {
        /// An exponent of all ones is that of NaN or of infinity.
        unsafe fn lacks<T: Copy + Eq + std::ops::BitAnd<Output = T>>(
            exponent: T,
            data: *const u8,
            count: usize,
        ) -> bool {
            // SAFETY: the tensor has this many elements of this width.
            let all = unsafe { std::slice::from_raw_parts(data.cast::<T>(), count) };
            // With no early exit, the loop is vectorised.
            all.iter()
                .filter(|&&bits| bits & exponent == exponent)
                .count()
                == 0
        }
        let (torch, _) = TORCH.get()?;
        // SAFETY: as above.
        unsafe {
            let tensor = &*self.0;
            let is_flat = tensor.tensor(torch.dimensions, 0)? == 1
                && *tensor.tensor(torch.strides, null())? == 1;
            let data = tensor
                .tensor(torch.data, null())
                .filter(|data| is_flat && !data.is_null())?;
            let count = *tensor.tensor(torch.sizes, null())? as usize;
            Some(match tensor.tensor(torch.dtype, 0)? {
                HALF => lacks(0x7c00_u16, data, count),
                BFLOAT16 => lacks(0x7f80_u16, data, count),
                FLOAT => lacks(0x7f80_0000_u32, data, count),
                DOUBLE => lacks(0x7ff_u64 << 52, data, count),
                _ => true,
            })
        }
    }
}

/// Calls a backend's `getSequenceNumberForGroup`.
///
/// # Safety
/// These are the addresses of that function, and of a live backend of its class.
pub unsafe fn backend_count((function, backend): (usize, usize)) -> u64 {
    // SAFETY: as above.
    unsafe { std::mem::transmute::<usize, unsafe extern "C" fn(usize) -> u64>(function)(backend) }
}
