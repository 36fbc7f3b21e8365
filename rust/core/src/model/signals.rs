//! Signals, by the numbers that Linux gives them.

pub const SIGHUP: i32 = 1;
pub const SIGINT: i32 = 2;
pub const SIGABRT: i32 = 6;
pub const SIGKILL: i32 = 9;
pub const SIGTERM: i32 = 15;

/// Each with its name, and what `strsignal` calls it.
const SIGNALS: [(i32, &str, &str); 9] = [
    (SIGHUP, "SIGHUP", "Hangup"),
    (SIGINT, "SIGINT", "Interrupt"),
    (4, "SIGILL", "Illegal instruction"),
    (SIGABRT, "SIGABRT", "Aborted"),
    (7, "SIGBUS", "Bus error"),
    (8, "SIGFPE", "Floating point exception"),
    (SIGKILL, "SIGKILL", "Killed"),
    (11, "SIGSEGV", "Segmentation fault"),
    (SIGTERM, "SIGTERM", "Terminated"),
];

/// From its name or its description.
pub fn signal_number(text: &str) -> Option<i32> {
    let known = SIGNALS
        .iter()
        .find(|&&(_, name, description)| text == name || text == description);
    known.map(|&(number, ..)| number)
}

/// `SIGKILL`
pub fn signal_name(signal: i32) -> String {
    let known = SIGNALS.iter().find(|&&(number, ..)| number == signal);
    known.map_or(format!("signal {signal}"), |&(_, name, _)| name.into())
}

/// `Segmentation fault`
pub fn signal_description(signal: i32) -> String {
    let known = SIGNALS.iter().find(|&&(number, ..)| number == signal);
    known.map_or(format!("signal {signal}"), |&(.., description)| {
        description.into()
    })
}

/// The signals that a process's own fault raises: SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE and SIGSEGV.
pub fn is_crash(signal: i32) -> bool {
    matches!(signal, 4..=8 | 11)
}
