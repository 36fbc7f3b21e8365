//! The calls whose results are each rank's own.

use super::origins::Source;

const CLOCKS: &str = "monotonic monotonic_ns now perf_counter perf_counter_ns process_time time time_ns today utcnow elapsed_time default_timer";
const FILES: &str = "exists getmtime getsize is_dir is_file isdir isfile";
const MACHINE: &str = "disk_usage max_memory_allocated max_memory_reserved mem_get_info memory_allocated memory_reserved statvfs virtual_memory";
const DRAWS: &str = "bernoulli binomial choice choices gauss integers multinomial normal permutation rand rand_like randint randn randn_like \
    random randperm randrange sample uniform";

fn is_in(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|known| known == name)
}

/// The generators that a process has without making one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Generator {
    Python,
    NumPy,
    Torch,
}

pub fn of_machine(callee: &str) -> Option<Source> {
    let (owner, name) = callee.rsplit_once('.').unwrap_or(("", callee));
    let is_clock = is_in(CLOCKS, name) && (name != "time" || ["", "time"].contains(&owner));
    let kinds = [
        (is_clock, Source::Clock),
        (
            is_in(FILES, name) && !(owner.is_empty() && name == "exists"),
            Source::File,
        ),
        (is_in(MACHINE, name), Source::Machine),
    ];
    kinds
        .into_iter()
        .find_map(|(is_one, source)| is_one.then_some(source))
}

pub fn is_draw(callee: &str) -> bool {
    callee
        .rsplit_once('.')
        .is_some_and(|(_, name)| is_in(DRAWS, name))
}

/// `None` for an object of the user's.
pub fn generator_of(callee: &str) -> Option<Generator> {
    match callee.rsplit_once('.')?.0 {
        "random" => Some(Generator::Python),
        "np.random" | "numpy.random" => Some(Generator::NumPy),
        "torch" | "torch.cuda" | "torch.random" => Some(Generator::Torch),
        _ => None,
    }
}

/// A helper such as `set_seed` seeds them all.
pub fn seeds(callee: &str, generator: Generator) -> bool {
    let name = callee.rsplit('.').next().unwrap_or(callee);
    let is_of_object = ["seed", "manual_seed"].contains(&name) && callee != "manual_seed";
    match generator_of(callee) {
        _ if !name.contains("seed") && !name.contains("determinis") => false,
        Some(own) => own == generator,
        None => !is_of_object,
    }
}

pub fn makes_generator(callee: &str) -> bool {
    ["Random", "RandomState", "default_rng"].contains(&callee.rsplit('.').next().unwrap_or(callee))
}

pub fn makes_array(callee: &str) -> bool {
    let parts: Vec<&str> = callee.split('.').collect();
    matches!(
        parts[..],
        ["torch" | "np" | "numpy", _] | ["np" | "numpy", "random", _]
    )
}

pub fn names_the_rank(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name).to_ascii_lowercase();
    [
        "rank",
        "get_rank",
        "global_rank",
        "local_rank",
        "process_index",
        "getpid",
    ]
    .contains(&&*last)
        || last.ends_with("_rank") && !last.contains("lora")
}

pub fn writes_file(function: &str) -> bool {
    is_in(
        "dump makedirs mkdir save savez to_csv to_parquet touch write_bytes write_text",
        function,
    )
}
