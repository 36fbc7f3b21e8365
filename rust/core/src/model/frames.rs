//! Says whose code a frame runs, and what for. No other module tests the name of a file or a
//! function, and no frame of the user's has a role, so where a project lies changes no verdict.

use std::sync::LazyLock;

use regex::Regex;

use super::{Frame, Op};

/// What a library's frame is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Torch,
    /// Any part of `torch.distributed`.
    Distributed,
    /// Its function is named like the collective that it makes.
    Collective,
    /// It waits for other ranks if it is innermost, and does not say in which call.
    WaitsForRanks,
    BatchOfTransfers,
    /// A collective of pickled objects, whose sizes follow the data.
    ObjectCollective,
    Autograd,
    ModuleCall,
    DdpConstructor,
    DdpForward,
    DdpBufferSync,
    Fsdp,
    /// DeepSpeed's ZeRO reduces whichever gradients have arrived.
    ZeroReduction,
    Loader,
    LoaderFetch,
    LoaderWorker,
    Serialization,
    Import,
    Threading,
    TransformersTrainer,
    Lightning,
    Accelerate,
    Torchmetrics,
    /// It only passes a call on, and is not worth showing.
    Plumbing,
}

/// Each role, with a part of a path and a part of a function's name. An empty part fits any.
const ROLES: &[(Role, &str, &str)] = &[
    (Role::Torch, "torch/", ""),
    (Role::Distributed, "torch/distributed/", ""),
    (Role::Collective, "distributed_c10d.py", ""),
    (Role::Collective, "_functional_collectives", ""),
    (Role::WaitsForRanks, "distributed_c10d.py", ""),
    (Role::WaitsForRanks, "_functional_collectives", ""),
    (Role::WaitsForRanks, "distributed/rendezvous.py", ""),
    (Role::WaitsForRanks, "distributed/utils.py", ""),
    (Role::WaitsForRanks, "nn/parallel/distributed.py", ""),
    (Role::WaitsForRanks, "distributed/fsdp/", ""),
    (
        Role::BatchOfTransfers,
        "distributed_c10d.py",
        "batch_isend_irecv",
    ),
    (Role::ObjectCollective, "distributed_c10d.py", "_object"),
    (Role::Autograd, "torch/autograd/", ""),
    (Role::ModuleCall, "module.py", "_call_impl"),
    (
        Role::DdpConstructor,
        "nn/parallel/distributed.py",
        "__init__",
    ),
    (Role::DdpForward, "nn/parallel/distributed.py", "forward"),
    (
        Role::DdpBufferSync,
        "nn/parallel/distributed.py",
        "_sync_buffers",
    ),
    (Role::Fsdp, "fsdp/", ""),
    (Role::ZeroReduction, "deepspeed/", "_ipg_grads"),
    (Role::Loader, "utils/data/", ""),
    (Role::LoaderFetch, "data/_utils/fetch.py", ""),
    (Role::LoaderWorker, "", "_worker_loop"),
    (Role::Serialization, "torch/serialization.py", ""),
    (Role::Import, "importlib", ""),
    (Role::Threading, "threading.py", ""),
    (Role::TransformersTrainer, "transformers/trainer.py", ""),
    (Role::Lightning, "lightning/", ""),
    (Role::Accelerate, "accelerate/", ""),
    (Role::Torchmetrics, "torchmetrics/", ""),
    (Role::Plumbing, "distributed_c10d.py", ""),
    (Role::Plumbing, "c10d_logger.py", ""),
    (Role::Plumbing, "contextlib.py", ""),
    (Role::Plumbing, "torch/overrides.py", ""),
    (Role::Plumbing, "", "autograd_impl"),
    (Role::Plumbing, "", "redispatch"),
    (Role::Plumbing, "", "wrap"),
    (Role::Plumbing, "", "decorate"),
    (Role::Plumbing, "", "inner"),
    (Role::Plumbing, "", "execute_on"),
    (Role::Plumbing, "", "call_"),
];

/// The part of a path from its package on, if it is a library's. A checkout of torch is known by
/// its own parts, since a project may well lie in a folder named `torch`.
fn within_library(path: &str) -> Option<&str> {
    static ROOT: LazyLock<Regex> = LazyLock::new(|| {
        let installed =
            r"^.*(?:[/\\]|^)(?:site-packages|dist-packages|lib(?:64)?/python[0-9.]+t?|Lib)[/\\]";
        let torch = r"torch/(?:_\w+|distributed|nn|autograd|optim|cuda|amp|fx|multiprocessing|profiler|overrides|serialization|functional|utils/(?:_\w+|checkpoint|data/(?:_utils|dataloader)))(?:/|\.py$)";
        Regex::new(&format!(r"{installed}(.)|(?:^|/)({torch}|tracediff/_)"))
            .expect("the pattern is valid")
    });
    let found = ROOT.captures(path)?;
    Some(&path[found.get(1).or(found.get(2))?.start()..])
}

/// Whether a file that only its path describes is the user's own, and not a library's.
#[expect(
    clippy::case_sensitive_file_extension_comparisons,
    reason = "so is Python"
)]
pub fn is_users_file(path: &str) -> bool {
    let is_generated = path.contains("torchinductor_") || path.contains("torch_inductor");
    path.ends_with(".py") && within_library(path).is_none() && !is_generated
}

impl Frame {
    /// For a frame that only a path describes.
    pub fn guessed(file: &str, line: u32, function: &str) -> Self {
        Self {
            file: file.into(),
            line,
            function: function.into(),
            user: is_users_file(file),
        }
    }

    /// For a path that py-spy cut down to its package. Only a script of the user's is sure to stand
    /// outside any.
    pub fn guessed_from_short_path(file: &str, line: u32, function: &str) -> Self {
        const STANDARD: &str =
            "contextlib functools queue runpy selectors shutil socket ssl subprocess threading";
        let is_standard = STANDARD
            .split(' ')
            .any(|name| name == file.trim_end_matches(".py"));
        let is_library = !file.starts_with('/') && (file.contains('/') || is_standard);
        let frame = Self::guessed(file, line, function);
        Self {
            user: frame.user && !is_library,
            ..frame
        }
    }

    pub fn is(&self, role: Role) -> bool {
        let mut rows = ROLES.iter().filter(|row| row.0 == role && !self.user);
        // The folder that an environment lies in may have any name.
        rows.any(|&(_, path, function)| {
            self.function.contains(function)
                && self.file.contains(path)
                && within_library(&self.file).is_none_or(|own| own.contains(path))
        })
    }
}

pub fn is_within(stack: &[Frame], role: Role) -> bool {
    stack.iter().any(|frame| frame.is(role))
}

/// Whether the innermost frame has a role.
fn is_at(stack: &[Frame], role: Role) -> bool {
    stack.first().is_some_and(|frame| frame.is(role))
}

/// The call in which the thread waits for other ranks. It is `Op::Other` if it does not say which.
pub fn waits_for_ranks(stack: &[Frame]) -> Option<Op> {
    let frames = &stack[..stack.iter().take_while(|frame| !frame.user).count()];
    let calls = frames.iter().filter(|frame| frame.is(Role::Collective));
    let named = calls
        .map(|frame| Op::parse(&frame.function))
        .rfind(|&op| op != Op::Other);
    named
        .or(is_at(frames, Role::WaitsForRanks).then_some(Op::Other))
        .filter(|_| !is_within(frames, Role::Import))
}

/// A send or a receive that returns only once it has finished.
pub fn is_blocking_transfer(stack: &[Frame]) -> bool {
    stack
        .iter()
        .any(|frame| frame.is(Role::Collective) && matches!(&*frame.function, "send" | "recv"))
}

/// It waits for the autograd engine, which runs DDP's and FSDP's reductions.
pub fn is_in_backward(stack: &[Frame]) -> bool {
    is_at(stack, Role::Autograd)
}

/// Apart from loading and saving, torch has nothing to wait for but other ranks and its GPU.
pub fn is_in_torch(stack: &[Frame]) -> bool {
    is_at(stack, Role::Torch) && !is_at(stack, Role::Serialization) && !is_loading_data(stack)
}

pub fn is_loading_data(stack: &[Frame]) -> bool {
    is_within(stack, Role::Loader)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn where_a_project_or_its_environment_lies_changes_nothing() {
        for folder in [
            "/home/me/proj",
            "/home/me/torch",
            "/proj/utils/data",
            "/fsdp/lightning/lib/pythonic",
        ] {
            let frame = |file: &str| Frame::guessed(&format!("{folder}/{file}"), 1, "run");
            let (own, library) = (
                frame("train.py"),
                frame("env/lib/python3.12/site-packages/numpy/core.py"),
            );
            assert!(own.user && !library.user);
            assert!(
                ROLES
                    .iter()
                    .all(|&(role, ..)| !own.is(role) && !library.is(role)),
                "{folder}"
            );
            assert!(frame("pytorch/torch/utils/data/dataloader.py").is(Role::Loader));
        }
    }
}
