//! What a call in the source stands for, where the line has not run.

use rustc_hash::FxHashMap;

use crate::evidence::AlignedJob;
use crate::model::Text;
use crate::syntax::{Invocation, ScopeId};

/// A call of one of these names is a collective, whatever it is called on.
const COLLECTIVES: [&str; 15] = [
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "broadcast_object_list",
    "full_tensor",
    "gather_for_metrics",
    "gather_object",
    "monitored_barrier",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "wait_for_everyone",
];
/// These are also the names of ops on one rank's tensors.
const AMBIGUOUS: [&str; 4] = ["broadcast", "gather", "reduce", "scatter"];
const COMMUNICATORS: [&str; 6] = [
    "accelerator",
    "dist",
    "distributed",
    "fabric",
    "strategy",
    "comm",
];

pub fn is_collective(call: &Invocation) -> bool {
    let is_on_a_communicator = || {
        let owner = call.receiver.as_ref().map(ToString::to_string);
        owner.is_some_and(|owner| {
            COMMUNICATORS
                .iter()
                .any(|&name| owner.rsplit('.').next() == Some(name))
        })
    };
    let name = &*call.function;
    COLLECTIVES.contains(&name) || (AMBIGUOUS.contains(&name) && is_on_a_communicator())
}

/// All but the functions of Python and of the libraries of arrays.
pub fn may_communicate(callee: &str) -> bool {
    const LOCAL: &str = "F abs float int len max min nn np print range sum torch";
    let first = callee.split('.').next();
    !LOCAL.split(' ').any(|name| Some(name) == first)
}

pub struct Function {
    pub file: Text,
    pub scope: ScopeId,
    /// It is a method, or in a module that may be imported.
    pub can_have_receiver: bool,
}

/// The user's functions by name.
pub fn functions_in(job: &AlignedJob, files: &[Text]) -> FxHashMap<String, Vec<Function>> {
    let mut functions: FxHashMap<String, Vec<Function>> = FxHashMap::default();
    for file in files {
        let syntax = job.syntax(file);
        for (id, scope) in syntax
            .scopes
            .iter_enumerated()
            .filter(|(_, scope)| !scope.is_class)
        {
            functions
                .entry(scope.name.clone())
                .or_default()
                .push(Function {
                    file: file.clone(),
                    scope: id,
                    can_have_receiver: scope.parent.is_some() || *file != files[0],
                });
        }
    }
    functions
}
